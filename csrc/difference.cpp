// The operator that compares two tensors element by element.
#include "common/difference.h"

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>

#include <tuple>
#include <vector>

#include "call.h"

namespace logitcheck::bindings {
namespace {

ElementType element_type(const Tensor& tensor) {
  constexpr std::pair<ScalarType, ElementType> kTypes[] = {
      {ScalarType::BFloat16, ElementType::kBFloat16}, {ScalarType::Half, ElementType::kFloat16},
      {ScalarType::Float, ElementType::kFloat32},     {ScalarType::Double, ElementType::kFloat64},
      {ScalarType::Char, ElementType::kInt8},         {ScalarType::Short, ElementType::kInt16},
      {ScalarType::Int, ElementType::kInt32},         {ScalarType::Long, ElementType::kInt64},
      {ScalarType::Byte, ElementType::kUInt8},        {ScalarType::Bool, ElementType::kUInt8},
      {ScalarType::UInt16, ElementType::kUInt16},     {ScalarType::UInt32, ElementType::kUInt32},
      {ScalarType::UInt64, ElementType::kUInt64}};
  const ScalarType own = tensor.scalar_type();
  for (const auto& [scalar_type, type] : kTypes) {
    if (own == scalar_type) return type;
  }
  throw std::invalid_argument("difference reads bool, integers, and floats of 16 bits or more");
}

Tensor new_doubles(const Tensor& like, const std::vector<int64_t>& shape) {
  return torch::stable::new_empty(like, shape, ScalarType::Double);
}

// Returns a DifferenceResult, and [rows, 2] squares; those have no rows unless `by_row`.
std::tuple<Tensor, Tensor> difference(const Tensor& x, const Tensor& y, bool by_row) {
  require(x.dim() == 2 && y.dim() == 2 && x.is_contiguous() && y.is_contiguous(),
          "x and y must be contiguous and have two axes");
  require(x.size(0) == y.size(0) && x.size(1) == y.size(1), "x has shape [", x.size(0), ", ", x.size(1),
          "], but y [", y.size(0), ", ", y.size(1), "]");
  require(x.numel() > 0, "x and y have no elements");
  require(
      x.is_cpu() == y.is_cpu() && x.is_cuda() == y.is_cuda() && x.get_device_index() == y.get_device_index(),
      "x and y must be on one device");
  const auto device = open_device(x);
  DifferenceTask task;
  task.rows = x.size(0);
  task.columns = x.size(1);
  task.x = {device->for_reading(x), element_type(x)};
  task.y = {device->for_reading(y), element_type(y)};
  const Tensor result = new_doubles(x, {sizeof(DifferenceResult) / sizeof(double)});
  task.result = static_cast<DifferenceResult*>(device->for_writing(result));
  const Tensor row_squares = new_doubles(x, {by_row ? task.rows : 0, 2});
  if (by_row) task.row_squares = static_cast<Squares<double>*>(device->for_writing(row_squares));
  const Tensor workspace = new_doubles(x, {task.workspace_doubles()});
  task.workspace = static_cast<double*>(device->for_writing(workspace));
  device->backend().difference(task);
  return {result, row_squares};
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(logitcheck, library) {
  library.def("difference(Tensor x, Tensor y, bool by_row) -> (Tensor, Tensor)");
}

STABLE_TORCH_LIBRARY_IMPL(logitcheck, CompositeExplicitAutograd, library) {
  library.impl("difference", TORCH_BOX(&difference));
}

}  // namespace logitcheck::bindings
