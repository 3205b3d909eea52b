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
_SMALLEST_WEIGHT = 8
_KINDS = {"kernel": "weight", "weight": "weight", "scale": "weight", "embedding": "weight", "bias": "bias"}


class Weight(NamedTuple):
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


class Places:
    """`leaves` names the values that are parameters. `kept` names those to record."""

    def __init__(self, program: Program, leaves: Mapping[int, str]) -> None:
        self._program = program
        self.weights: dict[str, Weight] = {}
        self.kept: dict[int, str] = {}
        self.users: dict[int, int] = {}  # for a value that only one product reads, that one's result
        self.spread: dict[int, tuple[int, ...]] = {}  # for a gain or a bias, the shape that it is applied to
        self.derived = {
            number: [Weight(number, name)]
            for number, name in leaves.items()
            if jnp.issubdtype(program.shapes[number].dtype, jnp.floating)
            and program.shapes[number].size >= _SMALLEST_WEIGHT
        }
        self._known = dict(program.constants)  # the scalars that say where a slice starts
        self._behind: dict[int, tuple[str, ...]] = {}  # the nearest modules that a value was computed by
        self._makers = {number: one for one in program.equations for number in one.outputs}
        self._uses = Counter(number for one in program.equations for number in one.inputs)
        for equation in program.equations:
            self._see(equation)

    def _see(self, equation: Equation) -> None:
        shapes, inputs = self._program.shapes, equation.inputs
        if all(one in self._known and not shapes[one].shape for one in inputs) and equation.source:
            is_scalar = not any(shapes[one].shape for one in equation.outputs) and not equation.source.effects
            self._known.update(
                zip(
                    equation.outputs,
                    equation.run(*map(self._known.get, inputs)) if is_scalar else (),
                    strict=False,
                )
            )
        large = [one for one in inputs if getattr(shapes[one], "size", 0) > 1]
        weights, others = (
            [one for one in large if one in self.derived],
            [one for one in large if one not in self.derived],
        )
        behind = tuple(dict.fromkeys(name for one in others for name in self._behind.get(one, ())))
        if weights and not others:
            if len(equation.outputs) == 1:
                parts = (self._viewed(part, one, equation) for one in weights for part in self.derived[one])
                self.derived[equation.outputs[0]] = list({part.name: part for part in parts}.values())
            return
        if weights:
            names = [self._take(equation, one, part) for one in weights for part in self.derived[one]]
            module = owner_of(names[0])
            if equation.primitive in ("mul", "add") and self._uses[weights[0]] == 1:
                self.spread[weights[0]] = shapes[equation.outputs[0]].shape
            is_bias = equation.primitive == "add" and behind
            for one in others if equation.primitive not in ("mul", "add") else ():
                self._keep(one, [module])
                self.users |= {one: equation.outputs[0]} if self._uses[one] == 1 else {}
            behind = behind[-1:] if is_bias and len(behind) == 1 else (module,)
            self.kept |= dict.fromkeys(equation.outputs, behind[0])
        elif equation.primitive == "top_k":
            self._behind[equation.outputs[1]] = behind
            self._keep(equation.outputs[1], [])
        elif equation.primitive == "add" and len(large) == 2 and self._is_residual(large):
            for one in large:
                self._keep(one, [])
            behind = self._behind.get(max(large), behind)[-1:]
            self.kept[equation.outputs[0]] = f"{owner_of(behind[0]) if behind else ''}.residual".lstrip(".")
        self._behind |= dict.fromkeys(equation.outputs, behind)

    def _is_residual(self, terms: list[int]) -> bool:
        first, second = (self._program.shapes[one].shape for one in terms)
        is_parallel = self._behind.get(terms[0]) == self._behind.get(terms[1])  # as a rotation's halves are
        return first == second and not is_parallel

    def _keep(self, number: int, modules: list[str]) -> None:
        """A value between modules is named after what they have in common, and the function that made it."""
        if number not in self.kept and (maker := self._makers.get(number)):
            function = next((code.co_name for code, _ in maker.frames()), "").strip("_<>")
            around = common_owner(
                [owner_of(one) for one in (*self._behind.get(number, ()), *modules)] or [""]
            )
            own = maker.primitive if function in ("", "call", "lambda") else function
            self.kept[number] = f"{around}.{own}".lstrip(".")

    def _viewed(self, weight: Weight, source: int, equation: Equation) -> Weight:
        """Casts and arithmetic are left out: they are the model's own doing."""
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

    def _take(self, equation: Equation, number: int, weight: Weight) -> str:
        """A matrix is given as torch holds it, with a row for each output."""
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
