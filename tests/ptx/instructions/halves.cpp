// float16 and bfloat16, alone and in pairs. The toolkit's own host conversions do the rounding.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "ptx/instructions/float_rules.h"
#include "ptx/instructions/instruction_set.h"

namespace ptx {
namespace {

constexpr u16 kCanonicalNan = 0x7fff;

struct Float16 {
  // Unlike __half2float this vectorizes. The product rebiases the exponent, of subnormal numbers too.
  static float widen(u16 bits) {
    const u32 magnitude = (bits & 0x7fffU) << 13;
    const u32 finite = bit_cast<u32>(bit_cast<float>(magnitude) * 0x1p112F);
    return bit_cast<float>((bits & 0x8000U) << 16 | finite | (magnitude >= 0x0f800000U ? 0x7f800000U : 0));
  }
  static u16 narrow(float value) { return __half_raw(__float2half_rn(value)).x; }
};

struct BFloat16 {
  static float widen(u16 bits) { return bit_cast<float>(u32{bits} << 16); }
  static u16 narrow(float value) { return __nv_bfloat16_raw(__float2bfloat16_rn(value)).x; }
};

// Applies a function of 16-bit operands to both halves of 32-bit ones.
template <class Function>
auto on_pairs(Function function) {
  return [function](u32 a, u32 b) { return u32{function(a >> 16, b >> 16)} << 16 | function(a, b); };
}

template <class Format>
void add_format(InstructionSet& set, const std::string& type) {
  const std::string pair = type + "x2";
  set.add_lanewise("cvt.f32" + type, {}, [](u16 a) { return bit_cast<u32>(Format::widen(a)); });
  set.add_lanewise("cvt.rn" + type + ".f32", {}, [](float a) { return Format::narrow(a); });
  set.add_lanewise("cvt.rn" + pair + ".f32", {}, [](float high, float low) {
    return u32{Format::narrow(high)} << 16 | Format::narrow(low);
  });
  for_each_extreme([&](const std::string& name, bool maximum, bool keeps_nan) {
    const auto choose = [=](u16 a, u16 b) -> u16 {
      const float chosen = extreme(Format::widen(a), Format::widen(b), maximum, keeps_nan);
      const u16 bits = bit_cast<u32>(chosen) == bit_cast<u32>(Format::widen(a)) ? a : b;
      return chosen == chosen ? bits : kCanonicalNan;
    };
    set.add_lanewise(name + type, {}, choose);
    set.add_lanewise(name + pair, {}, on_pairs(choose));
  });
  for_each_comparison([&](const std::string& modifier, Comparison holds) {
    const auto mask = [holds](u16 a, u16 b) -> u16 {
      return holds(Format::widen(a), Format::widen(b)) ? 0xffff : 0;
    };
    set.add_lanewise("set" + modifier + ".u32" + pair, {}, on_pairs(mask));
  });
}

}  // namespace

void add_half_instructions(InstructionSet& set) {
  add_format<Float16>(set, ".f16");
  add_format<BFloat16>(set, ".bf16");
}

}  // namespace ptx
