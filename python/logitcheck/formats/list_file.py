"""A `TopLogprobs` as a safetensors file. docs/formats.md describes it."""

import os
from collections.abc import Mapping

from torch import Tensor

from logitcheck.formats.arrays import LOGIT_DTYPES, dtype_name
from logitcheck.formats.checked_file import FileFormat
from logitcheck.formats.responses.table import NO_VALUE
from logitcheck.formats.top_logprobs import TopLogprobs

LIST_FILE = FileFormat("logitcheck.top_logprobs", 1, "a file of logprobs")


def stored_columns(side: TopLogprobs) -> dict[str, Tensor]:
    """The arguments that make `side` again. What it does not know gets the servers' sentinel."""
    columns = {"ids": side.ids, "logprobs": side.logprobs.where(side.ids >= 0, NO_VALUE)}
    if side.targets is not None and side.target_logprobs is not None:
        columns |= {
            "targets": side.targets,
            "target_logprobs": side.target_logprobs.where(side.target_known, NO_VALUE),
        }
    return columns


def save_lists(path: str | os.PathLike[str], side: TopLogprobs, contents: str = "") -> None:
    LIST_FILE.save(path, {"dtype": dtype_name(side.dtype), "records": contents}, stored_columns(side))


def load_lists(path: str | os.PathLike[str]) -> tuple[TopLogprobs, str]:
    """What `save_lists` was given."""

    def build(header: Mapping[str, str], **columns: Tensor) -> tuple[TopLogprobs, str]:
        return TopLogprobs(**columns, dtype=LOGIT_DTYPES[header["dtype"]]), header["records"]

    return LIST_FILE.load(path, build)
