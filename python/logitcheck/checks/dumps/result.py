"""What a comparison of two dump directories found, and its JSON Lines records."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from logitcheck.checks.dumps.options import Options
from logitcheck.checks.dumps.output.chart import bundle_chart
from logitcheck.checks.dumps.output.tables import InputTable
from logitcheck.checks.dumps.output.wording import Wording
from logitcheck.checks.dumps.read.index import DumpDirectory, grouped
from logitcheck.checks.dumps.records import BundleResult
from logitcheck.checks.dumps.review.gaps import Omissions
from logitcheck.report.blocks import Block, Fields, Text, Verbosity, section
from logitcheck.report.strict_json import jsonable
from logitcheck.report.text import counted
from logitcheck.verdict.coverage import Coverage
from logitcheck.verdict.gate import Cause, Gate
from logitcheck.verdict.limits import DEFAULT_REL_DIFF, Limits
from logitcheck.verdict.notes import Notes
from logitcheck.verdict.result import Result

_VERDICTS = ("passed", "failed", "skipped", "errored")


@dataclass(eq=False, repr=False)
class DumpComparison(Result):
    """The result of `compare_dumps`. It is true if it passed, and prints as the report.

    Its `causes` are those of the first divergence, and its `gates` name the bundle nearest to each limit.

    Attributes:
        bundles: One entry for each value of the target, in the order in which it was computed. Each has:

            - `name` and `tags`, and the `baseline_name` that it was paired with;
            - `paired_by`: "name", or with `match_by_value` also "value", "role" or "place";
            - `verdict`: "passed", "failed", "skipped" or "errored", for the part of it that was compared;
            - `rel_diff`, `gates`, `causes`, and `messages`, which say why it did not pass;
            - `precision`: the lower of the two runs' precisions, which chose its limit;
            - `logits`: for logits, the `Comparison` of their distributions, and otherwise None;
            - `excused_tokens`: how many tokens were left out because they went to other experts;
            - `undone_by`: the later value from which its difference is gone, if the model undoes it.

    Examples:
        >>> for directory in "reference", "port":
        ...     with lc.Dumper(None, directory) as dumper:
        ...         dumper.dump("hidden", torch.ones(4, 8))
        >>> lc.compare_dumps("reference", "port").summary
        {'total': 1, 'passed': 1, 'failed': 0, 'skipped': 0, 'errored': 0}
    """

    options: Options
    baseline: DumpDirectory
    target: DumpDirectory
    noise: DumpDirectory | None
    tables: list[InputTable]
    bundles: list[BundleResult]
    omissions: Omissions
    notes: Notes  # on the comparison as a whole, which fails if and only if there is an error here
    other_inputs: Cause | None = None

    def __post_init__(self) -> None:
        self.given = self.options.given
        self.gaps, self.resolution = [note.message for note in self.omissions.gaps], self.omissions.resolution
        self._binding = [b for b in self.bundles if b.verdict == "passed" or not b.may_fail]
        self.gates = self._counting_gates() + self._tightest_gates()
        first = self.first_divergence
        self.causes, self.hints = [], []
        # Ids that differ explain nothing if the first value agrees, as with a renumbered vocabulary.
        compared = (bundle for bundle in self.bundles if bundle.kind != "skip")
        if self.other_inputs and self.failures and first is next(compared, None):
            self.causes = [self.other_inputs]
        elif first and self.failures:
            self.causes = list(first.causes)
            if first.logits is not None:
                known = {cause.kind for cause in self.causes}
                self.causes += [cause for cause in first.logits.causes if cause.kind not in known]
                self.hints = list(first.logits.hints)
        self.hints += self._advice()
        self.warnings = [note.message for note in self.notes.warnings]
        self.warnings += [f"{b.label}: {note.message}" for b in self.bundles for note in b.notes.warnings]

    @property
    def coverage(self) -> Coverage:
        compared = [b for b in self.bundles if b.verdict in ("passed", "failed") and b.size != 0]
        limits = {gate.name for b in compared for gate in b.gates}
        has_equalities = any(b.kind == "non_tensor" for b in compared)
        return Coverage(
            rows=len(compared), limits=len(limits) + has_equalities, values=self.omissions.share.value
        )

    @property
    def parts(self) -> list[Result]:
        """The comparisons of logits, but for those that are allowed to fail."""
        return [bundle.logits for bundle in self._binding if bundle.logits is not None]

    @property
    def unseen(self) -> list[str]:
        # `gaps` already has those of the parts and of the coverage, under the names of their bundles.
        return list(self.gaps)

    @property
    def limits(self) -> Limits:
        """The limits that held for all bundles. Those that vary from bundle to bundle are in `gates`."""
        options, has_noise = self.options, self.noise is not None
        limits = (
            dict(options.logit_limits(has_noise)) if any(b.logits is not None for b in self.bundles) else {}
        )
        if options.has_threshold:
            limits["rel_diff"] = options.rules[0][1].threshold
        if has_noise:
            limits["noise_factor"] = self.given.noise_factor
        return Limits(**limits, compared_values=self.given.compared_values)

    @property
    def summary(self) -> dict[str, int]:
        """The number of bundles in `total`, and how many `passed`, `failed`, `skipped`, `errored`."""
        counts = Counter(bundle.verdict for bundle in self.bundles)
        return {"total": len(self.bundles), **{verdict: counts[verdict] for verdict in _VERDICTS}}

    @property
    def first_divergence(self) -> BundleResult | None:
        """The first bundle in execution order whose values were compared and found to differ.

        One that is allowed to fail, or whose difference the model undoes, comes after all others.
        """
        differing = [
            bundle
            for bundle in self.bundles
            if bundle.kind in ("comparison", "non_tensor")
            and any(note.category != "unreadable" for note in bundle.notes.errors)
        ]
        return min(differing, key=lambda bundle: (bundle.may_fail, bool(bundle.undone_by)), default=None)

    @property
    def headline(self) -> str:
        (_, total), *counts = self.summary.items()
        parts = ", ".join(f"{count:,} {verdict}" for verdict, count in counts if count or verdict == "passed")
        return f"{self.status.upper()}: {counted(total, 'bundle')}; {parts}"

    def records(self) -> list[dict[str, Any]]:
        """The records of the JSON Lines report. Bundles are ordered by the target's rank and `dump_index`.

        Every record has `errors`, `gaps`, `resolutions`, `warnings` and `infos`, which are lists of
        `{kind, category, message}`, and a `type`:

        - `config`: the options in force, under `config`.
        - `rank_info`, `input_ids`: a `label` and `rows`, if `input_ids` was dumped.
        - `warning`: messages about the run as a whole.
        - `comparison`: `baseline` and `target` (`shape`, `dtype`, `stats`, `sample`), `unified_shape`,
          `shape_mismatch`, `diff`, `replicated_checks`, `logits` and `noise`; for float32 against bfloat16,
          `diff_downcast` and `downcast_dtype`. `stats` is over the finite elements, and counts the others.
          Percentiles of over 32,768 elements come from a fixed sample, and `percentiles_exact` says so.
        - `non_tensor`: `baseline_value`, `target_value`, `baseline_type`, `target_type`, `values_equal`.
        - `skip`: `reason` (`not_in_baseline`, `no_dims`, `no_parallel_axis`, `within_experts` or
          `unreadable`), `available_side`, `available_bundle_info`.
        - `comparison_error`: `exception_type`, `exception_message`, `traceback_str`.
        - `summary`, always last: the five counts, `compared_values`, `first_divergence`, and the run's
          `verdict` (its `status`), `unseen` and `resolution`.

        A bundle's record also has `name`, `tags`, `verdict`, `execution_index`, `location.step`,
        `baseline_name`, `paired_by`, `undone_by`, `precision`, `excused_tokens` and `causes`. NaN and
        infinity are None, as readers of SGLang's reports expect. Inside `logits`, a `Comparison`'s own JSON,
        they are strings.
        """
        return jsonable(list(self._records()), non_finite=lambda _: None)

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"records": self.records()}

    def blocks(self, verbosity: Verbosity = "normal") -> list[Block]:
        first = self.first_divergence
        words = Wording(self.bundles, first, verbosity == "verbose")
        blocks = [
            words.directories({"baseline": self.baseline, "target": self.target, "noise": self.noise}),
            *words.first_divergence(),
        ]
        if verbosity != "minimal":
            blocks += [*words.growth(), *words.other_bundles(), *words.tables(self.tables)]
        blocks += words.notes(self.notes, with_infos=verbosity != "minimal")
        if self.failures:
            blocks += section((Text(gap, depth=1) for gap in self.unseen), "Not seen")
        elif verbosity != "minimal":
            blocks += section((Text(line, depth=1) for line in self.resolution), "Resolution")
        blocks += self._verdict_blocks()
        reasons = [note.message for note in self.notes.errors if note.category not in ("failed", "errored")]
        if first:
            reasons.append(f"{'allowed to fail' if first.may_fail else 'first divergence'}: {first.label}")
        reasons += [f"likely cause: {cause.message}" for cause in self.causes if cause is self.other_inputs]
        reasons += self._advice()
        return [*blocks, *(Text(reason, depth=1) for reason in reasons), Fields({"summary": self.summary})]

    def figures(self) -> list[Block]:
        logits = [(bundle.logits, bundle.label) for bundle in self.bundles if bundle.logits is not None]
        worst = sorted(logits, key=lambda pair: -pair[0].tightest.usage)[:1]
        figures = [figure for found, label in worst for figure in found.figures(f"Tensor: {label}.")]
        return [*bundle_chart(self.bundles, self.first_divergence), *figures]

    def _counting_gates(self) -> list[Gate]:
        """One for each kind of error in `notes`, so that the gates hold if and only if it has none."""
        counts = Counter(note.category for note in self.notes.errors)
        verdicts = Counter(bundle.verdict for bundle in self._binding)
        gates = [
            Gate("failed_bundles", verdicts["failed"], 0),
            Gate("errored_bundles", self.summary["errored"], 0),
            Gate("compared_values", self.omissions.share.value, self.options.least_share, at_least=True),
        ]
        counted_above = "failed", "errored", "compared_values"
        return gates + [Gate(name, count, 0) for name, count in counts.items() if name not in counted_above]

    def _tightest_gates(self) -> list[Gate]:
        """For each figure, the bundle that came nearest to its limit, or went furthest past it."""
        gates = grouped(((gate, b) for b in self._binding for gate in b.gates), lambda pair: pair[0].name)
        tightest = (max(own, key=lambda pair: pair[0].usage) for own in gates.values())
        return [
            replace(gate, where=f"{bundle.label} {gate.where or ''}".strip()) for gate, bundle in tightest
        ]

    def _advice(self) -> list[str]:
        advice, first = [], self.first_divergence
        is_by_default = self.noise is None and not self.options.has_threshold
        if first and first.undone_by and not first.may_fail:
            advice.append("the model undoes every difference; if they are meant, give --allow-failed-pattern")
        elif first and self.other_inputs:
            advice += [] if self.other_inputs in self.causes else [self.other_inputs.message]
        elif first and is_by_default and _may_be_lower_precision(first):
            advice.append(
                "this is the limit for float32, since the dumps show no lower precision; if a run used 16 "
                "bits or TF32, give --precision, or measure its rounding with --noise-path"
            )
        lone = {note.category for note in self.omissions.gaps + self.omissions.left_out}
        if {"baseline_only", "not_in_baseline"} <= lone and not self.options.match_by_value:
            advice.append(
                "each side has names that the other lacks; --match-by-value pairs tensors by what they hold"
            )
        return advice

    def _records(self) -> Iterator[dict[str, Any]]:
        quiet = Notes().to_fields()
        paths = {"baseline_path": str(self.baseline.path), "target_path": str(self.target.path)}
        yield {"type": "config", "config": paths | self.options.to_dict(), **quiet}
        for table in self.tables:
            yield {"type": table.kind, "label": table.label, "rows": table.rows, **quiet}
        if self.notes.warnings or self.notes.infos:
            yield {
                "type": "warning",
                **Notes(warnings=self.notes.warnings, infos=self.notes.infos).to_fields(),
            }
        for index, bundle in sorted(
            enumerate(self.bundles), key=lambda pair: (pair[1].first_file.rank, pair[1].first_file.dump_index)
        ):
            yield {
                "type": bundle.kind,
                "name": bundle.name,
                "baseline_name": bundle.baseline_name,
                "paired_by": bundle.paired_by,
                "undone_by": bundle.undone_by,
                "precision": bundle.precision,
                "excused_tokens": bundle.excused_tokens,
                "tags": bundle.tags,
                "verdict": bundle.verdict,
                "execution_index": index,
                "location": {"step": bundle.steps[0] if len(bundle.steps) == 1 else None},
                **(vars(bundle.tensors) if bundle.tensors else bundle.fields),
                "causes": bundle.causes,
                **bundle.notes.to_fields(),
            }
        first = self.first_divergence
        yield {
            "type": "summary",
            **self.summary,
            "compared_values": self.omissions.share.value,
            "verdict": self.status,
            "unseen": self.unseen,
            "resolution": self.resolution,
            "first_divergence": first
            and {"name": first.name, "tags": first.tags, "rel_diff": first.rel_diff},
            **Notes(self.notes.errors, self.omissions.gaps).to_fields(),
        }


def _may_be_lower_precision(bundle: BundleResult) -> bool:
    """Whether 16-bit rounding could explain a float32 failure: the error is small, and nearly everywhere."""
    diff = bundle.tensors.diff if bundle.tensors else None
    if diff is None or bundle.precision != "float32":
        return False
    return 0 < diff.rel_diff < DEFAULT_REL_DIFF and 2 * diff.num_different > (bundle.size or 0)
