"""Which values of a JAX program are its weights, which are worth recording, and what to call them."""

import math
import re
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp

from logitcheck.runners.frameworks.jaxprs import Equation, Program
from logitcheck.traces.names import common_owner, owner_of

_VIEWS = ("transpose", "reshape", "squeeze", "slice", "index", "broadcast_in_dim", "dynamic_slice")
_SMALLEST_WEIGHT = 8  # elements; a smaller array is a constant, such as an epsilon
_KINDS = {"kernel": "weight", "weight": "weight", "scale": "weight", "embedding": "weight", "bias": "bias"}


class JaxWeight(NamedTuple):
    """A leaf of the parameters, or one layer's slice of it."""

    leaf: int
    name: str
    views: tuple[Callable[[Any], Any], ...] = ()
    is_part: bool = False  # of a larger array, as when it is padded or joined with another

    def of(self, array: Any) -> Any:
        """From the leaf, or from its gradient."""
        for view in self.views:
            array = view(array)
        return array


class JaxValues:
    """Walks a program once, and finds its weights and the values to record. Values are known by number.

    JAX has no modules, so a value is named after the weights that it was computed with. `leaves` has the
    path of each value that is a parameter.
    """

    def __init__(self, program: Program, leaves: Mapping[int, str]) -> None:
        self._program = program
        self.weights: dict[str, JaxWeight] = {}
        self.recorded: dict[int, str] = {}  # the values to record, with their names
        self.sole_readers: dict[int, int] = {}  # for a value that only one product reads, that one's result
        self.broadcast_shapes: dict[
            int, tuple[int, ...]
        ] = {}  # for a gain or a bias, the shape that it is applied to
        # The values that are computed from weights alone, and those weights.
        self.derived = {
            number: [JaxWeight(number, name)]
            for number, name in leaves.items()
            if jnp.issubdtype(program.shapes[number].dtype, jnp.floating)
            and program.shapes[number].size >= _SMALLEST_WEIGHT
        }
        self._known = dict(program.constants)  # the scalars that say where a slice starts
        self._upstream: dict[int, tuple[str, ...]] = {}  # the nearest modules that a value was computed by
        self._makers = {number: one for one in program.equations for number in one.outputs}
        self._uses = Counter(number for one in program.equations for number in one.inputs)
        for equation in program.equations:
            self._fold_scalars(equation)
            self._visit(equation)

    def _fold_scalars(self, equation: Equation) -> None:
        """Compute what depends on constant scalars alone, such as the index of a layer."""
        inputs, outputs, shapes = equation.inputs, equation.outputs, self._program.shapes
        is_constant = equation.source and not equation.source.effects and self._known.keys() >= set(inputs)
        if is_constant and not any(shapes[one].shape for one in (*inputs, *outputs)):
            self._known.update(zip(outputs, equation.run(*map(self._known.get, inputs)), strict=True))

    def _visit(self, equation: Equation) -> None:
        shapes = self._program.shapes
        large = [one for one in equation.inputs if getattr(shapes[one], "size", 0) > 1]
        weights = [one for one in large if one in self.derived]
        others = [one for one in large if one not in self.derived]
        upstream = tuple(dict.fromkeys(name for one in others for name in self._upstream.get(one, ())))
        if weights and not others:
            if len(equation.outputs) == 1:
                parts = (self._viewed(part, one, equation) for one in weights for part in self.derived[one])
                self.derived[equation.outputs[0]] = list({part.name: part for part in parts}.values())
            return
        if weights:
            names = [self._add_weight(equation, one, part) for one in weights for part in self.derived[one]]
            module = owner_of(names[0])
            if equation.primitive in ("mul", "add") and self._uses[weights[0]] == 1:
                self.broadcast_shapes[weights[0]] = shapes[equation.outputs[0]].shape
            is_bias = equation.primitive == "add" and upstream
            for one in others if equation.primitive not in ("mul", "add") else ():
                self._record(one, [module])
                self.sole_readers |= {one: equation.outputs[0]} if self._uses[one] == 1 else {}
            upstream = upstream[-1:] if is_bias and len(upstream) == 1 else (module,)
            self.recorded |= dict.fromkeys(equation.outputs, upstream[0])
        elif equation.primitive == "top_k":
            self._upstream[equation.outputs[1]] = upstream
            self._record(equation.outputs[1], [])
        elif equation.primitive == "add" and len(large) == 2 and self._is_residual(large):
            for one in large:
                self._record(one, [])
            upstream = self._upstream.get(max(large), upstream)[-1:]
            self.recorded[equation.outputs[0]] = (
                f"{owner_of(upstream[0]) if upstream else ''}.residual".lstrip(".")
            )
        self._upstream |= dict.fromkeys(equation.outputs, upstream)

    def _is_residual(self, terms: list[int]) -> bool:
        first, second = (self._program.shapes[one].shape for one in terms)
        is_parallel = self._upstream.get(terms[0]) == self._upstream.get(
            terms[1]
        )  # as a rotation's halves are
        return first == second and not is_parallel

    def _record(self, number: int, modules: list[str]) -> None:
        """A value between modules is named after what they have in common, and the function that made it."""
        if number not in self.recorded and (maker := self._makers.get(number)):
            function = next((code.co_name for code, _ in maker.frames()), "").strip("_<>")
            around = common_owner(
                [owner_of(one) for one in (*self._upstream.get(number, ()), *modules)] or [""]
            )
            own = maker.primitive if function in ("", "call", "lambda") else function
            self.recorded[number] = f"{around}.{own}".lstrip(".")

    def _viewed(self, weight: JaxWeight, source: int, equation: Equation) -> JaxWeight:
        """The weight after a slice or a change of shape. Casts and arithmetic count as the model's work."""
        shapes, (kind, _, turn) = self._program.shapes, equation.primitive.partition(" ")
        before, after, rest = shapes[source], shapes[equation.outputs[0]], equation.inputs[1:]
        if (
            weight.is_part
            or kind not in _VIEWS
            or after.size > before.size
            or any(one not in self._known for one in rest)
        ):
            return weight._replace(is_part=weight.is_part or after.shape != before.shape)
        starts = [int(self._known[one]) for one in rest]
        if after.size < before.size:
            starts = [int(turn)] if turn else equation.source.params.get("start_indices", starts)
            number = sum(
                start // size for start, size in zip(starts, [1] if turn else after.shape, strict=True)
            )
            weight = weight._replace(name=_numbered(weight.name, number))
        given = [self._known[one] for one in rest]
        return weight._replace(views=(*weight.views, lambda array: equation.run(array, *given)[0]))

    def _add_weight(self, equation: Equation, number: int, weight: JaxWeight) -> str:
        """Add a weight and return its name. A matrix is laid out as in torch, with a row for each output."""
        shape = self._program.shapes[number].shape
        path, _, last = weight.name.rpartition(".")
        name = f"{path}.{_KINDS[last]}" if last in _KINDS and path else f"{weight.name}.weight"
        views = weight.views
        if equation.primitive == "dot_general" and not weight.is_part:
            summed = equation.source.params["dimension_numbers"][0][equation.inputs.index(number)]
            width = math.prod(shape[axis] for axis in summed)
            last_axes = list(range(-len(summed), 0))
            views += (
                lambda array: jnp.moveaxis(array.reshape(shape), sorted(summed), last_axes).reshape(
                    -1, width
                ),
            )
        self.weights.setdefault(name, weight._replace(name=name, views=(*views, jnp.squeeze)))
        return name


def _numbered(name: str, number: int) -> str:
    """`layers.attention.q` becomes `layers.3.attention.q`. Experts get a second number."""
    stack = re.search(r"(layers?|blocks?|\bh)(?=\.(?!\d))", name, re.IGNORECASE)
    path, _, last = name.rpartition(".")
    if stack:
        return f"{name[: stack.end()]}.{number}{name[stack.end() :]}"
    return f"{path}.{number}.{last}" if last in _KINDS and path else f"{name}.{number}"
