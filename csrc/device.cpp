#include "device.h"

#include <sys/mman.h>
#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/ops.h>

#include <stdexcept>

#include "cpu/backend.h"
#include "current_isa.h"

#ifdef LOGITCHECK_CUDA_ARCHS
#include "cuda/backend.h"

// Weak, so that one module loads under both the CPU and the CUDA builds of torch.
extern "C" __attribute__((weak)) AOTITorchError aoti_torch_get_current_cuda_stream(int32_t, void**);
#endif

namespace logitcheck::bindings {
namespace {

cpu::Threads torch_threads() {
  return {static_cast<int>(torch::stable::get_num_threads()),
          [](int64_t items, int64_t grain, const cpu::Threads::Work& work) {
            torch::stable::parallel_for(0, items, grain, work);
          }};
}

// A large result is fresh memory, and faulting it in 4 KiB at a time takes longer than computing it.
void advise_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr size_t kHugePage = size_t{2} << 20;
  // From this size glibc gives a block a mapping of its own, so the advice ends with the tensor.
  constexpr size_t kLeastBytes = size_t{32} << 20;
  if (bytes >= kLeastBytes && std::align(kHugePage, kHugePage, data, bytes)) {
    madvise(data, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
  }
#endif
}

class CpuDevice final : public Device {
 public:
  const Backend& backend() const override { return backend_; }
  bool is_host() const override { return true; }

  void* for_writing(const Tensor& tensor) override {
    advise_huge_pages(tensor.mutable_data_ptr(), tensor.numel() * tensor.element_size());
    return tensor.mutable_data_ptr();
  }

 private:
  cpu::CpuBackend backend_{*current_isa().load(), torch_threads()};
};

#ifdef LOGITCHECK_CUDA_ARCHS
void* current_stream(int32_t device_index) {
  if (!aoti_torch_get_current_cuda_stream)
    throw std::runtime_error("this build of torch has no CUDA streams");
  void* stream = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(device_index, &stream));
  return stream;
}

class CudaDevice final : public Device {
 public:
  explicit CudaDevice(int32_t index) : guard_(index), backend_(current_stream(index)) {}
  const Backend& backend() const override { return backend_; }
  bool is_host() const override { return false; }

 private:
  torch::stable::accelerator::DeviceGuard guard_;
  cuda::CudaBackend backend_;
};
#endif

}  // namespace

std::unique_ptr<Device> open_device(const Tensor& tensor) {
  if (tensor.is_cpu()) return std::make_unique<CpuDevice>();
  if (!tensor.is_cuda()) throw std::invalid_argument("logitcheck runs on CPU and CUDA tensors only");
#ifdef LOGITCHECK_CUDA_ARCHS
  return std::make_unique<CudaDevice>(tensor.get_device_index());
#else
  throw std::runtime_error(
      "logitcheck: this build has no CUDA; put nvcc (12.4 or later) on PATH or set CUDA_HOME, "
      "then reinstall it with pip install --force-reinstall --no-deps --no-cache-dir");
#endif
}

}  // namespace logitcheck::bindings
