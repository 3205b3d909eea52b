"""Comparing two implementations' logits: all at once, or a chunk of rows at a time."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from logitcheck.formats.table import concat
from logitcheck.logits.blind_spots import SKIPS
from logitcheck.logits.inputs import checked_top_k, cpu_by_default
from logitcheck.logits.judge import judge
from logitcheck.logits.layout import RowLayout
from logitcheck.logits.measure import Setting, measure
from logitcheck.logits.result import Comparison
from logitcheck.logits.rows import Rows, Sample
from logitcheck.logits.sampling import take_sample
from logitcheck.logits.top_tokens import Decode
from logitcheck.verdict.gate import Gate
from logitcheck.verdict.limits import LOGIT_LIMITS, Limits, least_precise
from logitcheck.verdict.skip import Skip, checked_skip

_NO_ROWS = "the logits have no rows, so there is nothing to compare"


class WeakCheckWarning(UserWarning):
    """Warns, while a golden or a dump is recorded, that a later check of it will not see everything."""


@cpu_by_default()
def compare(
    actual: Any,
    expected: Any,
    *,
    mask: Any = None,
    targets: Any = None,
    baseline: Any = None,
    top_k: int = 20,
    input_ids: Any = None,
    decode: Decode | None = None,
    sequence_names: Sequence[str] | None = None,
    dtypes: Mapping[str, Any] | None = None,
    skip: Skip = None,
    limits: Limits | None = None,
    **named_limits: Any,
) -> Comparison:
    """Judge whether two sets of logits give the same distribution, and if not, say where and why.

    A row is the logits of one position. The call waits for the device, and judges on the CPU. Under a process
    group every rank must call it, and all reach the same verdict.

    Args:
        actual: The logits under test, `[..., V]`, where the axis before `V` is the position in a sequence.
            They may be a tensor, a NumPy or JAX array, a list of vocabulary shards, a DTensor, a `Logits`,
            the output of a model or of `generate()`, a `Fingerprint` or a `TopLogprobs`. float8 is widened,
            and float64 is rounded to float32.
        expected: The reference's logits, in any of those forms.
        mask: True (or 1) for the rows that count, in the logits' leading shape. By default all count.
        targets: The id that each row should predict, or a negative number for none. They are not shifted.
            The result then has both sides' perplexity.
        baseline: The logits of a trusted run at `actual`'s precision. Their distance from `expected` is the
            noise floor, from which the limits follow.
        top_k: Over how many of each side's likeliest tokens the logprob gap is measured.
        input_ids: The token that was read at each position. `to_html` shows this text.
        decode: Turns an id into text for the report, as `tokenizer.decode` does.
        sequence_names: A name for each sequence, for the report.
        dtypes: The precision that a side was computed in, where its dtype does not show it. For example,
            `{"actual": torch.bfloat16}` for results that came back as float32.
        skip: What you accept not seeing, so that it does not make the result incomplete: "baseline", "ids"
            or "filters". An incomplete report names the one that applies.
        limits: The limits to apply. With neither limits nor a baseline, the less precise side's dtype picks
            a profile.
        **named_limits: Limits by name, such as `profile="bfloat16"`, `mean_kl=1e-4` or `noise_factor=5`.

    Returns:
        The verdict, which is true only if it passed. Its `str()` is the report.

    Raises:
        ValueError: The shapes differ, or the mask selects no row.

    Examples:
        >>> expected = 3 * torch.randn(2, 16, 1000)
        >>> lc.compare(expected.bfloat16(), expected).passed
        True
        >>> lc.compare(expected / 0.7, expected).causes[0].kind
        'scale'
    """
    parsed, skip = Limits.given(LOGIT_LIMITS, limits, **named_limits), checked_skip(skip, SKIPS)
    sides = {"actual": actual, "expected": expected, "baseline": baseline}
    setting, shape, rows, read_rows = measure(sides, dtypes, mask, targets, checked_top_k(top_k), parsed)
    if not shape.numel():
        raise ValueError(_NO_ROWS)
    layout = RowLayout(shape.numel(), shape, names=sequence_names)
    sample = partial(take_sample, rows, read_rows)
    return judge(setting, rows, layout, parsed, skip, sample, decode, (), input_ids)


def assert_logits_close(actual: Any, expected: Any, **options: Any) -> None:
    """Run `compare`, and raise with its report unless it passes.

    Args:
        actual: The logits under test.
        expected: The reference's logits.
        **options: Any other arguments of `compare`.

    Raises:
        AssertionError: The comparison failed, or is incomplete.

    Examples:
        >>> expected = 3 * torch.randn(2, 16, 1000)
        >>> lc.assert_logits_close(expected.bfloat16(), expected)
    """
    __tracebackhide__ = True
    comparison = compare(actual, expected, **options)
    if not comparison.passed:
        raise AssertionError(str(comparison))


class ComparisonStream:
    """`compare` for logits that come in chunks: `add` each one, then `finish`.

    It keeps about 200 bytes a row (600 for fingerprints, and more with a baseline), copies of at most 32
    whole rows, and no reference to a chunk. The result does not depend on where the chunks are cut, with one
    exception: allowance for filters on both sides is made only from the chunk that first shows them.

    Args:
        top_k: As for `compare`.
        skip: As for `compare`.
        limits: As for `compare`.
        **named_limits: Limits by name, as for `compare`.

    Examples:
        >>> stream = lc.ComparisonStream()
        >>> for expected in 3 * torch.randn(4, 16, 1000):
        ...     stream.add(expected.bfloat16(), expected)
        >>> stream.finish((4, 16)).passed
        True
    """

    def __init__(
        self, *, top_k: int = 20, skip: Skip = None, limits: Limits | None = None, **named_limits: Any
    ) -> None:
        self._limits = Limits.given(LOGIT_LIMITS, limits, **named_limits)
        self._skip = checked_skip(skip, SKIPS)
        self._top_k = checked_top_k(top_k)
        self._setting: Setting | None = None
        self._chunks: list[Rows] = []
        self._row_count = 0
        self._is_filtered = False
        self._sample: Sample | None = None

    @cpu_by_default()
    def add(
        self,
        actual: Any,
        expected: Any,
        *,
        mask: Any = None,
        targets: Any = None,
        baseline: Any = None,
        dtypes: Mapping[str, Any] | None = None,
    ) -> None:
        """Measure the next rows. Chunks are joined end to end, each with its leading axes flattened.

        Args:
            actual: These rows of the logits under test, in any form that `compare` takes.
            expected: The same rows of the reference.
            mask: True (or 1) for the rows that count.
            targets: The id that each row should predict.
            baseline: The same rows of a trusted run. Give it for every chunk or for none.
            dtypes: The precision that a side was computed in, as for `compare`.
        """
        sides = {"actual": actual, "expected": expected, "baseline": baseline}
        setting, shape, rows, read_rows = measure(
            sides, dtypes, mask, targets, self._top_k, self._limits, is_filtered=self._is_filtered
        )
        if self._setting is not None:
            setting = _merged(self._setting, setting)
            if _top_ks(rows) != _top_ks(self._chunks[0]):
                raise ValueError("the fingerprints of every chunk must have the same top_k")
        self._setting = setting
        self._is_filtered |= rows.edges is not None and bool(rows.edges.is_moved.any())
        self._sample = take_sample(rows, read_rows, self._sample, self._row_count)
        self._chunks.append(rows)
        self._row_count += shape.numel()

    @cpu_by_default()
    def finish(
        self,
        shape: Sequence[int] | None = None,
        *,
        lengths: Sequence[int] | None = None,
        decode: Decode | None = None,
        sequence_names: Sequence[str] | None = None,
        extra_gates: Sequence[Gate] = (),
        first_positions: Sequence[int] | None = None,
        input_ids: Any = None,
    ) -> Comparison:
        """Judge all the rows so far. With neither `shape` nor `lengths`, they are one sequence.

        Args:
            shape: The leading shape of the whole logits, such as `(batch, length)`.
            lengths: The number of rows in each sequence, if they are not equally long.
            decode: Turns an id into text for the report.
            sequence_names: A name for each sequence, for the report.
            extra_gates: Your own measurements with their limits, which join the verdict. They count as
                limits, so a profile then applies only if you named one.
            first_positions: The position of each sequence's first row, if that is not 0.
            input_ids: Each sequence's token ids, from position 0. `to_html` shows this text.

        Returns:
            The verdict, as `compare` gives it.
        """
        if self._setting is None or not self._row_count:
            raise ValueError(_NO_ROWS)
        rows = concat(self._chunks)
        layout = RowLayout(self._row_count, shape, lengths, sequence_names, first_positions)
        self._chunks = [rows]
        sample = self._sample
        return judge(
            self._setting,
            rows,
            layout,
            self._limits,
            self._skip,
            lambda: sample,
            decode,
            extra_gates,
            input_ids,
        )


def _top_ks(rows: Rows) -> tuple[int, int]:
    return rows.expected.top_ids.shape[-1], rows.actual.top_ids.shape[-1]


def _merged(earlier: Setting, later: Setting) -> Setting:
    if earlier.vocab_size != later.vocab_size:
        raise ValueError(f"the vocabulary changes from {earlier.vocab_size} to {later.vocab_size} columns")
    if earlier.dtypes.keys() != later.dtypes.keys():
        raise ValueError("give a baseline for every chunk or for none")
    if (earlier.is_lower_bound, earlier.lists) != (later.is_lower_bound, later.lists):
        raise ValueError("give fingerprints for every chunk or for none")
    dtypes = {side: least_precise([dtype, later.dtypes[side]]) for side, dtype in earlier.dtypes.items()}
    return replace(earlier, dtypes=dtypes, notes=tuple(dict.fromkeys(earlier.notes + later.notes)))
