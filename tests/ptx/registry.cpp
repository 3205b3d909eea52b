#include "ptx/registry.h"

#include <cxxabi.h>

#include <cstdlib>
#include <cstring>
#include <list>

namespace ptx {
namespace {

struct Kernel {
  Binary* binary;
  std::string symbol;
  std::string name;
  std::optional<Program> program;
};

struct Registry {
  std::list<Binary> binaries;
  std::map<const void*, Kernel> kernels;
  std::set<std::string> launched;
  std::map<std::string, Counters> counters;
};

// Kernels register themselves before main, in no fixed order with this file's initializers.
Registry& registry() {
  static Registry instance;
  return instance;
}

// A fatbin is this header followed by entries, and each entry is the same header followed by an image.
struct FatbinHeader {
  std::uint16_t kind;
  std::uint16_t version;
  std::uint32_t entry_header_bytes;
  std::uint64_t content_bytes;
};

std::string_view find_ptx(const void* fatbin) {
  constexpr std::uint16_t kPtxEntry = 1;
  FatbinHeader header;
  std::memcpy(&header, fatbin, sizeof header);
  const char* entry = static_cast<const char*>(fatbin) + sizeof header;
  for (const char* end = entry + header.content_bytes; entry < end;) {
    std::memcpy(&header, entry, sizeof header);
    const char* image = entry + header.entry_header_bytes;
    if (header.kind == kPtxEntry) {
      const std::string_view text(image, strnlen(image, header.content_bytes));
      if (text.find("\n.address_size 64\n") != std::string_view::npos) return text;
    }
    entry = image + header.content_bytes;
  }
  throw Fault("its object file holds no readable PTX: compile for a virtual architecture with --no-compress");
}

const Program& program_of(Kernel& kernel) {
  Binary& binary = *kernel.binary;
  if (!binary.module) binary.module = parse(find_ptx(binary.fatbin));
  if (!kernel.program) kernel.program = decode(*binary.module, kernel.symbol);
  return *kernel.program;
}

}  // namespace

std::string demangle(const std::string& symbol) {
  const std::unique_ptr<char, void (*)(void*)> name(
      abi::__cxa_demangle(symbol.c_str(), nullptr, nullptr, nullptr), std::free);
  return name ? name.get() : symbol;
}

Binary* register_binary(const void* fatbin) { return &registry().binaries.emplace_back(Binary{fatbin, {}}); }

void register_kernel(Binary* binary, const void* host_function, const std::string& symbol) {
  registry().kernels.emplace(host_function, Kernel{binary, symbol, demangle(symbol), {}});
}

std::set<std::string_view> linked_ptx() {
  std::set<std::string_view> texts;
  for (const auto& [host_function, kernel] : registry().kernels)
    texts.insert(find_ptx(kernel.binary->fatbin));
  return texts;
}

void launch(const void* host_function, const LaunchShape& shape, void* const* arguments) {
  const auto found = registry().kernels.find(host_function);
  if (found == registry().kernels.end()) throw Fault("launch of a function that is not a kernel");
  Kernel& kernel = found->second;
  try {
    const Counters counted = run_grid(program_of(kernel), shape, arguments);
    registry().counters[kernel.name] += counted;
    registry().launched.insert(kernel.name);
  } catch (const Fault& fault) {
    throw Fault("kernel " + kernel.name + ": " + fault.what());
  }
}

Counters& Counters::operator+=(const Counters& other) {
  launches += other.launches;
  blocks += other.blocks;
  warp_instructions += other.warp_instructions;
  issue_slots += other.issue_slots;
  special_operations += other.special_operations;
  input_bytes_read += other.input_bytes_read;
  wide_input_bytes_read += other.wide_input_bytes_read;
  for (const auto& [opcode, slots] : other.issue_slots_by_opcode) issue_slots_by_opcode[opcode] += slots;
  return *this;
}

Counters counters() {
  Counters total;
  for (const auto& [name, counted] : registry().counters) total += counted;
  return total;
}

std::map<std::string, Counters> counters_by_kernel() { return registry().counters; }

void reset_counters() { registry().counters.clear(); }

std::vector<std::string> registered_kernels() {
  std::set<std::string> names;
  for (const auto& [host_function, kernel] : registry().kernels) names.insert(kernel.name);
  return {names.begin(), names.end()};
}

std::vector<std::string> launched_kernels() {
  return {registry().launched.begin(), registry().launched.end()};
}

}  // namespace ptx
