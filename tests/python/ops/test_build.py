import subprocess
import sys

import pytest

import logitcheck as lc
from logitcheck.ops.native import module


def test_importing_the_package_does_not_load_torch():
    code = "import sys, logitcheck; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_every_exported_name_resolves():
    assert all(getattr(lc, name) for name in lc.__all__)
    with pytest.raises(AttributeError, match="no_such_thing"):
        _ = lc.no_such_thing


def test_build_info_names_the_instruction_set_and_the_cards():
    info = lc.build_info()
    assert info["cpu_isa"] in info["cpu_isas_available"]
    assert info["cpu_isas_available"][-1] == "portable"
    assert bool(info["cuda_archs"]) == (info["cuda_toolkit"] is not None)


def test_an_unknown_instruction_set_is_refused():
    with pytest.raises(ValueError, match=r"'mmx' is not available.*portable"):
        module.set_cpu_isa("mmx")
