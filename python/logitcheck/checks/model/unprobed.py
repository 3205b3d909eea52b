"""Comparing what the probes do not reach: settings, weights without a partner, and code that never ran."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping

from logitcheck.checks.model.monkeypatches import shared_monkeypatches
from logitcheck.checks.model.pair import ModelPair
from logitcheck.checks.model.seen import Seen
from logitcheck.checks.model.settings import hidden_attribute_differences, hidden_config_differences
from logitcheck.replay.reach import unreached
from logitcheck.replay.weights.differences import WeightDifference, lone_weights
from logitcheck.replay.weights.fresh import is_fresh
from logitcheck.report.text import printable, some_of
from logitcheck.runners.graph import GraphRunner
from logitcheck.runners.module import ModuleRunner
from logitcheck.runners.runner import Runner
from logitcheck.traces.facts import Facts
from logitcheck.traces.names import is_within, outwards, owner_of


class Unprobed:
    """For a check whose probes have all passed. `inputs` names the argument that takes the user's own."""

    def __init__(self, models: ModelPair, seen: Seen, inputs: str) -> None:
        self._models, self._seen, self._inputs = models, seen, inputs
        self.never_run = self._not_skipped(self._never_run())
        self.damaged: list[WeightDifference] = []  # weights that are wrong, though no probe failed
        self._unused_parts: list[str] = []  # weights that differ where no probe looked
        self._sort_weights()

    def gaps(self) -> Iterator[str]:
        models, seen, inputs = self._models, self._seen, self._inputs
        if models.takes_any_inputs:
            yield from _gap("No probe ran {}", self.never_run, f"Give {inputs}= that reach it")
        yield from _gap(
            "{} differs in a part that no probe used", self._unused_parts, f"Give {inputs}= that use it"
        )
        yield from _gap(
            "Both sides hold the very same object for {}, so a change to it is made to both",
            self._not_skipped(models.shared),
            "Build actual from a copy.deepcopy",
        )
        if isinstance(models.actual, ModuleRunner) and not models.is_self_check:
            yield from _gap(
                "Both sides run the patched {}, so the patch was not checked",
                self._not_skipped(shared_monkeypatches(models.actual.model, models.expected.model)),
                "Apply it only inside call=, or in a Subprocess",
            )
        yield from _gap(
            "Actual has no output to compare with expected's {}",
            self._not_skipped(seen.unpaired_outputs),
            "Return it",
        )
        unpaired = models.reference.quantisation.blocks.floors if models.reference else ()
        yield from _gap(
            "Neither the quantised {} nor its output matches anything in expected",
            self._not_skipped(one for one in unpaired if owner_of(one) not in seen.finest_floors),
            "Convert it again",
        )
        yield from self._of_settings()
        # The backward pass is all of training that a framework without a training mode shows.
        is_trained = "backward" in seen.probes and isinstance(models.actual, GraphRunner)
        if "training" in seen.probes or (is_trained and not models.skips.cover("training")):
            yield from self._of_training()

    def _of_settings(self) -> Iterator[str]:
        models = self._models
        facts = models.actual.facts, models.expected.facts
        found = hidden_config_differences(*facts)
        if not (found or models.weights):  # a weight that differs may make up for an attribute
            found = hidden_attribute_differences(*facts, models.pairing.renaming.to_expected)
        for name, words in found.items():
            if not models.skips.cover(name, f"config.{name}"):
                remedy = f"Give {self._inputs}= that depend on it, or skip={name!r}"
                yield f"{words}, which no probe showed. {remedy}."

    def _of_training(self) -> Iterator[str]:
        models = self._models
        untied = (one.name for one in models.weights if one.kind == "untied")
        for words, names in {
            "Only one side has {}": self._lone_weights(),
            "Several of expected's weights equal {}, and actual has fewer such": self._outnumbered(),
            "In actual {} is a copy of a weight that expected ties": untied,
        }.items():
            yield from _gap(
                f"{words}, so training would differ",
                self._not_skipped(names),
                "For a port that is not trained, give skip='training'",
            )
        yield from _gap(
            "Only one side trains {}", list(trained_on_one_side(models)), "Give both the same requires_grad"
        )
        yield from _gap(
            "{} is all zeros, so no gradient gets past it to be compared",
            self._not_skipped(models.fresh.stuck),
            "Give it other values",
        )

    def _lone_weights(self) -> Iterator[str]:
        """Those of all zeros or ones that one side lacks. They have no effect until they are trained."""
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
        """Weights of equal values, such as untrained gains, cannot be told apart, so they are counted."""
        pairing, idle = self._models.pairing, self._models.expected.usage.unused
        groups = Counter(tuple(one[0].name for one in pair.origins) for pair in pairing.pairs.values())
        users = pairing.users()
        for names, count in groups.items():
            used = [name for name in names if name not in idle]
            if count < len(used) and all(len(users[name]) == count for name in used):
                yield used[0]

    def _sort_weights(self) -> None:
        """A difference is harmless if it had an effect on the probes, and something else made up for it."""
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
        made_up_for = {_in_any_layer(one.name) for one in models.weights if idle.get(one, True)}
        has_run = set(map(_in_any_layer, seen.actual_modules))
        for one in idle:
            if _in_any_layer(one.name) not in made_up_for and _in_any_layer(owner_of(one.name)) in has_run:
                self.damaged.append(one)
            elif not any(is_within(one.name, outer) for outer in self.never_run):
                self._unused_parts.append(one.name)

    def _never_run(self) -> Iterator[str]:
        models, seen, pairing = self._models, self._seen, self._models.pairing
        theirs, users = models.expected.usage.unused, pairing.users()
        has_equal = {name: bool(users.get(name, True)) for name in theirs}
        yield from _idle_modules(has_equal, models.expected.facts, seen.expected_modules)
        unused, has_equal = {*theirs, ""}, {}
        for name, pair in pairing.pairs.items():
            partners = {piece.name for origin in pair.origins for piece in origin} or {pair.namesake or ""}
            if name in (seen.unused or ()) and partners <= unused:
                has_equal[name] = bool(pair.origins)
        yield from _idle_modules(has_equal, models.actual.facts, seen.actual_modules)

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
        # Of several weights with equal values, such as untrained gains, any could be the partner.
        readings = {origin[0].name in theirs for origin in pair.origins}
        if readings and (name in ours) not in readings and not models.skips.cover(name):
            yield name


