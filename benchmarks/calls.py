"""Times what a training loop calls around the scans, as multiples of a plain scan or of its own products."""

import argparse
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import logitcheck as lc
from measuring import MIB, hardware, peak_bytes, reuse_freed_memory, seconds_in_turns
from workloads import make_inputs

Calls = dict[str, Callable[[], Any]]


def scans(options: argparse.Namespace) -> None:
    tensors = make_inputs(options.rows, options.vocab_size, torch.bfloat16, options.device)
    flat, ids = tensors["logits"], tensors["logits"].argmax(-1)
    # Zipf's law, as a trained model has it: the nucleus is a few hundred tokens at most.
    ranks = flat.argsort(-1, descending=True).argsort(-1) + 1
    peaked = (20 - torch.linspace(1.2, 1.8, len(flat), device=flat.device)[:, None] * ranks.log()).bfloat16()
    support, by_columns = lc.topk_logprobs(flat, 64).indices, flat.T.contiguous().T
    shards = [one.contiguous() for one in flat.tensor_split(512, -1)]
    calls: Calls = {
        "a plain scan": lambda: lc.logprobs(flat, ids),
        "top-p 0.9, peaked rows": lambda: lc.logprobs(lc.Logits(peaked, top_p=0.9), ids),
        "top-p 0.9, flat rows": lambda: lc.logprobs(lc.Logits(flat, top_p=0.9), ids),
        "support of 64 ids": lambda: lc.logprobs(lc.Logits(flat, support=support), ids),
        "vocabulary first in memory": lambda: lc.logprobs(by_columns, ids),
        "512 shards": lambda: lc.logprobs(shards, ids),
    }
    show(f"bfloat16 [{options.rows}, {options.vocab_size}]", calls, options)


def head(options: argparse.Namespace) -> None:
    torch.manual_seed(0)
    size, device = options.hidden_size, options.device
    hidden = torch.randn(options.rows, size, device=device)
    weight = torch.randn(options.head_columns, size, device=device) * 2 / size**0.5
    ids = torch.randint(len(weight), (len(hidden),), device=device)
    pairs = {
        str(one): (hidden.to(one), weight.to(one)) for one in (torch.float32, torch.bfloat16, torch.float16)
    }
    title = f"a head of [{len(hidden)}, {size}] by [{len(weight)}, {size}]"
    show(f"{title}, forward", {name: partial(_ours, *pair, ids) for name, pair in pairs.items()}, options)
    for name, pair in pairs.items():
        # A CPU's 16-bit products may be so slow that no one would use them.
        wide = pairs["torch.float32"] if device == "cpu" else pair
        calls: Calls = {"its four products": partial(_products, *wide, wide[0] @ wide[1].T)}
        peers = _peers(device) if wide is pair or options.all_rivals else {}
        calls |= {
            who: partial(_step, loss, *pair, ids) for who, loss in ({"logitcheck": _ours} | peers).items()
        }
        show(f"{title}, {name}, with backward", calls, options, results=sum(one.nbytes for one in pair))


def show(title: str, calls: Calls, options: argparse.Namespace, results: int = 0) -> None:
    times = seconds_in_turns(calls, options.device, options.seconds)
    print(title)
    for name, time in times.items():
        extra = max(peak_bytes(calls[name], options.device) - results, 0) / MIB
        print(
            f"  {name:30}{1e3 * time:9.2f} ms {time / next(iter(times.values())):6.2f}x {extra:6.0f} MiB",
            flush=True,
        )


def _ours(hidden: Tensor, weight: Tensor, ids: Tensor) -> Tensor:
    return -lc.logprobs(lc.Logits.from_hidden(hidden, weight), ids).mean()


def _products(hidden: Tensor, weight: Tensor, logits: Tensor) -> None:
    for left, right in ((hidden, weight.T), (hidden, weight.T)):
        torch.mm(left, right, out=logits)
    torch.mm(logits, weight)
    torch.mm(logits.T, hidden)


def _step(loss: Callable[..., Tensor], hidden: Tensor, weight: Tensor, ids: Tensor) -> None:
    leaves = [one.detach().requires_grad_() for one in (hidden, weight)]
    torch.autograd.grad(loss(*leaves, ids), leaves)


def _peers(device: str) -> dict[str, Callable[..., Tensor]]:
    peers: dict[str, Callable[..., Tensor]] = {}
    if chunked := getattr(torch.nn, "LinearCrossEntropyOptions", None):
        peers["F.linear_cross_entropy"] = partial(functional.linear_cross_entropy, options=chunked())
    if find_spec("trl"):
        from trl.kernels.chunked_logprob import ChunkedLogProbFunction

        peers["TRL"] = lambda x, w, ids: (
            -ChunkedLogProbFunction.apply(x, w, None, ids, 1.0, 8192, None, 1.0, ())[0].mean()
        )
    if device == "cuda" and find_spec("liger_kernel"):  # it has only Triton kernels
        from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

        peers["Liger"] = liger_fused_linear_cross_entropy
    return peers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["scans", "head"])
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--rows", type=int, default=512)
    parser.add_argument("--vocab-size", type=int, default=151936)
    parser.add_argument("--hidden-size", type=int, default=2048)
    parser.add_argument("--head-columns", type=int, default=32000)
    parser.add_argument("--seconds", type=float, default=3, help="how long to time each call")
    parser.add_argument("--all-rivals", action="store_true", help="also the peers in 16 bits on a CPU")
    options = parser.parse_args()
    reuse_freed_memory()
    torch.set_num_threads(1)
    print(f"{hardware(options.device)}; torch {torch.__version__}")
    for name in options.cases:
        {"scans": scans, "head": head}[name](options)


if __name__ == "__main__":
    main()
