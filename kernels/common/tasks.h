// The arguments of the kernels: plain structs of pointers, sizes and strides, owned by the caller.
#pragma once

#include <type_traits>

#include "common/keys.h"
#include "common/matrix.h"
#include "common/ranges.h"
#include "common/transform.h"

namespace logitcheck {

// Some columns of every row: a whole tensor, a vocabulary shard or a slice of an LM head.
struct Logits {
  Matrix values;
  Transform transform;
  int32_t column_offset = 0;  // the id of the first column

  // The column that holds an id, or -1.
  LC_INLINE int32_t column_of(int64_t id) const {
    const bool is_here = id >= column_offset && id < int64_t{column_offset} + values.columns;
    return is_here ? static_cast<int32_t>(id - column_offset) : -1;
  }
};

// What is asked of every row besides its logsumexp and entropy.
struct Query {
  int32_t rows = 0;
  int32_t vocab_size = 0;
  int32_t k = 0;
  int32_t id_count = 0;
  const int64_t* ids = nullptr;  // [rows, id_count]; negative ids are padding
  bool rank = false;             // needs id_count == 1
  Ranges ranges;                 // not for a pair

  LC_INLINE int64_t id(int32_t row, int32_t index) const { return ids[int64_t{row} * id_count + index]; }
};

// Records are stored as rows of 8-byte words, so that one tensor can carry them between ranks:
//   Record,     k keys, id_count picked logits, a RangeMass for each range
//   PairRecord, p's keys and picks, q's keys and picks
// A pick is a raw logit as a double, or -inf where the id lies in another shard.
using Word = int64_t;

template <class T>
constexpr int kWordsOf = sizeof(T) / sizeof(Word);

LC_INLINE int64_t tail_words(const Query& query) {
  return int64_t{query.k} + query.id_count + query.ranges.count();
}

// One field of every stored record, by row and by part. Strides count words.
template <class T>
struct Field {
  std::conditional_t<std::is_const_v<T>, const Word, Word>* first = nullptr;
  int64_t row_stride = 0;
  int64_t part_stride = 0;
  int32_t parts = 0;

  LC_INLINE T* at(int32_t row, int32_t part = 0) const {
    return reinterpret_cast<T*>(first + row * row_stride + part * part_stride);
  }

  // The field that starts some words further on in the same records.
  template <class U>
  LC_INLINE Field<U> after(int64_t words) const {
    return {first + words, row_stride, part_stride, parts};
  }
};

// Contiguous arrays. Those that the query does not ask for may be null.
struct Results {
  float* logsumexp = nullptr;       // [rows]
  float* entropy = nullptr;         // [rows]
  float* logprobs = nullptr;        // [rows, id_count]
  int64_t* rank = nullptr;          // [rows]
  float* top_logprobs = nullptr;    // [rows, k]
  int64_t* top_ids = nullptr;       // [rows, k]
  float* range_logprobs = nullptr;  // [rows, ranges]

  LC_INLINE bool wanted() const { return logsumexp != nullptr; }
};

// With results, `records` gets only a Record a row, for backward. Without, it gets whole stored
// records, for a later merge.
struct Output {
  Word* records = nullptr;
  Results results;
};

// The same with PairRecords: without `kl` they are stored whole. The sides' results are optional.
struct PairOutput {
  Word* records = nullptr;
  float* kl = nullptr;
  Results p;
  Results q;
};

struct ScanSide {
  Logits logits;
  // [rows]: the raw logits that a rank counts above. Null reads them from this tensor.
  const float* target_values = nullptr;
};

// Outputs have the logits' shape, and any dtype and strides.
struct LogSoftmaxTask {
  int32_t rows = 0;
  Logits logits;
  Field<const Record> records;
  OutputMatrix out;
};

struct StatsGradientTask {
  int32_t rows = 0;
  Logits logits;
  Field<const Record> records;
  const float* logsumexp_upstream = nullptr;  // [rows]; a logprob adds minus its own upstream here
  const float* entropy_upstream = nullptr;    // [rows], or null
  int32_t id_count = 0;
  const int64_t* sorted_ids = nullptr;  // [rows, id_count]; sorted, so that repeats are neighbours
  const float* id_upstream = nullptr;   // [rows, id_count]
  Matrix column_upstream;               // instead of ids, one value per column; or no data
  OutputMatrix out;
};

// An output without data is skipped.
struct KlGradientTask {
  int32_t rows = 0;
  Logits p;
  Logits q;
  Field<const PairRecord> records;
  const float* kl = nullptr;        // [rows]
  const float* upstream = nullptr;  // [rows]
  OutputMatrix p_out;
  OutputMatrix q_out;
};

struct RowSumTask {
  int32_t rows = 0;
  Matrix values;
  double* sums = nullptr;  // [rows]
};

}  // namespace logitcheck
