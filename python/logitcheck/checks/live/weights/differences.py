"""How actual's weights differ from expected's. Many of these are harmless: the probes decide."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

from logitcheck.checks.live.precision import LEAST_FLOORS, name_of
from logitcheck.checks.live.result import WeightDifference
from logitcheck.checks.live.weights.pairing import Pair, Pairing, is_vector, lines_of
from logitcheck.replay.tensors.matching import row_errors
from logitcheck.report.text import counted, number
from logitcheck.runners.models.borrowing import is_plain
from logitcheck.runners.models.hooks import tensors_in

_FEW_LINES, _VERY_FEW_LINES = 0.25, 0.05
_PARALLEL = 1e-2  # the relative error within which one weight is a multiple of another
_SUSPECT_TOKENS = 4


def weight_differences(pairing: Pairing, actual: nn.Module, expected: nn.Module) -> list[WeightDifference]:
    found = [
        WeightDifference(pair.name, kind, f"{pair.name} {message}")
        for pair in pairing.pairs.values()
        if not pair.is_namesake
        for kind, message in [_difference(pairing, pair) or ("", "")]
        if kind
    ]
    return [
        *found,
        *_missing(pairing, actual, expected),
        *_untied(pairing),
        *_rounded_buffers(actual, expected),
    ]


def suspect_tokens(pairing: Pairing, vocabulary: int) -> list[int]:
    """The ids whose embeddings differ most between the sides, which seeded ids would hardly meet."""

    def table(weights: dict[str, Tensor]) -> tuple[str, Tensor] | None:
        tables = ((name, weight) for name, weight in weights.items() if weight.ndim == 2)
        return next(((name, weight) for name, weight in tables if 0 <= len(weight) - vocabulary < 1024), None)

    ours, theirs = table(pairing.actual), table(pairing.expected)
    if not ours or not theirs or pairing.pairs[ours[0]].is_namesake or ours[1].shape[1] != theirs[1].shape[1]:
        return []
    errors = _line_errors(ours[1][:vocabulary], theirs[1][:vocabulary], pairing.dtype)
    return [int(token) for token in np.argsort(-errors, kind="stable")[:_SUSPECT_TOKENS] if errors[token]]


def _difference(pairing: Pairing, pair: Pair) -> tuple[str, str] | None:
    weight = pairing.actual[pair.name]
    if not pair.origins:
        is_lone = all(other.origins for other in pairing.pairs.values() if other is not pair)
        original = pairing.expected[pair.namesake] if pair.namesake else None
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
    errors = _line_errors(weight, original, dtype)
    differs = np.flatnonzero(errors)
    ours, theirs = (
        lines_of(one, False)[torch.from_numpy(differs[:256])].double() for one in (weight, original)
    )
    factor = float((ours * theirs).sum() / theirs.square().sum())
    is_multiple = abs(factor) > _PARALLEL and bool((ours - factor * theirs).norm() < _PARALLEL * ours.norm())
    if is_multiple and len(differs) == len(errors):
        return "scaled", f"is {factor:.4g} times expected's"
    could_be_folded = is_multiple or is_vector(weight)
    few = _VERY_FEW_LINES * is_lone if could_be_folded else _FEW_LINES
    if len(differs) <= few * len(errors) and errors.max() > torch.finfo(dtype).eps:
        unit = "element" if is_vector(weight) else "row"
        return "rows", f"differs in {len(differs):,} of its {len(errors):,} {unit}s, first at {differs[0]:,}"
    error = row_errors(weight.reshape(1, -1), original.reshape(1, -1))[0]
    return "values", f"differs from expected's, by {number(error)} of its size"


def _line_errors(weight: Tensor, original: Tensor, dtype: torch.dtype) -> np.ndarray:
    return row_errors(*(lines_of(one.detach().to(weight.device, dtype), False) for one in (weight, original)))


def _missing(pairing: Pairing, actual: nn.Module, expected: nn.Module) -> Iterator[WeightDifference]:
    """Expected's weights that nothing in actual could stand for."""
    pairs = pairing.pairs.values()
    named = {pair.namesake for pair in pairs}
    strangers = [pairing.actual[pair.name] for pair in pairs if not pair.origins and not pair.namesake]
    for name, held in actual.state_dict().items():  # torch packs a quantised weight with its bias
        is_packed = isinstance(held, tuple)
        strangers += [one for _, one in tensors_in(held, name) if is_packed or not is_plain(one)]
    known = dict(expected.named_buffers())
    strangers += [held for name, held in actual.named_buffers() if name not in known]
    for name, users in pairing.users().items():
        weight = pairing.expected[name]
        could_be = (
            one
            for one in strangers
            if is_vector(one) == is_vector(weight) and one.numel() >= weight.numel() / 8
        )
        if not users and name not in named and weight.any() and next(could_be, None) is None:
            yield WeightDifference(name, "missing", f"expected's {name} is missing from actual")


def _untied(pairing: Pairing) -> Iterator[WeightDifference]:
    for first, *others in pairing.untied().values():
        for name in others:
            yield WeightDifference(
                name, "untied", f"{name} is untied from {first}; in expected they are one weight"
            )


def _rounded_buffers(actual: nn.Module, expected: nn.Module) -> Iterator[WeightDifference]:
    originals = dict(expected.named_buffers())
    for name, held in actual.named_buffers():
        original = originals.get(name)
        if original is not None and is_plain(held) and held.ndim == 1 and held.itemsize < original.itemsize:
            rounded = original.to(held)
            if torch.equal(rounded, held) and not torch.equal(rounded.to(original), original):
                message = f"the buffer {name} is rounded to {name_of(held.dtype)}, as model.to(dtype) does"
                yield WeightDifference(name, "rounded", f"{message}; cast only the parameters")
