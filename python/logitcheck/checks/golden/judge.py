"""Judging the records of a golden check, one at a time and then as a whole."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

import torch

from logitcheck.checks.golden import maxtext
from logitcheck.checks.golden.record_result import RecordResult, VocabularyCut, nan_first
from logitcheck.checks.golden.result import GoldenResult
from logitcheck.checks.golden.rules import GoldenRules
from logitcheck.errors import InputError
from logitcheck.formats.fingerprint import Fingerprint
from logitcheck.formats.golden_record import GoldenRecord, StoredRows, shared_positions
from logitcheck.formats.top_logprobs import TopLogprobs
from logitcheck.logits.base_files import in_windows
from logitcheck.logits.comparison import ComparisonStream
from logitcheck.verdict.coverage import Coverage, blank_row_gaps
from logitcheck.verdict.gate import Gate
from logitcheck.verdict.limits import LOGIT_LIMITS, Limits

_ALLCLOSE_GATE = "logits_outside_atol"
# If clipping can add this much probability to a row, it changes the KL more than a little.
_HEAVY_CLIPPING = 0.1
_DEFAULT_RTOL = 1e-5
_LIST_WIDTHS = range(5, 4097)  # of top-k values: fewer fall in order by chance, and nobody keeps more


class _Compared(NamedTuple):
    positions: range
    tokens: list[int] | None


class RecordJudge:
    def __init__(
        self, rules: GoldenRules, decode: Callable[[int], str] | None, skip: Collection[str]
    ) -> None:
        self._rules, self._decode = rules, decode
        on_kl = Limits(**{name: limit for name, limit in rules.limits.items() if name in LOGIT_LIMITS})
        self._stream = ComparisonStream(limits=on_kl, skip=skip)
        self.records: list[RecordResult] = []
        self._compared: dict[int, _Compared] = {}  # by record
        self._notes: list[str] = []
        self._resolution: list[str] = []
        self._lacking_rows = 0  # rows that the golden has and another side lacks
        if "logit_rtol" in rules.limits and "logit_atol" not in rules.limits:
            self._notes.append("rtol has no effect without atol")

    def add(
        self, reference: GoldenRecord | None, candidate: GoldenRecord | None, baseline: GoldenRecord | None
    ) -> None:
        prompt = next((record.prompt for record in (reference, candidate) if record and record.prompt), "")
        result = RecordResult(len(self.records), prompt)
        self.records.append(result)
        if reference is None:
            result.problem = "only the actual file has this record"
        elif candidate is None:
            result.problem = "the actual file lacks this record"
        else:
            result.problem = _mismatch(reference, candidate)
            if result.problem is None:
                sides = {"golden": reference, "actual": candidate}
                if baseline is not None:
                    if problem := _mismatch(reference, baseline, "the baseline"):
                        raise InputError(problem)
                    sides["baseline"] = baseline
                self._measure(result, sides)

    def _measure(self, result: RecordResult, records: Mapping[str, GoldenRecord]) -> None:
        rules, reference = self._rules, records["golden"]
        for name, record in records.items():
            if record.narrowed:
                self._notes.append(f"{name} was rounded from float64 to float32")
            if record.tokens is None:
                self._notes.append(f"{name} has no token ids, so the inputs could not be checked")
            self._notes += [record.note] if record.note else []
        positions, mask, row_share, lacking = _shared_rows(rules, records)
        self._lacking_rows += lacking
        sides = _in_common_columns(
            result, {name: record.at(positions) for name, record in records.items()}, mask
        )
        golden, actual = sides["golden"], sides["actual"]
        share = min(row_share, self._share_of_columns(records, positions, mask))
        result.coverage = Coverage(int(mask.sum()), 1, share, result.cut.largest_mass if result.cut else 0.0)
        if isinstance(actual, torch.Tensor | Fingerprint) and isinstance(golden, torch.Tensor | Fingerprint):
            last = int(mask.nonzero()[-1])
            found = maxtext.top_tokens(actual, golden, last, self._decode)
            result.top_tokens = replace(found, position=positions[last])
        self._compared[result.index] = _Compared(positions, reference.tokens)

        atol, epsilon = rules.limits.logit_atol, rules.clip_logits_epsilon
        sides["expected"] = sides.pop("golden")  # as `ComparisonStream` calls it
        whole = {name: side for name, side in sides.items() if isinstance(side, torch.Tensor)}
        if "expected" in whole and "actual" in whole:
            rtol = rules.limits.get("logit_rtol", _DEFAULT_RTOL)
            result.gaps = maxtext.logit_gaps(whole["actual"], whole["expected"], mask, atol, rtol)
        if (atol is not None and result.gaps is None) or (epsilon and len(whole) < len(sides)):
            raise InputError(
                "atol and clip_logits_epsilon need all logits, which a fingerprint, list or base file lacks"
            )
        if epsilon:
            self._add_clipped(whole, mask, epsilon)
            return
        for rows, window in in_windows(sides):
            self._stream.add(**window, mask=mask[rows])

    def _share_of_columns(
        self, records: Mapping[str, GoldenRecord], positions: range, mask: torch.Tensor
    ) -> float:
        """A side that is one shard of the vocabulary shows it by its width, or by the ids that it was fed."""
        fed = (records["golden"].tokens or [])[positions.start :]
        ids = [token for token, counts in zip(fed, mask.tolist(), strict=False) if counts]
        widths = _widths(record.logits for record in records.values())
        columns = max(max(ids, default=0) + 1, 1, *widths)
        if columns > (widest := max(widths, default=columns)):
            self._resolution.append(
                f"The input has ids beyond the logits' {widest:,} columns, and no logit for those is offered."
            )
        return min(widths, default=columns) / columns

    def _add_clipped(self, sides: Mapping[str, torch.Tensor], mask: torch.Tensor, epsilon: float) -> None:
        if epsilon * (width := sides["expected"].shape[-1]) > _HEAVY_CLIPPING:
            self._resolution.append(
                f"Clipping {width:,} probabilities at {epsilon:g} can add {epsilon * width:.2g} to "
                "their sum, and so hides much of any difference."
            )
        # Clipping yields float32, which would pick that profile whatever the logits were.
        dtypes = {name: side.dtype for name, side in sides.items()}
        for rows in maxtext.row_chunks(len(mask), width):
            clipped = {name: maxtext.clip_probabilities(side[rows], epsilon) for name, side in sides.items()}
            self._stream.add(**clipped, mask=mask[rows], dtypes=dtypes)

    def finish(self, gaps: list[str], resolution: list[str]) -> GoldenResult:
        notes, limits = list(dict.fromkeys(self._notes)), self._rules.limits
        resolution = [*dict.fromkeys(self._resolution), *resolution]
        if not self._compared:
            return GoldenResult(self.records, None, notes, limits, gaps, resolution)
        records = self.records
        # A record that could not be compared stays as an empty sequence, so that the numbers agree.
        spans = [
            self._compared[r.index].positions if r.index in self._compared else range(0) for r in records
        ]
        lengths = [len(span) for span in spans]
        outside = sum(record.gaps.outside_tolerance or 0 for record in records if record.gaps)
        comparison = self._stream.finish(
            lengths=lengths,
            first_positions=[span.start for span in spans],
            input_ids=self._input_ids(spans),
            decode=self._decode,
            sequence_names=[record.prompt for record in records]
            if all(record.prompt for record in records)
            else None,
            extra_gates=[] if self._rules.limits.logit_atol is None else [Gate(_ALLCLOSE_GATE, outside, 0)],
        )
        kls, logprob_gaps = comparison.kl.split(lengths), comparison.logprob_gap.split(lengths)
        masks = comparison.mask.split(lengths)
        for index, (positions, tokens) in self._compared.items():
            record, mask = records[index], masks[index]
            if not mask.any():
                record.problem = "a side has no logprob for any of its positions"
                continue
            kl = kls[index][mask].double()
            record.positions, record.mean_kl, record.max_kl = len(kl), kl.mean().item(), kl.max().item()
            record.worst_position = positions[int(mask.nonzero()[kl.argmax()])]
            record.worst_input_token = None if tokens is None else tokens[record.worst_position]
            is_blameless = _is_blameless(record, logprob_gaps[index][mask].max().item(), comparison.gates)
            if is_blameless and not record.coverage.shortfalls(limits):
                record.status = "incomplete" if record.coverage.gaps(limits) else "passed"
                record.passed = record.status == "passed"
        gaps = [*gaps, *blank_row_gaps(self._lacking_rows, comparison.tokens, limits)]
        return GoldenResult(records, comparison, notes, limits, gaps, resolution)

    def _input_ids(self, spans: list[range]) -> list[list[int]] | None:
        """If every record that was compared has them."""
        known = {index: compared.tokens or [] for index, compared in self._compared.items()}
        ids = [known.get(index, [])[: span.stop + 1] for index, span in enumerate(spans)]
        return ids if all(len(own) >= span.stop for own, span in zip(ids, spans, strict=True)) else None


def _shared_rows(
    rules: GoldenRules, records: Mapping[str, GoldenRecord]
) -> tuple[range, torch.Tensor, float, int]:
    """The positions that every side has, which of them count, and their share of the golden's that would.

    Then how many of those are lacking, apart from the last, which no server can score.
    """
    reference = records["golden"]
    selected = rules.selected_positions(reference.tokens, reference.length)

    def counting(*sides: GoldenRecord) -> tuple[range, torch.Tensor]:
        positions = shared_positions(range(len(selected)), *(side.positions for side in sides))
        masks = [selected[positions.start : positions.stop], *(side.mask_at(positions) for side in sides)]
        if not positions or not (mask := torch.stack(masks).all(0)).any():
            raise InputError("none of the positions that count has logprobs on every side")
        return positions, mask

    positions, mask = counting(*records.values())
    own_positions, own = counting(reference)
    lacks_the_last = own_positions.stop == reference.length > positions.stop and bool(own[-1])
    compared, wanted = int(mask.sum()), int(own.sum())
    return positions, mask, compared / wanted, wanted - compared - lacks_the_last


def _widths(sides: Iterable[StoredRows]) -> list[int]:
    """The sizes of the vocabularies. A list of logprobs does not know its own."""
    return [side.shape[-1] for side in sides if not isinstance(side, TopLogprobs)]


def _in_common_columns(
    result: RecordResult, sides: dict[str, StoredRows], mask: torch.Tensor
) -> dict[str, StoredRows]:
    """The sides on one device and at the narrowest's width. The cut that lost most goes into `result`."""
    if not (widths := _widths(sides.values())):
        return sides
    width = min(widths)
    if width < 2:
        raise InputError("the logits have one column, so any two would agree")
    device = getattr(sides["golden"], "device", None)
    cuts = []
    for name, side in sides.items():
        if isinstance(side, torch.Tensor):
            if _is_sorted_list(side):
                raise InputError(
                    f"every row of {name} is in falling order: these are top-k values, not logits by id"
                )
            sides[name] = side = side.to(device or side.device)
        if not isinstance(side, TopLogprobs) and side.shape[-1] > width:
            sides[name], cut = _cut(side, name, width, mask)
            cuts.append(cut)
    result.cut = max(cuts, key=lambda cut: nan_first(cut.largest_mass), default=None)
    return sides


