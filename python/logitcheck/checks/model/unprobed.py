"""Comparing what the probes do not reach: settings, weights without a partner, and code that never ran."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator

from logitcheck.checks.model.pair import ModelPair
from logitcheck.checks.model.seen import Seen
from logitcheck.checks.model.settings import latent_attributes, latent_differences
from logitcheck.replay.reach import unreached
from logitcheck.replay.weights.differences import WeightDifference, lone_weights
from logitcheck.replay.weights.fresh import is_fresh
from logitcheck.report.text import printable, some_of
from logitcheck.runners.graph import GraphRunner
from logitcheck.runners.module import ModuleRunner
from logitcheck.runners.runner import Runner
from logitcheck.traces.facts import Facts
from logitcheck.traces.names import is_within, outwards, owner_of

_NUMBERS = re.compile(r"\d+")


class Unprobed:
    """For a check whose probes have all passed. `inputs` names the argument that takes the user's own."""

    def __init__(self, models: ModelPair, seen: Seen, inputs: str) -> None:
        self._models, self._seen, self._inputs = models, seen, inputs
        self.never_run = self._not_skipped(self._never_run())
        self.damaged: list[WeightDifference] = []
        self._doubtful: list[str] = []
        self._sort_weights()

    def gaps(self) -> Iterator[str]:
        models, inputs = self._models, self._inputs
        if self.never_run and models.takes_inputs:
            yield _gap("No probe ran {}", self.never_run, f"Give {inputs}= that reach it")
        if self._doubtful:
            yield _gap("{} differs in a part that no probe used", self._doubtful, f"Give {inputs}= that use it")
        if shared := self._not_skipped(models.shared):
            words = "Both sides hold the very same object for {}, so a change to it is made to both"
            yield _gap(words, shared, "Build actual from a copy.deepcopy")
        if outputs := self._not_skipped(self._seen.unpaired_outputs):
            yield _gap("Actual has no output to compare with expected's {}", outputs, "Return it")
        foreign = models.reference.quantisation.blocks.floors if models.reference else ()
        if names := self._not_skipped(
            one for one in foreign if owner_of(one) not in self._seen.finest_floors
        ):
            yield _gap(
                "Neither the quantised {} nor its output matches anything in expected", names, "Convert it again"
            )
        facts = models.actual.facts, models.expected.facts
        latent = latent_differences(*facts)
        if not (latent or models.weights):  # or else a weight may make up for an attribute
            latent = latent_attributes(*facts, models.pairing.renaming.to_expected)
        for name, words in latent.items():
            if not models.skips.cover(name, f"config.{name}"):
                yield f"{words}, which no probe showed. Give {inputs}= that depend on it, or skip={name!r}."
        # The backward pass is all of training that a framework without a training mode shows.
        is_trained = "backward" in self._seen.probes and isinstance(models.actual, GraphRunner)
        if "training" in self._seen.probes or (is_trained and not models.skips.cover("training")):
            yield from self._of_training()

    def _of_training(self) -> Iterator[str]:
        models, remedy = self._models, "For a port that is not trained, give skip='training'"
        if names := self._not_skipped(self._lone_weights()):
            yield _gap("Only one side has {}, so training would differ", names, remedy)
        if names := self._not_skipped(self._outnumbered()):
            yield _gap(
                "Several of expected's weights equal {}, and actual has fewer such, so training would differ",
                names,
                remedy,
            )
        if names := self._not_skipped(one.name for one in models.weights if one.kind == "untied"):
            yield _gap(
                "In actual {} is a copy of a weight that expected ties, so training would differ",
                names,
                remedy,
            )
        if names := list(trained_on_one_side(models)):
            yield _gap("Only one side trains {}", names, "Give both the same requires_grad")
        if names := self._not_skipped(models.fresh.stuck):
            yield _gap(
                "{} is all zeros, so no gradient gets past it to be compared", names, "Give it other values"
            )

    def _lone_weights(self) -> Iterator[str]:
        """Fresh ones, which do nothing yet. Any other without a partner has been made up for."""
        models, pairing = self._models, self._models.pairing
        held, theirs = pairing.actual or {}, pairing.unused()
        ours = {
            name: held[name]
            for name in pairing.unpaired()
            if name in held and not pairing.pairs[name].namesake
        }
        for side, other, unused in (
            (theirs, ours, models.expected.usage.unused),
            (ours, theirs, self._seen.unused),
        ):
            lone = lone_weights(side, list(other.values()))
            yield from (name for name in lone if is_fresh(side[name]) and name not in (unused or ()))

    def _outnumbered(self) -> Iterator[str]:
        """Weights of equal values, as fresh gains are, stand in for each other, and so are counted."""
        pairing, idle = self._models.pairing, self._models.expected.usage.unused
        groups = Counter(tuple(one[0].name for one in pair.origins) for pair in pairing.pairs.values())
        users = pairing.users()
        for names, count in groups.items():
            used = [name for name in names if name not in idle]
            if count < len(used) and all(len(users[name]) == count for name in used):
                yield used[0]

    def _sort_weights(self) -> None:
        """A difference is harmless if it showed, and was made up for."""
        models, seen = self._models, self._seen
        assert models.reference is not None and seen.first_step is not None  # noqa: PT018
        hidden = [
            one
            for one in models.weights
            if owner_of(one.name) not in seen.departed and not models.skips.cover(one.name)
        ]
        faults = (one for one in models.reference.quantisation.faults if not models.skips.cover(one.name))
        self.damaged += [*faults, *(one for one in hidden if one.kind == "rows")]
        idle = dict(unreached(hidden, models.reference, seen.first_step))
        made_up_for = {_NUMBERS.sub("", one.name) for one in models.weights if idle.get(one, True)}
        for one in idle:
            is_alone_of_its_kind = _NUMBERS.sub("", one.name) not in made_up_for
            has_run = any(
                _NUMBERS.sub("", name) == _NUMBERS.sub("", owner_of(one.name)) for name in seen.actual_modules
            )
            if is_alone_of_its_kind and has_run:
                self.damaged.append(one)
            elif not any(is_within(one.name, outer) for outer in self.never_run):
                self._doubtful.append(one.name)

    def _never_run(self) -> Iterator[str]:
        models, seen, pairing = self._models, self._seen, self._models.pairing
        theirs, users = set(models.expected.usage.unused), pairing.users()
        for name in models.expected.usage.unused:
            yield from _unvouched(
                name, models.expected.facts, seen.expected_modules, bool(users.get(name, True))
            )
        for name, pair in pairing.pairs.items():
            partners = {piece.name for origin in pair.origins for piece in origin} or {pair.namesake or ""}
            if name in (seen.unused or ()) and partners <= theirs | {""}:
                yield from _unvouched(name, models.actual.facts, seen.actual_modules, bool(pair.origins))

    def _not_skipped(self, names: Iterable[str]) -> list[str]:
        renaming, skips = self._models.pairing.renaming, self._models.skips
        return [
            name
            for name in dict.fromkeys(names)
            if not skips.cover(name, renaming.to_actual.get(name), renaming.to_expected.get(name))
        ]


