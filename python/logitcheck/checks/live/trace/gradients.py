"""Comparing the gradients of paired weights through sketches, since a whole set is as large as a model."""

from collections.abc import Iterator

import torch
from torch import Tensor

from logitcheck.checks.live.trace.places import Site
from logitcheck.checks.live.weights.pairing import Origin, Pairing, lines_of

_PROJECTIONS = 2


class Gradients:
    """A sketch holds a few random projections of each line, so it can be cut and joined as its weight was."""

    Sketches = dict[tuple[str, bool], Tensor]

    def __init__(self, pairing: Pairing) -> None:
        untied = pairing.untied()  # each holder gets only a part of such a weight's gradient
        self._pairs = {
            name: pair
            for name, pair in pairing.pairs.items()
            if pair.origins and not pair.is_ambiguous and pair.origins[0][0].name not in untied
        }
        self.names = list(self._pairs)
        self._sites: dict[Origin, Site] = {}
        for pair in self._pairs.values():
            for origin in pair.origins:
                self._sites.setdefault(origin, Site(origin[0].name, len(self._sites), "weight", "", True))
        self._needed = {(piece.name, piece.is_transposed) for origin in self._sites for piece in origin}

    def candidates(self, name: str) -> list[Site]:
        """The reference's sites that may hold the gradient of actual's weight."""
        return [self._sites[origin] for origin in self._pairs[name].origins] if name in self._pairs else []

    def of_actual(self, name: str, gradient: Tensor) -> Tensor:
        return _sketch(gradient, self._pairs[name].is_transposed).view(1, -1)

    def of_expected(self, name: str, gradient: Tensor) -> Sketches:
        return {(name, way): _sketch(gradient, way) for way in (False, True) if (name, way) in self._needed}

    def assembled(self, sketches: Sketches) -> Iterator[tuple[Site, Tensor]]:
        """Expected's sketches, in the form that `of_actual` gives."""
        for origin, site in self._sites.items():
            if all(piece[:2] in sketches for piece in origin):
                parts = [sketches[piece[:2]][torch.tensor(piece.lines)] for piece in origin]
                yield site, torch.cat(parts).view(1, -1)


def _sketch(gradient: Tensor, is_transposed: bool) -> Tensor:
    lines = lines_of(gradient.to_dense(), is_transposed)
    directions = torch.randn(lines.shape[1], _PROJECTIONS, generator=torch.Generator().manual_seed(0))
    return torch.cat([chunk.float() @ directions.to(chunk.device) for chunk in lines.split(1024)]).cpu()
