"""The outcome of checking a live model."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from logitcheck.logits.result import Comparison
from logitcheck.replay.source import SourceLine
from logitcheck.replay.weights.differences import WeightDifference
from logitcheck.report.blocks import (
    Block,
    Chart,
    ChartPoint,
    Code,
    Column,
    Fields,
    Heading,
    Row,
    Table,
    Text,
    Verbosity,
    section,
)
from logitcheck.report.text import counted, number, some_of
from logitcheck.verdict.coverage import Coverage
from logitcheck.verdict.gate import Cause, Gate
from logitcheck.verdict.result import Result

_MODULE_COLUMNS = (
    Column("module", keep="end"),
    *(Column(title, is_number=True) for title in ("error", "floor", "ratio")),
    Column("in"),
    Column("probe"),
)
_ROWS_SHOWN = 5


@dataclass(frozen=True)
class ModuleError:
    """A module's relative error and its noise floor, on the probe and in the dtype where it did worst."""

    name: str
    error: float
    floor: float
    ratio: float  # error over floor; or that of the worst token, if it is much larger
    passed: bool
    probe: str
    dtype: str


@dataclass(frozen=True)
class ProbeRun:
    name: str
    title: str
    status: str  # "passed", "failed" or "not run"
    tokens: int
    remark: str = ""
    unit: str = "token"  # or "example", for inputs that are not tokens


