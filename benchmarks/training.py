"""Times, on CPU and in one run, sharded entropy on two ranks and logits made from hidden states."""

import argparse
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import logitcheck as lc
from measuring import MIB, hardware, peak_bytes, reuse_freed_memory, seconds
from workloads import make_inputs

RANKS = 2
CHUNK_ROWS = (2, 4, 8, 16, 64)


def three_all_reduce_entropy(shard: Tensor, chunk: int) -> Tensor:
    """The usual way: each chunk of rows exchanges its max, its sum of exponentials and its result."""
    results = []
    for rows in shard.split(chunk):
        shifted = rows.float()
        row_max = shifted.amax(-1, keepdim=True)
        dist.all_reduce(row_max, dist.ReduceOp.MAX)
        shifted = shifted - row_max
        mass = shifted.exp().sum(-1, keepdim=True)
        dist.all_reduce(mass)
        logprobs = shifted - mass.log()
        entropy = -(logprobs.exp() * logprobs).sum(-1)
        dist.all_reduce(entropy)
        results.append(entropy)
    return torch.cat(results)


def sharded_entropy(rank: int, store: str, options: argparse.Namespace) -> None:
    reuse_freed_memory()
    torch.set_num_threads(max(1, torch.get_num_threads() // RANKS))
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=RANKS)
    whole = make_inputs(options.rows, options.vocab_size, torch.bfloat16, "cpu")["logits"]
    shard = whole.chunk(RANKS, -1)[rank].contiguous()
    logits = lc.Logits(shard, shard=lc.VocabShard(None, shard.shape[-1]))
    torch.testing.assert_close(lc.entropy(logits), three_all_reduce_entropy(shard, 64), atol=1e-3, rtol=0)
    ours = seconds(partial(lc.entropy, logits), "cpu", 15)
    plain = {
        chunk: seconds(partial(three_all_reduce_entropy, shard, chunk), "cpu", 3) for chunk in CHUNK_ROWS
    }
    best = min(plain, key=plain.__getitem__)
    if rank == 0:
        print(f"entropy of bfloat16 [{options.rows}, {options.vocab_size}] on {RANKS} ranks (gloo)")
        print(f"  logitcheck, one collective     {1e3 * ours:8.1f} ms")
        print(f"  torch, {best:3} rows at a time      {1e3 * plain[best]:8.1f} ms  {plain[best] / ours:.1f}x")
    dist.destroy_process_group()


def from_hidden(options: argparse.Namespace) -> None:
    torch.manual_seed(0)
    hidden = torch.randn(options.tokens, options.hidden_size, requires_grad=True)
    weight = (0.1 * torch.randn(options.vocab_size, options.hidden_size)).requires_grad_()
    targets = torch.randint(options.vocab_size, (options.tokens,))

    def loss(make_logits: Callable[[], Any]) -> Tensor:
        stats = lc.token_stats(make_logits(), targets)
        assert stats.logprob is not None
        return stats.logprob.mean() + stats.entropy.mean()

    sliced = partial(loss, lambda: lc.Logits.from_hidden(hidden, weight))
    whole = partial(loss, lambda: hidden @ weight.T)
    with torch.no_grad():
        torch.testing.assert_close(sliced(), whole(), atol=1e-4, rtol=0)
        sliced_time, whole_time = seconds(sliced, "cpu", 3), seconds(whole, "cpu", 3)
    extra = peak_bytes(lambda: sliced().backward(), "cpu") - hidden.nbytes - weight.nbytes
    print(f"float32 head: {options.tokens} tokens, hidden {options.hidden_size}, V {options.vocab_size}")
    print(f"  matmul, then token_stats       {1e3 * whole_time:8.1f} ms")
    print(f"  from_hidden, forward           {1e3 * sliced_time:8.1f} ms  {sliced_time / whole_time:.2f}x")
    print(f"  from_hidden with backward      {extra / MIB:8.1f} MiB beyond inputs and gradients")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1024)
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--hidden-size", type=int, default=512)
    parser.add_argument("--vocab-size", type=int, default=151936)
    options = parser.parse_args()
    print(f"{hardware('cpu')}; torch {torch.__version__}", flush=True)
    with tempfile.TemporaryDirectory() as directory:
        torch.multiprocessing.spawn(sharded_entropy, (f"{directory}/store", options), nprocs=RANKS)
    from_hidden(options)


if __name__ == "__main__":
    main()
