// Instruction semantics: the same source on the executor and on the host, or the PTX manual's own values.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <random>

#include "ptx/selftest/support.cuh"

namespace ptx::selftest {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

template <class To, class From>
__host__ __device__ To bits_as(From from) {
  To to;
  memcpy(static_cast<void*>(&to), static_cast<const void*>(&from), sizeof to);
  return to;
}

template <class Function, class T, class Result>
__global__ void apply_to_pairs(const T* operands, Result* results) {
  results[blockIdx.x * blockDim.x + threadIdx.x] = Function()(operands[blockIdx.x], operands[threadIdx.x]);
}

// Runs the function on every pair of operands, on the executor and on the host.
template <class Function, class T>
void expect_host_results(const std::vector<T>& operands) {
  using Result = decltype(Function()(T(), T()));
  auto from = input(operands);
  auto to = output<Result>(operands.size() * operands.size());
  apply_to_pairs<Function><<<operands.size(), operands.size()>>>(from.data(), to.data());
  auto got = to.values.begin();
  for (const T a : operands) {
    for (const T b : operands) ASSERT_EQ(*got++, Function()(a, b)) << "for " << a << " and " << b;
  }
}

template <class... Values>
__host__ __device__ auto results(Values... values) {
  return std::array<std::uint64_t, sizeof...(Values)>{static_cast<std::uint64_t>(values)...};
}

template <class T>
std::vector<T> integers() {
  using Limits = std::numeric_limits<T>;
  std::vector<T> values = {
      0, 1, 2, 31, 32, 33, static_cast<T>(-1), Limits::max(), static_cast<T>(Limits::min() + 1)};
  std::mt19937_64 random(sizeof(T));
  while (values.size() < 50)
    values.push_back(static_cast<T>(static_cast<std::int64_t>(random()) >> random() % 64));
  return values;
}

struct IntegerArithmetic {
  template <class T>
  __host__ __device__ auto operator()(T a, T b) const {
    using Word = std::make_unsigned_t<decltype(a + b)>;
    const Word x = a;
    const Word y = b;
    const unsigned shift = y % (8 * sizeof(T));
    return results(x + y, x - y, x * y, x * y + x, 0 - x, x & y, x | y, x ^ y, ~x, x << shift, a >> shift,
                   b == 0 ? 0 : a / b, b == 0 ? 0 : a % b, a / 7, a < b ? a : b, a > b ? a : b, a == b,
                   a <= b, (x >> 5) & 0x7ff, static_cast<std::int8_t>(a), static_cast<std::int16_t>(b),
                   std::int64_t{static_cast<int>(a)} * static_cast<int>(b),
                   std::uint64_t{static_cast<unsigned>(a)} * static_cast<unsigned>(b),
                   bits_as<unsigned>(static_cast<float>(a)), bits_as<std::uint64_t>(static_cast<double>(b)));
  }
};

TEST(Integers, MatchTheHost) {
  expect_host_results<IntegerArithmetic>(integers<std::int16_t>());
  expect_host_results<IntegerArithmetic>(integers<std::uint16_t>());
  expect_host_results<IntegerArithmetic>(integers<std::int32_t>());
  expect_host_results<IntegerArithmetic>(integers<std::uint32_t>());
  expect_host_results<IntegerArithmetic>(integers<std::int64_t>());
  expect_host_results<IntegerArithmetic>(integers<std::uint64_t>());
}

template <class T>
std::vector<T> floats() {
  using Limits = std::numeric_limits<T>;
  std::vector<T> values = {0,
                           -T{0},
                           1,
                           -1,
                           0.5,
                           2.5,
                           -3.5,
                           65520,
                           1e-7,
                           kInfinity,
                           -kInfinity,
                           kNan,
                           Limits::max(),
                           Limits::lowest(),
                           Limits::min(),
                           Limits::denorm_min()};
  std::mt19937 random(sizeof(T));
  while (values.size() < 50) {
    values.push_back(std::ldexp(std::normal_distribution<T>()(random), static_cast<int>(random() % 40) - 20));
  }
  return values;
}

// The bits of a result, with all NaNs alike.
__host__ __device__ std::uint64_t exactly(double value) {
  return value == value ? bits_as<std::uint64_t>(value) : 1;
}

struct FloatArithmetic {
  template <class T>
  __host__ __device__ auto operator()(T a, T b) const {
    const bool fits = std::fabs(a) < T{1e9};
    return results(exactly(a + b), exactly(a - b), exactly(a * b), exactly(a / b), exactly(1 / a),
                   exactly(std::fma(a, b, a)), exactly(std::sqrt(a)), exactly(-a), exactly(std::fabs(b)),
                   exactly(std::copysign(a, b)), exactly(std::rint(a)), exactly(std::floor(a)),
                   exactly(std::ceil(a)), exactly(std::trunc(a)), exactly(static_cast<float>(a)),
                   a<b, a <= b, a> b, a >= b, a == b, a != b, !(a < b), !(a >= b),
                   fits ? static_cast<int>(a) : 0, fits ? static_cast<std::int64_t>(a) : 0);
  }
};

TEST(Floats, MatchTheHost) {
  expect_host_results<FloatArithmetic>(floats<float>());
  expect_host_results<FloatArithmetic>(floats<double>());
}

struct HalfArithmetic {
  __host__ __device__ auto operator()(float a, float b) const {
    const __half2 half = __floats2half2_rn(a, b);
    const __half2 other_half = __floats2half2_rn(b, 1 - a);
    const __nv_bfloat162 brain = __floats2bfloat162_rn(a, b);
    const __nv_bfloat162 other_brain = __floats2bfloat162_rn(b, 1 - a);
    return results(
        bits_as<unsigned>(half), bits_as<unsigned>(brain), exactly(__high2float(half)),
        exactly(__low2float(brain)), bits_as<std::uint16_t>(__float2half_rn(a)),
        bits_as<std::uint16_t>(__float2bfloat16_rn(a)), bits_as<unsigned>(__hmax2(half, other_half)),
        bits_as<unsigned>(__hmin2_nan(half, other_half)), bits_as<unsigned>(__hmin2(brain, other_brain)),
        bits_as<unsigned>(__hmax2_nan(brain, other_brain)), __hgt2_mask(half, other_half),
        __hgeu2_mask(brain, other_brain));
  }
};

TEST(Halves, MatchTheToolkitsHostVersions) {
  // The host's __hmax2_nan does not put -0 below +0, as the manual does. A known answer below covers that.
  std::vector<float> operands = floats<float>();
  for (float& x : operands) x = std::fabs(x) < 1e-6F ? std::fabs(x) : x;
  expect_host_results<HalfArithmetic>(operands);
}

// Operands that the compiler cannot fold, for instructions that the host does not have.
#define PTX_RESULT(instruction)                        \
  ([] {                                                \
    unsigned result;                                   \
    asm volatile("{" instruction ";}" : "=r"(result)); \
    return result;                                     \
  }())

struct KnownAnswer {
  unsigned got;
  unsigned expected;
};

constexpr int kKnownAnswers = 32;

__global__ void known_answers(std::array<KnownAnswer, kKnownAnswers>* to) {
  *to = {
      {{PTX_RESULT("prmt.b32 %0, 0x33221100, 0x77665584, 0x1c47"), 0x11ff8477},
       {PTX_RESULT("shf.l.wrap.b32 %0, 0x89abcdef, 0x01234567, 40"), 0x23456789},
       {PTX_RESULT("shf.r.wrap.b32 %0, 0x89abcdef, 0x01234567, 16"), 0x456789ab},
       {PTX_RESULT("shf.r.clamp.b32 %0, 0x89abcdef, 0x01234567, 40"), 0x01234567},
       {PTX_RESULT("bfe.u32 %0, 0x89abcdef, 24, 16"), 0x89},
       {PTX_RESULT("bfi.b32 %0, 0x123, 0xffffffff, 4, 8"), 0xfffff23f},
       {PTX_RESULT("lop3.b32 %0, 0xf0, 0xcc, 0xaa, 0x6a"), 0x6a},
       {PTX_RESULT("clz.b32 %0, 0"), 32},
       {PTX_RESULT("clz.b64 %0, 0x100"), 55},
       {PTX_RESULT("bfind.u32 %0, 0"), 0xffffffff},
       {PTX_RESULT("bfind.shiftamt.u32 %0, 0x100"), 23},
       {PTX_RESULT("brev.b32 %0, 0x13"), 0xc8000000},
       {PTX_RESULT("popc.b64 %0, 0x300000007"), 5},
       {PTX_RESULT("shl.b32 %0, 1, 32"), 0},
       {PTX_RESULT("shr.s32 %0, -8, 99"), 0xffffffff},
       {PTX_RESULT("abs.s32 %0, -8"), 8},
       {PTX_RESULT("max.f32 %0, 0f80000000, 0f00000000"), 0},
       {PTX_RESULT("min.f32 %0, 0f00000000, 0f80000000"), 0x80000000},
       {PTX_RESULT("max.f32 %0, 0fFFC00000, 0fBF800000"), 0xbf800000},
       {PTX_RESULT("max.NaN.f32 %0, 0f3F800000, 0fFFC00000"), 0x7fffffff},
       {PTX_RESULT(".reg .b32 a, b; mov.b32 a, 0x80000000; mov.b32 b, 0x8000; max.NaN.bf16x2 %0, a, b"), 0},
       {PTX_RESULT("sub.f32 %0, 0fFF800000, 0fFF800000"), 0x7fffffff},
       {PTX_RESULT("add.rz.f32 %0, 0f3F800000, 0fB0000000"), 0x3f7fffff},
       {PTX_RESULT("fma.rp.f32 %0, 0f3F800000, 0f3F800000, 0f30000000"), 0x3f800001},
       {PTX_RESULT("cvt.rzi.s32.f32 %0, 0f7F800000"), 0x7fffffff},
       {PTX_RESULT("cvt.rzi.u32.f32 %0, 0fBF800000"), 0},
       {PTX_RESULT("cvt.rni.s32.f32 %0, 0f7FC00000"), 0},
       {PTX_RESULT("cvt.sat.f32.f32 %0, 0f40000000"), 0x3f800000},
       {PTX_RESULT("cvt.sat.f32.f32 %0, 0f7FC00000"), 0}}};
}

TEST(Instructions, GiveTheManualsAnswers) {
  auto to = output<std::array<KnownAnswer, kKnownAnswers>>(1);
  known_answers<<<1, 1>>>(to.data());
  ASSERT_TRUE(to.mapping.fully_written());
  for (int i = 0; i < kKnownAnswers; ++i)
    EXPECT_EQ(to.values[0][i].got, to.values[0][i].expected) << "case " << i;
}

// Each result is zero if the product x * x is rounded first.
__global__ void subtract_square(float x, float square, float* to) {
  asm("{ .reg .f32 p; mul.f32 p, %1, %1; sub.f32 %0, p, %2; }" : "=f"(to[0]) : "f"(x), "f"(square));
  asm("{ .reg .f32 p; mul.f32 p, %1, %1; sub.f32 %0, %2, p; }" : "=f"(to[1]) : "f"(x), "f"(square));
  asm("{ .reg .f32 p; mul.f32 p, %1, %1; add.f32 %0, %2, p; }" : "=f"(to[2]) : "f"(x), "f"(-square));
  asm("{ .reg .f32 p; mul.rn.f32 p, %1, %1; sub.f32 %0, p, %2; }" : "=f"(to[3]) : "f"(x), "f"(square));
  asm("{ .reg .f32 p; mov.f32 p, %1; mul.f32 p, p, p; sub.f32 %0, p, %2; }"
      : "=f"(to[4])
      : "f"(x), "f"(square));
}

TEST(Instructions, AreFusedOnlyWherePtxasMayFuseThem) {
  auto to = output<float>(5);
  subtract_square<<<1, 1>>>(1 + 0x1p-15F, 1 + 0x1p-14F, to.data());
  EXPECT_EQ(to.values, (std::vector<float>{0x1p-30F, -0x1p-30F, 0x1p-30F, 0, 0}));
}

struct Approximations {
  float exp2, flushed_exp2, log2, reciprocal, tanh, third;
};

__global__ void approximate(const float* from, Approximations* to) {
  const float x = from[blockIdx.x];
  Approximations& mine = to[blockIdx.x];
  asm("ex2.approx.f32 %0, %1;" : "=f"(mine.exp2) : "f"(x));
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(mine.flushed_exp2) : "f"(x));
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(mine.log2) : "f"(x));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(mine.reciprocal) : "f"(x));
  asm("tanh.approx.f32 %0, %1;" : "=f"(mine.tanh) : "f"(x));
  mine.third = __fdividef(x, 3);
}

