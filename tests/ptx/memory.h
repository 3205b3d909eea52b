// The state spaces that a block can address, and the checks on every access to them.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "ptx/executor.h"
#include "ptx/history.h"
#include "ptx/program.h"

namespace ptx {

enum class Space { kGlobal, kShared, kLocal, kParameter, kGeneric };

// A generic address holds its space in the top byte, which is zero in a host address.
constexpr int kSpaceShift = 56;
constexpr std::uint64_t generic_base(Space space) { return static_cast<std::uint64_t>(space) << kSpaceShift; }

// Mapped global memory. It is visible to kernels from its construction to its destruction.
struct Region {
  Region(Extent extent, Access access);
  Region(const Region&) = delete;
  Region& operator=(const Region&) = delete;
  ~Region();

  Extent extent;
  std::optional<History> history;  // Outputs only.
};

// The newest region that holds the whole range, or null.
Region* find_region(Extent range);

// One instruction's accesses, all of the same size.
struct Request {
  Space space;
  Use use;
  std::size_t bytes;
  int warp;
  Lanes lanes;
  std::array<std::uint64_t, kWarpSize> addresses;
};

using LanePointers = std::array<std::byte*, kWarpSize>;

class BlockMemory {
 public:
  BlockMemory(const Program& program, int threads, std::vector<std::byte> parameters, const Clock& clock,
              Counters& counters);

  // Forgets what the previous block wrote to shared memory.
  void start_block();

  // Checks the accesses and says where their bytes lie on the host. Throws Violation.
  LanePointers locate(const Request& request);

 private:
  std::byte* locate_lane(const Request& request, int lane);
  std::byte* locate_global(const Request& request, int lane);
  void count_input_reads(const Request& request, Lanes lanes);

  const Program& program_;
  const Clock& clock_;
  Counters& counters_;
  std::vector<std::byte> parameters_;
  std::vector<std::byte> shared_;
  std::optional<History> shared_history_;
  std::size_t local_bytes_per_thread_;
  std::vector<std::byte> local_;
};

}  // namespace ptx
