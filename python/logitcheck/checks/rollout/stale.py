"""Finding the weights that are stale in the engine.

The model is scored with the earlier values of one group of weights at a time. A least-squares fit of those
effects to the engine's errors picks the groups, which are then split further.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack

import torch
from torch import Tensor

from logitcheck.checks.rollout.clean_pass import CleanPass
from logitcheck.checks.rollout.hypotheses import Hypothesis, SideErrors, sigmas_of
from logitcheck.checks.rollout.prediction import Prediction
from logitcheck.checks.rollout.scoring import Scorer, alone
from logitcheck.checks.weights.naming import covering, layer_in
from logitcheck.checks.weights.sides import Weights, named_tensors
from logitcheck.errors import InputError
from logitcheck.report.text import printable, some_of
from logitcheck.verdict.gate import Cause

Group = tuple[str, ...]

_SEARCHED_TOKENS, _MOST_PASSES, _FEW_GROUPS = 256, 200, 4
_INVOLVED = 0.1  # of a group's effect, in the error


def changed_weights(scorer: Scorer, previous: Weights, cleanup: ExitStack) -> dict[str, Tensor]:
    """Those of `previous` that differ from the model's, by the model's names."""
    names = {id(one): name for name, one in scorer.runner.weights.items()}
    own = {
        name.replace("_orig_mod.", ""): one for name, one in scorer.model.state_dict(keep_vars=True).items()
    }
    changed = {}
    for name, old in named_tensors(previous, "previous", cleanup):
        if name not in own or own[name].shape != old.shape:
            raise InputError(
                f"previous has {printable(name)} of shape {list(old.shape)}, and the model does not"
            )
        if id(weight := own[name]) in names and not torch.equal(old.to(weight.device, weight.dtype), weight):
            changed[names[id(weight)]] = old
    return changed


def with_weights(clean: CleanPass, weights: Mapping[str, Tensor], sequences: Sequence[int]) -> Prediction:
    queries = [alone(clean.sample.rollouts[one]) for one in sequences]
    return clean.predict(
        clean.scorer.score(queries, clean.listed, weights=weights), clean.sample.tokens_of(sequences)
    )


def stale_hypotheses(side: SideErrors, changed: Mapping[str, Tensor]) -> Iterator[Hypothesis]:
    clean, everyone = side.clean, range(len(side.clean.sample.rollouts))
    whole = with_weights(clean, changed, everyone)
    effect, bound = _effect(whole, side.expected), 2 * side.measured.floor.typical
    most = float(effect.abs().quantile(0.75))
    sigmas = sigmas_of(effect.clamp(-most, most) * side.errors.clamp(-bound, bound))
    if not side.is_raised and sigmas < 4:  # the search takes a pass for each layer
        return
    stale, unsure = _StaleSearch(side, changed).run()
    if not stale:
        return
    # Vectors often stay as they were, as a step is too small for their dtype.
    others = {name for name, one in clean.scorer.runner.weights.items() if name in changed or one.ndim > 1}
    places = covering(stale, fresh) if (fresh := others - set(stale) - unsure) else []
    whose = f" of {some_of(list(map(printable, places)))}" if places else ""
    words, places = f"the {side.title} still has the previous weights{whose}.", places or [""]
    is_whole = len(stale) + len(unsure) == len(changed)
    prediction = whole if is_whole else with_weights(clean, {name: changed[name] for name in stale}, everyone)
    yield Hypothesis([Cause("stale_weights", words, {"modules": places, "weights": list(stale)})], prediction)


class _StaleSearch:
    def __init__(self, side: SideErrors, changed: Mapping[str, Tensor]) -> None:
        self._side, self._changed, sample = side, changed, side.clean.sample
        self._sequences = side.suspects
        if side.is_wrong:  # the larger the error, the fewer tokens it takes to place it
            enough = _SEARCHED_TOKENS / min(side.measured.ratio / side.clean.floors.factor, 3)
            sizes = torch.tensor([len(sample.rollouts[one].places) for one in side.suspects]).cumsum(0)
            self._sequences = side.suspects[: int((sizes < enough).sum()) + 1]
        self._clean = side.expected.at(sample.tokens_of(self._sequences))
        self._errors = (self._clean.misfits(side.logprobs) / self._clean.noise).nan_to_num(0, 0, 0)
        self._tried = {frozenset[str](): self._clean}

    def run(self) -> tuple[list[str], set[str]]:
        """The stale weights, and others whose effect is too small to tell."""
        best, unsure = self._narrowed(_by_layer(self._changed), tuple(self._changed)), set[str]()
        # What one layer has stale others may have too, with too small a share of their whole effect to show.
        roles = set(map(_role, best))
        if len(best) < len(alike := [name for name in self._changed if _role(name) in roles]):
            best = self._narrowed(_by_layer(alike), min(best, tuple(alike), key=self._misfit))
        noise = self._misfit(best)
        for names in self._tried:
            if self._effect_of(names).norm() < 6 * noise:
                unsure |= names
        sure = [name for name in best if name not in unsure]
        return (sure, unsure - set(sure)) if sure else (list(best), set())

    def _narrowed(self, groups: list[Group], best: Group) -> Group:
        while len(self._tried) + len(groups) < _MOST_PASSES:
            effects = torch.stack([self._effect_of(one) for one in groups], 1)
            shares = dict(zip(groups, _fitted(effects, self._errors), strict=True))
            nearest = min(groups, key=self._misfit)
            likely = tuple(name for one in groups if shares[one] > 0.5 for name in one)
            best = min((best, nearest, likely), key=self._misfit)
            finer = _split([one for one in groups if shares[one] > _INVOLVED or one == nearest])
            is_all = len(best) == len(self._changed) < 2 * len(likely) and self._is_at_floor(best)
            if is_all or set(finer) <= set(groups):
                break
            groups = finer
        return best

    def _effect_of(self, names: Collection[str]) -> Tensor:
        return _effect(self._predicted(frozenset(names)), self._clean)

    def _predicted(self, names: frozenset[str]) -> Prediction:
        if names not in self._tried:
            self._tried[names] = with_weights(
                self._side.clean, {name: self._changed[name] for name in names}, self._sequences
            )
        return self._tried[names]

    def _misfit(self, names: Collection[str]) -> float:
        return float((self._errors - self._effect_of(names)).abs().mean())

    def _is_at_floor(self, names: Collection[str]) -> bool:
        return self._side.reaches_floor(self._predicted(frozenset(names)))


def _effect(prediction: Prediction, clean: Prediction) -> Tensor:
    return ((prediction.logprob - clean.logprob) / clean.noise).nan_to_num(0, 0, 0)


def _fitted(effects: Tensor, errors: Tensor) -> list[float]:
    """Least squares, with less weight on the tokens that fit worst."""
    sizes = effects.abs().amax(1).maximum(errors.abs())
    weights = (1 + (sizes / (3 * sizes.median() + 1e-9)).square()).rsqrt()
    for _ in range(3):
        shares = torch.linalg.lstsq(
            effects * weights[:, None], (errors * weights)[:, None], driver="gelsd"
        ).solution[:, 0]
        left = (errors - effects @ shares).abs()
        weights = (1 + (left / (3 * left.median() + 1e-9)).square()).rsqrt()
    return shares.tolist()


def _role(name: str) -> str:
    return layer.rest if (layer := layer_in(name)) else name


def _by_layer(names: Collection[str]) -> list[Group]:
    groups = defaultdict(list)
    for name in names:
        groups[layer.prefix if (layer := layer_in(name)) else name].append(name)
    return list(map(tuple, groups.values()))


def _split(groups: list[Group]) -> list[Group]:
    """By the next part of their names. If many layers are involved, by the weights' roles in a layer."""
    parts: dict[object, list[str]] = defaultdict(list)
    is_by_role = len(_by_layer([name for one in groups for name in one])) > _FEW_GROUPS
    for at, group in enumerate(groups):
        paths = [name.split(".") for name in group]
        depth = next((at for at, words in enumerate(zip(*paths, strict=False)) if len(set(words)) > 1), 0)
        for name, path in zip(group, paths, strict=True):
            parts[_role(name) if is_by_role else (at, path[depth])].append(name)
    return list(map(tuple, parts.values()))
