"""Getting both sides' logprobs out of TRL's `GRPOTrainer`, whose callbacks see none."""

import logging
import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from itertools import count
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import TrainerCallback

from logitcheck.checks.rollout.alarms import Alarms, summary
from logitcheck.checks.rollout.syncing import WeightSketches
from logitcheck.errors import InputError, described
from logitcheck.verdict.result import Result

_LOG = logging.getLogger("logitcheck")
_WRAPPED = ("_generate_and_score_completions", "_compute_loss", "_get_per_token_logps_and_entropies")
_LOGGED = (
    "k3_kl",
    "kl",
    "weight_bias",
    "logprob_abs_diff_mean",
    "logprob_abs_diff_max",
    "token_mult_prob_error",
)


class GrpoWatcher(TrainerCallback):
    def __init__(
        self,
        trainer: Any,
        engine: nn.Module | None,
        stale: bool,
        stop: bool,
        folder: str | os.PathLike[str] | None,
        limits: Mapping[str, Any],
    ) -> None:
        if missing := [name for name in (*_WRAPPED, "_metrics") if not hasattr(trainer, name)]:
            raise InputError(f"this release of TRL has no GRPOTrainer.{missing[0]}; watch was made for 1.21")
        if any(isinstance(one, GrpoWatcher) for one in trainer.callback_handler.callbacks):
            raise InputError("this trainer is already watched")
        self.reports: dict[int, Result] = {}
        self._trainer, self._engine, self._stops = trainer, engine, stop
        self._folder = Path(trainer.args.output_dir, "logitcheck") if folder is None else Path(folder)
        self._alarms, self._sketches = Alarms(limits), WeightSketches()
        self._may_be_stale = stale
        self._is_whole = not (trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled)
        self._generated_at, self._is_out_of_sync, self._has_images = -1, False, False
        self._batches: list[dict[str, Tensor]] = []
        self._scored: Tensor | None = None
        for name, wrapper in zip(_WRAPPED, (self._generate, self._loss, self._score), strict=True):
            setattr(trainer, name, _wrapped(getattr(trainer, name), wrapper))
        trainer.add_callback(self)

    @property
    def _is_stale(self) -> bool:
        """Before the first update, no weights can be stale."""
        return self._may_be_stale and self._generated_at > 0

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._generated_at != state.global_step:
            return
        group = dist.group.WORLD if dist.is_initialized() else None
        batches, self._batches = self._batches, []
        out_of_sync = [rank for rank, is_out in enumerate(_from_all(self._is_out_of_sync, group)) if is_out]
        result, is_new = self._alarms.end_step(
            group, is_out_of_sync=bool(out_of_sync), is_stale=self._is_stale
        )
        if result is None:
            return
        for name in _LOGGED:
            self._trainer._metrics["train"][f"logitcheck/{name}"].append(result.metrics[name])
        if not is_new:
            return
        step, rank = state.global_step + 1, result.worst[0].rank if result.worst else 0
        if out_of_sync and rank not in out_of_sync:
            rank = out_of_sync[0]
        report = self._report(step, result, batches) if group is None or dist.get_rank() == rank else None
        self.reports[step] = report = _from_all(report, group)[rank]
        self._alarms.note_report(report)
        control.should_training_stop |= self._stops and report.status == "failed"

    def _generate(self, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        trainer = self._trainer
        if not trainer.model.training:
            return run(*args, **kwargs)
        with ExitStack() as undo:
            if self._engine is None and self._generated_at < 0 and not trainer.use_vllm:
                undo.enter_context(nn.modules.module.register_module_forward_hook(self._find_engine))
            batch = run(*args, **kwargs)
        if "sampling_per_token_logps" not in batch:
            raise InputError("the rollout_func returned no logprobs, so there is nothing to watch")
        self._generated_at = trainer.state.global_step
        if self._is_whole and not self._is_stale:
            self._is_out_of_sync = self._sketches.add(self._generated_at, trainer.model, self._engine)
        return batch

    def _find_engine(self, module: nn.Module, args: Any, output: Any) -> None:
        """The engine is the first model of the trainer's kind to give logits, if that is not its own."""
        own = self._trainer.model
        if self._engine is None and hasattr(output, "logits") and isinstance(own, type(module)):
            self._engine = module

    def _score(self, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        results = run(*args, **kwargs)
        self._scored = results[0].detach()
        return results

    def _loss(self, run: Callable[..., Any], model: Any, inputs: Mapping[str, Any]) -> Any:
        loss = run(model, inputs)
        # In later steps on the same rollouts, the weights have rightly moved on.
        if (
            model.training
            and self._generated_at == self._trainer.state.global_step
            and self._scored is not None
        ):
            mask = inputs["completion_mask"] * inputs.get("tool_mask", 1)
            self._alarms.monitor.update(self._scored, inputs["sampling_per_token_logps"], mask)
            names = (
                "prompt_ids",
                "prompt_mask",
                "completion_ids",
                "completion_mask",
                "sampling_per_token_logps",
            )
            self._batches.append(
                {name: inputs[name] for name in names} | {"mask": mask, "scored": self._scored}
            )
            self._has_images = any(inputs.get(name) is not None for name in ("images", "pixel_values"))
        return loss

    def _report(self, step: int, alarm: Result, batches: list[dict[str, Tensor]]) -> Result:
        result, why_not = alarm, ""
        if not self._is_whole:
            why_not = "the model is sharded"
        elif self._has_images:
            why_not = "the prompts have images"
        if not (why_not or self._is_stale):
            try:
                result = self._check(batches)
            except Exception as error:  # training must go on
                why_not = described(error)
        text = f"step {step}: {summary(result)}"
        if why_not:
            text += f"\n  check_rollout could not run: {why_not}"
        _LOG.log(logging.INFO if result.passed else logging.WARNING, "%s", text)
        try:
            if not result.passed:
                self._write(step, text, result)
        except OSError as error:
            _LOG.warning("the report could not be written to %s: %s", self._folder, described(error))
        return result

    def _check(self, batches: list[dict[str, Tensor]]) -> Result:
        trainer = self._trainer
        width, length = (
            max(one[name].shape[1] for one in batches) for name in ("prompt_ids", "completion_ids")
        )

        def joined(name: str, prompt: str | None = None) -> Tensor:
            """The micro-batches as one, with prompts padded on the left and completions on the right."""
            rows = (torch.cat([one[prompt], one[name]], 1) if prompt else one[name] for one in batches)
            ends = (length - one[name].shape[1] for one in batches)
            return torch.cat(
                [
                    pad(one, (width + length - end - one.shape[1], end))
                    for one, end in zip(rows, ends, strict=True)
                ]
            )

        return self._sketches.check(
            trainer.model,
            self._engine or _colocated(trainer),
            joined("completion_ids", "prompt_ids"),
            joined("sampling_per_token_logps"),
            joined("mask"),
            trainer_logprobs=joined("scored"),
            attention_mask=joined("completion_mask", "prompt_mask"),
            tokenizer=getattr(trainer.processing_class, "tokenizer", trainer.processing_class),
            **{name: getattr(trainer, name) for name in ("temperature", "top_p", "top_k", "min_p")},
        )

    def _write(self, step: int, text: str, result: Result) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        paths = (self._folder / f"step-{step}{f'-{again}' * (again > 1)}.txt" for again in count(1))
        next(one for one in paths if not one.exists()).write_text(f"{text}\n{result}\n", encoding="utf-8")


def _wrapped(method: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: wrapper(method, *args, **kwargs)


def _from_all(value: Any, group: Any) -> list[Any]:
    values = [value] * (1 if group is None else dist.get_world_size(group))
    if group is not None:
        dist.all_gather_object(values, value, group)
    return values


def _colocated(trainer: Any) -> nn.Module | None:
    """vLLM's model, if it is in this process, whole and awake."""
    vllm = getattr(trainer, "vllm_generation", None)
    if vllm is None or vllm.mode != "colocate" or vllm.enable_sleep_mode or vllm.tensor_parallel_size > 1:
        return None
    return vllm.llm.apply_model(lambda model: model)[0]
