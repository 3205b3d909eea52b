"""Recording the torch model inside an inference engine, which batches and schedules the probe as it likes.

Each forward pass is recorded as it comes. Its rows are matched with the probe's tokens by id and position.
To make the engine decode the probe's own tokens, its logits are recorded and then overwritten before it
samples from them (teacher forcing).
"""

import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile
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
class EngineSequence:
    """One sequence of a probe, as a request to the engine."""

    ids: list[int]
    places: list[int]  # of its tokens in the probe
    prompt_length: int  # the ids after the prompt are decoded one by one
    done: int = 0  # how many of the ids have been through the model

    @property
    def prompt(self) -> list[int]:
        return self.ids[: self.prompt_length]

    @property
    def new_tokens(self) -> int:
        return len(self.ids) - self.prompt_length + 1

    def matching_rows(self, rows: list[tuple[int, int]]) -> int:
        """How many leading `rows`, each a position and an id, go on from where this sequence stopped."""
        due = enumerate(self.ids[self.done : max(self.prompt_length, self.done + 1)], self.done)
        return sum(takewhile(bool, map(operator.eq, rows, due)))


def sequences_of(steps: Sequence[Step]) -> list[EngineSequence]:
    """The requests for one call of a probe, and for the calls that continue from its cache."""
    found: list[EngineSequence] = []
    for step in steps:
        if step.grid is None or step.needs_positions:
            raise UnsupportedError("takes only token ids")
        if step.order is not None or (step.is_continued and step.grid.places.shape[1] > 1):
            raise UnsupportedError("schedules its own cache")
        ids = step.arguments["input_ids"]
        is_real = step.arguments.get("attention_mask", torch.ones_like(ids))[:, -ids.shape[1] :].bool()
        found = found or [EngineSequence([], [], int(row.sum())) for row in is_real]
        for sequence, own, places, real in zip(found, ids, step.grid.places, is_real, strict=True):
            sequence.ids += own[real].tolist()
            sequence.places += places[real].tolist()
    return found


class EngineRecorder(ABC):
    """Records the model's forward passes between `begin` and `end`, in the process that holds the model."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self._usage = model, Usage(model)
        # An engine's weights are tensor subclasses that only add a loader, so they are not quantised.
        # Its buffers are workspaces, which say nothing of the model.
        facts = facts_of(model)
        plain = {name: one for name, one in model.named_parameters() if is_plain(one.data) and one.numel()}
        weights = {name: (name_of(one.dtype), list(one.shape)) for name, one in plain.items()}
        held = {name for name, one in model.named_parameters(remove_duplicate=False) if is_plain(one.data)}
        quantised = {name: one for name, one in facts.quantised.items() if name not in held}
        self.facts = replace(facts, weights=weights, quantised=quantised, buffers={}, frozen=[])
        self._next_tokens: list[int] = []  # one for each sequence of the last pass
        self._context = ExitStack()

    @abstractmethod
    def hook(self, context: ExitStack) -> None:
        """Send each forward pass through `record_pass`, and the sampler's logits through `teacher_force`."""

    def begin(self, request: Request, sequences: list[EngineSequence]) -> None:
        self._context.close()  # the hooks are still there if the engine raised on the probe before
        self._sequences, self._store = sequences, Store(request.memory, request.limit)
        self._recorder = Recorder(self._store, self._context, self._usage, operations=request.operations)
        self._context.enter_context(intercepted(visible_modules(self.model), self._recorder.around))
        self.hook(self._context)

    def end(self, steps: Sequence[Step]) -> Trace:
        self._context.close()
        self._store.check()
        if any(one.done != len(one.ids) for one in self._sequences):
            raise UnsupportedError("did not run every token through its model's forward", is_offered=True)
        passes = [one for one in self._recorder.recordings if one.step.grid and one.step.grid.count]
        return Trace(regrouped(passes, steps), self.facts, self._recorder.sources, [])

    def tensor(self, name: str) -> Tensor:
        return self.model.get_parameter(name).data.cpu()

    def record_pass(self, ids: Tensor, positions: Tensor, run: Callable[[], tuple[Any, Tensor]]) -> Any:
        """`run` gives the pass's own result, and a row of logits for each token."""
        positions = positions.reshape(-1, len(ids))[0].cpu()
        places = torch.tensor([list(self._places([*zip(positions.tolist(), ids.tolist(), strict=True)]))])
        step = Step({}, Grid(places, positions[None].long(), 0, bool((places < 0).any())))
        with self._recorder.step(step, {}, self.model):
            result, logits = run()
            self._recorder.finish({"logits": logits})
        return result

    def teacher_force(self, logits: Tensor) -> Tensor:
        if self._next_tokens and len(logits) >= len(self._next_tokens):
            logits.fill_(-1e4)[range(len(self._next_tokens)), self._next_tokens] = 0
        return logits

    def _places(self, rows: list[tuple[int, int]]) -> Iterator[int]:
        """Each row's place in the probe, or -1 for the engine's padding. The longest match is taken."""
        self._next_tokens, waiting = [], list(self._sequences)
        while rows:
            counts = [one.matching_rows(rows) for one in waiting]
            if count := max(counts, default=0):
                sequence = waiting.pop(counts.index(count))
                yield from sequence.places[sequence.done : sequence.done + count]
                sequence.done += count
                self._next_tokens.append(sequence.ids[min(sequence.done, len(sequence.ids) - 1)])
            else:
                yield -1
            rows = rows[count or 1 :]


