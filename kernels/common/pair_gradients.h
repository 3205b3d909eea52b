// Gradients that need both sides of a pair, column by column: one read and one write of each.
// A row's class turns capped values into the gradients of the transformed logits; back ends do the rest.
#pragma once

#include "common/divergences.h"

namespace logitcheck {

// Where one side's gradient goes, and what is sent to single columns of it.
struct SideGradient {
  OutputMatrix out;  // skipped if it has no data
  int32_t id_count = 0;
  const int64_t* sorted_ids = nullptr;  // [rows, id_count]; sorted, so that repeats are neighbours
  const float* id_upstream = nullptr;   // [rows, id_count]

  // Calls add(column, upstream) once for each id in columns [first, end). Workers share the ids.
  template <class Add>
  LC_INLINE void for_each_id(const Logits& logits, int32_t row, int32_t first, int32_t end, int worker,
                             int workers, Add add) const {
    const int64_t* ids = sorted_ids + int64_t{row} * id_count;
    for (int32_t i = worker; i < id_count; i += workers) {
      const int32_t column = logits.column_of(ids[i]);
      if (column < first || column >= end || (i > 0 && ids[i - 1] == ids[i])) continue;
      float total = 0;
      for (int32_t j = i; j < id_count && ids[j] == ids[i]; ++j) total += id_upstream[ids + j - sorted_ids];
      add(column, total);
    }
  }
};

struct PairGradientPass : PairPass {
  SideGradient to_p;
  SideGradient to_q;
  const float* upstream = nullptr;  // [rows]: of the divergence

  LC_INLINE Softmax p_softmax(int32_t row) const { return {records.at(row)->p, p.transform.of_row(row)}; }
  LC_INLINE Softmax q_softmax(int32_t row) const { return {records.at(row)->q, q.transform.of_row(row)}; }
};

struct DivergenceGradientTask {
  PairGradientPass pair;
  Divergence divergence;
  const DivergenceSums<double>* sums = nullptr;  // [rows], of the whole vocabulary
};

template <class Formula>
class DivergenceGradientRow {
 public:
  static constexpr bool kHasIds = false;

  LC_INLINE DivergenceGradientRow(const DivergenceGradientTask& task, int32_t row)
      : frame_(task.pair.odds_frame(row)), formula_(formula_of(task.divergence)) {
    const float upstream = task.pair.upstream[row] * (1 / OddsFrame::kScale);
    const DivergenceSums<double>& sums = task.sums[row];
    gain_ = upstream * static_cast<float>(Formula::kUnit);
    p_shift_ = upstream * static_cast<float>(sums.q_mean - sums.value);
    q_shift_ = upstream * -static_cast<float>(sums.q_mean);
    is_unused_ = task.pair.upstream[row] == 0;
  }

  LC_INLINE bool is_plain() const { return frame_.has_small_pivot() && formula_.is_plain() && !is_unused_; }

  template <bool kPlain, class F>
  LC_INLINE void at(F a, F b, F& p_gradient, F& q_gradient) const {
    const Odds<F> odds = frame_.at<kPlain>(a, b);
    const Terms<F> terms = formula_.template at<kPlain>(odds);
    p_gradient = odds.q * odds.ratio * multiply_add(terms.p_slope, F(gain_), F(p_shift_));
    q_gradient = odds.q * multiply_add(terms.q_slope, F(gain_), F(q_shift_));
    // A row that nothing uses gets no gradient even if it holds NaN.
    if (!kPlain && is_unused_) p_gradient = q_gradient = F(0.0f);
  }

 private:
  LC_INLINE static Formula formula_of([[maybe_unused]] const Divergence& divergence) {
    if constexpr (std::is_same_v<Formula, JensenShannon>) {
      return divergence.jensen_shannon;
    } else {
      return {};
    }
  }

  OddsFrame frame_;
  Formula formula_;
  float gain_;
  float p_shift_;
  float q_shift_;
  bool is_unused_;
};

// For KL together with both sides' statistics. The arrays are [rows]; as in StatsGradientTask, a logprob adds
// minus its own upstream to that of logsumexp.
struct PairStatsGradientTask {
  PairGradientPass pair;
  const float* kl = nullptr;
  const float* p_logsumexp_upstream = nullptr;
  const float* p_entropy_upstream = nullptr;
  const float* q_logsumexp_upstream = nullptr;
  const float* q_entropy_upstream = nullptr;
};

class PairStatsGradientRow {
 public:
  static constexpr bool kHasIds = true;

  LC_INLINE PairStatsGradientRow(const PairStatsGradientTask& task, int32_t row)
      : p_(task.pair.p_softmax(row), {task.p_logsumexp_upstream[row], task.p_entropy_upstream[row]}),
        q_(task.pair.q_softmax(row), {task.q_logsumexp_upstream[row], task.q_entropy_upstream[row]}),
        upstream_(task.pair.upstream[row]),
        kl_(task.kl[row]) {}

  // Whether no part needs guarding against a NaN or an infinity that nothing uses.
  LC_INLINE bool is_plain() const { return magnitude(kl_) < kInfinity; }

  template <bool kPlain, class F>
  LC_INLINE void at(F a, F b, F& p_gradient, F& q_gradient) const {
    const F p_logprob = p_.softmax.logprob(a);
    const F q_logprob = q_.softmax.logprob(b);
    const F p_share = probability(p_logprob);
    const F q_share = probability(q_logprob);
    p_gradient = p_.template own<kPlain>(p_share, p_logprob);
    q_gradient = q_.template own<kPlain>(q_share, q_logprob);
    if (!kPlain && upstream_ == 0) return;
    const F pull = select(p_share == F(0.0f), F(0.0f), p_share * (p_logprob - q_logprob - F(kl_)));
    p_gradient = multiply_add(F(upstream_), pull, p_gradient);
    q_gradient = multiply_add(F(upstream_), q_share - p_share, q_gradient);
  }

 private:
  struct Side {
    Softmax softmax;
    float level;
    float slope;
    bool is_unused;

    LC_INLINE Side(const Softmax& own_softmax, StatsUpstream upstream)
        : softmax(own_softmax),
          level(multiply_add(-upstream.entropy, softmax.entropy(), upstream.logsumexp)),
          slope(-upstream.entropy),
          is_unused(upstream.logsumexp == 0 && upstream.entropy == 0) {}

    template <bool kPlain, class F>
    LC_INLINE F own(F share, F logprob) const {
      if (!kPlain && is_unused) return F(0.0f);
      return share * multiply_add(at_least(logprob, F(-1000.0f)), F(slope), F(level));
    }
  };

  Side p_;
  Side q_;
  float upstream_;
  float kl_;
};

}  // namespace logitcheck
