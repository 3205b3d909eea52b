"""The share of each side's values that was compared."""

from statistics import fmean
from typing import NamedTuple

from logitcheck.checks.dumps.logits import holds_logits
from logitcheck.checks.dumps.match import Bundle
from logitcheck.checks.dumps.options import Options
from logitcheck.checks.dumps.read.index import DumpFile, grouped
from logitcheck.checks.dumps.read.names import GRADIENT_PREFIX, is_model_output, is_named_logits
from logitcheck.checks.dumps.records import BundleResult


class Share(NamedTuple):
    value: float
    of: str


class _Value(NamedTuple):
    name: str
    compared: float  # the share of its tokens
    is_logits: bool
    is_float: bool  # or may be, for all that is known of a value that was not read


def least_share(
    compared: list[tuple[Bundle, BundleResult]], expected_only: list[list[DumpFile]], options: Options
) -> Share:
    """The least over both sides of: all values, their float tensors, their gradients, and the outputs."""
    targets = [_value(bundle.actual[0], result, "target", options) for bundle, result in compared]
    partnered = {bundle.expected[0]: result for bundle, result in compared if bundle.expected}
    everything = partnered | dict.fromkeys(files[0] for files in expected_only)
    baselines = [_value(file, result, "baseline", options) for file, result in everything.items()]
    shares = [*_shares(targets, "target", options), *_shares(baselines, "baseline", options)]
    return min(shares, key=lambda share: share.value, default=Share(1.0, "the values"))


def _value(file: DumpFile, result: BundleResult | None, label: str, options: Options) -> _Value:
    if result is None or result.kind == "skip":
        return _Value(file.name, 0.0, holds_logits(file, label, options), True)
    is_logits = result.logits is not None or is_named_logits(file.name)
    is_float = result.tensors is not None and "float" in result.tensors.target.dtype and result.size != 0
    return _Value(file.name, result.compared[label == "target"], is_logits, is_float)


def _shares(values: list[_Value], label: str, options: Options) -> list[Share]:
    values = [value for value in values if not options.user_skips(value.name)]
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
        Share(fmean(value.compared for value in own), f"the {label}'s {what}")
        for what, own in groups.items()
        if own
    ]
