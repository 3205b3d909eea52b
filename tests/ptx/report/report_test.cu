// The report must fail for each way of missing a budget, shown with small kernels and the real ptxas.
#include <gmock/gmock.h>

#include <sstream>

#include "ptx/report/report.h"
#include "ptx/selftest/support.cuh"

namespace ptx::report {
namespace {

using testing::ContainsRegex;
using testing::HasSubstr;

constexpr int kThreads = 256;
constexpr int kElements = 4 * kThreads;

// One exponential for every four elements.
__global__ void lean(const float* from, float* to) {
  const float4 vector = reinterpret_cast<const float4*>(from)[threadIdx.x];
  to[threadIdx.x] = __expf(vector.x + vector.y + vector.z + vector.w);
}

__global__ void narrow(const float* from, float* to) {
  const float* mine = from + threadIdx.x;
  to[threadIdx.x] = mine[0] + mine[kThreads] + mine[2 * kThreads] + mine[3 * kThreads];
}

// Keeps about a hundred values alive through a loop.
template <int kResidentBlocks>
__global__ void __launch_bounds__(kThreads, kResidentBlocks) crowded(const float* from, float* to) {
  constexpr int kValues = 100;
  float values[kValues];
#pragma unroll
  for (int i = 0; i < kValues; ++i) values[i] = from[i];
#pragma unroll 1
  for (unsigned round = 0; round < threadIdx.x % 2; ++round) {
#pragma unroll
    for (int i = 0; i < kValues; ++i) values[i] *= values[(i + 1) % kValues];
  }
  float sum = 0;
#pragma unroll
  for (const float value : values) sum += value;
  to[threadIdx.x] = sum;
}

Case case_of(void (*kernel)(const float*, float*), std::optional<Budget> budget, int launches = 1) {
  const auto run = [=] {
    auto from = selftest::input(std::vector<float>(kElements));
    auto to = selftest::output<float>(kThreads);
    for (int i = 0; i < launches; ++i) kernel<<<1, kThreads>>>(from.data(), to.data());
    return Workload{kElements, kElements * sizeof(float)};
  };
  return {"toy", run, budget};
}

std::string report_of(const std::vector<Case>& cases, int expected_status) {
  std::ostringstream out;
  EXPECT_EQ(run_report(cases, PTXAS_PATH, out), expected_status) << out.str();
  return out.str();
}

// Adds a case without a budget for each kernel.
std::vector<Case> among_all(const Case& judged) {
  return {judged, case_of(lean, {}), case_of(narrow, {}), case_of(crowded<1>, {}), case_of(crowded<8>, {})};
}

constexpr Budget kAmple = {1000, 1};

TEST(Report, PassesWithinBudgetAndPrintsEachKernel) {
  const std::string text = report_of(among_all(case_of(lean, Budget{5, 0.25})), 0);
  EXPECT_THAT(text, ContainsRegex("\nlean +[0-9]+ +2048 +0 +0 +0 +1.000 +100% +[0-9.]+ +0.250  toy"));
  EXPECT_THAT(text, HasSubstr("0.75 add.f32"));
  EXPECT_THAT(text, ContainsRegex("\ncrowded<8> +32 +2048 "));
}

TEST(Report, FailsForEachMiss) {
  const std::vector<std::pair<Case, const char*>> misses = {
      {case_of(lean, Budget{1, 1}), "instructions per element"},
      {case_of(lean, Budget{5, 0.24}), "0.250 special operations per element"},
      {case_of(lean, kAmple, 2), "reads its input 2.000 times"},
      {case_of(lean, kAmple, 0), "reads its input 0.000 times"},
      {case_of(narrow, kAmple), "only 0.0% of its input comes in 16-byte loads"},
      {case_of(crowded<1>, kAmple), "crowded<1> has registers for only 512 threads"},
      {case_of(crowded<8>, kAmple), "crowded<8> spills"}};
  for (const auto& [missing, message] : misses)
    EXPECT_THAT(report_of(among_all(missing), 1), HasSubstr(message));
}

TEST(Report, FailsForAKernelInNoCase) {
  EXPECT_THAT(report_of({case_of(lean, kAmple)}, 1), HasSubstr("FAIL narrow is in no case"));
}

TEST(Report, FailsWithoutPtxas) {
  std::ostringstream out;
  EXPECT_THROW(run_report({}, "/no/such/ptxas", out), std::runtime_error);
}

}  // namespace
}  // namespace ptx::report
