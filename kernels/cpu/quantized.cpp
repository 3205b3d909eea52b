#include "cpu/quantized.h"

#include "common/portable.h"

namespace logitcheck::cpu {
namespace {

// By masks, since the compiler leaves a loop that chooses between floats scalar, and its branch is random.
float choose(bool condition, float if_true, float if_false) {
  const uint32_t mask = -static_cast<uint32_t>(condition);
  return bit_cast<float>((bit_cast<uint32_t>(if_true) & mask) | (bit_cast<uint32_t>(if_false) & ~mask));
}

int32_t hidden_code(const QuantizedRow& row) { return row.hides ? 0 : -1; }

// The row is a copy, so that stores to `out` cannot change it.
template <class Guess>
int64_t decode_with(QuantizedRow row, Guess guess, float* out) {
  const int32_t hidden = hidden_code(row);
  int64_t count = 0;
  for (int64_t column = 0; column < row.columns; ++column) {
    const int32_t code = row.codes[column];
    const float nearest = lesser(row.floor, guess(column));
    out[column] = choose(code == hidden, nearest, static_cast<float>(code) * row.step + row.floor);
    count += static_cast<int32_t>(code == hidden);
  }
  return count;
}

}  // namespace

int64_t decode(const QuantizedRow& row, const float* guess, float* out) {
  const auto at = [guess](int64_t column) { return guess[column]; };
  return decode_with(row, at, out);
}

int64_t decode(const QuantizedRow& row, float guess, float* out) {
  const auto everywhere = [guess](int64_t /*column*/) { return guess; };
  return decode_with(row, everywhere, out);
}

void copy_unseen(const QuantizedRow& row, const float* values, const float* source, float* out) {
  const int32_t hidden = hidden_code(row);
  const float floor = row.floor;
  for (int64_t column = 0; column < row.columns; ++column) {
    const float if_hidden = choose(values[column] <= floor, source[column], values[column]);
    out[column] = choose(row.codes[column] == hidden, if_hidden, values[column]);
  }
}

}  // namespace logitcheck::cpu
