"""Loads the compiled module, and tells torch the shapes that its operators return."""

import os
from collections.abc import Callable
from importlib import import_module
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor

from logitcheck import __version__
from logitcheck.errors import SetupError

if torch.__version__ < "2.10.0.dev0":
    raise SetupError(
        f"torch {torch.__version__} is too old for logitcheck: pip install --upgrade 'torch>=2.10'"
    )

if TYPE_CHECKING:
    from logitcheck import _C as module
else:
    # After torch, whose libraries the module needs and does not search for.
    try:
        module = import_module("logitcheck._C")
    except ModuleNotFoundError as error:
        raise SetupError("logitcheck is not built for this Python: pip install its source folder") from error

if isa := os.environ.get("LOGITCHECK_CPU_ISA"):
    if isa not in (available := module.available_cpu_isas()):
        raise SetupError(
            f"LOGITCHECK_CPU_ISA is {isa!r}; on this machine set it to one of {', '.join(available)}"
        )
    module.set_cpu_isa(isa)

operators: Any = torch.ops.logitcheck
library = torch.library.Library("logitcheck", "FRAGMENT")


def build_info() -> dict[str, Any]:
    """How this copy of logitcheck was built, and which CPU instruction set it uses.

    Returns:
        A dict of `version`, `torch` (the version in use), `compiler`, `cpu_isa`, `cpu_isas_available`,
        `cuda_archs` and `cuda_toolkit`. The last two are empty and None in a build without CUDA.

    Examples:
        >>> info = lc.build_info()
        >>> info["cpu_isa"] in info["cpu_isas_available"]
        True
    """
    return {
        "version": __version__,
        "torch": str(torch.__version__),
        "compiler": module.COMPILER,
        "cpu_isa": module.cpu_isa(),
        "cpu_isas_available": module.available_cpu_isas(),
        "cuda_archs": module.CUDA_ARCHS.split(),
        "cuda_toolkit": module.CUDA_VERSION,
    }


def raise_typed(error: RuntimeError) -> NoReturn:
    """torch's stable interface reports a failed allocation as any other error, but callers catch its type."""
    if "logitcheck: out of memory" in str(error):
        raise torch.OutOfMemoryError(str(error)) from None
    raise error


def describe(name: str, fake: Callable[..., Any]) -> None:
    """Register an operator's shapes. Operators record no gradient; autograd.py builds those from them."""
    torch.library.register_fake(f"logitcheck::{name}", fake, lib=library)
    library.impl(name, torch.library.fallthrough_kernel, "Autograd")


def stored_words(sides: int, ids: Tensor | None, k: int) -> int:
    """The int64 words of a row's record, with its candidates and the logits at its ids."""
    words = module.RECORD_WORDS if sides == 1 else module.PAIR_RECORD_WORDS
    return words + sides * (k + (0 if ids is None else ids.shape[-1]))


def _reduction_results(
    like: Tensor,
    leading: tuple[int, ...],
    ids: Tensor | None,
    k: int,
    rank: bool,
    finish: bool,
    pair_stats: bool | None = None,
) -> list[Tensor]:
    def empty(dtype: torch.dtype, *width: int) -> Tensor:
        return like.new_empty((*leading, *width), dtype=dtype)

    sides = 1 if pair_stats is None else 2
    if not finish:
        return [empty(torch.int64, stored_words(sides, ids, k))]
    results = [empty(torch.int64, stored_words(sides, None, 0))]
    if sides == 2:
        results.append(empty(torch.float32))
    for _ in range(0 if pair_stats is False else sides):
        results += [empty(torch.float32), empty(torch.float32)]
        results += [] if ids is None else [empty(torch.float32, *ids.shape[len(leading) :])]
        results += [empty(torch.int64)] if rank else []
        results += [empty(torch.float32, k), empty(torch.int64, k)] if k > 0 else []
    return results


def _describe_reductions(name: str, first_row_axis: int) -> None:
    def single(first: Tensor, *arguments: Any) -> list[Tensor]:
        return _reduction_results(first, first.shape[first_row_axis:-1], *arguments[-4:])

    def pair(first: Tensor, *arguments: Any) -> list[Tensor]:
        ids, k, rank, stats, finish = arguments[-5:]
        return _reduction_results(first, first.shape[first_row_axis:-1], ids, k, rank, finish, stats)

    def with_ranges(first: Tensor, *arguments: Any) -> list[Tensor]:
        ranges, finish = arguments[-2:]
        results = single(first, *arguments[:-2], finish)
        *leading, words = results[0].shape
        if not finish:
            return [results[0].new_empty((*leading, words + ranges))]
        return [*results, results[1].new_empty((*leading, ranges))] if ranges > 0 else results

    describe(name, single)
    describe(f"{name}_pair", pair)
    describe(f"{name}_ranges", with_ranges)


def _plain_results(logits: Tensor, ids: Tensor | None, k: int, rank: bool) -> list[Tensor]:
    return _reduction_results(logits, logits.shape[:-1], ids, k, rank, True)[1:]


def _comparison_results(p: Tensor, *arguments: Any) -> list[Tensor]:
    ids, k, rank, stored, _ = arguments[-5:]
    across = [p.new_empty((*p.shape[:-1], width), dtype=torch.float32) for width in (k, k, 9 + 6 * stored)]
    return [*_reduction_results(p, p.shape[:-1], ids, k, rank, True, True), *across]


_describe_reductions("scan", first_row_axis=0)
_describe_reductions("merge", first_row_axis=1)
describe("scan_plain", _plain_results)
describe("compare_pair", _comparison_results)
for _name in ("log_softmax_into", "stats_gradient_into", "kl_gradient_into"):
    describe(_name, lambda *_: None)
describe("row_sum", lambda values: values.new_empty(values.shape[:-1], dtype=torch.float64))
