"""Recording one call of a JAX function, and its backward pass."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from logitcheck.errors import described
from logitcheck.runners.frameworks.jax_values import JaxValues
from logitcheck.runners.frameworks.jaxprs import Program
from logitcheck.runners.graph import Graph, as_tensor
from logitcheck.runners.module import fixed_cotangents
from logitcheck.runners.runner import UnsupportedError
from logitcheck.traces.layout import Layout, plain_layout
from logitcheck.traces.nested import leaves, tensors_in
from logitcheck.traces.operations import OperationLog
from logitcheck.traces.outputs import named_parts
from logitcheck.traces.recording import Entry, Operation, Site
from logitcheck.traces.sketches import sketch
from logitcheck.traces.tf32 import PROBING_VALUE, kept_digits

_OWN_GRADIENTS = ("custom_vjp", "custom_jvp", "stop_gradient")


class JaxCall:
    """One traced call. `names` has a name for each array that the function closes over, by its `id`."""

    def __init__(
        self,
        function: Callable[..., Any],
        params: Any,
        arguments: Mapping[Any, Any],
        names: Mapping[int, str],
        graph: Graph,
        has_cache: bool,
    ) -> None:
        self._graph, self._has_cache, request = graph, has_cache, graph.request
        self._slots: dict[int, str] = {}  # of the arguments whose gradients are asked for

        def widened(array: Any) -> Any:
            is_changed = request.is_widened and _is_float(array)
            return array.astype(jnp.float32) * request.variation.factor if is_changed else array

        def converted(tensor: Tensor) -> Any:
            array = widened(jnp.from_dlpack(tensor.detach().cpu().contiguous(), copy=True))
            self._slots |= {
                id(array): slot
                for slot, one in tensors_in(dict(arguments))
                if one is tensor and one.requires_grad
            }
            return array

        given = tree_map_only(Tensor, converted, dict(arguments))
        args = [given.pop(key) for key in list(given) if isinstance(key, int) or key == "input_ids"]
        inputs = jax.tree.map(widened, params), args, given
        closed, self._returned = jax.make_jaxpr(
            lambda own, args, kwargs: function(own, *args, **kwargs), return_shape=True
        )(*inputs)
        self._program = program = Program(closed)
        self.leaves = program.constants | dict(zip(program.inputs, jax.tree.leaves(inputs), strict=True))
        paths = [dotted(path) or "weight" for path, _ in jax.tree_util.tree_leaves_with_path(inputs[0])]
        named = dict(zip(program.inputs, paths, strict=False))
        for number, array in program.constants.items() if params is None else ():
            named[number] = names.get(id(array), f"constant_{number}")
        self.values = JaxValues(program, named)
        if request.is_widened and any(
            _is_float(one) and one.dtype.itemsize < 4 for one in program.shapes.values()
        ):
            raise UnsupportedError("casts to 16 bits whatever its parameters are")

    def weight_shapes(self) -> dict[str, tuple[torch.dtype, Any]]:
        found = {
            name: jax.eval_shape(one.of, self.leaves[one.leaf]) for name, one in self.values.weights.items()
        }
        return {name: (getattr(torch, one.dtype.name), one.shape) for name, one in found.items()}

    def record(self) -> Any:
        """Run the call into the graph, and return the cache that it made."""
        graph, program = self._graph, self._program
        self._entries: dict[int, Entry] = {}
        self._makers: dict[int, int] = {}  # each value's operation
        self._log = OperationLog(graph.sources, is_sorted_too=True) if graph.request.operations else None
        results = program.run([self.leaves[number] for number in program.inputs], {}, self._see)
        numbered = jax.tree.unflatten(jax.tree.structure(self._returned), range(len(results)))
        parts = named_parts(numbered, has_cache=self._has_cache, has_loss=False)
        cache = jax.tree.map(results.__getitem__, parts.pop("cache", None))
        outputs = {name: at for name, at in leaves(parts) if isinstance(at, int)}
        for name, at in outputs.items():
            self._put_output(Site("", 0, "output", name), program.outputs[at], results[at])
        if graph.request.backward:
            self._record_gradients({name: as_tensor(results[at]) for name, at in outputs.items()}, outputs)
        if self._log:
            graph.recording.operations, graph.recording.samples = self._log.operations, self._log.samples()
        product = jnp.full((64, 64), PROBING_VALUE, jnp.float32) @ jnp.eye(64)
        graph.recording.products = kept_digits(float(product.min()))
        return cache

    def _put_output(self, site: Site, number: int, array: Any) -> None:
        entries = self._graph.recording.entries
        if earlier := self._entries.get(number):
            entries[site] = replace(earlier, site=site, call=self._graph.recording.calls[0])
        else:
            self._graph.put(site, as_tensor(array), operation=self._makers.get(number))

    def _see(self, at: int, number: int, array: Any) -> Any:
        equation, is_array = self._program.equations[at], isinstance(array, jax.Array) and _is_number(array)
        if self._log and is_array and number not in self.values.derived:
            self._makers[number] = len(self._log.operations)
            lines = tuple(self._log.line(*frame) for frame in equation.frames()[:2])
            inputs = tuple(self._makers[one] for one in equation.inputs if one in self._makers)
            has_own_gradient = equation.primitive.startswith(_OWN_GRADIENTS)
            operation = Operation(self._graph.recording.calls[0], lines, inputs, array.size)
            self._log.append(operation, as_tensor(array))
            if has_own_gradient and self._graph.request.backward:
                self._log.append(operation._replace(size=0), torch.zeros(0))
        name = self.values.recorded.get(number)
        if (
            name is not None
            and is_array
            and (entry := self._graph.add(name, array, self._makers.get(number)))
        ):
            self._entries[number] = entry
        return array

    def _record_gradients(self, outputs: dict[str, Tensor], indices: Mapping[str, int]) -> None:
        """JAX differentiates only by inputs, so a zero is added to each value, and its gradient is taken."""
        graph, program, weights = self._graph, self._program, self.values.weights
        cotangents = fixed_cotangents(graph.step, outputs)
        slots = {
            number: self._slots[id(one)] for number, one in self.leaves.items() if id(one) in self._slots
        }
        varied = {
            number: jnp.asarray(self.leaves[number])
            for number in (*(one.leaf for one in weights.values()), *slots)
        }
        shapes = {
            number: program.shapes[number] for number in self._entries if _is_float(program.shapes[number])
        }

        def run(varied: dict[int, Any], zeros: dict[int, Any]) -> dict[str, Any]:
            inputs = [varied.get(number, self.leaves[number]) for number in program.inputs]

            def see(_: int, number: int, array: Any) -> Any:
                # On a CPU alone, XLA would sum a gain's gradient over the tokens in 16 bits.
                if shape := self.values.broadcast_shapes.get(number):
                    return jnp.broadcast_to(array.astype(jnp.float32), shape).astype(array.dtype)
                return array + zeros[number] if number in zeros else array

            results = program.run(inputs, varied, see)
            return {name: results[indices[name]] for name in cotangents}

        zeros = {number: jnp.zeros(one.shape, one.dtype) for number, one in shapes.items()}
        try:
            backward = jax.vjp(run, varied, zeros)[1]
            of_leaves, of_values = backward(
                {name: jnp.from_dlpack(one.cpu()) for name, one in cotangents.items()}
            )
        except (ValueError, TypeError, NotImplementedError) as error:  # as for a while_loop or a callback
            raise UnsupportedError(
                f"cannot be differentiated ({described(error)})", is_offered=True
            ) from error
        for name, cotangent in cotangents.items():
            graph.put(Site("", 0, "output", name, True), cotangent, layout=plain_layout(cotangent.shape))
        for number in reversed(shapes):
            for entry in self._edges(number):
                graph.put(entry.site.gradient, as_tensor(of_values[number]), entry.call, entry.operation)
        for number, slot in slots.items():
            graph.put(Site("", 0, "input", slot, True), as_tensor(of_leaves[number]))
        for name, weight in weights.items():
            rows = sketch(as_tensor(weight.of(of_leaves[weight.leaf])), name in graph.request.transposed)
            graph.put(Site(name, 0, "weight", "", True), rows.view(1, -1), layout=Layout((0,)))
        graph.recording.has_weight_gradients = True

    def _edges(self, number: int) -> Iterator[Entry]:
        """The entries that a value's gradient belongs to: its own, and the input of its only reader."""
        entry = self._entries[number]
        if user := self._entries.get(self.values.sole_readers.get(number, -1)):
            given = replace(entry, site=user.site._replace(edge="input"), call=user.call)
            self._graph.recording.entries[given.site] = given
            yield given
        yield entry


def dotted(path: Any) -> str:
    words = (jax.tree_util.keystr((key,), simple=True) for key in path)
    return ".".join(word for word in words if word not in ("params", "value", "raw_value"))


def _is_number(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jnp.number) or array.dtype == jnp.bool_


def _is_float(array: Any) -> bool:
    return hasattr(array, "dtype") and jnp.issubdtype(array.dtype, jnp.floating)
