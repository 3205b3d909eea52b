// The operators on logprobs that are stored as codes above a floor. They run on the CPU alone.
#include "cpu/quantized.h"

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>

#include <tuple>

#include "call.h"

namespace logitcheck::bindings {
namespace {

template <class T>
const T* checked(const Tensor& tensor, const char* name, ScalarType type, int64_t rows, int64_t columns) {
  require(tensor.is_cpu() && tensor.scalar_type() == type, name, " has the wrong device or dtype");
  require(tensor.dim() == 2 && tensor.size(0) == rows && tensor.size(1) == columns && tensor.is_contiguous(),
          name, " must be contiguous and have shape [", rows, ", ", columns, "]");
  return static_cast<const T*>(tensor.const_data_ptr());
}

class QuantizedRows {
 public:
  QuantizedRows(const Tensor& codes, const Tensor& steps, const Tensor& floors, const Tensor& hides) {
    require(codes.is_cpu() && codes.scalar_type() == ScalarType::UInt16 && codes.dim() == 2 &&
                codes.stride(1) == 1,
            "codes must be uint16 on the CPU, with two axes and contiguous rows");
    rows_ = codes.size(0);
    columns_ = codes.size(1);
    stride_ = codes.stride(0);
    codes_ = static_cast<const uint16_t*>(codes.const_data_ptr());
    steps_ = floats(steps, "steps", 1);
    floors_ = floats(floors, "floors", 1);
    hides_ = checked<bool>(hides, "hides", ScalarType::Bool, rows_, 1);
  }

  int64_t rows() const { return rows_; }
  int64_t columns() const { return columns_; }

  const float* floats(const Tensor& tensor, const char* name, int64_t columns) const {
    return checked<float>(tensor, name, ScalarType::Float, rows_, columns);
  }

  // Calls work(index, row).
  template <class Work>
  void for_each(Work work) const {
    torch::stable::parallel_for(0, rows_, 1, [&](int64_t begin, int64_t end) {
      for (int64_t at = begin; at < end; ++at) {
        work(at, cpu::QuantizedRow{codes_ + at * stride_, columns_, steps_[at], floors_[at], hides_[at]});
      }
    });
  }

 private:
  int64_t rows_ = 0;
  int64_t columns_ = 0;
  int64_t stride_ = 0;
  const uint16_t* codes_ = nullptr;
  const float* steps_ = nullptr;
  const float* floors_ = nullptr;
  const bool* hides_ = nullptr;
};

// Returns the logprobs, and how many each row hides. `guesses` has one value a column, or one a row.
std::tuple<Tensor, Tensor> decode_quantized(const Tensor& codes, const Tensor& steps, const Tensor& floors,
                                            const Tensor& hides, const Tensor& guesses) {
  const QuantizedRows stored(codes, steps, floors, hides);
  const bool one_a_row = last_size(guesses) == 1;
  const float* guess = stored.floats(guesses, "guesses", one_a_row ? 1 : stored.columns());
  const Tensor logprobs = torch::stable::new_empty(steps, {stored.rows(), stored.columns()});
  const Tensor counts = torch::stable::new_empty(steps, {stored.rows(), 1}, ScalarType::Long);
  auto* out = static_cast<float*>(logprobs.mutable_data_ptr());
  auto* count = static_cast<int64_t*>(counts.mutable_data_ptr());
  stored.for_each([&](int64_t at, const cpu::QuantizedRow& row) {
    const int64_t first = at * row.columns;
    count[at] =
        one_a_row ? cpu::decode(row, guess[at], out + first) : cpu::decode(row, guess + first, out + first);
  });
  return {logprobs, counts};
}

Tensor copy_unseen(const Tensor& codes, const Tensor& steps, const Tensor& floors, const Tensor& hides,
                   const Tensor& values, const Tensor& source) {
  const QuantizedRows stored(codes, steps, floors, hides);
  const float* own = stored.floats(values, "values", stored.columns());
  const float* other = stored.floats(source, "source", stored.columns());
  const Tensor result = torch::stable::empty_like(values);
  auto* out = static_cast<float*>(result.mutable_data_ptr());
  stored.for_each([&](int64_t at, const cpu::QuantizedRow& row) {
    const int64_t first = at * row.columns;
    cpu::copy_unseen(row, own + first, other + first, out + first);
  });
  return result;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(logitcheck, library) {
  const std::string rows = "Tensor codes, Tensor steps, Tensor floors, Tensor hides, ";
  library.def(("decode_quantized(" + rows + "Tensor guesses) -> (Tensor, Tensor)").c_str());
  library.def(("copy_unseen(" + rows + "Tensor values, Tensor source) -> Tensor").c_str());
}

STABLE_TORCH_LIBRARY_IMPL(logitcheck, CompositeExplicitAutograd, library) {
  library.impl("decode_quantized", TORCH_BOX(&decode_quantized));
  library.impl("copy_unseen", TORCH_BOX(&copy_unseen));
}

}  // namespace logitcheck::bindings
