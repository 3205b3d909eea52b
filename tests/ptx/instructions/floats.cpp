// Correctly rounded float32 and float64 arithmetic, which the host does the same way.
#include <cfenv>
#include <cmath>

#include "ptx/instructions/float_rules.h"
#include "ptx/instructions/instruction_set.h"

namespace ptx {
namespace {

template <class T>
void add_arithmetic(InstructionSet& set, const std::string& type) {
  constexpr Cost kCost = kPlainCost<T>;
  for (const std::string& rounded : {type, ".rn" + type}) {
    set.add_lanewise("add" + rounded, kCost, [](T a, T b) { return a + b; });
    set.add_lanewise("sub" + rounded, kCost, [](T a, T b) { return a - b; });
    set.add_lanewise("mul" + rounded, kCost, [](T a, T b) { return a * b; });
  }
  set.add_lanewise("fma.rn" + type, kCost, [](T a, T b, T c) { return std::fma(a, b, c); });
  for (const auto& [name, mode] :
       {std::pair{".rz", FE_TOWARDZERO}, {".rm", FE_DOWNWARD}, {".rp", FE_UPWARD}}) {
    const std::string rounded = name + type;
    set.add_rounded("add" + rounded, "add" + type, 3, mode);
    set.add_rounded("sub" + rounded, "sub" + type, 3, mode);
    set.add_rounded("mul" + rounded, "mul" + type, 3, mode);
    set.add_rounded("fma" + rounded, "fma.rn" + type, 4, mode);
  }

  // Not PTX: what fuse_products makes of a sub.
  set.add_lanewise("fused.subtract" + type, kCost, [](T a, T b, T c) { return std::fma(a, b, -c); });
  set.add_lanewise("fused.subtract_from" + type, kCost, [](T a, T b, T c) { return std::fma(-a, b, c); });

  // ptxas expands each of these into an approximation and its refinement.
  constexpr Cost kRefinedCost = {sizeof(T) == 8 ? 24 : 10, 1};
  set.add_lanewise("div.rn" + type, kRefinedCost, [](T a, T b) { return a / b; });
  set.add_lanewise("rcp.rn" + type, kRefinedCost, [](T a) { return 1 / a; });
  set.add_lanewise("sqrt.rn" + type, kRefinedCost, [](T a) { return std::sqrt(a); });

  // The card applies these two to the operand of the instruction that uses them.
  set.add_lanewise("abs" + type, kFree, [](T a) { return std::fabs(a); });
  set.add_lanewise("neg" + type, kFree, [](T a) { return -a; });

  using Bits = std::conditional_t<sizeof(T) == 8, u64, u32>;
  set.add_lanewise("copysign" + type, {}, [](Bits sign, Bits value) {
    constexpr Bits kMagnitude = ~Bits{0} >> 1;
    return (sign & ~kMagnitude) | (value & kMagnitude);
  });
  for_each_extreme([&](const std::string& name, bool maximum, bool keeps_nan) {
    set.add_lanewise(name + type, {sizeof(T) == 8 ? 4 : 1},
                     [=](T a, T b) { return extreme(a, b, maximum, keeps_nan); });
  });
  for_each_comparison([&](const std::string& modifier, Comparison holds) {
    set.add_lanewise("setp" + modifier + type, kCost, [holds](T a, T b) { return holds(a, b); });
  });
}

}  // namespace

void add_float_instructions(InstructionSet& set) {
  add_arithmetic<float>(set, ".f32");
  add_arithmetic<double>(set, ".f64");
}

}  // namespace ptx
