"""A `TopLogprobs` as a safetensors file. docs/formats.md describes it."""

import os

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from logitcheck.errors import InputError, reason
from logitcheck.formats.arrays import LOGIT_DTYPES, dtype_name
from logitcheck.formats.atomic import atomic_path
from logitcheck.formats.fingerprint import checksum
from logitcheck.formats.responses.table import NO_VALUE
from logitcheck.formats.top_logprobs import TopLogprobs

_FORMAT_NAME, _VERSION = "logitcheck.top_logprobs", "1"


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
    columns = stored_columns(side).items()
    tensors = {name: column.clone(memory_format=torch.contiguous_format) for name, column in columns}
    header = {
        "format": _FORMAT_NAME,
        "version": _VERSION,
        "dtype": dtype_name(side.dtype),
        "records": contents,
    }
    with atomic_path(path) as temporary:
        save_file(tensors, temporary, {**header, "crc32": checksum(header, tensors)})


def is_list_file(path: str | os.PathLike[str]) -> bool:
    try:
        with safe_open(path, "np") as file:
            return (file.metadata() or {}).get("format") == _FORMAT_NAME
    except (SafetensorError, OSError):
        return False


def load_lists(path: str | os.PathLike[str]) -> tuple[TopLogprobs, str]:
    """What `save_lists` was given."""
    try:
        with safe_open(path, "pt") as file:
            header = file.metadata()
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise InputError(f"the file is damaged: {reason(error)}") from error
    if header.get("version") != _VERSION:
        raise InputError("this file of logprobs has a newer format; upgrade logitcheck")
    if header.pop("crc32", None) != checksum(header, tensors):
        raise InputError("the file is damaged: its checksum does not match its contents")
    return TopLogprobs(**tensors, dtype=LOGIT_DTYPES[header["dtype"]]), header["records"]
