// Folds the parts of each row, and writes its results or its stored record.
#include "cuda/backend.h"
#include "cuda/candidates.cuh"
#include "cuda/reduce.cuh"
#include "cuda/tiles.cuh"

namespace logitcheck::cuda {
namespace {

LC_DEVICE int lane_index() { return thread_index() % kWarpSize; }

// Negative for the warps past the last row.
template <class Step>
LC_DEVICE int32_t batch_row_of_warp(const Step& step) {
  const int64_t batch_row = int64_t{block_index()} * kWarps + thread_index() / kWarpSize;
  return batch_row < step.rows ? static_cast<int32_t>(batch_row) : -1;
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

LC_DEVICE void merge_row(const MergeStep& step, int32_t batch_row) {
  const int32_t row = step.first_row + batch_row;
  const Record total = fold_parts(step.records, batch_row, step.logits.transform.of_row(row).factor);
  finish_row(step, row, total, lane_index(), kWarpSize, ColumnReader{});
}

// For rows with at most one list of keys, which is already the answer.
__global__ __launch_bounds__(kThreads, kResidentBlocks) void merge_kernel(const MergeStep step) {
  const int32_t batch_row = batch_row_of_warp(step);
  if (batch_row < 0) return;
  // finish_row gives each key to the lane that copies it here, so no barrier is needed.
  for (int32_t i = lane_index(); i < step.query.k; i += kWarpSize) {
    step.merged_keys.at(step.first_row + batch_row)[i] = step.keys.at(batch_row)[i];
  }
  merge_row(step, batch_row);
}

// Writes the best k of key_at(0 .. count - 1). Each pass takes the next 256 below those before.
template <class KeyAt>
LC_DEVICE void select_best(int64_t count, int32_t k, Key* out, Candidates::Storage& storage, KeyAt key_at) {
  constexpr int kKeysPerThread = 4;
  Key ceiling = ~kNoKey;
  for (int32_t done = 0; done < k; done += kLargestScanK) {
    Candidates candidates(storage, lesser(k - done, int{kLargestScanK}));
    for (int64_t start = 0; start < count; start += kThreads * kKeysPerThread) {
      Key keys[kKeysPerThread];
      Key own_best = kNoKey;
#pragma unroll
      for (int i = 0; i < kKeysPerThread; ++i) {
        const int64_t index = start + i * kThreads + thread_index();
        keys[i] = index < count ? key_at(index) : kNoKey;
        if (keys[i] >= ceiling) keys[i] = kNoKey;
        own_best = greater(own_best, keys[i]);
      }
      if (start == 0) candidates.raise_threshold(own_best);
      uint32_t pending = 0;
#pragma unroll
      for (int i = 0; i < kKeysPerThread; ++i) {
        if (keys[i] > candidates.threshold()) pending |= 1U << i;
      }
      candidates.offer(pending, [&](int i) { return choose<kKeysPerThread>(keys, i); });
    }
    ceiling = candidates.write(out + done);
  }
}

// A block takes a row, and selects from several lists or, for a large k, from the logits.
__global__ __launch_bounds__(kThreads, kResidentBlocks) void select_and_merge_kernel(const MergeStep step) {
  __shared__ Candidates::Storage storage;
  const int32_t batch_row = block_index();
  const int32_t row = step.first_row + batch_row;
  const int32_t k = step.query.k;
  const bool has_lists = step.keys.parts > 0;
  const Row logits = step.logits.values.row(row);
  const int64_t count = has_lists ? int64_t{step.keys.parts} * k : logits.columns;
  select_best(count, k, step.merged_keys.at(row), storage, [&](int64_t index) {
    // Lists are interleaved, so that their best keys come first and raise the threshold early.
    if (has_lists) {
      return step.keys.at(batch_row, static_cast<int32_t>(index % step.keys.parts))[index / step.keys.parts];
    }
    const auto column = static_cast<int32_t>(index);
    return make_key(ColumnReader{}.read(logits, column), step.logits.column_offset + column);
  });
  __syncthreads();  // the first warp reads the keys that the others wrote
  if (thread_index() < kWarpSize) merge_row(step, batch_row);
}

__global__ __launch_bounds__(kThreads, kResidentBlocks) void merge_pair_kernel(const PairMergeStep step) {
  const int32_t batch_row = batch_row_of_warp(step);
  if (batch_row < 0) return;
  const int32_t row = step.first_row + batch_row;
  const float p_factor = step.p.of_row(row).factor;
  const float q_factor = step.q.of_row(row).factor;
  PairRecord total{fold_parts(step.records.after<const Record>(0), batch_row, p_factor),
                   fold_parts(step.records.after<const Record>(kWordsOf<Record>), batch_row, q_factor)};
#pragma unroll 1
  for (int part = lane_index(); part < step.records.parts; part += kWarpSize) {
    PairRecord record = *step.records.at(batch_row, part);
    record.rebase(total.p.max, total.q.max, {p_factor, q_factor});
    total.gap += record.gap;
    total.excess += record.excess;
  }
  total.gap = warp_sum(total.gap);
  total.excess = warp_sum(total.excess);
  if (lane_index() == 0) finish_pair_row(step, row, total);
}

}  // namespace

void CudaBackend::run(const MergeStep& step) const {
  if (step.query.k == 0 || step.keys.parts == 1) {
    launch(merge_kernel, ceil_div<int64_t>(step.rows, kWarps), stream_, step);
  } else {
    launch(select_and_merge_kernel, step.rows, stream_, step);
  }
}

void CudaBackend::run(const PairMergeStep& step) const {
  launch(merge_pair_kernel, ceil_div<int64_t>(step.rows, kWarps), stream_, step);
}

}  // namespace logitcheck::cuda
