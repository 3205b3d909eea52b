"""A checkpoint on SGLang, whose `forward_hooks` let us into the process that holds the model."""

import inspect
import os
import sys
import tempfile
import threading
from contextlib import ExitStack
from multiprocessing.connection import Client, Listener
from pathlib import Path
from typing import Any

from torch import nn

import logitcheck
from logitcheck.runners.frameworks.engine_tap import EngineRunner, Generation, Tap, engine_options, patched
from logitcheck.runners.process import ProcessRunner
from logitcheck.runners.worker import answer_questions, ask
from logitcheck.traces.file import Contents, write_trace
from logitcheck.traces.trace import Trace


class SglangModel(ProcessRunner):
    """A model for `check_model` as SGLang runs it: without CUDA graphs, and without its radix cache.

    >>> lc.check_model(lc.SglangModel("./checkpoint", dtype="bfloat16"), reference)  # doctest: +SKIP

    The engine is started for each check. In a `with` block it stays up for several.

    Args:
        model: a Hugging Face name or folder.
        python: the interpreter of SGLang's environment; by default this one. It needs nothing of ours.
        timeout: the seconds that starting the engine, and each run of a probe, may take.
        options: for `sglang.Engine`, such as `dtype`, `attention_backend` or `context_length`.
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
            f"{os.fspath(model)} on SGLang", _Sglang, (os.fspath(model), options), python, timeout
        )


class _Sglang(EngineRunner):
    def __init__(self, model: str, options: dict[str, Any]) -> None:
        import sglang

        # The scheduler's process imports the hook by name, and must get nothing else of our environment.
        self._folder = Path(tempfile.mkdtemp())
        (self._folder / "logitcheck").symlink_to(Path(logitcheck.__file__).parent)
        sys.path.insert(0, str(self._folder))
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
            }
            needed["forward_hooks"] = [*options.get("forward_hooks", ()), hook]  # type: ignore[assignment]
            self._engine = sglang.Engine(model_path=model, **{"skip_tokenizer_init": True} | options | needed)
            self._connection = listener.accept()
        self.tap, self.facts = self, ask(self._connection, "describe")
        self.max_tokens = self._engine.tokenizer_manager.max_req_input_len - 2

    def generate(self, generations: list[Generation]) -> None:
        sampling = [
            {"temperature": 0, "max_new_tokens": one.new_tokens, "ignore_eos": True} for one in generations
        ]
        self._engine.generate(
            input_ids=[one.ids[: one.prompt] for one in generations], sampling_params=sampling
        )

    def begin(self, *arguments: Any) -> None:
        ask(self._connection, "begin", *arguments)

    def end(self, steps: Any) -> Trace:
        ask(self._connection, "write", steps, path := self._folder / "trace.safetensors")
        trace = Trace.load(path)
        path.unlink()  # it stays readable until the trace is let go
        return trace

    def tensor(self, name: str) -> Any:
        return ask(self._connection, "tensor", name)


def connect(config: dict[str, Any]) -> None:
    """SGLang's hook factory. A hook is told no name, so the model is taken from the caller."""
    callers = (value for frame in inspect.stack(0)[1:] for value in frame.frame.f_locals.values())
    tap = _SglangTap(next(value for value in callers if isinstance(value, nn.Module)))
    threading.Thread(target=answer_questions, args=(Client(config["address"]), tap), daemon=True).start()


class _SglangTap(Tap):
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
            every_row = LogitsMetadata(forward_mode=ForwardMode.DECODE)
            rows.append(run(input_ids, hidden, head, every_row).next_token_logits.clone())
            return run(input_ids, hidden, head, *args, **kwargs)

        def forward(run: Any, input_ids: Any, positions: Any, *args: Any, **kwargs: Any) -> Any:
            output = self.watch(
                input_ids, positions, lambda: (run(input_ids, positions, *args, **kwargs), rows.pop())
            )
            self.force(output.next_token_logits)
            return output

        processor = next(one for one in self.model.modules() if type(one).__name__ == "LogitsProcessor")
        patched(context, processor, "forward", process)
        patched(context, self.model, "forward", forward)
