"""Makes an operator of a function of sides, so that `torch.compile` sees one call. Eager calls skip it."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from logitcheck.ops.collectives import Place, is_traced
from logitcheck.ops.native import describe, library, operators
from logitcheck.ops.operand import Operand, Operands
from logitcheck.ops.transform import Transform

Function = TypeVar("Function", bound=Callable[..., Any])

_SIDES_SCHEMA = "Tensor[] tensors, Tensor?[] row_temperatures, float[] transforms, SymInt[] sizes, str group"
_HEAD_DTYPES = (None, torch.bfloat16, torch.float16, torch.float32)


def flatten(sides: Operands) -> tuple[Any, ...]:
    """Sides as the arguments that the schema names. Those that are sharded share one group.

    If a side is filtered, the temperatures are followed by each side's floors and support.
    """
    tensors: list[Tensor] = []
    transforms: list[float] = []
    sizes: list[int] = []
    group = ""
    for side in sides:
        tensors += side.tensors
        transforms += [side.transform.scale, side.transform.softcap, side.transform.temperature]
        sizes += [len(side.tensors), _HEAD_DTYPES.index(side.head_dtype), side.vocab_size]
        sizes += [0, 0] if side.place is None else [side.place.ranks, side.place.offset]
        group = group if side.place is None else side.place.group_name
    per_row = [side.transform.row_temperatures for side in sides]
    if sides[0].is_filtered() or sides[-1].is_filtered():
        per_row += [each for side in sides for each in (side.transform.floors, side.support)]
    return tensors, per_row, transforms, sizes, group


def unflatten(
    tensors: Sequence[Tensor],
    per_row: Sequence[Tensor | None],
    transforms: Sequence[float],
    sizes: Sequence[int],
    group: str,
) -> list[Operand]:
    sides, filters = [], per_row[len(sizes) // 5 :]
    for index, temperatures in enumerate(per_row[: len(sizes) // 5]):
        count, dtype, vocab_size, ranks, offset = sizes[5 * index : 5 * index + 5]
        scale, softcap, temperature = transforms[3 * index : 3 * index + 3]
        floors, support = filters[2 * index : 2 * index + 2] or (None, None)
        transform = Transform(scale, softcap, temperature, temperatures, floors)
        place = Place(group, int(ranks), offset) if ranks else None
        sides.append(
            Operand(tuple(tensors[:count]), _HEAD_DTYPES[dtype], vocab_size, transform, place, support)
        )
        tensors = tensors[count:]
    return sides


def opaque_operator(arguments: str, shapes: Callable[..., Any]) -> Callable[[Function], Function]:
    """For a loop over tiles, whose results are as `shapes` gives them.

    Traced, the loop would fix the number of rows, its writes would become copies, and the compiler would
    keep a head's slices for backward. It must hold no collective: the compiler keeps only those that it
    sees in one order on all ranks.
    """

    def decorate(function: Function) -> Function:
        call = _define(function, arguments, "CompositeExplicitAutograd")
        describe(function.__name__, _taking_flat_sides(shapes))
        return call

    return decorate


def composite_operator(arguments: str) -> Callable[[Function], Function]:
    """For an autograd function, which Dynamo then leaves to the later stages. They trace it as it runs."""
    return lambda function: _define(function, arguments, "CompositeImplicitAutograd")


def _taking_flat_sides(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *flat: function(unflatten(*flat[:5]), *flat[5:])


def _define(function: Function, arguments: str, dispatch_key: str) -> Function:
    name = library.define(f"{function.__name__}({_SIDES_SCHEMA}{arguments and ', '}{arguments}) -> Tensor[]")
    library.impl(name, _taking_flat_sides(function), dispatch_key)
    operator = getattr(operators, name).default

    @wraps(function)
    def call(sides: Operands, *rest: Any) -> Any:
        if is_traced(sides[0].tensors[0]):
            return operator(*flatten(sides), *rest)
        return function(sides, *rest)

    return cast(Function, call)
