// The kernels linked into this program: where their PTX is, and what they have done.
#pragma once

#include <optional>
#include <set>
#include <string>
#include <string_view>

#include "ptx/machine.h"
#include "ptx/syntax.h"

namespace ptx {

// The device code of one translation unit, parsed when one of its kernels is first launched.
struct Binary {
  const void* fatbin;
  std::optional<Module> module;
};

Binary* register_binary(const void* fatbin);
void register_kernel(Binary* binary, const void* host_function, const std::string& symbol);

// The text of every translation unit that has kernels. Throws Fault.
std::set<std::string_view> linked_ptx();

// Throws Fault.
void launch(const void* host_function, const LaunchShape& shape, void* const* arguments);

}  // namespace ptx
