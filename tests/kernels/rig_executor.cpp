// The CUDA kernels on the PTX executor.
#include <gtest/gtest.h>

#include "cuda/backend.h"
#include "ptx/executor.h"
#include "rig.h"

namespace logitcheck::test {
namespace {

class ExecutorRig final : public Rig {
 public:
  std::string name() const override { return "executor"; }
  const Backend& backend() const override { return backend_; }
  void use_few_workers(bool few) override { ptx::set_multiprocessors(few ? 1 : ptx::kH100Multiprocessors); }

  void put_input(char* to, const void* from, size_t bytes) override {
    Rig::put_input(to, from, bytes);
    mappings_.emplace_back(to, bytes, ptx::Access::kInput);
  }

  void declare_output(char* at, size_t bytes) override {
    Rig::declare_output(at, bytes);
    mappings_.emplace_back(at, bytes, ptx::Access::kOutput);
  }

  void release_all() override {
    mappings_.clear();
    Rig::release_all();
  }

 private:
  ptx::Stream stream_;
  cuda::CudaBackend backend_{stream_.handle()};
  std::vector<ptx::Mapping> mappings_;
};

class EveryKernelRuns final : public ::testing::Environment {
  void TearDown() override {
    const auto& tests = *::testing::UnitTest::GetInstance();
    if (tests.test_to_run_count() < tests.total_test_count()) return;
    EXPECT_EQ(ptx::launched_kernels(), ptx::registered_kernels()) << "a kernel instance has no test";
  }
};

[[maybe_unused]] const auto* const kEveryKernelRuns =
    ::testing::AddGlobalTestEnvironment(new EveryKernelRuns);

}  // namespace

std::vector<Rig*> rigs() {
  static ExecutorRig rig;
  return {&rig};
}

}  // namespace logitcheck::test
