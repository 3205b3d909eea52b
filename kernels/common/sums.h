// The float32 arithmetic that every column goes through. docs/numerics.md derives it.
#pragma once

#include "common/portable.h"

namespace logitcheck {

// How one side's columns become weights: w = exp((x - shift) * factor).
struct Frame {
  float shift;
  float slope;  // factor * log2(e)

  // While every column so far is -inf, any finite shift does; -inf would give -inf - -inf.
  LC_INLINE Frame(float max, float factor) : shift(max == -kInfinity ? 0 : max), slope(factor * kLog2E) {}
};

template <class F>
struct Sums {
  // Unlike 0, -0 leaves every value as it is, so the compiler drops the first addition.
  F mass = F(-0.0f);    // sum of w
  F moment = F(-0.0f);  // sum of w * (x - shift)

  // The clamp keeps a masked column's 0 * -inf out. A NaN still reaches the sums through its weight.
  template <bool kMayBeMasked = true>
  LC_INLINE void add_moment(F weight, F offset) {
    moment = multiply_add(weight, kMayBeMasked ? at_least(offset, F(-FLT_MAX)) : offset, moment);
  }

  // Returns the column's weight.
  template <bool kMayBeMasked = true>
  LC_INLINE F add_column(F x, const Frame& frame) {
    const F offset = x - F(frame.shift);
    const F weight = power_of_two(offset * F(frame.slope));
    mass = mass + weight;
    add_moment<kMayBeMasked>(weight, offset);
    return weight;
  }

  LC_INLINE void operator+=(const Sums& other) {
    mass = mass + other.mass;
    moment = moment + other.moment;
  }
};

// A column's gap u is its log-weight under q minus that under p, and g(u) = e^u - 1 - u.
constexpr float kSeriesLimit = 1.0f;

// Gaps are cut off at minus this. Times a larger one, even a weight that underflowed would count.
constexpr float kLargestGap = 1e15f;

// What is cut off is summed apart, as q's logits times this, so that a segment of masks fits in float32.
constexpr float kOverhangScale = 0x1p-16f;

// With more nats to a logit than this, an overhang that underflows would count.
constexpr float kLargestOverhangFactor = 0x1p40f;

// Below 2 to this power, a weight is 0 even in float64.
constexpr float kNoWeight = -1075.0f;

// g(u) / u^2, to a relative 1.1e-7 for |u| < kSeriesLimit.
template <class F>
LC_INLINE F excess_ratio(F u) {
  F series = multiply_add(u, F(2.49608111e-05f), F(0.000203254836f));
  series = multiply_add(u, series, F(0.00138913351f));
  series = multiply_add(u, series, F(0.00833093002f));
  series = multiply_add(u, series, F(0.0416665152f));
  series = multiply_add(u, series, F(0.166666955f));
  return multiply_add(u, series, F(0.5f));
}

LC_INLINE float factor_ratio(float p_factor, float q_factor) {
  return p_factor == q_factor ? 1 : q_factor / p_factor;
}

struct PairFrame {
  Frame p;
  Frame q;
  float factor;  // p's
  float ratio;   // q's factor over p's: exactly 1 for equal transforms
  float pivot;   // the difference of the maxima, in nats
  // Whether the pivot is small. Beyond that, b - a rounds more coarsely than each side's distance from its
  // own max. The test of the shifts keeps that distance finite for every finite column.
  bool has_small_pivot;

  LC_INLINE PairFrame(float p_max, float q_max, float p_factor, float q_factor, float q_over_p)
      : p(p_max, p_factor),
        q(q_max, q_factor),
        factor(p_factor),
        ratio(q_over_p),
        pivot(multiply_add(q_max, q_over_p, -p_max) * p_factor),
        has_small_pivot((magnitude(pivot) <= 8.0f) & (at_least(p.shift, q.shift) < 1e30f)) {}

  // For a small pivot. b - a comes first because it is exact when the sides nearly agree.
  template <class F>
  LC_INLINE F close_gap(F a, F b) const {
    return multiply_add(multiply_add(b, F(ratio), -a), F(factor), F(-pivot));
  }

  // For any columns. The result may be -inf.
  template <class F>
  LC_INLINE F any_gap(F a, F b) const {
    // Without a branch: for a small pivot this is close_gap().
    const F p_part = a - F(has_small_pivot ? 0 : p.shift);
    const F q_part = b - F(has_small_pivot ? 0 : q.shift);
    const F gap =
        multiply_add(multiply_add(q_part, F(ratio), -p_part), F(factor), F(has_small_pivot ? -pivot : 0));
    // Where p has no mass even in float64, any gap outside the series' range leaves just q's weight.
    return select((a - F(p.shift)) * F(p.slope) < F(kNoWeight), F(2 * kSeriesLimit), gap);
  }
};

// A column's weight times the part of its gap below -kLargestGap, which only q's logit can cause.
class Overhang {
 public:
  LC_INLINE explicit Overhang(const PairFrame& frame)
      : p_(frame.p),
        edge_(multiply_add(kLargestGap * kOverhangScale, reciprocal(frame.factor * frame.ratio),
                           -frame.q.shift * kOverhangScale)) {}

  // With a `mass` and an `earlier` overhang, it restates sums that were taken from the maxima a and b.
  template <class F>
  LC_INLINE F of(F a, F b, F mass = F(1.0f), F earlier = F(-0.0f)) const {
    const F beyond = at_most(multiply_add(b, F(kOverhangScale), F(edge_)), F(0.0f));
    // The weight is applied as two square roots, which reach twice as far down. -inf must not meet a 0.
    const F half_power = (a - F(p_.shift)) * F(p_.slope / 2);
    const F root = power_of_two(at_least(half_power, F(-125.0f)));
    return select(half_power < F(kNoWeight / 2), F(0.0f), (mass * beyond + earlier) * root) * root;
  }

