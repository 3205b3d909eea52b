// Logprobs stored as 16-bit codes above a floor, as in llama.cpp's base files. Files are read on the host, so
// these run on the CPU alone.
#pragma once

#include <cstdint>

namespace logitcheck::cpu {

struct QuantizedRow {
  const uint16_t* codes;
  int64_t columns;
  float step;
  float floor;
  bool hides;  // whether code 0 means "at most the floor", and not the floor itself
};

// A hidden logprob becomes the nearest to `guess` that it could be. Both return how many are hidden.
int64_t decode(const QuantizedRow& row, const float* guess, float* out);
int64_t decode(const QuantizedRow& row, float guess, float* out);

// `values`, but `source` where the row hides a column and would hide that value too.
void copy_unseen(const QuantizedRow& row, const float* values, const float* source, float* out);

}  // namespace logitcheck::cpu
