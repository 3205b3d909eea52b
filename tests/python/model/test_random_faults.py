"""A fault that plain calls show clearly never passes. benchmarks/models/random_faults.py runs more seeds."""

import pytest
from benchmarks.models.random_faults import trial


@pytest.mark.parametrize("seeds", [range(2), pytest.param(range(2, 30), marks=pytest.mark.slow)], ids=str)
def test_a_clear_fault_never_passes(seeds):
    clear = [one for one in map(trial, seeds) if one.is_clear]
    assert len(clear) >= len(seeds) / 4
    assert [one for one in clear if one.status == "passed"] == []
    assert sum(one.status == "failed" for one in clear) >= 0.95 * len(clear)
