"""A checkpoint on vLLM, which gives its model to `LLM.apply_model`."""

import os
from contextlib import ExitStack
from typing import Any

from logitcheck.runners.frameworks.engine_tap import EngineRunner, Generation, Tap, engine_options, patched
from logitcheck.runners.process import ProcessRunner


class VllmModel(ProcessRunner):
    """A model for `check_model` as vLLM runs it: in eager mode, and without its prefix cache.

    >>> lc.check_model(lc.VllmModel("./checkpoint", dtype="bfloat16"), reference)  # doctest: +SKIP

    The engine is started for each check. In a `with` block it stays up for several.

    Args:
        model: a Hugging Face name or folder.
        python: the interpreter of vLLM's environment; by default this one. It needs nothing of ours.
        timeout: the seconds that starting the engine, and each run of a probe, may take.
        options: for `vllm.LLM`, such as `dtype`, `quantization` or `max_model_len`.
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
        super().__init__(f"{os.fspath(model)} on vLLM", _Vllm, (os.fspath(model), options), python, timeout)


class _Vllm(EngineRunner):
    def __init__(self, model: str, options: dict[str, Any]) -> None:
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        import vllm

        needed = {"enforce_eager": True, "enable_prefix_caching": False, "async_scheduling": False}
        self._engine = vllm.LLM(model, **{"skip_tokenizer_init": True} | options | needed)
        (self.tap,) = self._engine.apply_model(_VllmTap)
        self.facts, self.max_tokens = self.tap.facts, self._engine.llm_engine.model_config.max_model_len - 1

    def generate(self, generations: list[Generation]) -> None:
        import vllm

        prompts = [{"prompt_token_ids": one.ids[: one.prompt]} for one in generations]
        sampling = [
            vllm.SamplingParams(temperature=0, max_tokens=one.new_tokens, ignore_eos=True, detokenize=False)
            for one in generations
        ]
        self._engine.generate(prompts, sampling, use_tqdm=False)


class _VllmTap(Tap):
    def hook(self, context: ExitStack) -> None:
        logits_of = self.model.compute_logits

        def forward(run: Any, input_ids: Any, positions: Any, **kwargs: Any) -> Any:
            def both() -> tuple[Any, Any]:
                hidden = run(input_ids=input_ids, positions=positions, **kwargs)
                return hidden, logits_of(hidden)  # type: ignore[operator]

            return self.watch(input_ids, positions, both)

        patched(context, self.model, "forward", forward)
        patched(context, self.model, "compute_logits", lambda run, *args: self.force(run(*args)))