def _is_sorted_list(logits: torch.Tensor) -> bool:
    if logits.shape[-1] not in _LIST_WIDTHS or not (logits[:, 1:] <= logits[:, :-1]).all():
        return False
    return len(logits[logits[:, 0] > logits[:, -1]].unique(dim=0)) > 2


def _cut(side: StoredRows, name: str, width: int, mask: torch.Tensor) -> tuple[torch.Tensor, VocabularyCut]:
    if not isinstance(side, torch.Tensor):
        kind = "a fingerprint" if isinstance(side, Fingerprint) else "a base file"
        raise InputError(
            f"{name} is {kind} of {side.shape[-1]} columns, which cannot be cut to the other side's "
            f"{width}; record it as .jsonl, or from a function that drops the padding"
        )
    return side[:, :width], VocabularyCut(name, side.shape[-1], width, maxtext.mass_beyond(side, width, mask))


def _is_blameless(record: RecordResult, logprob_gap: float, gates: list[Gate]) -> bool:
    """Limits apply to the whole file. A record fails with it, unless its own figures meet the failed ones."""
    is_broken = record.max_kl is None or not math.isfinite(record.max_kl)
    own = {
        "mean_kl": record.mean_kl,
        "max_kl": record.max_kl,
        "logprob_gap": logprob_gap,
        "non_finite_rows": is_broken,
        "infinite_kl_rows": is_broken,
        _ALLCLOSE_GATE: record.gaps.outside_tolerance if record.gaps else None,
    }
    return all(
        gate.passed or ((value := own.get(gate.name)) is not None and value <= gate.limit) for gate in gates
    )


def _mismatch(reference: GoldenRecord, candidate: GoldenRecord, name: str = "actual") -> str | None:
    for position, (theirs, ours) in enumerate(
        zip(reference.tokens or (), candidate.tokens or (), strict=False)
    ):
        if theirs != ours:
            return f"the token ids differ from position {position}: golden has {theirs}, {name} has {ours}"
    lengths = reference.length, candidate.length
    return None if lengths[0] == lengths[1] else f"golden has {lengths[0]} tokens, {name} has {lengths[1]}"
