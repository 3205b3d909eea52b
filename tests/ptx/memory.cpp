#include "ptx/memory.h"

#include <algorithm>
#include <limits>
#include <sstream>
#include <utility>

namespace ptx {
namespace {

constexpr std::size_t kWideLoadBytes = 16;

// Reads as NaN in every floating-point type.
constexpr std::byte kUnsetByte{0xff};

// Oldest first. Never destroyed, because static mappings may outlive it.
std::vector<Region*>& regions() {
  static auto* const all = new std::vector<Region*>;
  return *all;
}

std::byte* host_pointer(std::uint64_t address) {
  return reinterpret_cast<std::byte*>(address);  // NOLINT(performance-no-int-to-ptr)
}

std::size_t end_of(const std::vector<Extent>& variables) {
  return variables.empty() ? 0 : variables.back().end();
}

[[noreturn]] void reject(const Request& request, int lane, const std::string& problem) {
  constexpr std::array<const char*, 4> kUses = {"read", "write", "atomic update", "prefetch"};
  std::ostringstream cause;
  cause << request.bytes << "-byte " << kUses.at(static_cast<int>(request.use)) << " at 0x" << std::hex
        << request.addresses[lane] << " " << problem;
  throw Violation(lane, cause.str());
}

// Says how far a stray address lies from the nearest mapping, which tells a tail from a wrapped offset.
std::string nearest_mapping(std::uint64_t address) {
  std::string description;
  std::uint64_t nearest = std::numeric_limits<std::uint64_t>::max();
  for (const Region* region : regions()) {
    const Extent extent = region->extent;
    const std::uint64_t distance =
        address < extent.begin ? extent.begin - address : address - std::min(address, extent.end());
    if (distance >= nearest) continue;
    nearest = distance;
    description = " (offset " + std::to_string(static_cast<std::int64_t>(address - extent.begin)) +
                  " from the nearest, an " + (region->history ? "output" : "input") + " of " +
                  std::to_string(extent.bytes) + " bytes)";
  }
  return description;
}

// From the lowest to the highest byte that the lanes touch, or nothing if one of them is misaligned.
std::optional<Extent> aligned_span(const Request& request) {
  const std::uint64_t first = request.addresses[first_lane(request.lanes)];
  std::uint64_t lowest = first;
  std::uint64_t highest = first;
  std::uint64_t any_bits = 0;
  for (std::uint64_t lane = 0; lane < kWarpSize; ++lane) {
    const std::uint64_t active = 0 - ((std::uint64_t{request.lanes} >> lane) & 1);
    const std::uint64_t address = (request.addresses[lane] & active) | (first & ~active);
    lowest = std::min(lowest, address);
    highest = std::max(highest, address);
    any_bits |= address;
  }
  if ((any_bits & (request.bytes - 1)) != 0 || highest + request.bytes < highest) return std::nullopt;
  return Extent{lowest, highest - lowest + request.bytes};
}

bool lies_in_one_input(Extent span) {
  const auto newest = std::find_if(regions().rbegin(), regions().rend(), [&](const Region* region) {
    return region->extent.begin < span.end() && span.begin < region->extent.end();
  });
  return newest != regions().rend() && !(*newest)->history && (*newest)->extent.contains(span);
}

bool lies_in_one(const std::vector<Extent>& variables, Extent span) {
  return std::any_of(variables.begin(), variables.end(),
                     [&](Extent variable) { return variable.contains(span); });
}

}  // namespace

Region::Region(Extent extent, Access access) : extent(extent) {
  if (access == Access::kOutput) history.emplace(extent, "output or workspace memory");
  regions().push_back(this);
}

Region::~Region() { regions().erase(std::find(regions().begin(), regions().end(), this)); }

Region* find_region(Extent range) {
  const auto found = std::find_if(regions().rbegin(), regions().rend(),
                                  [&](const Region* region) { return region->extent.contains(range); });
  return found == regions().rend() ? nullptr : *found;
}

Mapping::Mapping(const void* begin, std::size_t bytes, Access access)
    : region_(std::make_unique<Region>(Extent{reinterpret_cast<std::size_t>(begin), bytes}, access)) {}
Mapping::Mapping(Mapping&& other) noexcept = default;
Mapping& Mapping::operator=(Mapping&& other) noexcept = default;
Mapping::~Mapping() = default;

bool Mapping::fully_written() const {
  return !region_->history || region_->history->is_written(region_->extent);
}

BlockMemory::BlockMemory(const Program& program, int threads, std::vector<std::byte> parameters,
                         const Clock& clock, Counters& counters)
    : program_(program),
      clock_(clock),
      counters_(counters),
      parameters_(std::move(parameters)),
      shared_(end_of(program.shared_variables)),
      local_bytes_per_thread_(end_of(program.local_variables)),
      local_(local_bytes_per_thread_ * threads) {}

void BlockMemory::start_block() {
  shared_history_.emplace(Extent{0, shared_.size()}, "shared memory");
  std::fill(local_.begin(), local_.end(), kUnsetByte);
}

// Most reads can be checked for all lanes at once. Everything else, and every fault, goes lane by lane.
LanePointers BlockMemory::locate(const Request& request) {
  LanePointers pointers;
  const std::optional<Extent> span = request.use == Use::kRead ? aligned_span(request) : std::nullopt;
  const bool is_broadcast = span && span->bytes == request.bytes;
  if (span && request.space == Space::kGlobal && lies_in_one_input(*span)) {
    count_input_reads(request, request.lanes);
    for (int lane = 0; lane < kWarpSize; ++lane) pointers[lane] = host_pointer(request.addresses[lane]);
  } else if (is_broadcast && (request.space == Space::kShared || request.space == Space::kParameter)) {
    // Two readers race with whatever all of them would.
    locate_lane(request, first_lane(request.lanes));
    pointers.fill(locate_lane(request, last_lane(request.lanes)));
  } else {
    for_each_lane(request.lanes, [&](int lane) { pointers[lane] = locate_lane(request, lane); });
  }
  return pointers;
}

std::byte* BlockMemory::locate_lane(const Request& request, int lane) {
  std::uint64_t address = request.addresses[lane];
  if ((address & (request.bytes - 1)) != 0) reject(request, lane, "is misaligned");
  Space space = request.space;
  if (space == Space::kGeneric) {
    space =
        address < generic_base(Space::kGeneric) ? static_cast<Space>(address >> kSpaceShift) : Space::kGlobal;
    address -= generic_base(space);
  }
  const auto require_inside = [&](const std::vector<Extent>& variables, const char* problem) {
    if (!lies_in_one(variables, {address, request.bytes})) reject(request, lane, problem);
  };
  switch (space) {
    case Space::kShared:
      require_inside(program_.shared_variables, "is outside every shared variable");
      // NOLINTNEXTLINE(bugprone-unchecked-optional-access): starting a block sets it
      shared_history_->record(address, request.bytes, request.use, clock_.touch(request.warp, lane), clock_);
      return &shared_[address];
    case Space::kLocal:
      require_inside(program_.local_variables, "is outside the thread's local memory");
      return &local_[(request.warp * kWarpSize + lane) * local_bytes_per_thread_ + address];
    case Space::kParameter:
      require_inside(program_.parameters, "is outside every parameter");
      if (request.use != Use::kRead) reject(request, lane, "changes a parameter");
      return &parameters_[address];
    default:
      return locate_global(request, lane);
  }
}

std::byte* BlockMemory::locate_global(const Request& request, int lane) {
  const std::uint64_t address = request.addresses[lane];
  Region* region = find_region({address, request.bytes});
  if (region == nullptr) reject(request, lane, "is outside every mapping" + nearest_mapping(address));
  if (request.use == Use::kPrefetch) return nullptr;
  if (region->history) {
    region->history->record(address, request.bytes, request.use, clock_.touch(request.warp, lane), clock_);
  } else if (request.use == Use::kRead) {
    count_input_reads(request, Lanes{1} << lane);
  } else {
    reject(request, lane, "changes an input");
  }
  return host_pointer(address);
}

void BlockMemory::count_input_reads(const Request& request, Lanes lanes) {
  Lanes repeats = 0;
  for (int lane = 1; lane < kWarpSize; ++lane) {
    repeats |= static_cast<Lanes>(request.addresses[lane - 1] == request.addresses[lane]) << lane;
  }
  const std::size_t bytes = request.bytes * __builtin_popcount(lanes & ~(repeats & (request.lanes << 1)));
  counters_.input_bytes_read += bytes;
  if (request.bytes == kWideLoadBytes) counters_.wide_input_bytes_read += bytes;
}

}  // namespace ptx
