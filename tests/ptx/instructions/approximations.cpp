// Approximate instructions. Each result is off by as much as the PTX manual allows, in a direction that
// is a fixed function of the operand. Zeros, infinities and results that are exact powers of two stay
// exact: the card gets them right, and libdevice relies on it.
#include <cmath>

#include "ptx/instructions/float_rules.h"
#include "ptx/instructions/instruction_set.h"

namespace ptx {
namespace {

constexpr u32 kMantissaMask = 0x7fffff;

s32 direction(float operand) {
  u32 hash = bit_cast<u32>(operand);
  hash = (hash ^ (hash >> 16)) * 0x85ebca6bU;
  hash = (hash ^ (hash >> 13)) * 0xc2b2ae35U;
  return (hash >> 31) != 0 ? 1 : -1;
}

// Leaves alone what is not a normal number, or would cease to be one.
float off_by_ulps(float value, s32 ulps) {
  const auto is_normal = [](u32 bits) { return (bits & 0x7fffffffU) - 0x00800000U < 0x7f000000U; };
  const u32 bits = bit_cast<u32>(value);
  const u32 moved = bits + static_cast<u32>(ulps);
  return bit_cast<float>(is_normal(bits) && is_normal(moved) ? moved : bits);
}

// Good to 1e-12. Unlike std::exp2 it vectorizes, and it is the executor's hottest arithmetic.
inline float rounded_exp2(float x) {
  constexpr double kLn2 = 0.6931471805599453;
  const float above_underflow = x > -200.0F ? x : -200.0F;
  const double clamped = above_underflow < 200.0F ? above_underflow : 200.0F;
  const double whole = std::nearbyint(clamped);
  const double fraction = (clamped - whole) * kLn2;
  double series = 1;
  for (int term = 10; term > 0; --term) series = 1 + series * (fraction * (1.0 / term));
  const auto scale = bit_cast<double>(static_cast<u64>(static_cast<s32>(whole) + 1023) << 52);
  const auto power = static_cast<float>(series * scale);
  return x == x ? power : x;
}

// 2 ulp.
inline float approximate_exp2(float x) {
  return off_by_ulps(rounded_exp2(x), x == std::nearbyint(x) ? 0 : 2 * direction(x));
}

// 1 ulp.
float approximate_reciprocal(float x) {
  return off_by_ulps(1 / x, (bit_cast<u32>(x) & kMantissaMask) == 0 ? 0 : direction(x));
}

// 2^-22, absolute between 0.5 and 2 and relative elsewhere. A quarter of that is left for the rounding.
float approximate_log2(float x) {
  const double truth = std::log2(static_cast<double>(x));
  if (!std::isfinite(truth) || truth == std::nearbyint(truth)) return static_cast<float>(truth);
  return static_cast<float>(truth + direction(x) * 0x1.8p-23 * std::fmax(1.0, std::fabs(truth)));
}

// 2^-11, relative, and never beyond 1.
float approximate_tanh(float x) {
  if (std::isinf(x) || flush_subnormal(x) == 0) return std::tanh(x);
  const double moved = std::tanh(static_cast<double>(x)) * (1 + direction(x) * 0x1.ffp-12);
  return static_cast<float>(std::fabs(moved) > 1 ? std::copysign(1.0, moved) : moved);
}

// 2 ulp. The card multiplies by a reciprocal, which is zero for the largest divisors.
float approximate_quotient(float a, float b) {
  if (std::fabs(b) > 0x1p126F) return a * std::copysign(0.0F, b);
  return off_by_ulps(a / b, (bit_cast<u32>(b) & kMantissaMask) == 0 ? 0 : 2 * direction(a) * direction(b));
}

// Only the upper words of operand and result count.
double gross_reciprocal(double x) {
  if (x != x) return bit_cast<double>(u64{0x7fffffff} << 32);
  const auto upper_word = [](double a) {
    return std::fpclassify(a) == FP_SUBNORMAL ? std::copysign(0.0, a)
                                              : bit_cast<double>(bit_cast<u64>(a) >> 32 << 32);
  };
  return upper_word(1 / upper_word(x));
}

// Without .ftz, ptxas scales subnormal numbers before and after.
constexpr Cost kFlushingCost = {1, 1};
constexpr Cost kScalingCost = {4, 1};

template <float (*kFunction)(float)>
void add_unary(InstructionSet& set, const std::string& name) {
  set.add_lanewise(name + ".approx.f32", kScalingCost, [](float x) { return kFunction(x); });
  set.add_lanewise(name + ".approx.ftz.f32", kFlushingCost,
                   [](float x) { return flush_subnormal(kFunction(flush_subnormal(x))); });
}

}  // namespace

void add_approximate_instructions(InstructionSet& set) {
  add_unary<approximate_exp2>(set, "ex2");
  add_unary<approximate_log2>(set, "lg2");
  add_unary<approximate_reciprocal>(set, "rcp");
  set.add_lanewise("tanh.approx.f32", kFlushingCost, [](float x) { return approximate_tanh(x); });
  set.add_lanewise("div.approx.f32", {5, 1}, [](float a, float b) { return approximate_quotient(a, b); });
  set.add_lanewise("rcp.approx.ftz.f64", kFlushingCost, [](double x) { return gross_reciprocal(x); });
}

}  // namespace ptx
