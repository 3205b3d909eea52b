#include "call.h"

#include <algorithm>
#include <string>

namespace logitcheck::bindings {
namespace {

template <class Sizes>
std::string shape_text(const Sizes& sizes) {
  std::string text;
  for (const int64_t size : sizes) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "[" + text + "]";
}

int32_t device_type(const Tensor& tensor) {
  int32_t type = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(tensor.get(), &type));
  return type;
}

std::string device_text(const Tensor& tensor) {
  if (tensor.is_cpu()) return "cpu";
  return tensor.is_cuda() ? "cuda:" + std::to_string(tensor.get_device_index()) : "another device";
}

DType dtype_of(const Tensor& tensor, const char* name) {
  const ScalarType type = tensor.scalar_type();
  if (type == ScalarType::BFloat16) return DType::kBFloat16;
  if (type == ScalarType::Half) return DType::kFloat16;
  require(type == ScalarType::Float, name, " must be bfloat16, float16 or float32");
  return DType::kFloat32;
}

RowLayout layout_of(const Tensor& tensor, const char* name) {
  const auto sizes = tensor.sizes();
  const auto strides = tensor.strides();
  RowLayout layout;
  int axes = 0;
  for (size_t axis = 0; axis + 1 < sizes.size(); ++axis) {
    if (sizes[axis] == 0) return {};
    if (sizes[axis] == 1) continue;
    if (axes > 0 && layout.strides[axes - 1] == strides[axis] * sizes[axis]) {
      layout.sizes[axes - 1] *= sizes[axis];
      layout.strides[axes - 1] = strides[axis];
      continue;
    }
    require(axes < RowLayout::kMaxAxes, name, " has more than ", RowLayout::kMaxAxes,
            " leading axes with unrelated strides; make it contiguous");
    layout.sizes[axes] = sizes[axis];
    layout.strides[axes++] = strides[axis];
  }
  layout.axes = std::max(axes, 1);
  return layout;
}

void require_parameter(double value, const char* name) {
  require(is_valid_parameter(saturate(value)), name, " must be a positive number between ",
          kSmallestParameter, " and ", kLargestParameter, ", got ", value);
}

}  // namespace

int64_t last_size(const Tensor& tensor) {
  require(tensor.dim() > 0, "expected a tensor with at least one axis, got a scalar");
  return tensor.sizes().back();
}

Call::Call(const Tensor& first, int first_axis) : first_(first), device_(open_device(first)) {
  const auto sizes = first.sizes();
  require(first.dim() > first_axis, "expected at least ", first_axis + 1, " axes, got ", first.dim());
  leading_.assign(sizes.begin() + first_axis, sizes.end() - 1);
  double rows = 1;
  for (const int64_t size : leading_) rows *= static_cast<double>(size);
  require(rows <= kMaxRows, "at most ", kMaxRows, " rows are supported, got ", rows);
  rows_ = static_cast<int32_t>(rows);
}

std::vector<int64_t> Call::shape_with(std::optional<int64_t> width) const {
  std::vector<int64_t> shape = leading_;
  if (width) shape.push_back(*width);
  return shape;
}

Tensor Call::allocate(const std::vector<int64_t>& shape, ScalarType type) const {
  std::vector<int64_t> strides(shape.size(), 1);
  for (size_t axis = shape.size(); axis > 1; --axis) {
    strides[axis - 2] = strides[axis - 1] * std::max<int64_t>(shape[axis - 1], 1);
  }
  int32_t dtype = aoti_torch_dtype_int64();
  if (type == ScalarType::Float) dtype = aoti_torch_dtype_float32();
  if (type == ScalarType::Double) dtype = aoti_torch_dtype_float64();
  AtenTensorHandle handle = nullptr;
  if (aoti_torch_empty_strided(static_cast<int64_t>(shape.size()), shape.data(), strides.data(), dtype,
                               device_type(first_), first_.get_device_index(),
                               &handle) != AOTI_TORCH_SUCCESS) {
    throw std::runtime_error("logitcheck: out of memory on " + device_text(first_) +
                             " for a tensor of shape " + shape_text(shape));
  }
  return Tensor(handle);
}

void Call::require_shape(const Tensor& tensor, const char* name, const std::vector<int64_t>& shape) const {
  if (device_type(tensor) != device_type(first_) || tensor.get_device_index() != first_.get_device_index()) {
    require(false, name, " is on ", device_text(tensor), ", but the logits are on ", device_text(first_));
  }
  const auto sizes = tensor.sizes();
  if (!std::equal(sizes.begin(), sizes.end(), shape.begin(), shape.end())) {
    require(false, name, " has shape ", shape_text(sizes), ", expected ", shape_text(shape));
  }
}

const void* Call::checked_input(const Tensor& tensor, const char* name, ScalarType type,
                                std::optional<int64_t> width) {
  require_shape(tensor, name, shape_with(width));
  require(tensor.scalar_type() == type && tensor.is_contiguous(), name, " must be a contiguous tensor of ",
          type == ScalarType::Long ? "int64" : (type == ScalarType::Float ? "float32" : "float64"));
  return device_->for_reading(tensor);
}

