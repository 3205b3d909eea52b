// Logits against a list of logprobs.
#include "common/lists.h"
#include "cuda/backend.h"
#include "cuda/reduce.cuh"
#include "cuda/tiles.cuh"

namespace logitcheck::cuda {
namespace {

using Tile = FloatTile<2>;

// A bit for each column of a stretch of the row. A thread's group of columns is one byte.
struct ListedColumns {
  static constexpr int32_t kColumns = 1 << 16;
  static constexpr int kWords = kColumns / 32;

  uint32_t words[kWords];
  uint32_t repeats;  // not 0 once a column was marked twice

  // Collective. A barrier must lie between this and the last reading.
  LC_DEVICE void mark(const UnlistedScanTask& task, int32_t first) {
#pragma unroll
    for (int i = 0; i < kWords; i += kThreads) words[i + thread_index()] = 0;
    __syncthreads();  // any thread may mark any word
#pragma unroll 1
    for (int32_t i = thread_index(); i < task.query.id_count; i += kThreads) {
      const int32_t at = task.logits.column_of(task.query.id(block_index(), i)) - first;
      if (at < 0 || at >= kColumns) continue;
      const uint32_t bit = 1U << at % 32;
      if (atomicOr(&words[at / 32], bit) & bit) atomicOr(&repeats, 1U);
    }
    __syncthreads();  // everyone reads the marks
  }

  LC_DEVICE void drop(Tile& tile, int32_t start) const {
#pragma unroll
    for (int group = 0; group < Tile::kSize; group += kGroupSize) {
      const auto at = static_cast<uint32_t>(Tile::column(start, group));
      const uint32_t bits = words[at / 32] >> at % 32 & 0xff;
      if (bits == 0) continue;
#pragma unroll
      for (int i = 0; i < kGroupSize; ++i) tile.set(group + i, bits >> i & 1 ? -kInfinity : tile[group + i]);
    }
  }
};

// A block takes a row. Sums move to float64 after each stretch, which keeps rounding from piling up.
template <bool kUsual>
__global__ __launch_bounds__(kThreads,
                             kResidentBlocks) void scan_unlisted_kernel(const UnlistedScanTask task) {
  __shared__ ListedColumns listed;
  __shared__ BlockMax<1> block_max;
  __shared__ BlockSums<2> block_sums;
  const Row row = row_of<kUsual>(task.logits.values, block_index());
  const float factor = task.logits.transform.of_row(block_index()).factor;
  Record& record = *task.records.at(block_index());  // only thread 0 touches it
  if (thread_index() == 0) {
    record = {};
    listed.repeats = 0;
  }
#pragma unroll 1
  for (int32_t first = 0; first < row.columns; first += ListedColumns::kColumns) {
    listed.mark(task, first);
    float max = -kInfinity;
    Sums<float> sums;
#pragma unroll 1
    for (int32_t start = first; start < lesser(first + ListedColumns::kColumns, row.columns);
         start += Tile::kColumns) {
      Tile tile;
      tile.load(row, start);
      prefetch<Tile::kColumns>(row, start + Tile::kColumns, row.columns);
      tile.decode(row);
      listed.drop(tile, start - first);
      if constexpr (!kUsual) tile.cap(task.logits.transform);
      const float new_max = fmaxf(max, tile.max());
      const Frame frame(new_max, factor);
      rebase(sums, max, frame);
      max = new_max;
      Sums<float> fresh;
#pragma unroll
      for (int i = 0; i < Tile::kSize; ++i) fresh.add_column(tile[i], frame);
      sums += fresh;
    }
    float joint[1] = {max};
    block_max.apply(joint);
    rebase(sums, max, Frame(joint[0], factor));
    float totals[] = {sums.mass, sums.moment};
    if (block_sums.apply(totals) && thread_index() == 0)
      record.merge({joint[0], totals[0], totals[1]}, factor);
  }
  const bool is_spoiled =
      __syncthreads_or(task.write_picks(block_index(), thread_index(), kThreads, ColumnReader{}));
  if (thread_index() == 0 && (is_spoiled || listed.repeats != 0)) record.mass = kNaN;
}

struct Warp {
  static constexpr int kSize = kWarpSize;
  static LC_DEVICE int first() { return lane_index(); }
  static LC_DEVICE double sum(double value) { return warp_sum(value); }
  static LC_DEVICE float max(float value) { return warp_max(value); }
  static LC_DEVICE bool any(bool flag) { return __any_sync(kAllLanes, flag); }
};

__global__ __launch_bounds__(kThreads,
                             kResidentBlocks) void list_divergence_kernel(const ListDivergenceTask task) {
  const int64_t row = int64_t{block_index()} * kWarps + thread_index() / kWarpSize;
  if (row < task.query.rows) ListRow<Warp, ColumnReader>(task, static_cast<int32_t>(row), {}).run();
}

}  // namespace

void CudaBackend::scan_unlisted(const UnlistedScanTask& task) const {
  const bool usual = is_usual(task.logits.values) && !task.logits.transform.is_capped();
  launch(usual ? scan_unlisted_kernel<true> : scan_unlisted_kernel<false>, task.query.rows, stream_, task);
}

void CudaBackend::list_divergence(const ListDivergenceTask& task) const {
  launch(list_divergence_kernel, ceil_div<int64_t>(task.query.rows, kWarps), stream_, task);
}

}  // namespace logitcheck::cuda
