import os
import shutil
import subprocess
import sys
from pathlib import Path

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


@pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake")
@pytest.mark.parametrize(
    ("nvidia_smi", "expected"),
    [
        ("echo 8.9", "8.9+PTX"),
        ("echo 10.0; echo 8.9; echo 8.9", "8.9;10.0+PTX"),
        ("echo 12.0", "8.0;9.0+PTX"),  # newer than this nvcc
        ("echo NVML library version: 8.9; exit 18", "8.0;9.0+PTX"),
    ],
)
def test_the_default_architectures_are_those_of_the_cards(tmp_path, nvidia_smi, expected):
    for name, script in {"nvidia-smi": nvidia_smi, "nvcc": "echo sm_80 sm_89 sm_90 sm_100"}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "print.cmake").write_text(f"""cmake_minimum_required(VERSION 3.25)
        include("{Path(__file__).parents[3] / "cmake/DefaultArchs.cmake"}")
        logitcheck_default_archs(archs nvcc)
        message("${{archs}}")""")
    environment = os.environ | {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    run = subprocess.run(
        ["cmake", "-P", tmp_path / "print.cmake"], env=environment, capture_output=True, text=True
    )
    assert run.stderr.strip() == expected
