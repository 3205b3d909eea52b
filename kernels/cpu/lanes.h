// The SIMD vector of the instruction set being compiled, with the operations that the formulas use.
// Only sources that CMake compiles once per instruction set may include this.
#pragma once

#include "common/matrix.h"

namespace logitcheck::cpu {
namespace {

// Rounds to nearest even, into the low half of each lane.
template <class Bits, class Floats>
Bits to_bfloat16(Floats x) {
  const auto bits = Bits(x);
  return x == x ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : Bits{} + 0x7fc0;
}

}  // namespace
}  // namespace logitcheck::cpu

#if defined(LOGITCHECK_ISA_AVX512)
#include "cpu/lanes_avx512.h"
#elif defined(LOGITCHECK_ISA_AVX2)
#include "cpu/lanes_avx2.h"
#else
#include "cpu/lanes_portable.h"
#endif

namespace logitcheck::cpu {
namespace {

inline Lanes operator+(Lanes a, Lanes b) { return a.v + b.v; }
inline Lanes operator-(Lanes a, Lanes b) { return a.v - b.v; }
inline Lanes operator*(Lanes a, Lanes b) { return a.v * b.v; }
inline Lanes operator-(Lanes a) { return -a.v; }
inline Lanes reciprocal(Lanes x) { return 1.0f / x.v; }
inline Lanes rounded_product(Lanes a, Lanes b) { return a * b; }
inline bool all(Mask mask) { return bits_of(mask) == (1U << Lanes::kCount) - 1; }

inline Lanes load(const float* from) { return Lanes::read<DType::kFloat32>(from); }
inline void store(Lanes x, float* to) { x.write<DType::kFloat32>(to); }

// The polynomial is within a relative 1e-7 of 2^f, and exactly 1 at 0.
inline Lanes power_of_two(Lanes x) {
  Lanes exponent;
  const Lanes f = split_exponent(x, exponent);
  Lanes power = multiply_add(f, Lanes(0.00186713017f), Lanes(0.00901702978f));
  power = multiply_add(f, power, Lanes(0.0557999127f));
  power = multiply_add(f, power, Lanes(0.240164444f));
  power = multiply_add(f, power, Lanes(0.693151295f));
  return times_power_of_two(multiply_add(f, power, Lanes(1.0f)), exponent);
}

// Folds the lanes pairwise.
template <class Combine>
float fold(Lanes x, Combine combine) {
  float values[Lanes::kCount];
  store(x, values);
#pragma GCC unroll 4
  for (int width = Lanes::kCount / 2; width > 0; width /= 2) {
#pragma GCC unroll 8
    for (int i = 0; i < width; ++i) values[i] = combine(values[i], values[i + width]);
  }
  return values[0];
}

inline float lane_sum(Lanes x) {
  return fold(x, [](float a, float b) { return a + b; });
}

inline float lane_max(Lanes x) {
  return fold(x, [](float a, float b) { return a > b ? a : b; });
}

}  // namespace
}  // namespace logitcheck::cpu
