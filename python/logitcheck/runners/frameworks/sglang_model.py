"""A checkpoint on SGLang, whose `forward_hooks` let us into the process that holds the model."""

import inspect
import os
import sys
import tempfile
import threading
from contextlib import ExitStack
from functools import partial
from multiprocessing.connection import Client, Listener
from pathlib import Path
from typing import Any

from torch import nn

import logitcheck
from logitcheck.runners.frameworks.engine_recording import (
    EngineRecorder,
    EngineRunner,
    EngineSequence,
    engine_options,
    wrap_method,
)
from logitcheck.runners.process import ProcessRunner
from logitcheck.runners.worker import answer_questions, ask
from logitcheck.traces.file import Contents, write_trace
from logitcheck.traces.trace import Trace


class SglangModel(ProcessRunner):
    """A model as SGLang runs it, to be given to `check_model`.

    The engine is started for each check, in a process of its own. It runs on one device,
    without CUDA graphs and without its prefix cache. In a `with` block it stays up for several checks.

    Args:
        model: A Hugging Face name or folder.
        python: The interpreter of the environment that has SGLang; by default this one. logitcheck need not
            be installed there.
        timeout: The seconds that starting the engine, and each run of a probe, may take.
        **options: Keywords for `sglang.Engine`, such as `dtype`, `attention_backend` or `context_length`.

    Raises:
        InputError: The options ask for more than one device, or `python` is no interpreter.

    Examples:
        >>> with lc.SglangModel("./checkpoint", dtype="bfloat16") as engine:  # doctest: +SKIP
        ...     result = lc.check_model(engine, reference)
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        python: str | os.PathLike[str] | None = None,
        timeout: float = 900,
        **options: Any,
    ) -> None:
        options = engine_options("SGLang", options, "tp_size", "pp_size", "dp_size")
        super().__init__(
            f"{os.fspath(model)} on SGLang", _SglangRunner, (os.fspath(model), options), python, timeout
        )


class _SglangRunner(EngineRunner):
    def __init__(self, model: str, options: dict[str, Any]) -> None:
        import sglang

        # The scheduler's process imports the hook by name, and must get nothing else of our environment.
        folder = Path(tempfile.mkdtemp())
        (folder / "logitcheck").symlink_to(Path(logitcheck.__file__).parent)
        sys.path.insert(0, str(folder))
        with Listener(family="AF_UNIX") as listener:
            hook = {
                "target_modules": ["none"],
                "hook_factory": f"{__name__}:connect",
                "config": {"address": listener.address},
            }
            needed = {
                "disable_cuda_graph": True,
                "disable_radix_cache": True,
                "disable_overlap_schedule": True,
                "forward_hooks": [*options.get("forward_hooks", ()), hook],
            }
            self._engine = sglang.Engine(model_path=model, **{"skip_tokenizer_init": True} | options | needed)
            self.recorder = _RemoteRecorder(listener.accept(), folder)
        self.facts = self.recorder.facts
        self.max_tokens = self._engine.tokenizer_manager.max_req_input_len - 2

    def generate(self, sequences: list[EngineSequence]) -> None:
        sampling = [
            {"temperature": 0, "max_new_tokens": one.new_tokens, "ignore_eos": True} for one in sequences
        ]
        self._engine.generate(input_ids=[one.prompt for one in sequences], sampling_params=sampling)


class _RemoteRecorder:
    """Stands for the `_SglangRecorder` in the scheduler's process."""

    def __init__(self, connection: Any, folder: Path) -> None:
        self._ask, self._path = partial(ask, connection), folder / "trace.safetensors"
        self.facts = self._ask("describe")
        self.begin, self.tensor = partial(self._ask, "begin"), partial(self._ask, "tensor")

    def end(self, steps: Any) -> Trace:
        self._ask("write", steps, self._path)
        trace = Trace.load(self._path)
        self._path.unlink()  # the open trace can still read it
        return trace


def connect(config: dict[str, Any]) -> None:
    """SGLang's hook factory. It is not given the model, so that is found among its callers' variables."""
    callers = (value for frame in inspect.stack(0)[1:] for value in frame.frame.f_locals.values())
    recorder = _SglangRecorder(next(value for value in callers if isinstance(value, nn.Module)))
    threading.Thread(target=answer_questions, args=(Client(config["address"]), recorder), daemon=True).start()


class _SglangRecorder(EngineRecorder):
    def describe(self) -> Any:
        return self.facts

    def write(self, steps: Any, path: Path) -> None:
        trace = self.end(steps)
        write_trace(path, Contents(trace.recordings, trace.facts, trace.sources, []))

    def hook(self, context: ExitStack) -> None:
        from sglang.srt.layers.logits_processor import LogitsMetadata
        from sglang.srt.model_executor.forward_batch_info import ForwardMode

        rows: list[Any] = []

        def process(run: Any, input_ids: Any, hidden: Any, head: Any, *args: Any, **kwargs: Any) -> Any:
            # SGLang computes logits only for each sequence's last token, but in decoding that is every row.
            every_row = LogitsMetadata(forward_mode=ForwardMode.DECODE)
            rows.append(run(input_ids, hidden, head, every_row).next_token_logits.clone())
            return run(input_ids, hidden, head, *args, **kwargs)

        def forward(run: Any, input_ids: Any, positions: Any, *args: Any, **kwargs: Any) -> Any:
            output = self.record_pass(
                input_ids, positions, lambda: (run(input_ids, positions, *args, **kwargs), rows.pop())
            )
            self.teacher_force(output.next_token_logits)
            return output

        processor = next(one for one in self.model.modules() if type(one).__name__ == "LogitsProcessor")
        wrap_method(context, processor, "forward", process)
        wrap_method(context, self.model, "forward", forward)
