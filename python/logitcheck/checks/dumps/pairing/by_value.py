"""Partners for the tensors that their names leave without one.

Being near on a sample only pairs two tensors; the pair is then judged like any other. A wrong tensor is near
to nothing, and must not escape by staying unpaired. So the two outputs are paired whatever they hold, and so
are tensors that are left over at the same place in both runs.
"""

from bisect import bisect
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from logitcheck.checks.dumps.layout.align import as_token_rows
from logitcheck.checks.dumps.options import Options
from logitcheck.checks.dumps.pairing.by_name import Bundle, Matches
from logitcheck.checks.dumps.read.index import DumpFile, grouped
from logitcheck.checks.dumps.read.names import GRADIENT_PREFIX, PARAMETER_PREFIX, is_model_output
from logitcheck.checks.dumps.run import DumpedRun
from logitcheck.checks.dumps.tensors.masks import mask_level
from logitcheck.checks.dumps.tensors.measure import as_real
from logitcheck.errors import LayoutError
from logitcheck.replay.matching import RADIUS, Matcher, signature

_SAMPLED_WIDTH = 256


class Signature(NamedTuple):
    """Enough of a tensor to find its partner."""

    kind: tuple[bool, int]  # whether it is a gradient, and its size
    sample: np.ndarray


@dataclass(eq=False)
class _Unpaired:
    files: list[DumpFile]
    signature: Signature

    @property
    def place(self) -> tuple[int, int, int]:
        return _place(self.files[0])


class _Partner(NamedTuple):
    value: _Unpaired
    paired_by: str


def signature_of(files: list[DumpFile], run: DumpedRun) -> Signature | None:
    """None for what is no tensor, or cannot be put together."""
    try:
        rows = as_token_rows(run.assemble(files))
    except (LayoutError, RuntimeError):
        return None
    if not rows.numel():
        return None
    # Cut by size alone, so that [t, n, d] meets [t, n * d].
    flat = as_real(rows, rows)[0].view(-1)
    width = min(len(flat), _SAMPLED_WIDTH)
    matrix = flat[: len(flat) // width * width].view(-1, width)
    sample = signature(matrix if matrix.is_floating_point() else matrix.double())
    kind = files[0].name.startswith(GRADIENT_PREFIX), rows.numel()
    return Signature(kind, np.where(np.isfinite(sample) & (sample > mask_level(sample)), sample, 0))


def match_by_value(matches: Matches, baseline: DumpedRun, target: DumpedRun) -> Matches:
    lone = [bundle.actual for bundle in matches.bundles if not bundle.expected]
    xs, ys = _unpaired(matches.expected_only, baseline), _unpaired(lone, target)
    named = [bundle for bundle in matches.bundles if bundle.expected]
    partners: dict[_Unpaired, _Partner] = {}
    x = _output(xs, [bundle.expected for bundle in named], baseline)
    y = _output(ys, [bundle.actual for bundle in named], target)
    if x and y:
        partners[y] = _Partner(x, "role")
    matcher: Matcher[_Unpaired] = Matcher()
    for x in xs:
        matcher.add(*x.signature, x)
    _pair_nearest(ys, matcher, partners)
    taken = {partner.value for partner in partners.values()}
    # A module's output is often its parent's too, and such a copy of a paired value needs no partner.
    taken |= {
        x
        for x in xs
        if np.ptp(x.signature.sample) and matcher.nearest(*x.signature, taken.__contains__)[1] == 0
    }
    _pair_by_place([x for x in xs if x not in taken], ys, named, partners, target.options)

    found = {y.files[0]: partner for y, partner in partners.items()}
    used = {x.files[0] for x in taken} | {partner.value.files[0] for partner in partners.values()}
    bundles = [
        replace(bundle, expected=partner.value.files, paired_by=partner.paired_by)
        if (partner := found.get(bundle.actual[0]))
        else bundle
        for bundle in matches.bundles
    ]
    return replace(
        matches,
        bundles=bundles,
        expected_only=[files for files in matches.expected_only if files[0] not in used],
    )


def _place(file: DumpFile) -> tuple[int, int, int]:
    return file.step, file.rank, file.dump_index


def _unpaired(groups: list[list[DumpFile]], run: DumpedRun) -> list[_Unpaired]:
    values = [_Unpaired(files, found) for files in groups if (found := signature_of(files, run))]
    return sorted(values, key=lambda value: value.place)


def _output(lone: list[_Unpaired], named: list[list[DumpFile]], run: DumpedRun) -> _Unpaired | None:
    """A side's last logits, else the model's first output, else its last value; None if a name paired it."""
    files = [
        file
        for file in [value.files[0] for value in lone] + [own[0] for own in named]
        if not file.name.startswith((GRADIENT_PREFIX, PARAMETER_PREFIX))
        and not run.options.user_skips(file.name)
    ]
    latest_first = sorted(files, key=_place, reverse=True)
    last = next((file for file in latest_first if run.holds_logits(file)), None)
    outputs = [file for file in reversed(latest_first) if is_model_output(file.name)]
    last = last or next(iter(outputs + latest_first), None)
    return next((value for value in lone if value.files[0] is last), None)


def _pair_nearest(
    ys: list[_Unpaired], matcher: Matcher[_Unpaired], partners: dict[_Unpaired, _Partner]
) -> None:
    """The nearest pairs first, since neighbouring layers are near too."""
    # Constants, such as zeros, are near to their like without being the same value.
    nearest = {y: matcher.nearest(*y.signature) for y in ys if np.ptp(y.signature.sample)}
    claims = {partner.value: nearest[y][1] for y, partner in partners.items() if y in nearest}
    for y, (x, distance) in sorted(nearest.items(), key=lambda item: item[1][1]):
        if x is None or distance >= RADIUS or y in partners:
            continue
        if distance <= 2 * claims.setdefault(x, distance):  # else it is only a neighbour of x's own partner
            partners[y] = _Partner(x, "value")


def _pair_by_place(
    xs: list[_Unpaired],
    ys: list[_Unpaired],
    named: list[Bundle],
    partners: dict[_Unpaired, _Partner],
    options: Options,
) -> None:
    """Leftovers of one size that lie between the same pairs, or that are the only two of their size."""
    anchors = sorted(
        [(y.place, partner.value.place) for y, partner in partners.items()]
        + [(_place(bundle.actual[0]), _place(bundle.expected[0])) for bundle in named]
    )
    x_groups, y_groups = (
        grouped(
            (value for value in own if not options.user_skips(value.files[0].name)),
            lambda value: value.signature.kind,
        )
        for own in (xs, [y for y in ys if y not in partners])
    )
    for kind, own in y_groups.items():
        free = x_groups.get(kind, [])
        for y in own:
            at = bisect(anchors, y.place, key=lambda anchor: anchor[0])
            start, stop = (
                anchors[at - 1][1] if at else (-1,),
                anchors[at][1] if at < len(anchors) else (np.inf,),
            )
            fitting = (x for x in free if len(own) == len(free) == 1 or start < x.place < stop)
            if x := next(fitting, None):
                free.remove(x)
                partners[y] = _Partner(x, "place")
