// Replaces csrc/device.cpp in the emulated module: CPU tensors go through the CUDA back end, and each
// tensor that an operator hands to a kernel is mapped for the length of that call.
#include "device.h"

#include <cstring>
#include <mutex>
#include <stdexcept>
#include <vector>

#include "cuda/backend.h"
#include "ptx/executor.h"

namespace logitcheck::bindings {
namespace {

// From the first element to the last. Gaps between the rows of a view are included.
std::size_t spanned_bytes(const Tensor& tensor) {
  if (tensor.numel() == 0) return 0;
  std::size_t elements = 1;
  for (int64_t axis = 0; axis < tensor.dim(); ++axis)
    elements += (tensor.size(axis) - 1) * tensor.stride(axis);
  return elements * tensor.element_size();
}

// Sets every bit of every element: NaN in each float format, and -1 as an id.
void poison(char* data, const Tensor& tensor, int64_t axis) {
  const auto element_bytes = static_cast<int64_t>(tensor.element_size());
  if (axis == tensor.dim()) {
    std::memset(data, 0xff, element_bytes);
  } else if (axis + 1 == tensor.dim() && tensor.stride(axis) == 1) {
    std::memset(data, 0xff, tensor.size(axis) * element_bytes);
  } else {
    for (int64_t i = 0; i < tensor.size(axis); ++i)
      poison(data + i * tensor.stride(axis) * element_bytes, tensor, axis + 1);
  }
}

class EmulatedDevice final : public Device {
 public:
  const Backend& backend() const override { return backend_; }
  bool is_host() const override { return false; }

  const void* for_reading(const Tensor& tensor) override {
    mappings_.emplace_back(tensor.const_data_ptr(), spanned_bytes(tensor), ptx::Access::kInput);
    return tensor.const_data_ptr();
  }

  // A kernel that leaves part of a result unwritten must not pass on what the allocator left there.
  void* for_writing(const Tensor& tensor) override {
    void* data = tensor.mutable_data_ptr();
    if (tensor.numel() > 0) poison(static_cast<char*>(data), tensor, 0);
    mappings_.emplace_back(data, spanned_bytes(tensor), ptx::Access::kOutput);
    return data;
  }

 private:
  // Operators release the GIL and autograd has threads of its own, but the executor takes one at a time.
  inline static std::recursive_mutex executor_mutex;

  std::lock_guard<std::recursive_mutex> lock_{executor_mutex};
  ptx::Stream stream_;
  cuda::CudaBackend backend_{stream_.handle()};
  std::vector<ptx::Mapping> mappings_;
};

}  // namespace

std::unique_ptr<Device> open_device(const Tensor& tensor) {
  if (!tensor.is_cpu()) throw std::invalid_argument("the emulated module takes CPU tensors only");
  return std::make_unique<EmulatedDevice>();
}

}  // namespace logitcheck::bindings
