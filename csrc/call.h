// One operator call: checks tensors against each other, and turns them into the kernels' arguments.
// A wrong id throws std::out_of_range (IndexError) and anything else std::invalid_argument. Newer versions of
// torch turn that into RuntimeError, so the Python layer checks first what users are likely to get wrong.
#pragma once

#include <optional>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

#include "device.h"

namespace logitcheck::bindings {

using OptionalTensor = std::optional<Tensor>;
using ScalarType = torch::headeronly::ScalarType;

// The schema of the five arguments that every operator takes for each side.
inline std::string transform_schema(const std::string& side = "") {
  return "float " + side + "scale, float " + side + "softcap, float " + side + "temperature, Tensor? " +
         side + "row_temperatures, Tensor? " + side + "floors, ";
}

struct TransformArguments {
  double scale;
  double softcap;  // 0 for none
  double temperature;
  const OptionalTensor& row_temperatures;
  const OptionalTensor& floors;  // raw logits below their row's read as -inf
};

class Call {
 public:
  // The rows are the tensor's axes from `first_axis` up to, but not including, its last.
  explicit Call(const Tensor& first, int first_axis = 0);

  const Backend& backend() const { return device_->backend(); }
  int32_t rows() const { return rows_; }

  Matrix matrix(const Tensor& tensor, const char* name);
  OutputMatrix output_matrix(const Tensor& tensor, int32_t columns);
  Transform transform(const TransformArguments& arguments);
  Logits logits(const Tensor& tensor, const TransformArguments& arguments, int64_t column_offset);
  Query query(int64_t vocab_size, const OptionalTensor& ids, int64_t k, bool rank, int64_t ranges = 0);

  // Whether the ids have the rows' shape, without an axis of their own.
  bool has_one_a_row(const Tensor& ids) const { return static_cast<size_t>(ids.dim()) == leading_.size(); }

  // Contiguous tensors with the call's rows, and then an axis of `width` if one is given.
  template <class T>
  const T* input(const OptionalTensor& tensor, const char* name, std::optional<int64_t> width = {}) {
    return tensor ? static_cast<const T*>(checked_input(*tensor, name, type_of<T>(), width)) : nullptr;
  }

  // [parts, rows, words]
  const Word* stacked_records(const Tensor& tensor, int64_t words);

  // Allocates a result of that same shape, and adds it to those that the operator returns.
  template <class T>
  T* result(std::optional<int64_t> width = {}) {
    results_.push_back(allocate(shape_with(width), type_of<T>()));
    return static_cast<T*>(device_->for_writing(results_.back()));
  }

  Word* workspace(int64_t words);
  std::vector<Tensor> take_results() { return std::move(results_); }

 private:
  template <class T>
  static constexpr ScalarType type_of() {
    if (std::is_same_v<T, float>) return ScalarType::Float;
    return std::is_same_v<T, double> ? ScalarType::Double : ScalarType::Long;
  }

  std::vector<int64_t> shape_with(std::optional<int64_t> width) const;
  Tensor allocate(const std::vector<int64_t>& shape, ScalarType type) const;
  void require_shape(const Tensor& tensor, const char* name, const std::vector<int64_t>& shape) const;
  const void* checked_input(const Tensor& tensor, const char* name, ScalarType type,
                            std::optional<int64_t> width);
  template <class Byte>
  BasicMatrix<Byte> describe(const Tensor& tensor, const char* name) const;

  Tensor first_;
  std::vector<int64_t> leading_;
  int32_t rows_ = 0;
  std::vector<Tensor> results_;
  OptionalTensor workspace_;
  std::unique_ptr<Word[]> host_workspace_;
  std::unique_ptr<Device> device_;
};

// Throws std::invalid_argument with the parts joined.
template <class... Parts>
void require(bool condition, const Parts&... parts) {
  if (condition) return;
  std::ostringstream message;
  (message << ... << parts);
  throw std::invalid_argument(message.str());
}

int64_t last_size(const Tensor& tensor);

}  // namespace logitcheck::bindings
