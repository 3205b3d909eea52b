// Exact top-k where the scan left no single list: a block selects from several lists or, for a large k, from
// the logits. Each pass takes the next so many keys below those before. Everything here is collective.
#pragma once

#include "common/steps.h"
#include "cuda/candidates.cuh"
#include "cuda/reduce.cuh"
#include "cuda/tiles.cuh"

namespace logitcheck::cuda {

template <class Best>
LC_DEVICE void select_from_lists(const MergeStep& step, int32_t batch_row, typename Best::Storage& storage) {
  constexpr int kKeysPerThread = 4;
  const int32_t k = step.query.k;
  const int32_t parts = step.keys.parts;
  const int64_t count = int64_t{parts} * k;
  Key ceiling = ~kNoKey;
  for (int32_t done = 0; done < k; done += Best::kLargestK) {
    Best best(storage, lesser(k - done, int{Best::kLargestK}));
    for (int64_t start = 0; start < count; start += kThreads * kKeysPerThread) {
      Key keys[kKeysPerThread];
      Key own_best = kNoKey;
#pragma unroll
      for (int i = 0; i < kKeysPerThread; ++i) {
        // Lists are interleaved, so that their best keys come first and raise the threshold early.
        const int64_t index = start + i * kThreads + thread_index();
        keys[i] = index < count ? step.keys.at(batch_row, static_cast<int32_t>(index % parts))[index / parts]
                                : kNoKey;
        if (keys[i] >= ceiling) keys[i] = kNoKey;
        own_best = greater(own_best, keys[i]);
      }
      if (Best::kLargestK <= kThreads && start == 0) best.raise_threshold(own_best);
      uint32_t pending = 0;
#pragma unroll
      for (int i = 0; i < kKeysPerThread; ++i) {
        if (keys[i] > best.threshold()) pending |= 1U << i;
      }
      best.offer(pending, [&](int i) { return choose<kKeysPerThread>(keys, i); });
    }
    ceiling = best.write(step.merged_keys.at(step.first_row + batch_row) + done);
  }
}

// The largest value that k of the block's values reach, found a bit at a time. None may be NaN.
// Fewer bits than 32 give a lower bound.
template <int kBits>
LC_DEVICE float kth_largest(const Group& values, int k) {
  // Each one's barrier lies between any two uses of the other.
  __shared__ int counts[2][kWarps];
  uint32_t ordered[kGroupSize];
#pragma unroll
  for (int i = 0; i < kGroupSize; ++i) ordered[i] = make_key(values[i], 0) >> 32;
  uint32_t found = 0;
#pragma unroll 1
  for (int bit = 31; bit >= 32 - kBits; --bit) {
    const uint32_t tried = found | 1U << bit;
    int count = 0;
#pragma unroll
    for (const uint32_t value : ordered) count += value >= tried;
    count = warp_sum(count);
    if (lane_index() == 0) counts[bit & 1][thread_index() / kWarpSize] = count;
    __syncthreads();  // everyone reads every warp's count
    if (warp_sum<kWarps>(counts[bit & 1][thread_index() % kWarps]) >= k) found = tried;
  }
  return key_value(Key{found} << 32);
}

// Two reads a pass. The first takes the maxima of the columns that are equal modulo 2048. Those are twice as
// many as the pass takes, so few more columns than that reach their k-th largest, and one sort does.
template <class Tile, int kValueBits>
LC_DEVICE void select_from_logits(const MergeStep& step, int32_t row_index,
                                  ManyCandidates::Storage& storage) {
  const Row row = Tile::row_at(step.logits.values.row(row_index).data, step.logits.values, row_index);
  const int32_t first_id = step.logits.column_offset;
  __shared__ float row_floor;  // registers are short
  if (thread_index() == 0) row_floor = row.floor;
  const auto for_each_tile = [&](auto use) {
#pragma unroll 1
    for (int32_t start = 0; start < row.columns; start += Tile::kColumns) {
      Tile tile;
      tile.load(row, start);
      prefetch<Tile::kColumns>(row, start + Tile::kColumns, row.columns);
      tile.decode({row.data, row.dtype, row.columns, row.stride});
      if constexpr (!Tile::kIsPacked) {
#pragma unroll
        for (int i = 0; i < Tile::kSize; ++i) tile.set(i, kept(tile[i], row_floor));
      }
      use(tile, start);
    }
  };
  __shared__ Key ceiling;
  if (thread_index() == 0) ceiling = ~kNoKey;
#pragma unroll 1
  for (int32_t done = 0; done < step.query.k; done += ManyCandidates::kLargestK) {
    const int k = lesser(step.query.k - done, int{ManyCandidates::kLargestK});
    __syncthreads();  // everyone reads the ceiling and the floor
    const float highest = key_value(ceiling);
    Group maxima;
#pragma unroll
    for (float& max : maxima) max = -kInfinity;
    for_each_tile([&](const Tile& tile, int32_t /*start*/) {
      with_flag(done == 0, [&](auto is_first) {
#pragma unroll
        for (int i = 0; i < Tile::kSize; ++i) {
          float& max = maxima[i % kGroupSize];
          if (is_first.value || tile[i] < highest) max = fmaxf(max, tile[i]);
        }
      });
    });
    // Among masks, only the first columns can win.
    const float floor = kth_largest<kValueBits>(maxima, k);
    ManyCandidates best(storage, k, make_key(floor, floor == -kInfinity ? first_id + done + k : INT32_MAX));
    for_each_tile([&](const Tile& tile, int32_t start) {
      best.offer_tile(tile, first_id + start, first_id + row.columns, &ceiling);
    });
    const Key last = best.write(step.merged_keys.at(row_index) + done);
    if (thread_index() == 0) ceiling = last;
  }
}

}  // namespace logitcheck::cuda
