// One read of two tensors: a pair record per segment and, with statistics, both sides' top-k lists.
#include "cuda/backend.h"
#include "cuda/reduce.cuh"
#include "cuda/span.cuh"
#include "cuda/tiles.cuh"
#include "cuda/top_k.cuh"

namespace logitcheck::cuda {
namespace {

// The less common cases share one instance.
using AnyTile = FloatTile<1>;

struct RowPair {
  const char* p;
  const char* q;
  int32_t plain_columns;
  float p_factor;
  float q_factor;
  float ratio;
  float p_target;
  float q_target;

  static LC_DEVICE RowPair of(const PairScanStep& step, int32_t row, bool with_rank) {
    const float p_factor = step.p.logits.transform.of_row(row).factor;
    const float q_factor = step.q.logits.transform.of_row(row).factor;
    const Row p = step.p.logits.values.row(row);
    const Row q = step.q.logits.values.row(row);
    return {p.data,
            q.data,
            lesser(cuda::plain_columns(p), cuda::plain_columns(q)),
            p_factor,
            q_factor,
            factor_ratio(p_factor, q_factor),
            with_rank ? target_value(step.p, step.query, row, ColumnReader{}) : 0,
            with_rank ? target_value(step.q, step.query, row, ColumnReader{}) : 0};
  }

