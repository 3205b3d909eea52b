"""Trains a small model whose LM head is split over the ranks, with an entropy bonus and a KL penalty.

No rank ever holds a whole row of logits. It runs on NCCL if each rank can have a GPU, and otherwise on gloo.

    torchrun --standalone --nproc-per-node 2 examples/tensor_parallel_training.py
"""

import copy
import os

import torch
import torch.distributed as dist
from torch import Tensor, nn

import logitcheck as lc

VOCABULARY, PADDED_VOCABULARY, HIDDEN = 250, 256, 64
BATCH, LENGTH, STEPS = 16, 32, 60
ENTROPY_BONUS, KL_PENALTY = 0.05, 0.05


class Model(nn.Module):
    """Every rank has the same trunk, and its own rows of the head."""

    def __init__(self) -> None:
        super().__init__()
        self.trunk = nn.Sequential(nn.Embedding(VOCABULARY, HIDDEN), nn.Linear(HIDDEN, HIDDEN), nn.Tanh())
        whole_head = torch.randn(PADDED_VOCABULARY, HIDDEN) / HIDDEN
        self.head = nn.Parameter(whole_head.tensor_split(dist.get_world_size())[dist.get_rank()].clone())

    def forward(self, tokens: Tensor, shard: lc.VocabShard) -> lc.Logits:
        # Backward sums the trunk's gradient over the ranks, so its copies stay equal.
        return lc.Logits.from_hidden(self.trunk(tokens), self.head, vocab_size=VOCABULARY, shard=shard)


def counting_batch() -> Tensor:
    """Sequences that rise by 1 or 2 at random, so the best loss is log 2."""
    rises = torch.randint(1, 3, (BATCH, LENGTH + 1))
    return (torch.randint(VOCABULARY, (BATCH, 1)) + rises.cumsum(1)) % VOCABULARY


def train(device: torch.device) -> None:
    torch.manual_seed(0)  # the same trunk and batches on all ranks
    policy = Model().to(device)
    reference = copy.deepcopy(policy).requires_grad_(False)
    shard = lc.VocabShard(dist.group.WORLD, len(policy.head))
    optimizer = torch.optim.Adam(policy.parameters(), lr=0.02)
    for step in range(STEPS + 1):
        tokens = counting_batch().to(device)
        inputs, targets = tokens[:, :-1], tokens[:, 1:]
        logits = policy(inputs, shard)
        stats = lc.token_stats(logits, targets)
        assert stats.logprob is not None
        cross_entropy, entropy = -stats.logprob.mean(), stats.entropy.mean()
        kl = lc.kl_divergence(logits, reference(inputs, shard)).mean()

        optimizer.zero_grad()
        (cross_entropy - ENTROPY_BONUS * entropy + KL_PENALTY * kl).backward()
        optimizer.step()
        if step % 10 == 0 and dist.get_rank() == 0:
            print(f"step {step:2}  cross-entropy {cross_entropy:.3f}  entropy {entropy:.3f}  KL {kl:.3f}")


def main() -> None:
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("nccl", device_id=device)
        torch.cuda.set_device(device)
    else:
        device = torch.device("cpu")
        dist.init_process_group("gloo")
    train(device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
