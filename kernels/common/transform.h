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

// Infinities pass through: -inf is a mask, and +inf must still spoil its row.
template <class F>
LC_INLINE F softcapped(F x, float softcap, float inner_factor) {
  const F y = x * F(inner_factor);
  const F square = y * y;
  F series = multiply_add(square, F(-0.00590586802f), F(0.020805385f));
  series = multiply_add(square, series, F(-0.0537866838f));
  series = multiply_add(square, series, F(0.133319587f));
  series = multiply_add(square, series, F(-0.333332986f));
  const F near_zero = multiply_add(y * square, series, y);
  const F growth = power_of_two(at_most(magnitude(y), F(16.0f)) * F(2 * kLog2E));
  const F saturating = with_sign_of(multiply_add(F(-2.0f), reciprocal(growth + F(1.0f)), F(1.0f)), y);
  const F capped = F(softcap) * select(square < F(0.36f), near_zero, saturating);
  return select(magnitude(x) < F(kInfinity), capped, x);
}

struct RowTransform {
  float factor;        // nats per unit of the capped value; NaN for a bad temperature
  float softcap;       // 0 for none
  float inner_factor;  // scale / softcap

  LC_INLINE bool is_capped() const { return softcap != 0; }

  template <class F>
  LC_INLINE F cap(F x) const {
    return is_capped() ? softcapped(x, softcap, inner_factor) : x;
  }
};

class Transform {
 public:
  Transform() = default;

  // softcap is 0 for none. row_temperatures is null, or has a value per row that replaces temperature.
  Transform(double scale, double softcap, double temperature, const float* row_temperatures = nullptr)
      : factor_(static_cast<float>((softcap == 0 ? scale : 1) / (row_temperatures ? 1 : temperature))),
        softcap_(static_cast<float>(softcap)),
        inner_factor_(softcap == 0 ? 0 : static_cast<float>(scale / softcap)),
        row_temperatures_(row_temperatures) {}

  LC_INLINE bool is_capped() const { return softcap_ != 0; }

  LC_INLINE RowTransform of_row(int32_t row) const {
    if (!row_temperatures_) return {factor_, softcap_, inner_factor_};
    const float temperature = row_temperatures_[row];
    return {is_valid_parameter(temperature) ? factor_ / temperature : kNaN, softcap_, inner_factor_};
  }

 private:
  float factor_ = 1;
  float softcap_ = 0;
  float inner_factor_ = 0;
  const float* row_temperatures_ = nullptr;
};

}  // namespace logitcheck
