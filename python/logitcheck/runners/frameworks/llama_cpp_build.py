"""Building the tracer against the user's own libllama, once for each library."""

import hashlib
import os
import shutil
import subprocess
from pathlib import Path

from logitcheck.errors import InputError, reason
from logitcheck.formats.atomic import atomic_path
from logitcheck.report.text import printable

_SOURCE = Path(__file__).with_name("llama_cpp_tracer.cpp")


def find_library(given: str | os.PathLike[str] | None) -> Path:
    """`given` is the library, or a folder that llama.cpp is installed or built in."""
    start = given or shutil.which("llama-server")
    if start is None:
        raise InputError("llama-server is not on the PATH; give library=, the libllama of your llama.cpp")
    start = Path(start).resolve()
    if start.is_file() and start.name.startswith("libllama"):
        return start
    base = start.parent if start.is_file() else start
    folders = (
        one / sub
        for one in (base, base.parent)
        for sub in ("", "lib", "lib64", "bin", "build/bin", "lib/x86_64-linux-gnu", "lib/aarch64-linux-gnu")
    )
    for library in (folder / name for folder in folders for name in ("libllama.so", "libllama.dylib")):
        if library.exists():
            return library
    raise InputError(
        f"{start}: there is no shared libllama here; build llama.cpp with BUILD_SHARED_LIBS=ON, "
        "or give library="
    )


def built_tracer(library: Path) -> Path:
    headers = [_folder_of(name, library) for name in ("llama.h", "ggml-backend.h")]
    identity = f"{library.resolve()} {library.stat().st_mtime_ns} {headers}".encode() + _SOURCE.read_bytes()
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "logitcheck")
    tracer = cache / f"llama-tracer-{hashlib.sha256(identity).hexdigest()[:16]}.so"
    if tracer.exists():
        return tracer
    if (compiler := shutil.which(name := os.environ.get("CXX") or "c++")) is None:
        raise InputError(
            f"the tracer for llama.cpp needs a C++ compiler, and there is no {name}; install one, or set CXX"
        )
    flags = ["-std=c++17", "-O1", "-shared", "-fPIC", f"-I{headers[0]}", f"-I{headers[1]}"]
    links = [f"-L{library.parent}", f"-Wl,-rpath,{library.parent}", "-lllama", "-lggml", "-lggml-base"]
    try:
        with atomic_path(tracer) as temporary:
            done = subprocess.run(
                [compiler, *flags, _SOURCE, "-o", temporary, *links],
                capture_output=True,
                text=True,
                errors="replace",
            )
            if done.returncode:
                first = next((line for line in done.stderr.splitlines() if "error" in line), done.stderr)
                raise InputError(
                    f"the tracer does not build against {library}, which may be too old: "
                    f"{printable(first, 300)}"
                )
    except OSError as error:
        raise InputError(f"cannot keep the tracer in {cache}: {reason(error)}; set XDG_CACHE_HOME") from error
    return tracer


def _folder_of(header: str, library: Path) -> Path:
    for folder in (one / sub for one in library.parents[:3] for sub in ("include", "ggml/include")):
        if (folder / header).exists():
            return folder
    raise InputError(
        f"{header} is not beside {library}; install llama.cpp with its headers, "
        "or use a build in its source tree"
    )
