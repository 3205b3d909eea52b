"""The engines' own programs on a CPU, on loopback ports. tests/engines/install.sh installs them."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
import urllib.request
from contextlib import contextmanager, suppress

from support.engine_classes import ENGINES, missing

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_ONE_THREAD = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
_SHARED = _ONE_THREAD | {
    "GLOO_SOCKET_IFNAME": "lo",
    "DO_NOT_TRACK": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "PYTHONDONTWRITEBYTECODE": "",  # compiling their modules is half of each process's start
}
_START_SECONDS = 300

# The variables must be set before the engine is imported.
ENVIRONMENTS = {
    "vllm": _SHARED
    | {
        "VLLM_TARGET_DEVICE": "cpu",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "VLLM_HOST_IP": "127.0.0.1",
    },
    "sglang": _SHARED | {"SGLANG_USE_CPU_ENGINE": "1", "SGLANG_HOST_IP": "127.0.0.1"},
}
# The keywords of `vllm.LLM` and `sglang.Engine`, which are also their servers' flags.
OPTIONS = {
    "vllm": {
        "enforce_eager": True,
        "max_model_len": 512,
        "max_num_seqs": 8,
        "kv_cache_memory_bytes": 200_000_000,
        "gpu_memory_utilization": 0.1,
    },
    "sglang": {
        "device": "cpu",
        "attention_backend": "torch_native",
        "sampling_backend": "pytorch",
        "disable_overlap_schedule": True,
        "sleep_on_idle": True,  # or it keeps a core busy
        "grammar_backend": "none",
        "max_total_tokens": 4096,
        "context_length": 512,
    },
}


def python_of(engine):
    """The interpreter of vLLM's or SGLang's own environment."""
    if not (ENGINES / engine / "recipe").exists():
        missing(f"{engine} is not installed; tests/engines/install.sh does that")
    return ENGINES / engine / "bin" / "python"


def program(name):
    found = shutil.which(name, path=os.pathsep.join([*map(str, ENGINES.glob("*/bin")), os.environ["PATH"]]))
    return found or missing(f"{name} is not installed; tests/engines/install.sh does that")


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
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(
            [*map(str, command)],
            env=os.environ | _ONE_THREAD | environment,
            stdout=log,
            stderr=log,
            start_new_session=True,  # so that its workers can be ended with it
        ) as process,
    ):
        try:
            deadline = time.monotonic() + _START_SECONDS
            while True:
                with suppress(OSError), direct.open(health_url, timeout=60):
                    break
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise AssertionError(f"{command} did not start:\n{log.read()[-6000:]}")
                time.sleep(0.05)
            yield
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@contextmanager
def _python_server(engine, arguments, options, health_path):
    port = free_port()
    command = [python_of(engine), *arguments, "--host", "127.0.0.1", "--port", port]
    for name, value in (OPTIONS[engine] | options).items():
        command += [f"--{name.replace('_', '-')}", *[value] * (value is not True)]
    with _running(command, f"http://127.0.0.1:{port}{health_path}", ENVIRONMENTS[engine]):
        yield f"http://127.0.0.1:{port}"


def vllm_server(model, **options):
    return _python_server("vllm", ["-m", "vllm.entrypoints.cli.main", "serve", model], options, "/health")


def sglang_server(model, **options):
    arguments = ["-m", "sglang.launch_server", "--model-path", model, "--skip-server-warmup"]
    return _python_server("sglang", arguments, options, "/model_info")


@contextmanager
def llama_server(model, *arguments):
    port = free_port()
    options = ["--host", "127.0.0.1", "--port", port, "--threads", 1, "--ctx-size", 1024, "--parallel", 2]
    command = [program("llama-server"), "--model", model, *options, "--no-warmup", *arguments]
    with _running(command, f"http://127.0.0.1:{port}/health", {}):
        yield f"http://127.0.0.1:{port}"


@contextmanager
def ollama(model, home, *lines):
    """It serves the GGUF file `model` as "smol", with `lines` in its Modelfile and its files in `home`."""
    address = f"127.0.0.1:{free_port()}"
    environment = {
        "HOME": str(home),
        "OLLAMA_MODELS": str(home),
        "OLLAMA_HOST": address,
        "OLLAMA_NO_CLOUD": "1",
    }
    (home / "Modelfile").write_text("\n".join([f"FROM {model}", "PARAMETER num_thread 1", *lines, ""]))
    with _running([program("ollama"), "serve"], f"http://{address}/api/version", environment):
        call("ollama", "create", "smol", "--file", home / "Modelfile", **environment)
        yield f"http://{address}"
