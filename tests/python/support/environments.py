"""The packages and environments that `.ci/run` puts in `build`, apart from ours because their pins differ."""

import os
from pathlib import Path

import pytest

BUILD = Path(__file__).parents[3] / "build"


def installed(name):
    """Skips the test if it is missing, except in CI, where a skip would hide that nothing was tested."""
    if not (BUILD / name).exists():
        stop = pytest.fail if os.environ.get("LOGITCHECK_REQUIRE_PORTS") else pytest.skip
        stop(f"build/{name} is missing; .ci/run makes it")
    return BUILD / name
