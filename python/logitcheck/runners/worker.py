"""The other end of a `Subprocess`. It runs in the user's other environment, and so imports torch alone."""

import io
import os
import pickle
import threading
import time
import traceback
from contextlib import ExitStack
from multiprocessing.connection import Connection
from typing import Any

import torch
from torch import Tensor

from logitcheck.errors import InputError, described
from logitcheck.runners.models.building import build_model, import_callable
from logitcheck.runners.module import ModuleRunner
from logitcheck.runners.runner import CrashError, Request, UnsupportedError
from logitcheck.traces.facts import name_of
from logitcheck.traces.file import Contents, write_trace
from logitcheck.traces.store import write_tensor


def serve(channel: int) -> None:
    threading.Thread(target=_end_with_parent, args=(os.getppid(),), daemon=True).start()
    with Connection(channel) as connection, ExitStack() as context:
        worker = _Worker(context)
        while True:
            try:
                method, *arguments = receive(connection)
                answer = getattr(worker, method)(*arguments)
            except EOFError:
                return
            except (InputError, UnsupportedError, CrashError) as error:
                answer = error
            except (
                Exception
            ) as error:  # a lack of memory, or a fault of ours: neither is a verdict on the model
                traceback.print_exc()
                answer = InputError(f"the other process could not {method} the model: {described(error)}")
            send(connection, answer)


def send(connection: Connection, message: Any) -> None:
    buffer = io.BytesIO()
    _Pickler(buffer, protocol=4).dump(message)
    connection.send_bytes(buffer.getbuffer())


def receive(connection: Connection) -> Any:
    return pickle.loads(connection.recv_bytes())


class _Worker:
    def __init__(self, context: ExitStack) -> None:
        self._context = context

    def load(self, source: str, call: str | None, setup: dict[str, Any]) -> Any:
        self._runner = ModuleRunner(
            "actual", build_model(source, **setup), import_callable(call) if call else None
        )
        self._context.enter_context(self._runner.started())
        self._tensors = self._runner.tensors()
        return self._runner.facts, self._runner.why_not_widened

    def record(self, request: Request, path: str) -> None:
        trace = self._runner.record(request)
        for recording in trace.recordings:  # the other end has them
            recording.step = type(recording.step)({}, recording.step.grid)
        write_trace(path, Contents(trace.recordings, trace.facts, trace.sources, trace.remarks))

    def has_parameter(self, name: str) -> bool:
        return self._runner.has_parameter(name)

    def call(self, name: str, argument: Tensor) -> Tensor | None:
        return self._runner.call_module(name, argument)

    def tensor(self, name: str) -> Tensor:
        return self._tensors[name].detach()


class _Pickler(pickle.Pickler):
    """Tensors go as their bytes, since torch's own pickles differ between its releases."""

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return NotImplemented
        data = io.BytesIO()
        write_tensor(data, value)
        return _tensor, (data.getvalue(), name_of(value.dtype), list(value.shape), value.requires_grad)


def _tensor(data: bytes, dtype: str, shape: list[int], requires_grad: bool) -> Tensor:
    kind = getattr(torch, dtype)
    flat = torch.frombuffer(bytearray(data), dtype=kind) if data else torch.empty(0, dtype=kind, device="cpu")
    return flat.view(shape).requires_grad_(requires_grad)


def _end_with_parent(parent: int) -> None:
    """A model that hangs would otherwise outlive a check that was killed."""
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)
