// Equal ranges of ids, whose masses a scan can take on its way. Fingerprints are made of them.
#pragma once

#include "common/records.h"

namespace logitcheck {

constexpr int32_t kMostRanges = 128;

// Range i holds the ids from vocab_size * i / count, rounded down. Stored fingerprints depend on this rule.
class Ranges {
 public:
  Ranges() = default;
  Ranges(int32_t count, int32_t vocab_size)
      : count_(count),
        width_(count == 0 ? 0 : vocab_size / count),
        surplus_(count == 0 ? 0 : vocab_size % count * ceil_div(1 << kFractionBits, count)),
        per_id_(static_cast<float>(count) / static_cast<float>(vocab_size)) {}

  LC_INLINE int32_t count() const { return count_; }

  // For an index up to count(). Fixed point is exact for so few ranges, and a GPU divides slowly.
  LC_INLINE int32_t edge(int32_t index) const { return index * width_ + (index * surplus_ >> kFractionBits); }

  // The range that holds an id, or one of the two before it.
  LC_INLINE int32_t at_or_before(int32_t id) const {
    return static_cast<int32_t>(static_cast<float>(id) * per_id_ * 0.9999f);
  }

 private:
  static constexpr int kFractionBits = 22;
  int32_t count_ = 0;
  int32_t width_ = 0;
  int32_t surplus_ = 0;
  float per_id_ = 0;
};

// A Record of some of a range's columns, in one word. `max` may lie above them all.
struct alignas(8) RangeMass {
  float max = -kInfinity;
  float mass = 0;

  LC_INLINE Record record() const { return mass == 0 ? Record{} : Record{max, mass}; }
  LC_INLINE static RangeMass of(const Record& record) {
    return {static_cast<float>(record.max), static_cast<float>(record.mass)};
  }
};

// A range's columns are first weighed from their neighbours' max. Below this mass some may have underflowed,
// and they are weighed again from their own.
constexpr float kLeastRangeMass = 0x1p-80f;

}  // namespace logitcheck
