// Sixteen floats. Internal linkage, so that the linker cannot mix instruction sets.
#pragma once

#include <immintrin.h>

#include "common/matrix.h"

namespace logitcheck::cpu {
namespace {

using Mask = __mmask16;

struct Lanes {
  static constexpr int kCount = 16;
  __m512 v;

  Lanes() = default;
  Lanes(__m512 vector) : v(vector) {}
  explicit Lanes(float value) : v(_mm512_set1_ps(value)) {}

  template <DType kType>
  static Lanes read(const void* from) {
    if constexpr (kType == DType::kFloat32) return _mm512_loadu_ps(from);
    const __m256i halves = _mm256_loadu_si256(static_cast<const __m256i*>(from));
    if constexpr (kType == DType::kFloat16) return _mm512_cvtph_ps(halves);
    return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(halves), 16));
  }

  template <DType kType>
  void write(void* to) const {
    if constexpr (kType == DType::kFloat32) {
      _mm512_storeu_ps(to, v);
    } else if constexpr (kType == DType::kFloat16) {
      _mm256_storeu_si256(static_cast<__m256i*>(to), _mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
    } else {
      using Bits = uint32_t __attribute__((vector_size(64)));
      _mm256_storeu_si256(static_cast<__m256i*>(to), _mm512_cvtepi32_epi16(__m512i(to_bfloat16<Bits>(v))));
    }
  }
};

inline Mask operator<(Lanes a, Lanes b) { return _mm512_cmp_ps_mask(a.v, b.v, _CMP_LT_OQ); }
inline Mask operator<=(Lanes a, Lanes b) { return _mm512_cmp_ps_mask(a.v, b.v, _CMP_LE_OQ); }
inline Mask operator==(Lanes a, Lanes b) { return _mm512_cmp_ps_mask(a.v, b.v, _CMP_EQ_OQ); }
inline unsigned bits_of(Mask mask) { return mask; }
inline Lanes select(Mask mask, Lanes a, Lanes b) { return _mm512_mask_blend_ps(mask, b.v, a.v); }
inline Lanes multiply_add(Lanes a, Lanes b, Lanes c) { return _mm512_fmadd_ps(a.v, b.v, c.v); }
inline Lanes magnitude(Lanes x) { return _mm512_abs_ps(x.v); }
inline Lanes with_sign_of(Lanes x, Lanes sign) {
  return _mm512_or_ps(magnitude(x).v, _mm512_and_ps(sign.v, _mm512_set1_ps(-0.0f)));
}
inline Lanes at_least(Lanes x, Lanes bound) { return _mm512_max_ps(x.v, bound.v); }
inline Lanes at_most(Lanes x, Lanes bound) { return _mm512_min_ps(x.v, bound.v); }

// Splits x into a fraction in [0, 1] and what times_power_of_two() needs. -inf has the fraction 0.
inline Lanes split_exponent(Lanes x, Lanes& exponent) {
  exponent = x;
  return _mm512_reduce_ps(x.v, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
}
inline Lanes times_power_of_two(Lanes x, Lanes exponent) { return _mm512_scalef_ps(x.v, exponent.v); }

}  // namespace
}  // namespace logitcheck::cpu
