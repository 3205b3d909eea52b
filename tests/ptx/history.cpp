#include "ptx/history.h"

#include <utility>

namespace ptx {
namespace {

constexpr std::size_t kPageBytes = 1024;
constexpr std::size_t kWidestAccess = 16;

// Makes `earlier` stand for both accesses.
inline void merge(Touch& earlier, Touch current, const Clock& clock) {
  if (!clock.unordered(earlier, current)) {
    earlier = current;
  } else if (!clock.is_from_other_block(earlier)) {
    earlier = {current.time, earlier.warp == current.warp ? current.warp : Touch::kSeveral, Touch::kSeveral};
  }
}

}  // namespace

History::History(Extent extent, const char* name)
    : first_page_(extent.begin / kPageBytes),
      pages_(extent.end() / kPageBytes - first_page_ + 1),
      name_(name) {}

void History::Page::split_cells(int shift) {
  std::vector<Cell> finer(kPageBytes >> shift);
  if (!cells.empty()) {
    for (std::size_t i = 0; i < finer.size(); ++i) finer[i] = cells[i >> (cell_shift - shift)];
  }
  cell_shift = shift;
  cells = std::move(finer);
}

inline History::Cells History::cells_at(std::uint64_t address, std::size_t bytes) {
  Page& page = pages_[address / kPageBytes - first_page_];
  const int shift = __builtin_ctzll(bytes);
  if (page.cells.empty() || shift < page.cell_shift) page.split_cells(shift);
  Cell* first = &page.cells[(address % kPageBytes) >> page.cell_shift];
  return {first, first + (bytes >> page.cell_shift)};
}

void History::report_race(Touch earlier, const char* earlier_use, Touch current, const Clock& clock) const {
  std::string other = "another thread";
  if (clock.is_from_other_block(earlier)) {
    other = "another block";
  } else if (earlier.lane != Touch::kSeveral) {
    other = "thread " + std::to_string(earlier.warp * kWarpSize + earlier.lane);
  }
  throw Violation(current.lane, std::string("race on ") + name_ + ": " + other + " " + earlier_use +
                                    " these bytes with no barrier in between");
}

void History::record(std::uint64_t address, std::size_t bytes, Use use, Touch current, const Clock& clock) {
  const auto require_order = [&](Touch earlier, const char* earlier_use) {
    if (clock.unordered(earlier, current)) report_race(earlier, earlier_use, current, clock);
  };
  for (Cell& cell : cells_at(address, bytes)) {
    if (use != Use::kWrite && cell.write.time == 0) {
      throw Violation(current.lane, std::string("read of ") + name_ + " that nothing wrote");
    }
    require_order(cell.write, "wrote");
    if (use != Use::kRead) require_order(cell.read, "read");
    if (use != Use::kAtomic) require_order(cell.atomic, "atomically updated");
    merge(use == Use::kRead ? cell.read : use == Use::kWrite ? cell.write : cell.atomic, current, clock);
  }
}

void History::mark_written_by_host(Extent extent) {
  for (std::uint64_t address = extent.begin; address < extent.end();) {
    std::size_t bytes = kWidestAccess;
    while (address % bytes != 0 || !extent.contains({address, bytes})) bytes /= 2;
    for (Cell& cell : cells_at(address, bytes)) cell.write = Clock::kBeforeAnyLaunch;
    address += bytes;
  }
}

bool History::is_written(Extent extent) const {
  for (std::uint64_t address = extent.begin; address < extent.end(); ++address) {
    const Page& page = pages_[address / kPageBytes - first_page_];
    if (page.cells.empty()) return false;
    if (page.cells[(address % kPageBytes) >> page.cell_shift].write.time == 0) return false;
  }
  return true;
}

}  // namespace ptx
