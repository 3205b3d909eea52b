// Four floats in the compiler's own vector types, which become SSE2 on x86 and NEON on Arm.
#pragma once

#include "common/matrix.h"

namespace logitcheck::cpu {
namespace {

using Floats = float __attribute__((vector_size(16)));
using Mask = int32_t __attribute__((vector_size(16)));
using Bits = uint32_t __attribute__((vector_size(16)));
using Halves = uint16_t __attribute__((vector_size(8)));

inline Floats from_float16(Bits half) {
  const Bits size = half & 0x7fff;
  const Bits normal = (size << 13) + (size >= 0x7c00 ? Bits{} + (224 << 23) : Bits{} + (112 << 23));
  const auto subnormal = Bits(__builtin_convertvector(Mask(size), Floats) * 0x1p-24f);
  return Floats((size < 0x400 ? subnormal : normal) | (half & 0x8000) << 16);
}

inline Bits to_float16(Floats x) {
  const Bits size = Bits(x) & 0x7fffffff;
  const Bits normal = (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  // Adding 0.5 rounds to a multiple of 2^-24, the spacing of float16's subnormals.
  const Bits subnormal = Bits(Floats(size) + 0.5f) - 0x3f000000;
  const Bits too_large = size > 0x7f800000 ? Bits{} + 0x7e00 : Bits{} + 0x7c00;
  return (size >= 0x47800000 ? too_large : (size < 0x38800000 ? subnormal : normal)) |
         (Bits(x) >> 16 & 0x8000);
}

struct Lanes {
  static constexpr int kCount = 4;
  Floats v;

  Lanes() = default;
  Lanes(Floats vector) : v(vector) {}
  explicit Lanes(float value) : v{value, value, value, value} {}

  template <DType kType>
  static Lanes read(const void* from) {
    if constexpr (kType == DType::kFloat32) {
      Floats floats;
      memcpy(&floats, from, sizeof(floats));
      return floats;
    } else {
      Halves halves;
      memcpy(&halves, from, sizeof(halves));
      const Bits bits = __builtin_convertvector(halves, Bits);
      return kType == DType::kFloat16 ? from_float16(bits) : Floats(bits << 16);
    }
  }

  template <DType kType>
  void write(void* to) const {
    if constexpr (kType == DType::kFloat32) {
      memcpy(to, &v, sizeof(v));
    } else {
      const Halves halves =
          __builtin_convertvector(kType == DType::kFloat16 ? to_float16(v) : to_bfloat16<Bits>(v), Halves);
      memcpy(to, &halves, sizeof(halves));
    }
  }
};

inline Mask operator<(Lanes a, Lanes b) { return a.v < b.v; }
inline Mask operator<=(Lanes a, Lanes b) { return a.v <= b.v; }
inline Mask operator==(Lanes a, Lanes b) { return a.v == b.v; }
inline unsigned bits_of(Mask mask) {
  const Mask bits = mask & Mask{1, 2, 4, 8};
  return bits[0] | bits[1] | bits[2] | bits[3];
}
inline Lanes select(Mask mask, Lanes a, Lanes b) { return mask ? a.v : b.v; }
inline Lanes multiply_add(Lanes a, Lanes b, Lanes c) { return a.v * b.v + c.v; }
inline Lanes magnitude(Lanes x) { return Floats(Bits(x.v) & 0x7fffffff); }
inline Lanes with_sign_of(Lanes x, Lanes sign) {
  return Floats(Bits(magnitude(x).v) | (Bits(sign.v) & 0x80000000));
}
inline Lanes at_least(Lanes x, Lanes bound) { return x.v > bound.v ? x.v : bound.v; }
inline Lanes at_most(Lanes x, Lanes bound) { return x.v < bound.v ? x.v : bound.v; }

// Splits x into a fraction in [0, 1] and what times_power_of_two() needs. NaN stays in the fraction.
inline Lanes split_exponent(Lanes x, Lanes& exponent) {
  // Adding this leaves a rounded integer in the low bits. SSE2 has no floor.
  constexpr float kRounder = 0x1.8p23f;
  const Floats clamped = at_least(Lanes(-126.5f), x).v;
  exponent = (clamped - 0.5f) + kRounder;
  return clamped - (exponent.v - kRounder);
}

// An exponent of -127 makes the bits of 0.
inline Lanes times_power_of_two(Lanes x, Lanes exponent) {
  return x.v * Floats((Bits(exponent.v) + 127) << 23);
}

}  // namespace
}  // namespace logitcheck::cpu
