"""Execution order: the order in which the target computed its values, across ranks and pipeline stages."""

import heapq
from collections import defaultdict

from logitcheck.checks.dumps.records import BundleResult


def execution_order(bundles: list[BundleResult]) -> list[BundleResult]:
    """Step by step, forward before backward. Each stage keeps its own order, and stages meet by layer.

    `dump_index` alone cannot do this: every process counts from 1.
    """
    stage_of_rank = {bundle.first_file.rank: bundle.stage for bundle in bundles if bundle.stage is not None}
    passes: dict[tuple[int, bool], dict[int, list[BundleResult]]] = defaultdict(lambda: defaultdict(list))
    for bundle in sorted(bundles, key=lambda bundle: (bundle.first_file.dump_index, bundle.first_file.rank)):
        rank = bundle.first_file.rank
        stage = stage_of_rank.get(rank, 0 if "rank" in bundle.tags else rank)
        passes[bundle.steps[0], bundle.is_gradient][stage].append(bundle)
    ordered = []
    for (_, backward), stages in sorted(passes.items()):
        streams = [_with_layers(stages[stage]) for stage in sorted(stages, reverse=backward)]
        if any(stream[0][0] < 0 for stream in streams):
            ordered += [bundle for stream in streams for _, bundle in stream]
        else:
            merged = heapq.merge(*streams, key=lambda pair: pair[0], reverse=backward)
            ordered += [bundle for _, bundle in merged]
    return ordered


def _with_layers(bundles: list[BundleResult]) -> list[tuple[int, BundleResult]]:
    """Each bundle with the layer that its stage had reached; -1 throughout if no layer is named."""
    layers = [bundle.layer for bundle in bundles]
    reached = next((layer for layer in layers if layer is not None), -1)
    return [
        (reached := reached if layer is None else layer, bundle)
        for layer, bundle in zip(layers, bundles, strict=True)
    ]
