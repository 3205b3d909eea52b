// The filters' and the losses' passes over rows.
#include <algorithm>

#include "cpu/chunks.h"
#include "cpu/loss_simd.h"
#include "cpu/value_counts.h"

namespace logitcheck::cpu {
namespace {

void read_capped(const Simd& simd, const Logits& logits, int32_t row, int32_t start, Tile& tile) {
  simd.read(logits.values.row(row), start, tile);
  simd.cap(tile, logits.transform.of_row(row));
}

template <class Formula>
DivergenceSums<double> sum_row(const Simd& simd, SumPass<Formula> pass, const PairPass& pair,
                               const Formula& formula, int32_t row) {
  const DivergenceRow<Formula> terms(pair, formula, row);
  DivergenceSums<double> sums;
  Tile a;
  Tile b;
  for (int32_t start = 0; start < pair.p.values.columns; start += kTileColumns) {
    read_capped(simd, pair.p, row, start, a);
    read_capped(simd, pair.q, row, start, b);
    sums = sums + pass(a, b, terms);
  }
  return terms.finish(sums);
}

// The upstream gradients of the tile's own columns, or null if it has none.
const Tile* direct_upstream(const SideGradient& side, const Logits& logits, int32_t row, int32_t start,
                            Tile& direct) {
  const Tile* found = nullptr;
  side.for_each_id(logits, row, start, start + kTileColumns, 0, 1, [&](int32_t column, float upstream) {
    if (!found) std::fill_n(direct.values, kTileColumns, 0.0f);
    direct.values[column - start] = upstream;
    found = &direct;
  });
  return found;
}

template <class GradientRow, class Task>
auto gradient_of_chunk(const Simd& simd, GradientPass<GradientRow> pass, const Task& task) {
  return [&simd, pass, &task](int32_t row, int32_t first, int32_t end) {
    const PairGradientPass& pair = task.pair;
    const GradientRow terms(task, row);
    const Softmax p = pair.p_softmax(row);
    const Softmax q = pair.q_softmax(row);
    Tile a;
    Tile b;
    Tile p_direct;
    Tile q_direct;
    for (int32_t start = first; start < end; start += kTileColumns) {
      read_capped(simd, pair.p, row, start, a);
      read_capped(simd, pair.q, row, start, b);
      pass({a, b, p, q, direct_upstream(pair.to_p, pair.p, row, start, p_direct),
            direct_upstream(pair.to_q, pair.q, row, start, q_direct)},
           terms);
      if (pair.to_p.out.data) simd.write(a, pair.to_p.out.row(row), start);
      if (pair.to_q.out.data) simd.write(b, pair.to_q.out.row(row), start);
    }
  };
}

}  // namespace

void CpuBackend::search_floors(const FloorSearchTask& task) const {
  in_parallel(task.rows, kBins, [&](int64_t begin, int64_t end) {
    for (auto row = static_cast<int32_t>(begin); row < end; ++row) task.run(row);
  });
}

void CpuBackend::mass_histogram(const MassHistogramTask& task) const {
  in_parallel(task.rows, task.logits.values.columns + kBinCopies * kBins, [&](int64_t begin, int64_t end) {
    Tile tile;
    for (auto row = static_cast<int32_t>(begin); row < end; ++row) {
      int64_t* masses = task.masses + int64_t{row} * kBins;
      std::fill_n(masses, kBins, 0);
      if (task.searches[row].shift == FloorSearch::kDone) continue;
      const Binning binning(task.logits.transform, task.searches[row], row);
      const Row values = task.logits.values.row(row);
      if (ValueCounts::suits(values, task.searches[row])) {
        ValueCounts(simd_, losses_, values, binning, masses).add_row();
        continue;
      }
      Bins bins = {};
      for (int32_t start = 0; start < values.columns; start += kTileColumns) {
        simd_.read(values, start, tile);
        masses[binning.last_bin] += losses_.add_masses(tile, binning, bins);
      }
      for (const auto& copy : bins) {
        for (int bin = 0; bin < kBins; ++bin) masses[bin] += copy[bin];
      }
    }
  });
}

void CpuBackend::divergence(const DivergenceTask& task) const {
  in_parallel(task.pair.rows, 2 * int64_t{task.pair.p.values.columns}, [&](int64_t begin, int64_t end) {
    for (auto row = static_cast<int32_t>(begin); row < end; ++row) {
      task.sums[row] =
          task.divergence.is_jensen_shannon
              ? sum_row(simd_, losses_.jensen_shannon, task.pair, task.divergence.jensen_shannon, row)
              : sum_row(simd_, losses_.total_variation, task.pair, TotalVariation{}, row);
    }
  });
}

void CpuBackend::divergence_gradient(const DivergenceGradientTask& task) const {
  const int32_t columns = task.pair.p.values.columns;
  if (task.divergence.is_jensen_shannon) {
    for_each_chunk(task.pair.rows, columns, gradient_of_chunk(simd_, losses_.jensen_shannon_gradient, task));
  } else {
    for_each_chunk(task.pair.rows, columns, gradient_of_chunk(simd_, losses_.total_variation_gradient, task));
  }
}

void CpuBackend::pair_stats_gradient(const PairStatsGradientTask& task) const {
  for_each_chunk(task.pair.rows, task.pair.p.values.columns,
                 gradient_of_chunk(simd_, losses_.pair_stats_gradient, task));
}

}  // namespace logitcheck::cpu
