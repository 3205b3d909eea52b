// From a row's merged record to the numbers that callers get.
#pragma once

#include "common/records.h"

namespace logitcheck {

// Rounds to float32, but keeps finite values finite.
LC_INLINE float saturate(double value) {
  const bool overflows = fabs(value) > FLT_MAX && fabs(value) < kInfinity;
  return static_cast<float>(overflows ? copysign(static_cast<double>(FLT_MAX), value) : value);
}

class RowResults {
 public:
  LC_INLINE RowResults(const Record& record, float factor)
      : record_(record), factor_(factor), log_mass_(log(record.mass)) {}

  // False for NaN or +inf in the row, or a bad temperature.
  LC_INLINE bool is_valid() const { return record_.mass >= 0 && factor_ > 0; }

  LC_INLINE float logsumexp() const { return saturate(record_.max * factor_ + log_mass_); }

  LC_INLINE float entropy() const {
    const double entropy = log_mass_ - factor_ * record_.moment / record_.mass;
    return static_cast<float>(entropy < 0 ? 0 : entropy);
  }

  LC_INLINE float logprob(float capped) const {
    const double logprob = (capped - record_.max) * factor_ - log_mass_;
    return saturate(logprob > 0 ? 0 : logprob);
  }

  LC_INLINE float logprob(const Record& part) const {
    const double logprob = (part.max - record_.max) * factor_ + log(part.mass) - log_mass_;
    return saturate(logprob > 0 ? 0 : logprob);
  }

  LC_INLINE int64_t rank() const { return record_.above + 1; }

 private:
  Record record_;
  double factor_;
  double log_mass_;
};

}  // namespace logitcheck
