// Records: what a scan knows about some columns of a row, in float64, and how they merge.
// The same merge folds tiles, segments, shards, ranks and slices of an LM head.
#pragma once

#include "common/sums.h"

namespace logitcheck {

struct Record {
  double max = -kInfinity;  // of the capped values; apart from the mass, so huge rows stay accurate
  double mass = 0;          // sum of w = exp((x - max) * factor); NaN for a row with NaN or +inf
  double moment = 0;        // sum of w * (x - max)
  int64_t above = 0;        // logits larger than the target's

  LC_INLINE static Record of(float max, const Sums<float>& sums) { return {max, sums.mass, sums.moment}; }

  LC_INLINE static Record of_column(float x) {
    if (x == -kInfinity) return {};
    return {x, x < kInfinity ? 1 : kNaN};
  }

  // 0 when both are -inf.
  LC_INLINE double offset_from(double new_max) const { return max == new_max ? 0 : max - new_max; }

  // Restates the sums relative to a max that is no smaller. Returns the weight that they got.
  LC_INLINE double rebase(double new_max, double factor) {
    const double offset = offset_from(new_max);
    const double weight = offset == 0 ? 1 : exp(offset * factor);
    moment = weight == 0 ? 0 : weight * (moment + mass * offset);
    mass *= weight;
    max = new_max;
    return weight;
  }

  // Both must have the same max.
  LC_INLINE Record operator+(const Record& other) const {
    return {max, mass + other.mass, moment + other.moment, above + other.above};
  }

  LC_INLINE void merge(Record other, double factor) {
    const double joint_max = fmax(max, other.max);
    rebase(joint_max, factor);
    other.rebase(joint_max, factor);
    *this = *this + other;
  }
};

struct PairFactors {
  double p;
  double q;
};

// Holds q.mass = p.mass + gap + excess. excess is kept because that sum would round it away.
struct PairRecord {
  Record p;
  Record q;
  double gap = 0;
  double excess = 0;

  // Rounding broke the identity. Restore it from whichever of q.mass and excess is more exact.
  LC_INLINE static PairRecord of(float p_max, float q_max, const PairSums<float>& sums, double q_factor) {
    PairRecord record{Record::of(p_max, sums.p), Record::of(q_max, sums.q), sums.gap, sums.excess};
    if (sums.overhang != 0) {
      const double overhang = sums.overhang * (q_factor / kOverhangScale);
      record.gap += overhang;
      record.excess -= overhang;
    }
    if (record.is_close() && sums.q.mass == sums.q.mass) {
      record.q.mass = record.p.mass + (record.gap + record.excess);
    } else {
      record.excess = record.q.mass - record.p.mass - record.gap;
    }
    return record;
  }

  LC_INLINE static PairRecord of_column(float a, float b) {
    PairRecord record{Record::of_column(a), Record::of_column(b)};
    if (record.p.mass > record.q.mass) record.gap = -kInfinity;
    record.excess = record.q.mass - record.p.mass - record.gap;
    return record;
  }

  LC_INLINE bool is_close() const { return excess < 0.5 * p.mass; }

  LC_INLINE void rebase(double p_max, double q_max, PairFactors factors) {
    // Not a difference of two products: fused, that would be non-zero for equal inputs.
    const double q_offset = q.offset_from(q_max);
    const double step =
        ((factors.p == factors.q ? q_offset : q_offset * factors.q / factors.p) - p.offset_from(p_max)) *
        factors.p;
    const double weight = p.rebase(p_max, factors.p);
    q.rebase(q_max, factors.q);
    if (p.mass == 0) {
      gap = 0;
      excess = q.mass;
      return;
    }
    const double series = 0.5 + step * (1. / 6 + step * (1. / 24 + step * (1. / 120 + step * (1. / 720))));
    const double step_excess = step * step * series;
    const double close = p.mass * step_excess + weight * (excess + (step + step_excess) * (gap + excess));
    gap = weight * gap + p.mass * step;
    excess = fabs(step) < 0.01 ? close : q.mass - p.mass - gap;
  }

  // Both must have the same maxima.
  LC_INLINE PairRecord operator+(const PairRecord& other) const {
    return {p + other.p, q + other.q, gap + other.gap, excess + other.excess};
  }

  LC_INLINE void merge(PairRecord other, PairFactors factors) {
    const double p_max = fmax(p.max, other.p.max);
    const double q_max = fmax(q.max, other.q.max);
    rebase(p_max, q_max, factors);
    other.rebase(p_max, q_max, factors);
    *this = *this + other;
  }

  // KL(p || q) over the record's columns; NaN if either side has no finite mass.
  LC_INLINE double divergence() const {
    if (!(p.mass > 0 && q.mass > 0)) return kNaN;
    const double log_ratio = is_close() ? log1p((gap + excess) / p.mass) : log(q.mass / p.mass);
    const double kl = log_ratio - gap / p.mass;
    return kl < 0 ? 0 : kl;
  }
};

}  // namespace logitcheck
