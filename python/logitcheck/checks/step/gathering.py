"""Bringing every rank's file to the first, for a job whose machines share no disk."""

from pathlib import Path

import torch
import torch.distributed as dist

from logitcheck.checks.step.job import Job
from logitcheck.ops.collectives import device_of
from logitcheck.traces.store import write_tensor
from logitcheck.traces.trace import rank_file

_BYTES_AT_ONCE = 64 << 20


def gather_files(job: Job, folder: Path) -> None:
    """Files are numbered by a rank's place in the job."""
    first, *others = job.ranks
    device = device_of(job.group or dist.group.WORLD) if others else "cpu"  # type: ignore[arg-type]
    if job.rank != first:
        path = rank_file(folder, job.ranks.index(job.rank))
        contents = torch.from_file(str(path), size=path.stat().st_size, dtype=torch.uint8, device="cpu")
        dist.send(torch.tensor([len(contents)], device=device), first, job.group)
        for chunk in contents.split(_BYTES_AT_ONCE):
            dist.send(chunk.to(device), first, job.group)
        return
    for number, rank in enumerate(others, 1):
        dist.recv(size := torch.zeros(1, dtype=torch.int64, device=device), rank, job.group)
        with rank_file(folder, number).open("wb") as file:
            for start in range(0, int(size), _BYTES_AT_ONCE):
                chunk = torch.empty(min(_BYTES_AT_ONCE, int(size) - start), dtype=torch.uint8, device=device)
                dist.recv(chunk, rank, job.group)
                write_tensor(file, chunk)
