// The block shape that every kernel shares, and launching.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>
#include <type_traits>

#include "common/portable.h"

#define LC_DEVICE __device__ __forceinline__

namespace logitcheck::cuda {

constexpr int kWarpSize = 32;
constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarpSize;
constexpr unsigned kAllLanes = 0xffffffffU;

// Caps registers at 64, so that 1024 threads are resident on an SM.
constexpr int kResidentBlocks = 4;

LC_DEVICE int thread_index() { return static_cast<int>(threadIdx.x); }
LC_DEVICE int lane_index() { return static_cast<int>(threadIdx.x % kWarpSize); }
LC_DEVICE int block_index() { return static_cast<int>(blockIdx.x); }

// Hides a value's origin, so that what depends on it is computed where it is used. Otherwise the compiler
// carries the rare paths' values through the hot loop, and spills registers to do so.
template <class T>
LC_DEVICE T opaque(T value) {
  asm volatile("" : "+r"(value));
  return value;
}

LC_DEVICE float opaque(float value) {
  asm volatile("" : "+f"(value));
  return value;
}

// Passes the flag as a type, so that the work is compiled once for each case.
template <class Work>
LC_DEVICE void with_flag(bool flag, Work work) {
  flag ? work(std::true_type{}) : work(std::false_type{});
}

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  std::string message = std::string("logitcheck: CUDA launch failed: ") + cudaGetErrorString(status);
  if (status == cudaErrorNoKernelImageForDevice) {
    message += "; reinstall logitcheck with TORCH_CUDA_ARCH_LIST set to this card's compute capability";
  }
  if (status == cudaErrorInsufficientDriver) {
    message += CUDART_VERSION >= 13000 ? "; a build with nvcc 13 needs driver 580 or later" : "";
    message += "; update the driver, or reinstall logitcheck with an nvcc that it supports";
  }
  throw std::runtime_error(message);
}

template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), dim3 grid, void* stream, const Arguments&... arguments) {
  kernel<<<grid, kThreads, 0, static_cast<cudaStream_t>(stream)>>>(arguments...);
  check(cudaGetLastError());
}

template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), int64_t blocks, void* stream, const Arguments&... arguments) {
  if (blocks > INT32_MAX) throw std::length_error("logitcheck: too many logits for one CUDA grid");
  if (blocks > 0) launch(kernel, dim3(static_cast<unsigned>(blocks)), stream, arguments...);
}

}  // namespace logitcheck::cuda
