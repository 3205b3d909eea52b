"""Checking an implementation against a golden file, one record at a time."""

import math
import os
from collections.abc import Callable, Collection
from contextlib import ExitStack, closing
from itertools import count

import torch

from logitcheck.checks.comparison import ComparisonStream
from logitcheck.errors import InputError, as_input_error, prefixed
from logitcheck.formats.arrays import dtype_name
from logitcheck.formats.fingerprint import Fingerprint
from logitcheck.formats.golden import read_golden
from logitcheck.formats.golden_record import GoldenRecord, one_sequence
from logitcheck.golden import maxtext
from logitcheck.golden.records import RecordResult, VocabularyCut
from logitcheck.golden.result import GoldenResult
from logitcheck.golden.rules import GoldenRules, golden_limits
from logitcheck.memory import release_freed_memory
from logitcheck.models.calling import Implementation, call_for_logits
from logitcheck.verdict.gate import Gate
from logitcheck.verdict.limits import RAW_LOGIT_LIMITS, Limits, least_precise

_ALLCLOSE_GATE = "logits_outside_atol"
# The share of probability beyond which a floor changes the KL more than a little.
_HEAVY_FLOOR = 0.1
_DEFAULT_RTOL = 1e-5

_Logits = torch.Tensor | Fingerprint


def check_golden(
    golden: str | os.PathLike[str],
    actual: str | os.PathLike[str] | Implementation,
    *,
    atol: float | None = None,
    rtol: float | None = None,
    max_kl_div: float | None = None,
    profile: str | None = None,
    token_size: int | None = None,
    skip_first_token: bool = False,
    skip_token_ids: Collection[int] = (),
    clip_logits_epsilon: float | None = None,
    decode: Callable[[int], str] | None = None,
    limits: Limits | None = None,
) -> GoldenResult:
    """Check every record of the file `golden`. The result is true if it passed, and prints as the report.

    `actual` is another such file, a `torch.nn.Module` that takes ids of shape [1, positions], or a function
    that takes a list of ids. The options are those of `logitcheck golden`. Raises ValueError on bad input.
    """
    with as_input_error():
        limits = golden_limits(limits, profile, atol=atol, rtol=rtol, max_kl_div=max_kl_div)
    rules = GoldenRules(limits, token_size, skip_first_token, set(skip_token_ids), clip_logits_epsilon)
    check = _Check(rules, decode)
    with ExitStack() as cleanup:
        references = cleanup.enter_context(closing(read_golden(golden)))
        if not callable(actual):
            stored = cleanup.enter_context(closing(read_golden(actual, as_candidate=True)))
        for index in count():
            reference = next(references, None)
            candidate = None if callable(actual) else next(stored, None)
            if reference is None and candidate is None:
                break
            if reference is not None and callable(actual):
                with prefixed(f"{golden}: record {index}: the candidate"):
                    candidate = _run(actual, reference)
            with prefixed(f"{golden}: record {index}"), as_input_error():
                check.add(reference, candidate)
            del reference, candidate  # or they would stay in memory while the next two are read
            release_freed_memory()
    return check.finish()


def _run(implementation: Implementation, reference: GoldenRecord) -> GoldenRecord:
    if reference.tokens is None:
        raise InputError("the record has no token ids to run it on")
    logits = call_for_logits(implementation, reference.tokens)
    checked = one_sequence(logits, len(reference.tokens))
    return GoldenRecord(reference.prompt, reference.tokens, checked, logits.dtype == torch.float64)


def _mismatch(reference: GoldenRecord, candidate: GoldenRecord) -> str | None:
    for position, (theirs, ours) in enumerate(
        zip(reference.tokens or (), candidate.tokens or (), strict=False)
    ):
        if theirs != ours:
            return f"the token ids differ from position {position}: golden has {theirs}, actual has {ours}"
    lengths = reference.logits.shape[0], candidate.logits.shape[0]
    return None if lengths[0] == lengths[1] else "golden has {} tokens, actual has {}".format(*lengths)


