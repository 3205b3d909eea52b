"""The operator benchmark's figures as a table and as a chart."""

from pathlib import Path
from typing import Any

OURS, READ, BESIDE = "logitcheck", "plain read", "our usual call"
RIVALS = ("torch", "torch in chunks", "torch.compile", "TRL", "Liger", "QuACK")


def table(result: dict[str, Any]) -> str:
    cases = result["cases"]
    others = [name for name in (READ, *RIVALS) if any(name in case["contenders"] for case in cases)]
    rows = [["workload", "dtype", "shape", "ms", "GB/s", "MiB", *others, "ours over our usual call"]]
    for case in cases:
        ours = case["contenders"][OURS]
        rows.append(
            [
                *(case["workload"], case["dtype"], "{} x {}".format(*case["shape"])),
                *(f"{ours['ms']:.3f}", f"{ours['gb_per_s']:.1f}", f"{ours['extra_mib']:.0f}"),
                *(_cell(case["contenders"].get(name), ours) for name in others),
                _over_usual(case),
            ]
        )
    lines = [_setting(result), "Others: their time over ours (their extra MiB).", "", *_aligned(rows)]
    if result["latency"]:
        few = [
            [row["workload"], str(row["rows"]), f"{row['python_us']:.1f}", f"{row['graph_us']:.1f}"]
            for row in result["latency"]
        ]
        lines += ["", *_aligned([["workload", "rows", "us from Python", "us in a graph"], *few])]
    return "\n".join(lines)


def draw_chart(result: dict[str, Any], path: Path) -> None:
    """Throughput of each workload at the run's last shape."""
    from matplotlib.figure import Figure

    last = result["cases"][-1]
    cases = [c for c in result["cases"] if (c["shape"], c["dtype"]) == (last["shape"], last["dtype"])]
    cases = [case for case in cases if not case["beside"]] or cases
    bars = [[name for name in (READ, OURS, *RIVALS) if name in case["contenders"]] for case in cases]
    heights = [len(names) for names in bars]
    figure = Figure(figsize=(8, 0.9 + 0.21 * sum(heights) + 0.3 * len(cases)), layout="constrained")
    panels = figure.subplots(len(cases), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    for panel, case, names in zip(panels, cases, bars, strict=True):
        rates = [case["contenders"][name]["gb_per_s"] for name in names]
        colours = [{OURS: "#0072b2", READ: "#dddddd"}.get(name, "#999999") for name in names]
        labels = [f"{rate:.0f}" if rate >= 100 else f"{rate:.1f}" for rate in rates]
        panel.bar_label(panel.barh(names, rates, color=colours), labels, padding=3, fontsize=9)
        panel.invert_yaxis()
        panel.margins(x=0.08)
        panel.set_title(case["workload"], loc="left", fontsize=10, fontweight="bold")
        panel.tick_params(length=0, labelsize=9)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    panels[-1].set_xlabel("GB/s: the bytes that must move, over the time")
    figure.suptitle(f"{result['hardware']}, {last['dtype']} {last['shape']}", fontsize=11)
    figure.savefig(path, dpi=100)


def _setting(result: dict[str, Any]) -> str:
    return "; ".join([result["hardware"], *(f"{name} {v}" for name, v in result["versions"].items())])


def _cell(other: dict[str, float] | None, ours: dict[str, float]) -> str:
    return "-" if other is None else f"{other['ms'] / ours['ms']:.2f}x ({other['extra_mib']:.0f})"


def _over_usual(case: dict[str, Any]) -> str:
    times = {name: figures["ms"] for name, figures in case["contenders"].items()}
    return f"{times[OURS] / times[BESIDE]:.2f}x {case['beside']}" if case["beside"] else "-"


def _aligned(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]
