#include "tensors.h"

#include <algorithm>
#include <cmath>
#include <random>

namespace logitcheck::test {
namespace {

struct Format {
  int fraction_bits;
  int exponent_bits;

  int bias() const { return (1 << (exponent_bits - 1)) - 1; }
  uint32_t top_exponent() const { return (1U << exponent_bits) - 1; }
  int exponent_of(double value) const {
    return value == 0 ? 1 - bias() : std::max(std::ilogb(value), 1 - bias());
  }
};

Format format_of(DType dtype) {
  if (dtype == DType::kBFloat16) return {7, 8};
  return dtype == DType::kFloat16 ? Format{10, 5} : Format{23, 8};
}

}  // namespace

double round_to(DType dtype, double value) {
  if (!std::isfinite(value)) return value;
  const Format format = format_of(dtype);
  const int last_place = format.exponent_of(value) - format.fraction_bits;
  const double rounded = std::ldexp(std::nearbyint(std::ldexp(value, -last_place)), last_place);
  return std::abs(rounded) > -lowest_finite(dtype) ? value * kInfinity : rounded;
}

uint32_t encode(DType dtype, double value) {
  const Format format = format_of(dtype);
  uint32_t bits = format.top_exponent() << format.fraction_bits;
  if (std::isnan(value)) bits |= 1U << (format.fraction_bits - 1);
  if (std::isfinite(value)) {
    const int exponent = format.exponent_of(value);
    bits = (static_cast<uint32_t>(exponent + format.bias() - 1) << format.fraction_bits) +
           static_cast<uint32_t>(std::ldexp(std::abs(value), format.fraction_bits - exponent));
  }
  return bits | (std::signbit(value) ? 1U : 0U) << (format.fraction_bits + format.exponent_bits);
}

double decode(DType dtype, uint32_t bits) {
  const Format format = format_of(dtype);
  const uint32_t fraction = bits & ((1U << format.fraction_bits) - 1);
  const uint32_t exponent = bits >> format.fraction_bits & format.top_exponent();
  const double sign = bits >> (format.fraction_bits + format.exponent_bits) ? -1 : 1;
  if (exponent == format.top_exponent()) return fraction ? kNaN : sign * kInfinity;
  return sign * std::ldexp(fraction + (exponent ? 1U << format.fraction_bits : 0),
                           static_cast<int>(std::max(exponent, 1U)) - format.bias() - format.fraction_bits);
}

double rounding_error(DType dtype) { return std::ldexp(0.5, -format_of(dtype).fraction_bits); }

HostTensor::HostTensor(DType type, int row_count, int column_count, const Fill& fill)
    : dtype(type), rows(row_count, Values(column_count)) {
  for (int row = 0; row < row_count; ++row) {
    for (int column = 0; column < column_count; ++column)
      rows[row][column] = round_to(dtype, fill(row, column));
  }
}

HostTensor HostTensor::slice(int first_column, int end_column) const {
  return {dtype, row_count(), end_column - first_column,
          [&](int row, int column) { return rows[row][first_column + column]; }};
}

HostTensor HostTensor::only_row(int row) const {
  return {dtype, 1, columns(), [&](int /*row*/, int column) { return rows[row][column]; }};
}

void HostTensor::set(int row, int first_column, int end_column, double value) {
  std::fill(rows[row].begin() + first_column, rows[row].begin() + end_column, round_to(dtype, value));
}

HostTensor model_like(DType dtype, int rows, int columns, unsigned seed) {
  std::mt19937 random(seed);
  std::normal_distribution<double> bulk(0, 2);
  std::exponential_distribution<double> tail(1.25);
  return {dtype, rows, columns, [&](int /*row*/, int /*column*/) { return bulk(random) + tail(random); }};
}

HostTensor with_noise(const HostTensor& tensor, DType dtype, double deviation, unsigned seed) {
  std::mt19937 random(seed);
  std::normal_distribution<double> noise;
  return {dtype, tensor.row_count(), tensor.columns(),
          [&](int row, int column) { return tensor.rows[row][column] + deviation * noise(random); }};
}

}  // namespace logitcheck::test
