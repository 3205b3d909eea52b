// The two steps of every reduction, as a back end sees them: scan segments, then merge parts.
#pragma once

#include "common/results.h"
#include "common/tasks.h"

namespace logitcheck {

// Rounding depends on this width alone, never on how segments are shared out among workers.
constexpr int32_t kSegmentColumns = 16384;

// A batch of rows. A worker takes one span of a row: consecutive segments that share a top-k list.
struct Plan {
  int32_t first_row = 0;
  int32_t rows = 0;
  int32_t segments = 0;
  int32_t segments_per_span = 0;
  int32_t spans = 0;
  int32_t ranges = 0;
  int32_t k = 0;  // 0 also where k is too large for the scan, and the merge selects from the logits
};

// Rows of the fields in the workspace count from the plan's first row.
struct SideScan : ScanSide {
  Field<Key> keys;  // a sorted list per span
};

struct ScanStep {
  Plan plan;
  Query query;
  SideScan side;
  Field<Record> records;  // one per segment
  Field<RangeMass>
      ranges;  // at(row, segment)[range], for those that share a column; no two are the same word
};

struct PairScanStep {
  Plan plan;
  Query query;
  SideScan p;
  SideScan q;
  Field<PairRecord> records;
  bool with_stats = false;  // false skips entropies, ranks and top-k
};

// Input fields count rows from first_row, outputs from 0. Where `keys` or `picks` has no parts, they
// come from the logits.
struct MergeStep {
  int32_t first_row = 0;
  int32_t rows = 0;
  Query query;
  Logits logits;
  Field<const Record> records;
  Field<const Key> keys;
  Field<const double> picks;
  Field<const RangeMass> ranges;
  bool parts_are_segments = false;
  Field<Record> merged;
  Field<Key> merged_keys;  // with results, this is top_ids, which is then rewritten in place
  Field<double> merged_picks;
  Field<RangeMass> merged_ranges;
  Results results;
};

// The sides' steps hold the rows and the transforms. They are run too if `with_sides`.
struct PairMergeStep {
  MergeStep p;
  MergeStep q;
  bool with_sides = false;
  Field<const PairRecord> records;
  Field<PairRecord> merged;
  float* kl = nullptr;
};

// The raw logit that a row's rank counts above. Reader has `float read(const Row&, int32_t column)`.
template <class Reader>
LC_INLINE float target_value(const ScanSide& side, const Query& query, int32_t row, Reader reader) {
  if (side.target_values) return side.target_values[row];
  const int32_t column = side.logits.column_of(query.id(row, 0));
  return column < 0 ? kInfinity : reader.read(side.logits.values.row(row), column);
}

template <class Reader>
LC_INLINE float picked_value(const MergeStep& step, int32_t row, int32_t index, Reader reader) {
  double value = -kInfinity;
  for (int32_t part = 0; part < step.picks.parts; ++part) {
    value = fmax(value, step.picks.at(row - step.first_row, part)[index]);
  }
  const int32_t column = step.logits.column_of(step.query.id(row, index));
  return column < 0 ? static_cast<float>(value) : reader.read(step.logits.values.row(row), column);
}

LC_INLINE Record merged_range(const MergeStep& step, int32_t row, int32_t range, float factor) {
  int32_t part = 0;
  int32_t end_part = step.ranges.parts;
  if (step.parts_are_segments) {
    const int32_t offset = step.logits.column_offset;
    const int32_t first = greater(step.query.ranges.edge(range) - offset, 0);
    const int32_t end = lesser(step.query.ranges.edge(range + 1) - offset, step.logits.values.columns);
    part = first / kSegmentColumns;
    end_part = first < end ? ceil_div(end, kSegmentColumns) : 0;
  }
  Record total;
  LC_UNROLL(1)
  for (; part < end_part; ++part) {
    const Record record = step.ranges.at(row - step.first_row, part)[range].record();
    if (total.mass == 0) {
      total = record;
    } else if (record.mass != 0) {
      total.merge(record, factor);
    }
  }
  return total;
}

// Writes a row's outputs, once its merged keys are in place. Workers 0 to count - 1 all call this
// with the same record. Reader also has `float cap(float, const RowTransform&)`, as the scan rounds it.
template <class Reader>
LC_INLINE void finish_row(const MergeStep& step, int32_t row, const Record& record, int worker, int workers,
                          Reader reader) {
  const Query& query = step.query;
  const Results& out = step.results;
  const RowTransform transform = step.logits.transform.of_row(row);
  if (worker == 0) *step.merged.at(row) = record;
  if (!out.wanted()) {
    for (int32_t i = worker; i < query.ranges.count(); i += workers) {
      step.merged_ranges.at(row)[i] = RangeMass::of(merged_range(step, row, i, transform.factor));
    }
    for (int32_t i = worker; i < query.id_count; i += workers) {
      step.merged_picks.at(row)[i] = picked_value(step, row, i, reader);
    }
    return;
  }
  const RowResults results(record, transform.factor);
  if (worker == 0) {
    out.logsumexp[row] = results.logsumexp();
    out.entropy[row] = results.entropy();
    if (query.rank) {
      const int64_t id = query.id(row, 0);
      out.rank[row] = id >= 0 && id < query.vocab_size ? results.rank() : 0;
    }
  }
  for (int32_t i = worker; i < query.id_count; i += workers) {
    const int64_t id = query.id(row, i);
    const float logprob = results.logprob(reader.cap(picked_value(step, row, i, reader), transform));
    out.logprobs[int64_t{row} * query.id_count + i] = id < 0 ? 0 : (id < query.vocab_size ? logprob : kNaN);
  }
  for (int32_t i = worker; i < query.k; i += workers) {
    const int64_t index = int64_t{row} * query.k + i;
    const Key key = step.merged_keys.at(row)[i];
    out.top_logprobs[index] = results.logprob(reader.cap(key_value(key), transform));
    // NaNs have no order, so such a row's keys may be missing.
    out.top_ids[index] = results.is_valid() ? key_id(key) : i;
  }
  for (int32_t i = worker; i < query.ranges.count(); i += workers) {
    out.range_logprobs[int64_t{row} * query.ranges.count() + i] =
        results.logprob(merged_range(step, row, i, transform.factor));
  }
}

LC_INLINE void finish_pair_row(const PairMergeStep& step, int32_t row, const PairRecord& record) {
  PairRecord& merged = *step.merged.at(row);
  merged.gap = record.gap;
  merged.excess = record.excess;
  if (!step.with_sides) {
    merged.p = record.p;
    merged.q = record.q;
  }
  if (step.kl) step.kl[row] = saturate(record.divergence());
}

}  // namespace logitcheck
