"""Training a copy of a model's weights."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from logitcheck.errors import InputError
from logitcheck.replay.last_bits import perturbed
from logitcheck.runners.models.casting import Cast, give_data, lent
from logitcheck.runners.models.state import seeded
from logitcheck.runners.module import ModuleRunner
from logitcheck.traces.outputs import main_output
from logitcheck.traces.recording import Step
from logitcheck.traces.visibility import visible_modules
from logitcheck.traces.watching import Run, intercepted, random_state

MakeOptimizer = Callable[[list[Tensor]], torch.optim.Optimizer]

# One element in so many moves by its last bit, which is as much as rounding all of them once.
_PERTURBED_ONE_IN = 16


class Perturbation(NamedTuple):
    """How a baseline's rounding is disturbed."""

    dtype: torch.dtype
    seed: int


class TrainedRun(NamedTuple):
    losses: Tensor
    logits: Tensor  # for the held-out batch
    is_random: bool  # it drew random numbers, as dropout does


@dataclass(frozen=True)
class Training:
    """The batches and the optimizer, which are the same for every run."""

    steps: Sequence[Step]
    held_out: Step
    make_optimizer: MakeOptimizer

    def run(
        self,
        runner: ModuleRunner,
        casts: Mapping[Tensor, Cast],
        seed: int,
        perturbation: Perturbation | None = None,
    ) -> TrainedRun:
        model, weights = runner.model, list(runner.weights.values())
        trained = {name: one for name, one in runner.weights.items() if name not in runner.facts.frozen}
        casts = {weight: Cast(weight, weight.dtype, weight.dtype) for weight in weights} | dict(casts)
        with ExitStack() as context:
            context.enter_context(runner.in_mode(training=True))
            context.enter_context(runner.restoring(is_cast=True))
            for tensor, (source, through, dtype, _) in casts.items():
                context.enter_context(lent(tensor))
                give_data(tensor, source.detach().to(through).to(dtype, copy=True))
            for weight in trained.values():
                weight.requires_grad_(True).grad = None
            context.enter_context(seeded(seed, model.parameters()))
            if perturbation:
                leaves = {
                    name: one for name, one in visible_modules(model).items() if not any(one.children())
                }
                context.enter_context(intercepted(leaves, partial(_perturbing, *perturbation)))
            context.enter_context(torch.enable_grad())
            optimizer, state, losses = self.make_optimizer(list(trained.values())), random_state(weights), []
            for step in self.steps:
                loss = runner.call(step)["loss"]
                if not loss.requires_grad:
                    raise InputError(f"{runner.name} computes no gradients, so it cannot be trained")
                loss.backward()
                losses.append(loss.detach())
                optimizer.step()
                optimizer.zero_grad()
            is_random = random_state(weights) != state
            with runner.in_mode(training=False), torch.no_grad():
                parts = runner.call(self.held_out)
        return TrainedRun(
            torch.stack(losses).double().cpu(), parts[main_output(parts) or "logits"], is_random
        )


def _perturbing(
    dtype: torch.dtype, seed: int, _: str, __: nn.Module, run: Run, args: Any, kwargs: dict[str, Any]
) -> Any:
    output = run(*args, **kwargs)
    if not (isinstance(output, Tensor) and output.is_floating_point()):
        return output
    return perturbed(output, _PERTURBED_ONE_IN if dtype.itemsize == 2 else 1, dtype, seed)
