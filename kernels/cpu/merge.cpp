// Folds the parts of each row, and writes its results or its stored record.
#include <algorithm>
#include <vector>

#include "cpu/backend.h"
#include "cpu/column_reader.h"

namespace logitcheck::cpu {
namespace {

// A record, a key or an id costs about as much as scanning this many columns.
constexpr int64_t kColumnsPerItem = 64;

// One side's logits at the other's top ids have left the cache since the scan. Inlined early, or GCC drops
// it.
LC_INLINE void prefetch_columns(const Row& logits, const Results& other, int32_t row, int32_t k) {
  const int64_t* ids = other.top_ids + int64_t{row} * k;
  for (int32_t i = 0; i < k; ++i) __builtin_prefetch(logits.at(static_cast<int32_t>(ids[i])));
}

}  // namespace

void CpuBackend::run(const MergeStep& step) const {
  const int32_t k = step.query.k;
  const int64_t items =
      step.records.parts + int64_t{step.keys.parts} * k + step.query.id_count + step.query.ranges.count();
  in_parallel(step.rows, items * kColumnsPerItem, [&](int64_t begin, int64_t end) {
    std::vector<Key> both(step.keys.parts > 1 ? size_t{2} * k : 0);
    for (auto batch_row = static_cast<int32_t>(begin); batch_row < end; ++batch_row) {
      const int32_t row = step.first_row + batch_row;
      const float factor = step.logits.transform.of_row(row).factor;
      Record record;
      for (int32_t part = 0; part < step.records.parts; ++part) {
        record.merge(*step.records.at(batch_row, part), factor);
      }
      Key* best = step.merged_keys.at(row);
      if (k > 0) std::copy_n(step.keys.at(batch_row), k, best);
      for (int32_t part = 1; part < step.keys.parts; ++part) {
        const Key* list = step.keys.at(batch_row, part);
        std::merge(best, best + k, list, list + k, both.begin(), std::greater<>());
        std::copy_n(both.begin(), k, best);
      }
      finish_row(step, row, record, 0, 1, ColumnReader{&simd_});
    }
  });
}

void CpuBackend::run(const PairMergeStep& step) const {
  in_parallel(step.p.rows, step.records.parts * kColumnsPerItem, [&](int64_t begin, int64_t end) {
    for (auto batch_row = static_cast<int32_t>(begin); batch_row < end; ++batch_row) {
      const int32_t row = step.p.first_row + batch_row;
      const PairFactors factors{step.p.logits.transform.of_row(row).factor,
                                step.q.logits.transform.of_row(row).factor};
      PairRecord record;
      for (int32_t part = 0; part < step.records.parts; ++part) {
        record.merge(*step.records.at(batch_row, part), factors);
      }
      finish_pair_row(step, row, record);
    }
  });
  if (!step.with_sides) return;
  run(step.p);
  run(step.q);
}

void CpuBackend::compare(const ComparisonTask& task) const {
  in_parallel(task.query.rows, 2 * kColumnsPerItem * task.query.k, [&](int64_t begin, int64_t end) {
    const ColumnReader reader{&simd_};
    for (auto row = static_cast<int32_t>(begin); row < end; ++row) {
      if (row + 1 < end) {
        prefetch_columns(task.q.logits.values.row(row + 1), task.p.results, row + 1, task.query.k);
        prefetch_columns(task.p.logits.values.row(row + 1), task.q.results, row + 1, task.query.k);
      }
      const Key of_p = look_across(task, true, row, 0, 1, reader);
      write_errors(task, row, greater(of_p, look_across(task, false, row, 0, 1, reader)));
    }
  });
}

}  // namespace logitcheck::cpu
