// Folds the parts of each row, and writes its results or its stored record.
#include "cpu/backend.h"
#include "cpu/candidates.h"
#include "cpu/column_reader.h"

namespace logitcheck::cpu {
namespace {

// A record, a key or an id costs about as much as scanning this many columns.
constexpr int64_t kColumnsPerItem = 64;

}  // namespace

void CpuBackend::run(const MergeStep& step) const {
  const int32_t k = step.query.k;
  const int64_t items = step.records.parts + int64_t{step.keys.parts} * k + step.query.id_count;
  in_parallel(step.rows, items * kColumnsPerItem, [&](int64_t begin, int64_t end) {
    std::vector<Key> keys;
    for (auto batch_row = static_cast<int32_t>(begin); batch_row < end; ++batch_row) {
      const int32_t row = step.first_row + batch_row;
      const float factor = step.logits.transform.of_row(row).factor;
      Record record;
      for (int32_t part = 0; part < step.records.parts; ++part) {
        record.merge(*step.records.at(batch_row, part), factor);
      }
      keys.clear();
      for (int32_t part = 0; part < step.keys.parts; ++part) {
        keys.insert(keys.end(), step.keys.at(batch_row, part), step.keys.at(batch_row, part) + k);
      }
      write_best(keys, k, step.merged_keys.at(row));
      finish_row(step, row, record, 0, 1, ColumnReader{&simd_});
    }
  });
}

void CpuBackend::run(const PairMergeStep& step) const {
  in_parallel(step.rows, step.records.parts * kColumnsPerItem, [&](int64_t begin, int64_t end) {
    for (auto batch_row = static_cast<int32_t>(begin); batch_row < end; ++batch_row) {
      const int32_t row = step.first_row + batch_row;
      const PairFactors factors{step.p.of_row(row).factor, step.q.of_row(row).factor};
      PairRecord record;
      for (int32_t part = 0; part < step.records.parts; ++part) {
        record.merge(*step.records.at(batch_row, part), factors);
      }
      finish_pair_row(step, row, record);
    }
  });
}

}  // namespace logitcheck::cpu
