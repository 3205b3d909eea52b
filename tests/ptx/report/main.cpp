// The kernel report: its cases and their budgets. docs/executor.md says how it counts.
#include <exception>
#include <iostream>

#include "ptx/report/calls.h"
#include "ptx/report/report.h"

namespace ptx::report {
namespace {

using logitcheck::DType;

// At 3 TB/s an H100 can issue about 20 instructions and 2.5 exponentials for each bfloat16 element.
constexpr Budget kStatsBudget = {15, 1.3};
constexpr Budget kTopBudget = {20, 1.3};
constexpr Budget kDivergenceBudget = {31, 2.6};
constexpr Budget kCompareBudget = {38, 2.6, 3};
constexpr Budget kCappedStatsBudget = {22, 1.3};
constexpr Budget kCappedDivergenceBudget = {50, 2.6};
constexpr Budget kFilteredBudget = {48, 2.6};
// Each range reads up to 14 columns at its ends again.
constexpr Budget kFingerprintBudget = {20, 1.3, 2, 1, 0.02};
// The scan, a floor, and the columns above it.
constexpr Budget kLargeTopBudget = {35, 1.3, 2, 3};
// One launch, at 20 instructions for each element that it reads.
constexpr Budget kPassBudget = {20, 2.5, 1};
constexpr Budget kSearchBudget = {25, 2.5, 7};  // most rows are settled by the first of three reads
constexpr Budget kPairPassBudget = {40, 5, 1};
// The list's ids and logprobs are read once for each step of the formula.
constexpr Budget kListBudget = {20, 2.5, 2, 1, 0.03};
// Its float64 sums take twice the usual registers, and more in the small kernel that joins them.
constexpr Budget kDifferenceBudget = {82, 0.1, 2, 1, 0.01, 384};

constexpr int kTop = 20;
constexpr int kRanges = logitcheck::kMostRanges;
constexpr float kMinusInfinity = -logitcheck::kInfinity;
constexpr float kLowest = lowest_finite(DType::kBFloat16);
constexpr double kSoftcap = 30;

// On one SM, eight rows get the plan that an H100 uses for thousands.
constexpr int kManyRowsMultiprocessors = 1;

Workload on_few_rows(const std::function<Workload()>& call) {
  set_multiprocessors(kH100Multiprocessors);
  const Workload workload = call();
  set_multiprocessors(kManyRowsMultiprocessors);
  return workload;
}

int print_report() {
  const Values p = model_like(1);
  const Values q = with_noise(p);
  const auto unaligned = [](const Values& values) { return Side{values, DType::kBFloat16, true}; };
  const auto capped = [](const Values& values) { return Side{values, DType::kBFloat16, false, kSoftcap}; };
  const auto float16 = [](const Values& values) { return Side{values, DType::kFloat16}; };
  const auto float32 = [](const Values& values) { return Side{values, DType::kFloat32}; };
  const std::vector<Case> cases = {
      {"logprob + entropy", [&] { return stats({p}); }, kStatsBudget},
      {"top-20", [&] { return stats({p}, kTop); }, kTopBudget},
      {"KL", [&] { return divergence({p}, {q}); }, kDivergenceBudget},
      {"compare", [&] { return divergence({p}, {q}, kTop); }, kCompareBudget},
      {"fingerprint", [&] { return stats({p}, kTop, kRanges); }, kFingerprintBudget},
      {"logprob + entropy, softcap", [&] { return stats(capped(p)); }, kCappedStatsBudget},
      {"KL, softcap", [&] { return divergence(capped(p), capped(q)); }, kCappedDivergenceBudget},
      {"KL, top-50 of p", [&] { return divergence({top_filtered(p, kMinusInfinity)}, {q}); },
       kFilteredBudget},
      {"KL, top-50 of q", [&] { return divergence({p}, {top_filtered(q, kMinusInfinity)}); },
       kFilteredBudget},
      {"KL, top-50 of q over finfo.min", [&] { return divergence({p}, {top_filtered(q, kLowest)}); },
       kFilteredBudget},
      {"top-1024", [&] { return stats({p}, 1024); }, kLargeTopBudget},
      {"logprob + entropy, filtered", [&] { return filtered_stats({p}); }, kTopBudget},
      {"statistics without 64 ids", [&] { return unlisted_stats({p}); }, kPassBudget},
      {"KL to a top-64 list", [&] { return list_divergence({p}); }, kListBudget},
      {"filter, histogram", [&] { return mass_histogram({p}); }, kPassBudget},
      {"JS, second pass", [&] { return loss({p}, {q}, 0.5); }, kPairPassBudget},
      {"total variation, second pass", [&] { return loss({p}, {q}, 0); }, kPairPassBudget},
      {"gradient of JS", [&] { return loss_gradient({p}, {q}, 0.5, false); }, kPairPassBudget},
      {"gradient of total variation", [&] { return loss_gradient({p}, {q}, 0, false); }, kPairPassBudget},
      {"gradient of pair_stats", [&] { return pair_stats_gradient({p}, {q}, false); }, kPairPassBudget},
      {"gradient of JS, both sides", [&] { return loss_gradient({p}, {q}, 0.5, true); }, kPairPassBudget},
      {"gradient of pair_stats, both sides", [&] { return pair_stats_gradient({p}, {q}, true); },
       kPairPassBudget},
      {"logprob + entropy, unaligned", [&] { return stats(unaligned(p)); }},
      {"logprob + entropy, ascending", [&] { return stats({ascending(p)}); }},
      {"logprob + entropy, masked", [&] { return stats({masked(p)}); }},
      {"logprob + entropy, float16", [&] { return stats(float16(p)); }},
      {"logprob + entropy, float32", [&] { return stats(float32(p)); }},
      {"top-20, unaligned", [&] { return stats(unaligned(p), kTop); }},
      {"top-20, softcap", [&] { return stats(capped(p), kTop); }},
      {"top-20, ascending", [&] { return stats({ascending(p)}, kTop); }},
      {"top-20, masked", [&] { return stats({masked(p)}, kTop); }},
      {"top-20, float16", [&] { return stats(float16(p), kTop); }},
      {"top-20, float32", [&] { return stats(float32(p), kTop); }},
      {"top-20, few rows", [&] { return on_few_rows([&] { return stats({p}, kTop); }); }},
      {"top-256", [&] { return stats({p}, 256); }},
      {"top-257", [&] { return stats({p}, 257); }},
      {"top-1024, ascending", [&] { return stats({ascending(p)}, 1024); }},
      {"top-1024, 50 finite", [&] { return stats({top_filtered(p, kMinusInfinity)}, 1024); }},
      {"top-100, 50 finite", [&] { return stats({top_filtered(p, kMinusInfinity)}, 100); }},
      {"top-100", [&] { return stats({p}, 100); }},
      {"top-20, float16 and softcap",
       [&] {
         return stats({p, DType::kFloat16, false, kSoftcap}, kTop);
       }},
      {"logprob + entropy, float16 and softcap",
       [&] {
         return stats({p, DType::kFloat16, false, kSoftcap});
       }},
      {"fingerprint, softcap", [&] { return stats(capped(p), kTop, kRanges); }},
      {"fingerprint, 50 finite", [&] { return stats({top_filtered(p, kMinusInfinity)}, kTop, kRanges); }},
      {"fingerprint, float32", [&] { return stats(float32(p), kTop, kRanges); }},
      {"KL, unaligned", [&] { return divergence(unaligned(p), unaligned(q)); }},
      {"KL, ascending", [&] { return divergence({ascending(p)}, {with_noise(ascending(p))}); }},
      {"KL, masked", [&] { return divergence({masked(p)}, {masked(q)}); }},
      {"KL, unrelated sides", [&] { return divergence({p}, {model_like(2)}); }},
      {"KL, float16", [&] { return divergence(float16(p), float16(q)); }},
      {"KL, float32 and bfloat16", [&] { return divergence(float32(p), {q}); }},
      {"compare, softcap", [&] { return divergence(capped(p), capped(q), kTop); }},
      {"compare, few rows", [&] { return on_few_rows([&] { return divergence({p}, {q}, kTop); }); }},
      {"compare, top-1024", [&] { return divergence({p}, {q}, 1024); }},
      {"compare, float16", [&] { return divergence(float16(p), float16(q), kTop); }},
      {"compare, float32 and bfloat16", [&] { return divergence(float32(p), {q}, kTop); }},
      {"log-softmax, second pass", [&] { return log_softmax({p}); }},
      {"gradient of logprob + entropy", [&] { return stats_gradient({p}); }},
      {"gradient of log-softmax", [&] { return log_softmax_gradient({p}); }},
      {"gradient of KL", [&] { return divergence_gradient({p}, {q}); }},
      {"statistics without 64 ids, float32", [&] { return unlisted_stats(float32(p)); }},
      {"top-p, whole search", [&] { return top_p_search({p}); }, kSearchBudget},
      {"filter, histogram, float32", [&] { return mass_histogram(float32(p)); }},
      {"JS, second pass, float32", [&] { return loss(float32(p), float32(q), 0.5); }},
      {"total variation, second pass, float32", [&] { return loss(float32(p), float32(q), 0); }},
      {"gradient of JS, float32", [&] { return loss_gradient(float32(p), float32(q), 0.5, false); }},
      {"gradient of total variation, float32",
       [&] { return loss_gradient(float32(p), float32(q), 0, false); }},
      {"gradient of pair_stats, float32", [&] { return pair_stats_gradient(float32(p), float32(q), false); }},
      {"elementwise difference", [&] { return difference(p, q); }, kDifferenceBudget}};

  std::cout << "Counts from the PTX executor and ptxas for sm_90, not timings. Rows of " << kColumns
            << " model-like bfloat16 logits\nunder the launchers' plan for many rows, unless the call says "
               "otherwise. \"read\" is bytes per input byte;\n\"instructions\" and \"special\" (exp, log, "
               "reciprocal) are per element, or per pair of elements.\n\n";
  set_multiprocessors(kManyRowsMultiprocessors);
  return run_report(cases, PTXAS_PATH, std::cout);
}

}  // namespace
}  // namespace ptx::report

int main() {
  try {
    return ptx::report::print_report();
  } catch (const std::exception& error) {
    std::cerr << "kernel report: " << error.what() << "\n";
    return 2;
  }
}
