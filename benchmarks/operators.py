"""Times the fused operators beside a plain read, plain torch and the installed peers, in one run.

Every contender's results are checked against float64 before it is timed.
"""

import argparse
import json
import sys
from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle, product
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from measuring import MIB, free_bytes, hardware, peak_bytes, reuse_freed_memory, seconds, seconds_in_turns
from peers import peer_jobs, versions
from presenting import BESIDE, OURS, READ, draw_chart, table
from workloads import BY_KEY, WORKLOADS, Job, Workload, inputs_of, make_inputs

CHUNK_ROWS = {"cpu": (1, 2, 4, 8, 16, 64), "cuda": (32, 256, 2048)}
DEFAULT_ROWS = {"cpu": 1024, "cuda": 8192}
DEFAULT_SECONDS = {"cpu": 1.0, "cuda": 0.04}
CHECKED_ROWS = 4
# What eager torch holds at once, in float32 copies of the logits.
EAGER_COPIES = 5


def run(job: Job, inputs: Sequence[Tensor], has_backward: bool, chunk: int | None = None) -> list[Tensor]:
    """The job's results, then the gradient of its first input. Chunks keep no graph between them."""
    if chunk is None or chunk >= len(inputs[0]):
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


def checked_error(
    workload: Workload, inputs: Sequence[Tensor], results: Sequence[Tensor], name: str
) -> float:
    """The largest error of the per-row results. Others get room to compute in their result's dtype."""
    last = [each[-CHECKED_ROWS:] for each in inputs]
    exact = [each.double() if each.is_floating_point() else each for each in last]
    errors = []
    for result, truth in zip(results, run(workload.plain, exact, workload.has_backward), strict=False):
        rounding = max(1e-6, torch.finfo(result.dtype).eps)
        atol, rtol = (2e-5, rounding) if name == OURS else (max(2e-3, 8 * rounding), 8 * rounding)
        tail, truth = result[-CHECKED_ROWS:].double().cpu(), truth.cpu()
        torch.testing.assert_close(tail, truth, atol=atol, rtol=rtol, msg=lambda text: f"{name}: {text}")
        if tail.shape != exact[0].shape:
            errors.append(float((tail - truth).where(tail != truth, 0).abs().max()))
    return max(errors)


def best_chunk(workload: Workload, inputs: Sequence[Tensor], device: str) -> int:
    sample = [each[: 2 * CHUNK_ROWS[device][-1]] for each in inputs]
    return min(
        (chunk for chunk in CHUNK_ROWS[device] if chunk <= max(len(inputs[0]), CHUNK_ROWS[device][0])),
        key=lambda chunk: seconds(
            partial(run, workload.plain, sample, workload.has_backward, chunk), device, repeats=3
        ),
    )


