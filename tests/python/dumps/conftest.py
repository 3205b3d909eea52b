import pytest

from support.dump_runs import Runs


@pytest.fixture
def runs(tmp_path):
    return Runs(tmp_path)
