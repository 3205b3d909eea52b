// The CUDA kernels on a real card. Without one, the binary exits with CTest's code for a skip.
#include <cuda_runtime.h>

#include <cstdio>
#include <cstdlib>
#include <stdexcept>

#include "cuda/backend.h"
#include "rig.h"

namespace logitcheck::test {
namespace {

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

class GpuRig final : public Rig {
 public:
  std::string name() const override { return "gpu"; }
  const Backend& backend() const override { return backend_; }
  void use_few_workers(bool /*few*/) override {}

  char* reserve(size_t bytes) override {
    void* range = nullptr;
    check(cudaMalloc(&range, bytes));
    ranges_.emplace_back(range, cudaFree);
    return static_cast<char*>(range);
  }

  void put_input(char* to, const void* from, size_t bytes) override {
    check(cudaMemcpy(to, from, bytes, cudaMemcpyHostToDevice));
  }

  void declare_output(char* at, size_t bytes) override { check(cudaMemset(at, 0xff, bytes)); }

  void get(void* to, const char* from, size_t bytes) override {
    check(cudaMemcpy(to, from, bytes, cudaMemcpyDeviceToHost));
  }

 private:
  cuda::CudaBackend backend_{nullptr};
};

}  // namespace

std::vector<Rig*> rigs() {
  int devices = 0;
  if (cudaGetDeviceCount(&devices) != cudaSuccess || devices == 0) {
    std::puts("No GPU here; the executor's binary runs the same cases.");
    std::exit(77);
  }
  static GpuRig rig;
  return {&rig};
}

}  // namespace logitcheck::test
