"""Sharing a long list of cases between `make test` and `make test-slow`."""

import pytest


def mostly_slow(cases, one_in=4):
    """The cases as parameters, all but one in `one_in` marked slow."""
    return [
        pytest.param(case, marks=pytest.mark.slow if index % one_in else ())
        for index, case in enumerate(cases)
    ]


def mostly_slow_rows(rows, one_in=4):
    """The same for cases of several parameters."""
    return [pytest.param(*case.values[0], marks=case.marks) for case in mostly_slow(rows, one_in)]
