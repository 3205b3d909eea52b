#include "ptx/machine.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <numeric>
#include <utility>

namespace ptx {
namespace {

constexpr Dimensions kMaxGrid = {0x7fffffff, 65535, 65535};
constexpr Dimensions kMaxBlock = {1024, 1024, 64};
constexpr std::size_t kMaxSharedBytes = std::size_t{48} << 10;

// A block that takes more branches than this is held to be in an endless loop.
constexpr std::uint64_t kMaxBranchesPerBlock = 20'000'000;

// A warp yields to another after a random number of branches, up to this many.
constexpr std::uint64_t kMaxBranchesPerTurn = 64;

// What a register holds before its first write: NaN as a float, unmapped as an address.
constexpr std::uint32_t kUnsetRegister = 0x7fffdead;

std::mt19937_64& random_order() {
  static std::mt19937_64 random;  // NOLINT(cert-msc32-c,cert-msc51-cpp): runs must repeat.
  return random;
}

std::uint64_t volume(const Dimensions& size) { return std::uint64_t{size[0]} * size[1] * size[2]; }

std::uint32_t coordinate(std::uint64_t index, const Dimensions& size, int axis) {
  for (int lower = 0; lower < axis; ++lower) index /= size[lower];
  return index % size[axis];
}

struct Position {
  const LaunchShape& shape;
  std::uint64_t block;
  std::uint32_t thread;
};

using SpecialRegisters = std::map<std::string, std::function<std::uint32_t(const Position&)>>;

const SpecialRegisters& special_registers() {
  static const SpecialRegisters registers = [] {
    SpecialRegisters all;
    all["%laneid"] = [](const Position& at) { return at.thread % kWarpSize; };
    for (int axis = 0; axis < 3; ++axis) {
      const std::string name(1, "xyz"[axis]);
      all["%tid." + name] = [=](const Position& at) { return coordinate(at.thread, at.shape.block, axis); };
      all["%ntid." + name] = [=](const Position& at) { return at.shape.block[axis]; };
      all["%ctaid." + name] = [=](const Position& at) { return coordinate(at.block, at.shape.grid, axis); };
      all["%nctaid." + name] = [=](const Position& at) { return at.shape.grid[axis]; };
    }
    return all;
  }();
  return registers;
}

void require_within(const char* what, std::uint64_t value, std::uint64_t least, std::uint64_t most) {
  if (value >= least && value <= most) return;
  throw Fault("launch beyond CUDA's limits: " + std::string(what) + " is " + std::to_string(value) +
              ", not between " + std::to_string(least) + " and " + std::to_string(most));
}

void check_limits(const Program& program, const LaunchShape& shape) {
  for (int axis = 0; axis < 3; ++axis) {
    require_within("a grid dimension", shape.grid[axis], 1, kMaxGrid[axis]);
    require_within("a block dimension", shape.block[axis], 1, kMaxBlock[axis]);
  }
  require_within("the number of threads in a block", volume(shape.block), 1,
                 std::min<std::uint64_t>(program.max_threads, kMaxBlockThreads));
  std::size_t shared_bytes = shape.dynamic_shared_bytes;
  for (const Extent& variable : program.shared_variables) shared_bytes += variable.bytes;
  require_within("the size of shared memory", shared_bytes, 0, kMaxSharedBytes);
}

std::vector<std::byte> pack_arguments(const Program& program, void* const* arguments) {
  std::vector<std::byte> packed;
  for (const Extent& parameter : program.parameters) {
    packed.resize(parameter.end());
    std::memcpy(&packed[parameter.begin], *arguments++, parameter.bytes);
  }
  return packed;
}

void remove_lanes(Warp& warp, Lanes lanes) {
  for (Path& path : warp.paths) path.lanes &= ~lanes;
}

Lanes guarded_lanes(const Instruction& instruction, const Warp& warp, Lanes lanes) {
  if (instruction.guard == kNoSlot) return lanes;
  const Lanes set = warp.registers[instruction.guard].true_lanes();
  return lanes & (instruction.guard_negated ? ~set : set);
}

// The lanes that must come to this collective or barrier, given those that have.
Lanes named_lanes(const Instruction& instruction, const Warp& warp, Lanes arrived) {
  if (instruction.form->flow == Flow::kBarrier) return warp.existing;
  const Slot& masks = *warp.operand(instruction, instruction.operand_count - 1);
  Lanes named = 0;
  for_each_lane(arrived, [&](int lane) {
    if (!has_lane(masks.lanes[lane], lane)) throw Violation(lane, "the thread is not in its own member mask");
    named |= masks.lanes[lane];
  });
  return named & warp.existing;
}

Violation absent(Lanes missing) {
  return {first_lane(missing), "the thread does not reach this barrier or warp collective, which names it"};
}

// Brings the running path to a collective or barrier, and returns the lanes that execute it. If named lanes
// are still elsewhere it returns none and holds the path back: they may come by another route.
// Inlined, its copy of the path would stall every instruction of the main loop.
[[gnu::noinline]] Lanes assemble(const Instruction& instruction, Warp& warp, Lanes lanes) {
  const Path running = warp.paths.back();
  const auto earlier = std::find_if(warp.waiting.begin(), warp.waiting.end(),
                                    [&](const Path& held) { return held.pc == running.pc; });
  if (earlier != warp.waiting.end()) {
    for (Path& path : warp.paths) {
      if ((path.lanes & running.lanes) != 0) path.lanes |= earlier->lanes;
    }
    lanes |= earlier->lanes;
    warp.waiting.erase(earlier);
  }
  const Lanes missing = named_lanes(instruction, warp, lanes) & ~lanes;
  if (missing == 0) return lanes;
  if (lanes != warp.paths.back().lanes) throw absent(missing);
  warp.waiting.push_back({running.pc, running.join, lanes});
  remove_lanes(warp, lanes);
  return 0;
}

void execute(const Instruction& instruction, Warp& warp, Lanes lanes) {
  if (instruction.form->flow == Flow::kTrap) throw Violation(first_lane(lanes), "the kernel trapped");
  if (instruction.form->flow == Flow::kExit) return remove_lanes(warp, lanes);
  instruction.form->run(instruction, warp, lanes);
}

class Machine {
 public:
  Machine(const Program& program, const LaunchShape& shape, void* const* arguments, Clock& clock)
      : program_(program),
        shape_(shape),
        threads_(static_cast<int>(volume(shape.block))),
        block_{std::vector<Warp>((threads_ + kWarpSize - 1) / kWarpSize),
               BlockMemory(program, threads_, pack_arguments(program, arguments), clock, counters_), clock,
               random_order()},
        executions_(program.code.size()) {
    prepare_warps();
  }

