// One read of one tensor: a record per segment and a top-k list per span.
#include "cuda/backend.h"
#include "cuda/candidates.cuh"
#include "cuda/reduce.cuh"
#include "cuda/span.cuh"
#include "cuda/tiles.cuh"

namespace logitcheck::cuda {
namespace {

constexpr int kVectorsInFlight = 4;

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

  template <bool kCapped, class Tile>
  LC_DEVICE void add(const Tile& tile, float tile_max, const RowTransform& transform) {
    const auto cap = [&](float x) {
      return kCapped ? softcapped(x, transform.softcap, transform.inner_factor) : x;
    };
    const float new_max = fmaxf(max, cap(tile_max));
    const Frame frame(new_max, transform.factor);
    rebase(sums, max, frame);
    max = new_max;
    Sums<float> fresh;
#pragma unroll
    for (int i = 0; i < Tile::kSize; ++i) fresh.add_column(cap(tile[i]), frame);
    sums += fresh;
  }
};

template <class Format, bool kTopK>
__global__ __launch_bounds__(kThreads, kResidentBlocks) void scan_kernel(const ScanStep step) {
  using Tile = PackedTile<Format, kVectorsInFlight>;
  // Each one's barrier lets the other's storage be used again in the next segment.
  __shared__ BlockMax<1> block_max;
  __shared__ BlockSum<Totals> block_sum;

  const Logits& logits = step.side.logits;
  const Span span(step.plan, logits.values.columns);
  const Row row = logits.values.row(span.row);
  const RowTransform transform = logits.transform.of_row(span.row);
  const float target = step.query.rank ? target_value(step.side, step.query, span.row, ColumnReader{}) : 0;
  auto candidates = make_candidates<kTopK, 0>(step.plan.k);

  for (int32_t segment = span.first_segment; segment < span.end_segment; ++segment) {
    Running running;
#pragma unroll 1
    for (int32_t start = segment * kSegmentColumns; start < span.segment_end(segment);
         start += Tile::kColumns) {
      Tile tile;
      tile.load(row, start);
      prefetch<Tile::kColumns>(row, start + Tile::kColumns, span.end_column);
      const float tile_max = tile.max();
      if (transform.is_capped()) {
        running.add<true>(tile, tile_max, transform);
      } else {
        running.add<false>(tile, tile_max, transform);
      }
      if (step.query.rank) running.above += count_above(tile, target);
      candidates.offer_tile(tile, tile_max, logits.column_offset + start, logits.column_offset + row.columns);
    }

    float max[1] = {running.max};
    block_max.apply(max);
    rebase(running.sums, running.max, Frame(max[0], transform.factor));
    const Totals totals = block_sum.apply({running.sums.mass, running.sums.moment, running.above});
    if (thread_index() == 0) {
      *step.records.at(span.batch_row, segment) = {max[0], totals.mass, totals.moment, totals.above};
    }
  }
  candidates.write(step.side.keys.at(span.batch_row, span.index));
}

template <class Format>
auto scan_kernel_for(const Plan& plan) {
  return plan.k > 0 ? scan_kernel<Format, true> : scan_kernel<Format, false>;
}

}  // namespace

// Without top-k a block takes one segment. With it, long spans are cheaper: the threshold carries over.
int64_t CudaBackend::spans_wanted(bool with_top_k) const {
  if (!with_top_k) return INT32_MAX;
  constexpr int kWaves = 2;
  int device = 0;
  int multiprocessors = 0;
  check(cudaGetDevice(&device));
  check(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, device));
  return int64_t{multiprocessors} * kResidentBlocks * kWaves;
}

int32_t CudaBackend::largest_scan_k() const { return kLargestScanK; }

void CudaBackend::run(const ScanStep& step) const {
  const DType dtype = step.side.logits.values.dtype;
  auto kernel = scan_kernel_for<Float32>(step.plan);
  if (dtype == DType::kBFloat16) kernel = scan_kernel_for<BFloat16>(step.plan);
  if (dtype == DType::kFloat16) kernel = scan_kernel_for<Float16>(step.plan);
  launch(kernel, int64_t{step.plan.rows} * step.plan.spans, stream_, step);
}

}  // namespace logitcheck::cuda
