// Folds the parts of each row, and writes its results or its stored record.
#include "cuda/backend.h"
#include "cuda/reduce.cuh"
#include "cuda/select.cuh"

namespace logitcheck::cuda {
namespace {

// Negative for the warps past the last row.
LC_DEVICE int32_t batch_row_of_warp(int32_t rows) {
  const int64_t batch_row = int64_t{block_index()} * kWarps + thread_index() / kWarpSize;
  return batch_row < rows ? static_cast<int32_t>(batch_row) : -1;
}

// A whole warp folds one row's parts, and every lane gets the result.
LC_DEVICE Record fold_parts(const Field<const Record>& records, int32_t batch_row, float factor) {
  Record total;
#pragma unroll 1
  for (int part = lane_index(); part < records.parts; part += kWarpSize) {
    total.max = fmax(total.max, records.at(batch_row, part)->max);
  }
  total.max = warp_max(total.max);
#pragma unroll 1
  for (int part = lane_index(); part < records.parts; part += kWarpSize) {
    Record record = *records.at(batch_row, part);
    record.rebase(total.max, factor);
    total = total + record;
  }
  return {total.max, warp_sum(total.mass), warp_sum(total.moment), warp_sum(total.above)};
}

// Whole warps call this, and each folds the parts for itself.
LC_DEVICE void merge_row(const MergeStep& step, int32_t batch_row, int worker, int workers) {
  const int32_t row = step.first_row + batch_row;
  const Record total = fold_parts(step.records, batch_row, step.logits.transform.of_row(row).factor);
  finish_row(step, row, total, worker, workers, ColumnReader{});
}

// A whole warp calls this.
LC_DEVICE void merge_pair_row(const PairMergeStep& step, int32_t batch_row) {
  const int32_t row = step.p.first_row + batch_row;
  const float p_factor = step.p.logits.transform.of_row(row).factor;
  const float q_factor = step.q.logits.transform.of_row(row).factor;
  // Through shared memory, so that the sides' records hold no registers meanwhile.
  __shared__ Word totals[kWarps][kWordsOf<PairRecord>];
  auto& total = *reinterpret_cast<PairRecord*>(totals[thread_index() / kWarpSize]);
  const Record p = fold_parts(step.p.records, batch_row, p_factor);
  if (lane_index() == 0) total.p = p;
  const Record q = fold_parts(step.q.records, batch_row, q_factor);
  if (lane_index() == 0) total.q = q;
  double gap = 0;
  double excess = 0;
#pragma unroll 1
  for (int part = lane_index(); part < step.records.parts; part += kWarpSize) {
    PairRecord record = *step.records.at(batch_row, part);
    record.rebase(p.max, q.max, {p_factor, q_factor});
    gap += record.gap;
    excess += record.excess;
  }
  gap = warp_sum(gap);
  excess = warp_sum(excess);
  if (lane_index() == 0) finish_pair_row(step, row, {total.p, total.q, gap, excess});
}

// Where a row's best keys come from. With one list a warp takes a row, and otherwise a block.
enum class Keys { kOneList, kLists, kLongListsOrLogits };

template <Keys kKeys>
LC_DEVICE void merge_side(const MergeStep& step) {
  if constexpr (kKeys == Keys::kOneList) {
    const int32_t batch_row = batch_row_of_warp(step.rows);
    if (batch_row < 0) return;
    // finish_row gives each key to the lane that copies it here, so no barrier is needed.
    for (int32_t i = lane_index(); i < step.query.k; i += kWarpSize) {
      step.merged_keys.at(step.first_row + batch_row)[i] = step.keys.at(batch_row)[i];
    }
    merge_row(step, batch_row, lane_index(), kWarpSize);
  } else {
    using Best = std::conditional_t<kKeys == Keys::kLists, Candidates, ManyCandidates>;
    __shared__ typename Best::Storage storage;
    if (kKeys == Keys::kLists || step.keys.parts > 0) {
      select_from_lists<Best>(step, block_index(), storage);
    } else if constexpr (kKeys == Keys::kLongListsOrLogits) {
      const int32_t row = step.first_row + block_index();
      if (step.logits.values.dtype == DType::kBFloat16 && !step.logits.values.floors) {
        select_from_logits<PackedTile<BFloat16, 4>, 16>(step, row, storage);
      } else {
        select_from_logits<FloatTile<1>, 32>(step, row, storage);
      }
    }
    __syncthreads();  // keys are read by other threads than those that wrote them
    constexpr int kWorkers = kKeys == Keys::kLists ? kWarpSize : kThreads;
    if (thread_index() < kWorkers) merge_row(step, block_index(), thread_index(), kWorkers);
  }
}

template <Keys kKeys>
__global__ __launch_bounds__(kThreads, kResidentBlocks) void merge_kernel(const MergeStep step) {
  merge_side<kKeys>(step);
}

// The grid's second axis is the pair itself, then p and q.
template <Keys kKeys>
__global__ __launch_bounds__(kThreads, kResidentBlocks) void merge_pair_kernel(const PairMergeStep step) {
  if (blockIdx.y == 1) return merge_side<kKeys>(step.p);
  if (blockIdx.y == 2) return merge_side<kKeys>(step.q);
  const int32_t batch_row = batch_row_of_warp(step.p.rows);
  if (batch_row >= 0) merge_pair_row(step, batch_row);
}

__global__ __launch_bounds__(kThreads, kResidentBlocks) void compare_kernel(const ComparisonTask task) {
  const int32_t row = batch_row_of_warp(task.query.rows);
  if (row < 0) return;
  Key largest = look_across(task, true, row, lane_index(), kWarpSize, ColumnReader{});
  largest = greater(largest, look_across(task, false, row, lane_index(), kWarpSize, ColumnReader{}));
#pragma unroll
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    largest = greater(largest, __shfl_xor_sync(kAllLanes, largest, distance));
  }
  if (lane_index() == 0) write_errors(task, row, largest);
}

// Calls launch(keys as a type, blocks).
template <class Launch>
void plan_merge(const MergeStep& step, Launch launch) {
  if (step.query.k == 0 || step.keys.parts == 1) {
    launch(std::integral_constant<Keys, Keys::kOneList>{}, ceil_div<int64_t>(step.rows, kWarps));
  } else if (step.query.k <= kLargestScanK) {
    launch(std::integral_constant<Keys, Keys::kLists>{}, step.rows);
  } else {
    launch(std::integral_constant<Keys, Keys::kLongListsOrLogits>{}, step.rows);
  }
}

}  // namespace

void CudaBackend::run(const MergeStep& step) const {
  plan_merge(step, [&](auto keys, int64_t blocks) {
    launch(merge_kernel<decltype(keys)::value>, blocks, stream_, step);
  });
}

void CudaBackend::run(const PairMergeStep& step) const {
  plan_merge(step.p, [&](auto keys, int64_t blocks) {
    launch(merge_pair_kernel<decltype(keys)::value>,
           dim3(static_cast<unsigned>(blocks), step.with_sides ? 3 : 1), stream_, step);
  });
}

void CudaBackend::compare(const ComparisonTask& task) const {
  launch(compare_kernel, ceil_div<int64_t>(task.query.rows, kWarps), stream_, task);
}

}  // namespace logitcheck::cuda
