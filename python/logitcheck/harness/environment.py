"""The facts that a bug report or a benchmark should state."""

import platform
from importlib import metadata
from typing import Any

import torch

from logitcheck import __version__
from logitcheck.ops import build_info


def _installed_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def describe_environment() -> dict[str, Any]:
    return {
        "logitcheck": __version__,
        **{name: value for name, value in build_info().items() if name != "version"},
        "cpu_threads": torch.get_num_threads(),
        "gpus": [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())],
        "platform": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
        **{package: _installed_version(package) for package in ("numpy", "transformers", "matplotlib")},
    }
