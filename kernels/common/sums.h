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
  F mass = F(0.0f);    // sum of w
  F moment = F(0.0f);  // sum of w * (x - shift)

  LC_INLINE void add(F weight, F offset) {
    mass = mass + weight;
    add_moment(weight, offset);
  }

  // The clamp keeps a masked column's 0 * -inf out. A NaN still reaches the sums through its weight.
  LC_INLINE void add_moment(F weight, F offset) {
    moment = multiply_add(weight, at_least(offset, F(-FLT_MAX)), moment);
  }

  LC_INLINE void add_column(F x, const Frame& frame) {
    const F offset = x - F(frame.shift);
    add(power_of_two(offset * F(frame.slope)), offset);
  }

  LC_INLINE void operator+=(const Sums& other) {
    mass = mass + other.mass;
    moment = moment + other.moment;
  }
};

// A column's gap u is its log-weight under q minus that under p, and g(u) = e^u - 1 - u.
constexpr float kSeriesLimit = 1.0f;

// Times a larger gap, even a weight that underflowed would count.
constexpr float kLargestTrustedGap = 1e15f;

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

  LC_INLINE PairFrame(float p_max, float q_max, float p_factor, float q_factor, float q_over_p)
      : p(p_max, p_factor),
        q(q_max, q_factor),
        factor(p_factor),
        ratio(q_over_p),
        pivot(multiply_add(q_max, q_over_p, -p_max) * p_factor) {}

  // Beyond this, b - a rounds more coarsely than each side's distance from its own max.
  LC_INLINE bool has_small_pivot() const { return magnitude(pivot) <= 8.0f; }

  // For a small pivot. b - a comes first because it is exact when the sides nearly agree.
  template <class F>
  LC_INLINE F close_gap(F a, F b) const {
    return multiply_add(multiply_add(b, F(ratio), -a), F(factor), F(-pivot));
  }

  // For any columns. The result is finite, or NaN where float32 cannot be trusted.
  template <class F>
  LC_INLINE F any_gap(F a, F b) const {
    const F p_offset = a - F(p.shift);
    const F gap =
        has_small_pivot() ? close_gap(a, b) : multiply_add(b - F(q.shift), F(ratio), -p_offset) * F(factor);
    const F trusted = select(gap < F(-kLargestTrustedGap), F(kNaN), gap);
    // Where p has no mass even in float64, any gap outside the series' range leaves just q's weight.
    return select(p_offset * F(p.slope) < F(-2000.0f), F(2 * kSeriesLimit), trusted);
  }
};

template <class F>
struct PairSums {
  Sums<F> p;
  Sums<F> q;
  F gap = F(0.0f);     // sum of p's w * u; NaN asks for these columns to be redone in float64
  F excess = F(0.0f);  // sum of p's w * g(u)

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
      p.add_moment(weight, p_offset);
      q.add_moment(multiply_add(weighted_gap, growth, weight + weighted_gap), b - F(frame.q.shift));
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
  }
};

// A side holds NaN or +inf, so that no amount of care would give a KL.
LC_INLINE bool is_spoiled(const PairSums<float>& sums) { return !(sums.p.mass + sums.q.mass >= 0); }

// False where the columns must be redone one by one in float64.
LC_INLINE bool can_trust(const PairSums<float>& sums) {
  return magnitude(sums.gap) < kInfinity || is_spoiled(sums);
}

// Rounding errors scale with the excess. An outlier at the pivot makes that far larger than the KL: then
// the columns must be summed in smaller groups, each with its own pivot, and merged in float64.
LC_INLINE bool is_well_pivoted(const PairSums<float>& sums) {
  constexpr float kLargestShareOfPivot = 15.0f / 16;
  if (is_spoiled(sums) || sums.p.mass == 0) return true;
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
  const float step = frame.any_gap(old_p_max, old_q_max);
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
