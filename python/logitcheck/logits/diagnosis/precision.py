"""The error is what a 16-bit format does to logits of this size.

Size alone proves nothing, because a faint bug in float32 is as small as bfloat16 noise, and calling it
rounding would invite a looser limit. So a side must really hold 16-bit values, too.
"""

import torch
from torch import Tensor

from logitcheck.logits.diagnosis.evidence import Evidence
from logitcheck.logits.gates import error_gates, profile_limits, scale_gates
from logitcheck.logits.rows import TopTokens
from logitcheck.logits.terms import rounding_kl
from logitcheck.report.text import number
from logitcheck.verdict.gate import Cause
from logitcheck.verdict.limits import PROFILES

_FORMATS = {"bfloat16": torch.bfloat16, "float16": torch.float16}
# A whole model's error, as a multiple of what rounding its logits alone gives.
_WHOLE_MODEL = 8.0


def rounding(evidence: Evidence) -> Cause | None:
    if not all(gate.passed for gate in scale_gates(evidence.sums, evidence.chosen.limits)):
        return None
    rows = evidence.rows[evidence.some_rows]
    measured = float(rows.errors.kl.double().mean())
    for format_name, dtype in _FORMATS.items():
        predicted = rounding_kl(evidence.sums, format_name)
        if not predicted / _WHOLE_MODEL**2 <= measured <= predicted * _WHOLE_MODEL:
            continue
        if rows.baseline is not None and float(rows.baseline.kl.double().mean()) > predicted / _WHOLE_MODEL:
            continue  # the noise floor holds this rounding already, and the error is well above it
        for name, side in (("actual", rows.actual), ("expected", rows.expected)):
            stored = evidence.setting.dtypes[name]
            if stored != format_name and not holds_only(side, dtype):
                continue
            if stored == format_name == evidence.chosen.profile and not evidence.setting.lists:
                continue  # the profile has allowed for this rounding
            what = f"is {stored}" + ("" if stored == format_name else f" but holds only {format_name} values")
            size = float(_top_logits(rows.expected)[:, 0].abs().median())
            profile = _fitting_profile(evidence, strictest=format_name)
            advice = "" if profile is None else f'profile="{profile}" fits; '
            return Cause(
                "precision",
                f"{name} {what}. Rounding logits near {size:.3g} to {format_name} gives a mean KL of about "
                f"{number(predicted)} by itself, and {number(measured)} was measured. {advice}"
                f"{'a' if advice else 'A'} trusted {format_name} run as baseline= gives a sharper limit.",
                {"logit_size": size, "predicted_kl": predicted, "measured_kl": measured, "profile": profile},
            )
    return None


def hints(evidence: Evidence) -> list[str]:
    """The logits cannot show how much was rounded before them."""
    if evidence.chosen.profile in _FORMATS and evidence.usable.baseline is None:
        return ["Some models round more than the profile allows. A trusted run as baseline= measures that."]
    profile = _fitting_profile(evidence, strictest="float32")
    if evidence.chosen.profile != "float32" or profile not in _FORMATS:
        return []
    return [
        f'The error would fit profile="{profile}", which is right only if a side computes in '
        f"{'float16 or TF32' if profile == 'float16' else profile}. In float32 throughout, it is a bug."
    ]


def _fitting_profile(evidence: Evidence, strictest: str) -> str | None:
    """Never "relaxed", which no rounding calls for."""
    usable, profiles = evidence.usable, [name for name in PROFILES if name != "relaxed"]
    for profile in profiles[profiles.index(strictest) :]:
        limits = profile_limits(profile, evidence.sums, covered_mass=usable.covered_mass)
        if all(gate.passed for gate in error_gates(usable.errors, limits)):
            return profile
    return None


def _top_logits(side: TopTokens) -> Tensor:
    return (side.top_logprobs.double() + side.logsumexp[:, None]).nan_to_num(neginf=0)


def holds_only(side: TopTokens, dtype: torch.dtype) -> bool:
    logits = _top_logits(side)
    # The logits are rebuilt from two float32 numbers, so they are only near the values that were read.
    slack = 4 * torch.finfo(torch.float32).eps * (side.top_logprobs.abs() + side.logsumexp[:, None].abs() + 1)
    return bool(((logits - logits.to(dtype).double()).abs() <= slack).all())
