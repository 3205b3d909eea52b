#include "common/backend.h"

#include <algorithm>

namespace logitcheck {
namespace {

constexpr int64_t kWorkspaceWords = (int64_t{8} << 20) / sizeof(Word);

// The limit of a CUDA grid's second axis.
constexpr int64_t kMostBatchRows = 65535;

// A row's share of the workspace: its segments' records, then each side's lists, then the ranges.
int64_t record_words(const Plan& plan, int sides) {
  return int64_t{plan.segments} * (sides == 1 ? kWordsOf<Record> : kWordsOf<PairRecord>);
}

int64_t list_words(const Plan& plan) { return int64_t{plan.spans} * plan.k; }

// Along a row, the sum of the range and the segment rises wherever either changes.
int64_t range_words(const Plan& plan) { return plan.ranges > 0 ? plan.ranges + plan.segments : 0; }

int64_t row_words(const Plan& plan, int sides) {
  return record_words(plan, sides) + sides * list_words(plan) + range_words(plan);
}

template <class R>
Field<R> segment_records(const Plan& plan, int sides, Word* workspace) {
  return {workspace, row_words(plan, sides), kWordsOf<R>, plan.segments};
}

template <class K>
Field<K> span_lists(const Plan& plan, int sides, int side, Word* workspace) {
  return {workspace + record_words(plan, sides) + side * list_words(plan), row_words(plan, sides), plan.k,
          plan.k > 0 ? plan.spans : 0};
}

template <class M>
Field<M> segment_ranges(const Plan& plan, Word* workspace) {
  return {workspace + row_words(plan, 1) - range_words(plan), row_words(plan, 1), 1, plan.segments};
}

template <class Work>
void for_each_batch(Plan plan, int32_t rows, Work work) {
  for (; plan.first_row < rows; plan.first_row += plan.rows) {
    plan.rows = std::min(plan.rows, rows - plan.first_row);
    work(plan);
  }
}

MergeStep merge_after_scan(const Plan& plan, const Query& query, const Logits& logits,
                           Field<const Key> keys) {
  MergeStep step;
  step.first_row = plan.first_row;
  step.rows = plan.rows;
  step.query = query;
  step.logits = logits;
  step.keys = keys;
  step.parts_are_segments = true;
  return step;
}

MergeStep merge_of_stored(const Query& query, const Transform& transform, Field<const Key> tail) {
  MergeStep step;
  step.rows = query.rows;
  step.query = query;
  step.logits.transform = transform;
  step.keys = tail;
  step.picks = tail.after<const double>(query.k);
  step.ranges = tail.after<const RangeMass>(int64_t{query.k} + query.id_count);
  return step;
}

// Points a step at its outputs. The tail starts `tail` words into the merged record, if it is stored.
void direct_output(MergeStep& step, Field<Record> merged, int64_t tail, const Results& results) {
  step.merged = merged;
  step.results = results;
  if (results.wanted()) {
    step.merged_keys = {results.top_ids, step.query.k};
  } else {
    step.merged_keys = merged.after<Key>(tail);
    step.merged_picks = merged.after<double>(tail + step.query.k);
    step.merged_ranges = merged.after<RangeMass>(tail + step.query.k + step.query.id_count);
  }
}

void direct_output(MergeStep& step, const Output& out) {
  const int64_t words = kWordsOf<Record> + (out.results.wanted() ? 0 : tail_words(step.query));
  direct_output(step, {out.records, words}, kWordsOf<Record>, out.results);
}

}  // namespace

Plan Backend::plan(const Query& query, int32_t columns, int sides) const {
  Plan plan;
  plan.k = query.k <= span_limits().k ? query.k : 0;
  plan.ranges = query.ranges.count();
  // An empty shard still yields a record.
  plan.segments = std::max(1, ceil_div(columns, kSegmentColumns));
  const auto wanted = ceil_div<int64_t>(spans_wanted(plan.k > 0), std::max(1, query.rows));
  const auto spans = std::max(wanted, ceil_div<int64_t>(plan.segments, span_limits().segments));
  plan.segments_per_span = static_cast<int32_t>(ceil_div<int64_t>(plan.segments, spans));
  plan.spans = ceil_div(plan.segments, plan.segments_per_span);
  const int64_t rows_that_fit =
      std::clamp<int64_t>(kWorkspaceWords / row_words(plan, sides), 1, kMostBatchRows);
  const auto batches = std::max<int64_t>(1, ceil_div<int64_t>(query.rows, rows_that_fit));
  plan.rows = static_cast<int32_t>(ceil_div<int64_t>(query.rows, batches));
  return plan;
}

int64_t Backend::workspace_words(const Query& query, int32_t columns, int sides) const {
  const Plan batch = plan(query, columns, sides);
  return batch.rows * row_words(batch, sides);
}

int64_t Backend::scan_workspace_words(const Query& query, int32_t columns) const {
  return workspace_words(query, columns, 1);
}

int64_t Backend::pair_workspace_words(const Query& query, int32_t columns) const {
  return workspace_words(query, columns, 2);
}

void Backend::scan(const Query& query, const ScanSide& side, const Output& out, Word* workspace) const {
  for_each_batch(plan(query, side.logits.values.columns, 1), query.rows, [&](const Plan& batch) {
    run(ScanStep{batch,
                 query,
                 {side, span_lists<Key>(batch, 1, 0, workspace)},
                 segment_records<Record>(batch, 1, workspace),
                 segment_ranges<RangeMass>(batch, workspace)});
    MergeStep step =
        merge_after_scan(batch, query, side.logits, span_lists<const Key>(batch, 1, 0, workspace));
    step.records = segment_records<const Record>(batch, 1, workspace);
    step.ranges = segment_ranges<const RangeMass>(batch, workspace);
    direct_output(step, out);
    run(step);
  });
}

void Backend::scan_pair(const Query& query, const ScanSide& p, const ScanSide& q, bool with_stats,
                        const PairOutput& out, Word* workspace) const {
  for_each_batch(plan(query, p.logits.values.columns, 2), query.rows, [&](const Plan& batch) {
    run(PairScanStep{batch,
                     query,
                     {p, span_lists<Key>(batch, 2, 0, workspace)},
                     {q, span_lists<Key>(batch, 2, 1, workspace)},
                     segment_records<PairRecord>(batch, 2, workspace),
                     with_stats});
    merge_sides(merge_after_scan(batch, query, p.logits, span_lists<const Key>(batch, 2, 0, workspace)),
                merge_after_scan(batch, query, q.logits, span_lists<const Key>(batch, 2, 1, workspace)),
                segment_records<const PairRecord>(batch, 2, workspace), out);
  });
}

void Backend::merge(const Query& query, const Transform& transform, const Word* records, int32_t parts,
                    const Output& out) const {
  if (query.rows == 0) return;
  const int64_t words = kWordsOf<Record> + tail_words(query);
  const Field<const Record> stored{records, words, words * query.rows, parts};
  MergeStep step = merge_of_stored(query, transform, stored.after<const Key>(kWordsOf<Record>));
  step.records = stored;
  direct_output(step, out);
  run(step);
}

void Backend::merge_pair(const Query& query, const Transform& p, const Transform& q, const Word* records,
                         int32_t parts, const PairOutput& out) const {
  if (query.rows == 0) return;
  const int64_t words = kWordsOf<PairRecord> + 2 * tail_words(query);
  const Field<const PairRecord> stored{records, words, words * query.rows, parts};
  const auto p_tail = stored.after<const Key>(kWordsOf<PairRecord>);
  merge_sides(merge_of_stored(query, p, p_tail),
              merge_of_stored(query, q, p_tail.after<const Key>(tail_words(query))), stored, out);
}

void Backend::merge_sides(MergeStep p, MergeStep q, const Field<const PairRecord>& records,
                          const PairOutput& out) const {
  const int64_t tail = out.kl ? 0 : tail_words(p.query);
  const Field<PairRecord> merged{out.records, kWordsOf<PairRecord> + 2 * tail};
  p.records = records.after<const Record>(0);
  q.records = records.after<const Record>(kWordsOf<Record>);
  direct_output(p, merged.after<Record>(0), kWordsOf<PairRecord>, out.p);
  direct_output(q, merged.after<Record>(kWordsOf<Record>), kWordsOf<PairRecord> - kWordsOf<Record> + tail,
                out.q);
  run(PairMergeStep{p, q, out.p.wanted() || tail > 0, records, merged, out.kl});
}

}  // namespace logitcheck
