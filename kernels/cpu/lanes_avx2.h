// Eight floats, with FMA and F16C. Internal linkage, so that the linker cannot mix instruction sets.
#pragma once

#include <immintrin.h>

#include "common/matrix.h"

namespace logitcheck::cpu {
namespace {

struct Mask {
  __m256 v;
};

struct Lanes {
  static constexpr int kCount = 8;
  __m256 v;

  Lanes() = default;
  Lanes(__m256 vector) : v(vector) {}
  explicit Lanes(float value) : v(_mm256_set1_ps(value)) {}

  template <DType kType>
  static Lanes read(const void* from) {
    if constexpr (kType == DType::kFloat32) return _mm256_loadu_ps(static_cast<const float*>(from));
    const __m128i halves = _mm_loadu_si128(static_cast<const __m128i*>(from));
    if constexpr (kType == DType::kFloat16) return _mm256_cvtph_ps(halves);
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(halves), 16));
  }

  template <DType kType>
  void write(void* to) const {
    if constexpr (kType == DType::kFloat32) {
      _mm256_storeu_ps(static_cast<float*>(to), v);
    } else if constexpr (kType == DType::kFloat16) {
      _mm_storeu_si128(static_cast<__m128i*>(to), _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
    } else {
      using Bits = uint32_t __attribute__((vector_size(32)));
      const auto bits = __m256i(to_bfloat16<Bits>(v));
      _mm_storeu_si128(static_cast<__m128i*>(to),
                       _mm_packus_epi32(_mm256_castsi256_si128(bits), _mm256_extracti128_si256(bits, 1)));
    }
  }
};

inline Mask operator<(Lanes a, Lanes b) { return {_mm256_cmp_ps(a.v, b.v, _CMP_LT_OQ)}; }
inline Mask operator<=(Lanes a, Lanes b) { return {_mm256_cmp_ps(a.v, b.v, _CMP_LE_OQ)}; }
inline Mask operator==(Lanes a, Lanes b) { return {_mm256_cmp_ps(a.v, b.v, _CMP_EQ_OQ)}; }
inline unsigned bits_of(Mask mask) { return _mm256_movemask_ps(mask.v); }
inline Lanes select(Mask mask, Lanes a, Lanes b) { return _mm256_blendv_ps(b.v, a.v, mask.v); }
inline Lanes multiply_add(Lanes a, Lanes b, Lanes c) { return _mm256_fmadd_ps(a.v, b.v, c.v); }
inline Lanes magnitude(Lanes x) { return _mm256_andnot_ps(_mm256_set1_ps(-0.0f), x.v); }
inline Lanes with_sign_of(Lanes x, Lanes sign) {
  return _mm256_or_ps(magnitude(x).v, _mm256_and_ps(sign.v, _mm256_set1_ps(-0.0f)));
}
inline Lanes at_least(Lanes x, Lanes bound) { return _mm256_max_ps(x.v, bound.v); }
inline Lanes at_most(Lanes x, Lanes bound) { return _mm256_min_ps(x.v, bound.v); }

// Splits x into a fraction in [0, 1] and what times_power_of_two() needs. NaN stays in the fraction.
inline Lanes split_exponent(Lanes x, Lanes& exponent) {
  const __m256 clamped = _mm256_max_ps(_mm256_set1_ps(-127.0f), x.v);
  exponent = _mm256_floor_ps(clamped);
  return clamped - exponent.v;
}

// An exponent of -127 makes the bits of 0.
inline Lanes times_power_of_two(Lanes x, Lanes exponent) {
  return x.v * _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtps_epi32(exponent.v + 127.0f), 23));
}

}  // namespace
}  // namespace logitcheck::cpu
