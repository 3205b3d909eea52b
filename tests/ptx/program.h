// A kernel decoded for execution: calls inlined, and every operand resolved to a slot of the register file.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "ptx/syntax.h"

namespace ptx {

constexpr int kWarpSize = 32;

// A set of a warp's lanes, one bit each.
using Lanes = std::uint32_t;
constexpr Lanes kAllLanes = ~Lanes{0};

constexpr bool has_lane(Lanes lanes, int lane) { return ((lanes >> lane) & 1U) != 0; }
inline int first_lane(Lanes lanes) { return __builtin_ctz(lanes); }
inline int last_lane(Lanes lanes) { return kWarpSize - 1 - __builtin_clz(lanes); }

template <class Visit>
void for_each_lane(Lanes lanes, Visit visit) {
  if (lanes == kAllLanes) {
    for (int lane = 0; lane < kWarpSize; ++lane) visit(lane);
  } else {
    for (; lanes != 0; lanes &= lanes - 1) visit(first_lane(lanes));
  }
}

struct Instruction;
struct Warp;

using Handler = std::function<void(const Instruction&, Warp&, Lanes)>;

enum class Flow {
  kNext,
  kBranch,
  kExit,
  kTrap,
  kCollective,  // Waits for the lanes that its last operand names.
  kBarrier,     // Waits for the block; then its handler runs once, for all warps.
};

// What a warp pays for an instruction on an H100.
struct Cost {
  int issue_slots = 1;
  int special_operations = 0;
};

// The meaning of one opcode with its modifiers.
struct Form {
  Handler run;
  Cost cost = {};
  Flow flow = Flow::kNext;
  bool narrow_result = false;  // The handler fills only the lower half of a 64-bit register.
};

constexpr int kNoSlot = -1;
constexpr int kMaxOperands = 6;

struct Instruction {
  const Form* form = nullptr;
  std::array<int, kMaxOperands> operands = {};
  int operand_count = 0;
  unsigned wide_operands = 0;  // Bit i is set where operand i has 64 bits.
  std::int64_t offset = 0;
  int guard = kNoSlot;
  bool guard_negated = false;
  int target = 0;  // Of a branch.
  int join = 0;    // Where lanes that part at this branch meet again.
  const Statement* source = nullptr;

  bool is_wide(int operand) const { return ((wide_operands >> operand) & 1U) != 0; }
};

// A variable's place in its state space.
struct Extent {
  std::size_t begin = 0;
  std::size_t bytes = 0;

  std::size_t end() const { return begin + bytes; }
  bool contains(Extent part) const {
    return part.begin >= begin && part.bytes <= bytes && part.begin - begin <= bytes - part.bytes;
  }
};

struct Constant {
  int slot;
  std::uint64_t bits;
};

struct SpecialRegister {
  int slot;
  std::string name;
};

struct Program {
  std::vector<Instruction> code;
  int slots = 0;
  std::vector<Constant> constants;
  std::vector<SpecialRegister> special_registers;
  std::vector<Extent> parameters;
  std::vector<Extent> shared_variables;
  std::vector<Extent> local_variables;
  std::vector<std::vector<std::byte>> tables;  // The module's variables, which kernels may only read.
  std::uint64_t max_threads = 0;
};

// Throws Fault on an unknown instruction, modifier or operand. The module must outlive the program.
Program decode(const Module& module, const std::string& kernel);

// Turns each add or sub of a fresh product into a fused multiply-add, where ptxas would be allowed to.
void fuse_products(std::vector<Instruction>& code);

// The first collective whose member mask comes from `activemask`, or null. Which lanes are active is the
// scheduler's choice, so a card may give that mask fewer than the executor does.
const Instruction* find_scheduled_mask(const std::vector<Instruction>& code);

// Sets each branch's join to its immediate post-dominator, or to code.size() where it has none.
void find_joins(std::vector<Instruction>& code);

}  // namespace ptx
