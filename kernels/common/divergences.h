// The Jensen-Shannon divergence and total variation, column by column, from a pair's record.
// Both are sums of q * f(p / q) with f >= 0, so nothing cancels between columns.
#pragma once

#include "common/softmax.h"

namespace logitcheck {

constexpr double kLn2 = 0.693147180559945309;

// Absolutely within 2^-22 between 1/2 and 2, and relatively elsewhere. x is a normal positive number.
LC_INLINE float binary_log(float x) {
#ifdef __CUDA_ARCH__
  float result;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
#else
  return log2f(x);
#endif
}

// A column's probabilities. Where p / q is beyond 2^64, q is raised to p / 2^64, which no result can tell.
template <class F>
struct Odds {
  F q;      // times OddsFrame::kScale
  F log;    // log2(p / q)
  F ratio;  // p / q
};

// How a row's capped values become odds.
class OddsFrame {
 public:
  static constexpr float kReach = 64;
  // Keeps the raised q of a p as small as 2^-92 above float32's underflow.
  static constexpr float kScale = 0x1p30f;

  LC_INLINE OddsFrame(const PairRecord& record, float p_factor, float q_factor)
      : p_(static_cast<float>(record.p.max), p_factor),
        q_(static_cast<float>(record.q.max), q_factor),
        ratio_(factor_ratio(p_factor, q_factor)),
        pivot_(multiply_add(q_.shift, -ratio_, p_.shift)) {
    const auto p_mass = static_cast<float>(record.p.mass);
    const auto q_mass = static_cast<float>(record.q.mass);
    const float growth = static_cast<float>(record.gap + record.excess) * reciprocal(p_mass);
    // For near-equal sides the masses agree to more digits than float32 has.
    const bool is_close = record.is_close() && magnitude(growth) < 0.5f;
    log_masses_ = log1pf(is_close ? growth : 0) * kLog2E + log2f(is_close ? 1 : q_mass / p_mass);
    const float p_level = 30 - log2f(p_mass);
    p_level_ = p_level - kReach;
    q_level_ = p_level - log_masses_;
    is_valid_ = p_mass > 0 && q_mass > 0;
  }

  LC_INLINE bool is_valid() const { return is_valid_; }

  // As in the pair scan: only then does a - b round no more coarsely than each side's distance from its max.
  LC_INLINE bool has_small_pivot() const {
    return magnitude(pivot_ * p_.slope) <= 8 * kLog2E && at_least(p_.shift, q_.shift) < 1e30f;
  }

  // kPlain promises a small pivot.
  template <bool kPlain, class F>
  LC_INLINE Odds<F> at(F a, F b) const {
    const F p_offset = a - F(p_.shift);
    const F q_offset = b - F(q_.shift);
    const F gap = kPlain || has_small_pivot() ? multiply_add(b, F(-ratio_), a) - F(pivot_)
                                              : multiply_add(q_offset, F(-ratio_), p_offset);
    // Where both sides are masked the gap is NaN, which becomes the bound, and q is 0.
    const F log = at_most(at_least(multiply_add(gap, F(p_.slope), F(log_masses_)), F(-kReach)), F(kReach));
    const F q_power = at_least(multiply_add(q_offset, F(q_.slope), F(q_level_)),
                               multiply_add(p_offset, F(p_.slope), F(p_level_)));
    return {power_of_two(q_power), log, power_of_two(log)};
  }

 private:
  Frame p_;
  Frame q_;
  float ratio_;
  float pivot_;
  float log_masses_;  // log2 of q's mass over p's
  float p_level_;
  float q_level_;
  bool is_valid_;
};

// f, and the derivatives of q * f by p and by q, in the divergence's kUnit.
template <class F>
struct Terms {
  F value;
  F p_slope;
  F q_slope;
};

// beta KL(p || m) + (1 - beta) KL(q || m), where m = beta p + (1 - beta) q.
class JensenShannon {
 public:
  static constexpr double kUnit = kLn2;
  static constexpr double kLeastBeta = 1e-12;

  JensenShannon() = default;

  // beta is at most 1/2, so that m / q is at least 1/2. For a larger one, swap the sides.
  explicit JensenShannon(double beta) : beta_(static_cast<float>(beta)), rest_(static_cast<float>(1 - beta)) {
    // Power series in w = ln(p / q) of m / q and its logarithm L. Then f = beta w e^w - L m / q.
    double mixture[kTerms + 2] = {1, beta};
    double log[kTerms + 2] = {0, beta};
    double unit = 1;
    for (int n = 2; n < kTerms + 2; ++n) {
      mixture[n] = mixture[n - 1] / n;
      log[n] = mixture[n];
      for (int i = 1; i < n; ++i) log[n] -= i * log[i] * mixture[n - i] / n;
      double term = mixture[n - 1];
      for (int i = 1; i <= n; ++i) term -= log[i] * mixture[n - i];
      unit *= kLn2;
      series_[n - 2] = static_cast<float>(term * unit);
    }
  }

