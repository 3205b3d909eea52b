"""Comparing two implementations' logits: all at once, or a chunk of rows at a time."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from logitcheck.formats.table import concat
from logitcheck.logits.blind_spots import SKIPS
from logitcheck.logits.inputs import checked_top_k, on_cpu_by_default
from logitcheck.logits.judge import judge
from logitcheck.logits.layout import Layout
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
    """A golden or a dump that is being recorded will let a later check see less than it could."""


@on_cpu_by_default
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
    """Judge whether `actual` gives the same distribution as `expected`, and if not, say where and why.

    Args:
        actual, expected: logits `[..., V]` as a tensor or a NumPy or JAX array, a list of shards, a DTensor,
            a `Logits`, a model's or `generate()`'s output, a `Fingerprint` or a `TopLogprobs`. The last
            leading axis is the position in a sequence.
        mask: True (or 1) for the rows that count.
        targets: the id that each row should predict, never shifted; negative for none. Adds perplexities.
        baseline: a trusted run at `actual`'s precision. Its distance from `expected` sets the limits.
        top_k: how many of each side's likeliest tokens are compared by id.
        input_ids: the token that was read at each position. It is the text that `to_html` shades.
        decode: turns an id into text for the report, as `tokenizer.decode` does.
        sequence_names: what the report calls each sequence.
        dtypes: by side, the precision that it was computed in, such as `{"actual": torch.bfloat16}` for
            results that came back as float32.
        skip: what is left unseen on purpose, and then does not make the result incomplete: "baseline",
            "ids" or "filters". The report names the one that applies.
        limits: a `Limits`, whose names are also taken as keywords, such as `profile=` or `mean_kl=`. With
            neither limits nor a baseline, the less precise dtype picks the profile.

    Under a process group every rank must call this, and all reach the same verdict.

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
    layout = Layout(shape.numel(), shape, names=sequence_names)
    sample = partial(take_sample, rows, read_rows)
    return judge(setting, rows, layout, parsed, skip, sample, decode, (), input_ids)


def assert_logits_close(actual: Any, expected: Any, **options: Any) -> None:
    """Raise an AssertionError with the report unless `compare`, given the same arguments, passes.

    An incomplete comparison raises too.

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
    whole rows, and no reference to a chunk. The result does not depend on where the chunks are cut,
    except that the edges of two filters are looked for from the chunk on in which one first shows.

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

    @on_cpu_by_default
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
        """Measure the next rows, in row-major order. The arguments are those of `compare`."""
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

    @on_cpu_by_default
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
        """Judge all the rows, as logits of the leading `shape` or as sequences of these `lengths`.

        `extra_gates` are the caller's own rules, and count as limits: with them no profile applies unasked.
        `first_positions` are where each sequence's rows begin, if not at 0. `input_ids` has each sequence's
        ids from position 0.
        """
        if self._setting is None or not self._row_count:
            raise ValueError(_NO_ROWS)
        rows = concat(self._chunks)
        layout = Layout(self._row_count, shape, lengths, sequence_names, first_positions)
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
