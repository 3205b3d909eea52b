// Moves, selection, logic, shifts and bit fields: instructions that do not care what the bits mean.
#include <algorithm>
#include <initializer_list>

#include "ptx/instructions/instruction_set.h"

namespace ptx {
namespace {

template <class T>
constexpr u32 kBits = 8 * sizeof(T);

template <class T>
void add_moves(InstructionSet& set, std::initializer_list<std::string> types) {
  for (const std::string& type : types) {
    set.add_lanewise("mov" + type, kFree, [](T a) { return a; });
    set.add_lanewise("selp" + type, kPlainCost<T>, [](T a, T b, bool p) { return p ? a : b; });
  }
}

template <class Whole, class Half>
void add_packing(InstructionSet& set, const std::string& opcode, Cost pack_cost) {
  const auto pack = [](const Instruction& instruction, Warp& warp, Lanes lanes) {
    const auto join = [](Half low, Half high) { return Whole{high} << kBits<Half> | low; };
    compute_lanes<Whole, Half, Half>(join, instruction, warp, lanes, std::make_index_sequence<2>{});
  };
  const auto unpack = [](const Instruction& instruction, Warp& warp, Lanes lanes) {
    Slot low;
    Slot high;
    const Slot* source = warp.operand(instruction, 2);
    for (int lane = 0; lane < kWarpSize; ++lane) {
      const auto whole = read_lane<Whole>(source, lane);
      low.lanes[lane] = static_cast<Half>(whole);
      high.lanes[lane] = static_cast<Half>(whole >> kBits<Half>);
    }
    copy_lanes(*warp.operand(instruction, 0), low, lanes);
    copy_lanes(*warp.operand(instruction, 1), high, lanes);
  };
  set.add(opcode, "x,{x,x}", {pack, pack_cost});
  set.add(opcode, "{x,x},x", {unpack, kFree});
}

template <class T>
void add_logic_and_shifts(InstructionSet& set) {
  using Signed = std::make_signed_t<T>;
  const std::string width = std::to_string(kBits<T>);
  constexpr Cost kCost = kPlainCost<T>;
  set.add_lanewise("and.b" + width, kCost, [](T a, T b) -> T { return a & b; });
  set.add_lanewise("or.b" + width, kCost, [](T a, T b) -> T { return a | b; });
  set.add_lanewise("xor.b" + width, kCost, [](T a, T b) -> T { return a ^ b; });
  set.add_lanewise("not.b" + width, kCost, [](T a) -> T { return ~a; });
  set.add_lanewise("shl.b" + width, kCost, [](T a, u32 n) -> T { return n < kBits<T> ? a << n : 0; });
  for (const char* opcode : {"shr.u", "shr.b"}) {
    set.add_lanewise(opcode + width, kCost, [](T a, u32 n) -> T { return n < kBits<T> ? a >> n : 0; });
  }
  set.add_lanewise("shr.s" + width, kCost,
                   [](Signed a, u32 n) -> Signed { return a >> std::min(n, kBits<T> - 1); });
}

void add_predicate_logic(InstructionSet& set) {
  set.add_lanewise("mov.pred", kFree, [](bool a) { return a; });
  set.add_lanewise("not.pred", kFree, [](bool a) { return !a; });
  set.add_lanewise("and.pred", {}, [](bool a, bool b) { return a && b; });
  set.add_lanewise("or.pred", {}, [](bool a, bool b) { return a || b; });
  set.add_lanewise("xor.pred", {}, [](bool a, bool b) { return a != b; });
}

template <class T>
T low_bits(u32 count) {
  return count < kBits<T> ? (T{1} << count) - 1 : ~T{0};
}

template <class T>
u32 leading_zeros(T a) {
  return a == 0 ? kBits<T> : __builtin_clzll(a) - (kBits<u64> - kBits<T>);
}

template <class T>
void add_bit_fields(InstructionSet& set) {
  const std::string width = std::to_string(kBits<T>);
  constexpr Cost kCost = kPlainCost<T>;
  set.add_lanewise("bfe.u" + width, kCost, [](T a, u8 start, u8 length) -> T {
    return start < kBits<T> ? (a >> start) & low_bits<T>(length) : 0;
  });
  set.add_lanewise("bfi.b" + width, kCost, [](T field, T base, u8 start, u8 length) -> T {
    if (start >= kBits<T>) return base;
    const T mask = low_bits<T>(length) << start;
    return (base & ~mask) | ((field << start) & mask);
  });
  set.add_lanewise("popc.b" + width, kCost, [](T a) -> u32 { return __builtin_popcountll(a); });
  set.add_lanewise("clz.b" + width, kCost, [](T a) { return leading_zeros(a); });
  set.add_lanewise("bfind.u" + width, kCost, [](T a) { return kBits<T> - 1 - leading_zeros(a); });
  set.add_lanewise("bfind.shiftamt.u" + width, kCost, [](T a) { return a == 0 ? ~0U : leading_zeros(a); });
}

u32 reverse_bits(u32 a) {
  u32 reversed = 0;
  for (u32 bit = 0; bit < 32; ++bit) reversed |= ((a >> bit) & 1U) << (31 - bit);
  return reversed;
}

// Each nibble of the selector picks one of eight bytes, or with its top bit that byte's sign.
u32 permute_bytes(u32 low, u32 high, u32 selector) {
  u32 result = 0;
  for (u32 position = 0; position < 4; ++position) {
    const u32 nibble = selector >> (4 * position);
    const u32 byte = (((nibble & 4U) != 0 ? high : low) >> (8 * (nibble & 3U))) & 0xffU;
    result |= ((nibble & 8U) != 0 ? (byte >> 7) * 0xffU : byte) << (8 * position);
  }
  return result;
}

u32 apply_truth_table(u32 a, u32 b, u32 c, u32 table) {
  u32 result = 0;
  for (u32 row = 0; row < 8; ++row) {
    const u32 matches = ((row & 4U) != 0 ? a : ~a) & ((row & 2U) != 0 ? b : ~b) & ((row & 1U) != 0 ? c : ~c);
    result |= ((table >> row) & 1U) != 0 ? matches : 0;
  }
  return result;
}

void add_funnel_shifts(InstructionSet& set) {
  for (const bool clamps : {false, true}) {
    const std::string mode = clamps ? ".clamp.b32" : ".wrap.b32";
    const auto distance = [clamps](u32 n) { return clamps ? std::min(n, 32U) : n % 32; };
    set.add_lanewise("shf.l" + mode, {}, [=](u32 low, u32 high, u32 n) -> u32 {
      return ((u64{high} << 32 | low) << distance(n)) >> 32;
    });
    set.add_lanewise("shf.r" + mode, {},
                     [=](u32 low, u32 high, u32 n) -> u32 { return (u64{high} << 32 | low) >> distance(n); });
  }
}

}  // namespace

void add_bit_instructions(InstructionSet& set) {
  add_moves<u32>(set, {".b16", ".u16", ".s16", ".b32", ".u32", ".s32", ".f32"});
  add_moves<u64>(set, {".b64", ".u64", ".s64", ".f64"});
  add_packing<u32, u16>(set, "mov.b32", {});
  add_packing<u64, u32>(set, "mov.b64", kFree);
  add_logic_and_shifts<u16>(set);
  add_logic_and_shifts<u32>(set);
  add_logic_and_shifts<u64>(set);
  add_predicate_logic(set);
  add_bit_fields<u32>(set);
  add_bit_fields<u64>(set);
  add_funnel_shifts(set);
  set.add_lanewise("brev.b32", {}, [](u32 a) { return reverse_bits(a); });
  set.add_lanewise("prmt.b32", {}, [](u32 a, u32 b, u32 selector) { return permute_bytes(a, b, selector); });
  set.add_lanewise("lop3.b32", {},
                   [](u32 a, u32 b, u32 c, u32 table) { return apply_truth_table(a, b, c, table); });
}

}  // namespace ptx
