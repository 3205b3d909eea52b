#include "ptx/report/inputs.h"

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <random>

namespace ptx::report {
namespace {

using logitcheck::DType;

std::int64_t first_element(const Side& side) { return side.unaligned ? 1 : 0; }
std::int64_t row_stride(const Side& side) { return kColumns + 2 * first_element(side); }

std::vector<char> encode(const Side& side) {
  const int width = element_bytes(side.dtype);
  std::vector<char> bytes(kRows * row_stride(side) * width);
  for (std::int64_t i = 0; i < std::int64_t{kRows} * kColumns; ++i) {
    char* to = &bytes[(first_element(side) + i / kColumns * row_stride(side) + i % kColumns) * width];
    const auto put = [to](auto value) { std::memcpy(to, &value, sizeof value); };
    if (side.dtype == DType::kBFloat16) put(__float2bfloat16_rn(side.values[i]));
    if (side.dtype == DType::kFloat16) put(__float2half_rn(side.values[i]));
    if (side.dtype == DType::kFloat32) put(side.values[i]);
  }
  return bytes;
}

}  // namespace

Values model_like(std::uint64_t seed) {
  std::mt19937_64 random(seed);
  Values values;
  for (int row = 0; row < kRows; ++row) {
    const double exponent = 1.1 + 0.7 * row / (kRows - 1);
    for (int rank = 1; rank <= kColumns; ++rank)
      values.push_back(static_cast<float>(20 - exponent * std::log(rank)));
    std::shuffle(values.end() - kColumns, values.end(), random);
  }
  return values;
}

Values with_noise(Values values) {
  std::mt19937_64 random(values.size());
  std::normal_distribution<float> noise(0, 0x1p-4F);
  for (float& value : values) value += noise(random);
  return values;
}

Values ascending(Values values) {
  for (auto row = values.begin(); row != values.end(); row += kColumns) std::sort(row, row + kColumns);
  return values;
}

Values masked(Values values) {
  std::mt19937_64 random(values.size());
  for (float& value : values) {
    if (random() % 10 != 0) value = -std::numeric_limits<float>::infinity();
  }
  return values;
}

Values top_filtered(Values values, float mask) {
  constexpr int kKept = 50;
  for (auto row = values.begin(); row != values.end(); row += kColumns) {
    Values sorted(row, row + kColumns);
    std::nth_element(sorted.begin(), sorted.end() - kKept, sorted.end());
    std::replace_if(
        row, row + kColumns, [&](float value) { return value < sorted[kColumns - kKept]; }, mask);
  }
  return values;
}

StoredSide::StoredSide(const Side& side) : storage_(encode(side), Access::kInput) {
  logits_.values.data = storage_.data() + first_element(side) * element_bytes(side.dtype);
  logits_.values.dtype = side.dtype;
  logits_.values.columns = kColumns;
  logits_.values.layout.strides[0] = row_stride(side);
  logits_.transform = logitcheck::Transform(1, side.softcap, 1);
}

}  // namespace ptx::report
