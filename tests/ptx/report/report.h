// Runs cases on the executor, prints what they cost, and holds them to their budgets.
#pragma once

#include <functional>
#include <optional>
#include <ostream>
#include <string>
#include <vector>

namespace ptx::report {

// The first two are per element. A case with a budget must also read its input in 16-byte loads, with kernels
// that do not spill, and that leave registers and shared memory for `threads` on an SM.
struct Budget {
  double instructions;
  double special_operations;
  unsigned launches = 2;
  int reads = 1;
  double stray_reads = 0.01;  // Room for single columns, and for the groups that top-k reads again.
  int threads = 1024;
};

// What the counts are divided by. A column of a pair is one element.
struct Workload {
  double elements;
  double input_bytes;
};

struct Case {
  std::string name;
  // Every launch counts. To leave out its preparations, it calls ptx::reset_counters after them.
  std::function<Workload()> run;
  std::optional<Budget> budget = std::nullopt;
};

// Returns the exit status: 0, or 1 if a budget is missed or a linked kernel is in no case.
int run_report(const std::vector<Case>& cases, const std::string& ptxas, std::ostream& out);

}  // namespace ptx::report
