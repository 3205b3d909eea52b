"""Hypotheses about a side's input: other labels, tokens or experts, padding, or other sequences."""

from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from logitcheck.checks.rollout.batch import Rollout, SideName
from logitcheck.checks.rollout.hypotheses import Hypothesis, SideErrors, size_of
from logitcheck.checks.rollout.prediction import Prediction
from logitcheck.checks.rollout.routers import GivenExperts
from logitcheck.checks.rollout.scoring import LogprobQuery, alone, padded
from logitcheck.errors import InputError
from logitcheck.report.text import counted
from logitcheck.verdict.gate import Cause

_TRIED = 3  # sequences, of which most must fall to the floor
_FEWEST_TOKENS, _MOST_LEFT = 4, 0.7
_LONGEST_PACK, _PACKED_ROWS = 4096, 6
_AFTER_A_SLIP = 6  # tokens


class Variant(NamedTuple):
    query: LogprobQuery
    places: Tensor  # the rollout's tokens that it predicts


class Experiment(NamedTuple):
    kind: str
    words: str
    variants: Callable[[Rollout], Sequence[Variant]]
    at_fault: SideName | None = None


class ContextHypotheses:
    def __init__(self, side: SideErrors, tokenizer: Any) -> None:
        self._side, self._clean, self._tokenizer = side, side.clean, tokenizer
        self._batch, settings = self._clean.sample.batch, self._clean.scorer.runner.facts.settings
        found = (getattr(tokenizer, "bos_token_id", None), settings.get("bos_token_id"))
        self._bos = next((one for one in found if isinstance(one, int)), None)
        self._longest = settings.get("max_position_embeddings") or _LONGEST_PACK

    def __iter__(self) -> Iterator[Hypothesis]:
        for experiment in self._experiments():
            sequences = self._side.suspects
            # Only the start of a pack is sure to be among the few rows before a sequence.
            if experiment.kind == "packing":
                sequences = sorted(one for one in sequences if self._clean.sample.rollouts[one].row)
            if predictions := self._tried(experiment, sequences[:_TRIED]):
                joined = Prediction(*(torch.cat(one) for one in zip(*predictions, strict=True)))
                cause = Cause(experiment.kind, experiment.words)
                yield Hypothesis([cause], joined, at_fault=experiment.at_fault)

    def _experiments(self) -> Iterator[Experiment]:
        side = f"the {self._side.title}"
        for by in (1, -1, 2, -2):
            words = (
                f"{side}'s logprobs are {counted(abs(by), 'position')} {'late' if by > 0 else 'early'}. "
                "Entry j must be of token j."
            )
            yield Experiment("shift", words, lambda one, by=by: _shifted(one, by, by))  # type: ignore[misc]
        for by in (1, -1):
            words = (
                f"{side} scores each token under the logits of the position "
                f"{'before' if by > 0 else 'after'} the right one. Check where the labels are shifted."
            )
            yield Experiment("shift", words, lambda one, by=by: _shifted(one, by, 0))  # type: ignore[misc]
        yield Experiment(
            "input_padding",
            f"{side} attends to the padding. Give the model the attention mask.",
            lambda one: self._padded(one, False, (False, True)),
        )
        yield Experiment(
            "input_padding",
            f"{side} counts the padding in its positions. Give the model position ids.",
            lambda one: self._padded(one, True, (False,)),
        )
        yield Experiment(
            "input_padding",
            "the model is wrong on padded rows, even with their mask.",
            lambda one: self._padded(one, True, (True,)),
        )
        if self._side.role == "rollout":
            yield Experiment(
                "input_padding",
                "the trainer attends to the padding on the left. Give the model, and this check, the "
                "attention mask.",
                _without_left_padding,
                "trainer",
            )
        yield Experiment("tokenization", f"{side} saw a BOS token that input_ids lack.", self._with_bos)
        yield Experiment(
            "tokenization",
            f"{side} did not see the first token of input_ids, such as a BOS.",
            lambda one: _after(one, one.ids[:0], 1),
        )
        yield Experiment(
            "packing", f"{side} lets a sequence attend to those that are packed before it.", self._packed
        )
        if self._tokenizer is not None:
            words = (
                "the trainer scored the completions' text encoded again, which gives other ids than were "
                "sampled. Train on the sampled ids."
            )
            variants = self._encoded_again if self._side.role == "trainer" else self._split_otherwise
            yield Experiment("tokenization", words, variants, "trainer")

    def _tried(self, experiment: Experiment, sequences: Sequence[int]) -> list[Prediction]:
        """The predictions that fit, if most of the sequences have one."""
        found, missed = list[Prediction](), 0
        for sequence in sequences:
            variants = experiment.variants(self._clean.sample.rollouts[sequence])
            if fitting := next(filter(None, (self._fitting(one, sequence) for one in variants)), None):
                found.append(fitting)
            else:
                missed += 1
            if missed > len(sequences) / 2:
                return []
        return found

    def _fitting(self, variant: Variant, sequence: int) -> Prediction | None:
        side, clean = self._side, self._clean
        rollout, tokens = clean.sample.rollouts[sequence], clean.sample.tokens_of([sequence])
        own = tokens[torch.isin(rollout.places, variant.places)]
        is_too_long = len(variant.query.ids) > max(self._longest, len(rollout.ids))
        if is_too_long or len(own) < min(_FEWEST_TOKENS, len(tokens)):
            return None
        try:
            prediction = clean.predict(clean.scorer.score([variant.query], clean.listed), own)
            is_nearer = size_of(prediction.errors(side.logprobs)) < _MOST_LEFT * size_of(side.errors[own])
            return prediction if is_nearer and side.reaches_floor(prediction) else None
        except InputError:  # the model cannot be called so, and then neither did the side
            return None

    def _padded(self, rollout: Rollout, is_masked: bool, with_positions: Sequence[bool]) -> list[Variant]:
        query: Any = padded(self._batch, rollout)
        if query.attention_mask.all():
            return []
        query = query if is_masked else query._replace(attention_mask=None)
        return [
            Variant(query if one else query._replace(position_ids=None), rollout.places)
            for one in with_positions
        ]

    def _with_bos(self, rollout: Rollout) -> list[Variant]:
        return [] if self._bos is None else _after(rollout, torch.tensor([self._bos]))

    def _packed(self, rollout: Rollout) -> list[Variant]:
        """In the batch's order, with the positions running on or starting again."""
        variants = []
        for count, restarts in product(range(1, min(rollout.row, _PACKED_ROWS) + 1), (False, True)):
            earlier = [self._batch.unpadded(row) for row in range(rollout.row - count, rollout.row)]
            ((query, places),) = _after(rollout, torch.cat(earlier))
            positions = torch.cat([torch.arange(len(one)) for one in (*earlier, rollout.ids)])
            if len(positions) <= _LONGEST_PACK:
                variants.append(Variant(query._replace(position_ids=positions if restarts else None), places))
        return variants

    def _encoded_again(self, rollout: Rollout) -> list[Variant]:
        again = self._encode(self._tokenizer.decode(rollout.ids[rollout.first :].tolist()))
        return _with_ids(rollout, [*rollout.ids[: rollout.first].tolist(), *again], rollout.places)

    def _split_otherwise(self, rollout: Rollout) -> list[Variant]:
        """The sampled ids are lost. So where the error starts, try the other ways to spell the same text."""
        tokens = self._clean.sample.tokens_of(
            [[one.row for one in self._clean.sample.rollouts].index(rollout.row)]
        )
        is_off = (
            self._side.errors[tokens].abs()
            > 2 * self._clean.floors.factor * self._side.measured.floor.typical
        )
        start, ids, variants = int(rollout.places[is_off.int().argmax()]), rollout.ids.tolist(), []
        for count in (1, 2):
            text = self._tokenizer.decode(ids[start : start + count])
            spellings = {
                (*self._encode(text[:cut]), *self._encode(text[cut:])) for cut in range(1, min(len(text), 12))
            }
            for spelling in sorted(spellings - {tuple(ids[start : start + count])}, key=len)[:8]:
                places = rollout.places[(rollout.places >= start) & (rollout.places < start + _AFTER_A_SLIP)]
                variants += _with_ids(rollout, [*ids[:start], *spelling, *ids[start + count :]], places)
        return variants

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False))