def shared_modules(actual: Runner, expected: ModuleRunner) -> list[str]:
    """The outermost modules with weights that both sides hold, unless one side has compiled them."""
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


def _idle_modules(unused: Mapping[str, bool], facts: Facts, called: Collection[str]) -> Iterator[str]:
    """For each unused weight, the outermost module around it that never ran, or else the weight itself.

    `unused` says whether each has an equal on the other side. If so, and if the same code ran with other
    weights, as for an expert that no token chose, nothing is left to see.
    """
    entered = {outer for name in called for outer in outwards(name)}
    ran = {facts.classes.get(name) for name in called}
    for weight, has_equal in unused.items():
        idle = [name for name in outwards(owner_of(weight)) if name not in entered and name in facts.classes]
        if not (has_equal and all(facts.classes[name] in ran for name in idle)):
            yield idle[-1] if idle else weight


def _in_any_layer(name: str) -> str:
    return re.sub(r"\d+", "", name)


def _gap(words: str, names: list[str], remedy: str) -> Iterator[str]:
    """A sentence with its remedy, unless there are no names."""
    if names:
        listed = some_of([printable(name) or "the whole model" for name in names], 3)
        skip = f", or skip={printable(names[0])!r}" if names[0] else ""
        yield f"{words.format(listed)}. {remedy}{skip}."