const Word* Call::stacked_records(const Tensor& tensor, int64_t words) {
  require(tensor.scalar_type() == ScalarType::Long && tensor.is_contiguous() && last_size(tensor) == words &&
              tensor.size(0) > 0 && tensor.size(0) <= INT32_MAX,
          "records must be a contiguous int64 tensor of shape [parts, ..., ", words, "]");
  return static_cast<const Word*>(device_->for_reading(tensor));
}

template <class Byte>
BasicMatrix<Byte> Call::describe(const Tensor& tensor, const char* name) const {
  const int64_t columns = last_size(tensor);
  require_shape(tensor, name, shape_with(columns));
  require(columns <= kMaxColumns, "at most ", kMaxColumns, " columns are supported, got ", columns);
  return {nullptr, dtype_of(tensor, name), static_cast<int32_t>(columns), tensor.strides().back(),
          layout_of(tensor, name)};
}

Matrix Call::matrix(const Tensor& tensor, const char* name) {
  Matrix matrix = describe<const char>(tensor, name);
  matrix.data = static_cast<const char*>(device_->for_reading(tensor));
  return matrix;
}

OutputMatrix Call::output_matrix(const Tensor& tensor, int32_t columns) {
  OutputMatrix matrix = describe<char>(tensor, "out");
  require(matrix.columns == columns, "out has ", matrix.columns, " columns, expected ", columns);
  matrix.data = static_cast<char*>(device_->for_writing(tensor));
  return matrix;
}

Transform Call::transform(const TransformArguments& arguments) {
  require_parameter(arguments.scale, "scale");
  require_parameter(arguments.temperature, "temperature");
  if (arguments.softcap != 0) require_parameter(arguments.softcap, "softcap");
  const auto* temperatures = input<float>(arguments.row_temperatures, "temperature");
  for (int32_t row = 0; temperatures && device_->is_host() && row < rows_; ++row) {
    require(is_valid_parameter(temperatures[row]), "temperature must be a positive number between ",
            kSmallestParameter, " and ", kLargestParameter, ", got ", temperatures[row], " for row ", row);
  }
  return {arguments.scale, arguments.softcap, arguments.temperature, temperatures};
}

Logits Call::logits(const Tensor& tensor, const TransformArguments& arguments, int64_t column_offset) {
  Matrix values = matrix(tensor, "logits");
  values.floors = input<float>(arguments.floors, "floors");
  require(column_offset >= 0 && column_offset <= kMaxColumns - values.columns, "columns must lie in [0, ",
          kMaxColumns, "), got an offset of ", column_offset);
  return {values, transform(arguments), static_cast<int32_t>(column_offset)};
}

Query Call::query(int64_t vocab_size, const OptionalTensor& ids, int64_t k, bool rank, int64_t ranges) {
  require(vocab_size > 0 && vocab_size <= kMaxColumns, "the vocabulary must have 1 to ", kMaxColumns,
          " tokens, got ", vocab_size);
  require(k >= 0 && k <= vocab_size, "k must be between 0 and the vocabulary size ", vocab_size, ", got ", k);
  require(ranges >= 0 && ranges <= kMostRanges, "at most ", kMostRanges, " ranges are supported, got ",
          ranges);
  const bool one_a_row = ids && has_one_a_row(*ids);
  const int64_t id_count = ids ? (one_a_row ? 1 : last_size(*ids)) : 0;
  require(id_count <= kMaxColumns, "at most ", kMaxColumns, " ids a row are supported, got ", id_count);
  require(!rank || id_count == 1, "a rank needs exactly one target a row, got ", id_count);
  const Query query{rows_,
                    static_cast<int32_t>(vocab_size),
                    static_cast<int32_t>(k),
                    static_cast<int32_t>(id_count),
                    input<int64_t>(ids, "ids", one_a_row ? std::nullopt : std::optional(id_count)),
                    rank,
                    {static_cast<int32_t>(ranges), static_cast<int32_t>(vocab_size)}};
  for (int64_t i = 0; device_->is_host() && i < rows_ * id_count; ++i) {
    if (query.ids[i] < vocab_size) continue;
    throw std::out_of_range("token id " + std::to_string(query.ids[i]) + " in row " +
                            std::to_string(i / id_count) + " is outside the vocabulary of " +
                            std::to_string(vocab_size));
  }
  return query;
}

Word* Call::workspace(int64_t words) {
  if (device_->is_host()) {
    // A tensor would take longer to make than a short row takes to scan.
    host_workspace_.reset(new Word[words]);
    return host_workspace_.get();
  }
  workspace_ = allocate({words}, ScalarType::Long);
  return static_cast<Word*>(device_->for_writing(*workspace_));
}

}  // namespace logitcheck::bindings
