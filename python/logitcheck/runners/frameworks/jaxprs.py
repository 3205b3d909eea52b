"""A JAX function as one list of equations, with its `jit`, `scan` and `checkpoint` calls opened."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count, takewhile
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Literal

import logitcheck

_CALLS = ("jit", "pjit", "closed_call", "core_call", "remat2", "checkpoint")
_OURS = os.path.dirname(logitcheck.__file__) + os.sep
_LIBRARIES = ("jax", "flax", "equinox", "einops", "haiku")


@dataclass(frozen=True, eq=False)
class Equation:
    """Its arguments and results are the numbers of values."""

    primitive: str
    run: Callable[..., Sequence[Any]]
    inputs: list[int]
    outputs: list[int]
    source: Any = None  # JAX's own equation

    def frames(self) -> list[tuple[Any, int]]:
        """The user's code objects and line numbers, innermost first."""
        traceback = self.source.source_info.traceback if self.source else None
        pairs = zip(traceback.raw_frames()[0], traceback.frames, strict=True) if traceback else ()
        inner = takewhile(lambda pair: not pair[0].co_filename.startswith(_OURS), pairs)
        return [(code, frame.line_num) for code, frame in inner if not _is_library(code.co_filename)]


class Program:
    """`inputs` are the leaves of the arguments, and `constants` what the function closes over."""

    def __init__(self, closed: Any) -> None:
        self.equations: list[Equation] = []
        self.constants: dict[int, Any] = {}
        self.shapes: dict[int, Any] = {}  # of every value, with its dtype
        self._numbers = count()
        self.inputs = [self._value(one.aval) for one in closed.jaxpr.invars]
        self.outputs = self._open(closed, self.inputs)

    def run(
        self, inputs: Sequence[Any], constants: dict[int, Any], see: Callable[[int, int, Any], Any]
    ) -> list[Any]:
        """`see(equation's index, value's number, array)` returns the array to go on with."""
        values = self.constants | constants | dict(zip(self.inputs, inputs, strict=True))
        last_uses = {number: at for at, one in enumerate(self.equations) for number in one.inputs}
        last_uses |= dict.fromkeys(self.outputs, -1)
        for at, equation in enumerate(self.equations):
            results = equation.run(*(values[number] for number in equation.inputs))
            for number, result in zip(equation.outputs, results, strict=True):
                values[number] = see(at, number, result)
            for number in {*equation.inputs, *equation.outputs}:
                if last_uses.get(number, at) == at:
                    del values[number]
        return [values[number] for number in self.outputs]

    def _value(self, shape: Any, constant: Any = None) -> int:
        self.shapes[number := next(self._numbers)] = shape
        if constant is not None:
            self.constants[number] = constant
        return number

    def _open(self, closed: Any, arguments: Sequence[int]) -> list[int]:
        jaxpr, constants = getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())
        known = dict(zip(jaxpr.invars, arguments, strict=True))
        for variable, constant in zip(jaxpr.constvars, constants, strict=True):
            known[variable] = self._constant(variable.aval, constant)

        def read(atom: Any) -> int:
            return self._constant(atom.aval, atom.val) if isinstance(atom, Literal) else known[atom]

        for equation in jaxpr.eqns:
            known.update(
                zip(equation.outvars, self._add(equation, list(map(read, equation.invars))), strict=True)
            )
        return list(map(read, jaxpr.outvars))

    def _constant(self, shape: Any, array: Any) -> int:
        """A weight that two functions close over is one."""
        same = (number for number, one in self.constants.items() if one is array) if shape.size > 1 else ()
        return next(iter(same), None) or self._value(shape, array)

    def _add(self, equation: Any, inputs: list[int]) -> list[int]:
        name, options = equation.primitive.name, equation.params
        inner = options.get("jaxpr") or options.get("call_jaxpr")
        if name == "scan":
            return self._unrolled(equation, inputs)
        # A function with a gradient of its own stays whole, and so does one of JAX's.
        origin = getattr(inner, "jaxpr", inner).debug_info.func_src_info if name in _CALLS else None
        if name in _CALLS and not _is_library(origin or "", ("jax",)):
            return self._open(inner, inputs)
        outputs = [self._value(one.aval) for one in equation.outvars]
        self.equations.append(Equation(name, partial(_bound, equation), inputs, outputs, equation))
        return outputs

    def _unrolled(self, equation: Any, inputs: list[int]) -> list[int]:
        body, fixed, carried = (equation.params[name] for name in ("jaxpr", "num_consts", "num_carry"))
        carry, made = inputs[fixed : fixed + carried], {}
        for turn in range(equation.params["length"])[:: -1 if equation.params["reverse"] else 1]:
            slices = [self._value(one.aval) for one in body.jaxpr.invars[fixed + carried :]]
            for stack, own in zip(inputs[fixed + carried :], slices, strict=True):
                self.equations.append(Equation(f"index {turn}", partial(_indexed, turn), [stack], [own]))
            results = self._open(body, [*inputs[:fixed], *carry, *slices])
            carry, made[turn] = results[:carried], results[carried:]
        stacks = [self._value(one.aval) for one in equation.outvars[carried:]]
        for at, stack in enumerate(stacks):
            parts = [made[turn][at] for turn in sorted(made)]
            self.equations.append(Equation("stack", lambda *arrays: [jnp.stack(arrays)], parts, [stack]))
        return [*carry, *stacks]


def _bound(equation: Any, *arguments: Any) -> Sequence[Any]:
    options = equation.primitive.get_bind_params(equation.params)
    functions, options = options if isinstance(options, tuple) else ((), options)  # before JAX 0.9
    with equation.ctx.manager:
        results = equation.primitive.bind(*functions, *arguments, **options)
    return results if equation.primitive.multiple_results else [results]


def _indexed(turn: int, stack: Any) -> list[Any]:
    return [jax.lax.dynamic_index_in_dim(stack, turn, keepdims=False)]


def _is_library(path: str, names: Sequence[str] = _LIBRARIES) -> bool:
    _, marker, rest = path.rpartition(f"-packages{os.sep}")
    is_named = bool(marker) and rest.partition(os.sep)[0] in names
    return is_named or path.endswith(("contextlib.py", "functools.py"))
