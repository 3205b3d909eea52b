"""Runs test bodies on the ranks of a real process group. One pool of four processes serves all tests."""

import atexit
import contextlib
import functools
import importlib.util
import inspect
import multiprocessing
import multiprocessing.connection
import os
import sys
import tempfile
import traceback
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

WORKERS = 4
_TIMEOUT = timedelta(seconds=150)  # generous, for ranks that compile on a busy machine
_COLLECTIVES = ("all_", "barrier", "broadcast", "gather", "reduce_scatter", "scatter", "send", "isend")


def on_ranks(*sizes, nccl_only=False):
    """Makes a test of `body(group, ...)`, which each rank of a group of each size runs.

    With a `device` of "cuda" the group is NCCL if each rank can have a GPU. Otherwise the ranks share one
    through gloo, or with `nccl_only` the test is skipped.
    """

    def decorate(body):
        def test(ranks, **arguments):
            if nccl_only and arguments.get("device") == "cuda" and ranks > torch.cuda.device_count():
                pytest.skip(f"needs {ranks} GPUs")
            _run((inspect.getfile(body), body.__name__, ranks, arguments))

        group, *others = inspect.signature(body).parameters.values()
        test.__signature__ = inspect.Signature([group.replace(name="ranks"), *others])
        test.body = body
        return pytest.mark.parametrize("ranks", sizes)(test)

    return decorate


def grid(device):
    """On four ranks: this one's column and row of [[0, 1], [2, 3]]."""
    return own_group(((0, 2), (1, 3)), device), own_group(((0, 1), (2, 3)), device)


def own_part(tensor, widths, group, axis=-1):
    return tensor.split(list(widths), axis)[dist.get_rank(group)]


def assert_same_on_all_ranks(group, *values):
    """Tensors are compared by their bits."""
    own = [each.detach().cpu().numpy().tobytes() if torch.is_tensor(each) else each for each in values]
    everyone = [None] * dist.get_world_size(group)
    dist.all_gather_object(everyone, own, group=group)
    assert all(each == own for each in everyone), "the ranks disagree"


@contextlib.contextmanager
def collectives():
    """Yields a list that gains, for each collective, the bytes that this rank gave it."""
    sent = []

    def counted(function):
        def call(*arguments, **options):
            tensors = [argument for argument in arguments if torch.is_tensor(argument)]
            sent.append(tensors[-1].nbytes if tensors else None)
            return function(*arguments, **options)

        return call

    names = [name for name in dir(dist) if name.startswith(_COLLECTIVES) and callable(getattr(dist, name))]
    with mock.patch.multiple(dist, **{name: counted(getattr(dist, name)) for name in names}):
        yield sent


class _Pool:
    def __init__(self):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(
            ["torch._dynamo", "torch.distributed.tensor", "logitcheck.ops", "pytest"]
        )
        self.folder = tempfile.TemporaryDirectory()
        self.pipes, self.processes = [], []
        for rank in range(WORKERS):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(rank, self.folder.name, theirs), daemon=True)
            process.start()
            theirs.close()
            self.pipes.append(ours)
            self.processes.append(process)
        atexit.register(self.close)

    def run(self, task):
        """The first failure, or None."""
        for pipe in self.pipes:
            pipe.send(task)
        waiting = list(self.pipes)
        while waiting:
            ready = multiprocessing.connection.wait(waiting, 1.2 * _TIMEOUT.total_seconds())
            if not ready:
                return f"ranks {[self.pipes.index(pipe) for pipe in waiting]} did not finish"
            waiting.remove(ready[0])
            try:
                failure = ready[0].recv()
            except (EOFError, ConnectionError):
                failure = "the process died"
            if failure:
                return f"rank {self.pipes.index(ready[0])}: {failure}"
        return None

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.folder.cleanup()


_pool = functools.cache(_Pool)


def _run(task):
    failure = "interrupted"
    try:
        failure = _pool().run(task)
    finally:
        if failure:
            # The other ranks may be inside a collective that will never end.
            _pool().close()
            _pool.cache_clear()
    if failure:
        pytest.fail(failure, pytrace=False)


def _serve(rank, folder, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    store = dist.FileStore(os.path.join(folder, "store"), WORKERS)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=WORKERS, timeout=_TIMEOUT)
    while True:
        path, name, ranks, arguments = pipe.recv()
        try:
            group = own_group((tuple(range(ranks)),), arguments.get("device", "cpu"))
            if group is not None:
                getattr(_module_at(path), name).body(group, **arguments)
            pipe.send(None)
        except BaseException:  # pytest's own failures are not Exceptions
            pipe.send(traceback.format_exc())


@functools.cache
def _module_at(path):
    spec = importlib.util.spec_from_file_location(os.path.basename(path).removesuffix(".py"), path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@functools.cache
def own_group(parts, device):
    """All four ranks must ask for the same parts. Gives None to a rank that is in none of them."""
    backend = "gloo"
    if device == "cuda":
        torch.cuda.set_device(dist.get_rank() % torch.cuda.device_count())
        backend = "nccl" if max(map(max, parts)) < torch.cuda.device_count() else "gloo"
    groups = {part: dist.new_group(list(part), timeout=_TIMEOUT, backend=backend) for part in parts}
    return next((group for part, group in groups.items() if dist.get_rank() in part), None)
