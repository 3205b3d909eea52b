// One read of one tensor: a record per segment and a top-k list per span.
#include "cuda/backend.h"
#include "cuda/reduce.cuh"
#include "cuda/span.cuh"
#include "cuda/tiles.cuh"
#include "cuda/top_k.cuh"

namespace logitcheck::cuda {
namespace {

// Four 16-byte loads in flight for each thread.
template <class Format>
using PlainTile = PackedTile<Format, 4>;

// Softcaps share one instance for all formats.
using CappedTile = FloatTile<2>;

struct Totals {
  float mass;
  float moment;
  int above;

  LC_DEVICE Totals operator+(const Totals& other) const {
    return {mass + other.mass, moment + other.moment, above + other.above};
  }
};

// One thread's columns of a segment.
struct Running {
  float max = -kInfinity;
  Sums<float> sums;
  int above = 0;

  template <class Tile>
  LC_DEVICE void add(const Tile& tile, float factor) {
    const float new_max = fmaxf(max, tile.max());
    const Frame frame(new_max, factor);
    rebase(sums, max, frame);
    max = new_max;
    Sums<float> fresh;
#pragma unroll
    for (int i = 0; i < Tile::kSize; ++i) fresh.add_column(tile[i], frame);
    sums += fresh;
  }
};

// Joins the threads' sums into the segment's record. Collective.
LC_DEVICE void finish_segment(Running running, float factor, Record& out) {
  // Each one's barrier lies between any two uses of the other.
  __shared__ BlockMax<1> block_max;
  __shared__ BlockSum<Totals> block_sum;

  float max[1] = {running.max};
  block_max.apply(max);
  rebase(running.sums, running.max, Frame(max[0], factor));
  const Totals totals = block_sum.apply({running.sums.mass, running.sums.moment, running.above});
  if (thread_index() == 0) out = {max[0], totals.mass, totals.moment, totals.above};
}

template <class Tile, bool kTopK>
__global__ __launch_bounds__(kThreads, kResidentBlocks) void scan_kernel(const ScanStep step) {
  const Logits& logits = step.side.logits;
  const Span span(step.plan, logits.values.columns);
  const Row row = Tile::row_at(logits.values.row(span.row()).data, logits.values);
  const RowTransform transform = logits.transform.of_row(span.row());
  const float target = step.query.rank ? target_value(step.side, step.query, span.row(), ColumnReader{}) : 0;
  if constexpr (kTopK) group_maxima<0>().clear();

  Running running;
  int32_t start = span.start();
  // At least once, because an empty shard yields a record too.
  do {
    Tile tile;
    tile.load(row, start);
    prefetch<Tile::kColumns>(row, start + Tile::kColumns, span.end());
    tile.decode(row.dtype);
    if (step.query.rank) running.above += count_above(tile, target);
    if constexpr (kTopK) group_maxima<0>().note(span, start, tile.max());
    tile.cap(transform);
    running.add(tile, transform.factor);
    if (span.ends_segment(start + Tile::kColumns)) {
      finish_segment(running, transform.factor, *step.records.at(span.batch_row(), start / kSegmentColumns));
      running = {};
    }
    start += Tile::kColumns;
  } while (start < span.end());
  if constexpr (kTopK) {
    __shared__ TopK top_k;
    top_k.write<Tile>(group_maxima<0>(), span, step.side, step.plan.k);
  }
}

template <bool kTopK>
auto scan_kernel_for(const Logits& logits) {
  if (logits.transform.is_capped()) return scan_kernel<CappedTile, kTopK>;
  if (logits.values.dtype == DType::kBFloat16) return scan_kernel<PlainTile<BFloat16>, kTopK>;
  if (logits.values.dtype == DType::kFloat16) return scan_kernel<PlainTile<Float16>, kTopK>;
  return scan_kernel<PlainTile<Float32>, kTopK>;
}

}  // namespace

// Long spans pay once for a block's set-up and its top-k; short ones end evenly.
int64_t CudaBackend::spans_wanted(bool with_top_k) const {
  const int waves = with_top_k ? 2 : 16;
  int device = 0;
  int multiprocessors = 0;
  check(cudaGetDevice(&device));
  check(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, device));
  return int64_t{multiprocessors} * kResidentBlocks * waves;
}

Backend::SpanLimits CudaBackend::span_limits() const { return {kLargestScanK, kSpanSegments}; }

void CudaBackend::run(const ScanStep& step) const {
  const Logits& logits = step.side.logits;
  const auto kernel = step.plan.k > 0 ? scan_kernel_for<true>(logits) : scan_kernel_for<false>(logits);
  launch(kernel, grid_of(step.plan), stream_, step);
}

}  // namespace logitcheck::cuda
