"""Times the filters and the losses on the CPU, beside torch in chunks, torch.compile and the peers' own."""

import argparse
import time
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

import logitcheck as lc
from logitcheck.ops import TopK
from measuring import MIB, hardware, peak_bytes, reuse_freed_memory
from workloads import make_inputs

TOP_P, TEACHER_TOP, CHUNK_ROWS, COMPILED_ROWS = 0.9, 64, (2, 16), 64

# It takes the student's logits first, and gives a value for each row or their sum.
Job = Callable[..., Tensor]


def plain_top_p(logits: Tensor, targets: Tensor) -> Tensor:
    falling = logits.sort(descending=True).values
    shares = falling.softmax(-1, dtype=torch.float32)
    floors = falling.gather(-1, (shares.cumsum(-1) < TOP_P).sum(-1, keepdim=True))
    kept = logits.masked_fill(logits < floors, -torch.inf)
    return kept.log_softmax(-1, dtype=torch.float32).gather(-1, targets[:, None])[:, 0]


def transformers_top_p(logits: Tensor, targets: Tensor) -> Tensor:
    from transformers import TopPLogitsWarper

    warper: Any = TopPLogitsWarper(TOP_P)
    return warper(None, logits.float()).log_softmax(-1).gather(-1, targets[:, None])[:, 0]


def plain_js(student: Tensor, teacher: Tensor) -> Tensor:
    logq, logp = (side.log_softmax(-1, dtype=torch.float32) for side in (student, teacher))
    p, q = logp.exp(), logq.exp()
    logm = ((p + q) / 2).log()
    return (p * (logp - logm) + q * (logq - logm)).sum(-1) / 2


def trl_js(student: Tensor, teacher: Tensor) -> Tensor:
    from trl.experimental.gkd import GKDTrainer

    return GKDTrainer.generalized_jsd_loss(student.float(), teacher.float(), reduction="sum")[None]


def _with_tail(logq: Tensor, logp: Tensor) -> Tensor:
    logq, logp = (torch.cat([x, (-x.exp().sum(-1, keepdim=True)).log1p()], -1) for x in (logq, logp))
    return (logp.exp() * (logp - logq)).sum(-1)


def plain_top_k_teacher(student: Tensor, logprobs: Tensor, ids: Tensor) -> Tensor:
    return _with_tail(student.log_softmax(-1, dtype=torch.float32).gather(-1, ids), logprobs)


def trl_top_k_teacher(student: Tensor, logprobs: Tensor, ids: Tensor) -> Tensor:
    from trl.trainer.utils import selective_log_softmax

    return _with_tail(selective_log_softmax(student.float(), ids), logprobs)


def run(job: Job, inputs: list[Tensor], chunk: int, backward: bool) -> tuple[Tensor, Tensor | None]:
    """The summed value, and the student's gradient. Each chunk goes backward while it is in the cache."""
    student, total = inputs[0], torch.zeros(())
    gradient = torch.empty_like(student) if backward and chunk < len(student) else None
    for start in range(0, len(student), chunk):
        own, *rest = (each[start : start + chunk] for each in inputs)
        own = own.detach().requires_grad_(backward)
        value = job(own, *rest).sum()
        total += value.detach()
        if backward:
            (part,) = torch.autograd.grad(value, own)
            if gradient is None:
                return total, part
            gradient[start : start + chunk] = part
    return total, gradient


def least_seconds(calls: dict[str, Callable[[], Any]], turns: int) -> dict[str, float]:
    """The calls take turns, and each keeps its least CPU time, which other processes disturb the least."""
    least = dict.fromkeys(calls, float("inf"))
    for _ in range(turns):
        for name, call in calls.items():
            start = time.process_time()
            call()
            least[name] = min(least[name], time.process_time() - start)
    return least


