"""Builds logitcheck for this machine's card, tests it there and times it.

It needs no network and installs nothing into the Python environment that runs it.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from itertools import chain
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parent.parent
SITE = ROOT / "build" / "gpu-check" / "site"
SANITIZER_CASES = ROOT / "tests" / "python" / "ops" / "test_every_kernel.py"


def python(*arguments):
    return [sys.executable, *map(str, arguments)]


def build(device):
    environment = {"LOGITCHECK_CUDA": "OFF"}
    if device == "cuda":
        architecture = ".".join(map(str, torch.cuda.get_device_capability()))
        environment = {"LOGITCHECK_CUDA": "ON", "TORCH_CUDA_ARCH_LIST": architecture}
    shutil.rmtree(SITE, ignore_errors=True)
    install = ["install", "--no-build-isolation", "--no-deps", "--no-index", "--target", SITE, ROOT]
    return "build", python("-m", "pip", *install), environment


def tests(device):
    if device == "cpu":
        return (
            "pytest",
            python("-m", "pytest", "-q", SANITIZER_CASES, SANITIZER_CASES.with_name("test_build.py")),
            {},
        )
    workers = ["--numprocesses", max(1, min(12, os.cpu_count() - 2))] if find_spec("xdist") else []
    return "pytest", python("-m", "pytest", "-q", "--cuda-only", "-m", "not pretrained", *workers), {}


def sanitizer(tool):
    beside_nvcc = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda")) / "bin" / "compute-sanitizer"
    command = [shutil.which("compute-sanitizer") or str(beside_nvcc), "--tool", tool, "--error-exitcode", "1"]
    command += ["--kernel-name", "kns=logitcheck"]
    # Without the caching allocator, each tensor is an allocation whose ends the tool knows.
    environment = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    return tool, command + python("-m", "pytest", "-q", "--cuda-only", SANITIZER_CASES), environment


def benchmark(device, figures):
    flags = (
        ["--compile"]
        if device == "cuda"
        else ["--rows", 16, "--vocab-size", 32000, "--seconds", 0.05, "--all-rivals"]
    )
    if find_spec("matplotlib"):
        flags += ["--chart", SITE.parent / "chart.png"]
    script = ROOT / "benchmarks" / "operators.py"
    return "benchmark", python(script, "--device", device, "--json", figures, *flags), {}


def heads(device, figures):
    sizes = [4096, 151936, 2048] if device == "cuda" else [16, 5000, 16]
    flags = chain(*zip(("--rows", "--vocab-size", "--hidden-size"), sizes, strict=True))
    script = ROOT / "benchmarks" / "heads.py"
    return "heads", python(script, "--device", device, "--json", figures, "--seconds", 0.05, *flags), {}


BENCHMARKS = {"benchmark": benchmark, "heads": heads}


def run_step(name, command, environment):
    print(f"{name} ...", flush=True)
    search_path = os.pathsep.join(filter(None, [str(SITE), os.environ.get("PYTHONPATH")]))
    start = time.monotonic()
    try:
        done = subprocess.run(
            command,
            cwd=ROOT,
            env={**os.environ, **environment, "PYTHONPATH": search_path},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        passed, output = done.returncode == 0, done.stdout.strip()
    except OSError as error:
        passed, output = False, str(error)
    if not passed or name in BENCHMARKS:
        print(output, flush=True)
    summary = "" if name in BENCHMARKS and passed else output.rpartition("\n")[2].strip("= ")
    return {"step": name, "passed": passed, "seconds": round(time.monotonic() - start), "summary": summary}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--device", choices=("cuda", "cpu"), default="cuda", help="cpu only exercises this script"
    )
    parser.add_argument("--output", type=Path, help="default: benchmarks/results/CARD.json, to commit")
    options = parser.parse_args()
    device = options.device
    if device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no GPU here")
    if options.output is None and device == "cuda":
        card = torch.cuda.get_device_name().lower().replace(" ", "-")
        options.output = ROOT / "benchmarks" / "results" / f"{card}.json"
    options.output = options.output or SITE.parent / "result.json"

    figures = {name: SITE / f"{name}.json" for name in BENCHMARKS}
    steps = [run_step(*build(device))]
    if steps[0]["passed"]:
        sanitizers = [sanitizer("memcheck"), sanitizer("racecheck")] if device == "cuda" else []
        with ThreadPoolExecutor() as pool:
            steps += pool.map(lambda step: run_step(*step), (tests(device), *sanitizers))
        steps += [run_step(*step(device, figures[name])) for name, step in BENCHMARKS.items()]
    passed = all(step["passed"] for step in steps)
    commit = (
        subprocess.run(["git", "describe", "--always", "--dirty"], cwd=ROOT, capture_output=True, text=True)
        if shutil.which("git")
        else None
    )
    result = {"commit": commit and commit.stdout.strip(), "passed": passed, "steps": steps}
    result |= {
        name: json.loads(path.read_text()) if path.exists() else None for name, path in figures.items()
    }
    options.output.parent.mkdir(parents=True, exist_ok=True)
    options.output.write_text(json.dumps(result, indent=1) + "\n")
    print()
    for step in steps:
        verdict = "passed" if step["passed"] else "FAILED"
        print(f"{step['step']:<10} {verdict} {step['seconds']:>4} s  {step['summary'][:80]}")
    print(f"Written to {options.output}")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