  Counters run() {
    std::vector<std::uint64_t> order(volume(shape_.grid));
    std::iota(order.begin(), order.end(), 0);
    std::shuffle(order.begin(), order.end(), block_.random);
    block_.clock.start_launch();
    for (const std::uint64_t index : order) {
      try {
        run_block(index);
      } catch (const Violation& violation) {
        throw Fault(describe(*program_.code[pc_].source) + ", block " + std::to_string(index) + ", thread " +
                    std::to_string(warp_index_ * kWarpSize + violation.lane()) + ": " + violation.what());
      }
    }
    counters_.launches = 1;
    counters_.blocks = order.size();
    for (std::size_t pc = 0; pc < executions_.size(); ++pc) {
      if (executions_[pc] == 0) continue;
      const Instruction& instruction = program_.code[pc];
      const Cost cost = instruction.form->cost;
      counters_.issue_slots_by_opcode[instruction.source->operation.opcode] +=
          executions_[pc] * cost.issue_slots;
      counters_.warp_instructions += executions_[pc];
      counters_.issue_slots += executions_[pc] * cost.issue_slots;
      counters_.special_operations += executions_[pc] * cost.special_operations;
    }
    return counters_;
  }

 private:
  void prepare_warps() {
    static std::vector<Slot> register_file;  // Kept between launches to spare the page faults.
    Slot unset;
    unset.lanes.fill(kUnsetRegister);
    register_file.assign(block_.warps.size() * program_.slots, unset);
    for (std::size_t index = 0; index < block_.warps.size(); ++index) {
      Warp& warp = block_.warps[index];
      warp.block = &block_;
      warp.index = static_cast<int>(index);
      warp.existing = kAllLanes >> std::max(0, (warp.index + 1) * kWarpSize - threads_);
      warp.registers = register_file.data() + index * program_.slots;
      for (const Constant& constant : program_.constants) {
        warp.registers[constant.slot].lanes.fill(static_cast<std::uint32_t>(constant.bits));
        warp.registers[constant.slot + 1].lanes.fill(static_cast<std::uint32_t>(constant.bits >> 32));
      }
    }
  }

