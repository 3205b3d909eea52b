"""Each bundle's rel_diff against its limit and its noise floor, for a page."""

import math
from collections.abc import Sequence

from logitcheck.checks.dumps.records import BundleResult
from logitcheck.report.blocks import Chart, ChartPoint

_NAMES = {"value": "rel_diff", "floor": "noise run", "limit": "limit"}


def bundle_chart(bundles: Sequence[BundleResult], first: BundleResult | None) -> list[Chart]:
    points: dict[BundleResult | None, ChartPoint] = {}
    for index, bundle in enumerate(bundles):
        if bundle.tensors is None or bundle.rel_diff is None:
            continue
        limits = [gate.limit for gate in bundle.gates if gate.name == "rel_diff" and gate.limit < math.inf]
        points[bundle] = ChartPoint(
            bundle.label,
            index,
            bundle.rel_diff,
            floor=None if bundle.tensors.noise is None else bundle.tensors.noise.rel_diff,
            limit=min(limits, default=None),
            role="failed" if bundle.verdict == "failed" else "",
        )
    title, axis = "Each tensor's error", "tensors, in execution order"
    return [Chart(title, axis, _NAMES, [*points.values()], {}, points.get(first))] if points else []
