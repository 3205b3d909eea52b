// Kernels that write a value per column: log-softmax and the gradients. One read and one write.
#include <algorithm>

#include "cpu/chunks.h"

namespace logitcheck::cpu {
namespace {

void read_capped(const Simd& simd, const Logits& logits, const Softmax& softmax, int32_t row, int32_t start,
                 Tile& tile) {
  simd.read(logits.values.row(row), start, tile);
  simd.cap(tile, softmax.transform());
}

// The upstream gradients of the tile's own columns, or null if it has none.
const Tile* direct_upstream(const Simd& simd, const StatsGradientTask& task, int32_t row, int32_t start,
                            int columns, Tile& direct) {
  if (task.column_upstream.data) {
    simd.read(task.column_upstream.row(row), start, direct);
    return &direct;
  }
  const int64_t* ids = task.sorted_ids + int64_t{row} * task.id_count;
  const int64_t first_id = int64_t{task.logits.column_offset} + start;
  const int64_t* begin = std::lower_bound(ids, ids + task.id_count, first_id);
  const int64_t* end = std::lower_bound(begin, ids + task.id_count, first_id + columns);
  if (begin == end) return nullptr;
  std::fill_n(direct.values, kTileColumns, 0.0f);
  for (const int64_t* id = begin; id != end; ++id) {
    direct.values[*id - first_id] += task.id_upstream[id - task.sorted_ids];
  }
  return &direct;
}

}  // namespace

void CpuBackend::log_softmax(const LogSoftmaxTask& task) const {
  for_each_chunk(task.rows, task.out.columns, [&](int32_t row, int32_t first, int32_t end) {
    const Softmax softmax(*task.records.at(row), task.logits.transform.of_row(row));
    Tile tile;
    for (int32_t start = first; start < end; start += kTileColumns) {
      read_capped(simd_, task.logits, softmax, row, start, tile);
      simd_.log_softmax(tile, softmax, lowest_finite(task.out.dtype));
      simd_.write(tile, task.out.row(row), start);
    }
  });
}

void CpuBackend::stats_gradient(const StatsGradientTask& task) const {
  for_each_chunk(task.rows, task.out.columns, [&](int32_t row, int32_t first, int32_t end) {
    const Softmax softmax(*task.records.at(row), task.logits.transform.of_row(row));
    Tile tile;
    Tile direct;
    for (int32_t start = first; start < end; start += kTileColumns) {
      read_capped(simd_, task.logits, softmax, row, start, tile);
      simd_.stats_gradient(tile, direct_upstream(simd_, task, row, start, tile.columns, direct), softmax,
                           StatsUpstream::of(task, row));
      simd_.write(tile, task.out.row(row), start);
    }
  });
}

void CpuBackend::kl_gradient(const KlGradientTask& task) const {
  for_each_chunk(task.rows, task.p.values.columns, [&](int32_t row, int32_t first, int32_t end) {
    const Softmax p(task.records.at(row)->p, task.p.transform.of_row(row));
    const Softmax q(task.records.at(row)->q, task.q.transform.of_row(row));
    Tile a;
    Tile b;
    for (int32_t start = first; start < end; start += kTileColumns) {
      read_capped(simd_, task.p, p, row, start, a);
      read_capped(simd_, task.q, q, row, start, b);
      simd_.kl_gradient(a, b, p, q, {task.upstream[row], task.kl[row]});
      if (task.p_out.data) simd_.write(a, task.p_out.row(row), start);
      if (task.q_out.data) simd_.write(b, task.q_out.row(row), start);
    }
  });
}

void CpuBackend::row_sum(const RowSumTask& task) const {
  in_parallel(task.rows, task.values.columns, [&](int64_t begin, int64_t end) {
    Tile tile;
    for (auto row = static_cast<int32_t>(begin); row < end; ++row) {
      task.sums[row] = 0;
      for (int32_t start = 0; start < task.values.columns; start += kTileColumns) {
        simd_.read(task.values.row(row), start, tile);
        task.sums[row] += simd_.sum(tile);
      }
    }
  });
}

}  // namespace logitcheck::cpu
