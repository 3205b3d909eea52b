"""A small policy-gradient loop that watches the gap between its trainer and its rollout engine.

The engine is a bfloat16 copy of the policy. On the last step it starts to report logprobs after top-p
filtering, as real engines can be set to do, and the monitor says so.

    python examples/monitor_training_loop.py
"""

import copy

import torch
from torch import Tensor, nn

import logitcheck as lc

VOCABULARY, LENGTH, BATCH, STEPS = 64, 24, 32, 12
END = 0


@torch.no_grad()
def roll_out(engine: nn.Module, top_p: float) -> tuple[Tensor, Tensor]:
    """Sampled tokens after a one-token prompt, and the engine's logprob for each."""
    tokens, logprobs = [torch.randint(1, VOCABULARY, (BATCH,))], []
    for _ in range(LENGTH):
        logits = engine(tokens[-1]).float()
        if top_p < 1:
            probs, order = logits.softmax(-1).sort(descending=True)
            dropped = (probs.cumsum(-1) - probs >= top_p).gather(-1, order.argsort(-1))
            logits = logits.masked_fill(dropped, -torch.inf)
        tokens.append(torch.multinomial(logits.softmax(-1), 1)[:, 0])
        logprobs.append(lc.logprobs(logits, tokens[-1]))
    return torch.stack(tokens, 1), torch.stack(logprobs, 1)


def train_step(policy: nn.Module, monitor: lc.MismatchMonitor, top_p: float = 1.0) -> float:
    """Accumulate gradients that reward counting upwards, and return the mean reward."""
    tokens, rollout_logprobs = roll_out(copy.deepcopy(policy).bfloat16(), top_p)
    inputs, sampled = tokens[:, :-1], tokens[:, 1:]
    mask = (inputs == END).cumsum(1) == 0
    rewards = (sampled == inputs + 1).float()
    advantages = (rewards - rewards[mask].mean()) * mask
    for rows in torch.arange(BATCH).chunk(4):
        trainer_logprobs = lc.logprobs(policy(inputs[rows]), sampled[rows])
        monitor.update(trainer_logprobs, rollout_logprobs[rows], mask[rows])
        (-(advantages[rows] * trainer_logprobs).sum() / mask.sum()).backward()
    return float(rewards[mask].mean())


def main() -> None:
    torch.manual_seed(0)
    policy = nn.Sequential(nn.Embedding(VOCABULARY, 64), nn.Tanh(), nn.Linear(64, VOCABULARY))
    optimizer = torch.optim.Adam(policy.parameters(), lr=0.03)
    monitor = lc.MismatchMonitor()
    for step in range(STEPS):
        reward = train_step(policy, monitor)
        metrics = monitor.check()  # with data parallelism: monitor.check(group)
        print(f"step {step:2}  reward {reward:.2f}  k3_kl {metrics['k3_kl']:.1e}")
        monitor.reset()
        optimizer.step()
        optimizer.zero_grad()

    train_step(policy, monitor, top_p=0.9)
    try:
        monitor.check()
    except AssertionError as report:
        print(f"\nWith top-p in the engine only, {report}")
    else:
        raise SystemExit("the monitor missed the top-p filter")


if __name__ == "__main__":
    main()
