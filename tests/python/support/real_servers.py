"""llama.cpp's and Ollama's own programs, on loopback ports, with SmolLM2 as their model."""

import os
import shutil
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager, suppress

from support.engine_classes import ENGINES, missing

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_ONE_THREAD = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}


def program(name):
    found = shutil.which(name, path=os.pathsep.join([*map(str, ENGINES.glob("*/bin")), os.environ["PATH"]]))
    return found or missing(f"{name} is not installed; .ci/run gets it from conda-forge")


def call(name, *arguments, **environment):
    """What the program printed."""
    done = subprocess.run(
        [program(name), *map(str, arguments)],
        env=os.environ | _ONE_THREAD | environment,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=600,
    )
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout + done.stderr


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def _running(command, health_url, environment):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(
        [*map(str, command)], env=os.environ | _ONE_THREAD | environment, **quiet
    ) as process:
        try:
            for _ in range(1200):
                assert process.poll() is None, f"{command} ended with status {process.returncode}"
                with suppress(OSError), direct.open(health_url, timeout=5):
                    break
                time.sleep(0.05)
            yield
        finally:
            process.terminate()


@contextmanager
def llama_server(model, *arguments):
    port = free_port()
    options = ["--host", "127.0.0.1", "--port", port, "--threads", 1, "--ctx-size", 1024, "--parallel", 2]
    command = [program("llama-server"), "--model", model, *options, "--no-warmup", *arguments]
    with _running(command, f"http://127.0.0.1:{port}/health", {}):
        yield f"http://127.0.0.1:{port}"


@contextmanager
def ollama(model, home):
    """It serves the GGUF file `model` as "smol", and keeps its files under `home`."""
    address = f"127.0.0.1:{free_port()}"
    environment = {
        "HOME": str(home),
        "OLLAMA_MODELS": str(home),
        "OLLAMA_HOST": address,
        "OLLAMA_NO_CLOUD": "1",
    }
    (home / "Modelfile").write_text(f"FROM {model}\nPARAMETER num_thread 1\n")
    with _running([program("ollama"), "serve"], f"http://{address}/api/version", environment):
        call("ollama", "create", "smol", "--file", home / "Modelfile", **environment)
        yield f"http://{address}"
