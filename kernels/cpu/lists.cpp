// Logits against a list of logprobs.
#include "common/lists.h"

#include <algorithm>
#include <vector>

#include "cpu/backend.h"
#include "cpu/column_reader.h"

namespace logitcheck::cpu {
namespace {

struct OneThread {
  static constexpr int kSize = 1;
  static int first() { return 0; }
  static double sum(double value) { return value; }
  static float max(float value) { return value; }
  static bool any(bool flag) { return flag; }
};

}  // namespace

void CpuBackend::scan_unlisted(const UnlistedScanTask& task) const {
  const Logits& logits = task.logits;
  in_parallel(task.query.rows, logits.values.columns + task.query.id_count, [&](int64_t begin, int64_t end) {
    Tile tile;
    std::vector<int32_t> columns(task.query.id_count);
    for (auto row = static_cast<int32_t>(begin); row < end; ++row) {
      for (int32_t i = 0; i < task.query.id_count; ++i) columns[i] = logits.column_of(task.query.id(row, i));
      std::sort(columns.begin(), columns.end());
      auto listed = std::lower_bound(columns.begin(), columns.end(), 0);
      const bool has_repeats = std::adjacent_find(listed, columns.end()) != columns.end();
      const RowTransform transform = logits.transform.of_row(row);
      Record record;
      for (int32_t start = 0; start < logits.values.columns; start += kTileColumns) {
        simd_.read(logits.values.row(row), start, tile);
        const auto first = listed;
        for (; listed != columns.end() && *listed < start + kTileColumns; ++listed)
          tile.values[*listed - start] = -kInfinity;
        if (listed != first) tile.max = simd_.max(tile, 0, tile.padded);
        simd_.cap(tile, transform);
        const float max = greater(tile.max, static_cast<float>(record.max));
        record.merge(Record::of(max, simd_.sums(tile, Frame(max, transform.factor), nullptr)),
                     transform.factor);
      }
      if (task.write_picks(row, 0, 1, ColumnReader{&simd_}) || has_repeats) record.mass = kNaN;
      *task.records.at(row) = record;
    }
  });
}

void CpuBackend::list_divergence(const ListDivergenceTask& task) const {
  constexpr int64_t kColumnsAnEntry = 128;  // that a scan reads in the same time
  in_parallel(task.query.rows, kColumnsAnEntry * task.query.id_count, [&](int64_t begin, int64_t end) {
    for (auto row = static_cast<int32_t>(begin); row < end; ++row)
      ListRow<OneThread, ColumnReader>(task, row, {&simd_}).run();
  });
}

}  // namespace logitcheck::cpu