  // Whether m / q, where the series does not serve, is far enough from 1 for a plain logarithm.
  LC_INLINE bool is_plain() const { return beta_ >= 1.0f / 16; }

  template <bool kPlain, class F>
  LC_INLINE Terms<F> at(const Odds<F>& odds) const {
    const F share = odds.ratio * F(beta_);
    const F mixture = multiply_add(odds.ratio, F(beta_), F(rest_));
    F log = binary_log(mixture);
    if constexpr (!kPlain) {
      const F z = multiply_add(odds.ratio, F(beta_), F(-beta_));
      F small = multiply_add(z, F(kLog2E / 5), F(-kLog2E / 4));
      small = multiply_add(z, multiply_add(z, small, F(kLog2E / 3)), F(-kLog2E / 2));
      log = select(magnitude(z) < F(1.0f / 16), z * multiply_add(z, small, F(kLog2E)), log);
    }
    F series = F(series_[kTerms - 1]);
    LC_UNROLL(kTerms)
    for (int i = kTerms - 2; i >= 0; --i) series = multiply_add(odds.log, series, F(series_[i]));
    const F p_log = odds.log - log;
    const F q_slope = log * F(-rest_);
    return {select(magnitude(odds.log) < F(kSeriesReach), odds.log * odds.log * series,
                   multiply_add(share, p_log, q_slope)),
            p_log * F(beta_), q_slope};
  }

 private:
  static constexpr int kTerms = 6;
  static constexpr float kSeriesReach = 0.72f;  // half a nat

  float beta_ = 0;
  float rest_ = 1;
  float series_[kTerms] = {};
};

// Half the sum of abs(p - q).
struct TotalVariation {
  static constexpr double kUnit = 0.5;

  LC_INLINE bool is_plain() const { return true; }

  template <bool kPlain, class F>
  LC_INLINE Terms<F> at(const Odds<F>& odds) const {
    constexpr auto kFirst = static_cast<float>(kLn2);
    constexpr float kSecond = kFirst * kFirst / 2;
    constexpr float kThird = kSecond * kFirst / 3;
    const F w = odds.log;
    const F series = multiply_add(w, multiply_add(w, F(kThird * kFirst / 4), F(kThird)), F(kSecond));
    const F growth =
        select(magnitude(w) < F(0.25f), w * multiply_add(w, series, F(kFirst)), odds.ratio - F(1.0f));
    const F sign = select(w == F(0.0f), w, with_sign_of(F(1.0f), w));
    return {magnitude(growth), sign, -sign};
  }
};

// The total variation, unless `is_jensen_shannon`.
struct Divergence {
  bool is_jensen_shannon = false;
  JensenShannon jensen_shannon;
};

template <class F>
struct DivergenceSums {
  F value = F(0.0f);
  F q_mean = F(0.0f);  // of q's slopes under q. That of p's under p is the value less this

  LC_INLINE DivergenceSums operator+(const DivergenceSums& other) const {
    return {value + other.value, q_mean + other.q_mean};
  }
};

// Some columns of both sides, with the records of the whole vocabulary.
struct PairPass {
  int32_t rows = 0;
  Logits p;
  Logits q;
  Field<const PairRecord> records;

  LC_INLINE OddsFrame odds_frame(int32_t row) const {
    return {*records.at(row), p.transform.of_row(row).factor, q.transform.of_row(row).factor};
  }
};

// The second read. The sums of a row's parts add up.
struct DivergenceTask {
  PairPass pair;
  Divergence divergence;
  DivergenceSums<double>* sums = nullptr;  // [rows]
};

// One row of that task.
template <class Formula>
class DivergenceRow {
 public:
  LC_INLINE DivergenceRow(const PairPass& pair, const Formula& formula, int32_t row)
      : frame_(pair.odds_frame(row)), formula_(formula) {}

  LC_INLINE bool is_plain() const { return frame_.has_small_pivot() && formula_.is_plain(); }

  template <bool kPlain, class F>
  LC_INLINE void add(F a, F b, DivergenceSums<F>& sums) const {
    const Odds<F> odds = frame_.at<kPlain>(a, b);
    const Terms<F> terms = formula_.template at<kPlain>(odds);
    sums = {multiply_add(odds.q, terms.value, sums.value), multiply_add(odds.q, terms.q_slope, sums.q_mean)};
  }

  LC_INLINE DivergenceSums<double> finish(const DivergenceSums<double>& sums) const {
    const double unit = frame_.is_valid() ? Formula::kUnit / OddsFrame::kScale : kNaN;
    return {sums.value * unit, sums.q_mean * unit};
  }

 private:
  OddsFrame frame_;
  Formula formula_;
};

}  // namespace logitcheck
