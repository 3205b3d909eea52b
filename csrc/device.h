// Everything that an operator needs from its device. Operators have one body for all devices.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <memory>

#include "common/backend.h"

namespace logitcheck::bindings {

using Tensor = torch::stable::Tensor;

// Lives for one operator call, during which the tensor's device is current.
class Device {
 public:
  virtual ~Device() = default;

  virtual const Backend& backend() const = 0;

  // Kernels get every address through these, so that a test build can police their accesses.
  virtual const void* for_reading(const Tensor& tensor) { return tensor.const_data_ptr(); }
  virtual void* for_writing(const Tensor& tensor) { return tensor.mutable_data_ptr(); }

  // Whether values can be checked without waiting for a device.
  virtual bool is_host() const = 0;
};

std::unique_ptr<Device> open_device(const Tensor& tensor);

}  // namespace logitcheck::bindings
