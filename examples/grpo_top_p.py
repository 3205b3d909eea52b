"""GRPO steps on rollouts sampled with top-p, with a trainer that scores what the engine sampled from.

The engine is a bfloat16 copy of the policy, so it may put a token on the other side of the threshold. The
trainer therefore replays the engine's kept sets. A second monitor shows what scoring whole rows would do.

    python examples/grpo_top_p.py
"""

import copy

import torch
from torch import Tensor, nn

import logitcheck as lc

VOCABULARY, LENGTH, PROMPTS, GROUP, STEPS, EPOCHS = 16, 6, 16, 8, 12, 2
TOP_P, CLIP, KL_WEIGHT = 0.9, 0.2, 0.02


@torch.no_grad()
def roll_out(engine: nn.Module, prompts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The tokens, and for each sampled one its logprob and the ids that top-p kept, as vLLM reports them."""
    tokens, logprobs, supports = [prompts], [], []
    for _ in range(LENGTH):
        kept = lc.log_softmax(lc.Logits(engine(tokens[-1]), top_p=TOP_P))
        tokens.append(torch.multinomial(kept.exp(), 1)[:, 0])
        logprobs.append(kept.gather(-1, tokens[-1][:, None])[:, 0])
        supports.append(torch.arange(VOCABULARY).where(kept.isfinite(), -1))
    return torch.stack(tokens, 1), torch.stack(logprobs, 1), torch.stack(supports, 1)


def main() -> None:
    torch.manual_seed(0)
    policy = nn.Sequential(nn.Embedding(VOCABULARY, 32), nn.Tanh(), nn.Linear(32, VOCABULARY))
    reference = copy.deepcopy(policy).requires_grad_(False)
    optimizer = torch.optim.Adam(policy.parameters(), lr=0.03)
    monitor, unfiltered = lc.MismatchMonitor(), lc.MismatchMonitor()
    for step in range(STEPS):
        prompts = torch.randint(VOCABULARY, (PROMPTS,)).repeat_interleave(GROUP)
        tokens, rollout_logprobs, support = roll_out(copy.deepcopy(policy).bfloat16(), prompts)
        inputs, sampled = tokens[:, :-1], tokens[:, 1:]
        rewards = (sampled == (inputs + 1) % VOCABULARY).float().mean(-1).view(PROMPTS, GROUP)  # counting up
        advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
        monitor.update(lc.Logits(policy(inputs), support=support), rollout_logprobs, targets=sampled)
        unfiltered.update(lc.Logits(policy(inputs)), rollout_logprobs, targets=sampled)
        for _ in range(EPOCHS):
            # One pass gives the logprobs and the exact KL to the reference.
            stats = lc.pair_stats(lc.Logits(policy(inputs), support=support), reference(inputs), sampled)
            assert stats.p.logprob is not None
            ratios = (stats.p.logprob - rollout_logprobs).exp()
            gains = torch.stack([ratios, ratios.clamp(1 - CLIP, 1 + CLIP)]) * advantages.view(-1, 1)
            (KL_WEIGHT * stats.kl - gains.amin(0)).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        print(f"step {step:2}  reward {rewards.mean():.2f}  k3_kl {monitor.check()['k3_kl']:.1e}")
        monitor.reset()
    print(f"\nWithout the filter in the trainer, {unfiltered.result()}")


if __name__ == "__main__":
    main()
