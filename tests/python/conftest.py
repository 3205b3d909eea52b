import importlib.util
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--emulated-module",
        metavar="DIR",
        help="run the small operator tests with the module in DIR, whose kernels run on the PTX executor",
    )
    parser.addoption("--cuda-only", action="store_true", help="run only the tests that use a GPU")


def pytest_configure(config):
    import torch

    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(min(2, torch.get_num_threads()))
    if directory := config.getoption("--emulated-module"):
        (path,) = Path(directory).glob("_C*.so")
        spec = importlib.util.spec_from_file_location("logitcheck._C", path)
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[spec.name])


def _has_gpu():
    import torch

    return torch.cuda.is_available()


def _backend_names(config):
    from logitcheck.ops.native import module

    if config.getoption("--emulated-module"):
        return ["executor"]
    return module.available_cpu_isas() + ["cuda"] * _has_gpu()


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        metafunc.parametrize("device", ["cpu"] + ["cuda"] * _has_gpu())
    if "backend" in metafunc.fixturenames:
        metafunc.parametrize("backend", _backend_names(metafunc.config), indirect=True)


def pytest_make_parametrize_id(val, argname):
    """A file's bytes may hold the time, as gzip's do, and xdist's workers must agree on every id."""
    return argname if isinstance(val, bytes) else None


def pytest_collection_modifyitems(config, items):
    def runs_on(item, name):
        parameters = getattr(item, "callspec", None) and item.callspec.params
        return bool(parameters) and name in (parameters.get("device"), parameters.get("backend"))

    def is_wanted(item):
        if item.get_closest_marker("gpu"):
            return _has_gpu() and not config.getoption("--emulated-module")
        if config.getoption("--emulated-module"):
            return runs_on(item, "executor") and not item.get_closest_marker("large")
        return runs_on(item, "cuda") or not config.getoption("--cuda-only")

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    # The real engines take longest, so a worker starts on them at once.
    items[:] = sorted(filter(is_wanted, items), key=lambda item: item.path.name != "test_engines.py")


class Backend:
    """A CPU instruction set, a GPU, or the CUDA kernels on the executor. Call it to place a tensor."""

    def __init__(self, name):
        self.name = name
        self.device = "cuda" if name == "cuda" else "cpu"
        self.runs_cuda_kernels = name in ("cuda", "executor")

    def __call__(self, tensor):
        return tensor.to(self.device)

    def __repr__(self):
        return self.name


@pytest.fixture
def backend(request):
    from logitcheck.ops.native import module

    chosen, before = Backend(request.param), module.cpu_isa()
    if not chosen.runs_cuda_kernels:
        module.set_cpu_isa(chosen.name)
    yield chosen
    module.set_cpu_isa(before)


@pytest.fixture
def one_rank(tmp_path, monkeypatch):
    """A default process group. It is also the tensor-parallel group of a stand-in for Megatron."""
    import torch.distributed as dist

    state = SimpleNamespace(get_tensor_model_parallel_group=lambda: dist.group.WORLD)
    core = SimpleNamespace(parallel_state=state)
    monkeypatch.setitem(sys.modules, "megatron.core", core)
    monkeypatch.setitem(sys.modules, "megatron.core.parallel_state", state)
    dist.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    yield dist.group.WORLD
    dist.destroy_process_group()
