"""The values that were not compared, and the share of each side's that was.

A value that one side lacks is *covered* if its side went on to a tensor that was compared: whatever was wrong
with it would show there.
"""

import re
from statistics import fmean
from typing import NamedTuple

from logitcheck.checks.dumps.pairing.by_name import Bundle
from logitcheck.checks.dumps.read.index import DumpFile, grouped
from logitcheck.checks.dumps.read.names import (
    GRADIENT_PREFIX,
    PARAMETER_PREFIX,
    is_model_output,
    is_named_logits,
)
from logitcheck.checks.dumps.records import BundleResult
from logitcheck.checks.dumps.run import DumpedRun

# Intermediate values that a model returns beside its logits. They need no partner.
_BY_PRODUCT = re.compile(
    r"output\.(past_key_values|\w*cache\w*|\w*hidden_states|\w*attentions|router_logits)\b"
)

Compared = list[tuple[Bundle, BundleResult]]


class Share(NamedTuple):
    value: float
    of: str


class _Counted(NamedTuple):
    name: str
    compared: float  # the share of its tokens
    is_logits: bool
    is_float: bool  # or may be, for all that is known of a value that was not read


class LaterTensors:
    """How far the compared tensors reach into each pass of one side."""

    def __init__(self, compared: Compared, label: str) -> None:
        self._reach: dict[tuple[int, int, bool], int] = {}
        for bundle, result in compared:
            is_judged = result.gates and result.verdict == "passed"
            is_telling = result.is_float and (result.size or 0) > 1  # a loss dilutes what came before it
            if is_judged and is_telling and not bundle.name.startswith(PARAMETER_PREFIX):
                for file in bundle.actual if label == "target" else bundle.expected:
                    self._reach[_pass(file)] = max(file.dump_index, self._reach.get(_pass(file), 0))

    def cover(self, files: list[DumpFile]) -> bool:
        """Whether a tensor that was computed after this value passed, in each of its steps.

        Nothing comes after a weight's gradient, or after what the model returns.
        """
        name = files[0].name
        if is_model_output(name):
            return _BY_PRODUCT.search(name) is not None
        covered = {file.step for file in files if file.dump_index < self._reach.get(_pass(file), 0)}
        is_final = name.startswith(GRADIENT_PREFIX + PARAMETER_PREFIX)
        return not is_final and covered == {file.step for file in files}


def least_share(
    compared: Compared, expected_only: list[list[DumpFile]], baseline: DumpedRun, target: DumpedRun
) -> Share:
    """The least over both sides of: all values, their float tensors, their gradients, and the outputs."""
    compared = [(bundle, result) for bundle, result in compared if not result.is_covered]
    targets = [_value(bundle.actual[0], result, target) for bundle, result in compared]
    partnered = {bundle.expected[0]: result for bundle, result in compared if bundle.expected}
    everything = partnered | dict.fromkeys(files[0] for files in expected_only)
    baselines = [_value(file, result, baseline) for file, result in everything.items()]
    shares = [*_shares(targets, target), *_shares(baselines, baseline)]
    return min(shares, key=lambda share: share.value, default=Share(1.0, "the values"))


def _pass(file: DumpFile) -> tuple[int, int, bool]:
    return file.step, file.rank, file.name.startswith(GRADIENT_PREFIX)


def _value(file: DumpFile, result: BundleResult | None, run: DumpedRun) -> _Counted:
    if result is None or result.kind == "skip":
        return _Counted(file.name, 0.0, run.holds_logits(file), True)
    is_logits = result.logits is not None or is_named_logits(file.name)
    return _Counted(file.name, result.compared[run.label == "target"], is_logits, result.is_float)


def _shares(values: list[_Counted], run: DumpedRun) -> list[Share]:
    values = [value for value in values if not run.options.user_skips(value.name)]
    own_outputs = [value for value in values if is_model_output(value.name)]
    logits = [value for value in own_outputs if value.is_logits] or [
        value for value in values if value.is_logits
    ]
    groups = {
        "values": values,
        # Ids and settings that agree must not stand in for tensors that were left out.
        "tensors": [value for value in values if value.is_float],
        "gradients": [value for value in values if value.name.startswith(GRADIENT_PREFIX)],
        "outputs": [] if logits else own_outputs,
        **{f"output {name}": own for name, own in grouped(logits, lambda value: value.name).items()},
    }
    return [
        Share(fmean(value.compared for value in own), f"the {run.label}'s {what}")
        for what, own in groups.items()
        if own
    ]
