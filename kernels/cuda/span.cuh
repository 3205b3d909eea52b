// The part of a row that one block scans.
#pragma once

#include "common/steps.h"
#include "cuda/launch.cuh"

namespace logitcheck::cuda {

struct Span {
  int32_t batch_row;  // counted from the plan's first row
  int32_t row;
  int32_t index;
  int32_t first_segment;
  int32_t end_segment;
  int32_t end_column;

  LC_DEVICE Span(const Plan& plan, int32_t columns)
      : batch_row(static_cast<int32_t>(blockIdx.x / static_cast<unsigned>(plan.spans))),
        row(plan.first_row + batch_row),
        index(block_index() - batch_row * plan.spans),
        first_segment(index * plan.segments_per_span),
        end_segment(lesser(first_segment + plan.segments_per_span, plan.segments)),
        end_column(lesser(end_segment * kSegmentColumns, columns)) {}

  LC_DEVICE int32_t segment_end(int32_t segment) const {
    return lesser((segment + 1) * kSegmentColumns, end_column);
  }
};

}  // namespace logitcheck::cuda
