"""Starting gloo ranks on this machine."""

import os
import tempfile
from collections.abc import Callable

import torch
import torch.distributed as dist


def on_ranks(ranks: int, work: Callable[[], None]) -> None:
    """They are forked, so this process must not have run a backward pass."""
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(_rank, (ranks, folder, work), ranks, start_method="fork")


def _rank(rank: int, ranks: int, folder: str, work: Callable[[], None]) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=ranks)
    work()
    dist.destroy_process_group()
