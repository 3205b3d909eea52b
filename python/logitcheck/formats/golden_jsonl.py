"""Writing golden records in MaxText's JSON Lines layout."""

import gzip
import json
import os
from collections.abc import Iterable

import torch

from logitcheck.formats.arrays import dtype_name
from logitcheck.formats.atomic import atomic_path
from logitcheck.formats.golden_lists import token_logprob_fields
from logitcheck.formats.top_logprobs import TopLogprobs


def write_jsonl_records(
    path: str | os.PathLike[str], records: Iterable[tuple[str, list[int], torch.Tensor | TopLogprobs]]
) -> None:
    """Save (prompt, tokens, logits or a server's lists) triples, gzipped if the name ends in .gz."""
    is_gzip = os.fspath(path).lower().endswith(".gz")
    with (
        atomic_path(path) as temporary,
        open(temporary, "wb") as file,
        # With no name or time in the header, recording again gives the same bytes.
        gzip.GzipFile("", "wb", compresslevel=4, fileobj=file, mtime=0) if is_gzip else file as output,
    ):
        for prompt, tokens, logits in records:
            if isinstance(logits, TopLogprobs):
                line = json.dumps({"prompt": prompt, "tokens": tokens, **token_logprob_fields(logits)})
                output.write(f"{line}\n".encode())
                continue
            head = json.dumps({"prompt": prompt, "tokens": tokens, "dtype": dtype_name(logits.dtype)})
            output.write(f'{head[:-1]}, "logits": ['.encode())
            for position, row in enumerate(logits):
                output.write(f"{',' if position else ''}[{_row_text(row)}]".encode())
            output.write(b"]}\n")


def _row_text(row: torch.Tensor) -> str:
    # Nine digits give back every float32 exactly, in half the room of Python's seventeen.
    text = ",".join(["%.9g"] * len(row)) % tuple(row.tolist())
    return text.replace("inf", "Infinity").replace("nan", "NaN")
