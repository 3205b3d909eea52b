// softcap * tanh(scale * x / softcap) / temperature, split into a capping step and a linear factor.
// The factor is applied only after the row's max is subtracted, so a large constant costs no accuracy.
#pragma once

#include "common/portable.h"

namespace logitcheck {

// The range of scale, softcap and temperature. Inside it no product of them leaves float32.
constexpr float kSmallestParameter = 1e-12f;
constexpr float kLargestParameter = 1e12f;

LC_INLINE bool is_valid_parameter(float value) {
  return value >= kSmallestParameter && value <= kLargestParameter;
}

// softcap * tanh(scale * x / softcap). A value's bits depend on that value alone, whichever method gives
// them.
class Softcap {
 public:
  Softcap() = default;

  // A limit of 0 caps nothing.
  Softcap(double scale, double limit) : inner_factor_(limit == 0 ? 0 : static_cast<float>(scale / limit)) {
    // tanh(y) / y in powers of y^2, to a relative 6e-8 for |y| <= 1.
    constexpr double kSeries[kTerms] = {1,           -0.3333298678,   0.1332640886,  -0.05349870671,
                                        0.020359757, -0.006259337254, 0.001058263876};
    for (int i = 0; i < kTerms; ++i) series_[i] = static_cast<float>(limit * kSeries[i]);
  }

  LC_INLINE float limit() const { return series_[0]; }
  LC_INLINE float inner_factor() const { return inner_factor_; }

  bool operator==(const Softcap& other) const {
    return limit() == other.limit() && inner_factor_ == other.inner_factor_;
  }

  // Most logits are smaller than the cap, and need no exponential.
  template <class F>
  LC_INLINE auto is_small(F x) const {
    return magnitude(x * F(inner_factor_)) <= F(1.0f);
  }

  template <class F>
  LC_INLINE F of_small(F x) const {
    const F y = x * F(inner_factor_);
    const F square = y * y;
    F series = F(series_[kTerms - 1]);
    LC_UNROLL(kTerms)
    for (int i = kTerms - 2; i >= 0; --i) series = multiply_add(square, series, F(series_[i]));
    return rounded_product(y, series);
  }

  // Infinities pass through: -inf is a mask, and +inf must still spoil its row.
  template <class F>
  LC_INLINE F of_any(F x) const {
    const F y = x * F(inner_factor_);
    const F growth = power_of_two(at_most(magnitude(y), F(16.0f)) * F(2 * kLog2E));
    const F large = multiply_add(F(-2 * limit()), reciprocal(growth + F(1.0f)), F(limit()));
    return select(is_small(x), of_small(x), select(magnitude(x) < F(kInfinity), with_sign_of(large, y), x));
  }

  LC_INLINE float operator()(float x) const { return is_small(x) ? of_small(x) : of_any(x); }

 private:
  static constexpr int kTerms = 7;
  float inner_factor_ = 0;
  float series_[kTerms] = {};
};

struct RowTransform {
  float factor;  // nats per unit of the capped value; NaN for a bad temperature
  Softcap softcap;

  LC_INLINE bool is_capped() const { return softcap.limit() != 0; }
  LC_INLINE float cap(float x) const { return is_capped() ? softcap(x) : x; }
};

class Transform {
 public:
  Transform() = default;

  // softcap is 0 for none. row_temperatures is null, or has a value per row that replaces temperature.
  Transform(double scale, double softcap, double temperature, const float* row_temperatures = nullptr)
      : factor_(static_cast<float>((softcap == 0 ? scale : 1) / (row_temperatures ? 1 : temperature))),
        softcap_(scale, softcap),
        row_temperatures_(row_temperatures) {}

  LC_INLINE bool is_capped() const { return softcap_.limit() != 0; }
  LC_INLINE const Softcap& softcap() const { return softcap_; }

  LC_INLINE RowTransform of_row(int32_t row) const {
    if (!row_temperatures_) return {factor_, softcap_};
    const float temperature = row_temperatures_[row];
    return {is_valid_parameter(temperature) ? factor_ / temperature : kNaN, softcap_};
  }

 private:
  float factor_ = 1;
  Softcap softcap_;
  const float* row_temperatures_ = nullptr;
};

}  // namespace logitcheck
