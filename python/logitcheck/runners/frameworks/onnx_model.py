"""An ONNX file on onnxruntime. The values to record are made further outputs of a copy of its graph."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from logitcheck.errors import InputError, reason
from logitcheck.runners.frameworks.onnx_values import OnnxValues
from logitcheck.runners.graph import Graph, GraphRunner, LazyTensors, facts_of_weights
from logitcheck.runners.runner import CrashError, UnsupportedError

_PAST, _PRESENT = "past_key_values", "present"


class OnnxModel(GraphRunner):
    """An ONNX file as onnxruntime runs it, to be given to `check_model`.

    It needs `pip install 'logitcheck[onnx]'`. The file's inputs must be named as the reference's arguments
    are, except that the token ids may have any name if they come first. Decoding is checked if each input
    `past_key_values.*` has an output `present.*`, as in Optimum's exports.

    Args:
        path: The ONNX file. Its weights may lie beside it, as external data.
        providers: onnxruntime's execution providers.

    Raises:
        InputError: There is no such file.

    Examples:
        >>> reference, batch = torch.nn.Linear(8, 64).eval(), torch.randn(4, 8)
        >>> _ = torch.onnx.export(reference, (batch,), "model.onnx", verbose=False)  # doctest: +SKIP
        >>> lc.check_model(lc.OnnxModel("model.onnx"), reference, inputs=(batch,)).passed  # doctest: +SKIP
        True
    """

    is_exported = True

    def __init__(
        self, path: str | os.PathLike[str], *, providers: Sequence[Any] = ("CPUExecutionProvider",)
    ) -> None:
        if not os.path.isfile(path):
            raise InputError(f"{os.fspath(path)}: no such file")
        self._path, self._providers = os.path.abspath(path), list(providers)

    @contextmanager
    def started(self) -> Iterator[None]:
        try:
            import onnx
            import onnxruntime
        except ImportError as error:
            raise InputError(
                "OnnxModel needs onnx and onnxruntime: pip install 'logitcheck[onnx]'"
            ) from error
        options, folder = onnxruntime.SessionOptions(), os.path.dirname(self._path)
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
        options.log_severity_level, options.intra_op_num_threads = 4, torch.get_num_threads()
        try:
            model = onnx.load(self._path, load_external_data=False)
            self._outputs = [one.name for one in model.graph.output]
            found = OnnxValues(model.graph)
            self._recorded = found.recorded
            model.graph.output.extend(
                onnx.ValueInfoProto(name=one) for one in self._recorded if one not in self._outputs
            )
            self._session = onnxruntime.InferenceSession(model.SerializeToString(), options, self._providers)
        except Exception as error:  # protobuf and onnxruntime have many types of their own
            raise InputError(f"{self._path}: cannot load it as an ONNX model: {reason(error)}") from error

        def read(stored: Any) -> Tensor:
            return torch.tensor(onnx.numpy_helper.to_array(stored, folder))

        stored = found.weights | found.integers
        self._tensors = LazyTensors(stored, lambda name: stored[name].load(read))
        self._inputs = {one.name: one for one in self._session.get_inputs()}
        self._pasts = [name for name in self._inputs if name.startswith(_PAST)]
        self.takes = list(self._inputs)
        self.has_cache = bool(self._pasts) and all(_present(name) in self._outputs for name in self._pasts)
        shapes = {name: one.described for name, one in found.weights.items()}
        self.facts = facts_of_weights(shapes, quantised=found.quantised, shows_rounded_copies=True)
        if "input_ids" not in self.takes and "int" in next(iter(self._inputs.values())).type:
            self.takes.append("input_ids")  # it is the first, under another name
        try:
            yield
        finally:
            del self._session, self._tensors

    def tensors(self) -> Mapping[str, Tensor]:
        return self._tensors

    def run(self, graph: Graph) -> Any:
        names = list(dict.fromkeys([*self._outputs, *self._recorded]))
        feed = self._feed(graph)
        try:
            values = dict(zip(names, self._session.run(names, feed), strict=True))
        except Exception as error:
            raise CrashError("", reason(error)) from error
        for name, node in self._recorded.items():
            if isinstance(values[name], np.ndarray) and values[name].dtype.kind in "fi":
                graph.add(node, torch.from_numpy(values[name]))
        self._cache: dict[str, Any] = {name: values.get(_present(name)) for name in self._pasts}
        outputs = [name for name in self._outputs if not name.startswith(_PRESENT)]
        return {name: torch.from_numpy(values[name]) for name in outputs}

    def _feed(self, graph: Graph) -> dict[str, np.ndarray]:
        """The file's inputs: the probe's arguments, and the usual values for those that it leaves out."""
        step, names = graph.step, list(self._inputs)
        given = {
            key if key in names else names[key if isinstance(key, int) else 0]: one.detach().cpu().numpy()
            for key, one in graph.arguments.items()
        }
        if step.grid:
            batch, length = step.grid.places.shape
            defaults = {
                "attention_mask": np.ones((batch, step.grid.past + length)),
                "position_ids": np.broadcast_to(
                    np.arange(step.grid.past, step.grid.past + length), (batch, length)
                ),
                "token_type_ids": np.zeros((batch, length)),
                "use_cache_branch": np.array([step.is_continued]),
            }
            for name in self._pasts:
                sizes = [size if isinstance(size, int) else 0 for size in self._inputs[name].shape[1:]]
                past = self._cache[name] if step.is_continued else np.zeros((batch, *sizes))
                defaults[name] = past if step.order is None else past[step.order.numpy()]
            given = {name: one for name, one in defaults.items() if name in names} | given
        for name, wanted in self._inputs.items():
            if name not in given:
                raise UnsupportedError(f"needs the input {name}", is_offered=True)
            axes = zip(wanted.shape, given[name].shape, strict=False)
            if any(isinstance(fixed, int) and fixed != size for fixed, size in axes):
                raise UnsupportedError(f"takes {name} only in the shape {wanted.shape}")
            kind = wanted.type.removeprefix("tensor(").removesuffix(")")
            given[name] = np.ascontiguousarray(given[name], {"float": "float32"}.get(kind, kind))
        return given


def _present(past: str) -> str:
    return past.replace(_PAST, _PRESENT, 1)
