"""Recording the torch model inside an inference engine, which batches and schedules the probe as it likes.

Each forward pass is recorded as it comes, and its rows are told by their ids and positions. The engine
decodes the probe's own tokens, since the logits that it samples from are replaced once they have been seen.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from logitcheck.errors import InputError
from logitcheck.runners.graph import LazyTensors
from logitcheck.runners.runner import LONGEST_ELSEWHERE, Request, Runner, UnsupportedError
from logitcheck.traces.facts import Facts, facts_of, name_of
from logitcheck.traces.layout import Grid
from logitcheck.traces.recorder import Recorder
from logitcheck.traces.recording import Recording, Step
from logitcheck.traces.regrouping import regrouped
from logitcheck.traces.store import Store
from logitcheck.traces.trace import Trace
from logitcheck.traces.usage import Usage
from logitcheck.traces.visibility import is_plain, visible_modules
from logitcheck.traces.watching import intercepted


@dataclass
class Generation:
    """One sequence, as a request to the engine. `places` are its tokens' in the probe."""

    ids: list[int]
    places: list[int]
    prompt: int  # how many of the ids; the rest are decoded one by one
    done: int = 0

    @property
    def new_tokens(self) -> int:
        return len(self.ids) - self.prompt + 1


def generations_of(steps: Sequence[Step]) -> list[Generation]:
    """For a call and those that continue from its cache."""
    found: list[Generation] = []
    for step in steps:
        if step.grid is None or step.needs_positions:
            raise UnsupportedError("takes only token ids")
        if step.order is not None or (step.is_continued and step.grid.places.shape[1] > 1):
            raise UnsupportedError("schedules its own cache")
        ids = step.arguments["input_ids"]
        is_real = step.arguments.get("attention_mask", torch.ones_like(ids))[:, -ids.shape[1] :].bool()
        found = found or [Generation([], [], int(row.sum())) for row in is_real]
        for generation, own, places, kept in zip(found, ids, step.grid.places, is_real, strict=True):
            generation.ids += own[kept].tolist()
            generation.places += places[kept].tolist()
    return found


class Tap(ABC):
    """It lives in the process that holds the model. Between `begin` and `end` it records."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self._usage = model, Usage(model)
        # Its weights are subclasses that know how to load themselves, and its buffers are workspaces.
        facts = facts_of(model)
        plain = {name: one for name, one in model.named_parameters() if is_plain(one.data) and one.numel()}
        weights = {name: (name_of(one.dtype), list(one.shape)) for name, one in plain.items()}
        held = {name for name, one in model.named_parameters(remove_duplicate=False) if is_plain(one.data)}
        quantised = {name: one for name, one in facts.quantised.items() if name not in held}
        self.facts = replace(facts, weights=weights, quantised=quantised, buffers={}, frozen=[])
        self._wanted: list[int] = []  # the tokens that the sequences of the last pass are to go on with

    @abstractmethod
    def hook(self, context: ExitStack) -> None:
        """Have each forward pass go through `watch`, and the logits that are sampled from through `force`."""

    def begin(self, request: Request, generations: list[Generation]) -> None:
        self._generations, self._context, self._store = (
            generations,
            ExitStack(),
            Store(request.memory, request.limit),
        )
        self._recorder = Recorder(self._store, self._context, self._usage, operations=request.operations)
        self._context.enter_context(intercepted(visible_modules(self.model), self._recorder.around))
        self.hook(self._context)

    def end(self, steps: Sequence[Step]) -> Trace:
        self._context.close()
        self._store.check()
        if any(one.done != len(one.ids) for one in self._generations):
            raise UnsupportedError("did not run every token through its model's forward", is_offered=True)
        passes = [one for one in self._recorder.recordings if one.step.grid and one.step.grid.count]
        return Trace(regrouped(passes, steps), self.facts, self._recorder.sources, [])

    def tensor(self, name: str) -> Tensor:
        return self.model.get_parameter(name).data.cpu()

    def watch(self, ids: Tensor, positions: Tensor, run: Callable[[], tuple[Any, Tensor]]) -> Any:
        """`run` gives the pass's own result, and a row of logits for each token."""
        positions = positions.reshape(-1, len(ids))[0].cpu()
        places = torch.tensor([list(self._places(ids.tolist(), positions.tolist()))])
        step = Step({}, Grid(places, positions[None].long(), 0, bool((places < 0).any())))
        with self._recorder.step(step, {}, self.model):
            result, logits = run()
            self._recorder.finish({"logits": logits})
        return result

    def force(self, logits: Tensor) -> Tensor:
        if self._wanted and len(logits) >= len(self._wanted):
            logits.fill_(-1e4)[range(len(self._wanted)), self._wanted] = 0
        return logits

    def _places(self, ids: list[int], positions: list[int]) -> Iterator[int]:
        """Each sequence of the pass goes on where it stopped. Of those that fit, the longest run is taken."""

        def run_of(one: Generation) -> int:
            end = max(one.prompt, one.done + 1)
            rows = zip(ids[at:], positions[at:], one.ids[one.done : end], range(one.done, end), strict=False)
            return next(
                (count for count, row in enumerate(rows) if row[:2] != row[2:]),
                min(len(ids) - at, len(one.ids[one.done : end])),
            )

        at, self._wanted, waiting = 0, [], list(self._generations)
        while at < len(ids):
            generation = max(waiting, key=run_of, default=None)
            if generation is None or not (count := run_of(generation)):  # the engine's padding
                yield -1
                at += 1
                continue
            waiting = [one for one in waiting if one is not generation]
            yield from generation.places[generation.done : generation.done + count]
            at, generation.done = at + count, generation.done + count
            self._wanted.append(generation.ids[min(generation.done, len(generation.ids) - 1)])


