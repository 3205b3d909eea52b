"""Runs clang-tidy on every C++ and CUDA source of a build directory, or on those that are named."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

# Version 22 is the first that parses CUDA 13.
CLANG_TIDY = shutil.which("clang-tidy-22") or "clang-tidy"
TESTS = Path(__file__).resolve().parent
ROOT = TESTS.parent
# It is compiled on the user's machine, so no build directory lists it.
TRACER = ROOT / "python/logitcheck/runners/frameworks/llama_cpp_tracer.cpp"


def clang_flags(entry):
    """What clang needs of a g++ or nvcc command. The rest of nvcc's flags would confuse it."""
    words = shlex.split(entry["command"])
    flags = ["-std=c++17", "-w"]
    for word, following in zip(words, [*words[1:], ""], strict=True):
        if word.startswith(("-I", "-D", "-m")):
            flags.append(word)
        elif word == "-isystem":
            flags += [word, following]
    if entry["file"].endswith(".cu"):
        toolkit = Path(next(word for word in words if word.endswith("nvcc"))).resolve().parent.parent
        flags += ["-xcuda", "--cuda-device-only", "--cuda-gpu-arch=sm_90", f"--cuda-path={toolkit}"]
        flags += ["-isystem", str(toolkit / "include" / "cccl")]
    if Path(entry["file"]).is_relative_to(TESTS):
        # Following every path through GoogleTest's macros takes minutes a file.
        flags += ["-Xclang", "-analyzer-config", "-Xclang", "mode=shallow,max-nodes=10000"]
    return flags


def sources(build, named):
    """A source that is compiled once per instruction set is checked once for each."""
    jobs = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        path = Path(entry["file"])
        if path.is_relative_to(build) or (named and path not in named):
            continue
        flags = clang_flags(entry)
        jobs[(path, *(flag for flag in flags if flag.startswith("-m")))] = [str(path), "--", *flags]
    if (not named or TRACER in named) and (headers := ROOT / "build/engines/llama.cpp/include").exists():
        jobs[(TRACER,)] = [str(TRACER), "--", "-std=c++17", "-w", "-isystem", str(headers)]
    return list(jobs.values())


def check(arguments):
    done = subprocess.run([CLANG_TIDY, "--quiet", *arguments], capture_output=True, text=True)
    if done.returncode != 0:
        print(done.stdout or done.stderr, flush=True)
    return done.returncode == 0


def main():
    jobs = sources(Path(sys.argv[1]).resolve(), [Path(name).resolve() for name in sys.argv[2:]])
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        failures = sum(not passed for passed in pool.map(check, jobs))
    print(f"clang-tidy: {failures} of {len(jobs)} translation units have findings")
    return 1 if failures or not jobs else 0


if __name__ == "__main__":
    sys.exit(main())
