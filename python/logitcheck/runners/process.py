"""A model in another process, and so in any other environment."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

import logitcheck
from logitcheck.errors import InputError, reason
from logitcheck.report.text import printable
from logitcheck.runners.graph import LazyTensors
from logitcheck.runners.models.building import build_model, import_callable
from logitcheck.runners.module import ModuleRunner
from logitcheck.runners.runner import Request, Runner
from logitcheck.runners.worker import WorkerError, receive, send
from logitcheck.traces.trace import Trace

# It loads our package by its path, so that nothing else of this environment gets into the other.
_BOOTSTRAP = """
import importlib.util, sys
if sys.version_info < (3, 10):
    sys.exit("it is Python %d.%d, and 3.10 or later is needed" % sys.version_info[:2])
spec = importlib.util.spec_from_file_location("logitcheck", sys.argv[1])
sys.modules["logitcheck"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["logitcheck"])
from logitcheck.runners.worker import serve
serve(int(sys.argv[2]))
"""
_LAST_LINES = 3


class ProcessRunner(Runner):
    """`build(*setup)` makes the runner in the other process, which imports it by name."""

    def __init__(
        self,
        title: str,
        build: Callable[..., Runner],
        setup: Sequence[Any],
        python: str | os.PathLike[str] | None,
        timeout: float,
    ) -> None:
        if (found := shutil.which(python or sys.executable)) is None:
            raise InputError(f"{python}: there is no Python interpreter here")
        if not timeout > 0:
            raise InputError(f"timeout must be above 0, not {timeout}")
        self._python, self._timeout, self._setup = found, timeout, (build, setup)
        self._title, self._lifetime = f"{title} under {found}" if python else title, ExitStack()
        self._is_up = False

    def __enter__(self) -> "ProcessRunner":
        self._lifetime.enter_context(self.started())
        return self

    def __exit__(self, *_: object) -> None:
        self._lifetime.close()

    @contextmanager
    def started(self) -> Iterator[None]:
        if self._is_up:
            yield
            return
        with ExitStack() as context:
            self._folder = Path(context.enter_context(tempfile.TemporaryDirectory(prefix="logitcheck-")))
            self._log = context.enter_context(tempfile.TemporaryFile())
            ours, theirs = socket.socketpair()  # apart from standard output, which the model may print to
            self._connection = context.enter_context(Connection(ours.detach()))
            with theirs:
                self._process = self._spawned(theirs.fileno(), self._log)
            context.callback(self._stop)
            attributes, names = self._ask("load the model", "load", *self._setup)
            vars(self).update(attributes)
            self._tensors = LazyTensors(names, partial(self._ask, "send a weight", "tensor"))
            self._is_up = True
            context.callback(setattr, self, "_is_up", False)
            yield

    def record(self, request: Request) -> Trace:
        path = self._folder / "trace.safetensors"
        self._ask("run a probe", "record", request, str(path))
        trace = Trace.load(path)
        path.unlink()  # it stays readable until the trace is let go
        for recording, step in zip(trace.recordings, request.steps, strict=True):
            recording.step = step
        return trace

    def tensors(self) -> Mapping[str, Tensor]:
        return self._tensors

    def has_parameter(self, name: str) -> bool:
        return self._ask("read its signature", "has_parameter", name)

    def call_module(self, name: str, argument: Tensor) -> Tensor | None:
        return self._ask("call a module", "call", name, argument)

    def _spawned(self, channel: int, log: IO[bytes]) -> subprocess.Popen[bytes]:
        environment = dict(os.environ, TMPDIR=str(self._folder))  # so that its temporary files are deleted
        if self._python != sys.executable:  # these describe our own environment
            environment = {
                name: value for name, value in environment.items() if name not in ("PYTHONPATH", "PYTHONHOME")
            }
        command = [self._python, "-B", "-c", _BOOTSTRAP, logitcheck.__file__, str(channel)]
        streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        try:
            return subprocess.Popen(
                command, pass_fds=[channel], env=environment, start_new_session=True, **streams
            )
        except OSError as error:
            raise InputError(f"{self._python}: cannot start it: {reason(error)}") from error

    def _ask(self, purpose: str, *question: Any) -> Any:
        try:
            send(self._connection, question)
            if not self._connection.poll(self._timeout):
                raise InputError(
                    f"{self._title} did not {purpose} within {self._timeout:g} s, and was stopped; "
                    f"timeout= gives it longer{self._last_output()}"
                )
            answer = receive(self._connection)
        except (EOFError, ConnectionError) as error:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(5)
            status = self._process.returncode or 0
            end = (
                f"was killed by {signal.Signals(-status).name}"
                if status < 0
                else f"ended with status {status}"
            )
            raise InputError(f"{self._title} {end} when it was to {purpose}{self._last_output()}") from error
        if isinstance(answer, WorkerError):
            raise InputError(f"{self._title} could not {purpose}: {answer}{self._last_output()}")
        if isinstance(answer, BaseException):
            raise answer
        return answer

    def _last_output(self) -> str:
        size = os.fstat(self._log.fileno()).st_size
        lines = os.pread(self._log.fileno(), 4096, max(size - 4096, 0)).decode(errors="replace").split("\n")
        last = [printable(line.strip(), 300) for line in lines if line.strip()][-_LAST_LINES:]
        return f". Its last output: {' | '.join(last)}" if last else ""

    def _stop(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)  # and whatever the model started
        self._process.wait()


class Subprocess(ProcessRunner):
    """A torch model that runs in a process of its own, and so in any environment. Give it as `actual`.

    The process lives for one check, or for the whole of a `with` block. If it dies or stops answering, the
    check raises an `InputError` with its last output.

    Args:
        model: A Hugging Face name or folder; or `file.py:function` or `module:function`, for a function that
            takes no arguments and returns a torch module.
        python: The other environment's interpreter, and by default this one. It needs Python 3.10 or later,
            torch, and whatever the model imports. It does not need logitcheck.
        dtype: `"float32"`, `"bfloat16"` or `"float16"`. By default a Hugging Face model is loaded in float32,
            and a function's model stays as it is returned.
        device: Where the model runs, such as `"cuda"`.
        attn_implementation: The attention of a Hugging Face model, such as `"eager"` or `"sdpa"`.
        trust_remote_code: Whether to run code that comes with a Hugging Face model.
        call: `file.py:function`, for a model with another signature. See `call` of `check_model`.
        timeout: How many seconds loading the model, and each run of a probe, may take.

    Raises:
        InputError: If `python` is not a program, or `dtype` or `timeout` cannot be used.

    Examples:
        >>> _ = open("port.py", "w").write("import torch\\ndef build(): return torch.nn.GELU('tanh')")
        >>> port = lc.Subprocess("port.py:build")
        >>> lc.check_model(port, torch.nn.GELU(), inputs=(torch.randn(4, 64),)).passed
        False
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        python: str | os.PathLike[str] | None = None,
        dtype: torch.dtype | str | None = None,
        device: str | None = None,
        attn_implementation: str | None = None,
        trust_remote_code: bool = False,
        call: str | None = None,
        timeout: float = 600,
    ) -> None:
        dtype = None if dtype is None else str(dtype).removeprefix("torch.")
        if dtype not in (None, "float32", "bfloat16", "float16"):
            raise InputError(f"dtype must be float32, float16 or bfloat16, not {dtype!r}")
        setup = {"dtype": dtype, "device": device, "attention": attn_implementation}
        options = os.fspath(model), call, setup | {"trust_remote_code": trust_remote_code}
        super().__init__(os.fspath(model), _built, options, python or sys.executable, timeout)


def _built(source: str, call: str | None, setup: dict[str, Any]) -> Runner:
    return ModuleRunner("actual", build_model(source, **setup), import_callable(call) if call else None)
