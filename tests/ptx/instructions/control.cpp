// Control flow, barriers and warp collectives. The machine has gathered the named threads by the time
// that a handler here runs.
#include <algorithm>

#include "ptx/instructions/instruction_set.h"

namespace ptx {
namespace {

void do_nothing(const Instruction& /*instruction*/, Warp& /*warp*/, Lanes /*lanes*/) {}

// The lanes that `lane` works with: its member mask, which is a collective's last operand.
Lanes members(const Instruction& instruction, const Warp& warp, int lane) {
  return warp.operand(instruction, instruction.operand_count - 1)->lanes[lane] & warp.existing;
}

enum class Shuffle { kUp, kDown, kButterfly, kIndex };

// The lane to read from, or -1 where that lies outside the segment.
int shuffle_source(Shuffle mode, int lane, u32 operand, u32 bounds) {
  const int distance = static_cast<int>(operand % kWarpSize);
  const int segment_mask = static_cast<int>((bounds >> 8) % kWarpSize);
  const int segment = lane & segment_mask;
  const int limit = segment | (static_cast<int>(bounds % kWarpSize) & ~segment_mask);
  if (mode == Shuffle::kUp) return lane - distance >= limit ? lane - distance : -1;
  const int source = mode == Shuffle::kDown        ? lane + distance
                     : mode == Shuffle::kButterfly ? lane ^ distance
                                                   : segment | (distance & ~segment_mask);
  return source <= limit ? source : -1;
}

// Operands: result, an optional predicate result, value, lane operand, bounds, member mask.
Handler shuffle(Shuffle mode) {
  return [mode](const Instruction& instruction, Warp& warp, Lanes lanes) {
    const int first_input = instruction.operand_count - 4;
    const Slot values = *warp.operand(instruction, first_input);
    for_each_lane(lanes, [&](int lane) {
      const int source = shuffle_source(mode, lane, warp.operand(instruction, first_input + 1)->lanes[lane],
                                        warp.operand(instruction, first_input + 2)->lanes[lane]);
      if (source >= 0 && !has_lane(members(instruction, warp, lane), source)) {
        throw Violation(lane, "shuffle from lane " + std::to_string(source) + ", which takes no part");
      }
      warp.operand(instruction, 0)->lanes[lane] = values.lanes[source >= 0 ? source : lane];
      if (first_input == 2) warp.operand(instruction, 1)->lanes[lane] = source >= 0 ? 1 : 0;
    });
  };
}

// Adds a collective whose result is summarize(values, members).
template <class Summarize>
void add_summary(InstructionSet& set, const std::string& opcode, Summarize summarize) {
  const auto run = [summarize](const Instruction& instruction, Warp& warp, Lanes lanes) {
    const Slot values = *warp.operand(instruction, 1);
    Lanes group = 0;
    u32 summary = 0;
    for_each_lane(lanes, [&](int lane) {
      const Lanes named = members(instruction, warp, lane);
      if (std::exchange(group, named) != named) summary = static_cast<u32>(summarize(values, named));
      warp.operand(instruction, 0)->lanes[lane] = summary;
    });
  };
  set.add(opcode, "x,x,x", {run, {}, Flow::kCollective});
}

template <class T, class Combine>
void add_reduction(InstructionSet& set, const std::string& operation, Combine combine) {
  add_summary(set, "redux.sync" + operation, [combine](const Slot& values, Lanes group) {
    T result = read_lane<T>(&values, first_lane(group));
    for_each_lane(group & (group - 1),
                  [&](int lane) { result = combine(result, read_lane<T>(&values, lane)); });
    return result;
  });
}

template <class T>
void add_reductions(InstructionSet& set, const std::string& type) {
  add_reduction<u32>(set, ".add" + type, std::plus<>());
  add_reduction<T>(set, ".min" + type, [](T a, T b) { return std::min(a, b); });
  add_reduction<T>(set, ".max" + type, [](T a, T b) { return std::max(a, b); });
}

// Operands: result, barrier, predicate. The result is decide(threads whose predicate holds, threads).
template <class Decide>
void add_barrier_vote(InstructionSet& set, const std::string& operation, Decide decide) {
  const auto run = [decide](const Instruction& instruction, Warp& any_warp, Lanes /*lanes*/) {
    u32 votes = 0;
    u32 threads = 0;
    for (const Warp& warp : any_warp.block->warps) {
      votes += __builtin_popcount(warp.operand(instruction, 2)->true_lanes() & warp.existing);
      threads += __builtin_popcount(warp.existing);
    }
    const auto result = static_cast<u32>(decide(votes, threads));
    for (const Warp& warp : any_warp.block->warps) warp.operand(instruction, 0)->lanes.fill(result);
  };
  set.add("bar.red" + operation, "x,x,x", {run, {2}, Flow::kBarrier});
}

// Only a barrier of the whole warp is taken to order its memory accesses.
void synchronize_warp(const Instruction& instruction, Warp& warp, Lanes lanes) {
  if (members(instruction, warp, first_lane(lanes)) == warp.existing)
    warp.block->clock.pass_warp_barrier(warp.index);
}

void read_active_mask(const Instruction& instruction, Warp& warp, Lanes lanes) {
  for_each_lane(lanes, [&](int lane) { warp.operand(instruction, 0)->lanes[lane] = lanes; });
}

}  // namespace

void add_control_instructions(InstructionSet& set) {
  set.add("bra", "x", {do_nothing, {}, Flow::kBranch});
  set.add("bra.uni", "x", {do_nothing, {}, Flow::kBranch});
  set.add("ret", "", {do_nothing, {}, Flow::kBranch});
  set.add("exit", "", {do_nothing, kFree, Flow::kExit});
  set.add("trap", "", {do_nothing, {}, Flow::kTrap});

  set.add("bar.sync", "x", {do_nothing, {}, Flow::kBarrier});
  add_barrier_vote(set, ".popc.u32", [](u32 votes, u32 /*threads*/) { return votes; });
  add_barrier_vote(set, ".or.pred", [](u32 votes, u32 /*threads*/) { return votes != 0; });
  add_barrier_vote(set, ".and.pred", [](u32 votes, u32 threads) { return votes == threads; });
  set.add("bar.warp.sync", "x", {synchronize_warp, {}, Flow::kCollective});
  set.add("activemask.b32", "x", {read_active_mask});

  for (const auto& [name, mode] : {std::pair{"up", Shuffle::kUp},
                                   {"down", Shuffle::kDown},
                                   {"bfly", Shuffle::kButterfly},
                                   {"idx", Shuffle::kIndex}}) {
    for (const char* shape : {"x,x,x,x,x", "x|x,x,x,x,x"}) {
      set.add("shfl.sync." + std::string(name) + ".b32", shape, {shuffle(mode), {}, Flow::kCollective});
    }
  }
  add_summary(set, "vote.sync.ballot.b32", [](const Slot& p, Lanes group) { return p.true_lanes() & group; });
  add_summary(set, "vote.sync.any.pred",
              [](const Slot& p, Lanes group) { return (p.true_lanes() & group) != 0; });
  add_summary(set, "vote.sync.all.pred",
              [](const Slot& p, Lanes group) { return (~p.true_lanes() & group) == 0; });
  add_reductions<u32>(set, ".u32");
  add_reductions<s32>(set, ".s32");
}

}  // namespace ptx
