"""A trace's file: safetensors, with the structure as JSON in its metadata. docs/formats.md describes it."""

import json
import os
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from logitcheck.errors import InputError, reason
from logitcheck.formats.atomic import atomic_path
from logitcheck.traces.facts import Facts, Quantised, name_of
from logitcheck.traces.layout import Grid, layout_of, plain_layout
from logitcheck.traces.operations import Sources
from logitcheck.traces.ranks import Held, Spread, joined
from logitcheck.traces.recording import Call, Entry, Line, Operation, Recording, Site, Step, Value
from logitcheck.traces.step import RankStep
from logitcheck.traces.step_file import step_as_json, step_from_json
from logitcheck.traces.store import write_tensor

FORMAT, VERSION = "logitcheck.trace", "1"

_DTYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
    torch.complex64: "C64",
}
_DTYPES_BY_CODE = {code: dtype for dtype, code in _DTYPES.items()}
_CALL_FLAGS = ("is_rounding", "is_detaching", "has_nan_in_padding")
_STEP_FLAGS = ("use_cache", "is_continued", "needs_loss")
_RECORDING_FIELDS = ("has_weight_gradients", "frozen", "is_training", "unused", "obstacle")
_RECORDING_FLAGS = ("is_partial", "is_random", "is_graph")
_RECORDING_DTYPES = ("autocast", "products")


class Contents(NamedTuple):
    recordings: list[Recording]
    facts: Facts
    sources: Sources
    remarks: list[str]  # on what was not recorded
    steps: Sequence[RankStep] = ()


def can_store(value: Any) -> bool:
    """Whether an argument of the model can go into the file."""
    if type(value) in (list, tuple):
        return all(map(can_store, value))
    if type(value) is dict:
        return all(type(key) is str and can_store(item) for key, item in value.items())
    if isinstance(value, Tensor):
        return type(value) is Tensor and value.dtype in _DTYPES and value.layout == torch.strided
    return type(value) in (int, float, bool, str, type(None))