def trained_on_one_side(models: ModelPair) -> Iterator[str]:
    ours, theirs = set(models.actual.facts.frozen), set(models.expected.facts.frozen)
    for name, pair in models.pairing.pairs.items():
        # Weights of equal values, as fresh gains are, could be any of each other.
        readings = {origin[0].name in theirs for origin in pair.origins}
        if readings and (name in ours) not in readings and not models.skips.cover(name):
            yield name


def shared_modules(actual: Runner, expected: ModuleRunner) -> list[str]:
    """The outermost with weights. Where one side is compiled, that is the difference under test."""
    if not isinstance(actual, ModuleRunner) or actual is expected:
        return []
    compiled = [*actual.facts.compiled, *expected.facts.compiled]
    theirs = {module: name for name, module in expected.model.named_modules()}
    found: list[str] = []
    for name, module in actual.model.named_modules():
        is_shared = module in theirs and any(True for _ in module.parameters())
        if is_shared and not any(
            is_within(one, outer) for outer in compiled for one in (name, theirs[module])
        ):
            found += [] if any(is_within(name, outer) for outer in found) else [name]
    return found


def _unvouched(weight: str, facts: Facts, called: Collection[str], has_equal: bool) -> list[str]:
    """An idle expert is no gap: its weights equal their partners, and its code ran with other weights."""
    entered = {outer for name in called for outer in outwards(name)}
    idle = [name for name in outwards(owner_of(weight)) if name not in entered and name in facts.classes]
    ran = {facts.classes.get(name) for name in called}
    is_vouched_for = has_equal and all(facts.classes[name] in ran for name in idle)
    return [] if is_vouched_for else idle[-1:] or [weight]


def _gap(words: str, names: list[str], remedy: str) -> str:
    listed = some_of([printable(name) or "the whole model" for name in names], 3)
    return f"{words.format(listed)}. {remedy}" + (f", or skip={printable(names[0])!r}." if names[0] else ".")
