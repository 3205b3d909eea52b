"""Other packages' own functions for a workload, where they are installed."""

from importlib.metadata import version
from importlib.util import find_spec

from workloads import Job, Workload

PACKAGES = ("trl", "liger_kernel")


def versions() -> dict[str, str]:
    return {name: version(name) for name in PACKAGES if find_spec(name)}


def peer_jobs(workload: Workload, device: str) -> dict[str, Job]:
    jobs = {"TRL": _trl(workload) if find_spec("trl") else None}
    jobs["Liger"] = _liger(workload) if device == "cuda" and find_spec("liger_kernel") else None
    return {name: job for name, job in jobs.items() if job is not None}


def _trl(workload: Workload) -> Job | None:
    from trl.trainer import utils

    if workload.key == "backward":
        return lambda logits: (utils.entropy_from_logits(logits),)
    if workload.key != "stats":
        return None
    # Newer versions do both in one kernel.
    return getattr(
        utils,
        "selective_log_softmax_and_entropy",
        lambda logits, ids: (utils.selective_log_softmax(logits, ids), utils.entropy_from_logits(logits)),
    )


def _liger(workload: Workload) -> Job | None:
    """Liger has no entropy, so this is less work than the others do."""
    from liger_kernel.transformers.functional import liger_cross_entropy

    if workload.key != "stats":
        return None
    return lambda logits, targets: (-liger_cross_entropy(logits, targets, reduction="none"),)
