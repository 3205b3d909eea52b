// All the bit manipulation of the three float formats. A word is 32 bits: two columns, or one.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "common/matrix.h"
#include "common/transform.h"
#include "cuda/launch.cuh"

namespace logitcheck::cuda {

// `max` and `min` work on whole words and ignore NaN.
struct BFloat16 {
  static constexpr DType kDType = DType::kBFloat16;
  static constexpr int kPerWord = 2;
  static constexpr uint32_t kMaskedWord = 0xff80ff80U;
  static LC_DEVICE float unpack(uint32_t word, int half) {
    return __uint_as_float(half == 0 ? word << 16 : word & 0xffff0000U);
  }
  static LC_DEVICE uint32_t pack(float low, float high) {
    return bit_cast<uint32_t>(__nv_bfloat162_raw(__floats2bfloat162_rn(low, high)));
  }
  static LC_DEVICE uint32_t max(uint32_t a, uint32_t b) {
    return bit_cast<uint32_t>(
        __nv_bfloat162_raw(__hmax2(bit_cast<__nv_bfloat162_raw>(a), bit_cast<__nv_bfloat162_raw>(b))));
  }
  static LC_DEVICE uint32_t min(uint32_t a, uint32_t b) {
    return bit_cast<uint32_t>(
        __nv_bfloat162_raw(__hmin2(bit_cast<__nv_bfloat162_raw>(a), bit_cast<__nv_bfloat162_raw>(b))));
  }
};

struct Float16 {
  static constexpr DType kDType = DType::kFloat16;
  static constexpr int kPerWord = 2;
  static constexpr uint32_t kMaskedWord = 0xfc00fc00U;
  static LC_DEVICE float unpack(uint32_t word, int half) {
    return __half2float(__ushort_as_half(static_cast<uint16_t>(half == 0 ? word : word >> 16)));
  }
  static LC_DEVICE uint32_t pack(float low, float high) {
    return bit_cast<uint32_t>(__half2_raw(__floats2half2_rn(low, high)));
  }
  static LC_DEVICE uint32_t max(uint32_t a, uint32_t b) {
    return bit_cast<uint32_t>(
        __half2_raw(__hmax2(__half2(bit_cast<__half2_raw>(a)), __half2(bit_cast<__half2_raw>(b)))));
  }
};

struct Float32 {
  static constexpr DType kDType = DType::kFloat32;
  static constexpr int kPerWord = 1;
  static constexpr uint32_t kMaskedWord = 0xff800000U;
  static LC_DEVICE float unpack(uint32_t word, int /*half*/) { return __uint_as_float(word); }
  static LC_DEVICE uint32_t max(uint32_t a, uint32_t b) {
    return __float_as_uint(fmaxf(__uint_as_float(a), __uint_as_float(b)));
  }
};

// Single columns of any format.
struct ColumnReader {
  LC_DEVICE float read(const Row& row, int32_t column) const {
    if (row.dtype == DType::kFloat32)
      return kept(__ldg(reinterpret_cast<const float*>(row.at(column))), row.floor);
    const uint32_t bits = __ldg(reinterpret_cast<const uint16_t*>(row.at(column)));
    return kept(row.dtype == DType::kBFloat16 ? BFloat16::unpack(bits, 0) : Float16::unpack(bits, 0),
                row.floor);
  }
  LC_DEVICE float cap(float x, const RowTransform& transform) const { return transform.cap(x); }
};

LC_DEVICE uint32_t pack_pair(DType dtype, float low, float high) {
  return dtype == DType::kBFloat16 ? BFloat16::pack(low, high) : Float16::pack(low, high);
}

LC_DEVICE void write_column(const OutputRow& row, int32_t column, float value) {
  if (row.dtype == DType::kFloat32) {
    *reinterpret_cast<float*>(row.at(column)) = value;
  } else {
    *reinterpret_cast<uint16_t*>(row.at(column)) = static_cast<uint16_t>(pack_pair(row.dtype, value, value));
  }
}

}  // namespace logitcheck::cuda
