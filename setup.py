"""Builds logitcheck._C with CMake. The package's metadata is in pyproject.toml."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class CMakeBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        directory = os.environ.get("LOGITCHECK_BUILD_DIR", str(self.build_temp))
        destination = Path(self.get_ext_fullpath(ext.name)).parent.resolve()
        jobs = os.environ.get("MAX_JOBS", str(os.cpu_count() or 1))
        options = [
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-DLOGITCHECK_CUDA={os.environ.get('LOGITCHECK_CUDA', 'AUTO')}",
            f"-DTORCH_CUDA_ARCH_LIST={os.environ.get('TORCH_CUDA_ARCH_LIST', '')}",
        ]
        if "LOGITCHECK_BUILD_DIR" not in os.environ:
            # An earlier cache may name tools in an isolated environment that pip has since deleted.
            options.append("--fresh")
        if shutil.which("ninja"):
            options.append("-GNinja")
        for arguments in (
            ["-S", str(Path(__file__).parent), "-B", directory, *options],
            ["--build", directory, "--target", "_C", "--parallel", jobs],
            ["--install", directory, "--component", "python", "--prefix", str(destination)],
        ):
            subprocess.run(["cmake", *arguments], check=True)


setup(ext_modules=[Extension("logitcheck._C", sources=[])], cmdclass={"build_ext": CMakeBuild})
