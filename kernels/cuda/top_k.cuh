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
    float& held = of_segment[segment_of(start - span.start())][thread_index()];
    held = fmaxf(held, max);
  }

  LC_DEVICE float operator[](int segment) const { return of_segment[segment][thread_index()]; }
};

// The same for both sides of a pair.
template <class Tile, bool = Tile::kIsPacked>
struct PairMaxima {
  GroupMaxima sides[2];

  LC_DEVICE void clear() {
    sides[0].clear();
    sides[1].clear();
  }

  LC_DEVICE void note(const Span& span, int32_t start, float p_max, float q_max) {
    sides[0].note(span, start, p_max);
    sides[1].note(span, start, q_max);
  }

  LC_DEVICE const GroupMaxima& side(int index) const { return sides[index]; }
};

// Two 16-bit maxima share a word. In floats they would take so much memory that an A100 held a block less.
template <class Tile>
struct PairMaxima<Tile, true> {
  using Format = typename Tile::WordFormat;

  struct Side {
    const PairMaxima& both;
    int half;

    LC_DEVICE float operator[](int segment) const {
      return Format::unpack(both.of_segment[segment][thread_index()], half);
    }
  };

  uint32_t of_segment[kSpanSegments][kThreads];

  LC_DEVICE void clear() {
#pragma unroll
    for (auto& threads : of_segment) threads[thread_index()] = Format::kMaskedWord;
  }

  LC_DEVICE void note(const Span& span, int32_t start, float p_max, float q_max) {
    uint32_t& held = of_segment[segment_of(start - span.start())][thread_index()];
    held = Format::max(held, Format::pack(p_max, q_max));
  }

  LC_DEVICE Side side(int index) const { return {*this, index}; }
};

// Only the kernels that call this have one.
template <class Maxima = GroupMaxima>
LC_DEVICE Maxima& group_maxima() {
  __shared__ Maxima maxima;
  return maxima;
}

// Lives in shared memory, and serves one side after the other. Every method is collective.
class TopK {
 public:
  // Writes the span's list. Tile is the type that the scan used, which decides the groups' columns.
  template <class Tile, class Maxima>
  LC_DEVICE void write(const Maxima& maxima, const Span& span, const SideScan& side, int k) {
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
  template <class Maxima>
  LC_DEVICE Key list_groups(const Maxima& maxima, int k) {
    const auto key_of = [&](int segment) {
      return make_key(maxima[segment], segment * kThreads + thread_index());
    };
    if (thread_index() == 0) group_count_ = 0;
    Candidates best(candidates_, k);
    int own_best = 0;
    float own_max = maxima[0];
#pragma unroll
    for (int segment = 1; segment < kSpanSegments; ++segment) {
      if (maxima[segment] > own_max) own_best = segment;
      own_max = fmaxf(own_max, maxima[segment]);
    }
    best.raise_threshold(key_of(own_best));
    const float floor = key_value(best.threshold());
    uint32_t contenders = 0;
#pragma unroll
    for (int segment = 0; segment < kSpanSegments; ++segment) {
      if (maxima[segment] >= floor) contenders |= 1U << segment;
    }
    best.offer(contenders, key_of);
    const Key last = best.finish();

    // Within a segment the groups' columns interleave, so an equal max may still hold a lower id.
    const Key last_tie = make_key(key_value(last), key_id(last) | (kThreads - 1));
    for (; contenders != 0; contenders &= contenders - 1) {
      const Key key = key_of(__ffs(static_cast<int>(contenders)) - 1);
      if (key >= last_tie) groups_[atomicAdd(&group_count_, 1)] = static_cast<uint16_t>(key_id(key));
    }
    return last;
  }

  Candidates::Storage candidates_;
  uint16_t groups_[kLargestScanK + kThreads];
  int group_count_;
};

}  // namespace logitcheck::cuda
