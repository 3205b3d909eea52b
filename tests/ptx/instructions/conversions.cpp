// cvt between integers, float32 and float64.
#include <cfenv>
#include <cmath>
#include <limits>

#include "ptx/instructions/instruction_set.h"

namespace ptx {
namespace {

// An H100 converts to and from float64 at an eighth of its issue rate.
constexpr Cost kFloat64ConversionCost = {8};

template <class A, class B>
constexpr Cost kFloatConversionCost = sizeof(A) == 8 || sizeof(B) == 8 ? kFloat64ConversionCost : Cost{};

template <class T>
std::string suffix() {
  const char* kind = std::is_floating_point_v<T> ? ".f" : std::is_signed_v<T> ? ".s" : ".u";
  return kind + std::to_string(8 * sizeof(T));
}

template <class To, class From>
void add_integer_to_integer(InstructionSet& set) {
  // Dropping bits, or adding a zero upper word, takes no instruction.
  constexpr bool kIsMove = sizeof(To) <= sizeof(From) || std::is_same_v<From, u32>;
  set.add_lanewise("cvt" + suffix<To>() + suffix<From>(), kIsMove ? kFree : Cost{},
                   [](From a) { return static_cast<To>(a); });
}

template <class Integer, class Float>
Integer saturate(Float whole) {
  using Limits = std::numeric_limits<Integer>;
  // NaN gives zero only from float32 to at most 32 bits; otherwise it gives the top bit.
  if (whole != whole) {
    return sizeof(Integer) < 8 && sizeof(Float) < 8
               ? 0
               : static_cast<Integer>(u64{1} << (8 * sizeof(Integer) - 1));
  }
  if (whole <= static_cast<Float>(Limits::min())) return Limits::min();
  return whole >= static_cast<Float>(Limits::max()) ? Limits::max() : static_cast<Integer>(whole);
}

// Adds .rni, .rzi, .rmi and .rpi, given a function that rounds to a whole number in the current mode.
template <class Function>
void add_whole_roundings(InstructionSet& set, const std::string& types, Cost cost, Function function) {
  const std::string nearest = "cvt.rni" + types;
  set.add_lanewise(nearest, cost, function);
  set.add_rounded("cvt.rzi" + types, nearest, 2, FE_TOWARDZERO);
  set.add_rounded("cvt.rmi" + types, nearest, 2, FE_DOWNWARD);
  set.add_rounded("cvt.rpi" + types, nearest, 2, FE_UPWARD);
}

template <class Integer, class Float>
void add_integer_and_float(InstructionSet& set) {
  constexpr Cost kCost = kFloatConversionCost<Integer, Float>;
  set.add_lanewise("cvt.rn" + suffix<Float>() + suffix<Integer>(), kCost,
                   [](Integer a) { return static_cast<Float>(a); });
  add_whole_roundings(set, suffix<Integer>() + suffix<Float>(), kCost,
                      [](Float a) { return saturate<Integer>(std::nearbyint(a)); });
}

template <class... Integers>
struct IntegerConversions {
  template <class From>
  static void add_from(InstructionSet& set) {
    (add_integer_to_integer<Integers, From>(set), ...);
  }

  static void add(InstructionSet& set) {
    (add_from<Integers>(set), ...);
    add_from<u8>(set);
    add_from<s8>(set);
    (add_integer_and_float<Integers, float>(set), ...);
    (add_integer_and_float<Integers, double>(set), ...);
  }
};

}  // namespace

void add_conversion_instructions(InstructionSet& set) {
  IntegerConversions<u16, s16, u32, s32, u64, s64>::add(set);
  add_whole_roundings(set, ".f32.f32", {}, [](float a) { return std::nearbyint(a); });
  add_whole_roundings(set, ".f64.f64", kFloat64ConversionCost, [](double a) { return std::nearbyint(a); });
  set.add_lanewise("cvt.sat.f32.f32", {}, [](float a) { return a > 1 ? 1.0F : a > 0 ? a : 0.0F; });
  set.add_lanewise("cvt.f64.f32", kFloat64ConversionCost, [](float a) { return static_cast<double>(a); });
  set.add_lanewise("cvt.rn.f32.f64", kFloat64ConversionCost, [](double a) { return static_cast<float>(a); });
}

}  // namespace ptx
