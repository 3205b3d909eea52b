// One read of two tensors: a pair record per segment and, with statistics, both sides' top-k lists.

#include <type_traits>

#include "cuda/backend.h"
#include "cuda/reduce.cuh"
#include "cuda/span.cuh"
#include "cuda/tiles.cuh"
#include "cuda/top_k.cuh"

namespace logitcheck::cuda {
namespace {

// Mixed formats, float32 and softcaps share one instance.
using AnyTile = FloatTile<1>;

// Statistics need the registers that half of the tile would take.
template <class Format, bool kStats>
using HalfTile = PackedTile<Format, kStats ? 2 : 4>;

struct RowPair {
  Row p;
  Row q;
  RowTransform p_transform;
  RowTransform q_transform;
  float ratio;
  float p_target;
  float q_target;

  static LC_DEVICE RowPair of(const PairScanStep& step, int32_t row, bool with_rank) {
    const RowTransform p = step.p.logits.transform.of_row(row);
    const RowTransform q = step.q.logits.transform.of_row(row);
    return {step.p.logits.values.row(row),
            step.q.logits.values.row(row),
            p,
            q,
            factor_ratio(p.factor, q.factor),
            with_rank ? target_value(step.p, step.query, row, ColumnReader{}) : 0,
            with_rank ? target_value(step.q, step.query, row, ColumnReader{}) : 0};
  }

  LC_DEVICE PairFactors factors() const { return {p_transform.factor, q_transform.factor}; }
  LC_DEVICE PairFrame frame(float p_max, float q_max) const {
    return {p_max, q_max, p_transform.factor, q_transform.factor, ratio};
  }
};

// Instances that are short of registers keep the rows in shared memory. Collective.
template <bool kShared>
LC_DEVICE decltype(auto) rows_of_block(const PairScanStep& step, int32_t row, bool with_rank) {
  if constexpr (kShared) {
    __shared__ RowPair rows;
    if (thread_index() == 0) rows = RowPair::of(step, row, with_rank);
    __syncthreads();  // everyone reads them
    return static_cast<const RowPair&>(rows);
  } else {
    return RowPair::of(step, row, with_rank);
  }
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

// The sums of 8 columns. All lanes of the warp must call.
template <bool kEntropy, class Tile>
LC_DEVICE PairSums<float> sum_group(const Tile& a, const Tile& b, int first, const PairFrame& frame) {
  constexpr int kSize = 8;
  float gaps[kSize];
  float reach = frame.has_small_pivot() ? 0 : kInfinity;
#pragma unroll
  for (int i = 0; i < kSize; ++i) {
    gaps[i] = frame.close_gap(a[first + i], b[first + i]);
    reach = max_keeping_nan(reach, fabsf(gaps[i]));
  }
  PairSums<float> sums;
  if (__all_sync(kAllLanes, reach < kSeriesLimit)) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) sums.add_close<kEntropy>(a[first + i], b[first + i], gaps[i], frame);
    sums.finish_close();
    return sums;
  }
  // Masks and large constants; unrelated but ordinary logits skip this.
  if (!(reach < kLargestTrustedGap)) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) gaps[i] = frame.any_gap(a[first + i], b[first + i]);
  }
#pragma unroll
  for (int i = 0; i < kSize; ++i) sums.add_any<kEntropy>(a[first + i], b[first + i], gaps[i], frame);
  return sums;
}

// One thread's 64 columns of a segment: so few to a pivot that an outlier there does no harm.
struct Running {
  float p_max = -kInfinity;
  float q_max = -kInfinity;
  PairSums<float> sums;
  int above = 0;  // p's count in the low half and q's in the high: a segment's fit in 15 bits

  // All lanes of the warp must call.
  template <bool kEntropy, class Tile>
  LC_DEVICE void add(const Tile& a, const Tile& b, const RowPair& rows, bool is_first) {
    const float new_p_max = fmaxf(p_max, a.max());
    const float new_q_max = fmaxf(q_max, b.max());
    const PairFrame frame = rows.frame(new_p_max, new_q_max);
    if (!is_first) rebase(sums, p_max, q_max, frame);
    p_max = new_p_max;
    q_max = new_q_max;
#pragma unroll
    for (int first = 0; first < Tile::kSize; first += 8) sums += sum_group<kEntropy>(a, b, first, frame);
  }
};

// Reads this thread's columns again, for masks on q's side only and other gaps beyond float32.
template <class Tile>
LC_DEVICE PairRecord redo_in_float64(const RowPair& rows, int32_t start) {
  const int32_t end = lesser(start + kSegmentColumns, rows.p.columns);
  PairRecord record;
#pragma unroll 1
  for (int i = 0; Tile::column(start, i) < end; ++i) {
    const int32_t column = Tile::column(start, i);
    record.merge(PairRecord::of_column(rows.p_transform.cap(ColumnReader{}.read(rows.p, column)),
                                       rows.q_transform.cap(ColumnReader{}.read(rows.q, column))),
                 rows.factors());
  }
  return record;
}

// What KL needs of a block's sums.
template <class Real>
struct KlTotals {
  Real p_mass;
  Real q_mass;
  Real gap;
  Real excess;

