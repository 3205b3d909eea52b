"""How actual's weights differ from expected's. Many of these are harmless: the probes decide."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from logitcheck.replay.matching import row_errors
from logitcheck.replay.precision import LEAST_FLOORS
from logitcheck.replay.weights.pairing import Pair, Pairing
from logitcheck.replay.weights.rounding import rounded_alike, rounding_fault
from logitcheck.report.text import counted, number
from logitcheck.runners.models.casting import is_cast_with_weights
from logitcheck.traces.facts import Facts, name_of
from logitcheck.traces.sketches import is_vector, lines_of

_FEW_LINES, _VERY_FEW_LINES = 0.25, 0.05
_PARALLEL = 1e-2  # the relative error within which one weight is a multiple of another
_UNEXPLAINED = 0.5
_SUSPECT_TOKENS = 4


@dataclass(frozen=True)
class WeightDifference:
    """The kinds are listed under `ModelResult.weights`."""

    name: str  # in actual; for a missing weight, in expected
    kind: str
    message: str


def weight_differences(
    pairing: Pairing, facts: Facts, originals: Mapping[str, Tensor]
) -> list[WeightDifference]:
    """`facts` are actual's, and `originals` expected's weights and buffers."""
    if (held := pairing.actual) is None:
        return []
    found = [
        WeightDifference(pair.name, kind, f"{pair.name} {message}")
        for pair in pairing.pairs.values()
        if not pair.is_namesake
        for kind, message in [_difference(pairing, pair, held[pair.name]) or ("", "")]
        if kind
    ]
    namesakes = {
        name: originals.get(pairing.renaming.weight_in_expected(name) or "") for name in facts.buffers
    }
    unpaired = [name for name in pairing.unpaired() if not pairing.pairs[name].namesake]
    unpaired += [name for name, namesake in namesakes.items() if namesake is None]
    # A quantised weight may stand for any, and be packed with its bias.
    is_quantised = facts.quantised and not all(map(is_vector, pairing.unused().values()))
    missing = [] if is_quantised else _missing(pairing, [held[name] for name in unpaired])
    found += [*missing, *_untied(pairing), *_rounded_buffers(held, namesakes)]
    return sorted(found, key=lambda one: one.kind == "quantised")  # or these would hide the others


def suspect_tokens(pairing: Pairing, vocabulary: int) -> list[int]:
    """The ids whose embeddings differ most between the sides, which seeded ids would hardly meet."""

    def table(shapes: Mapping[str, torch.Size]) -> str | None:
        return next(
            (name for name, one in shapes.items() if len(one) == 2 and 0 <= one[0] - vocabulary < 1024), None
        )

    ours, theirs = table(pairing.shapes), table({name: one.shape for name, one in pairing.expected.items()})
    if not ours or not theirs or pairing.actual is None or pairing.pairs[ours].is_namesake:
        return []
    weight, original = pairing.actual[ours][:vocabulary], pairing.expected[theirs][:vocabulary]
    errors = line_errors(weight, original, pairing.dtype) if weight.shape == original.shape else np.zeros(1)
    return [int(token) for token in np.argsort(-errors, kind="stable")[:_SUSPECT_TOKENS] if errors[token]]


def _difference(pairing: Pairing, pair: Pair, weight: Tensor) -> tuple[str, str] | None:
    if not pair.origins:
        is_lone = all(other.origins for other in pairing.pairs.values() if other is not pair)
        original = pairing.expected[pair.namesake] if pair.namesake else None
        if pair.lacking and (original is None or original.shape != weight.shape):
            source, is_transposed, lines = min(pair.lacking, key=lambda piece: piece.is_transposed)
            count = counted(len(lines), "column" if is_transposed else "row")
            return "values", f"differs from expected's {source} in {count}, first at {lines[0]:,}"
        return None if original is None else _other_values(weight, original, pairing.dtype, is_lone)
    (source, is_transposed, lines), *others = pair.origins[0]
    original = pairing.expected[source]
    if others or pair.is_ambiguous or len(pair.origins) > 1 or original.numel() != weight.numel():
        return None  # fused, split or stacked
    if pair.namesake not in (None, source):
        return "swapped", f"holds the values of expected's {source}"
    if is_transposed != pair.is_transposed:
        is_square = weight.shape[-1] == weight.shape[-2]
        return ("transposed", f"is expected's {source} transposed") if is_square else None
    if list(lines) == sorted(lines):
        return None
    block = int(np.gcd.reduce([len(lines), *(np.flatnonzero(np.diff(lines) != 1) + 1)]))
    unit = "column" if is_transposed else "row"
    if weight.ndim > 2 and block % (len(lines) // len(weight)) == 0:
        return "permuted", f"is expected's {source} with its experts, or its first axis, in another order"
    if block == 1:
        return "permuted", f"is expected's {source} with its {unit}s in another order"
    return (
        "permuted",
        f"is expected's {source} with its heads, or blocks of {counted(block, unit)}, in another order",
    )


def _other_values(weight: Tensor, original: Tensor, dtype: torch.dtype, is_lone: bool) -> tuple[str, str]:
    """`is_lone` says that no other weight has changed, and could make up for this one."""
    if weight.shape != original.shape:
        return "values", f"has shape {list(weight.shape)}, and expected's {list(original.shape)}"
    weight, original = weight.detach(), original.detach().to(weight.device)
    if not weight.any():
        return "missing", "is all zeros, and expected's is not"
    if is_vector(weight) and torch.equal(
        *(one.to(dtype).flatten().sort().values for one in (weight, original))
    ):
        return "permuted", "is expected's with its elements in another order"
    for coarser in LEAST_FLOORS:
        if torch.equal(original.to(coarser).to(weight.dtype), weight):
            return "rounded", f"is expected's rounded to {name_of(coarser)}"
    errors = line_errors(weight, original, dtype)
    differs = np.flatnonzero(errors)
    ours, theirs = (
        lines_of(one, False)[torch.from_numpy(differs[:256])].double() for one in (weight, original)
    )
    factor = float((ours * theirs).sum() / theirs.square().sum())
    # The factor must explain the difference: any weight is nearly a multiple of one that is near.
    unexplained = min(_PARALLEL * ours.norm(), _UNEXPLAINED * (ours - theirs).norm())
    is_multiple = abs(factor) > _PARALLEL and bool((ours - factor * theirs).norm() < unexplained)
    if is_multiple and len(differs) == len(errors):
        return "scaled", f"is {factor:.4g} times expected's"
    could_be_folded = is_multiple or is_vector(weight)
    few = _VERY_FEW_LINES * is_lone if could_be_folded else _FEW_LINES
    if len(differs) <= few * len(errors) and errors.max() > torch.finfo(dtype).eps:
        unit = "element" if is_vector(weight) else "row"
        return "rows", f"differs in {len(differs):,} of its {len(errors):,} {unit}s, first at {differs[0]:,}"
    error = row_errors(weight.reshape(1, -1), original.reshape(1, -1))[0]
    for is_transposed in () if is_vector(weight) else (False, True):
        ours, theirs = (lines_of(one, is_transposed).float() for one in (weight, original))
        if (plain := rounded_alike(ours, theirs)) is not None:
            if fault := rounding_fault(*(one.T if is_transposed else one for one in (ours, theirs, plain))):
                return "values", fault[1]
            return "quantised", f"looks like expected's rounded to even steps, by {number(error)} of its size"
    return "values", f"differs from expected's, by {number(error)} of its size"


def line_errors(weight: Tensor, original: Tensor, dtype: torch.dtype) -> np.ndarray:
    return row_errors(*(lines_of(one.detach().to(weight.device, dtype), False) for one in (weight, original)))


def _missing(pairing: Pairing, unpaired: list[Tensor]) -> Iterator[WeightDifference]:
    for name in lone_weights(pairing.unused(), unpaired):
        yield WeightDifference(name, "missing", f"expected's {name} is missing from actual")


def lone_weights(weights: Mapping[str, Tensor], others: Sequence[Tensor]) -> list[str]:
    """Those of one side's unpaired weights for which none of the other side's could stand."""
    return [
        name
        for name, weight in weights.items()
        if not any(
            is_vector(one) == is_vector(weight) and one.numel() >= weight.numel() / 8 for one in others
        )
    ]


def _untied(pairing: Pairing) -> Iterator[WeightDifference]:
    for first, *others in pairing.untied().values():
        for name in others:
            yield WeightDifference(
                name, "untied", f"{name} is untied from {first}; in expected they are one weight"
            )


def _rounded_buffers(
    held: Mapping[str, Tensor], namesakes: Mapping[str, Tensor | None]
) -> Iterator[WeightDifference]:
    for name, original in namesakes.items():
        if (
            original is None
            or is_cast_with_weights(name, original)
            or held[name].itemsize >= original.itemsize
        ):
            continue
        rounded = original.to(held[name])
        if torch.equal(rounded, held[name]) and not torch.equal(rounded.to(original), original):
            message = f"the buffer {name} is rounded to {name_of(rounded.dtype)}, as model.to(dtype) does"
            yield WeightDifference(name, "rounded", f"{message}; cast only the parameters")