def write_trace(path: str | os.PathLike[str], contents: Contents, rank: int = 0, ranks: int = 1) -> None:
    """One tensor at a time, which the safetensors package cannot do. Nor need it be installed."""
    writer = _Writer(rank)
    structure = {
        "ranks": ranks,
        "facts": asdict(contents.facts),
        "remarks": contents.remarks,
        "sources": [[*function, list(lines.items())] for function, lines in contents.sources.items()],
        "recordings": [writer.recording(recording) for recording in contents.recordings],
        "lines": list(writer.lines),
        "step": step_as_json(contents.steps[0], writer.held) if contents.steps else None,
    }
    header: dict[str, Any] = {
        "__metadata__": {"format": FORMAT, "version": VERSION, "trace": json.dumps(structure)}
    }
    # The widest first, so that every tensor is aligned.
    order, end = sorted(writer.tensors.items(), key=lambda item: -item[1][0].itemsize), 0
    for name, (dtype, shape, _) in order:
        start, end = end, end + dtype.itemsize * torch.Size(shape).numel()
        header[name] = {"dtype": _DTYPES[dtype], "shape": list(shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    try:
        with atomic_path(path) as temporary, temporary.open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            for _, (_, _, load) in order:
                write_tensor(file, load())
    except OSError as error:
        raise InputError(f"{path}: cannot write the trace: {reason(error)}") from error


def is_trace_file(path: Path) -> bool:
    with path.open("rb") as file:
        return FORMAT.encode() in file.read(256)


def read_trace(paths: Sequence[Path]) -> Contents:
    """The files of all ranks, in order. Tensors are read when they are needed."""
    readers = [_Reader(path) for path in paths]
    parts = []
    for reader in readers:
        try:
            if (ranks := reader.structure["ranks"]) != len(paths):
                raise InputError(
                    f"{reader.path}: it is one of {ranks} ranks' files, but {len(paths)} are here"
                )
            parts.append(reader.contents(readers))
        except InputError:
            raise
        except (LookupError, TypeError, ValueError, AttributeError, RuntimeError) as error:
            raise InputError(
                f"{reader.path}: the trace is damaged ({type(error).__name__}: {reason(error)})"
            ) from error
    return parts[0]._replace(
        recordings=[one for part in parts for one in part.recordings if not one.is_partial],
        sources={function: lines for part in parts for function, lines in part.sources.items()},
        steps=[step for part in parts for step in part.steps],
    )


class _Writer:
    def __init__(self, rank: int) -> None:
        self.tensors: dict[str, tuple[torch.dtype, Sequence[int], Callable[[], Tensor]]] = {}
        self.lines: dict[Line, int] = {}
        self._rank = rank

    def recording(self, recording: Recording) -> dict[str, Any]:
        step, grid = recording.step, recording.step.grid
        calls = {call: index for index, call in enumerate(recording.calls)}
        values = {
            one: index for index, one in enumerate(dict.fromkeys(e.value for e in recording.entries.values()))
        }
        return {
            **{name: getattr(step, name) for name in _STEP_FLAGS},
            **{name: getattr(recording, name) for name in _RECORDING_FIELDS},
            **{name: (dtype := getattr(recording, name)) and name_of(dtype) for name in _RECORDING_DTYPES},
            "flags": [flag for flag in _RECORDING_FLAGS if getattr(recording, flag)],
            "arguments": [[key, self._argument(value)] for key, value in step.arguments.items()],
            "grid": grid
            and [self._tensor(grid.places), self._tensor(grid.positions), grid.past, grid.is_thinned],
            "calls": [
                [
                    *(call.module, call.repeat, call.caller and calls[call.caller], self._lines(call.lines)),
                    self._lines([call.body] if call.body else []),
                    [flag for flag in _CALL_FLAGS if getattr(call, flag)],
                ]
                for call in calls
            ],
            "values": [self._value(value) for value in values],
            "entries": [
                [*entry.site, calls[entry.call], values[entry.value], entry.shape, entry.operation]
                for entry in recording.entries.values()
            ],
            "operations": [
                [calls[one.call], self._lines(one.lines), one.inputs, one.size]
                for one in recording.operations
            ],
            "samples": None if recording.samples is None else self._tensor(recording.samples),
        }

    def held(self, piece: Held) -> str:
        return self._add(piece.dtype, piece.shape, piece.load)

    def _value(self, value: Value) -> list[Any]:
        if value.piece is None:
            return [self._add(value.dtype, value.shape, value.load), value.is_per_token, None]
        return [self.held(value.piece), value.is_per_token, value.spread or Spread(self._rank, [])]

    def _argument(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return {"tensor": self._tensor(value), "requires_grad": value.requires_grad}
        if isinstance(value, dict):
            return {"dict": {key: self._argument(item) for key, item in value.items()}}
        if isinstance(value, list | tuple):
            return {type(value).__name__: [self._argument(item) for item in value]}
        return value

    def _tensor(self, tensor: Tensor) -> str:
        return self._add(tensor.dtype, tensor.shape, lambda: tensor)

    def _add(self, dtype: torch.dtype, shape: Sequence[int], load: Callable[[], Tensor]) -> str:
        self.tensors[name := str(len(self.tensors))] = dtype, shape, load
        return name

    def _lines(self, lines: Sequence[Line]) -> list[int]:
        return [self.lines.setdefault(line, len(self.lines)) for line in lines]


class _Reader:
    def __init__(self, path: Path) -> None:
        from safetensors import SafetensorError, safe_open

        self.path = path
        try:
            self._file = safe_open(path, "pt")
            metadata = self._file.metadata() or {}
            self.structure = json.loads(metadata.get("trace", "{}"))
        except (SafetensorError, OSError, ValueError, RecursionError) as error:
            raise InputError(f"{path}: cannot read it as a trace: {reason(error)}") from error
        if metadata.get("format") != FORMAT:
            raise InputError(f"{path}: it is not a trace; logitcheck.trace writes those")
        if metadata.get("version") != VERSION:
            raise InputError(
                f"{path}: it is a trace of version {metadata.get('version')!r}, and this logitcheck reads "
                f"version {VERSION}; upgrade logitcheck"
            )
        self._names = set(self._file.keys())
        self._recordings: list[Recording] = []

    def contents(self, ranks: Sequence["_Reader"]) -> Contents:
        data = self.structure
        facts = data["facts"] | {
            "quantised": {k: Quantised(*v) for k, v in data["facts"]["quantised"].items()}
        }
        for dtype in [*(dtype for dtype, _ in facts["weights"].values()), *facts["buffers"].values()]:
            _float_dtype(dtype)
        self._lines = [Line(str(file), int(number), int(start)) for file, number, start in data["lines"]]
        self._recordings = [
            self._recording(one, index, ranks) for index, one in enumerate(data["recordings"])
        ]
        step = data.get("step")
        return Contents(
            self._recordings,
            Facts(**facts),
            {(file, start): dict(lines) for file, start, lines in data["sources"]},
            [str(remark) for remark in data["remarks"]],
            [step_from_json(step, Facts(**facts), self._recordings, self._held)] if step else [],
        )

    def piece(self, index: int, site: Site) -> Tensor:
        """This rank's part of a DTensor."""
        entries = self._recordings[index].entries if index < len(self._recordings) else {}
        if site not in entries or (held := entries[site].value.piece) is None:
            raise InputError(f"{self.path}: it lacks its piece of a tensor of {site.module or 'the model'}")
        return held.load()

    def _recording(self, data: dict[str, Any], index: int, ranks: Sequence["_Reader"]) -> Recording:
        grid = None
        if data["grid"]:
            places, positions, past, is_thinned = data["grid"]
            grid = Grid(self._loader(places)(), self._loader(positions)(), int(past), bool(is_thinned))
        arguments = {key: self._argument(value) for key, value in data["arguments"]}
        step = Step(arguments, grid, **{name: data[name] for name in _STEP_FLAGS})
        recording = Recording(step, **{name: data[name] for name in _RECORDING_FIELDS})
        vars(recording).update({name: data[name] and _float_dtype(data[name]) for name in _RECORDING_DTYPES})
        vars(recording).update({flag: flag in data.get("flags", ()) for flag in _RECORDING_FLAGS})
        for module, repeat, caller, lines, body, flags in data["calls"]:
            call = Call(module, repeat, None if caller is None else recording.calls[caller], self._at(lines))
            call.body = next(iter(self._at(body)), None)
            vars(call).update({flag: flag in flags for flag in _CALL_FLAGS})
            recording.calls.append(call)
        recording.operations = [
            Operation(recording.calls[call], self._at(lines), tuple(map(int, inputs)), int(size))
            for call, lines, inputs, size in data["operations"]
        ]
        if recording.operations:
            recording.samples = self._loader(data["samples"])().view(len(recording.operations), -1)
        values: dict[int, Value] = {}
        for *fields, call, value, shape, operation in data["entries"]:
            site = Site(*fields)
            if value not in values:
                piece_of = partial(_piece_of, ranks, index, site)
                values[value] = self._value(data["values"][value], torch.Size(shape), grid, piece_of)
            recording.entries[site] = Entry(
                site, recording.calls[call], values[value], tuple(shape), operation
            )
        return recording

    def _value(
        self, data: list[Any], shape: torch.Size, grid: Grid | None, piece_of: Callable[[int], Tensor]
    ) -> Value:
        name, is_per_token, stored_spread = data
        held = self._held(name)
        if stored_spread is None:
            rows, width = held.shape
            if is_per_token and (grid is None or rows != grid.count):
                raise ValueError(f"tensor {name} has no row for each token")
            return Value((rows, width), held.dtype, bool(is_per_token), held.load)
        spread = Spread(*stored_spread) if stored_spread[1] else None
        if not spread and held.shape != shape:
            raise ValueError(f"tensor {name} has not the shape {list(shape)}")
        # The gradient of what the model returned is kept with its padding.
        layout = (layout_of(shape, grid) if is_per_token or spread else None) or plain_layout(shape)

        def load() -> Tensor:
            return layout.rows(joined(spread, piece_of) if spread else held.load())

        return Value(layout.shape_of_rows(shape), held.dtype, layout.grid is not None, load, held, spread)

    def _held(self, name: str) -> Held:
        load, stored = self._loader(name), self._file.get_slice(name)
        return Held(load, tuple(stored.get_shape()), _DTYPES_BY_CODE[stored.get_dtype()])

    def _argument(self, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        if "tensor" in data:
            return self._loader(data["tensor"])().clone().requires_grad_(data["requires_grad"])
        if "dict" in data:
            return {key: self._argument(item) for key, item in data["dict"].items()}
        items = [self._argument(item) for item in data["list" if "list" in data else "tuple"]]
        return items if "list" in data else tuple(items)

    def _loader(self, name: str) -> Callable[[], Tensor]:
        if name not in self._names:
            raise KeyError(name)
        return partial(self._file.get_tensor, name)

    def _at(self, indices: Sequence[int]) -> tuple[Line, ...]:
        return tuple(self._lines[index] for index in indices)


def _piece_of(ranks: Sequence[_Reader], index: int, site: Site, rank: int) -> Tensor:
    return ranks[rank].piece(index, site)


def _float_dtype(name: str) -> torch.dtype:
    return {name_of(dtype): dtype for dtype in _DTYPES if dtype.is_floating_point}[name]
