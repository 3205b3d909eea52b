// The logits that the report counts on.
#pragma once

#include <cstdint>
#include <vector>

#include "common/tasks.h"
#include "ptx/executor.h"

namespace ptx::report {

constexpr std::int32_t kRows = 8;
constexpr std::int32_t kColumns = 151936;

using Values = std::vector<float>;  // [kRows, kColumns]

// Zipf's law in shuffled order: 20 - s * log(rank), with s rising from 1.1 to 1.8 over the rows.
Values model_like(std::uint64_t seed);

// Adds normal noise of the size of a bfloat16 rounding error at the top logit.
Values with_noise(Values values);

// The worst order for top-k, in which every column beats all before it, up to ties from rounding.
Values ascending(Values values);

// Nine columns in ten are -inf, the same in any values.
Values masked(Values values);

// All but each row's 50 largest values are `mask`.
Values top_filtered(Values values, float mask);

// An array that kernels can reach.
template <class T>
class Buffer {
 public:
  Buffer(std::vector<T> values, Access access)
      : values_(std::move(values)), mapping_(values_.data(), values_.size() * sizeof(T), access) {}
  explicit Buffer(std::int64_t count) : Buffer(std::vector<T>(count), Access::kOutput) {}

  T* data() { return values_.data(); }

 private:
  std::vector<T> values_;
  Mapping mapping_;
};

struct Side {
  Values values;
  logitcheck::DType dtype = logitcheck::DType::kBFloat16;
  bool unaligned = false;  // Rows then start at every odd column of a 16-byte vector.
  double softcap = 0;
};

// A side rounded to its format, laid out in memory and mapped as an input.
class StoredSide {
 public:
  explicit StoredSide(const Side& side);

  const logitcheck::Logits& logits() const { return logits_; }
  double bytes() const { return double{kRows} * kColumns * element_bytes(logits_.values.dtype); }

 private:
  Buffer<char> storage_;
  logitcheck::Logits logits_;
};

}  // namespace ptx::report
