"""A model that has no torch modules to watch, and reports the tensors that it computes one by one."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from logitcheck.runners.models.convention import arguments_taken
from logitcheck.runners.runner import LONGEST_ELSEWHERE, Request, Runner, UnsupportedError
from logitcheck.traces.facts import Facts, name_of
from logitcheck.traces.layout import Layout, layout_of, plain_layout
from logitcheck.traces.nested import tensors_in
from logitcheck.traces.operations import Sources
from logitcheck.traces.outputs import named_parts, output_tensors
from logitcheck.traces.recorder import READABLE_DTYPES
from logitcheck.traces.recording import Call, Entry, Recording, Site, Step, Value
from logitcheck.traces.store import Store
from logitcheck.traces.trace import Trace


class Graph:
    """One call of a model in another framework. A `GraphRunner` reads its inputs, and adds its tensors.

    Attributes:
        arguments: The inputs of the call by name, as CPU tensors.
        step: The call. `step.is_continued` says whether it goes on from the cache of the call before.

    Examples:
        >>> class Doubling(lc.GraphRunner):
        ...     takes = ("x",)
        ...     def run(self, graph):
        ...         graph.add("doubled", doubled := 2 * graph.arguments["x"])
        ...         return doubled
        >>> lc.check_model(Doubling(), lambda x: x + x, inputs={"x": torch.randn(4, 64)}).passed
        True
    """

    def __init__(self, step: Step, arguments: dict[Any, Any], request: Request, store: Store) -> None:
        self.step, self.arguments, self.request, self._store = step, arguments, request, store
        self.recording = Recording(step, calls=[Call("")], is_graph=True)
        self.sources: Sources = {}
        self._repeats: Counter[str] = Counter()
        for slot, tensor in tensors_in(step.arguments):
            self.put(Site("", 0, "input", slot), tensor)

    def add(self, name: str, tensor: Any, operation: int | None = None) -> Entry | None:
        """Report a tensor that the model has computed. Call it in the order of the run.

        The residual stream, and the inputs and outputs of the products with weights, are enough to place a
        fault.

        Args:
            name: What the report is to call the tensor.
            tensor: A torch tensor, or any array that DLPack reads. It is copied. If it does not have a row
                for each token, it is left out.
            operation: For the built-in runners: the index of the logged operation that made it.
        """
        tensor, grid = as_tensor(tensor), self.step.grid
        layout = layout_of(tensor.shape, grid)
        if layout is None or (grid and not layout.grid) or tensor.dtype not in READABLE_DTYPES:
            return None
        self.recording.calls.append(call := Call(name, self._repeats[name], self.recording.calls[0]))
        self._repeats[name] += 1
        return self.put(Site(name, call.repeat, "output", "0"), tensor, call, operation)

    def put(
        self,
        site: Site,
        tensor: Tensor,
        call: Call | None = None,
        operation: int | None = None,
        layout: Layout | None = None,
    ) -> Entry:
        layout = layout or layout_of(tensor.shape, self.step.grid) or plain_layout(tensor.shape)
        rows = layout.rows(tensor)
        value = Value((len(rows), rows.shape[1]), rows.dtype, layout.grid is not None, self._store.put(rows))
        entry = Entry(site, call or self.recording.calls[0], value, tuple(tensor.shape), operation)
        self.recording.entries[site] = entry
        return entry


class GraphRunner(Runner):
    """The base class for running a model of any other framework under `check_model`. Override `run`.

    Attributes:
        takes: The names of the arguments that the model takes. A probe that needs another is not run.
        has_cache: Whether the model can go on from its call before, when `graph.step.is_continued` asks.

    Examples:
        >>> class Table(lc.GraphRunner):
        ...     def run(self, graph):
        ...         return reference.weight.detach().numpy()[graph.arguments["input_ids"]]
        >>> reference = torch.nn.Embedding(50, 50)
        >>> lc.check_model(Table(), reference).passed
        True
    """

    takes: Collection[str] = ("input_ids",)
    has_cache = False
    has_gradients = False
    why_not_widened = "it runs in one precision"
    longest_whole = LONGEST_ELSEWHERE
    facts = Facts({}, [], {}, {}, [], {"": {}}, {}, {"packs_documents": False}, None, "other")

    @abstractmethod
    def run(self, graph: Graph) -> Any:
        """Call the model on `graph.arguments`, give `graph.add` its tensors, and return its output.

        Args:
            graph: The call to make.
        """

    def has_parameter(self, name: str) -> bool:
        return name in self.takes

    def record(self, request: Request) -> Trace:
        if request.is_training or (request.backward and not self.has_gradients):
            raise UnsupportedError("has no training mode" if request.is_training else "computes no gradients")
        store = Store(request.memory, request.limit)
        graphs = [Graph(step, self._arguments(step), request, store) for step in request.steps]
        for graph in graphs:
            returned = self.run(graph)
            for name, output in outputs_in(returned).items():
                if (site := Site("", 0, "output", name)) not in graph.recording.entries:
                    graph.put(site, output)
        store.check()
        sources = {function: lines for graph in graphs for function, lines in graph.sources.items()}
        return Trace([graph.recording for graph in graphs], self.facts, sources, [])

    def _arguments(self, step: Step) -> dict[Any, Any]:
        if step.use_cache and not self.has_cache:
            raise UnsupportedError("takes no cache")
        arguments = arguments_taken(step, step.arguments, self.has_parameter)
        if unknown := [key for key in arguments if isinstance(key, str) and key not in self.takes]:
            raise UnsupportedError(f"takes no {unknown[0]}", is_offered=True)
        return arguments


def as_tensor(array: Any) -> Tensor:
    return array.detach() if isinstance(array, Tensor) else torch.from_dlpack(array)


def outputs_in(returned: Any) -> dict[str, Tensor]:
    parts = named_parts(returned, has_cache=False, has_loss=False)
    return output_tensors(
        {name: as_tensor(one) if hasattr(one, "__dlpack__") else one for name, one in parts.items()}
    )


def facts_of_weights(weights: Mapping[str, tuple[torch.dtype, Any]], **more: Any) -> Facts:
    """`weights` has each one's dtype and shape, under its node's name with ".weight" or ".bias"."""
    described = {name: (name_of(dtype), list(shape)) for name, (dtype, shape) in weights.items()}
    return replace(GraphRunner.facts, weights=described, **more)


class LazyTensors(Mapping[str, Tensor]):
    """Each is made when it is asked for, so that no second copy of a model is held."""

    def __init__(self, names: Collection[str], load: Any) -> None:
        self._names, self._load = dict.fromkeys(names), lru_cache(maxsize=1)(load)

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._names:
            raise KeyError(name)
        return self._load(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)
