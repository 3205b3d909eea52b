// Sampling filters. Each comes down to a floor: a row keeps the raw logits that reach it.
// Top-p finds its floor a digit at a time, from histograms of mass. docs/losses.md has the method.
#pragma once

#include "common/sums.h"
#include "common/tasks.h"

namespace logitcheck {

// Copies the values, with -inf for those below their row's floor. NaN stays.
struct KeepTask {
  int32_t rows = 0;
  Matrix values;
  const float* floors = nullptr;  // [rows]
  OutputMatrix out;
};

template <class F>
LC_INLINE F kept(F x, float floor) {
  return select(x < F(floor), F(-kInfinity), x);
}

constexpr int kDigitBits = 8;
constexpr int kBins = 1 << kDigitBits;

// A depth is a float's bits, changed so that they rise as the value falls. `Bits` is unsigned.
template <class Bits>
LC_INLINE Bits depth_of(Bits bits) {
  return bits ^ ((bits >> 31) - 1) >> 1;
}

// Bin i gets the weights of the raw logits whose depth is at most `last`, and is `first` + (i << shift) or
// up to 2^shift - 1 more. Weights are integers, so no order of addition and no sharding changes a sum.
struct MassHistogramTask {
  int32_t rows = 0;
  Logits logits;
  const float* maxima = nullptr;    // [rows]: raw, and of the whole vocabulary
  const int64_t* depths = nullptr;  // [rows, 2]: first and last
  int32_t shift = 0;
  int64_t* masses = nullptr;  // [rows, kBins]
};

// One row of that task.
struct Binning {
  // The weight of a row's max: the largest float below 2^31.
  static constexpr float kUnit = 0x1.fffffep30f;

  RowTransform transform;
  Frame frame;
  uint32_t first;
  uint32_t span;
  int shift;

  LC_INLINE Binning(const MassHistogramTask& task, int32_t row)
      : transform(task.logits.transform.of_row(row)),
        frame(transform.cap(task.maxima[row]), transform.factor),
        first(static_cast<uint32_t>(task.depths[2 * int64_t{row}])),
        span(lesser(static_cast<uint32_t>(task.depths[2 * int64_t{row} + 1]) - first,
                    UINT32_MAX >> (32 - kDigitBits - task.shift))),
        shift(task.shift) {}

  template <class F>
  LC_INLINE F weight(F capped) const {
    return power_of_two((capped - F(frame.shift)) * F(frame.slope)) * F(kUnit);
  }
};

}  // namespace logitcheck
