// Shadow memory: who last touched each byte, which reveals races and reads of what nothing wrote.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <vector>

#include "ptx/program.h"

namespace ptx {

constexpr int kMaxBlockThreads = 1024;

// A broken rule. The machine turns it into a Fault that says where it happened.
class Violation : public std::runtime_error {
 public:
  Violation(int lane, const std::string& cause) : std::runtime_error(cause), lane_(lane) {}
  int lane() const { return lane_; }

 private:
  int lane_;
};

enum class Use { kRead, kWrite, kAtomic, kPrefetch };

// One access, or several that nothing orders among themselves.
struct alignas(8) Touch {
  static constexpr std::int16_t kSeveral = -1;
  std::uint32_t time = 0;  // Zero: never.
  std::int16_t warp = 0;
  std::int16_t lane = 0;
};

// Time advances at each event that orders memory accesses. Blocks run one after another, so a time also
// tells which block and which launch an access belongs to.
class Clock {
 public:
  static constexpr Touch kBeforeAnyLaunch = {1, 0, 0};

  void start_launch() { launch_start_ = ++now_; }
  void start_block() { block_start_ = barrier_ = ++now_; }
  void pass_barrier() { barrier_ = ++now_; }
  void pass_warp_barrier(int warp) { warp_barrier_[warp] = ++now_; }

  Touch touch(int warp, int lane) const {
    return {now_, static_cast<std::int16_t>(warp), static_cast<std::int16_t>(lane)};
  }

  bool is_from_other_block(Touch earlier) const {
    return earlier.time >= launch_start_ && earlier.time < block_start_;
  }

  // Whether a card could run the two accesses in the other order.
  bool unordered(Touch earlier, Touch current) const {
    if (earlier.time < barrier_) return is_from_other_block(earlier);
    if (earlier.warp != current.warp) return true;
    return earlier.lane != current.lane && earlier.time >= warp_barrier_[current.warp];
  }

 private:
  std::uint32_t now_ = kBeforeAnyLaunch.time;
  std::uint32_t launch_start_ = 0;
  std::uint32_t block_start_ = 0;
  std::uint32_t barrier_ = 0;
  std::array<std::uint32_t, kMaxBlockThreads / kWarpSize> warp_barrier_ = {};
};

class History {
 public:
  // `name` says what the memory is, in messages.
  History(Extent extent, const char* name);

  // Checks and notes one aligned access of at most 16 bytes. Throws Violation.
  void record(std::uint64_t address, std::size_t bytes, Use use, Touch current, const Clock& clock);

  void mark_written_by_host(Extent extent);
  bool is_written(Extent extent) const;

 private:
  struct Cell {
    Touch write;
    Touch read;
    Touch atomic;
  };

  // A page has no cells until it is touched, and then one for each unit of its narrowest access.
  struct Page {
    int cell_shift = 0;
    std::vector<Cell> cells;

    void split_cells(int shift);
  };

  struct Cells {
    Cell* first;
    Cell* last;
    Cell* begin() const { return first; }
    Cell* end() const { return last; }
  };

  Cells cells_at(std::uint64_t address, std::size_t bytes);
  [[noreturn]] void report_race(Touch earlier, const char* earlier_use, Touch current,
                                const Clock& clock) const;

  std::uint64_t first_page_;
  std::vector<Page> pages_;
  const char* name_;
};

}  // namespace ptx
