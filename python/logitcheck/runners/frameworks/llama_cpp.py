"""A GGUF file on the user's own llama.cpp. It runs in a process of its own, since ggml aborts on an error."""

import ctypes
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from logitcheck.errors import InputError
from logitcheck.runners.frameworks.gguf_weights import read_gguf
from logitcheck.runners.frameworks.llama_cpp_build import built_tracer, find_library
from logitcheck.runners.graph import Graph, GraphRunner
from logitcheck.runners.process import ProcessRunner
from logitcheck.runners.runner import CrashError, UnsupportedError

_DTYPES = {b"f32": torch.float32, b"f16": torch.float16, b"bf16": torch.bfloat16, b"i32": torch.int32}
_TEXT, _SIZES, _ADDRESS = ctypes.c_char_p, ctypes.POINTER(ctypes.c_int64), ctypes.c_void_p
_REPORT = ctypes.CFUNCTYPE(None, _TEXT, _TEXT, _TEXT, _SIZES, _SIZES, _ADDRESS, ctypes.c_size_t)


class LlamaCppModel(ProcessRunner):
    """A GGUF file, quantised or not, as llama.cpp runs it, to be given to `check_model`.

    It needs `pip install 'logitcheck[llama-cpp]'`, llama.cpp with its headers, and a C++ compiler (`c++`, or
    the variable `CXX`). A small tracer is compiled on first use, and is kept in `~/.cache/logitcheck`.

    Args:
        path: The GGUF file, or the first part of one that is split.
        library: The `libllama` to use, or the folder in which llama.cpp is built or installed. By default,
            the one that belongs to `llama-server` on the PATH.
        gpu_layers: How many layers run on a GPU.
        flash_attention: Whether to use llama.cpp's flash attention. On a CPU that kernel sums in 16 bits, so
            a long sequence may fail.
        timeout: The seconds that loading the model, and each run of a probe, may take.

    Raises:
        InputError: The file, the library, its headers or the compiler is missing.

    Examples:
        >>> result = lc.check_model(lc.LlamaCppModel("model-Q4_K_M.gguf"), reference)  # doctest: +SKIP
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        library: str | os.PathLike[str] | None = None,
        gpu_layers: int = 0,
        flash_attention: bool = False,
        timeout: float = 600,
    ) -> None:
        if not os.path.isfile(path):
            raise InputError(f"{os.fspath(path)}: no such file")
        found = find_library(library)
        setup = (
            Path(path),
            built_tracer(found),
            found.parent,
            gpu_layers,
            flash_attention,
            torch.get_num_threads(),
        )
        super().__init__(f"{os.fspath(path)} on {found}", _LlamaCppRunner, setup, None, timeout)


class _LlamaCppRunner(GraphRunner):
    takes, has_cache = ("input_ids", "attention_mask"), True
    why_not_widened = "llama.cpp keeps its cache in 16 bits"

    def __init__(
        self, path: Path, tracer: Path, backends: Path, gpu_layers: int, is_flash: bool, threads: int
    ) -> None:
        self.facts, self._tensors = read_gguf(path)
        os.environ["GGML_NO_BACKTRACE"] = "1"  # a debugger's lines would bury the reason for an abort
        self._library, self._report = ctypes.CDLL(str(tracer)), _REPORT(self._on_node)
        self._library.tracer_load.restype = self._library.tracer_decode.restype = _ADDRESS
        self._library.tracer_begin.restype = ctypes.c_bool
        self._state = _ADDRESS(
            self._library.tracer_load(os.fsencode(path), os.fsencode(backends), gpu_layers, self._report)
        )
        if not self._state:
            raise RuntimeError("llama.cpp cannot load it")
        self._options, self._vocabulary = (threads, is_flash), self._library.tracer_vocabulary(self._state)

    def tensors(self) -> Mapping[str, Tensor]:
        return self._tensors

    def run(self, graph: Graph) -> Any:
        """llama.cpp takes no padding, so the padded tokens are left out, and their rows are zeros."""
        step, ids = graph.step, graph.arguments["input_ids"]
        if step.grid is None or not 0 <= ids.min() <= ids.max() < self._vocabulary:
            raise UnsupportedError(f"takes only ids below {self._vocabulary}", is_offered=True)
        if not step.is_continued:
            sizes = [one.arguments["input_ids"].numel() for one in graph.request.steps]
            if not self._library.tracer_begin(self._state, sum(sizes), max(sizes), len(ids), *self._options):
                raise MemoryError(f"llama.cpp has no room for {sum(sizes)} tokens")
            self._sequences = torch.arange(len(ids))
        self._sequences = self._sequences if step.order is None else self._sequences[step.order]
        mask = graph.arguments.get("attention_mask", torch.ones_like(ids))
        self._error: Exception | None = None
        self._graph, self._is_real = graph, mask[:, -ids.shape[1] :].bool()
        columns = [
            one[self._is_real].int()
            for one in (ids, step.grid.positions, self._sequences[:, None].expand_as(ids))
        ]
        address = self._library.tracer_decode(
            self._state, count := len(columns[0]), *(_ADDRESS(one.data_ptr()) for one in columns)
        )
        if self._error:
            raise self._error
        if not address:
            raise CrashError("", "llama_decode refuses the batch")
        graph.recording.products = torch.float16
        return {
            "logits": self._padded(
                _tensor_at(address, 4 * count * self._vocabulary, torch.float32).view(count, -1)
            )
        }

    def _on_node(self, *node: Any) -> None:
        try:
            self._add(*node)
        except Exception as error:  # ctypes would drop it
            self._error = error

    def _add(
        self, name: bytes, weight: bytes, kind: bytes, sizes: Any, strides: Any, address: int, size: int
    ) -> None:
        count, dtype, shape = int(self._is_real.sum()), _DTYPES.get(kind), sizes[:4][::-1]
        slowest = next((one for one in shape[:-1] if one != 1), 1)
        if dtype and size and count in (slowest, 1):  # it has a row for each token
            values = _tensor_at(address, size, dtype).as_strided(
                shape, [one // dtype.itemsize for one in strides[:4][::-1]]
            )
            owner = re.search(r"[\w.]+(?=\.(weight|bias))", weight.decode(errors="replace"))
            node = owner[0] if owner else name.decode(errors="replace")
            self._graph.add(node, self._padded(values.reshape(count, -1)))

    def _padded(self, rows: Tensor) -> Tensor:
        if self._is_real.all():
            return rows.view(*self._is_real.shape, -1)
        return rows.new_zeros(*self._is_real.shape, rows.shape[1]).index_put_((self._is_real,), rows)


def _tensor_at(address: int, size: int, dtype: torch.dtype) -> Tensor:
    return torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=dtype)
