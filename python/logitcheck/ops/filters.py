"""Top-k, top-p and min-p. Together they come down to a floor: a row keeps the raw logits that reach it.

kernels/common/filter.h defines a logit's depth, and the histograms from which top-p's floor comes.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from logitcheck.ops.arguments import checked_ids, integer, share
from logitcheck.ops.collectives import is_traced, is_transformed, outside_vocabulary
from logitcheck.ops.func import transformed
from logitcheck.ops.native import describe, module, operators
from logitcheck.ops.operand import Operand, Operands
from logitcheck.ops.reduction import local_records, merged_records, stacked_records
from logitcheck.ops.results import Query
from logitcheck.ops.sources import Tile
from logitcheck.ops.tiling import row_blocks, tiling_of
from logitcheck.ops.tracing import composite_operator, opaque_operator
from logitcheck.ops.transform import Transform, rows_of

_ORDERS = ("transformers", "vllm", "sglang")
_BINS, _DIGIT_BITS = 256, 8
_SIGN, _DEEPEST = 1 << 31, (1 << 32) - 1
# How many digits of a depth tell a dtype's values apart.
_DIGITS = {torch.bfloat16: 2, torch.float16: 3, torch.float32: 4}
_WORDS_HELD = 1 << 19  # by the rows that are searched together

describe("keep_into", lambda *_: None)
describe("mass_histogram", lambda x, *_: x.new_empty((*x.shape[:-1], _BINS), dtype=torch.int64))


class Filter(NamedTuple):
    top_k: int  # 0 for none
    top_p: float
    min_p: float
    order: str


def make_filter(top_k: Any, top_p: Any, min_p: Any, order: str, vocab_size: int) -> Filter | None:
    """None if it would keep every token. The engines' ways to switch a filter off are all taken."""
    if order not in _ORDERS:
        raise ValueError(f"filter_order must be 'transformers', 'vllm' or 'sglang', got {order!r}")
    if top_k is None and top_p is None and min_p is None:
        return None
    top_k = 0 if top_k is None else integer("top_k", top_k)
    if top_k < -1:
        raise ValueError(f"top_k must be positive, or None, 0 or -1 for no limit, got {top_k}")
    top_k = top_k if 0 < top_k < vocab_size else 0
    top_p = 1.0 if top_p is None else share("top_p", top_p)
    min_p = 0.0 if min_p is None else share("min_p", min_p)
    return Filter(top_k, top_p, min_p, order) if top_k or top_p < 1 or min_p else None


def checked_support(support: Any, side: Operand) -> Tensor:
    ids, one_a_row = checked_ids(support, side.leading(), side.tensors[0].device)
    if one_a_row:
        raise ValueError(
            f"support needs a last axis of kept ids after the rows' shape {list(side.leading())}"
        )
    outside_vocabulary(ids, side.vocab_size)
    return ids


def filtered(side: Operand, chosen: Filter | None) -> Operand:
    """Finds the floors, which have no gradient. Under a process group it is a collective."""
    if chosen is None:
        return side
    fixed = side._replace(tensors=tuple([tensor.detach() for tensor in side.tensors]))
    if is_transformed():
        (floors,) = transformed(lambda sides, _: filter_floors(sides, *chosen), lambda *_: [], [fixed])
    else:
        (floors,) = filter_floors([fixed], *chosen)
    return side._replace(floors=floors)


def without_dropped_gradient(side: Operand, logprobs: Any) -> Any:
    """The logprob of a dropped token is a constant. Otherwise its row would get a gradient from it."""
    if logprobs is None or not side.is_filtered() or not (logprobs.requires_grad or is_transformed()):
        return logprobs
    return logprobs.masked_fill(logprobs.isneginf(), -math.inf)


def read_kept_rows(side: Operand, flat_rows: Tensor) -> list[Tensor]:
    """Some rows as pieces in column order, taken from the very tiles that the floors were found in."""
    tiling, pieces = tiling_of([side]), []
    for start, end in tiling.ranges:
        piece, first = side.tensors[0].new_zeros((len(flat_rows), end - start), dtype=torch.float32), 0
        for block in tiling.blocks if start < end and len(flat_rows) else []:
            tile = tiling.sources[0].read(Tile(block, start, end)).reshape(-1, end - start)
            places = (flat_rows - first).clamp(0, len(tile) - 1)
            is_here = (places == flat_rows - first).unsqueeze(-1)
            piece, first = (
                torch.where(is_here, tile[places.to(tile.device)].to(piece), piece),
                first + len(tile),
            )
        pieces.append(piece)
    return pieces


