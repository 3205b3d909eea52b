// Sampling filters. Each comes down to a floor: a row keeps the raw logits that reach it.
// Top-p narrows down its floor from histograms of mass. docs/numerics.md has the method.
#pragma once

#include "common/sums.h"
#include "common/tasks.h"

namespace logitcheck {

constexpr int kDigitBits = 8;
constexpr int kBins = 1 << kDigitBits;

// A depth is a float's bits, changed so that they rise as the value falls. `Bits` is unsigned.
template <class Bits>
LC_INLINE Bits depth_of(Bits bits) {
  return bits ^ ((bits >> 31) - 1) >> 1;
}

// One row's search. Bin i holds the depths from `first` + (i << shift), down to `last`.
struct FloorSearch {
  static constexpr int32_t kDone = -1;

  int64_t first = 0;
  int64_t last = 0;
  int64_t deepest = 0;  // what lies between `last` and this goes to one more bin
  int64_t wanted = 0;   // the mass from `first` on that reaches top-p; 0 until the total is known
  int32_t shift = kDone;
  float max = 0;  // raw, and of the whole vocabulary
};

// Weights are integers, so no order of addition and no sharding changes a sum.
struct MassHistogramTask {
  int32_t rows = 0;
  Logits logits;
  const FloorSearch* searches = nullptr;  // [rows]
  int64_t* masses = nullptr;              // [rows, kBins]; 0 where the search is done
};

// One row of that task.
struct Binning {
  // The weight of a row's max: the largest float below 2^31.
  static constexpr float kUnit = 0x1.fffffep30f;

  RowTransform transform;
  Frame frame;
  uint32_t first;
  uint32_t span;   // of the bins
  uint32_t reach;  // of all that counts
  int shift;
  uint32_t last_bin;

  LC_INLINE Binning(const Transform& of_rows, const FloorSearch& search, int32_t row)
      : transform(of_rows.of_row(row)),
        frame(transform.cap(search.max), transform.factor),
        first(static_cast<uint32_t>(search.first)),
        span(lesser(static_cast<uint32_t>(search.last - search.first),
                    UINT32_MAX >> (32 - kDigitBits - shift_of(search)))),
        reach(static_cast<uint32_t>(search.deepest - search.first)),
        shift(shift_of(search)),
        last_bin(lesser((span >> shift) + (reach > span), uint32_t{kBins - 1})) {}

  template <class F>
  LC_INLINE F weight(F capped) const {
    return power_of_two((capped - F(frame.shift)) * F(frame.slope)) * F(kUnit);
  }

 private:
  // So that no search, whatever it holds, names a bin that does not exist.
  LC_INLINE static int shift_of(const FloorSearch& search) {
    return lesser(greater(search.shift, 0), 32 - kDigitBits);
  }
};

// Starts each row's search from its best key or, with `masses`, takes it one step on.
struct FloorSearchTask {
  // Most nuclei end this near the max, and most columns lie further down, where they need no bin.
  static constexpr float kWindowNats = 11;

  int32_t rows = 0;
  Transform transform;
  double top_p = 1;
  bool keeps_exact = false;  // a token that has exactly top_p before it
  int32_t grain = 0;         // the low bits of a depth that tell none of the dtype's values apart
  bool has_window = false;   // the first step bins only what is near the max
  Field<const Key> best_keys;
  const float* earlier_floors = nullptr;  // [rows], or null
  const FloorSearch* before = nullptr;    // [rows]
  const int64_t* masses = nullptr;        // [rows, kBins]
  FloorSearch* after = nullptr;           // [rows]
  float* floors = nullptr;                // [rows]; right once the search is done

  LC_INLINE void run(int32_t row) const {
    FloorSearch search = masses ? before[row] : start(row);
    if (masses && search.shift != FloorSearch::kDone) narrow(search, masses + int64_t{row} * kBins);
    after[row] = search;
    floors[row] = at_least(value_at(search.first | in_a_grain()), -kInfinity);
  }

 private:
  LC_INLINE int64_t in_a_grain() const { return (int64_t{1} << grain) - 1; }

  // Of the last value that a floor keeps, which for 0 is -0.
  LC_INLINE static int64_t depth_down_to(float floor) {
    return depth_of(floor == 0 ? 0x80000000U : bit_cast<uint32_t>(floor));
  }

  LC_INLINE static float value_at(int64_t depth) {
    return bit_cast<float>(depth_of(static_cast<uint32_t>(depth)));
  }

  LC_INLINE FloorSearch start(int32_t row) const {
    FloorSearch search;
    search.max = key_value(*best_keys.at(row));
    search.first = search.last = search.deepest = depth_down_to(-kInfinity);
    if (!(magnitude(search.max) < kInfinity)) return search;
    search.first = depth_of(bit_cast<uint32_t>(search.max)) & ~in_a_grain();
    if (earlier_floors)
      search.deepest = greater(depth_down_to(at_least(earlier_floors[row], -kInfinity)), search.first);
    const RowTransform own = transform.of_row(row);
    const float slope = own.factor * (own.is_capped() ? own.softcap.inner_factor() * own.softcap.limit() : 1);
    const float bottom =
        has_window ? at_least(search.max - kWindowNats * reciprocal(slope), -kInfinity) : -kInfinity;
    search.last = lesser(search.deepest, depth_down_to(bottom) | in_a_grain());
    choose_shift(search);
    return search;
  }

  LC_INLINE void narrow(FloorSearch& search, const int64_t* own) const {
    if (search.wanted == 0) {
      int64_t total = 0;
      LC_UNROLL(1)
      for (int bin = 0; bin < kBins; ++bin) total += own[bin];
      const double share = static_cast<double>(total) * top_p;
      const auto whole = static_cast<int64_t>(share);
      search.wanted = greater(whole + (keeps_exact || static_cast<double>(whole) < share), int64_t{1});
    }
    int bin = 0;
    LC_UNROLL(1)
    for (; bin < kBins - 1 && own[bin] < search.wanted; ++bin) search.wanted -= own[bin];
    const int64_t from = search.first + (int64_t{bin} << search.shift);
    if (from <= search.last) search.deepest = lesser(search.last, from + (int64_t{1} << search.shift) - 1);
    search.first = lesser(from, search.deepest & ~in_a_grain());
    search.last = search.deepest;
    choose_shift(search);
    if (search.last - search.first <= in_a_grain()) search.shift = FloorSearch::kDone;
  }

  LC_INLINE void choose_shift(FloorSearch& search) const {
    search.shift = grain;
    LC_UNROLL(1)
    while ((search.last - search.first) >> search.shift >= kBins - (search.last < search.deepest))
      ++search.shift;
    const int64_t span = (search.last - search.first) | ((int64_t{1} << search.shift) - 1);
    search.last = lesser(search.deepest, search.first + span);
  }
};

}  // namespace logitcheck
