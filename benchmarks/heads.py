"""Times exact KL and JS between two LM heads, forward and backward, beside TRL's and Liger's own."""

import argparse
import json
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import logitcheck as lc
from measuring import MIB, hardware, peak_bytes, reuse_freed_memory, seconds_in_turns
from peers import versions
from presenting import OURS

BETAS = {"KL": 0.0, "JS": 0.5}
CHECKED_ROWS = 8

# From beta, the student's hidden states and weight, and the teacher's, to the mean over the rows.
Loss = Callable[[float, Tensor, Tensor, Tensor, Tensor], Tensor]


def ours(beta: float, *heads: Tensor) -> Tensor:
    student, teacher = lc.Logits.from_hidden(*heads[:2]), lc.Logits.from_hidden(*heads[2:])
    return lc.js_divergence(teacher, student, beta).mean()


def trl(beta: float, *heads: Tensor) -> Tensor:
    from trl.kernels.chunked_divergence import ChunkedDivergenceFunction

    return ChunkedDivergenceFunction.apply(*heads[:2], None, *heads[2:], None, beta)[0].mean()


def liger(beta: float, *heads: Tensor) -> Tensor:
    from liger_kernel.chunked_loss import LigerFusedLinearJSDLoss

    loss = LigerFusedLinearJSDLoss(0.0, 1.0, beta, compiled=heads[0].is_cuda, chunk_size=256)
    return loss(*heads, heads[0].new_zeros(len(heads[0]), dtype=torch.int64))


def plain(beta: float, *heads: Tensor) -> Tensor:
    logq, logp = ((heads[i] @ heads[i + 1].T).log_softmax(-1) for i in (0, 2))
    p, q = logp.exp(), logq.exp()
    if beta == 0:
        return (p * (logp - logq)).sum(-1).mean()
    logm = (beta * p + (1 - beta) * q).log()
    return (beta * p * (logp - logm) + (1 - beta) * q * (logq - logm)).sum(-1).mean()


def step(loss: Loss, beta: float, heads: list[Tensor]) -> list[Tensor]:
    """The value, and the gradients of the student's hidden states and weight."""
    hidden, weight = (each.detach().requires_grad_() for each in heads[:2])
    value = loss(beta, hidden, weight, *heads[2:])
    return [value.detach(), *torch.autograd.grad(value, [hidden, weight])]


def check(name: str, loss: Loss, beta: float, heads: list[Tensor]) -> None:
    """Against float64, with room for each contender's own rounding of the product."""
    few = [heads[0][:CHECKED_ROWS], heads[1], heads[2][:CHECKED_ROWS], heads[3]]
    room = max(1e-3, 8 * torch.finfo(heads[0].dtype).eps)
    for found, truth in zip(step(loss, beta, few), step(plain, beta, [x.double() for x in few]), strict=True):
        assert (found - truth).norm() <= room * truth.norm(), f"{name} is wrong at beta {beta}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--rows", type=int, default=512)
    parser.add_argument("--vocab-size", type=int, default=151936)
    parser.add_argument("--hidden-size", type=int, default=256)
    parser.add_argument("--seconds", type=float, default=3, help="how long to time each contender")
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    options = parser.parse_args()
    device, width = options.device, options.hidden_size
    reuse_freed_memory()
    torch.manual_seed(0)
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    student = [torch.randn(options.rows, width), torch.randn(options.vocab_size, width) * 2 / width**0.5]
    teacher = [each + 0.2 * each.std() * torch.randn_like(each) for each in student]
    heads = [each.to(device, dtype) for each in (*student, *teacher)]
    peers = {"TRL": ("trl", trl), "Liger": ("liger_kernel", liger)}
    losses: dict[str, Loss] = {OURS: ours} | {k: loss for k, (at, loss) in peers.items() if find_spec(at)}

    shape = [options.rows, width, options.vocab_size]
    result: dict[str, Any] = {"hardware": hardware(device), "versions": versions(), "shape": shape}
    print(f"{result['hardware']}; {versions()}; {dtype}; rows, hidden size and vocabulary {shape}")
    for title, beta in BETAS.items():
        for name, loss in losses.items():
            check(name, loss, beta, heads)
        calls: dict[str, Callable[[], Any]] = {k: partial(step, v, beta, heads) for k, v in losses.items()}
        gradient_bytes = heads[0].nbytes + heads[1].nbytes
        extra = {
            name: max(0, peak_bytes(call, device) - gradient_bytes) / MIB for name, call in calls.items()
        }
        times = seconds_in_turns(calls, device, options.seconds)
        result[title] = {name: {"ms": 1e3 * times[name], "extra_mib": extra[name]} for name in calls}
        for name, time in times.items():
            print(f"{title}  {name:12}{1e3 * time:9.1f} ms {time / times[OURS]:6.2f}x {extra[name]:7.0f} MiB")
    if options.json:
        options.json.write_text(json.dumps(result, indent=1) + "\n")


if __name__ == "__main__":
    main()
