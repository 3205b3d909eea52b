"""A JAX function or a Flax module. Its equations are run one by one, so that each value can be seen."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from logitcheck.errors import InputError, described
from logitcheck.runners.graph import Graph, GraphRunner, LazyTensors, as_tensor, facts_of_weights
from logitcheck.runners.runner import CrashError, UnsupportedError
from logitcheck.traces.outputs import CACHE_NAMES

if TYPE_CHECKING:
    from logitcheck.runners.frameworks.jax_recording import JaxCall


class JaxModel(GraphRunner):
    """A JAX function or a Flax module, to be given to `check_model`.

    It needs `pip install 'logitcheck[jax]'`. The model is also given `attention_mask` and `position_ids` if
    it has parameters of those names. If it has a parameter `cache`, it must return `(logits, cache)`; the
    first call gets None.

    Args:
        model: A function from token ids to logits, which may use `jit`, `scan` and `checkpoint`; or a Flax
            module, Linen or NNX.
        params: The weights. If they are given, a function is called as `model(params, ids)`, and a Linen
            module is applied to them. A 16-bit model is then also run in float32, where far smaller faults
            show.

    Raises:
        InputError: JAX is not installed, or a Linen module has no variables.

    Examples:
        >>> import jax.numpy as jnp
        >>> reference = torch.nn.Sequential(torch.nn.Embedding(50, 16), torch.nn.Linear(16, 50, bias=False))
        >>> table, head = (jnp.asarray(weight.detach().numpy()) for weight in reference.parameters())
        >>> lc.check_model(lc.JaxModel(lambda ids: table[ids] @ head.T), reference, probes="short").passed
        True
    """

    has_gradients = True

    def __init__(self, model: Any, params: Any = None) -> None:
        try:
            import jax  # noqa: F401
        except ImportError as error:
            raise InputError("JaxModel needs JAX: pip install 'logitcheck[jax]'") from error
        self._function, self._params, names = _functional(model, params)
        self._cache_name = next((name for name in names if name in CACHE_NAMES), None)
        self.takes, self.has_cache = ("input_ids", *names), self._cache_name is not None
        self.why_not_widened = "" if self._params is not None else "its weights are not given as params"
        self._names = {} if self._params is not None else dict(_closed_over(model))
        self._tensors: Mapping[str, Tensor] = {}
        self._cache: Any = None

    def tensors(self) -> Mapping[str, Tensor]:
        return self._tensors

    def run(self, graph: Graph) -> Any:
        from jax.errors import JAXIndexError, JAXTypeError

        from logitcheck.runners.frameworks.jax_recording import JaxCall

        step, arguments = graph.step, dict(graph.arguments)
        if step.order is not None:
            raise UnsupportedError("has no way to reorder its cache")
        if self._cache_name:
            arguments[self._cache_name] = self._cache if step.is_continued else None
        try:
            call = JaxCall(self._function, self._params, arguments, self._names, graph, self.has_cache)
        except (UnsupportedError, MemoryError):
            raise
        except (JAXTypeError, JAXIndexError) as error:
            raise UnsupportedError(
                f"cannot be traced, as jax.jit needs too ({described(error)})", is_offered=True
            ) from error
        except Exception as error:
            raise CrashError("", described(error)) from error
        if not self._tensors and not graph.request.is_widened:
            self._take_weights(call)
        self._cache = call.record()
        return {}

    def _take_weights(self, call: "JaxCall") -> None:
        weights, leaves = call.values.weights, call.leaves
        self._tensors = LazyTensors(
            weights, lambda name: as_tensor(weights[name].of(leaves[weights[name].leaf]))
        )
        self.facts = facts_of_weights(call.weight_shapes())


def _functional(model: Any, params: Any) -> tuple[Callable[..., Any], Any, list[str]]:
    """A function of the parameters and the arguments, those parameters, and the arguments' names."""
    kinds = {kind.__module__.removeprefix("flax.").partition(".")[0] for kind in type(model).__mro__}
    if not callable(model) or isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a JAX function or a Flax module, not {type(model).__name__}")
    names = list(inspect.signature(model.__call__ if kinds & {"nnx", "linen"} else model).parameters)
    if "nnx" in kinds:
        from flax import nnx

        structure, state = nnx.split(model)
        return lambda state, *args, **kwargs: nnx.merge(structure, state)(*args, **kwargs), state, names
    if "linen" in kinds:
        if params is None and model.scope is None:
            raise InputError("a Linen module needs its variables: give params, or bind it to them")
        model, params = model.unbind() if params is None else (model, params)
        return model.apply, params if "params" in params else {"params": params}, names
    if params is None:
        return lambda _, *args, **kwargs: model(*args, **kwargs), None, names
    return model, params, names[1:]


def _closed_over(function: Any) -> Iterator[tuple[int, str]]:
    """The `id` and a name for each array that the function closes over."""
    import jax

    from logitcheck.runners.frameworks.jax_recording import dotted

    function = inspect.unwrap(function)
    if isinstance(function, partial):
        reachable: dict[Any, Any] = {**dict(enumerate(function.args)), **function.keywords}
    elif inspect.isfunction(function):
        found = inspect.getclosurevars(function)
        reachable = {**found.globals, **found.nonlocals}
    else:
        reachable = {"": getattr(getattr(function, "__self__", function), "__dict__", {})}
    for name, value in reachable.items():
        if inspect.isfunction(inspect.unwrap(value) if callable(value) else value):
            continue
        for path, leaf in jax.tree_util.tree_leaves_with_path(value):
            yield id(leaf), dotted(path) or str(name)