  LC_DEVICE PairFactors factors() const { return {p_factor, q_factor}; }
  LC_DEVICE PairFrame frame(float p_max, float q_max) const {
    return {p_max, q_max, p_factor, q_factor, ratio};
  }
};

// In shared memory, because registers are short. Collective.
LC_DEVICE const RowPair& rows_of_block(const PairScanStep& step, int32_t row, bool with_rank) {
  __shared__ RowPair rows;
  if (thread_index() == 0) rows = RowPair::of(step, row, with_rank);
  __syncthreads();  // everyone reads them
  return rows;
}

LC_DEVICE float max_keeping_nan(float a, float b) {
#if __CUDA_ARCH__ >= 800
  float max;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(max) : "f"(a), "f"(b));
  return max;
#else
  return a < b || b != b ? b : a;
#endif
}

// What does not fit in the registers.
template <class Tile, bool kStats>
struct Shared {
  static constexpr int kParked = Tile::kIsCapped ? Tile::kSize / kGroupSize - 1 : 1 + Tile::kIsPacked;
  static constexpr int kSums = kStats ? 7 : 5;
  // One after the other, with a barrier between any two.
  union {
    uint4 parked[2][kParked][kThreads];
    BlockSums<kSums> sums;
    TopK top_k;
  };
  float2 maxima[kThreads];  // p's and q's so far in the segment
  float overhangs[kThreads];
  int above[kThreads];  // p's count in the low half and q's in the high: a segment's fit in 15 bits
};

// A group is summed apart, or its terms would vanish beside a large one. The moments have no such term, so
// they are moved out of `total` and carried on.
template <class AddColumn>
LC_DEVICE PairSums<float> sum_group(PairSums<float>& total, AddColumn add_column) {
  PairSums<float> sums{{-0.0f, total.p.moment}, {-0.0f, total.q.moment}};
  total.p.moment = total.q.moment = -0.0f;
#pragma unroll
  for (int i = 0; i < kGroupSize; ++i) add_column(sums, i);
  return sums;
}

// The rarer paths must not keep the common one's values alive.
LC_DEVICE PairFrame opaque_frame(PairFrame frame) {
  frame.p.shift = opaque(frame.p.shift);
  frame.q.shift = opaque(frame.q.shift);
  frame.ratio = opaque(frame.ratio);
  return frame;
}

// For a small pivot. False, with nothing added, where a lane has a mask. All lanes of the warp must call.
template <bool kEntropy>
LC_DEVICE bool add_unmasked(PairSums<float>& total, const Group& a, const Group& b, const PairFrame& frame) {
  Group gaps;
  float reach = 0;
#pragma unroll
  for (int i = 0; i < kGroupSize; ++i) {
    gaps[i] = frame.close_gap(a[i], b[i]);
    reach = i == 0 ? fabsf(gaps[i]) : max_keeping_nan(reach, fabsf(gaps[i]));
  }
  if (__all_sync(kAllLanes, reach < kSeriesLimit)) {
    auto sums = sum_group(
        total, [&](auto& to, int i) { to.template add_close<kEntropy>(a[i], b[i], gaps[i], frame); });
    sums.finish_close();
    total += sums;
    return true;
  }
  if (!__all_sync(kAllLanes, reach < kLargestGap)) return false;
  const PairFrame far = opaque_frame(frame);
  total += sum_group(total, [&](auto& to, int i) {
    to.template add_any<kEntropy>(a[i], b[i], far.close_gap(a[i], b[i]), far);
  });
  return true;
}

// For masks and large constants.
template <bool kEntropy>
LC_DEVICE void add_masked(PairSums<float>& total, float& overhang_so_far, const Group& a, const Group& b,
                          PairFrame frame) {
  frame = opaque_frame(frame);
  float lowest = 0;
  total += sum_group(total, [&](auto& to, int i) {
    const float gap = frame.any_gap(a[i], b[i]);
    lowest = fminf(lowest, gap);
    to.template add_any<kEntropy>(a[i], b[i], fmaxf(gap, -kLargestGap), frame);
  });
  if (!(lowest < -kLargestGap) || overhang_so_far == -kInfinity) return;
  const Overhang overhang(frame);
  float sum = Overhang::doubt(frame);
#pragma unroll
  for (int i = 0; i < kGroupSize; ++i) sum += overhang.of(a[i], b[i]);
  overhang_so_far += sum;
}

// Adds to one thread's 64 columns of a segment: so few to a pivot that an outlier there does no harm.
// All lanes of the warp must call.
template <class Tile, bool kEntropy>
LC_DEVICE void add_tiles(PairSums<float>& sums, Tile& a, Tile& b, float2 max, const RowPair& rows,
                         int32_t start, int32_t columns, Shared<Tile, kEntropy>& shared) {
  if constexpr (Tile::kIsPacked) {
    a.park(shared.parked[0]);
    b.park(shared.parked[1]);
  }
  const bool is_first = start % kSegmentColumns == 0;
  const float2 old_max = is_first ? max : shared.maxima[thread_index()];
  max = {fmaxf(max.x, old_max.x), fmaxf(max.y, old_max.y)};
  shared.maxima[thread_index()] = max;
  const PairFrame frame = rows.frame(max.x, max.y);
  sums.overhang = is_first ? 0 : shared.overhangs[thread_index()];
  if (!is_first) rebase(sums, old_max.x, old_max.y, frame);
  shared.overhangs[thread_index()] = sums.overhang;
  const bool may_be_close = __all_sync(kAllLanes, frame.has_small_pivot);
#pragma unroll
  for (int first = 0; first < Tile::kSize; first += kGroupSize) {
    if constexpr (Tile::kIsPacked) {
      a.resume(shared.parked[0], first / kGroupSize);
      b.resume(shared.parked[1], first / kGroupSize);
    }
    Group x;
    Group y;
    a.read_group(first, x);
    b.read_group(first, y);
    if (may_be_close && add_unmasked<kEntropy>(sums, x, y, frame)) continue;
    if (Tile::column(opaque(start), first) < columns)
      add_masked<kEntropy>(sums, shared.overhangs[thread_index()], x, y, frame);
  }
}

// Reads this thread's columns again, for an overhang that float32 cannot hold.
template <class Tile>
LC_DEVICE PairRecord redo_in_float64(const PairScanStep& step, int32_t row, int32_t start,
                                     PairFactors factors) {
  const int32_t end = lesser(start + kSegmentColumns, step.p.logits.values.columns);
  PairRecord record;
#pragma unroll 1
  for (int i = 0; Tile::column(start, i) < end; ++i) {
    const auto value = [&](const Logits& logits) {
      return logits.transform.of_row(row).cap(
          ColumnReader{}.read(logits.values.row(row), Tile::column(start, i)));
    };
    record.merge(PairRecord::of_column(value(step.p.logits), value(step.q.logits)), factors);
  }
  return record;
}

// What KL needs of a block's records.
struct KlTotals {
  double p_mass;
  double q_mass;
  double gap;
  double excess;

