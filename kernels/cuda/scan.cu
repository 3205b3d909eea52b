// One read of one tensor: a record per segment, a top-k list per span, and the masses of ranges.
#include "cuda/backend.h"
#include "cuda/range_masses.cuh"
#include "cuda/reduce.cuh"
#include "cuda/span.cuh"
#include "cuda/tiles.cuh"
#include "cuda/top_k.cuh"

namespace logitcheck::cuda {
namespace {

// Four 16-byte loads in flight for each thread.
template <class Format>
using PlainTile = PackedTile<Format, 4>;

// The less common cases share one instance.
using AnyTile = FloatTile<2>;

enum class Extras { kNone, kTopK, kTopKAndRanges };

// One thread's columns of a segment.
struct Running {
  float max = -kInfinity;
  Sums<float> sums;
  int above = 0;

  // `place` counts the thread's groups from the segment's start.
  template <bool kRanges, class Tile>
  LC_DEVICE void add(const Tile& tile, float tile_max, float factor, int place) {
    const float new_max = fmaxf(max, tile_max);
    const Frame frame(new_max, factor);
    rebase(sums, max, frame);
    max = new_max;
    if constexpr (kRanges) range_masses<Tile>().note_max(place, max);
    with_flag(tile.is_surely_finite(), [&](auto is_finite) {
      Sums<float> fresh;
#pragma unroll
      for (int first = 0; first < Tile::kSize; first += kGroupSize) {
        Group x;
        tile.read_group(first, x);
        Sums<float> group{-0.0f, fresh.moment};
#pragma unroll
        for (const float value : x) group.add_column<!is_finite.value>(value, frame);
        fresh = {fresh.mass + group.mass, group.moment};
        if constexpr (kRanges) range_masses<Tile>().note_mass(place + first / kGroupSize, group.mass);
      }
      sums += fresh;
    });
  }
};

// Joins the threads' sums into the segment's record, and returns its max. Collective.
template <class BeforeBarrier>
LC_DEVICE float finish_segment(Running running, float factor, const ScanStep& step, const Span& span,
                               int32_t segment, BeforeBarrier before_barrier) {
  // Each one's barrier lies between any two uses of the other.
  __shared__ BlockMax<1> block_max;
  __shared__ BlockSums<3> block_sums;

  float max[1] = {running.max};
  block_max.apply(max);
  const Frame frame(max[0], factor);
  rebase(running.sums, running.max, frame);
  before_barrier(frame);
  float totals[] = {running.sums.mass, running.sums.moment, static_cast<float>(running.above)};
  if (block_sums.apply(totals) && thread_index() == 0) {
    *step.records.at(span.batch_row(), segment) = {max[0], totals[0], totals[1], static_cast<int>(totals[2])};
  }
  return max[0];
}

template <class Tile, Extras kExtras>
__global__ __launch_bounds__(kThreads, kResidentBlocks) void scan_kernel(const ScanStep step) {
  constexpr bool kTopK = kExtras != Extras::kNone;
  constexpr bool kRanges = kExtras == Extras::kTopKAndRanges;
  const Logits& logits = step.side.logits;
  const Span span(step.plan, logits.values.columns);
  const Row row = Tile::row_at(logits.values.row(span.row()).data, logits.values, span.row());
  const float factor = logits.transform.of_row(span.row()).factor;
  const float target = step.query.rank ? target_value(step.side, step.query, span.row(), ColumnReader{}) : 0;
  if constexpr (kTopK) group_maxima().clear();

  const int32_t plain_end = plain_columns(row);
  Running running;
  int32_t start = span.start();
  // At least once, because an empty shard yields a record too.
  do {
    Tile tile;
    bool is_loaded = false;
    if constexpr (Tile::kIsPacked) {
      is_loaded = start + Tile::kColumns <= plain_end;
      if (is_loaded) tile.load_plain(row.data, start);
    }
    if (!is_loaded) tile.load(row, start);
    prefetch<Tile::kColumns>(row, start + Tile::kColumns, span.end());
    tile.decode(row);
    if (step.query.rank) running.above += count_above(tile, target);
    const float raw_max = tile.max();
    if constexpr (kTopK) group_maxima().note(span, start, raw_max);
    const float tile_max = tile.cap(logits.transform, raw_max);
    const auto place =
        static_cast<int>(static_cast<unsigned>(start) % kSegmentColumns / (kThreads * kGroupSize));
    running.add<kRanges>(tile, tile_max, factor, place);
    if (span.ends_segment(start + Tile::kColumns)) {
      const int32_t segment = segment_of(start);
      const float max = finish_segment(running, factor, step, span, segment, [&](const Frame& frame) {
        if constexpr (kRanges) range_masses<Tile>().rebase(place + 1, frame);
      });
      if constexpr (kRanges) {
        range_masses<Tile>().write(step, span, row, segment, max, factor);
        __syncthreads();  // the next segment's notes replace these
      }
      running = {};
    }
    start += Tile::kColumns;
  } while (start < span.end());
  if constexpr (kTopK) {
    if (kRanges && step.plan.k == 0) return;
    __shared__ TopK top_k;
    top_k.write<Tile>(group_maxima(), span, step.side, step.plan.k);
  }
}

template <Extras kExtras>
auto scan_kernel_for(const Logits& logits) {
  const bool is_capped = logits.transform.is_capped();
  if (logits.values.floors) return scan_kernel<AnyTile, kExtras>;
  if (logits.values.dtype == DType::kBFloat16) {
    return is_capped ? scan_kernel<CappedTile<BFloat16, 4>, kExtras>
                     : scan_kernel<PlainTile<BFloat16>, kExtras>;
  }
  if constexpr (kExtras != Extras::kTopKAndRanges) {
    if (!is_capped && logits.values.dtype == DType::kFloat16) return scan_kernel<PlainTile<Float16>, kExtras>;
    if (!is_capped) return scan_kernel<PlainTile<Float32>, kExtras>;
  }
  return scan_kernel<AnyTile, kExtras>;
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
  const auto kernel = step.plan.ranges > 0 ? scan_kernel_for<Extras::kTopKAndRanges>(logits)
                      : step.plan.k > 0    ? scan_kernel_for<Extras::kTopK>(logits)
                                           : scan_kernel_for<Extras::kNone>(logits);
  launch(kernel, grid_of(step.plan), stream_, step);
}

}  // namespace logitcheck::cuda