class _Check:
    def __init__(self, rules: GoldenRules, decode: Callable[[int], str] | None) -> None:
        self._rules, self._decode = rules, decode
        on_kl = {name: limit for name, limit in rules.limits.items() if name not in RAW_LOGIT_LIMITS}
        self._stream = ComparisonStream(limits=Limits(**on_kl))
        self._records: list[RecordResult] = []
        self._compared: dict[int, tuple[torch.Tensor, list[int] | None]] = {}  # mask and tokens, by record
        self._notes: list[str] = []
        if "logit_rtol" in rules.limits and "logit_atol" not in rules.limits:
            self._notes.append("rtol has no effect without atol")

    def add(self, reference: GoldenRecord | None, candidate: GoldenRecord | None) -> None:
        prompt = next((record.prompt for record in (reference, candidate) if record and record.prompt), "")
        result = RecordResult(len(self._records), prompt)
        self._records.append(result)
        if reference is None:
            result.problem = "only the actual file has this record"
        elif candidate is None:
            result.problem = "the actual file lacks this record"
        else:
            result.problem = _mismatch(reference, candidate)
            if result.problem is None:
                self._measure(result, reference, candidate)

    def _measure(self, result: RecordResult, reference: GoldenRecord, candidate: GoldenRecord) -> None:
        rules, atol = self._rules, self._rules.limits.logit_atol
        for name, record in (("golden", reference), ("actual", candidate)):
            if record.narrowed:
                self._notes.append(f"{name} was rounded from float64 to float32")
            if record.tokens is None:
                self._notes.append(f"{name} has no token ids, so the inputs could not be checked")
        mask = rules.selected_positions(reference.tokens, reference.logits.shape[0])
        golden, actual = reference.logits[: len(mask)], candidate.logits[: len(mask)]
        if isinstance(golden, torch.Tensor) and isinstance(actual, torch.Tensor):
            actual = actual.to(golden.device)
        width = min(golden.shape[-1], actual.shape[-1])
        if width < 2:
            raise InputError("the logits have one column, so any two would agree")
        if golden.shape[-1] > width:
            golden, result.cut = _cut(golden, "golden", width, mask)
        if actual.shape[-1] > width:
            actual, result.cut = _cut(actual, "actual", width, mask)
        result.top_tokens = maxtext.top_tokens(actual, golden, int(mask.nonzero()[-1]), self._decode)
        self._compared[result.index] = mask, reference.tokens

        if isinstance(golden, Fingerprint) or isinstance(actual, Fingerprint):
            if atol is not None or rules.clip_logits_epsilon:
                raise InputError(
                    "atol and clip_logits_epsilon need all logits, and a fingerprint keeps only a few"
                )
            self._stream.add(actual, golden, mask=mask)
            return
        rtol = rules.limits.get("logit_rtol", _DEFAULT_RTOL)
        result.gaps = maxtext.logit_gaps(actual, golden, mask, atol, rtol)
        if not (epsilon := rules.clip_logits_epsilon):
            self._stream.add(actual, golden, mask=mask)
            return
        if not rules.limits and len(self._compared) == 1:
            # Flooring yields float32, which would pick that profile whatever the logits were.
            names = (dtype_name(side.dtype) for side in (actual, golden))
            self._stream = ComparisonStream(profile=least_precise(names))
        if epsilon * width > _HEAVY_FLOOR:
            self._notes.append(
                f"a floor of {epsilon:g} under {width:,} probabilities hides much of any difference"
            )
        for rows in maxtext.row_chunks(len(mask), width):
            floored = (maxtext.floor_probabilities(side[rows], epsilon) for side in (actual, golden))
            self._stream.add(*floored, mask=mask[rows])

    def finish(self) -> GoldenResult:
        notes = list(dict.fromkeys(self._notes))
        if not self._compared:
            return GoldenResult(self._records, None, notes, self._rules.limits)
        records = self._records
        # A record that could not be compared stays as an empty sequence, so that the numbers agree.
        lengths = [len(self._compared[r.index][0]) if r.index in self._compared else 0 for r in records]
        outside = sum(record.gaps.outside_tolerance or 0 for record in records if record.gaps)
        comparison = self._stream.finish(
            lengths=lengths,
            decode=self._decode,
            sequence_names=[record.prompt for record in records]
            if all(record.prompt for record in records)
            else None,
            extra_gates=[] if self._rules.limits.logit_atol is None else [Gate(_ALLCLOSE_GATE, outside, 0)],
        )
        kls, gaps = comparison.kl.split(lengths), comparison.logprob_gap.split(lengths)
        for index, (mask, tokens) in self._compared.items():
            record = records[index]
            kl = kls[index][mask].double()
            record.positions, record.mean_kl, record.max_kl = len(kl), kl.mean().item(), kl.max().item()
            record.worst_position = int(mask.nonzero()[kl.argmax()])
            record.worst_input_token = None if tokens is None else tokens[record.worst_position]
            record.passed = _is_blameless(record, gaps[index][mask].max().item(), comparison.gates)
        return GoldenResult(records, comparison, notes, self._rules.limits)


def _cut(side: _Logits, name: str, width: int, mask: torch.Tensor) -> tuple[torch.Tensor, VocabularyCut]:
    if isinstance(side, Fingerprint):
        raise InputError(
            f"{name} is a fingerprint of {side.vocab_size} columns, which cannot be cut to the other side's "
            f"{width}; record it as .jsonl, or from a function that drops the padding"
        )
    return side[:, :width], VocabularyCut(name, side.shape[-1], width, maxtext.mass_beyond(side, width, mask))


def _is_blameless(record: RecordResult, logprob_gap: float, gates: list[Gate]) -> bool:
    """The verdict is the whole file's. A record shares a failure unless its own figure clears that gate."""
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
