// The masses of a segment's ranges. The scan notes the mass of each group of 8 columns. Afterwards half a
// warp adds up a range's groups, and reads again the few columns at its ends that share a group with another.
#pragma once

#include "cuda/reduce.cuh"
#include "cuda/span.cuh"
#include "cuda/tiles.cuh"

namespace logitcheck::cuda {

// Lives in shared memory. Tile's groups must be 8 neighbouring columns.
template <class Tile>
class RangeMasses {
 public:
  // `place` counts this thread's groups from the segment's start.
  LC_DEVICE void note_mass(int place, float mass) { masses_[place * kThreads + thread_index()] = mass; }
  LC_DEVICE void note_max(int place, float max) { maxima_[place / kGroupsPerTile][thread_index()] = max; }

  // Restates this thread's first `places` groups. A barrier must pass before write().
  LC_DEVICE void rebase(int places, const Frame& frame) {
#pragma unroll
    for (int first = 0; first < kPlaces; first += kGroupsPerTile) {
      if (first >= places) break;
      const float weight =
          power_of_two((maxima_[first / kGroupsPerTile][thread_index()] - frame.shift) * frame.slope);
#pragma unroll
      for (int i = first; i < first + kGroupsPerTile; ++i) masses_[i * kThreads + thread_index()] *= weight;
    }
  }

  // All threads call this, with the segment's max. A barrier must pass before the next note.
  LC_DEVICE void write(const ScanStep& step, const Span& span, const Row& row, int32_t segment, float max,
                       float factor) const {
    const Logits& logits = step.side.logits;
    const Ranges& ranges = step.query.ranges;
    const int32_t start = segment * kSegmentColumns;
    const int32_t columns = lesser(row.columns - start, int{kSegmentColumns});
    const int32_t first_id = logits.column_offset + start;
    const int lane = thread_index() % kLanes;
    const auto edge = [&](int32_t range) {
      return lesser(greater(ranges.edge(lesser(range, ranges.count())) - first_id, 0), columns);
    };
    const auto value_at = [&](int32_t column) {
      const float x = ColumnReader{}.read(row, start + column);
      return logits.transform.is_capped() ? logits.transform.softcap()(x) : x;
    };
#pragma unroll 1
    for (int32_t range = ranges.at_or_before(first_id) + thread_index() / kLanes;;
         range += kThreads / kLanes) {
      const int32_t begin = edge(range);
      const int32_t end = edge(range + 1);
      if (__all_sync(kAllLanes, begin == columns)) return;
      const int32_t inner_begin = lesser((begin + kGroupSize - 1) & -kGroupSize, end);
      const int32_t inner_end = greater(end & -kGroupSize, inner_begin);
      Sums<float> sums;
      const int32_t column = lane < kGroupSize ? begin + lane : inner_end + lane - kGroupSize;
      if (column < (lane < kGroupSize ? inner_begin : end))
        sums.add_column(value_at(column), Frame(max, factor));
      const float* last = masses_ + (inner_end >> 3);
#pragma unroll 1
      for (const float* group = masses_ + (inner_begin >> 3) + lane; group < last; group += kLanes)
        sums.mass += *group;
      RangeMass result{max, warp_sum<kLanes>(sums.mass)};

      const bool is_faint = result.mass < kLeastRangeMass && begin < end && max > -kInfinity;
      if (__any_sync(kAllLanes, is_faint)) {
        const RangeMass own =
            weigh_again(logits, row, start + begin, start + (is_faint ? end : begin), factor);
        if (is_faint) result = own;
      }
      if (lane == 0 && begin < end) step.ranges.at(span.batch_row(), segment)[range] = result;
    }
  }

 private:
  static constexpr int kLanes = 2 * kGroupSize;
  static constexpr int kGroupsPerTile = Tile::kSize / kGroupSize;
  static constexpr int kPlaces = kSegmentColumns / (kThreads * kGroupSize);

  // From the columns' own max. All lanes of the warp must call.
  static LC_DEVICE RangeMass weigh_again(const Logits& logits, const Row& row, int32_t begin, int32_t end,
                                         float factor) {
    float max = -kInfinity;
    Sums<float> sums;
#pragma unroll 1
    for (int32_t first = (begin & -kGroupSize) + thread_index() % kLanes * kGroupSize; first < end;
         first += kLanes * kGroupSize) {
      FloatTile<1> tile;
      tile.load(row, first - FloatTile<1>::column(0, 0));
      tile.decode(row);
      if (tile.max() == -kInfinity) continue;
      if (first < begin || first + kGroupSize > end) {
#pragma unroll
        for (int i = 0; i < kGroupSize; ++i)
          tile.set(i, first + i >= begin && first + i < end ? tile[i] : -kInfinity);
      }
      tile.cap(logits.transform);
      const float new_max = fmaxf(max, tile.max());
      const Frame frame(new_max, factor);
      logitcheck::rebase(sums, max, frame);
      max = new_max;
#pragma unroll
      for (int i = 0; i < kGroupSize; ++i) sums.add_column(tile[i], frame);
    }
    const float joint_max = warp_max<kLanes>(max);
    logitcheck::rebase(sums, max, Frame(joint_max, factor));
    return {joint_max, warp_sum<kLanes>(sums.mass)};
  }

  float masses_[kPlaces * kThreads];
  float maxima_[kPlaces / kGroupsPerTile][kThreads];
};

template <class Tile>
LC_DEVICE RangeMasses<Tile>& range_masses() {
  __shared__ RangeMasses<Tile> masses;
  return masses;
}

}  // namespace logitcheck::cuda
