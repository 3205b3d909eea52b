"""Other packages' own functions for a workload, where they are installed and can run."""

import os
from importlib.metadata import version
from importlib.util import find_spec

import torch
from torch import Tensor

from workloads import Job, Workload

DISTRIBUTIONS = {"trl": "trl", "liger_kernel": "liger_kernel", "quack": "quack-kernels"}


def versions() -> dict[str, str]:
    return {name: version(name) for module, name in DISTRIBUTIONS.items() if find_spec(module)}


def peer_jobs(workload: Workload, device: str) -> dict[str, Job]:
    jobs = {"TRL": _trl(workload) if find_spec("trl") else None}
    # Triton's interpreter is far too slow to time, but shows that the calls still work.
    has_triton = device == "cuda" or os.environ.get("TRITON_INTERPRET") == "1"
    jobs["Liger"] = _liger(workload) if has_triton and find_spec("liger_kernel") else None
    jobs["QuACK"] = _quack(workload) if device == "cuda" and find_spec("quack") else None
    return {name: job for name, job in jobs.items() if job is not None}


def _trl(workload: Workload) -> Job | None:
    from trl.trainer import utils

    if workload.key == "backward":
        return lambda logits: (utils.entropy_from_logits(logits),)
    if workload.key == "kl":
        from trl.experimental.gkd import GKDTrainer

        # With beta = 0 its JSD is KL(teacher || student). In bfloat16 that would be noise.
        loss = GKDTrainer.generalized_jsd_loss
        return lambda p, q: (loss(q.float(), p.float(), beta=0, reduction="none").sum(-1),)
    if workload.key != "stats":
        return None
    # Newer versions do both in one kernel.
    return getattr(
        utils,
        "selective_log_softmax_and_entropy",
        lambda logits, ids: (utils.selective_log_softmax(logits, ids), utils.entropy_from_logits(logits)),
    )


def _liger(workload: Workload) -> Job | None:
    """Liger has no entropy, so its statistics are less work than the others'. Its KL takes logprobs."""
    from liger_kernel.transformers.functional import liger_cross_entropy, liger_kl_div

    def kl(p: Tensor, q: Tensor) -> tuple[Tensor, ...]:
        logprobs = [side.log_softmax(-1, dtype=torch.float32) for side in (q, p)]
        return (liger_kl_div(*logprobs, reduction="none", log_target=True).sum(-1),)

    if workload.key == "stats":
        return lambda logits, targets: (-liger_cross_entropy(logits, targets, reduction="none"),)
    return kl if workload.key == "kl" else None


def _quack(workload: Workload) -> Job | None:
    """QuACK has no entropy either."""
    from quack.cross_entropy import cross_entropy_fwd

    return (
        (lambda logits, targets: (-cross_entropy_fwd(logits, targets),)) if workload.key == "stats" else None
    )