@dataclass(frozen=True)
class ModuleFault:
    module: str  # its dotted name in actual; "" is the model itself
    expected_module: str | None  # its counterpart in expected
    finding: str
    position: int | None = None  # of the first wrong token, where earlier ones are right
    argument: str | None = None  # the name of the wrong argument, where the module passes one to another
    lines: Sequence[SourceLine] = ()  # of actual's code, likeliest first

    def blocks(self) -> list[Block]:
        return [Code(self.lines)] if self.lines else []


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ModelResult(Result):
    """What `check_model` found. It is true only if the check passed, and its `str()` is the report.

    It also has all that every `Result` has, such as `status`, `unseen`, `resolution` and `to_html`.

    Attributes:
        faults: The first fault, and up to two more that the same probe showed. Each has its `module`, its
            `expected_module`, the `lines` that made the wrong value, and the name of the `argument` if the
            module passes a wrong one on.
        probe: The name of the probe that failed, `"weights"` if only a weight is wrong, or None.
        modules: Every module that was compared, in the order in which they ran. Each has its `name`, its
            relative `error`, its noise `floor`, their `ratio` and whether it `passed`, with the `probe` and
            the `dtype` in which that ratio was worst.
        probes: Each probe's `name`, `title` and number of `tokens`. Its `status` is `"passed"`, `"failed"` or
            `"not run"`, and its `remark` says why it did not run.
        weights: The weights that differ, each with its `name`, a `kind` and a `message`. The kinds are
            `missing`, `transposed`, `swapped`, `permuted`, `untied`, `rounded` (to another dtype),
            `quantised` (rounded to even steps), `scaled`, `rows` and `values`.
        opaque: The compiled and the quantised modules, which were judged only from outside.
        logits: The `Comparison` of the logits on the probe that failed, or else on the first probe. It is
            None for a model without logits.
        finding: The headline, without the verdict.
        details: The sentences below the headline.

    Examples:
        >>> import logitcheck as lc
        >>> from torch import nn
        >>> result = lc.check_model(nn.Sequential(nn.Embedding(50, 16), nn.Linear(16, 50)), probes="batched")
        >>> result.module, [module.name for module in result.modules]
        (None, ['0', '1', ''])
    """

    gates: Sequence[Gate]
    causes: Sequence[Cause]
    gaps: Sequence[str]
    resolution: Sequence[str]
    warnings: Sequence[str] = ()
    hints: Sequence[str]
    faults: Sequence[ModuleFault]
    probe: str | None
    modules: Sequence[ModuleError]
    probes: Sequence[ProbeRun]
    weights: Sequence[WeightDifference]
    opaque: Sequence[str]
    logits: Comparison | None
    logit_gates: Sequence[Gate] = ()  # by which `logits` were judged, in place of their own gates
    finding: str
    details: Sequence[str]

    @property
    def module(self) -> str | None:
        """The first faulty module's dotted name in `actual`: `""` for the model's own `forward`, or None."""
        return self.faults[0].module if self.faults else None

    @property
    def expected_module(self) -> str | None:
        """The faulty module's counterpart in `expected`, or None."""
        return self.faults[0].expected_module if self.faults else None

    @property
    def position(self) -> int | None:
        """The position of the first wrong token if the tokens before it are right, and else None."""
        return self.faults[0].position if self.faults else None

    @property
    def source(self) -> list[tuple[str, int]]:
        """Up to 8 `(file, line)` in `actual`'s code that made the wrong value, likeliest first."""
        return [(file, line) for fault in self.faults[:1] for file, line, _ in fault.lines]

    @property
    def coverage(self) -> Coverage:
        tokens = sum(run.tokens for run in self.probes if run.status != "not run")
        return Coverage(tokens, sum(math.isfinite(gate.limit) for gate in self.gates))

    @property
    def headline(self) -> str:
        return f"{self.status.upper()}: {self.finding}"

    def blocks(self, verbosity: Verbosity = "normal") -> list[Block]:
        names: tuple[str, ...] = ("module", "expected_module", "probe", "position", "source", "faults")
        names += ("modules", "probes", "weights", "opaque", "finding")
        fields = Fields({name: getattr(self, name) for name in names})
        blocks = [fields, *self._verdict_blocks(), *(Text(detail, depth=1) for detail in self.details)]
        blocks += self._cause_blocks()
        for fault in self.faults[:1]:
            blocks += section(fault.blocks(), "Lines that made it, likeliest first")
        for earlier, fault in pairwise(self.faults):
            is_repeated = fault.lines and fault.lines == earlier.lines  # as in each layer of a model
            blocks.append(Heading(f"Another fault: {fault.finding}", "failed"))
            blocks += [Text("The same lines made it.", depth=1)] if is_repeated else fault.blocks()
        if verbosity != "minimal":
            shown = None if verbosity == "verbose" else _ROWS_SHOWN
            blocks += [*self._module_blocks(shown), *self._weight_blocks(shown), *self._probe_blocks()]
            blocks += self._gate_blocks()
        return [*blocks, *self._warning_blocks()]

    def figures(self) -> list[Block]:
        points = [_point(order, module) for order, module in enumerate(self.modules)]
        named = (point for point, one in zip(points, self.modules, strict=True) if one.name == self.module)
        names = {"value": "relative error", "floor": "rounding noise"}
        chart = Chart(
            "Each module's error", "modules, in execution order", names, points, {}, next(named, None)
        )
        figures: list[Block] = [chart] if points else []
        if self.logits is not None:
            # Once a module has failed, that probe's logits are only shown, and may have no gate.
            gates, failed = list(self.logit_gates), (run for run in self.probes if run.status == "failed")
            probe = gates[0].where if gates else next(failed, self.probes[0]).title
            figures += replace(self.logits, gates=gates).figures(f"Probe: {probe}.")
        return figures

    def _module_blocks(self, shown: int | None) -> list[Block]:
        failed = [module for module in self.modules if not module.passed]
        if shown is None:
            title, chosen = "Modules", self.modules
        elif failed:
            faulty = {fault.module for fault in self.faults}
            title = f"Modules that fail, {len(failed)} of {len(self.modules)}"
            title += f", of which {shown} are shown" if len(failed) > shown else ""
            chosen = sorted(failed, key=lambda one: one.name not in faulty)[:shown]
        else:
            title, chosen = (
                "Modules nearest their limit",
                sorted(self.modules, key=lambda one: -one.ratio)[:3],
            )
        rows = [
            Row(
                [
                    one.name or "(the model)",
                    *map(number, (one.error, one.floor, one.ratio)),
                    one.dtype,
                    one.probe,
                ],
                "" if one.passed else "failed",
            )
            for one in chosen
        ]
        return section([Table(_MODULE_COLUMNS, rows)] if rows else [], title)

    def _weight_blocks(self, shown: int | None) -> list[Block]:
        lines = [difference.message for difference in self.weights[:shown]]
        if rest := [difference.name for difference in self.weights[len(lines) :]]:
            lines.append(f"Also {some_of(rest, 2)}")
        title = "Weights that differ"
        if not self.failures:
            title += ", to no effect on the probes"
        elif all(cause.kind != "weights" for cause in self.causes):
            title += ", but were not shown to be the cause"
        return section((Text(line, depth=1) for line in lines), title)

    def _probe_blocks(self) -> list[Block]:
        marks = {"passed": "ok", "failed": "FAIL", "not run": "not run"}
        rows = [
            Row(
                [marks[run.status], run.title, counted(run.tokens, run.unit)],
                "failed" if run.status == "failed" else "",
            )
            for run in self.probes
            if run.status != "not run" or run.remark
        ]
        return section([Table((Column(), Column(), Column(is_number=True)), rows)], "Probes")


def _point(order: int, one: ModuleError) -> ChartPoint:
    remark = f"ratio {number(one.ratio)} in {one.dtype}, probe {one.probe}"
    name = one.name or "(the model)"
    return ChartPoint(
        name, order, one.error, floor=one.floor, role="" if one.passed else "failed", remark=remark
    )
