"""A checkpoint on vLLM, which gives its model to `LLM.apply_model`."""

import os
from contextlib import ExitStack
from typing import Any

from logitcheck.runners.frameworks.engine_recording import (
    EngineRecorder,
    EngineRunner,
    EngineSequence,
    engine_options,
    wrap_method,
)
from logitcheck.runners.process import ProcessRunner


class VllmModel(ProcessRunner):
    """A model as vLLM runs it, to be given to `check_model`.

    The engine is started for each check, in a process of its own. It runs on one device,
    in eager mode and without its prefix cache. In a `with` block it stays up for several checks.

    Args:
        model: A Hugging Face name or folder.
        python: The interpreter of the environment that has vLLM; by default this one. logitcheck need not
            be installed there.
        timeout: The seconds that starting the engine, and each run of a probe, may take.
        **options: Keywords for `vllm.LLM`, such as `dtype`, `quantization` or `max_model_len`.

    Raises:
        InputError: The options ask for more than one device, or `python` is no interpreter.

    Examples:
        >>> with lc.VllmModel("./checkpoint", dtype="bfloat16") as engine:  # doctest: +SKIP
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
        options = engine_options(
            "vLLM", options, "tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size"
        )
        super().__init__(
            f"{os.fspath(model)} on vLLM", _VllmRunner, (os.fspath(model), options), python, timeout
        )


class _VllmRunner(EngineRunner):
    def __init__(self, model: str, options: dict[str, Any]) -> None:
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # keeps the model in this process
        import vllm

        needed = {"enforce_eager": True, "enable_prefix_caching": False, "async_scheduling": False}
        self._engine = vllm.LLM(model, **{"skip_tokenizer_init": True} | options | needed)
        (self.recorder,) = self._engine.apply_model(_VllmRecorder)
        self.facts = self.recorder.facts
        self.max_tokens = self._engine.llm_engine.model_config.max_model_len - 1

    def generate(self, sequences: list[EngineSequence]) -> None:
        import vllm

        prompts = [{"prompt_token_ids": one.prompt} for one in sequences]
        sampling = [
            vllm.SamplingParams(temperature=0, max_tokens=one.new_tokens, ignore_eos=True, detokenize=False)
            for one in sequences
        ]
        self._engine.generate(prompts, sampling, use_tqdm=False)


class _VllmRecorder(EngineRecorder):
    def hook(self, context: ExitStack) -> None:
        logits_of = self.model.compute_logits

        def forward(run: Any, input_ids: Any, positions: Any, **kwargs: Any) -> Any:
            def both() -> tuple[Any, Any]:
                hidden = run(input_ids=input_ids, positions=positions, **kwargs)
                return hidden, logits_of(hidden)  # type: ignore[operator]

            return self.record_pass(input_ids, positions, both)

        wrap_method(context, self.model, "forward", forward)
        wrap_method(context, self.model, "compute_logits", lambda run, *args: self.teacher_force(run(*args)))
