"""What to compare and how: one field for each flag of `logitcheck dumps` that bears on the result."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

import torch

from logitcheck.checks.dumps.presets import GROUPINGS, PRECISIONS, PRESETS, TOKEN_ALIGNERS
from logitcheck.checks.dumps.read.dims import Axes, find_axis
from logitcheck.checks.dumps.read.index import DumpFile
from logitcheck.checks.dumps.read.names import (
    GRADIENT_PREFIX,
    PARAMETER_PREFIX,
    compile_pattern,
    matches_whole,
)
from logitcheck.checks.dumps.read.overrides import parse_override, read_override_config
from logitcheck.checks.dumps.thresholds import parse_rules
from logitcheck.errors import InputError
from logitcheck.formats.arrays import dtype_name
from logitcheck.verdict.limits import COVERAGE_DEFAULTS, LOGIT_LIMITS, STATISTICS, Limits

LIMITS = ("rel_diff", *LOGIT_LIMITS)
_NOT_ONLY_ON_LOGITS = ("noise_factor", "compared_values")
# The least that logits must meet where nothing else sets limits on them.
_LOOSEST_LOGITS = Limits(profile="bfloat16")
_NOTHING = re.compile("(?!)")
_CHOICES = {
    "preset": PRESETS,
    "grouping": GROUPINGS,
    "token_aligner": TOKEN_ALIGNERS,
    "precision": PRECISIONS,
}


@dataclass(kw_only=True)
class Options:
    """Checked when made, so that a mistake stops the run before any file is read."""

    start_step: int = 0
    end_step: int = 1_000_000
    filter: str | None = None
    match_by_value: bool = False
    preset: str | None = None
    grouping: str | None = None
    grouping_skip_keys: Sequence[str] | None = None
    token_aligner: str | None = None
    tokenizer: str | None = None
    override_dims: Sequence[str] = ()
    override_baseline_dims: Sequence[str] = ()
    override_target_dims: Sequence[str] = ()
    override_config: str | os.PathLike[str] | None = None
    diff_threshold: float | Mapping[str, str] | Sequence[str] | None = None
    precision: str | None = None
    logits: str | None = None
    max_kl: float | None = None
    noise_path: str | os.PathLike[str] | None = None
    noise_factor: float | None = None
    compared_values: float | None = None
    limits: Limits | None = None
    allow_skipped_pattern: str | None = None
    allow_failed_pattern: str | None = None
    strict: bool = False
    trust_pickle: bool = False
    device: str = "cpu"
    viz_bundle_details: bool = False
    viz_output_dir: str | os.PathLike[str] = "/tmp/comparator_viz/"
    visualize_per_token: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        if isinstance(self.precision, torch.dtype):
            self.precision = dtype_name(self.precision)
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in (None, *choices):
                raise InputError(f"{_flag(name)}: {getattr(self, name)!r} is not one of {', '.join(choices)}")
        if self.start_step > self.end_step:
            raise InputError(f"--start-step {self.start_step} is after --end-step {self.end_step}")
        self.given = self._checked_limits()
        on_logits = [name for name in self.given if name in LOGIT_LIMITS and name not in _NOT_ONLY_ON_LOGITS]
        self.kl_limits = Limits(**{name: self.given[name] for name in on_logits})
        self.aligner, self.skipped_keys = self._resolve_grouping()
        if "name" in self.skipped_keys:
            raise InputError("--grouping-skip-keys: without name, unrelated tensors would share a bundle")
        if self.match_by_value and self.aligner == "smart":
            raise InputError(
                "--match-by-value needs the tokens in one order, so it cannot go with the smart aligner"
            )
        self.rules = parse_rules(self._threshold_words()) if self.has_threshold else []
        self.file_filter = self._pattern("filter", re.compile(""))
        self.logits_names = self._pattern("logits", _NOTHING)
        self.may_fail = partial(matches_whole, self._pattern("allow_failed_pattern", _NOTHING))
        self.user_skips = partial(matches_whole, self._pattern("allow_skipped_pattern", _NOTHING))
        sides = {"": "both", "_baseline": "baseline", "_target": "target"}
        self.overrides = [
            parse_override(text, side, _flag(f"override{infix}_dims"))
            for infix, side in sides.items()
            for text in _listed(getattr(self, f"override{infix}_dims"))
        ]
        if self.override_config is not None:
            self.overrides += read_override_config(self.override_config)

    @property
    def has_threshold(self) -> bool:
        return self.diff_threshold is not None or "rel_diff" in self.given

    @property
    def least_share(self) -> float:
        """The share that must be compared if the caller accepts gaps; 0 if each gap counts by itself."""
        default = 0 if self.diff_threshold is None else COVERAGE_DEFAULTS["compared_values"]
        return float(self.given.get("compared_values", default))

    @property
    def kl_decides(self) -> bool:
        """Whether numbers were given for logits, which then take the place of `rel_diff`."""
        return any(name in self.kl_limits for name in STATISTICS)

    def in_range(self, files: list[DumpFile]) -> list[DumpFile]:
        return [file for file in files if self.start_step <= file.step <= self.end_step]

    def filtered(self, files: list[DumpFile]) -> list[DumpFile]:
        return [file for file in files if self.file_filter.search(file.filename)]

    def vocabulary_axis(self, name: str, axes: Axes | None) -> int | None:
        """For logits: the axis `v`, or the last axis of a name that `--logits` selects."""
        axis = axes.index(("v",)) if axes and ("v",) in axes else None
        if self.logits_names.search(name):
            return -1 if axis is None else axis
        # An embedding matrix and a gradient have this axis too, but a softmax over it means nothing.
        if name.startswith((GRADIENT_PREFIX, PARAMETER_PREFIX)) or find_axis(axes, "h") is not None:
            return None
        return axis

    def logit_limits(self, has_noise: bool) -> Limits:
        if has_noise:
            return Limits(**self.kl_limits, noise_factor=self.given.noise_factor)
        return self.kl_limits if self.kl_decides else Limits(**_LOOSEST_LOGITS | self.kl_limits)

    def to_dict(self) -> dict[str, Any]:
        """The options as given, but with the grouping and the threshold that follow from them."""
        threshold = self.rules[0][1].threshold if self.rules else None
        return {field.name: getattr(self, field.name) for field in fields(self)} | {
            "grouping": self.grouping or ("logical" if "rank" in self.skipped_keys else "raw"),
            "grouping_skip_keys": self.skipped_keys,
            "token_aligner": self.aligner,
            "diff_threshold": self._threshold_words() if self.rules and threshold is None else threshold,
        }

    def _checked_limits(self) -> Limits:
        numbers = {name: getattr(self, name) for name in ("max_kl", *_NOT_ONLY_ON_LOGITS)}
        for name, value in numbers.items():
            if isinstance(value, int | float) and not 0 <= value < math.inf:
                raise InputError(f"{_flag(name)} must be finite and 0 or more, not {value}")
        given = Limits.given(LIMITS, self.limits, **numbers)
        if given.get("compared_values", 0) > 1:
            raise InputError(f"--compared-values is a share, from 0 to 1, not {given.compared_values:g}")
        if self.noise_path is None and "noise_factor" in given and "baseline_mean_kl" not in given:
            raise InputError(
                "--noise-factor multiplies the errors of a noise run, but there is no --noise-path"
            )
        return given

    def _resolve_grouping(self) -> tuple[str | None, list[str]]:
        preset = PRESETS.get(self.preset or "")
        aligner = self.token_aligner or (preset.token_aligner if preset else "concat_steps")
        if self.grouping_skip_keys is not None:
            keys = _listed(self.grouping_skip_keys)
        elif self.grouping == "raw":
            aligner, keys = "none", []
        elif preset and self.grouping is None:
            keys = list(preset.skipped_keys)
        else:
            keys = ["rank", "recompute_status", *([] if aligner == "none" else ["step"])]
        return None if aligner == "none" else aligner, keys

    def _threshold_words(self) -> list[str]:
        if (given := self.diff_threshold) is None:
            given = self.given.rel_diff
        if isinstance(given, Mapping):
            return [word for pair in given.items() for word in pair]
        return [str(word) for word in (_listed(given) if isinstance(given, Sequence) else [given])]

    def _pattern(self, name: str, default: re.Pattern[str]) -> re.Pattern[str]:
        text = getattr(self, name)
        return default if text is None else compile_pattern(text, _flag(name))


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _listed(words: Sequence[str]) -> list[str]:
    return [words] if isinstance(words, str) else list(words)
