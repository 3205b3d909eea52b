"""Builds logitcheck for this machine's card, tests it there and times it, in parts of under nine minutes.

It needs no network and installs nothing into the Python environment that runs it.
"""

import argparse
import hashlib
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from itertools import chain
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parent.parent
SITE = ROOT / "build" / "gpu-check" / "site"
TESTS = ROOT / "tests" / "python"
SANITIZER_CASES = TESTS / "ops" / "test_every_kernel.py"
BUILT_FROM = SITE / "built-from"
SECONDS_A_PART = 8.5 * 60  # a step that is still running then is stopped


def python(*arguments):
    return [sys.executable, *map(str, arguments)]


def sources_digest(device):
    folders = (ROOT / name for name in ("kernels", "csrc", "cmake", "python/logitcheck"))
    files = sorted(one for folder in folders for one in folder.rglob("*") if one.is_file())
    own = (one.read_bytes() for one in files if one.suffix not in (".pyc", ".so"))
    return hashlib.sha256(b"".join([device.encode(), *own])).hexdigest()


def build(device):
    environment = {"LOGITCHECK_CUDA": "OFF"}
    if device == "cuda":
        architecture = ".".join(map(str, torch.cuda.get_device_capability()))
        environment = {"LOGITCHECK_CUDA": "ON", "TORCH_CUDA_ARCH_LIST": architecture}
    shutil.rmtree(SITE, ignore_errors=True)
    install = ["install", "--no-build-isolation", "--no-deps", "--no-index", "--target", SITE, ROOT]
    return "build", python("-m", "pip", *install), environment


def tests(name, device, *paths):
    if device == "cpu":
        return name, python("-m", "pytest", "-q", *paths), {}
    workers = ["--numprocesses", max(1, min(12, os.cpu_count() - 2))] if find_spec("xdist") else []
    return name, python("-m", "pytest", "-q", "--cuda-only", "-m", "not pretrained", *workers, *paths), {}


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


def calls(device):
    sizes = [8192, 151936, 4096, 131072] if device == "cuda" else [16, 5000, 16, 500]
    flags = chain(*zip(("--rows", "--vocab-size", "--hidden-size", "--head-columns"), sizes, strict=True))
    return (
        "calls",
        python(ROOT / "benchmarks" / "calls.py", "--device", device, "--seconds", 0.05, *flags),
        {},
    )


def parts(device):
    """The most valuable first. The steps of an inner list run side by side."""
    is_card = device == "cuda"
    kernels = (
        [TESTS / "ops", TESTS / "dumps" / "test_difference.py"]
        if is_card
        else [SANITIZER_CASES, TESTS / "ops" / "test_build.py"]
    )
    others = [TESTS / "logits", TESTS / "distributed"] if is_card else []
    return {
        "kernels": [[tests("kernels", device, *kernels)]],
        "checks": [
            [tests("checks", device, TESTS / "model" / "test_on_a_card.py")],
            *[[tests("others", device, *others)]] * is_card,
        ],
        "timings": [
            [benchmark(device, SITE / "benchmark.json")],
            [calls(device)],
            [heads(device, SITE / "heads.json")],
        ],
        "sanitizers": [[sanitizer("memcheck"), sanitizer("racecheck")]] * is_card,
    }


def run_step(name, command, environment, deadline):
    print(f"{name} ...", flush=True)
    search_path = os.pathsep.join(filter(None, [str(SITE), os.environ.get("PYTHONPATH")]))
    start, environment = time.monotonic(), {**os.environ, **environment, "PYTHONPATH": search_path}
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    try:
        with subprocess.Popen(
            command, cwd=ROOT, env=environment, start_new_session=True, **streams
        ) as process:
            try:
                output = process.communicate(timeout=deadline - start)[0]
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
                output = f"{process.communicate()[0]}\nstopped: the part's time was up"
        passed = process.returncode == 0
    except OSError as error:
        passed, output = False, str(error)
    return {"passed": passed, "seconds": round(time.monotonic() - start), "output": output.strip()[-8000:]}


class Results:
    """One file for all parts, which is written again after each step."""

    def __init__(self, path, digest):
        self._path, self._lock = path, threading.Lock()
        held = json.loads(path.read_text()) if path.exists() else {}
        self._held = held if held.get("sources") == digest else {"sources": digest, "steps": {}}
        if shutil.which("git"):
            described = subprocess.run(
                ["git", "describe", "--always", "--dirty"], cwd=ROOT, capture_output=True, text=True
            )
            self._held["commit"] = described.stdout.strip()

    def run(self, step, deadline):
        name, figures = step[0], SITE / f"{step[0]}.json"
        figures.unlink(missing_ok=True)
        result = run_step(*step, deadline)
        with self._lock:
            self._held["steps"][name] = result | (
                {"figures": json.loads(figures.read_text())} if figures.exists() else {}
            )
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.write_text(json.dumps(self._held, indent=1) + "\n")
            is_shown = not result["passed"] or name in ("benchmark", "calls", "heads")
            print(result["output"] if is_shown else result["output"].rpartition("\n")[2])
            print(f"{name} {'passed' if result['passed'] else 'FAILED'} in {result['seconds']} s", flush=True)
        return result["passed"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "parts", nargs="*", help=f"of {', '.join(parts('cpu'))}; by default all, in that order"
    )
    parser.add_argument(
        "--device", choices=("cuda", "cpu"), default="cuda", help="cpu only exercises this script"
    )
    parser.add_argument("--output", type=Path, help="default: benchmarks/results/CARD.json, to commit")
    options = parser.parse_args()
    device, passed = options.device, True
    if unknown := set(options.parts) - set(parts("cpu")):
        parser.error(f"there is no part called {min(unknown)}")
    if device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no GPU here")
    if options.output is None and device == "cuda":
        card = torch.cuda.get_device_name().lower().replace(" ", "-")
        options.output = ROOT / "benchmarks" / "results" / f"{card}.json"
    options.output = options.output or SITE.parent / "result.json"

    digest = sources_digest(device)
    results = Results(options.output, digest)
    for name in options.parts or parts(device):
        deadline = time.monotonic() + SECONDS_A_PART
        if not (BUILT_FROM.exists() and BUILT_FROM.read_text() == digest):
            if not results.run(build(device), deadline):
                return 1
            BUILT_FROM.write_text(digest)
        for steps in parts(device)[name]:
            with ThreadPoolExecutor() as pool:
                passed &= all([*pool.map(results.run, steps, [deadline] * len(steps))])
    print(f"Written to {options.output}")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