  LC_DEVICE KlTotals operator+(const KlTotals& other) const {
    return {p_mass + other.p_mass, q_mass + other.q_mass, gap + other.gap, excess + other.excess};
  }
};

// Joins the threads' sums into the segment's record. Collective.
template <class Tile, bool kStats>
LC_DEVICE void finish_segment(PairSums<float> own_sums, const RowPair& rows, const PairScanStep& step,
                              const Span& span, int32_t segment, Shared<Tile, kStats>& shared) {
  // The barriers of the others lie between any two uses of each.
  constexpr int kSums = Shared<Tile, kStats>::kSums;
  __shared__ BlockMax<2> block_max;
  __shared__ BlockSum<int> count_sum;
  __shared__ BlockSum<KlTotals> double_sum;

  const auto out = [&]() -> PairRecord& { return *step.records.at(span.batch_row(), segment); };
  const float2& own_max = shared.maxima[thread_index()];
  float max[2] = {own_max.x, own_max.y};
  block_max.apply(max);
  own_sums.overhang = shared.overhangs[thread_index()];
  PairSums<float> sums = own_sums;
  rebase(sums, own_max.x, own_max.y, rows.frame(max[0], max[1]));
  const int above = kStats && step.query.rank ? count_sum.apply(shared.above[thread_index()]) : 0;
  float totals[kSums] = {sums.p.mass, sums.q.mass, sums.gap, sums.excess, sums.overhang};
  if constexpr (kStats) {
    totals[5] = sums.p.moment;
    totals[6] = sums.q.moment;
  }
  bool needs_float64 = false;
  if (shared.sums.apply(totals) && thread_index() == 0) {
    sums = {{totals[0], kStats ? totals[kSums - 2] : 0},
            {totals[1], kStats ? totals[kSums - 1] : 0},
            totals[2],
            totals[3],
            totals[4]};
    needs_float64 = !is_well_pivoted(sums);
    PairRecord record = PairRecord::of(max[0], max[1], sums, rows.q_factor);
    record.p.above = above & 0xffff;
    record.q.above = above >> 16;
    out() = record;
  }
  if (!__syncthreads_or(needs_float64)) return;

  PairRecord own = can_trust(own_sums) ? PairRecord::of(own_max.x, own_max.y, own_sums, rows.q_factor)
                                       : redo_in_float64<Tile>(step, opaque(span.row()),
                                                               segment * kSegmentColumns, rows.factors());
  own.rebase(out().p.max, out().q.max, rows.factors());
  const KlTotals exact = double_sum.apply({own.p.mass, own.q.mass, own.gap, own.excess});
  if (thread_index() == 0) {
    out().p.mass = exact.p_mass;
    out().q.mass = exact.q_mass;
    out().gap = exact.gap;
    out().excess = exact.excess;
  }
}

template <class Tile, class Parked>
LC_DEVICE void load_tiles(Tile& a, Tile& b, Parked& parked, const PairScanStep& step, const RowPair& rows,
                          int32_t start, const Span& span) {
  const int32_t end = span.end();
  Row p = Tile::row_at(rows.p, step.p.logits.values, span.row());
  Row q = Tile::row_at(rows.q, step.q.logits.values, span.row());
  const auto prefetch_next = [&] {
    prefetch<Tile::kColumns>(p, start + Tile::kColumns, end);
    prefetch<Tile::kColumns>(q, start + Tile::kColumns, end);
  };
  if constexpr (Tile::kIsPacked) {
    if (start <= rows.plain_columns - Tile::kColumns) {
      a.load_plain(p.data, start);
      b.load_plain(q.data, start);
      p.stride = q.stride = 1;
      return prefetch_next();
    }
  }
  a.load(p, start);
  // An unaligned row takes twice the registers to load.
  if constexpr (Tile::kIsCapped) a.park(parked);
  b.load(q, start);
  if constexpr (Tile::kIsCapped) {
#pragma unroll
    for (int i = 0; i < Tile::kSize / kGroupSize; ++i) a.resume(parked, i);
  }
  prefetch_next();
  a.decode(p);
  b.decode(q);
}

template <class Tile, bool kStats>
__global__ __launch_bounds__(kThreads, kResidentBlocks) void scan_pair_kernel(const PairScanStep step) {
  const Logits& p = step.p.logits;
  const Logits& q = step.q.logits;
  const Span span(step.plan, p.values.columns);
  const bool with_rank = kStats && step.query.rank;
  const RowPair& rows = rows_of_block(step, span.row(), with_rank);
  if constexpr (kStats) group_maxima<PairMaxima<Tile>>().clear();

  __shared__ Shared<Tile, kStats> shared;
  PairSums<float> sums;
  int32_t start = span.start();
  // At least once, because an empty shard yields a record too.
  do {
    Tile a;
    Tile b;
    load_tiles(a, b, shared.parked[0], step, rows, start, span);
    if (with_rank) {
      int& above = shared.above[thread_index()];
      above = (start % kSegmentColumns == 0 ? 0 : above) + count_above(a.hidden(), rows.p_target) +
              (count_above(b.hidden(), rows.q_target) << 16);
    }
    float a_max = a.max();
    float b_max = b.max();
    if constexpr (kStats) group_maxima<PairMaxima<Tile>>().note(span, start, a_max, b_max);
    a_max = a.cap(p.transform, a_max);
    b_max = b.cap(Tile::kIsCapped ? p.transform : q.transform, b_max);
    if constexpr (Tile::kIsCapped) a.agree_with(b);
    add_tiles(sums, a, b, {a_max, b_max}, rows, start, p.values.columns, shared);
    if (span.ends_segment(start + Tile::kColumns)) {
      finish_segment<Tile, kStats>(sums, rows, step, span, segment_of(start), shared);
      sums = {};
    }
    start += Tile::kColumns;
  } while (start < span.end());
  if constexpr (kStats) {
    if (step.plan.k == 0) return;
    const auto& maxima = group_maxima<PairMaxima<Tile>>();
    shared.top_k.template write<Tile>(maxima.side(0), span, step.p, step.plan.k);
    shared.top_k.template write<Tile>(maxima.side(1), span, step.q, step.plan.k);
  }
}

template <bool kStats>
auto scan_pair_kernel_for(const Logits& p, const Logits& q) {
  const bool is_capped = p.transform.is_capped();
  if (p.values.floors || q.values.floors) return scan_pair_kernel<AnyTile, kStats>;
  // One softcap for both sides, since its coefficients take registers.
  if (p.values.dtype == q.values.dtype && p.transform.softcap() == q.transform.softcap()) {
    if (p.values.dtype == DType::kBFloat16) {
      return is_capped ? scan_pair_kernel<CappedTile<BFloat16, kStats ? 2 : 4>, kStats>
                       : scan_pair_kernel<PackedTile<BFloat16, 4>, kStats>;
    }
    if (p.values.dtype == DType::kFloat16 && !is_capped)
      return scan_pair_kernel<PackedTile<Float16, 4>, kStats>;
  }
  return scan_pair_kernel<AnyTile, kStats>;
}

}  // namespace

void CudaBackend::run(const PairScanStep& step) const {
  const auto kernel = step.with_stats ? scan_pair_kernel_for<true>(step.p.logits, step.q.logits)
                                      : scan_pair_kernel_for<false>(step.p.logits, step.q.logits);
  launch(kernel, grid_of(step.plan), stream_, step);
}

}  // namespace logitcheck::cuda
