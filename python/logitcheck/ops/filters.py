"""Top-k, top-p and min-p. Together they come down to a floor: a row keeps the raw logits that reach it.

kernels/common/filter.h defines a logit's depth, and the histograms from which top-p's floor comes.
"""

import math
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from logitcheck.ops.arguments import checked_ids, integer, share
from logitcheck.ops.collectives import is_traced, is_transformed, outside_vocabulary
from logitcheck.ops.func import transformed
from logitcheck.ops.native import describe, module, operators
from logitcheck.ops.operand import Operand, Operands
from logitcheck.ops.reduction import local_records, merged_over_ranks
from logitcheck.ops.results import Query
from logitcheck.ops.sources import Tile
from logitcheck.ops.tiling import row_blocks, scan_tiling, tiling_of
from logitcheck.ops.tracing import composite_operator, opaque_operator
from logitcheck.ops.transform import Transform, above_floors, rows_of

_ORDERS = ("transformers", "vllm", "sglang")
_SIGN = 1 << 31
_DIGIT_BITS = 8
# The low bits of a depth that tell none of a dtype's values apart.
_GRAINS = {torch.bfloat16: 16, torch.float16: 13, torch.float32: 0}
# Rows are searched in blocks whose lists and histograms take this many words. On a GPU more blocks would be
# more launches, so all rows go together where those words are at most this share of the logits' size.
_WORDS_HELD, _SHARE_HELD = 1 << 19, 1 / 16


def _search_shapes(state: Tensor, *_: Any) -> list[Tensor]:
    leading = state.shape[:-1]
    return [state.new_empty((*leading, module.SEARCH_WORDS)), state.new_empty(leading, dtype=torch.float32)]


describe("search_floors", _search_shapes)
describe("mass_histogram", lambda x, *_: x.new_empty((*x.shape[:-1], module.BINS), dtype=torch.int64))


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
    return side.with_floors(floors)


def without_dropped_gradient(side: Operand, logprobs: Any) -> Any:
    """The logprob of a dropped token is a constant. Otherwise its row would get a gradient from it."""
    if logprobs is None or not side.is_filtered() or not (logprobs.requires_grad or is_transformed()):
        return logprobs
    return logprobs.masked_fill(logprobs.isneginf(), -math.inf)


def read_filtered_rows(side: Operand, flat_rows: Tensor) -> list[Tensor]:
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
        floors = side.transform.floors
        pieces.append(above_floors(piece, None if floors is None else floors.reshape(-1)[flat_rows]))
    return pieces


@composite_operator("SymInt top_k, float top_p, float min_p, str order")
def filter_floors(sides: Operands, *settings: Any) -> list[Tensor]:
    (side,), chosen = sides, Filter(*settings)
    words = chosen.top_k + 2 * module.BINS
    is_slight = not side.tensors[0].is_cpu and 4 * words < _SHARE_HELD * side.vocab_size
    # A graph would fix the number of blocks, and a head would round differently in each.
    if is_traced(side.tensors[0]) or side.head_dtype is not None or is_slight:
        return [_floors(side, chosen)]
    floors = side.tensors[0].new_empty(side.leading(), dtype=torch.float32)
    for block in row_blocks(side.leading(), max(1, _WORDS_HELD // words)):
        floors[block] = _floors(side.rows(block), chosen)
    return [floors]


def _floors(side: Operand, chosen: Filter) -> Tensor:
    query = Query(k=max(chosen.top_k, 1))
    (records,) = local_records([side], None, None, query.k, False, True)
    records = merged_over_ranks(side, records, query)
    of_k = _value_of(records[..., -1]).nan_to_num(-math.inf, math.inf, -math.inf) if chosen.top_k else None
    of_both = of_k
    if chosen.min_p:
        of_min_p = _min_p_floors(side.transform, _value_of(records[..., module.RECORD_WORDS]), chosen.min_p)
        of_both = of_min_p if of_k is None else of_k.fmax(of_min_p)
    if chosen.top_p == 1 and of_both is not None:
        return of_both
    earlier = {"transformers": of_k, "vllm": of_both, "sglang": None}[chosen.order]
    of_top_p = _top_p_floors(side, records, earlier, chosen)
    return of_top_p if of_both is None else of_both.fmax(of_top_p)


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


def _top_p_floors(side: Operand, records: Tensor, earlier: Tensor | None, chosen: Filter) -> Tensor:
    """Each read narrows down the depth at which the mass from the top down reaches top_p."""
    dtypes = [tensor.dtype for tensor in side.tensors] if side.head_dtype is None else [side.head_dtype]
    grain = min([_GRAINS[dtype] for dtype in dtypes])
    # A first read of what is near the max settles most rows. It is not worth a product or a collective.
    has_window = side.head_dtype is None and side.place is None
    # SGLang also keeps a token that has exactly top_p before it.
    settings = (*side.transform[:4], earlier, chosen.top_p, chosen.order == "sglang", grain, has_window)
    searches, floors = operators.search_floors.default(records, None, *settings)
    for _ in range(has_window - (grain - 32) // _DIGIT_BITS):
        (masses,) = local_mass_histogram([side], searches)
        masses = masses if side.place is None else side.place.reduce(masses, "sum")
        searches, floors = operators.search_floors.default(searches, masses, *settings)
    return cast(Tensor, floors)


def _histogram_shapes(sides: Operands, searches: Tensor) -> list[Tensor]:
    return [searches.new_empty((*searches.shape[:-1], module.BINS))]


@opaque_operator("Tensor searches", _histogram_shapes)
def local_mass_histogram(sides: Operands, searches: Tensor) -> list[Tensor]:
    if sides[0].is_one_tensor():
        return [operators.mass_histogram.default(sides[0].real_columns(), *sides[0].transform, searches)]
    tiling, total = scan_tiling(sides), _histogram_shapes(sides, searches)[0].zero_()
    for tile in tiling.tiles():
        logits, *transform = tiling.sources[0].arguments(tile)
        own = rows_of(searches, tile.block, logits.device)
        total[tile.block].add_(operators.mass_histogram.default(logits, *transform, own).to(total))
    return [total]


def _value_of(keys: Tensor) -> Tensor:
    """kernels/common/keys.h: a key's upper half is its logit's bits, changed so that they rise with it."""
    ordered = (keys >> 32).int()
    return torch.where(ordered < 0, ordered ^ -_SIGN, ~ordered).view(torch.float32)
