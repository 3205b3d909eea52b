"""Pairing what the two models return: by role, since by value a wrong output would go unjudged."""

from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor

from logitcheck.traces.facts import Facts
from logitcheck.traces.layout import layout_of
from logitcheck.traces.outputs import main_output
from logitcheck.traces.recording import Entry, Recording, Step


class Roles(NamedTuple):
    pairs: dict[str, Entry]  # by expected's name
    logits: str | None  # which of them holds a row of logits for each token
    unpaired: list[str]  # expected's outputs that actual lacks


def paired_outputs(outputs: Mapping[str, Tensor], recording: Recording, facts: Facts) -> Roles:
    """`facts` are expected's. A language model's nested outputs, such as its states, do not count."""
    theirs, logits = recording.outputs(), logits_among(outputs, recording.step, facts)
    main, their_main = main_output(outputs), main_output(theirs)
    pairs = {main: theirs[main if main in theirs else their_main]} if main and their_main else {}
    names = [name for name in outputs if name not in pairs and (not logits or "loss" in name)]
    if logits:
        names += [
            name
            for name, one in outputs.items()
            if name not in (*pairs, *names) and "." not in name and one.ndim <= 3
            if name in theirs and theirs[name] not in pairs.values() and theirs[name].shape == one.shape
        ]
    names.sort(key=lambda name: name == "loss")  # a part of the loss says more than the whole
    pairs |= {name: theirs[name] for name in names if name in theirs}
    lone = [name for name in names if name not in pairs and name != "loss"]
    free = [entry for name, entry in theirs.items() if entry not in pairs.values() and name != "loss"]
    if len(lone) == len(free) and not logits:
        pairs |= dict(zip(lone, free, strict=True))
    return Roles(pairs, logits, [name for name in lone if name not in pairs])


def logits_among(outputs: Mapping[str, Tensor], step: Step, facts: Facts) -> str | None:
    if (name := main_output(outputs)) is None or not outputs[name].is_floating_point():
        return None
    shape = outputs[name].shape
    layout = layout_of(shape, step.grid)
    if layout is None or layout.grid is None or len(layout.axes) != len(shape) - 1:
        return None
    is_hidden_state = facts.table is not None and facts.table[0] != shape[-1] == facts.table[1]
    return name if name == "logits" or (name.isdigit() and not is_hidden_state) else None
