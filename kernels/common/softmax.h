// Log-softmax and gradients, column by column, recomputed from a row's record.
#pragma once

#include "common/tasks.h"

namespace logitcheck {

// Every method takes capped values.
class Softmax {
 public:
  LC_INLINE Softmax(const Record& record, RowTransform transform)
      : transform_(transform),
        max_(static_cast<float>(record.max)),
        log_mass_(logf(static_cast<float>(record.mass))),
        entropy_(log_mass_ - transform.factor * static_cast<float>(record.moment) *
                                 reciprocal(static_cast<float>(record.mass))),
        cap_slope_(transform.is_capped()
                       ? transform.softcap.inner_factor() * reciprocal(transform.softcap.limit())
                       : 0) {}

  LC_INLINE const RowTransform& transform() const { return transform_; }
  LC_INLINE float entropy() const { return entropy_; }

  // May overflow to -inf, which is harmless where the probability is what counts.
  template <class F>
  LC_INLINE F logprob(F x) const {
    return multiply_add(x - F(max_), F(transform_.factor), F(-log_mass_));
  }

  // A finite logit gives at least `lowest`. Halves are subtracted, which cannot overflow.
  template <class F>
  LC_INLINE F finite_logprob(F x, float lowest) const {
    const F half_offset = multiply_add(x, F(0.5f), F(-0.5f * max_));
    const F value = multiply_add(half_offset, F(2 * transform_.factor), F(-log_mass_));
    return select(value < F(lowest), select(x == F(-kInfinity), x, F(lowest)), value);
  }

  // Carries a gradient back through the transform. Masks get exactly 0, and 0 stays 0 beside a NaN.
  // kCapped may be true without a softcap.
  template <bool kCapped, class F>
  LC_INLINE F to_input(F x, F gradient) const {
    F chained = gradient * F(transform_.factor);
    if (kCapped && transform_.is_capped()) {
      const F limit(transform_.softcap.limit());
      const F slope = (limit - x) * (limit + x) * F(cap_slope_);
      chained = select(gradient == F(0.0f), gradient, chained * slope);
    }
    return select(x == F(-kInfinity), F(0.0f), chained);
  }

 private:
  RowTransform transform_;
  float max_;
  float log_mass_;
  float entropy_;
  float cap_slope_;
};

template <class F>
LC_INLINE F probability(F logprob) {
  return power_of_two(logprob * F(kLog2E));
}

// Every single-tensor result is built from logsumexp, the entropy and single columns.
struct StatsUpstream {
  float logsumexp;
  float entropy;

  LC_INLINE static StatsUpstream of(const StatsGradientTask& task, int32_t row) {
    return {task.logsumexp_upstream[row], task.entropy_upstream ? task.entropy_upstream[row] : 0};
  }

  // The gradient of a column's transformed logit, but for what is sent to that column itself.
  template <class F>
  LC_INLINE F shared_part(const Softmax& softmax, F x) const {
    const F logprob = softmax.logprob(x);
    const F surprise = at_least(logprob, F(-1000.0f)) + F(softmax.entropy());
    const F part = probability(logprob) * multiply_add(F(-entropy), surprise, F(logsumexp));
    // A row that nothing uses gets no gradient even if it holds NaN.
    return logsumexp == 0 && entropy == 0 ? F(0.0f) : part;
  }
};

struct KlUpstream {
  float upstream;
  float kl;

  // Replaces the capped values a and b with their gradients.
  template <bool kCapped, class F>
  LC_INLINE void to_gradients(const Softmax& p, const Softmax& q, F& a, F& b) const {
    const F p_logprob = p.logprob(a);
    const F q_logprob = q.logprob(b);
    const F p_share = probability(p_logprob);
    const F pull = select(p_share == F(0.0f), F(0.0f), p_share * (p_logprob - q_logprob - F(kl)));
    const F p_gradient = p.to_input<kCapped>(a, F(upstream) * pull);
    const F q_gradient = q.to_input<kCapped>(b, F(upstream) * (probability(q_logprob) - p_share));
    a = upstream == 0 ? F(0.0f) : p_gradient;
    b = upstream == 0 ? F(0.0f) : q_gradient;
  }
};

}  // namespace logitcheck
