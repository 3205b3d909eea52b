// The state of a running block, and the entry point that runs a grid of them.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <random>
#include <string>
#include <vector>

#include "ptx/executor.h"
#include "ptx/memory.h"
#include "ptx/program.h"

namespace ptx {

// 32 bits of a register in every lane. A 64-bit register is two slots, lower half first.
// A predicate is zero or not; a 16-bit register leaves the upper bits meaningless.
struct alignas(64) Slot {
  std::array<std::uint32_t, kWarpSize> lanes;

  Lanes true_lanes() const {
    Lanes set = 0;
    for (int lane = 0; lane < kWarpSize; ++lane) set |= static_cast<Lanes>(lanes[lane] != 0) << lane;
    return set;
  }
};

// Lanes that run together from `pc` until they reach `join`.
struct Path {
  int pc;
  int join;
  Lanes lanes;
};

struct Block;

struct Warp {
  Block* block = nullptr;
  int index = 0;
  Lanes existing = 0;
  Slot* registers = nullptr;
  std::vector<Path> paths;    // A stack: the last one runs, and each join waits below its two sides.
  std::vector<Path> waiting;  // Lanes held at a collective or barrier until the rest of the warp comes.

  Slot* operand(const Instruction& instruction, int position) const {
    return registers + instruction.operands[position];
  }
};

struct Block {
  std::vector<Warp> warps;
  BlockMemory memory;
  Clock& clock;
  std::mt19937_64& random;
};

using Dimensions = std::array<std::uint32_t, 3>;

struct LaunchShape {
  Dimensions grid;
  Dimensions block;
  std::size_t dynamic_shared_bytes;
};

bool is_special_register(const std::string& name);

// `arguments` points at each of the kernel's arguments. Throws Fault.
Counters run_grid(const Program& program, const LaunchShape& shape, void* const* arguments);

}  // namespace ptx
