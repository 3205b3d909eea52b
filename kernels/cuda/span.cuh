// The part of a row that one block scans. The grid is spans by rows, which costs no registers to remember.
#pragma once

#include "common/steps.h"
#include "cuda/launch.cuh"

namespace logitcheck::cuda {

inline dim3 grid_of(const Plan& plan) {
  return {static_cast<unsigned>(plan.spans), static_cast<unsigned>(plan.rows)};
}

// Unsigned, which makes it one shift.
LC_DEVICE int32_t segment_of(int32_t column) {
  return static_cast<int32_t>(static_cast<unsigned>(column) / kSegmentColumns);
}

class Span {
 public:
  LC_DEVICE Span(const Plan& plan, int32_t columns) : plan_(plan), columns_(columns) {}

  LC_DEVICE int32_t index() const { return block_index(); }
  LC_DEVICE int32_t batch_row() const { return static_cast<int32_t>(blockIdx.y); }
  LC_DEVICE int32_t row() const { return plan_.first_row + batch_row(); }
  LC_DEVICE int32_t start() const { return index() * width(); }
  LC_DEVICE int32_t end() const { return lesser(start() + width(), columns_); }

  // Whether a tile that stops before `column` is its segment's last.
  LC_DEVICE bool ends_segment(int32_t column) const {
    return column % kSegmentColumns == 0 || column >= columns_;
  }

 private:
  LC_DEVICE int32_t width() const { return plan_.segments_per_span * kSegmentColumns; }

  const Plan& plan_;
  const int32_t columns_;
};

}  // namespace logitcheck::cuda