def plain_read(tensors: Sequence[Tensor]) -> list[Tensor]:
    # Summing wide integers is the least arithmetic that torch can do on the same bytes.
    flat = [tensor.view(-1).view(torch.uint8) for tensor in tensors]
    return [each[: len(each) // 8 * 8].view(torch.int64).sum() for each in flat]


def contenders(
    workload: Workload, inputs: list[Tensor], options: argparse.Namespace
) -> dict[str, Callable[[], Any]]:
    """Those that may hold whole float32 copies are left out where these would not fit in memory."""
    job = partial(run, inputs=inputs, has_backward=workload.has_backward)
    calls: dict[str, Callable[[], Any]] = {OURS: partial(job, workload.ours)}
    if workload.beside and options.device == "cpu" and not options.all_rivals:
        return calls
    calls["torch in chunks"] = partial(
        job, workload.plain, chunk=best_chunk(workload, inputs, options.device)
    )
    if EAGER_COPIES * 4 * inputs[0].numel() < free_bytes(options.device):
        calls["torch"] = partial(job, workload.plain)
        calls |= {name: partial(job, peer) for name, peer in peer_jobs(workload, options.device).items()}
        if options.compile and workload.key != "fingerprint":  # 128 reductions take minutes to compile
            torch.compiler.reset()  # or it would stop compiling after a few shapes
            calls["torch.compile"] = partial(job, torch.compile(workload.plain, dynamic=False))
    return calls


def measure(workload: Workload, tensors: dict[str, Tensor], options: argparse.Namespace) -> dict[str, Any]:
    inputs = inputs_of(workload, tensors)
    calls = contenders(workload, inputs, options)
    errors = {name: checked_error(workload, inputs, call(), name) for name, call in calls.items()}
    if not workload.has_backward:
        calls[READ] = partial(plain_read, [each for each in inputs if each.is_floating_point()])
    if workload.beside:
        usual = BY_KEY[workload.beside]
        calls[BESIDE] = partial(usual.ours, *inputs_of(usual, tensors))

    gradient_bytes = inputs[0].nbytes if workload.has_backward else 0
    extra = {name: max(0, peak_bytes(call, options.device) - gradient_bytes) for name, call in calls.items()}
    times = seconds_in_turns(calls, options.device, options.seconds or DEFAULT_SECONDS[options.device])
    return {
        name: {
            "ms": 1e3 * time,
            "gb_per_s": workload.passes * inputs[0].nbytes / time / 1e9,
            "extra_mib": extra[name] / MIB,
            "largest_error": errors.get(name),
        }
        for name, time in times.items()
    }


def few_rows_on_gpu(workload: Workload, inputs: list[Tensor], rows: int) -> dict[str, Any]:
    """Each call takes other rows, so that none finds its input in a cache."""
    starts = range(0, len(inputs[0]) - rows + 1, rows)[:256]
    batches = [[each[start : start + rows] for each in inputs] for start in starts]
    following = cycle(batches)
    python_us = 1e6 * seconds(lambda: workload.ours(*next(following)), "cuda", 200)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for batch in batches:
            workload.ours(*batch)
    graph_us = 1e6 * seconds(graph.replay, "cuda", 9) / len(batches)
    return {"workload": workload.name, "rows": rows, "python_us": python_us, "graph_us": graph_us}


def parse_options() -> argparse.Namespace:
    keys = list(BY_KEY)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--rows", type=int, nargs="+", help="default: 1024 on CPU, 8192 on CUDA")
    parser.add_argument("--vocab-size", type=int, nargs="+", default=[151936])
    parser.add_argument(
        "--dtype", choices=("bfloat16", "float16", "float32"), nargs="+", default=["bfloat16"]
    )
    parser.add_argument("--all", action="store_true", help="three row counts, four vocabularies, two dtypes")
    parser.add_argument("--workload", choices=keys, nargs="+", default=keys)
    parser.add_argument("--seconds", type=float, help="how long to time each contender")
    parser.add_argument("--compile", action="store_true", help="also time torch.compile")
    parser.add_argument("--all-rivals", action="store_true", help="on the CPU, time torch on the cliffs too")
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    parser.add_argument("--chart", type=Path, help="also draw the last shape's figures to this picture")
    options = parser.parse_args()
    if options.all:
        options.rows, options.vocab_size = [1, 64, 4096], [32000, 50257, 151936, 262144]
        options.dtype = ["bfloat16", "float32"]
    options.rows = options.rows or [DEFAULT_ROWS[options.device]]
    return options


def main() -> None:
    options = parse_options()
    reuse_freed_memory()
    result: dict[str, Any] = {
        "hardware": hardware(options.device),
        "versions": {"torch": str(torch.__version__), **versions()},
        "cases": [],
        "latency": [],
    }
    shapes = list(product(options.dtype, options.vocab_size, options.rows))
    for dtype, vocab_size, rows in shapes:
        if len(shapes) > 1:
            print(f"{dtype} [{rows}, {vocab_size}]", file=sys.stderr)
        tensors = make_inputs(rows, vocab_size, getattr(torch, dtype), options.device)
        for workload in (each for each in WORKLOADS if each.key in options.workload):
            case = {
                "beside": workload.beside and BY_KEY[workload.beside].name,
                "workload": workload.name,
                "dtype": dtype,
                "shape": [rows, vocab_size],
            }
            result["cases"].append({**case, "contenders": measure(workload, tensors, options)})
            if (
                options.device == "cuda"
                and len(shapes) == 1
                and not (workload.has_backward or workload.beside)
            ):
                inputs = inputs_of(workload, tensors)
                result["latency"] += [few_rows_on_gpu(workload, inputs, n) for n in (1, 8) if n <= rows]
        del tensors
    print(table(result))
    if options.json:
        options.json.write_text(json.dumps(result, indent=1) + "\n")
    if options.chart:
        draw_chart(result, options.chart)


if __name__ == "__main__":
    main()