def race(title: str, ours: Job, plain: Job, peers: dict[str, Job], inputs: list[Tensor], turns: int) -> None:
    backward, rows = "backward" in title, len(inputs[0])
    few = [each[:COMPILED_ROWS] for each in inputs]
    rivals = {
        f"{name}, {chunk} rows at a time": (job, chunk)
        for name, job in ({"torch": plain} | {k: v for k, v in peers.items() if find_spec(k)}).items()
        for chunk in CHUNK_ROWS
    }
    compiled = torch.compile(plain, dynamic=False)
    rivals |= {f"torch.compile, {n} rows at a time": (compiled, n) for n in (CHUNK_ROWS[-1], COMPILED_ROWS)}
    expected = run(ours, few, rows, backward)
    for job, chunk in rivals.values():
        # transformers cuts ties, which changes the kept mass a little.
        torch.testing.assert_close(run(job, few, chunk, backward), expected, rtol=0.02, atol=1e-4)
    heats = least_seconds({name: partial(run, job, few, n, backward) for name, (job, n) in rivals.items()}, 2)
    best = min(heats, key=heats.__getitem__)
    our_call = partial(run, ours, inputs, rows, backward)
    job, chunk = rivals[best]
    times = least_seconds({"ours": our_call, best: partial(run, job, inputs, chunk, backward)}, turns)
    extra = peak_bytes(our_call, "cpu") - backward * inputs[0].nbytes
    print(f"{title}\n  {'logitcheck':36}{1e3 * times['ours']:9.1f} ms  {extra / MIB:.1f} MiB of workspace")
    print(f"  {best:36}{1e3 * times[best]:9.1f} ms  {times[best] / times['ours']:.1f}x")
    for name in sorted(heats, key=heats.__getitem__)[1:]:
        print(f"    {name:34}{heats[name] / heats[best]:9.2f} times that, on {len(few[0])} rows", flush=True)


def masked_head(options: argparse.Namespace) -> None:
    def step(hidden: Tensor, targets: Tensor, mask: Tensor | None) -> None:
        leaves = [each.detach().requires_grad_() for each in (hidden, weight)]
        lc.logprobs(lc.Logits.from_hidden(leaves[0], leaves[1], mask=mask), targets).sum().backward()

    hidden = torch.randn(options.rows, options.hidden_size).bfloat16()
    weight = (0.1 * torch.randn(options.vocab_size, options.hidden_size)).bfloat16()
    targets, mask = torch.randint(options.vocab_size, (options.rows,)), torch.arange(options.rows) % 10 == 0
    calls: dict[str, Callable[[], Any]] = {
        "90% masked": partial(step, hidden, targets, mask),
        "the kept rows alone": partial(step, hidden[mask], targets[mask], None),
    }
    times = least_seconds(calls, options.turns)
    print(f"from_hidden, hidden {options.hidden_size}, forward and backward")
    for name, each in times.items():
        print(f"  {name:36}{1e3 * each:9.1f} ms  {each / times['the kept rows alone']:.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["top-p", "js", "teacher", "mask"])
    parser.add_argument("--rows", type=int, default=1024)
    parser.add_argument("--vocab-size", type=int, default=151936)
    parser.add_argument("--hidden-size", type=int, default=512)
    parser.add_argument("--turns", type=int, default=5)
    options = parser.parse_args()
    reuse_freed_memory()
    torch.set_num_threads(1)
    print(f"bfloat16 [{options.rows}, {options.vocab_size}]; {hardware('cpu')}; torch {torch.__version__}")
    tensors = make_inputs(options.rows, options.vocab_size, torch.bfloat16, "cpu")
    student, teacher = tensors["logits"], tensors["noisy"].roll(1, 0)
    cases: dict[str, Callable[[], None]] = {
        "top-p": lambda: race(
            f"logprobs at top-p {TOP_P}",
            lambda logits, targets: lc.logprobs(lc.Logits(logits, top_p=TOP_P), targets),
            plain_top_p,
            {"transformers": transformers_top_p},
            [student, student.argmax(-1)],
            options.turns,
        ),
        "js": lambda: race(
            "JS, forward and backward",
            lambda q, p: lc.js_divergence(p, q),
            plain_js,
            {"trl": trl_js},
            [student, teacher],
            options.turns,
        ),
        "teacher": lambda: race(
            f"KL to a top-{TEACHER_TOP} teacher, forward and backward",
            lambda q, *top: lc.kl_divergence(TopK(*top), q),
            plain_top_k_teacher,
            {"trl": trl_top_k_teacher},
            [student, *lc.topk_logprobs(teacher, TEACHER_TOP)],
            options.turns,
        ),
        "mask": partial(masked_head, options),
    }
    for name in options.cases:
        cases[name]()


if __name__ == "__main__":
    main()
