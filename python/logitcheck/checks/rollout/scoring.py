"""Running the trainer's model on one sequence at a time, and keeping a few numbers for each token."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from logitcheck import ops
from logitcheck.checks.rollout.batch import Rollout, RolloutBatch
from logitcheck.errors import InputError, described
from logitcheck.formats.arrays import narrow
from logitcheck.replay.precision import coarsest
from logitcheck.runners.models.casting import Cast, is_cast_with_weights
from logitcheck.runners.module import ModuleRunner, Outputs
from logitcheck.runners.runner import UnsupportedError
from logitcheck.traces.facts import name_of
from logitcheck.traces.outputs import main_output
from logitcheck.traces.ranks import is_distributed
from logitcheck.traces.recording import Step

LISTED = 1024  # of each row's likeliest tokens, from which any filter's kept mass follows


class LogprobQuery(NamedTuple):
    """One call of the model: the logprob of each of `targets`, under the logits at each of `rows`."""

    ids: Tensor
    rows: Tensor
    targets: Tensor
    attention_mask: Tensor | None = None
    position_ids: Tensor | None = None


class TokenScores(NamedTuple):
    """For each token, before any filter. They are on the CPU."""

    logprob: Tensor
    entropy: Tensor
    rank: Tensor
    top: Tensor  # the largest logprobs of each row

    def at(self, tokens: Tensor) -> "TokenScores":
        return TokenScores(*(one[tokens] for one in self))


def scores_of(logits: Tensor, targets: Tensor, listed: int, **options: Any) -> TokenScores:
    count = min(listed, logits.shape[-1])
    stats: Any = ops.token_stats(
        ops.Logits(logits, **options), targets.to(logits.device), top_k=count, rank=True
    )
    return TokenScores(
        stats.logprob.cpu().double(), stats.entropy.cpu().double(), stats.rank.cpu(), stats.top_logprobs.cpu()
    )


def joined(parts: Sequence[TokenScores]) -> TokenScores:
    return TokenScores(*(torch.cat(column) for column in zip(*parts, strict=True)))


def alone(rollout: Rollout) -> LogprobQuery:
    return LogprobQuery(rollout.ids, rollout.places - 1, rollout.ids[rollout.places])


def padded(batch: RolloutBatch, rollout: Rollout) -> LogprobQuery:
    """As a careful trainer calls the model."""
    end = int(rollout.columns[-1]) + 1
    mask, rows = batch.is_attended[rollout.row, :end].long(), rollout.columns[rollout.places - 1]
    ids = batch.ids[rollout.row, :end].clamp(min=0)
    return LogprobQuery(ids, rows, rollout.ids[rollout.places], mask, (mask.cumsum(0) - 1).clamp(min=0))


class Scorer:
    def __init__(self, model: Any, call: Callable[..., Any] | None, temperature: float) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be the trainer's torch.nn.Module, not {type(model).__name__}")
        self.model = model.module if isinstance(model, nn.parallel.DistributedDataParallel) else model
        if any(map(is_distributed, self.model.parameters())):
            raise InputError(
                "model is sharded, and a pass on one rank would hang the others; give a whole copy"
            )
        self.runner, self.temperature = ModuleRunner("model", self.model, call), temperature
        self.dtype = coarsest([self.runner.facts.dtype])
        self._keeps_rows = self.runner.has_parameter("logits_to_keep")

    @contextmanager
    def started(self) -> Iterator[None]:
        with ExitStack() as undo:
            own = vars(self.model)
            # accelerate wraps the forward pass in an autocast, which no context turns off.
            if "_original_forward" in own and "forward" in own:
                undo.callback(own.__setitem__, "forward", own["forward"])
                own["forward"] = own["_original_forward"]
            undo.enter_context(self.runner.started())
            yield

    def score(
        self,
        queries: Sequence[LogprobQuery],
        listed: int,
        *,
        dtype: torch.dtype | None = torch.float32,
        through: torch.dtype | None = None,
        weights: Mapping[str, Tensor] | None = None,
        on_logits: Callable[[Tensor], None] | None = None,
    ) -> TokenScores:
        """With the weights rounded to `through` and held in `dtype`; with no dtype, as the model stands.

        `weights` stand in for the model's own, and `on_logits` is shown each query's rows of logits.
        """
        parts = list[TokenScores]()

        def read(outputs: Outputs) -> None:
            query = queries[len(parts)]
            logits = self._rows(outputs, query)
            if on_logits:
                on_logits(logits)
            parts.append(scores_of(logits, query.targets, listed, temperature=self.temperature))

        casts = self._casts(dtype, through or dtype, weights or {}) if dtype else {}
        try:
            self.runner.run([self._step(one) for one in queries], casts=casts, dtype=dtype, keep=read)
        except UnsupportedError as error:
            raise InputError(f"model {error}; give call= to adapt it") from error
        except (RuntimeError, TypeError) as error:
            if dtype in (None, self.dtype) or isinstance(error, torch.OutOfMemoryError):
                raise
            raise InputError(
                f"model does not run in {name_of(dtype)} ({described(error)}); if its attention kernel is "
                "the cause, choose another for this check"
            ) from error
        return joined(parts)

    def _casts(self, dtype: torch.dtype, through: Any, others: Mapping[str, Tensor]) -> dict[Tensor, Cast]:
        return {
            one: Cast(others.get(name, one), through, dtype)
            for name, one in self.runner.tensors().items()
            if name in self.runner.weights or through == torch.float32 or is_cast_with_weights(name, one)
        }

    def _step(self, query: LogprobQuery) -> Step:
        mask = torch.ones_like(query.ids) if query.attention_mask is None else query.attention_mask
        arguments: dict[str | int, Any] = {"input_ids": query.ids[None], "attention_mask": mask[None]}
        if query.position_ids is not None:
            arguments["position_ids"] = query.position_ids[None]
        if self._keeps_rows:
            arguments["logits_to_keep"] = query.rows
        return Step(arguments)

    def _rows(self, outputs: Outputs, query: LogprobQuery) -> Tensor:
        name = main_output(outputs)
        logits = outputs[name] if name in ("logits", "0") else None
        length = len(query.rows if self._keeps_rows else query.ids)
        if logits is None or logits.ndim != 3 or logits.shape[:2] != (1, length):
            raise InputError("model must return logits [batch, length, vocabulary]; give call= to adapt it")
        if (largest := int(query.targets.max())) >= logits.shape[-1]:
            raise InputError(f"token id {largest} is outside the model's vocabulary of {logits.shape[-1]}")
        return narrow(logits[0] if self._keeps_rows else logits[0, query.rows.to(logits.device)])
