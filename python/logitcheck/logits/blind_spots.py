"""Noticing when a pass would mean little."""

import math
from collections.abc import Iterator

import numpy as np
import torch

from logitcheck.formats.arrays import LOGIT_DTYPES
from logitcheck.logits.diagnosis.precision import holds_only
from logitcheck.logits.gates import profile_limits
from logitcheck.logits.measure import Setting
from logitcheck.logits.noise import ENOUGH_ROWS, USELESS_FLOOR
from logitcheck.logits.rows import Errors, Rows
from logitcheck.report.text import counted, number
from logitcheck.verdict.limits import PROFILES, Limits, least_precise

_FLAT_ENTROPY = 0.9  # of log(V)
_LOW_COVERAGE = 0.5
_LARGE_FLOOR = 5e-3
_LIST_WIDTHS = range(5, 1025)


def blind_spots(setting: Setting, usable: Rows, limits: Limits) -> Iterator[str]:
    if not (count := len(usable.counted)):
        return
    if count < ENOUGH_ROWS:
        yield f"A verdict on {counted(count, 'token')} is unsteady: use at least {ENOUGH_ROWS}."
    entropy, uniform = float(usable.expected.entropy.mean()), math.log(setting.vocab_size or math.inf)
    if setting.vocab_size in _LIST_WIDTHS and _is_sorted(usable):
        yield (
            "Every row is in falling order, as top-k values are. Without their ids they pass swapped tokens: "
            "compare the logits, or fingerprints of them."
        )
    elif entropy >= _FLAT_ENTROPY * uniform:
        yield (
            f"Expected is nearly flat (entropy {entropy:.2f} of {uniform:.2f} nats), as an untrained model "
            "is. That hides most bugs: use trained weights or real text."
        )
    if usable.covered_mass is not None and (covered := float(usable.covered_mass.mean())) < _LOW_COVERAGE:
        yield (
            f"The tokens that both sides know hold only {covered:.1%} of the mass, so the true KL may be "
            "far above this bound. A larger top_k sees more."
        )
    if usable.baseline is not None:
        yield from _of_the_baseline(setting, usable, usable.baseline, limits)
    elif setting.lists and not limits and least_precise(setting.dtypes.values()) == "bfloat16":
        yield from _of_a_guessed_precision(usable)


def _of_a_guessed_precision(usable: Rows) -> Iterator[str]:
    mean_kl = usable.errors.statistics["mean_kl"]
    if PROFILES["float16"]["mean_kl"] < mean_kl <= profile_limits("bfloat16", usable)["mean_kl"]:
        yield (
            f"A mean KL of {number(mean_kl)} is allowed because a list is taken to come from bfloat16. "
            "A wrong rotary base can be as small. Give a baseline, or the profile of the server's precision."
        )


def _is_sorted(usable: Rows) -> bool:
    ids, logprobs = usable.expected.top_ids, usable.expected.top_logprobs
    in_order = bool((ids.numpy() == np.arange(ids.shape[-1])).all())
    return in_order and ids.shape[-1] >= _LIST_WIDTHS.start and len(logprobs[:, 0].unique()) > 2


def _of_the_baseline(setting: Setting, usable: Rows, baseline: Errors, limits: Limits) -> Iterator[str]:
    floor, dtypes = baseline.statistics["mean_kl"], setting.dtypes
    if floor > 0 and torch.equal(baseline.kl, usable.errors.kl):
        yield (
            "The baseline equals actual, so this check cannot fail. That is right only if the baseline comes "
            "from a run that you trust, and not from the one under test."
        )
    coarse = dtypes["baseline"]
    is_coarser = least_precise(dtypes.values()) not in (dtypes["actual"], dtypes["expected"])
    if is_coarser and "baseline" not in setting.lists and not holds_only(usable.actual, LOGIT_DTYPES[coarse]):
        yield (
            f"The baseline is {coarse} and actual {dtypes['actual']}, so a bug as large as {coarse}'s "
            "rounding would pass. Use a baseline at actual's precision, or state that with dtypes=."
        )
    if floor > limits.get("baseline_mean_kl", USELESS_FLOOR):
        yield (
            f"The baseline is itself far from expected (mean KL {floor:.2g}) and would excuse almost "
            "anything, so it cannot give a pass. Check that it is the same model on the same input. If it "
            "is, as with 4-bit weights, raise baseline_mean_kl."
        )
    elif floor > _LARGE_FLOOR:
        yield f"The noise floor is large (mean KL {floor:.2g}): a bug of that size would pass."
    elif floor == 0:
        yield (
            "The baseline equals expected, so it measures no noise and only float32 rounding passes. "
            "Use a trusted run that rounds differently."
        )