  // What to add to a sum of these: 0, or NaN where it cannot be trusted.
  LC_INLINE static float doubt(const PairFrame& frame) {
    return frame.factor * frame.ratio <= kLargestOverhangFactor ? 0 : kNaN;
  }

 private:
  Frame p_;
  float edge_;
};

template <class F>
struct PairSums {
  Sums<F> p;
  Sums<F> q;
  F gap = F(-0.0f);     // sum of p's w * u, with u cut off at -kLargestGap
  F excess = F(-0.0f);  // sum of p's w * g(u), likewise
  F overhang =
      F(-0.0f);  // what the cut left out of the gap; NaN asks for these columns to be redone in float64

  // For |u| < kSeriesLimit: one exponential serves both sides. Leaves q.mass to finish_close().
  template <bool kEntropy>
  LC_INLINE void add_close(F a, F b, F u, const PairFrame& frame) {
    const F p_offset = a - F(frame.p.shift);
    const F weight = power_of_two(p_offset * F(frame.p.slope));
    const F weighted_gap = weight * u;
    const F growth = u * excess_ratio(u);
    p.mass = p.mass + weight;
    gap = gap + weighted_gap;
    excess = multiply_add(weighted_gap, growth, excess);
    if constexpr (kEntropy) {
      p.template add_moment<false>(weight, p_offset);
      q.template add_moment<false>(multiply_add(weighted_gap, growth, weight + weighted_gap),
                                   b - F(frame.q.shift));
    }
  }

  LC_INLINE void finish_close() { q.mass = p.mass + (gap + excess); }

  // The form of g is chosen per column, so that one outlier does not cost the others their accuracy.
  template <bool kEntropy>
  LC_INLINE void add_any(F a, F b, F u, const PairFrame& frame) {
    const F p_offset = a - F(frame.p.shift);
    const F q_offset = b - F(frame.q.shift);
    const F p_weight = power_of_two(p_offset * F(frame.p.slope));
    const F q_weight = power_of_two(q_offset * F(frame.q.slope));
    const F weighted_gap = p_weight * u;
    p.mass = p.mass + p_weight;
    q.mass = q.mass + q_weight;
    gap = gap + weighted_gap;
    excess = excess + select(magnitude(u) < F(kSeriesLimit), weighted_gap * (u * excess_ratio(u)),
                             q_weight - p_weight - weighted_gap);
    if constexpr (kEntropy) {
      p.add_moment(p_weight, p_offset);
      q.add_moment(q_weight, q_offset);
    }
  }

  LC_INLINE void operator+=(const PairSums& other) {
    p += other.p;
    q += other.q;
    gap = gap + other.gap;
    excess = excess + other.excess;
    overhang = overhang + other.overhang;
  }
};

// A side holds NaN or +inf, so that no amount of care would give a KL.
LC_INLINE bool is_spoiled(const PairSums<float>& sums) { return !(sums.p.mass + sums.q.mass >= 0); }

// False where the columns must be redone one by one in float64.
LC_INLINE bool can_trust(const PairSums<float>& sums) {
  return sums.overhang == sums.overhang || is_spoiled(sums);
}

// Rounding errors scale with the excess. An outlier at the pivot makes that far larger than the KL: then
// the columns must be summed in smaller groups, each with its own pivot, and merged in float64.
LC_INLINE bool is_well_pivoted(const PairSums<float>& sums) {
  constexpr float kLargestShareOfPivot = 15.0f / 16;
  if (is_spoiled(sums) || sums.p.mass == 0) return true;
  if (!can_trust(sums)) return false;
  const float mean_gap = sums.gap * reciprocal(sums.p.mass);
  if (magnitude(mean_gap) < kSeriesLimit) {
    return sums.gap * mean_gap * excess_ratio(mean_gap) <= kLargestShareOfPivot * sums.excess;
  }
  return logf(sums.q.mass * reciprocal(sums.p.mass)) - mean_gap > 0.05f * magnitude(mean_gap);
}

// Restates sums that were taken from old_max in a frame whose max is no smaller. Returns their weight.
LC_INLINE float rebase(Sums<float>& sums, float old_max, const Frame& frame) {
  const float offset = old_max - frame.shift;
  const float weight = power_of_two(offset * frame.slope);
  sums.mass *= weight;
  sums.moment *= weight;
  sums.add_moment(sums.mass, offset);
  return weight;
}

// Every earlier gap grows by the gap of the old maxima, and g(u + v) = g(v) + u(e^v - 1) + g(u)e^v.
LC_INLINE void rebase(PairSums<float>& sums, float old_p_max, float old_q_max, const PairFrame& frame) {
  float step = frame.any_gap(old_p_max, old_q_max);
  if (step < -kLargestGap || sums.overhang != 0) {
    sums.overhang =
        Overhang(frame).of(old_p_max, old_q_max, sums.p.mass, sums.overhang) + Overhang::doubt(frame);
    step = at_least(step, -kLargestGap);
  }
  const float weight = rebase(sums.p, old_p_max, frame.p);
  rebase(sums.q, old_q_max, frame.q);
  const float step_excess = step * step * excess_ratio(step);
  const float close =
      multiply_add(sums.p.mass, step_excess,
                   weight * multiply_add(step + step_excess, sums.gap + sums.excess, sums.excess));
  sums.gap = multiply_add(sums.p.mass, step, weight * sums.gap);
  sums.excess = magnitude(step) < kSeriesLimit ? close : sums.q.mass - sums.p.mass - sums.gap;
}

}  // namespace logitcheck
