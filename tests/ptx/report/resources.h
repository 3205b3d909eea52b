// What ptxas makes of the linked kernels for sm_90.
#pragma once

#include <map>
#include <string>

namespace ptx::report {

struct Resources {
  int registers = 0;
  int shared_bytes = 0;
  int stack_bytes = 0;
  int spill_bytes = 0;

  // How many threads an SM has registers for.
  int resident_threads() const;
};

// Assembles the very PTX that is linked into this program. The keys are demangled kernel names.
std::map<std::string, Resources> assemble_linked_kernels(const std::string& ptxas);

}  // namespace ptx::report
