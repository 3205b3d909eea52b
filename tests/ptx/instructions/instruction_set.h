// The table of known instructions. Each is listed under its full opcode and the shape of its operands,
// so an unknown modifier is as loud as an unknown instruction.
#pragma once

#include <cstdint>
#include <cstring>
#include <string>
#include <type_traits>
#include <unordered_map>
#include <utility>

#include "ptx/machine.h"
#include "ptx/program.h"

namespace ptx {

// PTX's names for its types.
using u8 = std::uint8_t;
using u16 = std::uint16_t;
using u32 = std::uint32_t;
using u64 = std::uint64_t;
using s8 = std::int8_t;
using s16 = std::int16_t;
using s32 = std::int32_t;
using s64 = std::int64_t;

// Register moves, and whatever ptxas folds into another instruction's operands.
constexpr Cost kFree = {0};

// 64-bit integers take two instructions, and float64 runs at half rate.
template <class T>
constexpr Cost kPlainCost = {sizeof(T) == 8 ? 2 : 1};

template <class To, class From>
To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

template <class T>
T read_lane(const Slot* slot, int lane) {
  if constexpr (sizeof(T) == 8) {
    return bit_cast<T>(u64{slot[1].lanes[lane]} << 32 | slot[0].lanes[lane]);
  } else if constexpr (std::is_same_v<T, float>) {
    return bit_cast<float>(slot->lanes[lane]);
  } else {
    return static_cast<T>(slot->lanes[lane]);
  }
}

template <class T>
void write_lane(Slot* slot, int lane, T value) {
  if constexpr (sizeof(T) == 8) {
    slot[0].lanes[lane] = static_cast<u32>(bit_cast<u64>(value));
    slot[1].lanes[lane] = static_cast<u32>(bit_cast<u64>(value) >> 32);
  } else if constexpr (std::is_same_v<T, float>) {
    // The card has one float32 NaN, and unlike the host's it is positive. Ordering keys can tell.
    slot->lanes[lane] = value == value ? bit_cast<u32>(value) : 0x7fffffffU;
  } else {
    slot->lanes[lane] = static_cast<u32>(value);  // NOLINT(bugprone-signed-char-misuse): sign-extends.
  }
}

void copy_some_lanes(Slot& to, const Slot& from, Lanes lanes);

inline void copy_lanes(Slot& to, const Slot& from, Lanes lanes) {
  if (lanes == kAllLanes) {
    to = from;
  } else {
    copy_some_lanes(to, from, lanes);
  }
}

// Computes all 32 lanes, which the host compiler vectorizes, and keeps the active ones.
template <class Result, class... Operands, class Function, std::size_t... kIndex>
void compute_lanes(const Function& function, const Instruction& instruction, Warp& warp, Lanes lanes,
                   std::index_sequence<kIndex...> /*positions*/) {
  const std::array<const Slot*, sizeof...(Operands)> sources = {warp.operand(instruction, kIndex + 1)...};
  std::array<Slot, sizeof(Result) == 8 ? 2 : 1> result;
  for (int lane = 0; lane < kWarpSize; ++lane) {
    write_lane<Result>(result.data(), lane, function(read_lane<Operands>(sources[kIndex], lane)...));
  }
  Slot* destination = warp.operand(instruction, 0);
  for (const Slot& half : result) copy_lanes(*destination++, half, lanes);
}

// "x,x,x" for three.
std::string plain_shape(std::size_t operands);

class InstructionSet {
 public:
  void add(const std::string& opcode, const std::string& shape, Form form);

  // Adds an instruction whose first operand is a function of the others, lane by lane.
  // The lambda's signature gives the operands' types.
  template <class Function>
  void add_lanewise(const std::string& opcode, Cost cost, Function function) {
    add_lanewise(opcode, cost, function, &Function::operator());
  }

  // Adds `opcode` as a known instruction run under one of <cfenv>'s rounding modes.
  void add_rounded(const std::string& opcode, const std::string& known, std::size_t operands, int mode);

  // Throws Fault.
  const Form& find(const std::string& opcode, const std::string& shape) const;

 private:
  template <class Function, class Result, class... Operands>
  void add_lanewise(const std::string& opcode, Cost cost, Function function,
                    Result (Function::* /*signature*/)(Operands...) const) {
    const auto run = [function](const Instruction& instruction, Warp& warp, Lanes lanes) {
      compute_lanes<Result, Operands...>(function, instruction, warp, lanes,
                                         std::index_sequence_for<Operands...>{});
    };
    add(opcode, plain_shape(1 + sizeof...(Operands)), {run, cost, Flow::kNext, sizeof(Result) < 8});
  }

  std::unordered_map<std::string, Form> forms_;
};

void add_bit_instructions(InstructionSet& set);
void add_integer_instructions(InstructionSet& set);
void add_float_instructions(InstructionSet& set);
void add_half_instructions(InstructionSet& set);
void add_approximate_instructions(InstructionSet& set);
void add_conversion_instructions(InstructionSet& set);
void add_memory_instructions(InstructionSet& set);
void add_control_instructions(InstructionSet& set);

// Looks in the complete set. Throws Fault.
const Form& find_form(const std::string& opcode, const std::string& shape);

}  // namespace ptx
