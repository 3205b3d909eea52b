// Integer arithmetic and comparison. Whatever may overflow is computed unsigned, so that it wraps.
#include <algorithm>

#include "ptx/instructions/instruction_set.h"

namespace ptx {
namespace {

template <class T>
std::string suffix() {
  return (std::is_signed_v<T> ? ".s" : ".u") + std::to_string(8 * sizeof(T));
}

// At least as wide as int, which narrower operands would be promoted to.
template <class T>
using Wrapping = std::conditional_t<sizeof(T) == 8, u64, u32>;

// The same for both signs.
template <class T>
void add_wrapping(InstructionSet& set) {
  using Word = Wrapping<T>;
  constexpr Cost kCost = kPlainCost<T>;
  constexpr Cost kProductCost = {sizeof(T) == 8 ? 4 : 1};
  for (const char* sign : {".s", ".u", ".b"}) {
    const std::string type = sign + std::to_string(8 * sizeof(T));
    set.add_lanewise("setp.eq" + type, kCost, [](T a, T b) { return a == b; });
    set.add_lanewise("setp.ne" + type, kCost, [](T a, T b) { return a != b; });
    set.add_lanewise("add" + type, kCost, [](Word a, Word b) { return a + b; });
    set.add_lanewise("sub" + type, kCost, [](Word a, Word b) { return a - b; });
    set.add_lanewise("neg" + type, kCost, [](Word a) { return 0 - a; });
    set.add_lanewise("mul.lo" + type, kProductCost, [](Word a, Word b) { return a * b; });
    set.add_lanewise("mad.lo" + type, kProductCost, [](Word a, Word b, Word c) { return a * b + c; });
  }
}

// The card does not trap on a zero divisor or on overflow, and neither may the host.
template <class T>
T quotient(T a, T b) {
  if (b == 0) return static_cast<T>(-1);
  if (std::is_signed_v<T> && b == static_cast<T>(-1)) return static_cast<T>(0 - static_cast<Wrapping<T>>(a));
  return static_cast<T>(a / b);
}

// `Double` has T's sign and twice its width.
template <class T, class Double>
void add_sign_dependent(InstructionSet& set) {
  using Word = Wrapping<T>;
  const std::string type = suffix<T>();
  constexpr Cost kCost = kPlainCost<T>;
  set.add_lanewise("setp.lt" + type, kCost, [](T a, T b) { return a < b; });
  set.add_lanewise("setp.le" + type, kCost, [](T a, T b) { return a <= b; });
  set.add_lanewise("setp.gt" + type, kCost, [](T a, T b) { return a > b; });
  set.add_lanewise("setp.ge" + type, kCost, [](T a, T b) { return a >= b; });

  constexpr Cost kExtremeCost = {sizeof(T) == 8 ? 4 : 1};
  set.add_lanewise("min" + type, kExtremeCost, [](T a, T b) { return a < b ? a : b; });
  set.add_lanewise("max" + type, kExtremeCost, [](T a, T b) { return a < b ? b : a; });
  if constexpr (std::is_signed_v<T>) {
    set.add_lanewise("abs" + type, kExtremeCost,
                     [](T a) -> Word { return a < 0 ? 0 - static_cast<Word>(a) : a; });
  }

  // There is no integer divider: ptxas refines a reciprocal.
  constexpr Cost kDivisionCost = {sizeof(T) == 8 ? 80 : 20, 1};
  set.add_lanewise("div" + type, kDivisionCost, [](T a, T b) { return quotient(a, b); });
  set.add_lanewise("rem" + type, kDivisionCost, [](T a, T b) -> Word {
    return static_cast<Word>(a) - static_cast<Word>(quotient(a, b)) * static_cast<Word>(b);
  });

  set.add_lanewise("mul.hi" + type, {sizeof(T) == 8 ? 8 : 1},
                   [](T a, T b) { return static_cast<T>(Double{a} * b >> (8 * sizeof(T))); });
  if constexpr (sizeof(T) < 8) {
    set.add_lanewise("mul.wide" + type, {}, [](T a, T b) -> Double { return Double{a} * b; });
    set.add_lanewise("mad.wide" + type, {}, [](T a, T b, Wrapping<Double> c) {
      return static_cast<Wrapping<Double>>(Double{a} * b) + c;
    });
  }
}

}  // namespace

void add_integer_instructions(InstructionSet& set) {
  add_wrapping<u16>(set);
  add_wrapping<u32>(set);
  add_wrapping<u64>(set);
  add_sign_dependent<u16, u32>(set);
  add_sign_dependent<s16, s32>(set);
  add_sign_dependent<u32, u64>(set);
  add_sign_dependent<s32, s64>(set);
  add_sign_dependent<u64, __uint128_t>(set);
  add_sign_dependent<s64, __int128_t>(set);
}

}  // namespace ptx
