// Reductions in a fixed order, so that results do not depend on scheduling. In a block of kThreads:
//
//   __shared__ BlockSums<2> sums;
//   float values[2] = {mass, moment};
//   if (sums.apply(values) && lane_index() == 0) store(values[0], values[1]);
#pragma once

#include <cub/block/block_reduce.cuh>

#include "cuda/launch.cuh"

namespace logitcheck::cuda {

// Every lane gets the result of its own run of kLanes. All 32 must call.
template <int kLanes = kWarpSize, class T>
LC_DEVICE T warp_max(T value) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    value = fmax(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

LC_DEVICE int warp_max(int value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(kAllLanes, value);
#else
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    value = greater(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
#endif
}

// Every lane gets the same bits, because addition commutes. All 32 must call.
template <int kLanes = kWarpSize, class T>
LC_DEVICE T warp_sum(T value) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(kAllLanes, value, distance);
  }
  return value;
}

// Every thread gets the result, which CUB would leave in thread 0 at the cost of a second barrier.
// Another barrier must pass before the storage is used again.
template <int kCount>
struct BlockMax {
  int of_warp[kCount][kWarps];

  LC_DEVICE void apply(float (&values)[kCount]) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int max = warp_max(to_ordered(__float_as_int(values[i])));
      if (lane_index() == 0) of_warp[i][thread_index() / kWarpSize] = max;
    }
    __syncthreads();  // everyone reads every warp's max
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      values[i] = __int_as_float(to_ordered(warp_max(of_warp[i][thread_index() % kWarps])));
  }

  // Integers in the order of the floats, and back. A max is never NaN.
  static LC_DEVICE int to_ordered(int bits) { return bits ^ (bits >> 31 & INT32_MAX); }
};

// Only the first warp gets the sums, and the others do next to nothing for them. It has a barrier inside, and
// another must pass before the next use.
template <int kCount>
struct BlockSums {
  alignas(16) float of_thread[kCount][kThreads];

  // True in the first warp.
  LC_DEVICE bool apply(float (&values)[kCount]) {
    static_assert(kThreads == 8 * kWarpSize);
#pragma unroll
    for (int i = 0; i < kCount; ++i) of_thread[i][thread_index()] = values[i];
    __syncthreads();  // the first warp reads every thread's values
    if (thread_index() >= kWarpSize) return false;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const float4 a = reinterpret_cast<const float4*>(of_thread[i])[thread_index()];
      const float4 b = reinterpret_cast<const float4*>(of_thread[i])[thread_index() + kWarpSize];
      values[i] = warp_sum(((a.x + a.y) + (a.z + a.w)) + ((b.x + b.y) + (b.z + b.w)));
    }
    return true;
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
