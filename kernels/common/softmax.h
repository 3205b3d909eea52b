// Log-softmax and gradients, column by column, recomputed from a row's record.
#pragma once

#include "common/tasks.h"

namespace logitcheck {

// Every method takes capped values.
class Softmax {
 public:
  LC_INLINE Softmax(const Record& record, RowTransform transform)
      : transform_(transform),
        half_max_(0.5f * static_cast<float>(record.max)),
        log_mass_(logf(static_cast<float>(record.mass))),
        entropy_(log_mass_ -
                 transform.factor * static_cast<float>(record.moment) / static_cast<float>(record.mass)) {}

  LC_INLINE const RowTransform& transform() const { return transform_; }
  LC_INLINE float entropy() const { return entropy_; }

  // A finite logit gives at least `lowest`. Halves are subtracted, which cannot overflow.
  template <class F>
  LC_INLINE F logprob(F x, float lowest = -FLT_MAX) const {
    const F half_offset = multiply_add(x, F(0.5f), F(-half_max_));
    const F value = multiply_add(half_offset, F(2 * transform_.factor), F(-log_mass_));
    return select(value < F(lowest), select(x == F(-kInfinity), x, F(lowest)), value);
  }

  // Carries a gradient back through the transform. Masks get exactly 0, and 0 stays 0 beside a NaN.
  template <class F>
  LC_INLINE F to_input(F x, F gradient) const {
    const F chained = select(gradient == F(0.0f), gradient, gradient * transform_.derivative(x));
    return select(x == F(-kInfinity), F(0.0f), chained);
  }

 private:
  RowTransform transform_;
  float half_max_;
  float log_mass_;
  float entropy_;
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

  // `direct` is the upstream gradient of this column's own transformed logit.
  template <class F>
  LC_INLINE F gradient(const Softmax& softmax, F x, F direct) const {
    // A row that nothing uses gets no gradient even if it holds NaN.
    if (logsumexp == 0 && entropy == 0) return softmax.to_input(x, direct);
    const F logprob = softmax.logprob(x);
    const F surprise = at_least(logprob, F(-1000.0f)) + F(softmax.entropy());
    const F weight = multiply_add(F(-entropy), surprise, F(logsumexp));
    return softmax.to_input(x, multiply_add(probability(logprob), weight, direct));
  }
};

struct KlUpstream {
  float upstream;
  float kl;

  // Replaces the capped values a and b with their gradients.
  template <class F>
  LC_INLINE void to_gradients(const Softmax& p, const Softmax& q, F& a, F& b) const {
    if (upstream == 0) {
      a = b = F(0.0f);
      return;
    }
    const F p_logprob = p.logprob(a);
    const F q_logprob = q.logprob(b);
    const F p_share = probability(p_logprob);
    const F pull = select(p_share == F(0.0f), F(0.0f), p_share * (p_logprob - q_logprob - F(kl)));
    a = p.to_input(a, F(upstream) * pull);
    b = q.to_input(b, F(upstream) * (probability(q_logprob) - p_share));
  }
};

}  // namespace logitcheck
