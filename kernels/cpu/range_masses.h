// The masses of the ranges that a segment touches, from the weights that the scan computes anyway.
#pragma once

#include "common/steps.h"
#include "cpu/simd.h"

namespace logitcheck::cpu {

class RangeMasses {
 public:
  RangeMasses(const Simd& simd, const ScanStep& step) : simd_(simd), step_(step) {}

  // Where the scan should leave a tile's weights; null if there are no ranges.
  float* weights() { return step_.plan.ranges > 0 ? weights_ : nullptr; }

  // Takes a segment's tiles in column order, once they have been weighed from `max`.
  void add(const Tile& tile, int32_t batch_row, int32_t start, float max, float factor) {
    const Ranges& ranges = step_.query.ranges;
    const int32_t first_id = step_.side.logits.column_offset + start;
    RangeMass* out = step_.ranges.at(batch_row, start / kSegmentColumns);
    for (int32_t range = ranges.at_or_before(first_id); range < ranges.count(); ++range) {
      const int32_t begin = greater(ranges.edge(range) - first_id, 0);
      const int32_t end = lesser(ranges.edge(range + 1) - first_id, tile.columns);
      if (begin >= tile.columns) break;
      if (begin >= end) continue;
      Record record{max, simd_.sum_of(weights_ + begin, end - begin)};
      if (record.mass < kLeastRangeMass)
        record = tile.max == -kInfinity ? Record{} : weigh_again(tile, begin, end, factor);
      const bool has_begun = ranges.edge(range) < first_id && start % kSegmentColumns != 0;
      if (has_begun) record.merge(out[range].record(), factor);
      out[range] = RangeMass::of(record);
    }
  }

 private:
  Record weigh_again(const Tile& tile, int begin, int end, float factor) const {
    Tile part;
    simd_.read({reinterpret_cast<const char*>(tile.values + begin), DType::kFloat32, end - begin, 1}, 0,
               part);
    return part.max == -kInfinity ? Record{}
                                  : Record::of(part.max, simd_.sums(part, Frame(part.max, factor), nullptr));
  }

  alignas(64) float weights_[kTileColumns + kTileStep];
  const Simd& simd_;
  const ScanStep& step_;
};

}  // namespace logitcheck::cpu
