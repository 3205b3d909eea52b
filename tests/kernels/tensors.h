// Test data on the host. The number formats are written out with frexp and ldexp, apart from the kernels'.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "common/matrix.h"

namespace logitcheck::test {

constexpr DType kDTypes[] = {DType::kBFloat16, DType::kFloat16, DType::kFloat32};

double round_to(DType dtype, double value);
uint32_t encode(DType dtype, double value);
double decode(DType dtype, uint32_t bits);

// Half the spacing of the format's numbers, relative to their size.
double rounding_error(DType dtype);

using Values = std::vector<double>;

// Values are always exact in the dtype.
struct HostTensor {
  using Fill = std::function<double(int row, int column)>;

  DType dtype;
  std::vector<Values> rows;

  HostTensor(DType type, int row_count, int column_count, const Fill& fill);

  int columns() const { return rows.empty() ? 0 : static_cast<int>(rows[0].size()); }
  int row_count() const { return static_cast<int>(rows.size()); }
  HostTensor slice(int first_column, int end_column) const;
  HostTensor only_row(int row) const;
  void set(int row, int first_column, int end_column, double value);
};

// Peaked rows: a wide bulk, and a few tokens that hold most of the mass.
HostTensor model_like(DType dtype, int rows, int columns, unsigned seed = 0);
HostTensor with_noise(const HostTensor& tensor, DType dtype, double deviation, unsigned seed = 1);

}  // namespace logitcheck::test
