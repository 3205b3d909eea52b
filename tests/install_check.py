"""Installs logitcheck as users do, into a clean environment outside the checkout, and runs it there.

By default: the wheel under the oldest supported torch and under the installed one, and the CMake package.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import venv
import zipfile
from importlib.machinery import EXTENSION_SUFFIXES
from itertools import product
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
OLDEST_TORCH = "torch==2.10.*"
BUILD_TOOLS = ("setuptools>=77", "cmake", "ninja", "pybind11")
SMOKE_TEST = """
import sys, torch, logitcheck as lc
assert lc.__file__.startswith(sys.argv[1]), lc.__file__
x = torch.randn(3, 5000, requires_grad=True)
ours, truth = lc.entropy(x).double(), torch.distributions.Categorical(logits=x.double()).entropy()
torch.testing.assert_close(ours, truth, atol=2e-5, rtol=0)
torch.testing.assert_close(*(torch.autograd.grad(each.sum(), x) for each in (ours, truth)))
assert "PASSED" in lc.compare(x, x.detach()).to_html()
print("the wheel works under torch", torch.__version__)
"""


def run(*command, cwd, **environment):
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, env=os.environ | environment, capture_output=True, text=True
    )
    if done.returncode != 0:
        sys.exit(f"{' '.join(map(str, command))}\n{done.stdout[-6000:]}{done.stderr[-6000:]}")
    return done.stdout.strip()


def check_wheel_contents(wheel):
    """The package's sources and data, one module, and no library of torch's or path of this machine."""
    sources = ROOT / "python"
    files = (file for file in sources.glob("logitcheck/**/*") if file.is_file())
    wanted = {str(file.relative_to(sources)) for file in files if file.suffix not in (".so", ".pyc")}
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name and not name.endswith("/")}
        assert names ^ wanted == {f"logitcheck/_C{EXTENSION_SUFFIXES[0]}"}, names ^ wanted
        for name, path in product(archive.namelist(), (ROOT, sys.prefix, sys.base_prefix)):
            assert f"{path}/".encode() not in archive.read(name) or path == "/usr", f"{name} holds {path}"


def check_wheel(wheel, archs, work, clean):
    check_wheel_contents(wheel)
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", work / "site", wheel, cwd=work)
    print(run(sys.executable, "-c", SMOKE_TEST, work, cwd=work, PYTHONPATH=str(work / "site")))
    run(clean / "pip", "install", "--no-compile", OLDEST_TORCH, wheel, cwd=work)
    print(run(clean / "python", "-c", SMOKE_TEST, work, cwd=work))
    run(clean / "logitcheck", "demo", cwd=work)
    info = json.loads(run(clean / "logitcheck", "info", "--json", cwd=work))
    assert {"sm_" + arch.removesuffix("+PTX").replace(".", "") for arch in archs} <= set(
        info["cuda_archs"]
    ), info


def check_cmake_package(build, work):
    run("cmake", "--install", build, "--component", "cpp", "--prefix", work / "prefix", cwd=work)
    run("cmake", "-S", ROOT / "examples/cpp", "-B", "example", f"-DCMAKE_PREFIX_PATH={work}/prefix", cwd=work)
    run("cmake", "--build", "example", cwd=work)
    output = run(work / "example" / "row_statistics", cwd=work)
    assert output == "entropy 1.3863, top ids 0 1\nentropy 0.8324, top ids 1 2", output
    print("the C++ example works")


def check_source_installs(work, clean):
    run(sys.executable, "-m", "build", "--sdist", "--no-isolation", "--outdir", work, ROOT, cwd=work)
    run(clean / "pip", "install", *BUILD_TOOLS, cwd=work)
    sources = {"sdist": next(work.glob("*.tar.gz")), "git": f"git+{ROOT.as_uri()}"}
    folders = [str(clean), *(f for f in os.environ["PATH"].split(os.pathsep) if not f.startswith(sys.prefix))]
    for source, isolated, with_nvcc in product(sources, (True, False), {False, bool(shutil.which("nvcc"))}):
        path = [folder for folder in folders if with_nvcc or not Path(folder, "nvcc").exists()]
        environment = {"PATH": os.pathsep.join(path), "TORCH_CUDA_ARCH_LIST": "9.0"}
        environment |= {} if with_nvcc else {"CUDA_HOME": str(work)}
        flags = ["--force-reinstall", "--no-deps", *([] if isolated else ["--no-build-isolation"])]
        # pip would otherwise reuse the wheel that it built for the case before.
        run(clean / "pip", "cache", "remove", "logitcheck", cwd=work)
        run(clean / "pip", "install", *flags, sources[source], cwd=work, **environment)
        info = json.loads(run(clean / "logitcheck", "info", "--json", cwd=work))
        assert info["cuda_archs"] == ["sm_90"] * with_nvcc, info
        run(clean / "logitcheck", "demo", cwd=work)
        print(f"the demo works from {source}; isolated: {isolated}; nvcc: {with_nvcc}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, required=True, help="the directory that `make build` filled")
    parser.add_argument("--wheel", type=Path, required=True, help="the file that `make wheel` built")
    parser.add_argument(
        "--all", action="store_true", help="also an sdist and a git URL, with and without isolation and nvcc"
    )
    parser.add_argument("--archs", nargs="+", required=True, help="that the wheel was built for, such as 9.0")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        work = Path(directory).resolve()
        venv.create(work / "clean", with_pip=True)
        check_cmake_package(options.build.resolve(), work)
        check_wheel(options.wheel.resolve(), options.archs, work, work / "clean" / "bin")
        if options.all:
            check_source_installs(work, work / "clean" / "bin")


if __name__ == "__main__":
    main()
