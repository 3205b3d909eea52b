#include "ptx/report/report.h"

#include <algorithm>
#include <cmath>
#include <iomanip>
#include <map>
#include <regex>
#include <sstream>

#include "ptx/executor.h"
#include "ptx/program.h"
#include "ptx/report/resources.h"

namespace ptx::report {
namespace {

// What each of four blocks can have of an A100's 164 KiB, of which the driver takes 1 KiB a block.
constexpr int kMostSharedBytes = 40 << 10;

struct Measurement {
  const Case* source;
  Workload workload;
  Counters total;
  std::map<std::string, Counters> by_kernel;
};

struct Rates {
  Rates(const Counters& counted, const Workload& workload)
      : reads(static_cast<double>(counted.input_bytes_read) / workload.input_bytes),
        wide_share(static_cast<double>(counted.wide_input_bytes_read) /
                   std::max(1.0, static_cast<double>(counted.input_bytes_read))),
        instructions(static_cast<double>(counted.issue_slots * kWarpSize) / workload.elements),
        special_operations(static_cast<double>(counted.special_operations * kWarpSize) / workload.elements) {}

  double reads;
  double wide_share;
  double instructions;
  double special_operations;
};

using Cells = std::vector<std::string>;
using KernelResources = std::map<std::string, Resources>;

std::string fixed(double value, int decimals) {
  std::ostringstream text;
  text << std::fixed << std::setprecision(decimals) << value;
  return text.str();
}

// Without return type, namespaces and parameters.
std::string short_name(const std::string& kernel) {
  static const std::regex noise(R"(^void |\(anonymous namespace\)::|\w+::|\([^()]*\)$)");
  return std::regex_replace(kernel, noise, "");
}

Cells operator+(Cells left, const Cells& right) {
  left.insert(left.end(), right.begin(), right.end());
  return left;
}

Cells rate_headings() { return {"read", "16-byte", "instructions", "special"}; }

Cells cells_of(const Rates& rates) {
  return {fixed(rates.reads, 3), fixed(100 * rates.wide_share, 0) + "%", fixed(rates.instructions, 2),
          fixed(rates.special_operations, 3)};
}

// The first and last columns are text, the others numbers.
void print_table(const std::vector<Cells>& rows, std::ostream& out) {
  std::vector<int> widths(rows.front().size());
  for (const Cells& row : rows) {
    for (std::size_t i = 0; i < row.size(); ++i)
      widths[i] = std::max(widths[i], static_cast<int>(row[i].size()));
  }
  for (const Cells& row : rows) {
    out << std::left << std::setw(widths[0]) << row[0] << std::right;
    for (std::size_t i = 1; i + 1 < row.size(); ++i) out << std::setw(widths[i] + 2) << row[i];
    out << (row.back().empty() ? "" : "  ") << row.back() << "\n";
  }
  out << "\n";
}

void print_cases(const std::vector<Measurement>& measurements, std::ostream& out) {
  std::vector<Cells> rows = {Cells{"call"} + rate_headings() + Cells{"launches", "budget"}};
  for (const Measurement& measured : measurements) {
    const std::optional<Budget>& budget = measured.source->budget;
    const std::string limits =
        budget ? fixed(budget->instructions, 0) + " and " + fixed(budget->special_operations, 1) : "";
    rows.push_back(Cells{measured.source->name} + cells_of({measured.total, measured.workload}) +
                   Cells{std::to_string(measured.total.launches), limits});
  }
  print_table(rows, out);
}

const Measurement* first_use(const std::string& kernel, const std::vector<Measurement>& measurements) {
  const auto found = std::find_if(measurements.begin(), measurements.end(), [&](const Measurement& measured) {
    return measured.by_kernel.count(kernel) != 0;
  });
  return found == measurements.end() ? nullptr : &*found;
}

void print_kernels(const std::vector<Measurement>& measurements, const KernelResources& kernels,
                   std::ostream& out) {
  std::vector<Cells> rows;
  for (const auto& [kernel, used] : kernels) {
    const Measurement* measured = first_use(kernel, measurements);
    if (measured == nullptr) continue;
    Cells row = {short_name(kernel)};
    for (const int value :
         {used.registers, used.resident_threads(), used.shared_bytes, used.stack_bytes, used.spill_bytes}) {
      row.push_back(std::to_string(value));
    }
    rows.push_back(row + cells_of({measured->by_kernel.at(kernel), measured->workload}) +
                   Cells{measured->source->name});
  }
  std::sort(rows.begin(), rows.end());
  rows.insert(rows.begin(), Cells{"kernel", "registers", "threads", "shared", "stack", "spills"} +
                                rate_headings() + Cells{"counted in"});
  print_table(rows, out);
}

// Says where a call's instructions go, for whoever tunes it.
void print_costliest_opcodes(const Measurement& measured, std::ostream& out) {
  constexpr double kLeastShown = 0.2;
  constexpr int kPerLine = 5;
  std::multimap<double, std::string, std::greater<>> opcodes;
  for (const auto& [opcode, slots] : measured.total.issue_slots_by_opcode) {
    const double per_element = static_cast<double>(slots * kWarpSize) / measured.workload.elements;
    if (per_element >= kLeastShown) opcodes.emplace(per_element, opcode);
  }
  out << measured.source->name << ", costliest instructions per element:";
  int shown = 0;
  for (const auto& [per_element, opcode] : opcodes) {
    out << (shown++ % kPerLine == 0 ? "\n  " : "  ") << fixed(per_element, 2) << " " << opcode;
  }
  out << "\n\n";
}

// Each condition states what must hold, so that a NaN misses.
std::vector<std::string> misses_of(const Measurement& measured, const Budget& budget,
                                   const KernelResources& kernels) {
  std::vector<std::string> misses;
  const auto require = [&](bool holds, const std::string& otherwise) {
    if (!holds) misses.push_back(measured.source->name + ": " + otherwise);
  };
  const Rates rates(measured.total, measured.workload);
  require(std::fabs(rates.reads - budget.reads) <= budget.stray_reads,
          "reads its input " + fixed(rates.reads, 3) + " times");
  require(rates.wide_share >= 1 - budget.stray_reads,
          "only " + fixed(100 * rates.wide_share, 1) + "% of its input comes in 16-byte loads");
  require(measured.total.launches <= budget.launches, std::to_string(measured.total.launches) + " launches");
  require(rates.instructions <= budget.instructions,
          fixed(rates.instructions, 2) + " instructions per element");
  require(rates.special_operations <= budget.special_operations,
          fixed(rates.special_operations, 3) + " special operations per element");
  for (const auto& [kernel, counted] : measured.by_kernel) {
    const Resources& used = kernels.at(kernel);
    require(used.spill_bytes == 0,
            short_name(kernel) + " spills " + std::to_string(used.spill_bytes) + " bytes");
    require(used.resident_threads() >= budget.threads, short_name(kernel) + " has registers for only " +
                                                           std::to_string(used.resident_threads()) +
                                                           " threads");
    require(used.shared_bytes <= kMostSharedBytes,
            short_name(kernel) + " takes " + std::to_string(used.shared_bytes) + " bytes of shared memory");
  }
  return misses;
}

}  // namespace

int run_report(const std::vector<Case>& cases, const std::string& ptxas, std::ostream& out) {
  const KernelResources kernels = assemble_linked_kernels(ptxas);
  std::vector<Measurement> measurements;
  std::vector<std::string> misses;
  for (const Case& measured : cases) {
    set_seed(0);
    reset_counters();
    const Workload workload = measured.run();
    measurements.push_back({&measured, workload, counters(), counters_by_kernel()});
    if (measured.budget) misses = misses + misses_of(measurements.back(), *measured.budget, kernels);
  }
  for (const std::string& kernel : registered_kernels()) {
    if (first_use(kernel, measurements) == nullptr) misses.push_back(short_name(kernel) + " is in no case");
  }
  print_cases(measurements, out);
  print_kernels(measurements, kernels, out);
  for (const Measurement& measured : measurements) {
    if (measured.source->budget) print_costliest_opcodes(measured, out);
  }
  for (const std::string& miss : misses) out << "FAIL " << miss << "\n";
  if (misses.empty()) out << "PASS every budget holds\n";
  return misses.empty() ? 0 : 1;
}

}  // namespace ptx::report