std::vector<Approximations> approximations_of(const std::vector<float>& operands) {
  auto from = input(operands);
  auto to = output<Approximations>(operands.size());
  approximate<<<operands.size(), 1>>>(from.data(), to.data());
  return to.values;
}

TEST(Approximations, KeepSpecialValuesExact) {
  const auto got = approximations_of({0, -kInfinity, kInfinity, 1, -140, kNan});
  const auto fields = [&](int i) { return std::vector{got[i].exp2, got[i].flushed_exp2, got[i].reciprocal}; };
  EXPECT_EQ(fields(0), (std::vector<float>{1, 1, kInfinity}));
  EXPECT_EQ(fields(1), (std::vector<float>{0, 0, 0}));
  EXPECT_EQ(fields(2), (std::vector<float>{kInfinity, kInfinity, 0}));
  EXPECT_EQ(fields(3), (std::vector<float>{2, 2, 1}));
  EXPECT_EQ((std::vector{got[0].log2, got[2].log2, got[3].log2}),
            (std::vector<float>{-kInfinity, kInfinity, 0}));
  EXPECT_EQ((std::vector{got[0].tanh, got[1].tanh, got[2].tanh}), (std::vector<float>{0, -1, 1}));
  EXPECT_EQ(got[4].exp2, 0x1p-140F);
  EXPECT_EQ(got[4].flushed_exp2, 0);
  for (const float result : {got[1].log2, got[5].exp2, got[5].log2, got[5].reciprocal, got[5].tanh}) {
    EXPECT_TRUE(std::isnan(result));
  }
}

