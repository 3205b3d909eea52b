// Instructions that take an address. BlockMemory makes the checks.
#include <initializer_list>

#include "ptx/instructions/instruction_set.h"

namespace ptx {
namespace {

struct SpaceName {
  const char* modifier;
  Space space;
  Cost cost;
};

// The decoder writes .argument for the .param variables of a call, which the card keeps in registers.
constexpr std::array<SpaceName, 7> kSpaces = {{{"", Space::kGeneric, {}},
                                               {".global", Space::kGlobal, {}},
                                               {".global.nc", Space::kGlobal, {}},
                                               {".shared", Space::kShared, {}},
                                               {".local", Space::kLocal, {}},
                                               {".param", Space::kParameter, kFree},
                                               {".argument", Space::kLocal, kFree}}};

LanePointers locate(const Instruction& instruction, int position, Warp& warp, Lanes lanes, Space space,
                    Use use, std::size_t bytes) {
  Request request = {space, use, bytes, warp.index, lanes, {}};
  const Slot* base = warp.operand(instruction, position);
  const auto offset = static_cast<u64>(instruction.offset);
  if (instruction.is_wide(position)) {
    for (int lane = 0; lane < kWarpSize; ++lane)
      request.addresses[lane] = read_lane<u64>(base, lane) + offset;
  } else {
    for (int lane = 0; lane < kWarpSize; ++lane) {
      request.addresses[lane] = static_cast<u32>(base->lanes[lane] + offset);
    }
  }
  return warp.block->memory.locate(request);
}

template <class T>
T fetch(const std::byte* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

// A register wider than the type gets the value extended by its sign.
template <class T>
Handler load(Space space, int count) {
  return [=](const Instruction& instruction, Warp& warp, Lanes lanes) {
    const LanePointers from = locate(instruction, count, warp, lanes, space, Use::kRead, count * sizeof(T));
    for (int element = 0; element < count; ++element) {
      Slot* to = warp.operand(instruction, element);
      const auto value = [&](int lane) { return fetch<T>(from[lane] + element * sizeof(T)); };
      if (instruction.is_wide(element)) {
        for_each_lane(lanes, [&](int lane) { write_lane(to, lane, static_cast<s64>(value(lane))); });
      } else {
        for_each_lane(lanes, [&](int lane) { write_lane(to, lane, value(lane)); });
      }
    }
  };
}

template <class T>
Handler store(Space space, int count) {
  return [=](const Instruction& instruction, Warp& warp, Lanes lanes) {
    const LanePointers to = locate(instruction, 0, warp, lanes, space, Use::kWrite, count * sizeof(T));
    for (int element = 0; element < count; ++element) {
      const Slot* from = warp.operand(instruction, 1 + element);
      for_each_lane(lanes, [&](int lane) {
        const T value = read_lane<T>(from, lane);
        std::memcpy(to[lane] + element * sizeof(T), &value, sizeof value);
      });
    }
  };
}

template <class T>
void add_transfers(InstructionSet& set, std::initializer_list<const char*> types) {
  for (const auto& [modifier, space, cost] : kSpaces) {
    for (const int count : {1, 2, 4}) {
      const std::string values = count == 1 ? "x" : "{" + plain_shape(count) + "}";
      const std::string modifiers = modifier + (count == 1 ? "" : ".v" + std::to_string(count));
      for (const char* type : types) {
        set.add("ld" + modifiers + type, values + ",[x]", {load<T>(space, count), cost});
        set.add("st" + modifiers + type, "[x]," + values, {store<T>(space, count), cost});
      }
    }
  }
}

// The lanes take their turns in a random order.
template <class Combine>
Handler atomic(Space space) {
  return [space](const Instruction& instruction, Warp& warp, Lanes lanes) {
    const LanePointers at = locate(instruction, 1, warp, lanes, space, Use::kAtomic, sizeof(u32));
    const auto scramble = static_cast<int>(warp.block->random() % kWarpSize);
    for (int turn = 0; turn < kWarpSize; ++turn) {
      const int lane = turn ^ scramble;
      if (!has_lane(lanes, lane)) continue;
      const u32 before = fetch<u32>(at[lane]);
      const u32 after = Combine{}(before, read_lane<u32>(warp.operand(instruction, 2), lane));
      std::memcpy(at[lane], &after, sizeof after);
      write_lane(warp.operand(instruction, 0), lane, before);
    }
  };
}

void add_address_conversions(InstructionSet& set) {
  for (const SpaceName& name : kSpaces) {
    if (name.space == Space::kGeneric) continue;
    const std::string modifiers = name.modifier + std::string(".u64");
    const u64 base = generic_base(name.space);
    set.add_lanewise("cvta" + modifiers, kFree, [base](u64 address) { return address + base; });
    set.add_lanewise("cvta.to" + modifiers, kFree, [base](u64 address) { return address - base; });
  }
}

}  // namespace

void add_memory_instructions(InstructionSet& set) {
  add_transfers<u8>(set, {".u8", ".b8"});
  add_transfers<s8>(set, {".s8"});
  add_transfers<u16>(set, {".u16", ".b16"});
  add_transfers<s16>(set, {".s16"});
  add_transfers<u32>(set, {".u32", ".b32", ".f32"});
  add_transfers<s32>(set, {".s32"});
  add_transfers<u64>(set, {".u64", ".s64", ".b64", ".f64"});
  set.add("atom.global.add.u32", "x,[x],x", {atomic<std::plus<u32>>(Space::kGlobal)});
  set.add("atom.shared.add.u32", "x,[x],x", {atomic<std::plus<u32>>(Space::kShared)});
  set.add("atom.shared.or.b32", "x,[x],x", {atomic<std::bit_or<u32>>(Space::kShared)});
  add_address_conversions(set);
  set.add("prefetch.global.L2", "[x]", {[](const Instruction& instruction, Warp& warp, Lanes lanes) {
            locate(instruction, 0, warp, lanes, Space::kGlobal, Use::kPrefetch, 1);
          }});
}

}  // namespace ptx
