"""One bundle from its files to its verdict. Whatever goes wrong here stays in this bundle's result."""

import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from logitcheck.checks.dumps.judging.tensors import TensorJudge
from logitcheck.checks.dumps.judging.values import compare_values
from logitcheck.checks.dumps.layout.align import (
    Aligned,
    align_rows,
    align_steps,
    align_tokens,
    extra_leading_axes,
)
from logitcheck.checks.dumps.layout.sequences import TokenPairs
from logitcheck.checks.dumps.layout.unshard import Assembled
from logitcheck.checks.dumps.options import Options
from logitcheck.checks.dumps.pairing.by_name import Bundle
from logitcheck.checks.dumps.read.load import Dump
from logitcheck.checks.dumps.read.names import LENGTH_KEY, LOGITS_KEY
from logitcheck.checks.dumps.read.precision import precision_of, stated_precision
from logitcheck.checks.dumps.records import BundleResult
from logitcheck.checks.dumps.run import DumpedRun
from logitcheck.errors import InputError, LayoutError, described
from logitcheck.verdict.limits import least_precise
from logitcheck.verdict.notes import Notes


@dataclass(frozen=True)
class BundleJudge:
    baseline: DumpedRun
    target: DumpedRun
    noise: DumpedRun | None
    token_pairs: dict[str, Callable[[int], TokenPairs]]
    """The smart aligner's pairs for a micro-batch, by the label of the run to pair with the target."""
    tensors: TensorJudge

    @property
    def options(self) -> Options:
        return self.target.options

    def judge(self, bundle: Bundle) -> tuple[BundleResult, Aligned | None]:
        """The result, and the tensors that were compared, for the caller to draw and let go."""
        first = bundle.actual[0]
        result = BundleResult(bundle.name, bundle.tags, sorted({file.step for file in bundle.actual}), first)
        result.baseline_name = bundle.expected[0].name if bundle.expected else None
        result.paired_by, result.may_fail = bundle.paired_by, self.options.may_fail(bundle.name)
        notes, aligned = result.notes, None
        try:
            aligned = self._compare(bundle, result)
        except Exception as error:
            is_bad_input = isinstance(error, LayoutError | InputError)
            notes.error("error", str(error) if is_bad_input else described(error))
            result.kind = "comparison_error"
            result.fields = {
                "exception_type": type(error).__name__,
                "exception_message": str(error),
                "traceback_str": "" if is_bad_input else traceback.format_exc(),
            }
        if any(note.category == "unreadable" for note in notes.errors):
            result.verdict = "failed"
        elif result.kind == "comparison_error":
            result.verdict = "errored"
        elif notes.errors or (self.options.strict and notes.reservations and result.kind != "skip"):
            result.verdict = "failed"
        else:
            result.verdict = "skipped" if result.kind == "skip" else "passed"
        return result, aligned

    def _compare(self, bundle: Bundle, result: BundleResult) -> Aligned | None:
        notes = result.notes
        if not bundle.expected:
            notes.gap("not_in_baseline", "only the target has this, and no later tensor stands in for it")
            _skip(result, "not_in_baseline", bundle, "target")
            return None
        if not self.options.has_threshold and self.tensors.routing.has_shifted(bundle.name):
            notes.gap("within_experts", "its rows are sorted by expert, and the runs chose other experts")
            _skip(result, "within_experts", bundle, "target")
            return None
        xs = self.baseline.load_readable(bundle.expected, notes)
        ys = self.target.load_readable(bundle.actual, notes)
        if not (xs and ys):
            _skip(result, "unreadable", bundle, "baseline" if xs else "target")
            return None
        result.stage = ys[0].places["pp"].rank if "pp" in ys[0].places else None
        if not all(isinstance(dump.value, Tensor) for dump in xs + ys):
            result.kind, result.fields = "non_tensor", compare_values(xs, ys, notes)
            return None

        is_logits = any(dump.meta.get(LOGITS_KEY) is True for dump in xs + ys)
        result.precision = self.options.precision or least_precise(
            [_precision(xs, self.baseline), _precision(ys, self.target)]
        )
        length = max((own for dump in xs + ys if type(own := dump.meta.get(LENGTH_KEY)) is int), default=0)
        expected, actual = self.baseline.unshard(xs, notes), self.target.unshard(ys, notes)
        for side, other in (expected, "target"), (actual, "baseline"):
            if side.dropped and not side.steps:
                _skip(result, side.dropped, bundle, other)
                return None
            if (layout := side.lone_shard_of) and "rank" not in bundle.tags:
                notes.gap("lone_shard", f"the {side.label} is only one rank's piece, out of {layout}")
        aligned = self._align(expected, actual, bundle, notes)
        if is_logits and aligned.axes and aligned.axes[-1] == ("h",):
            aligned = replace(aligned, axes=(*aligned.axes[:-1], ("v",)))
        expected.steps.clear()  # frees the steps, now that they are joined
        noise = self._aligned_noise(bundle, actual, aligned.actual.shape, notes)
        actual.steps.clear()
        result.compared = expected.share * aligned.shares[0], actual.share * aligned.shares[1]
        self.tensors.judge(result, aligned, noise, length)
        assert result.tensors
        result.tensors.replicated_checks = expected.replica_checks + actual.replica_checks
        return aligned

    def _align(self, side: Assembled, actual: Assembled, bundle: Bundle, notes: Notes) -> Aligned:
        if bundle.paired_by != "name":
            return align_rows(side, actual)
        if pairs := self.token_pairs.get(side.label):
            return align_tokens(side, actual, pairs(bundle.actual[0].duplicate_index), notes)
        return align_steps(side, actual, notes, cut=self.options.aligner == "concat_steps")

    def _aligned_noise(
        self, bundle: Bundle, actual: Assembled, shape: torch.Size, notes: Notes
    ) -> Tensor | None:
        """The noise run's tensor, lined up with the target's."""
        if self.noise is None:
            return None
        try:
            if not bundle.noise:
                raise LayoutError("the noise run lacks this value")
            own = Notes()
            aligned = self._align(self.noise.assemble(bundle.noise), actual, bundle, own)
            noise = aligned.expected
            if own.errors or noise.shape[extra_leading_axes(noise, aligned.actual) :] != shape:
                raise LayoutError("the noise run has other tokens, or another shape")
        except LayoutError as error:
            message = f"no noise floor, so only the fixed limits applied: {error}; dump it there too"
            notes.gap("no_floor", message)
            return None
        return noise.reshape(shape)


def _precision(dumps: list[Dump], run: DumpedRun) -> str:
    return least_precise(
        own
        for dump in dumps
        for own in (stated_precision(dump) or run.precision, precision_of(dump.value.dtype))
    )


def _skip(result: BundleResult, cause: str, bundle: Bundle, available_side: str) -> None:
    files = bundle.expected if available_side == "baseline" else bundle.actual
    result.kind = "skip"
    result.fields = {
        "reason": cause,
        "available_side": available_side,
        "available_bundle_info": {
            "num_files": len(files),
            "files": [{"rank": file.rank, "filename": file.filename} for file in files],
        },
    }