class EngineRunner(Runner):
    """In the engine's own environment. `tap` is a `Tap`, or stands for one in another process."""

    tap: Any
    facts: Facts
    why_not_widened = "an engine runs in the dtype that it was started with"
    longest_whole = LONGEST_ELSEWHERE

    @abstractmethod
    def generate(self, generations: list[Generation]) -> None:
        """Ask the engine for `new_tokens` greedy tokens after each one's prompt."""

    def record(self, request: Request) -> Trace:
        if request.backward or request.is_training:
            raise UnsupportedError("computes no gradients")
        chains: list[list[Step]] = []
        for step in request.steps:
            chains += [] if step.is_continued else [[]]
            chains[-1].append(step)
        traces = [self._record(request, chain) for chain in chains]
        recordings: list[Recording] = [one for trace in traces for one in trace.recordings]
        return replace(
            traces[0], recordings=recordings, sources={k: v for one in traces for k, v in one.sources.items()}
        )

    def tensors(self) -> Mapping[str, Tensor]:
        return LazyTensors(self.facts.weights, self.tap.tensor)

    def _record(self, request: Request, steps: list[Step]) -> Trace:
        generations = generations_of(steps)
        if max(len(one.ids) for one in generations) > self.max_tokens:
            raise UnsupportedError(f"was started for at most {self.max_tokens} tokens", is_offered=True)
        vocabulary = self.facts.settings.get("vocab_size") or math.inf
        if not all(0 <= token < vocabulary for one in generations for token in one.ids):  # it would die
            raise UnsupportedError(f"takes only ids below {vocabulary}", is_offered=True)
        self.tap.begin(request._replace(steps=[]), generations)
        self.generate(generations)
        return self.tap.end(steps)


def patched(context: ExitStack, owner: Any, name: str, around: Callable[..., Any]) -> None:
    """For a method that the engine calls directly, which no hook sees. `around` gets the method first."""
    held = vars(owner)
    context.callback(partial(held.update, {name: held[name]}) if name in held else partial(held.pop, name))
    held[name] = partial(around, getattr(owner, name))


def engine_options(engine: str, options: Mapping[str, Any], *parallel_sizes: str) -> dict[str, Any]:
    for name in parallel_sizes:
        if options.get(name, 1) != 1:
            raise InputError(
                f"{engine} is watched in one process, so {name} must be 1; check_generation checks a server"
            )
    return {
        name: str(one).removeprefix("torch.") if name == "dtype" else one for name, one in options.items()
    }
