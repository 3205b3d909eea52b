"""The other end of a `ProcessRunner`. It runs in the user's other environment, and so imports torch alone."""

import io
import os
import pickle
import signal
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from multiprocessing.connection import Connection
from typing import Any

import torch
from torch import Tensor

from logitcheck.errors import InputError, described
from logitcheck.runners.runner import CrashError, Request, Runner, UnsupportedError
from logitcheck.traces.facts import name_of
from logitcheck.traces.file import Contents, write_trace
from logitcheck.traces.store import write_tensor


class WorkerError(Exception):
    """What the other process raised, in words."""


def serve(channel: int) -> None:
    threading.Thread(target=_end_with_parent, args=(os.getppid(),), daemon=True).start()
    with ExitStack() as context:
        answer_questions(Connection(channel), _Worker(context))


def answer_questions(connection: Connection, server: object) -> None:
    """Each is the name of one of its methods, and the arguments."""
    while True:
        try:
            method, *arguments = receive(connection)
            answer = getattr(server, method)(*arguments)
        except EOFError:
            return
        except (InputError, UnsupportedError, CrashError) as error:
            answer = error
        except Exception as error:  # a lack of memory, or a fault of ours: neither is a verdict on the model
            answer = WorkerError(described(error))
        send(connection, answer)


def ask(connection: Connection, *question: Any) -> Any:
    send(connection, question)
    if isinstance(answer := receive(connection), BaseException):
        raise answer
    return answer


def send(connection: Connection, message: Any) -> None:
    buffer = io.BytesIO()
    _Pickler(buffer, protocol=4).dump(message)
    connection.send_bytes(buffer.getbuffer())


def receive(connection: Connection) -> Any:
    return pickle.loads(connection.recv_bytes())


class _Worker:
    def __init__(self, context: ExitStack) -> None:
        self._context = context

    def load(self, build: Callable[..., Runner], setup: Sequence[Any]) -> Any:
        self._runner = runner = build(*setup)
        self._context.enter_context(runner.started())
        self._tensors = runner.tensors() or {}
        names = "facts", "why_not_widened", "max_tokens", "longest_whole"
        return {name: getattr(runner, name) for name in names}, list(self._tensors)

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
    os.killpg(0, signal.SIGKILL)  # and whatever it started