class EngineRunner(Runner):
    """Runs probes on an engine, in the engine's own environment."""

    recorder: Any  # an `EngineRecorder`, or a proxy for one in another process
    facts: Facts
    why_not_widened = "an engine runs in the dtype that it was started with"
    longest_whole = LONGEST_ELSEWHERE

    @abstractmethod
    def generate(self, sequences: list[EngineSequence]) -> None:
        """Ask the engine for `new_tokens` greedy tokens after each one's prompt."""

    def record(self, request: Request) -> Trace:
        if request.backward or request.is_training:
            raise UnsupportedError("computes no gradients")
        chains: list[list[Step]] = []  # each starts with an empty cache
        for step in request.steps:
            if not step.is_continued:
                chains.append([])
            chains[-1].append(step)
        traces = [self._record(request, chain) for chain in chains]
        recordings: list[Recording] = [one for trace in traces for one in trace.recordings]
        return replace(
            traces[0], recordings=recordings, sources={k: v for one in traces for k, v in one.sources.items()}
        )

    def tensors(self) -> Mapping[str, Tensor]:
        return LazyTensors(self.facts.weights, self.recorder.tensor)

    def _record(self, request: Request, steps: list[Step]) -> Trace:
        sequences = sequences_of(steps)
        if max(len(one.ids) for one in sequences) > self.max_tokens:
            raise UnsupportedError(f"was started for at most {self.max_tokens} tokens", is_offered=True)
        vocabulary = self.facts.settings.get("vocab_size") or math.inf
        if not all(
            0 <= token < vocabulary for one in sequences for token in one.ids
        ):  # the engine would crash
            raise UnsupportedError(f"takes only ids below {vocabulary}", is_offered=True)
        self.recorder.begin(request._replace(steps=[]), sequences)
        self.generate(sequences)
        return self.recorder.end(steps)


def wrap_method(context: ExitStack, owner: Any, name: str, around: Callable[..., Any]) -> None:
    """Wrap a method that the engine calls directly, past torch's hooks. `around` gets the original first."""
    held = vars(owner)
    context.callback(partial(held.update, {name: held[name]}) if name in held else partial(held.pop, name))
    held[name] = partial(around, getattr(owner, name))


def engine_options(engine: str, options: Mapping[str, Any], *parallel_sizes: str) -> dict[str, Any]:
    """The user's options as the engine takes them. Those named in `parallel_sizes` must be 1."""
    for name in parallel_sizes:
        if options.get(name, 1) != 1:
            raise InputError(
                f"{name} must be 1, since check_model records {engine} in one process; "
                "to check several devices, start a server and use check_generation"
            )
    return {
        name: str(one).removeprefix("torch.") if name == "dtype" else one for name, one in options.items()
    }