TEST(Approximations, UseTheAllowedErrorInBothDirectionsAndNoMore) {
  std::vector<float> operands(4000);
  std::mt19937 random(0);
  for (float& x : operands) x = std::exp2(std::uniform_real_distribution<float>(-12, 6.9F)(random));
  const auto got = approximations_of(operands);
  const auto expect_to_span_allowance = [&](const char* name, auto error_over_allowance) {
    std::vector<double> errors(operands.size());
    for (std::size_t i = 0; i < errors.size(); ++i) errors[i] = error_over_allowance(operands[i], got[i]);
    EXPECT_NEAR(*std::min_element(errors.begin(), errors.end()), -0.95, 0.0501) << name;
    EXPECT_NEAR(*std::max_element(errors.begin(), errors.end()), 0.95, 0.0501) << name;
  };
  const auto ulps = [](float result, double truth) {
    return bits_as<int>(result) - bits_as<int>(static_cast<float>(truth));
  };
  expect_to_span_allowance("ex2",
                           [&](double x, Approximations y) { return ulps(y.exp2, std::exp2(x)) / 2.0; });
  expect_to_span_allowance("rcp", [&](double x, Approximations y) { return ulps(y.reciprocal, 1 / x); });
  expect_to_span_allowance("div", [&](double x, Approximations y) { return ulps(y.third, x / 3) / 2.0; });
  expect_to_span_allowance("tanh",
                           [](double x, Approximations y) { return (y.tanh / std::tanh(x) - 1) * 0x1p11; });
  expect_to_span_allowance("lg2", [](double x, Approximations y) {
    return (y.log2 - std::log2(x)) / std::max(1.0, std::fabs(std::log2(x))) * 0x1p22;
  });
}

