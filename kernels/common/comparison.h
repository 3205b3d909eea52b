// The last step of a comparison: each side's logprobs of the other's top ids, and a row's errors.
#pragma once

#include "common/steps.h"

namespace logitcheck {

// Below this a float32 probability is 0, so masks of -1e4, finfo.min and -inf all mean the same.
constexpr float kNoMassLogprob = -100.0f;

// A row of the table is floats, with the bits of an int32 for each id:
//   KL, the largest gap of logprobs, its id
//   for p and then q: logsumexp, entropy, the first target's logprob, and `kept` each of the top ids,
//   their logprobs, and the other side's logprobs of them
LC_INLINE constexpr int64_t table_side_width(int64_t kept) { return 3 + 3 * kept; }
LC_INLINE constexpr int64_t table_width(int64_t kept) { return 3 + 2 * table_side_width(kept); }

struct ComparedSide {
  Logits logits;  // the whole vocabulary
  Results results;
  float* at_other_top = nullptr;  // [rows, k]: its logprobs of the other side's top ids
};

// Follows a scan_pair that gave both sides' results, with k > 0.
struct ComparisonTask {
  Query query;
  ComparedSide p;
  ComparedSide q;
  Field<const PairRecord> records;
  const float* kl = nullptr;
  float logprob_rtol = 0;  // this share of p's logprob is taken off each gap
  int32_t kept = 0;        // at most k
  float* table = nullptr;  // [rows, table_width(kept)]
};

// A gap and its place among p's top ids and then q's, so that the largest key is the first largest gap.
// A worker takes every so many places, and returns its largest key.
template <class Reader>
LC_INLINE Key look_across(const ComparisonTask& task, bool of_p, int32_t row, int worker, int workers,
                          Reader reader) {
  const ComparedSide& own = of_p ? task.p : task.q;
  const ComparedSide& other = of_p ? task.q : task.p;
  const PairRecord& record = *task.records.at(row);
  const RowTransform transform = other.logits.transform.of_row(row);
  const RowResults results(of_p ? record.q : record.p, transform.factor);
  const int32_t k = task.query.k;
  float* out = task.table + row * table_width(task.kept) + 3 + (of_p ? 0 : table_side_width(task.kept));
  if (worker == 0) {
    out[0] = own.results.logsumexp[row];
    out[1] = own.results.entropy[row];
    out[2] = task.query.id_count > 0 ? own.results.logprobs[int64_t{row} * task.query.id_count] : 0;
  }
  Key largest = kNoKey;
  LC_UNROLL(1)
  for (int32_t i = worker; i < k; i += workers) {
    const int64_t index = int64_t{row} * k + i;
    const auto id = static_cast<int32_t>(own.results.top_ids[index]);
    const float ours = own.results.top_logprobs[index];
    const float theirs =
        results.logprob(reader.cap(reader.read(other.logits.values.row(row), id), transform));
    other.at_other_top[index] = theirs;
    if (i < task.kept) {
      out[3 + i] = bit_cast<float>(id);
      out[3 + task.kept + i] = ours;
      out[3 + 2 * int64_t{task.kept} + i] = theirs;
    }
    const float expected = at_least(of_p ? ours : theirs, kNoMassLogprob);
    const float actual = at_least(of_p ? theirs : ours, kNoMassLogprob);
    const float gap = multiply_add(expected, task.logprob_rtol, magnitude(actual - expected));
    largest = greater(largest, make_key(gap, of_p ? i : k + i));
  }
  return largest;
}

// One worker calls this with the largest key of all.
LC_INLINE void write_errors(const ComparisonTask& task, int32_t row, Key largest) {
  const int32_t k = task.query.k;
  const int32_t place = key_id(largest);
  const int64_t* ids = place < k ? task.p.results.top_ids : task.q.results.top_ids;
  const bool is_finite = magnitude(task.p.results.logsumexp[row]) < kInfinity &&
                         magnitude(task.q.results.logsumexp[row]) < kInfinity;
  float* out = task.table + row * table_width(task.kept);
  out[0] = is_finite ? task.kl[row] : kNaN;
  out[1] = is_finite ? at_least(key_value(largest), 0.0f) : kNaN;
  out[2] = bit_cast<float>(static_cast<int32_t>(ids[int64_t{row} * k + (place < k ? place : place - k)]));
}

}  // namespace logitcheck
