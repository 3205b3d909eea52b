// Rules that all floating-point types share.
#pragma once

#include <cmath>
#include <limits>
#include <string>

namespace ptx {

// min and max: -0 is below +0, and a NaN loses to a number unless the instruction says .NaN.
template <class T>
T extreme(T a, T b, bool maximum, bool keeps_nan) {
  const bool a_is_nan = a != a;
  const bool b_is_nan = b != b;
  const bool a_is_lower = a < b || (a == b && std::copysign(T{1}, a) < 0);
  const bool picks_b = a_is_nan || b_is_nan ? a_is_nan != keeps_nan : a_is_lower == maximum;
  return picks_b ? b : a;
}

// Calls add(name, maximum, keeps_nan) for each kind of min and max.
template <class Add>
void for_each_extreme(Add add) {
  add(std::string("min"), false, false);
  add(std::string("max"), true, false);
  add(std::string("min.NaN"), false, true);
  add(std::string("max.NaN"), true, true);
}

// A comparison is the set of outcomes that make it true.
struct Comparison {
  bool less;
  bool equal;
  bool greater;
  bool unordered;

  template <class T>
  bool operator()(T a, T b) const {
    return a < b ? less : a == b ? equal : a > b ? greater : unordered;
  }
};

// Calls add(modifier, comparison) for each comparison of setp and set.
template <class Add>
void for_each_comparison(Add add) {
  for (const bool unordered : {false, true}) {
    const std::string u = unordered ? "u" : "";
    add(".eq" + u, Comparison{false, true, false, unordered});
    add(".ne" + u, Comparison{true, false, true, unordered});
    add(".lt" + u, Comparison{true, false, false, unordered});
    add(".le" + u, Comparison{true, true, false, unordered});
    add(".gt" + u, Comparison{false, false, true, unordered});
    add(".ge" + u, Comparison{false, true, true, unordered});
  }
  add(std::string(".num"), Comparison{true, true, true, false});
  add(std::string(".nan"), Comparison{false, false, false, true});
}

inline float flush_subnormal(float a) {
  return std::fabs(a) < std::numeric_limits<float>::min() ? std::copysign(0.0F, a) : a;
}

}  // namespace ptx
