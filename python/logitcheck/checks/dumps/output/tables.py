"""The tables of ranks and of input tokens, made from the `input_ids` dumps."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from logitcheck.checks.dumps.layout.auxiliary import Auxiliary
from logitcheck.checks.dumps.read.load import Dump
from logitcheck.checks.dumps.run import DumpedRun
from logitcheck.errors import InputError, reason
from logitcheck.verdict.notes import Notes


class InputTable(NamedTuple):
    kind: str
    label: str
    rows: list[dict[str, Any]]


def make_tables(runs: Iterable[DumpedRun], tokenizer: Any) -> list[InputTable]:
    tables = []
    for side in (run.auxiliary for run in runs):
        if own := _readable_ids(side):
            by_rank = {dump.file.rank: dump for dump in own}
            ranks = [_rank_row(by_rank[rank]) for rank in sorted(by_rank)]
            label, tokens = side.label, [_token_row(side, dump, tokenizer) for dump in own]
            tables += [InputTable("rank_info", label, ranks), InputTable("input_ids", label, tokens)]
    return tables


def _readable_ids(side: Auxiliary) -> list[Dump]:
    dumps = []
    for file in side.files("input_ids"):
        with suppress(InputError):  # its bundle, or the aligner, reports an unreadable file
            dumps.append(side.load(file))
    return [dump for dump in dumps if isinstance(dump.value, torch.Tensor) and not dump.value.is_meta]


def _rank_row(dump: Dump) -> dict[str, Any]:
    return {"rank": dump.file.rank} | {axis: f"{rank}/{size}" for axis, (rank, size) in dump.places.items()}


def _token_row(side: Auxiliary, dump: Dump, tokenizer: Any) -> dict[str, Any]:
    ids = dump.value.flatten().tolist()
    positions = None
    with suppress(InputError):
        found = side.value_beside(dump, "positions") or side.value_beside(dump, "position_ids")
        if found and isinstance(found.value, torch.Tensor) and not found.value.is_meta:
            positions = str(found.value.flatten().tolist())
    row = {
        "step": dump.file.step,
        "rank": dump.file.rank,
        "num_tokens": len(ids),
        "input_ids": str(ids),
        "positions": positions,
    }
    if tokenizer is not None:
        with suppress(Exception):  # ids of another vocabulary, or padding below 0
            row["decoded_text"] = str(tokenizer.decode(ids))
    return row


def find_tokenizer(given: str | None, runs: Iterable[DumpedRun], notes: Notes) -> Any:
    dumps = (dump for run in runs for dump in _readable_ids(run.auxiliary))
    name = given or next(filter(None, (dump.meta.get("tokenizer_path") for dump in dumps)), None)
    if name is None:
        return None
    try:
        from transformers import AutoTokenizer

        # A name that only a dump gives must not start a download.
        return AutoTokenizer.from_pretrained(name, local_files_only=given is None, trust_remote_code=False)
    except Exception as error:
        notes.info("tokenizer", f"ids are not decoded: cannot load the tokenizer {name}: {reason(error)}")
        return None
