"""Changing which experts a model's routers choose."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from logitcheck.errors import InputError


class _Routers(TorchFunctionMode):
    is_met = False

    def choose(self, scores: Tensor, count: int) -> Tensor | None:
        """Other indices than the best."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if function not in (torch.topk, Tensor.topk) or not args or not args[0].is_floating_point():
            return result
        scores, count = args[0], result[1].shape[-1]
        self.is_met |= count < scores.shape[-1]
        indices = self.choose(scores, count) if count < scores.shape[-1] else None
        return result if indices is None else torch.return_types.topk((scores.gather(-1, indices), indices))


class NearTies(_Routers):
    """Each router takes its runner-up wherever that is within `margin` of the scores' size."""

    def __init__(self, margin: float) -> None:
        super().__init__()
        self._margin = margin

    def choose(self, scores: Tensor, count: int) -> Tensor | None:
        if not self._margin:
            return None
        values, indices = scores.topk(count + 1)
        is_near = values[..., -2] - values[..., -1] <= self._margin * scores.nan_to_num(0, 0, 0).abs().amax(
            -1
        )
        indices[..., -2] = indices[..., -1].where(is_near, indices[..., -2])
        return indices[..., :-1]


class GivenExperts(_Routers):
    """Each call of the model takes the next `[length, layers, k]`. A negative id changes nothing."""

    def __init__(self, experts: Sequence[Tensor]) -> None:
        super().__init__()
        self._count, self._largest = experts[0].shape[-1], max(int(one.max()) for one in experts)
        self._layers: Iterator[Tensor] = (layer for one in experts for layer in one.unbind(1))

    def choose(self, scores: Tensor, count: int) -> Tensor | None:
        if count != self._count or scores.shape[-1] <= self._largest:  # a choice among groups of experts
            return None
        if (given := next(self._layers, None)) is None or len(given) != scores.shape[:-1].numel():
            raise InputError("experts has other layers than the model has routers")
        given = given.to(scores.device).view(*scores.shape[:-1], count)
        return given.where((given >= 0).all(-1, keepdim=True), scores.topk(count).indices)

    def __exit__(self, kind: Any, *others: Any) -> None:
        super().__exit__(kind, *others)
        if kind is None and next(self._layers, None) is not None:
            raise InputError("experts has more layers than the model has routers that use torch.topk")