def routing_hypotheses(side: SideErrors) -> Iterator[Hypothesis]:
    clean, sample = side.clean, side.clean.sample
    if sample.batch.experts is not None and side.role == "rollout":
        with GivenExperts([sample.batch.experts[one.row, one.columns].long() for one in sample.rollouts]):
            scores = clean.scorer.score([alone(one) for one in sample.rollouts], clean.listed)
        message = (
            "the rollout engine sends more tokens to other experts than rounding explains. Compare the "
            "routers."
        )
        yield Hypothesis([Cause("routing", message)], clean.predict(scores, sample.tokens))


def _shifted(rollout: Rollout, rows_by: int, targets_by: int) -> list[Variant]:
    moved = rollout.places - rows_by
    # A side has nothing to shift in from beyond its sampled tokens.
    places = rollout.places[(moved >= (rollout.first if targets_by else 1)) & (moved < len(rollout.ids))]
    return [
        Variant(LogprobQuery(rollout.ids, places - rows_by - 1, rollout.ids[places - targets_by]), places)
    ]


def _after(rollout: Rollout, prefix: Tensor, dropped: int = 0) -> list[Variant]:
    """With `prefix` in place of its first `dropped` tokens."""
    query = alone(rollout)
    ids, rows = torch.cat([prefix, rollout.ids[dropped:]]), query.rows + len(prefix) - dropped
    return [Variant(query._replace(ids=ids, rows=rows), rollout.places)] if dropped < rollout.first else []


def _without_left_padding(rollout: Rollout) -> list[Variant]:
    """A run of one id at the start may be padding whose mask was not given."""
    run = int((rollout.ids == rollout.ids[0]).cumprod(0).sum())
    return [
        one for dropped in (run, run - 1) if dropped > 1 for one in _after(rollout, rollout.ids[:0], dropped)
    ]


def _with_ids(rollout: Rollout, ids: list[int], places: Tensor) -> list[Variant]:
    tensor, places = torch.tensor(ids), places[places < len(ids)]
    return (
        [Variant(LogprobQuery(tensor[: int(places[-1]) + 1], places - 1, tensor[places]), places)]
        if len(places)
        else []
    )
