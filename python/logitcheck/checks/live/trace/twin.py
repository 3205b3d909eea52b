"""Running expected at actual's precision, forced where actual was. Its errors are the noise floors."""

from collections.abc import Iterator, Sequence, Set
from contextlib import contextmanager
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from logitcheck.checks.live.probes.probe import Step
from logitcheck.checks.live.trace.following import logit_errors
from logitcheck.checks.live.trace.gradients import Gradients
from logitcheck.checks.live.trace.places import LOGITS, Call, Site
from logitcheck.checks.live.trace.recording import Stage
from logitcheck.checks.live.trace.tap import Visitor
from logitcheck.replay.tensors.matching import row_errors

Floors = dict[Site, np.ndarray]  # for each of a probe's tokens; 0 where none was measured

_PATTERN_LENGTH = 8191


class Shaker(Visitor):
    """Disturbs every tensor's rounding, in a run that would otherwise repeat the reference bit for bit."""

    def visit(self, site: Site, call: Call, rows: Tensor) -> Tensor | None:
        return shaken(rows) if rows.is_floating_point() and site != LOGITS else None


class Twin(Visitor):
    """`forced` has, for each step, the first sites of the records that actual went on with."""

    def __init__(
        self,
        stages: Sequence[Stage],
        gradients: Gradients,
        forced: Sequence[Set[Site]],
        places: int,
        shakes: bool,
    ) -> None:
        self.floors: Floors = {}
        self._stages, self._gradients, self._forced = stages, gradients, forced
        self._places, self._shakes = places, shakes
        self._sketches: Gradients.Sketches = {}

    @contextmanager
    def watching(self, index: int, step: Step) -> Iterator[None]:
        self._stage, self._forced_now = self._stages[index], self._forced[index]
        self._measured: set[Site] = set()
        yield
        for site, sketch in self._gradients.assembled(self._sketches):
            if site in self._stage.at:
                self._keep(site, row_errors(sketch, self._stage.at[site].load()))

    def visit(self, site: Site, call: Call, rows: Tensor) -> Tensor | None:
        record = self._stage.at.get(site)
        if record is None or record.is_index or record.width != rows.shape[1]:
            return None
        value = record.load().to(rows.device)
        if record.site not in self._measured:  # later, the same value has been forced already
            is_logits = site == LOGITS
            errors = (
                logit_errors(rows, value) if is_logits else row_errors(rows, value, pooled=site.is_gradient)
            )
            self._keep(record.site, errors)
        if site == LOGITS or not (self._shakes or record.site in self._forced_now):
            return None
        value = value if record.site in self._forced_now else rows
        return shaken(value) if self._shakes else value

    def revisit(self, site: Site, call: Call, first: Site) -> bool:
        return self._stage.at.get(site) is not self._stage.at.get(first)

    def visit_weight(self, name: str, gradient: Tensor) -> None:
        self._sketches |= self._gradients.of_expected(name, gradient)

    def _keep(self, site: Site, errors: np.ndarray) -> None:
        self._measured.add(site)
        floors = self.floors.setdefault(site, np.zeros(self._places, np.float32))
        floors[self._stage.tokens] = np.where(np.isfinite(errors), errors, 0)  # an overflow excuses nothing


def shaken(tensor: Tensor, dtype: torch.dtype | None = None, one_in: int = 1) -> Tensor:
    """One element in `one_in` moves up or down by about the last bit that `dtype`, or its own, holds."""
    size = torch.finfo(dtype or tensor.dtype).eps
    signs = _signs(tensor.device, one_in).repeat(-(-tensor.numel() // _PATTERN_LENGTH))[: tensor.numel()]
    return torch.addcmul(tensor, tensor, signs.view(tensor.shape).to(tensor.dtype), value=size)


@lru_cache
def _signs(device: torch.device, one_in: int) -> Tensor:
    draws = torch.randint(2 * one_in, (_PATTERN_LENGTH,), generator=torch.Generator().manual_seed(0))
    return ((draws == 0).char() - (draws == 1).char()).to(device)
