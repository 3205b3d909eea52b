// One read of two tensors: a pair record per segment and, with statistics, both sides' top-k lists.
#include <type_traits>

#include "cuda/backend.h"
#include "cuda/candidates.cuh"
#include "cuda/reduce.cuh"
#include "cuda/span.cuh"
#include "cuda/tiles.cuh"

namespace logitcheck::cuda {
namespace {

// Mixed formats, float32 and softcaps share one instance.
using AnyTile = FloatTile<1>;

template <class Format>
using HalfTile = PackedTile<Format, 2>;

struct RowPair {
  Row p;
  Row q;
  RowTransform p_transform;
  RowTransform q_transform;
  float ratio;

  LC_DEVICE PairFactors factors() const { return {p_transform.factor, q_transform.factor}; }
};

// One thread's columns of a segment. At most 64 share a pivot, which bounds what an outlier there costs.
struct Running {
  float p_max = -kInfinity;
  float q_max = -kInfinity;
  PairSums<float> sums;

  // All lanes of the warp must call.
  template <bool kEntropy, class Tile>
  LC_DEVICE void add(const Tile& a, const Tile& b, const RowPair& rows) {
    const float new_p_max = fmaxf(p_max, a.max());
    const float new_q_max = fmaxf(q_max, b.max());
    const PairFrame frame(new_p_max, new_q_max, rows.p_transform.factor, rows.q_transform.factor, rows.ratio);
    rebase(sums, p_max, q_max, frame);
    p_max = new_p_max;
    q_max = new_q_max;

    float gaps[Tile::kSize];
    bool is_close = frame.has_small_pivot();
#pragma unroll
    for (int i = 0; i < Tile::kSize; ++i) {
      gaps[i] = frame.close_gap(a[i], b[i]);
      is_close &= fabsf(gaps[i]) < kSeriesLimit;
    }
    PairSums<float> fresh;
    if (__all_sync(kAllLanes, is_close)) {
#pragma unroll
      for (int i = 0; i < Tile::kSize; ++i) fresh.add_close<kEntropy>(a[i], b[i], gaps[i], frame);
      fresh.finish_close();
    } else {
      float reach = 0;
#pragma unroll
      for (int i = 0; i < Tile::kSize; ++i) reach += fabsf(gaps[i]);
      // Masks and large constants; unrelated but ordinary logits skip this.
      if (!(reach < kLargestTrustedGap && frame.has_small_pivot())) {
#pragma unroll
        for (int i = 0; i < Tile::kSize; ++i) gaps[i] = frame.any_gap(a[i], b[i]);
      }
#pragma unroll
      for (int i = 0; i < Tile::kSize; ++i) fresh.add_any<kEntropy>(a[i], b[i], gaps[i], frame);
    }
    sums += fresh;
  }
};

// Reads this thread's columns again, for masks on q's side only and other gaps beyond float32.
template <class Tile>
LC_DEVICE PairRecord redo_in_float64(const RowPair& rows, int32_t start, int32_t end) {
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

// What KL needs of a block, and what the sides' statistics add to it.
struct KlTotals {
  double p_mass;
  double q_mass;
  double gap;
  double excess;

  LC_DEVICE KlTotals operator+(const KlTotals& other) const {
    return {p_mass + other.p_mass, q_mass + other.q_mass, gap + other.gap, excess + other.excess};
  }
};

struct StatsTotals {
  float p_moment = 0;
  float q_moment = 0;
  int p_above = 0;
  int q_above = 0;

  LC_DEVICE StatsTotals operator+(const StatsTotals& other) const {
    return {p_moment + other.p_moment, q_moment + other.q_moment, p_above + other.p_above,
            q_above + other.q_above};
  }
};

template <class Tile, bool kStats>
__global__ __launch_bounds__(kThreads, kResidentBlocks) void scan_pair_kernel(const PairScanStep step) {
  // Each one's barrier lets the others' storage be used again in the next segment.
  __shared__ BlockMax<2> block_max;
  __shared__ BlockSum<KlTotals> kl_sum;

  const Logits& p = step.p.logits;
  const Logits& q = step.q.logits;
  const Span span(step.plan, p.values.columns);
  RowPair rows{p.values.row(span.row), q.values.row(span.row), p.transform.of_row(span.row),
               q.transform.of_row(span.row)};
  rows.ratio = factor_ratio(rows.p_transform.factor, rows.q_transform.factor);
  const bool with_rank = kStats && step.query.rank;
  const bool with_top_k = kStats && step.plan.k > 0;
  const float p_target = with_rank ? target_value(step.p, step.query, span.row, ColumnReader{}) : 0;
  const float q_target = with_rank ? target_value(step.q, step.query, span.row, ColumnReader{}) : 0;
  auto p_candidates = make_candidates<kStats, 0>(step.plan.k);
  auto q_candidates = make_candidates<kStats, 1>(step.plan.k);

  for (int32_t segment = span.first_segment; segment < span.end_segment; ++segment) {
    Running running;
    StatsTotals stats;
#pragma unroll 1
    for (int32_t start = segment * kSegmentColumns; start < span.segment_end(segment);
         start += Tile::kColumns) {
      Tile a;
      Tile b;
      a.load(rows.p, start);
      b.load(rows.q, start);
      prefetch<Tile::kColumns>(rows.p, start + Tile::kColumns, span.end_column);
      prefetch<Tile::kColumns>(rows.q, start + Tile::kColumns, span.end_column);
      a.decode(rows.p.dtype);
      b.decode(rows.q.dtype);
      if (with_rank) {
        stats.p_above += count_above(a, p_target);
        stats.q_above += count_above(b, q_target);
      }
      if (with_top_k) {
        p_candidates.offer_tile(a, a.max(), p.column_offset + start, p.column_offset + rows.p.columns);
        q_candidates.offer_tile(b, b.max(), p.column_offset + start, p.column_offset + rows.p.columns);
      }
      if constexpr (std::is_same_v<Tile, AnyTile>) {
        a.cap(rows.p_transform);
        b.cap(rows.q_transform);
      }
      running.add<kStats>(a, b, rows);
    }

    float max[2] = {running.p_max, running.q_max};
    block_max.apply(max);
    PairRecord record =
        PairRecord::can_trust(running.sums)
            ? PairRecord::of(running.p_max, running.q_max, running.sums)
            : redo_in_float64<Tile>(rows, segment * kSegmentColumns, span.segment_end(segment));
    record.rebase(max[0], max[1], rows.factors());
    const KlTotals kl = kl_sum.apply({record.p.mass, record.q.mass, record.gap, record.excess});
    if constexpr (kStats) {
      __shared__ BlockSum<StatsTotals> stats_sum;
      stats.p_moment = static_cast<float>(record.p.moment);
      stats.q_moment = static_cast<float>(record.q.moment);
      stats = stats_sum.apply(stats);
    }
    if (thread_index() == 0) {
      *step.records.at(span.batch_row, segment) = {{max[0], kl.p_mass, stats.p_moment, stats.p_above},
                                                   {max[1], kl.q_mass, stats.q_moment, stats.q_above},
                                                   kl.gap,
                                                   kl.excess};
    }
  }
  if (with_top_k) {
    p_candidates.write(step.p.keys.at(span.batch_row, span.index));
    q_candidates.write(step.q.keys.at(span.batch_row, span.index));
  }
}

template <class Tile>
auto scan_pair_kernel_for(const PairScanStep& step) {
  return step.with_stats ? scan_pair_kernel<Tile, true> : scan_pair_kernel<Tile, false>;
}

}  // namespace

void CudaBackend::run(const PairScanStep& step) const {
  const Logits& p = step.p.logits;
  const Logits& q = step.q.logits;
  auto kernel = scan_pair_kernel_for<AnyTile>(step);
  if (p.values.dtype == q.values.dtype && !p.transform.is_capped() && !q.transform.is_capped()) {
    if (p.values.dtype == DType::kBFloat16) kernel = scan_pair_kernel_for<HalfTile<BFloat16>>(step);
    if (p.values.dtype == DType::kFloat16) kernel = scan_pair_kernel_for<HalfTile<Float16>>(step);
  }
  launch(kernel, int64_t{step.plan.rows} * step.plan.spans, stream_, step);
}

}  // namespace logitcheck::cuda
