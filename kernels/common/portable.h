// What lets one source serve the host, the device and each SIMD instruction set.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>
#include <cstring>

// Always inlined: an out-of-line copy compiled for AVX-512 could be the one that the linker keeps.
#ifdef __CUDACC__
#define LC_INLINE __host__ __device__ __forceinline__
#else
#define LC_INLINE inline __attribute__((always_inline))
#endif

#ifdef __CUDA_ARCH__
#define LC_UNROLL(times) LC_PRAGMA(unroll times)
#define LC_PRAGMA(text) _Pragma(#text)
#else
#define LC_UNROLL(times)
#endif

namespace logitcheck {

constexpr float kInfinity = __builtin_huge_valf();
constexpr float kNaN = __builtin_nanf("");
constexpr float kLog2E = 1.44269504088896341f;

template <class To, class From>
LC_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

template <class T>
LC_INLINE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
LC_INLINE constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

template <class T>
LC_INLINE constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

// The per-column formulas are templates over a "lane" type F: float on the device, a SIMD vector on
// the CPU. These are float's operations; cpu/lanes_*.h give the same names to the vectors.

LC_INLINE float select(bool condition, float a, float b) { return condition ? a : b; }
LC_INLINE float multiply_add(float a, float b, float c) { return fmaf(a, b, c); }
LC_INLINE float magnitude(float x) { return fabsf(x); }
LC_INLINE float with_sign_of(float x, float sign) { return copysignf(x, sign); }

// Never fused with a later sum, which would round a value differently in different kernels.
LC_INLINE float rounded_product(float a, float b) {
#ifdef __CUDA_ARCH__
  return __fmul_rn(a, b);
#else
  return a * b;
#endif
}

// Both give the bound when x is NaN.
LC_INLINE float at_least(float x, float bound) { return fmaxf(x, bound); }
LC_INLINE float at_most(float x, float bound) { return fminf(x, bound); }

// 2^x within 2 ulp for x <= 64. Exactly 1 at 0, and 0 where the result would be subnormal.
LC_INLINE float power_of_two(float x) {
#ifdef __CUDA_ARCH__
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
#else
  return exp2f(x);
#endif
}

LC_INLINE float reciprocal(float x) {
#ifdef __CUDA_ARCH__
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
#else
  return 1.0f / x;
#endif
}

}  // namespace logitcheck
