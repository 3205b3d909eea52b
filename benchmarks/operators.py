"""Times the fused operators beside a plain read and plain torch, in one run.

Every contender's results are checked against float64 before it is timed.
"""

import argparse
import json
from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import logitcheck as lc
from measuring import MIB, hardware, peak_bytes, seconds
from workloads import WORKLOADS, Job, Workload, liger_logprobs, make_inputs

CHUNK_ROWS = {"cpu": (1, 2, 4, 8, 16, 64), "cuda": (32, 256, 2048)}
DEFAULT_ROWS = {"cpu": 1024, "cuda": 8192}
CHECKED_ROWS = 4


def run(job: Job, inputs: Sequence[Tensor], has_backward: bool, chunk: int | None = None) -> list[Tensor]:
    """The job's results, then the gradient of its first input. Chunks keep no graph between them."""
    if chunk is None:
        if not has_backward:
            return list(job(*inputs))
        leaf = inputs[0].detach().requires_grad_()
        (result,) = job(leaf, *inputs[1:])
        return [result.detach(), *torch.autograd.grad(result.sum(), leaf)]
    outputs: list[Tensor] = []
    for start in range(0, len(inputs[0]), chunk):
        parts = run(job, [each[start : start + chunk] for each in inputs], has_backward)
        outputs = outputs or [part.new_empty(len(inputs[0]), *part.shape[1:]) for part in parts]
        for output, part in zip(outputs, parts, strict=True):
            output[start : start + chunk] = part
    return outputs


def check(workload: Workload, inputs: Sequence[Tensor], results: Sequence[Tensor], is_ours: bool) -> None:
    last = [each[-CHECKED_ROWS:] for each in inputs]
    exact = [each.double() if each.is_floating_point() else each for each in last]
    for result, truth in zip(results, run(workload.plain, exact, workload.has_backward), strict=False):
        rtol = max(1e-6, torch.finfo(result.dtype).eps)
        atol = 2e-5 if is_ours else 1e-3
        torch.testing.assert_close(result[-CHECKED_ROWS:].double(), truth, atol=atol, rtol=rtol)


def best_chunk(workload: Workload, inputs: Sequence[Tensor], device: str) -> int:
    sample = [each[: 2 * CHUNK_ROWS[device][-1]] for each in inputs]
    return min(
        CHUNK_ROWS[device],
        key=lambda chunk: seconds(
            partial(run, workload.plain, sample, workload.has_backward, chunk), device, repeats=3
        ),
    )


def plain_read(tensors: Sequence[Tensor]) -> list[Tensor]:
    # Summing wide integers is the least arithmetic that torch can do on the same bytes.
    flat = [tensor.view(-1).view(torch.uint8) for tensor in tensors]
    return [each[: len(each) // 8 * 8].view(torch.int64).sum() for each in flat]


def measure(workload: Workload, inputs: list[Tensor], options: argparse.Namespace) -> list[dict[str, Any]]:
    device = options.device
    job = partial(run, inputs=inputs, has_backward=workload.has_backward)
    chunk = best_chunk(workload, inputs, device)
    calls: dict[str, Callable[[], Any]] = {
        "logitcheck": partial(job, workload.ours),
        "torch": partial(job, workload.plain),
        f"torch, {chunk} rows at a time": partial(job, workload.plain, chunk=chunk),
    }
    if options.compile:
        calls["torch.compile"] = partial(job, torch.compile(workload.plain, dynamic=False))
    if device == "cuda" and workload is WORKLOADS[0] and (liger := liger_logprobs()):
        calls["Liger, logprob only"] = partial(job, liger)
    for name, call in calls.items():
        check(workload, inputs, call(), is_ours=name == "logitcheck")
    if not workload.has_backward:
        calls["plain read"] = partial(plain_read, [each for each in inputs if each.is_floating_point()])
    if workload.name == "KL":
        calls["lc.compare, passing"] = partial(lc.assert_logits_close, *inputs[::-1], profile="bfloat16")

    rows = []
    for name, call in calls.items():
        gradient_bytes = inputs[0].nbytes if workload.has_backward else 0
        extra_bytes = max(0, peak_bytes(call, device) - gradient_bytes)
        time = seconds(call, device, 3 if name.startswith("torch") else options.repeats)
        rows.append(
            {
                "workload": workload.name,
                "contender": name,
                "ms": 1e3 * time,
                "gb_per_s": workload.passes * inputs[0].nbytes / time / 1e9,
                "extra_mib": extra_bytes / MIB,
            }
        )
    return [{**row, "ratio": row["ms"] / rows[0]["ms"]} for row in rows]


def few_rows(workload: Workload, inputs: list[Tensor], rows: int, device: str) -> dict[str, Any]:
    """Each call takes other rows, so that none finds its input in a cache."""
    starts = range(0, len(inputs[0]) - rows + 1, rows)[:256]
    batches = [[each[start : start + rows] for each in inputs] for start in starts]
    following = cycle(batches)
    timing = {"workload": workload.name, "rows": rows}
    timing["python_us"] = 1e6 * seconds(lambda: workload.ours(*next(following)), device, 200)
    if device == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for batch in batches:
                workload.ours(*batch)
        timing["graph_us"] = 1e6 * seconds(graph.replay, device, 9) / len(batches)
    return timing


def table(result: dict[str, Any]) -> str:
    lines = [f"{result['hardware']}; torch {result['torch']}; {result['dtype']} {result['shape']}"]
    workload = None
    for row in result["throughput"]:
        if row["workload"] != workload:
            workload = row["workload"]
            lines += ["", f"{workload:<32}{'ms':>10}{'GB/s':>9}{'extra MiB':>11}{'time / ours':>13}"]
        lines.append(
            f"  {row['contender']:<30}{row['ms']:>10.3f}{row['gb_per_s']:>9.1f}"
            f"{row['extra_mib']:>11.1f}{row['ratio']:>13.2f}"
        )
    lines += ["", f"{'few rows':<32}{'rows':>10}{'us from Python':>17}{'us in a graph':>16}"]
    for row in result["latency"]:
        in_graph = f"{row['graph_us']:.1f}" if "graph_us" in row else "-"
        lines.append(f"  {row['workload']:<30}{row['rows']:>10}{row['python_us']:>17.1f}{in_graph:>16}")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--rows", type=int, help="default: 1024 on CPU, 8192 on CUDA")
    parser.add_argument("--vocab-size", type=int, default=151936)
    parser.add_argument("--dtype", choices=("bfloat16", "float16", "float32"), default="bfloat16")
    parser.add_argument("--repeats", type=int, default=15)
    parser.add_argument("--compile", action="store_true", help="also time torch.compile")
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    options = parser.parse_args()
    rows = options.rows or DEFAULT_ROWS[options.device]
    tensors = make_inputs(rows, options.vocab_size, getattr(torch, options.dtype), options.device)
    result: dict[str, Any] = {
        "hardware": hardware(options.device),
        "torch": str(torch.__version__),
        "dtype": options.dtype,
        "shape": [rows, options.vocab_size],
        "throughput": [],
        "latency": [],
    }
    for workload in WORKLOADS:
        inputs = [tensors[name] for name in workload.inputs]
        result["throughput"] += measure(workload, inputs, options)
        if not workload.has_backward:
            result["latency"] += [few_rows(workload, inputs, n, options.device) for n in (1, 8) if n <= rows]
    if options.json:
        options.json.write_text(json.dumps(result, indent=1) + "\n")
    print(table(result))


if __name__ == "__main__":
    main()