  void start_block(std::uint64_t index) {
    block_.clock.start_block();
    block_.memory.start_block();
    branches_ = 0;
    for (Warp& warp : block_.warps) warp.paths = {{0, static_cast<int>(program_.code.size()), warp.existing}};
    for (const SpecialRegister& special : program_.special_registers) {
      const auto& value = special_registers().at(special.name);
      for (int thread = 0; thread < threads_; ++thread) {
        block_.warps[thread / kWarpSize].registers[special.slot].lanes[thread % kWarpSize] =
            value({shape_, index, static_cast<std::uint32_t>(thread)});
      }
    }
  }

  void run_block(std::uint64_t index) {
    start_block(index);
    std::vector<Warp*> runnable;
    do {
      for (Warp& warp : block_.warps) runnable.push_back(&warp);
      while (!runnable.empty()) {
        std::swap(runnable[block_.random() % runnable.size()], runnable.back());
        if (!take_turn(*runnable.back())) runnable.pop_back();
      }
    } while (release_barrier());
  }

  // Called when every warp has ended or stands at a barrier. False if all have ended.
  bool release_barrier() {
    const auto first = std::find_if(block_.warps.begin(), block_.warps.end(),
                                    [](const Warp& warp) { return !warp.paths.empty(); });
    if (first == block_.warps.end()) return false;
    pc_ = first->paths.back().pc;
    for (Warp& warp : block_.warps) {
      warp_index_ = warp.index;
      if (warp.paths.empty() || warp.paths.back().pc != pc_) throw absent(warp.existing);
      ++warp.paths.back().pc;
    }
    const Instruction& barrier = program_.code[pc_];
    barrier.form->run(barrier, *first, first->existing);
    block_.clock.pass_barrier();
    return true;
  }

  void branch(const Instruction& instruction, Warp& warp, Lanes taken) {
    Path& path = warp.paths.back();
    if (++branches_ > kMaxBranchesPerBlock) throw Violation(first_lane(path.lanes), "the loop does not end");
    if (taken == 0 || taken == path.lanes) {
      path.pc = taken == 0 ? path.pc + 1 : instruction.target;
      return;
    }
    std::array<Path, 2> sides = {Path{instruction.target, instruction.join, taken},
                                 Path{path.pc + 1, instruction.join, path.lanes & ~taken}};
    if (block_.random() % 2 == 0) std::swap(sides[0], sides[1]);
    path.pc = instruction.join;
    warp.paths.insert(warp.paths.end(), sides.begin(), sides.end());
  }

  // Runs a warp for a while. False once it has ended or stands at a barrier.
  bool take_turn(Warp& warp) {
    warp_index_ = warp.index;
    const std::uint64_t last_branch = branches_ + block_.random() % kMaxBranchesPerTurn;
    while (!warp.paths.empty()) {
      Path& path = warp.paths.back();
      if (path.lanes == 0 || path.pc == path.join) {
        warp.paths.pop_back();
        continue;
      }
      pc_ = path.pc;
      const Instruction& instruction = program_.code[pc_];
      const Flow flow = instruction.form->flow;
      Lanes lanes = guarded_lanes(instruction, warp, path.lanes);
      if (lanes != 0 && (flow == Flow::kCollective || flow == Flow::kBarrier)) {
        lanes = assemble(instruction, warp, lanes);
        if (lanes == 0) continue;
      }
      ++executions_[pc_];
      if (flow == Flow::kBranch) {
        branch(instruction, warp, lanes);
        if (branches_ > last_branch) return true;
        continue;
      }
      if (lanes != 0 && flow == Flow::kBarrier) return false;
      if (lanes != 0) execute(instruction, warp, lanes);
      ++path.pc;
    }
    if (!warp.waiting.empty()) {
      const Path& held = warp.waiting.front();
      pc_ = held.pc;
      throw absent(named_lanes(program_.code[pc_], warp, held.lanes) & ~held.lanes);
    }
    return false;
  }

  const Program& program_;
  const LaunchShape& shape_;
  int threads_;
  Counters counters_;
  Block block_;
  std::vector<std::uint64_t> executions_;
  std::uint64_t branches_ = 0;
  int pc_ = 0;  // These two say where a violation happened.
  int warp_index_ = 0;
};

}  // namespace

void set_seed(std::uint64_t seed) { random_order().seed(seed); }

bool is_special_register(const std::string& name) { return special_registers().count(name) != 0; }

Counters run_grid(const Program& program, const LaunchShape& shape, void* const* arguments) {
  static Clock clock;  // Outputs remember times from earlier launches.
  check_limits(program, shape);
  std::vector<Mapping> tables;
  tables.reserve(program.tables.size());
  for (const auto& table : program.tables) tables.emplace_back(table.data(), table.size(), Access::kInput);
  return Machine(program, shape, arguments, clock).run();
}

}  // namespace ptx