struct Transcendentals {
  template <class T>
  __host__ __device__ std::array<T, 5> operator()(T x, T /*unused*/) const {
    return {std::exp(x), std::expm1(x), std::log(x), std::log1p(x), std::tanh(x)};
  }
};

template <class T>
void expect_libdevice_near_the_host(T relative_tolerance) {
  auto from = input(floats<T>());
  auto to = output<std::array<T, 5>>(from.values.size());
  apply_to_pairs<Transcendentals><<<from.values.size(), 1>>>(from.data(), to.data());
  for (std::size_t i = 0; i < from.values.size(); ++i) {
    const std::array<T, 5> expected = Transcendentals()(from.values[i], T());
    for (std::size_t function = 0; function < expected.size(); ++function) {
      SCOPED_TRACE(testing::Message() << "function " << function << " of " << from.values[i]);
      if (std::isfinite(expected[function])) {
        EXPECT_NEAR(to.values[i][function], expected[function],
                    relative_tolerance * std::fabs(expected[function]));
      } else {
        EXPECT_EQ(exactly(to.values[i][function]), exactly(expected[function]));
      }
    }
  }
}

TEST(Libdevice, IsAsAccurateAsOnACard) {
  expect_libdevice_near_the_host(5e-7F);
  expect_libdevice_near_the_host(5e-16);
}

}  // namespace
}  // namespace ptx::selftest
