// A span's exact top-k, at almost no cost to the scan. A group is one thread's columns of one segment, and
// the scan only notes each group's max. The best k columns lie in the best k groups, or in one that ties
// with the last of them, so just those are read again: for k = 20, under 1% of a row of 150000.
#pragma once

#include "cuda/candidates.cuh"
#include "cuda/span.cuh"
#include "cuda/tiles.cuh"

namespace logitcheck::cuda {

// The most segments in any span, since a pair's scan notes maxima even without a k. It bounds their shared
// memory, and still holds the common vocabularies in one span.
constexpr int kSpanSegments = 10;

// Lives in shared memory. Each thread touches only its own groups, so it needs no barriers.
struct GroupMaxima {
  float of_segment[kSpanSegments][kThreads];

  LC_DEVICE void clear() {
#pragma unroll
    for (auto& threads : of_segment) threads[thread_index()] = -kInfinity;
  }

  LC_DEVICE void note(const Span& span, int32_t start, float max) {
    float& held = of_segment[static_cast<unsigned>(start - span.start()) / kSegmentColumns][thread_index()];
    held = fmaxf(held, max);
  }

  LC_DEVICE float operator[](int segment) const { return of_segment[segment][thread_index()]; }
  LC_DEVICE Key key(int segment) const {
    return make_key((*this)[segment], segment * kThreads + thread_index());
  }
};

// Each kSide has its own.
template <int kSide>
LC_DEVICE GroupMaxima& group_maxima() {
  __shared__ GroupMaxima maxima;
  return maxima;
}

// Lives in shared memory, and serves one side after the other. Every method is collective.
class TopK {
 public:
  // Writes the span's list. Tile is the type that the scan used, which decides the groups' columns.
  template <class Tile>
  LC_DEVICE void write(const GroupMaxima& maxima, const Span& span, const SideScan& side, int k) {
    using Vector = typename Tile::OneVector;
    constexpr int kVectorsPerGroup = kSegmentColumns / Vector::kColumns;
    const Matrix& values = side.logits.values;
    const Row row = Tile::row_at(values.row(span.row()).data, values, span.row());
    const Key last_group = list_groups(maxima, k);
    const int32_t first_id = side.logits.column_offset;
    // Among ties with the last group's max, later segments lose. Among masks, all but the first k columns do.
    const bool is_mask = key_value(last_group) == -kInfinity;
    const int32_t losing_id =
        first_id + span.start() + (is_mask ? k : (key_id(last_group) / kThreads + 1) * kSegmentColumns);
    Candidates best(candidates_, k, make_key(key_value(last_group), losing_id));

    // Low columns go first, because they win ties.
    const unsigned groups = group_count_;
    for (unsigned done = 0; done < groups * kVectorsPerGroup; done += kThreads) {
      const unsigned item = done + thread_index();
      const int group = groups_[item % groups];
      const auto place = static_cast<int>(item / groups);
      const int32_t column = span.start() + group / kThreads * kSegmentColumns + place * Vector::kColumns +
                             group % kThreads * Vector::kSize;
      const int32_t start = (place < kVectorsPerGroup ? column : row.columns) - Vector::column(0, 0);
      Vector vector;
      vector.load(row, start);
      vector.decode(row);
      best.offer_tile(vector, first_id + start, first_id + row.columns);
    }
    best.write(side.keys.at(span.batch_row(), span.index()));
  }

 private:
  // Lists the groups to read again, which are visible after the next barrier. Returns the k-th best.
  LC_DEVICE Key list_groups(const GroupMaxima& maxima, int k) {
    if (thread_index() == 0) group_count_ = 0;
    Candidates best(candidates_, k);
    int own_best = 0;
    float own_max = maxima[0];
#pragma unroll
    for (int segment = 1; segment < kSpanSegments; ++segment) {
      if (maxima[segment] > own_max) own_best = segment;
      own_max = fmaxf(own_max, maxima[segment]);
    }
    best.raise_threshold(maxima.key(own_best));
    const float floor = key_value(best.threshold());
    uint32_t contenders = 0;
#pragma unroll
    for (int segment = 0; segment < kSpanSegments; ++segment) {
      if (maxima[segment] >= floor) contenders |= 1U << segment;
    }
    best.offer(contenders, [&](int segment) { return maxima.key(segment); });
    const Key last = best.finish();

    // Within a segment the groups' columns interleave, so an equal max may still hold a lower id.
    const Key last_tie = make_key(key_value(last), key_id(last) | (kThreads - 1));
    for (; contenders != 0; contenders &= contenders - 1) {
      const Key key = maxima.key(__ffs(static_cast<int>(contenders)) - 1);
      if (key >= last_tie) groups_[atomicAdd(&group_count_, 1)] = static_cast<uint16_t>(key_id(key));
    }
    return last;
  }

  Candidates::Storage candidates_;
  uint16_t groups_[kLargestScanK + kThreads];
  int group_count_;
};

}  // namespace logitcheck::cuda
