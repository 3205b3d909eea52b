"""Liger-Kernel's test helpers and its distillation loss."""

from collections.abc import Iterator

import torch
from torch import Tensor

from logitcheck import ops
from logitcheck.compat._conventions import narrowed
from logitcheck.logits import losses
from logitcheck.ops.arguments import FLOAT_DTYPES

__all__ = ["LigerFusedLinearJSD", "assert_verbose_allclose", "get_logprobs", "get_topk"]

_CHUNK_ELEMENTS = 1 << 20


class LigerFusedLinearJSD(torch.nn.Module):
    """The float32 mean of `lc.js_divergence(teacher, student, jsd_beta)` between two LM heads.

    Rows labelled `ignore_index` are never multiplied, and the teacher gets no gradient. Gradients are summed
    in float32, whatever `accum_dtype` is.

    Examples:
        >>> student, teacher = (torch.ones(3, 1), torch.eye(2, 1)), (torch.ones(3, 5), torch.zeros(2, 5))
        >>> LigerFusedLinearJSD()(*student, *teacher, None)
        tensor(0.0285)
    """

    def __init__(
        self,
        jsd_beta: float = 0.5,
        ignore_index: int = -100,
        temperature: float = 1.0,
        accum_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.jsd_beta, self.ignore_index = jsd_beta, ignore_index
        self.temperature, self.accum_dtype = temperature, accum_dtype

    def forward(
        self,
        student_input: Tensor,
        student_weight: Tensor,
        teacher_input: Tensor,
        teacher_weight: Tensor,
        shift_labels: Tensor | None,
    ) -> Tensor:
        mask = None if shift_labels is None else shift_labels != self.ignore_index
        teacher = narrowed(teacher_input.detach()), narrowed(teacher_weight.detach())
        p = ops.Logits.from_hidden(*teacher, temperature=self.temperature)
        q = ops.Logits.from_hidden(
            narrowed(student_input), narrowed(student_weight), mask=mask, temperature=self.temperature
        )
        rows = losses.js_divergence(p, q, self.jsd_beta)
        return rows.sum() / (max(rows.numel(), 1) if mask is None else mask.sum().clamp(min=1))


@torch.no_grad()
def get_logprobs(tensor: Tensor) -> Tensor:
    """The float32 log-softmax over the last axis.

    Examples:
        >>> get_logprobs(torch.zeros(2, dtype=torch.bfloat16))
        tensor([-0.6931, -0.6931])
    """
    return ops.log_softmax(tensor if tensor.dtype in FLOAT_DTYPES else tensor.float())


@torch.no_grad()
def get_topk(tensor: Tensor, k: int = 20) -> torch.return_types.topk:
    """The `k` largest values of each row, as they are, and their ids.

    What the kernels do not rank goes to `torch.topk`: other dtypes, and a tensor with NaN or +inf in it.

    Examples:
        >>> get_topk(torch.tensor([1.0, 3.0, 2.0]), 2).indices
        tensor([1, 2])
    """
    if tensor.dtype in FLOAT_DTYPES:
        stats = ops.token_stats(tensor, top_k=k)
        if stats.top_ids is not None and not stats.logsumexp.isnan().any():
            return torch.return_types.topk((tensor.gather(-1, stats.top_ids), stats.top_ids))
    return torch.topk(tensor, k)


@torch.no_grad()
def assert_verbose_allclose(
    tensor1: Tensor,
    tensor2: Tensor,
    rtol: float = 1e-05,
    atol: float = 1e-08,
    max_print: int = 5,
    extra_info: str = "",
) -> None:
    """Raise unless `|tensor1 - tensor2| <= atol + rtol * |tensor2|` everywhere.

    NaN matches NaN and an infinity matches itself, as Liger has it; `assert_logits_close` fails on both.

    Examples:
        >>> assert_verbose_allclose(torch.tensor([1.0, 2.0]), torch.tensor([1.0, 2.5]))
        Traceback (most recent call last):
        AssertionError: mismatched elements: 1
        at (1,): tensor1 has 2.0, tensor2 has 2.5
    """
    __tracebackhide__ = True
    if not (rtol >= 0 and atol >= 0):
        raise ValueError(f"rtol and atol must be 0 or more, not {rtol} and {atol}")
    if tensor1.shape != tensor2.shape:
        raise AssertionError(
            f"{extra_info}the shapes differ: {list(tensor1.shape)} and {list(tensor2.shape)}"
        )
    dtype = torch.promote_types(tensor1.dtype, tensor2.dtype)
    count, start, lines = 0, 0, list[str]()
    for first, second in zip(_flat_chunks(tensor1), _flat_chunks(tensor2), strict=True):
        places = _mismatches(first.to(dtype), second.to(dtype), rtol, atol).nonzero()[:, 0]
        for place in places[: max(max_print - len(lines), 0)]:
            index = tuple(int(i) for i in torch.unravel_index(start + place, tensor1.shape))
            lines.append(f"at {index}: tensor1 has {first[place].item()}, tensor2 has {second[place].item()}")
        count, start = count + len(places), start + len(first)
    if count:
        left_out = [f"... and {count - len(lines)} more"] if count > len(lines) else []
        raise AssertionError("\n".join([f"{extra_info}mismatched elements: {count}", *lines, *left_out]))


def _mismatches(first: Tensor, second: Tensor, rtol: float, atol: float) -> Tensor:
    apart = (first - second).abs() > atol + rtol * second.abs()
    for is_special in (torch.isnan, torch.isposinf, torch.isneginf):
        apart |= is_special(first) != is_special(second)
    return apart


def _flat_chunks(tensor: Tensor) -> Iterator[Tensor]:
    """Bounded pieces in row-major order, so that no temporary is as large as the logits."""
    if tensor.numel() <= _CHUNK_ELEMENTS:
        yield tensor.reshape(-1)
    elif len(tensor) == 1:
        yield from _flat_chunks(tensor[0])
    else:
        for piece in tensor.split(max(_CHUNK_ELEMENTS * len(tensor) // tensor.numel(), 1)):
            yield from _flat_chunks(piece)