  LC_DEVICE KlTotals operator+(const KlTotals& other) const {
    return {p_mass + other.p_mass, q_mass + other.q_mass, gap + other.gap, excess + other.excess};
  }
};

// What the sides' statistics add to that.
struct StatsTotals {
  float p_moment = 0;
  float q_moment = 0;
  int above = 0;

  LC_DEVICE StatsTotals operator+(const StatsTotals& other) const {
    return {p_moment + other.p_moment, q_moment + other.q_moment, above + other.above};
  }
};

// Joins the threads' sums into the segment's record. Collective.
template <class Tile, bool kStats>
LC_DEVICE void finish_segment(const Running& running, const RowPair& rows, int32_t segment, PairRecord* out) {
  // The barriers of the others lie between any two uses of each.
  __shared__ BlockMax<2> block_max;
  __shared__ BlockSum<KlTotals<float>> float_sum;
  __shared__ BlockSum<KlTotals<double>> double_sum;

  float max[2] = {running.p_max, running.q_max};
  block_max.apply(max);
  PairSums<float> sums = running.sums;
  rebase(sums, running.p_max, running.q_max, rows.frame(max[0], max[1]));
  StatsTotals stats;
  if constexpr (kStats) {
    __shared__ BlockSum<StatsTotals> stats_sum;
    stats = stats_sum.apply({sums.p.moment, sums.q.moment, running.above});
  }
  const KlTotals<float> totals = float_sum.apply({sums.p.mass, sums.q.mass, sums.gap, sums.excess});
  bool needs_float64 = false;
  if (thread_index() == 0) {
    sums = {{totals.p_mass, stats.p_moment}, {totals.q_mass, stats.q_moment}, totals.gap, totals.excess};
    needs_float64 = !is_well_pivoted(sums);
    PairRecord record = PairRecord::of(max[0], max[1], sums);
    record.p.above = stats.above & 0xffff;
    record.q.above = stats.above >> 16;
    *out = record;
  }
  if (!__syncthreads_or(needs_float64)) return;

  PairRecord own = can_trust(running.sums) ? PairRecord::of(running.p_max, running.q_max, running.sums)
                                           : redo_in_float64<Tile>(rows, segment * kSegmentColumns);
  own.rebase(max[0], max[1], rows.factors());
  const KlTotals<double> exact = double_sum.apply({own.p.mass, own.q.mass, own.gap, own.excess});
  if (thread_index() == 0) {
    out->p.mass = exact.p_mass;
    out->q.mass = exact.q_mass;
    out->gap = exact.gap;
    out->excess = exact.excess;
  }
}

template <class Tile, bool kStats>
__global__ __launch_bounds__(kThreads, kResidentBlocks) void scan_pair_kernel(const PairScanStep step) {
  const Logits& p = step.p.logits;
  const Span span(step.plan, p.values.columns);
  const bool with_rank = kStats && step.query.rank;
  constexpr bool kIsShortOfRegisters = kStats || std::is_same_v<Tile, AnyTile>;
  const RowPair& rows = rows_of_block<kIsShortOfRegisters>(step, span.row(), with_rank);
  if constexpr (kStats) {
    group_maxima<0>().clear();
    group_maxima<1>().clear();
  }

  Running running;
  int32_t start = span.start();
  // At least once, because an empty shard yields a record too.
  do {
    Tile a;
    Tile b;
    const Row p_row = Tile::row_at(rows.p.data, p.values);
    const Row q_row = Tile::row_at(rows.q.data, step.q.logits.values);
    a.load(p_row, start);
    b.load(q_row, start);
    prefetch<Tile::kColumns>(p_row, start + Tile::kColumns, span.end());
    prefetch<Tile::kColumns>(q_row, start + Tile::kColumns, span.end());
    a.decode(p_row.dtype);
    b.decode(q_row.dtype);
    if (with_rank) running.above += count_above(a, rows.p_target) + (count_above(b, rows.q_target) << 16);
    if constexpr (kStats) {
      group_maxima<0>().note(span, start, a.max());
      group_maxima<1>().note(span, start, b.max());
    }
    a.cap(rows.p_transform);
    b.cap(rows.q_transform);
    running.add<kStats>(a, b, rows, start % kSegmentColumns == 0);
    if (span.ends_segment(start + Tile::kColumns)) {
      const int32_t segment = start / kSegmentColumns;
      finish_segment<Tile, kStats>(running, rows, segment, step.records.at(span.batch_row(), segment));
      running = {};
    }
    start += Tile::kColumns;
  } while (start < span.end());
  if constexpr (kStats) {
    if (step.plan.k == 0) return;
    __shared__ TopK top_k;
    top_k.write<Tile>(group_maxima<0>(), span, step.p, step.plan.k);
    top_k.write<Tile>(group_maxima<1>(), span, step.q, step.plan.k);
  }
}

template <bool kStats>
auto scan_pair_kernel_for(const Logits& p, const Logits& q) {
  if (p.values.dtype == q.values.dtype && !p.transform.is_capped() && !q.transform.is_capped()) {
    if (p.values.dtype == DType::kBFloat16) return scan_pair_kernel<HalfTile<BFloat16, kStats>, kStats>;
    if (p.values.dtype == DType::kFloat16) return scan_pair_kernel<HalfTile<Float16, kStats>, kStats>;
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
