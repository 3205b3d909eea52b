"""Expected's gradients, sketched and put together as actual's weights are."""

from collections.abc import Mapping

from torch import Tensor, cat, tensor

from logitcheck.replay.weights.pairing import Origin, Pairing
from logitcheck.traces.names import owner_of
from logitcheck.traces.sketches import sketch

Sketches = dict[tuple[str, bool], Tensor]  # by expected's weight, and whether it is taken by columns


class WeightGradients:
    def __init__(self, pairing: Pairing) -> None:
        self.pairing = pairing
        untied = pairing.untied()  # each holder gets only a part of such a weight's gradient
        # A weight beside one that expected lacks may be a factor of expected's, as under weight norm.
        reparametrised = {owner_of(name) for name in pairing.unpaired() if not pairing.pairs[name].namesake}
        self.pairs = {
            name: pair
            for name, pair in pairing.pairs.items()
            if pair.origins and not pair.is_ambiguous and pair.origins[0][0].name not in untied
            if owner_of(name) not in reparametrised
        }
        self.transposed = [name for name, pair in self.pairs.items() if pair.is_transposed]
        self.users: dict[str, list[str]] = {}  # for each of expected's weights, actual's that need it
        self._needed: set[tuple[str, bool]] = set()
        for name, pair in self.pairs.items():
            for piece in (piece for origin in pair.origins for piece in origin):
                self.users.setdefault(piece.name, []).append(name)
                self._needed.add(piece[:2])

    def add(self, sketches: Sketches, name: str, gradient: Tensor) -> None:
        """Reentrant checkpointing delivers a gradient in parts."""
        for key in {(name, False), (name, True)} & self._needed:
            sketches[key] = sketch(gradient, key[1]) + sketches.get(key, 0)

    def add_zeros(self, sketches: Sketches, weights: Mapping[str, Tensor]) -> list[str]:
        """For the weights that got no gradient, whose names it returns."""
        names = [
            name for name in self.users if (name, False) not in sketches and (name, True) not in sketches
        ]
        for name in names:
            self.add(sketches, name, tensor(0.0).expand(weights[name].shape))
        return names

    def candidates(self, name: str, sketches: Sketches) -> list[Tensor] | None:
        """The sketch for actual's weight, or several if weights are equal. None while one is missing."""
        origins = self.pairs[name].origins
        if all(piece[:2] in sketches for origin in origins for piece in origin):
            return [_assembled(origin, sketches) for origin in origins]
        return None


def _assembled(origin: Origin, sketches: Sketches) -> Tensor:
    parts = [(sketches[piece[:2]], piece.lines) for piece in origin]
    return cat(
        [
            part[lines.start : lines.stop] if isinstance(lines, range) else part[tensor(lines)]
            for part, lines in parts
        ]
    ).view(1, -1)
