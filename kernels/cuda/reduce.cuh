// Reductions in a fixed order, so that results do not depend on scheduling.
#pragma once

#include <cub/block/block_reduce.cuh>

#include "cuda/launch.cuh"

namespace logitcheck::cuda {

// Every lane gets the result. All 32 must call.
template <class T>
LC_DEVICE T warp_max(T value) {
#pragma unroll
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    value = fmax(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

// Every lane gets the same bits, because addition commutes. All 32 must call.
template <class T>
LC_DEVICE T warp_sum(T value) {
#pragma unroll
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(kAllLanes, value, distance);
  }
  return value;
}

// Every thread gets the result, which CUB would leave in thread 0 at the cost of a second barrier.
// Another barrier must pass before the storage is used again.
template <int kCount>
struct BlockMax {
  alignas(16) float of_warp[kCount][kWarps];

  LC_DEVICE void apply(float (&values)[kCount]) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      values[i] = warp_max(values[i]);
      if (thread_index() % kWarpSize == 0) of_warp[i][thread_index() / kWarpSize] = values[i];
    }
    __syncthreads();  // everyone reads every warp's max
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
#pragma unroll
      for (int warp = 0; warp < kWarps; ++warp) values[i] = fmaxf(values[i], of_warp[i][warp]);
    }
  }
};

// Only thread 0 gets the result. It has a barrier inside, and another must pass before the next use.
template <class T>
struct BlockSum {
  using Reduce = cub::BlockReduce<T, kThreads>;
  typename Reduce::TempStorage storage;

  LC_DEVICE T apply(const T& value) {
    return Reduce(storage).Reduce(value, [](const T& a, const T& b) { return a + b; });
  }
};

}  // namespace logitcheck::cuda
