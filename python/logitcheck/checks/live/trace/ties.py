"""Noticing the tokens for which a model picks among scores that nearly tie, as a router does.

Rounding may then pick another expert, and the token differs grossly although nothing is wrong.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from logitcheck.checks.live.probes.probe import Step
from logitcheck.checks.live.trace.layout import layout_of

_TOP_K = (torch.topk, Tensor.topk)
_SORTS = (torch.sort, Tensor.sort, torch.argsort, Tensor.argsort)
_BEST = (torch.argmax, Tensor.argmax, torch.max, Tensor.max)
_SELECTIONS = frozenset({*_TOP_K, *_SORTS, *_BEST})
# A sort does not say how many of the best will be used.
_MOST_CHOSEN = 8


class Ties(TorchFunctionMode):
    """Reports, for each selection, every token's margin: the deciding gap relative to its largest score."""

    def __init__(self, step: Step, report: Callable[[np.ndarray], None]) -> None:
        super().__init__()
        self._step, self._report = step, report

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if function in _SELECTIONS and args and args[0].is_floating_point():
            if function in _TOP_K:
                self._measure(args[0].detach(), slice(result[0].shape[-1] - 1, result[0].shape[-1]))
            elif not (isinstance(result, Tensor) and result.is_floating_point()):  # a plain maximum is smooth
                self._measure(args[0].detach(), slice(_MOST_CHOSEN if function in _SORTS else 1))
        return result

    def _measure(self, scores: Tensor, deciding: slice) -> None:
        if scores.ndim < 2 or not (layout := layout_of(torch.Size([*scores.shape[:-1], 1]), self._step)):
            return
        ordered = scores.float().topk(min(deciding.stop + 1, scores.shape[-1])).values
        gaps = (ordered[..., :-1] - ordered[..., 1:])[..., deciding]
        if gaps.numel():
            size = ordered.nan_to_num(0, 0, 0).abs().amax(-1, keepdim=True)
            margins = (gaps / size).nan_to_num(torch.inf).amin(-1, keepdim=True)
            self._report(layout.rows(margins).amin(-1).numpy(force=True))