@composite_operator("SymInt top_k, float top_p, float min_p, str order")
def filter_floors(sides: Operands, *settings: Any) -> list[Tensor]:
    (side,), chosen = sides, Filter(*settings)
    # A graph would fix the number of blocks, and a head would round differently in each.
    if is_traced(side.tensors[0]) or side.head_dtype is not None:
        return [_floors(side, chosen)]
    floors = side.tensors[0].new_empty(side.leading(), dtype=torch.float32)
    for block in row_blocks(side.leading(), max(1, _WORDS_HELD // (chosen.top_k + 2 * _BINS))):
        floors[block] = _floors(side.rows(block), chosen)
    return [floors]


def _floors(side: Operand, chosen: Filter) -> Tensor:
    query = Query(k=max(chosen.top_k, 1))
    (local,) = local_records([side], None, None, query.k, False, True)
    keys = merged_records([side], stacked_records([side], local), query)[..., module.RECORD_WORDS :]
    maxima, last = (_value_at(~keys[..., place] >> 32 & _DEEPEST) for place in (0, -1))
    nothing = torch.full_like(maxima, -math.inf)
    of_k = last.fmax(nothing) if chosen.top_k else nothing
    of_both = of_k.fmax(_min_p_floors(side.transform, maxima, chosen.min_p)) if chosen.min_p else of_k
    if chosen.top_p == 1:
        return of_both
    earlier = {"transformers": of_k, "vllm": of_both, "sglang": nothing}[chosen.order]
    return of_both.fmax(_top_p_floors(side, maxima, earlier, chosen))


def _min_p_floors(transform: Transform, maxima: Tensor, min_p: float) -> Tensor:
    drop = math.log(min_p) / transform.factor()
    if transform.softcap:
        inner = transform.scale / transform.softcap
        lowest = (maxima.double() * inner).tanh() + drop / transform.softcap
        exact = (lowest.clamp(min=-1).atanh() / inner).minimum(maxima.double())
    else:
        exact = maxima.double() + drop
    floors = exact.float()
    return torch.where(floors < exact, floors.nextafter(maxima), floors)


def _top_p_floors(side: Operand, maxima: Tensor, earlier: Tensor, chosen: Filter) -> Tensor:
    """Each read fixes one more digit of the depth at which the mass from the top down reaches top_p."""
    dtypes = [tensor.dtype for tensor in side.tensors] if side.head_dtype is None else [side.head_dtype]
    deepest = _depth_of(earlier)
    first = torch.zeros_like(deepest)
    wanted: Tensor | None = None
    for digit in range(max(_DIGITS[dtype] for dtype in dtypes)):
        shift = 32 - _DIGIT_BITS * (digit + 1)
        depths = torch.stack([first, deepest.minimum(first + ((_BINS << shift) - 1))], -1)
        (masses,) = local_mass_histogram([side], maxima, depths, shift)
        reached = (masses if side.place is None else side.place.reduce(masses, "sum")).cumsum_(-1)
        if wanted is None:
            mass = reached[..., -1:].double() * chosen.top_p
            # SGLang also keeps a token that has exactly top_p before it.
            wanted = (mass.floor() + 1 if chosen.order == "sglang" else mass.ceil()).long().clamp(min=1)
        passed = torch.searchsorted(reached, wanted).clamp(max=_BINS - 1)
        wanted = wanted - reached.gather(-1, (passed - 1).clamp(min=0)) * (passed > 0)
        first = first + (passed.squeeze(-1) << shift)
    return _value_at(first + ((1 << shift) - 1))


def _histogram_shapes(sides: Operands, maxima: Tensor, *_: Any) -> list[Tensor]:
    return [maxima.new_empty((*maxima.shape, _BINS), dtype=torch.int64)]


@opaque_operator("Tensor maxima, Tensor depths, int shift", _histogram_shapes)
def local_mass_histogram(sides: Operands, maxima: Tensor, depths: Tensor, shift: int) -> list[Tensor]:
    tiling, total = tiling_of(sides), _histogram_shapes(sides, maxima)[0].zero_()
    for tile in tiling.tiles():
        logits, *transform = tiling.sources[0].arguments(tile)
        rows = [rows_of(values, tile.block, logits.device) for values in (maxima, depths)]
        total[tile.block].add_(operators.mass_histogram.default(logits, *transform, *rows, shift).to(total))
    return [total]


def _depth_of(floors: Tensor) -> Tensor:
    """Of the last value that each floor keeps, which for 0 is -0."""
    bits = floors.view(torch.int32).long() & _DEEPEST
    return torch.where(bits >= _SIGN, bits, _SIGN - 1 - bits).masked_fill(floors == 0, _SIGN)


def _value_at(depths: Tensor) -> Tensor:
    return torch.where(depths >= _SIGN, depths - 2 * _SIGN, _SIGN - 1 - depths).int().view(torch.float32)
