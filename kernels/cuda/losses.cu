// The second read of a pair: the sums of a divergence, or the gradients of both sides.
#include "common/pair_gradients.h"
#include "cuda/backend.h"
#include "cuda/chunks.cuh"
#include "cuda/reduce.cuh"

namespace logitcheck::cuda {
namespace {

using Tile = FloatTile<1>;

bool has_usual_sides(const PairPass& pair) {
  return is_usual(pair.p.values) && is_usual(pair.q.values) && !pair.p.transform.is_capped() &&
         !pair.q.transform.is_capped();
}

// The capped values of both sides.
template <bool kUsual>
struct TilePair {
  Tile a;
  Tile b;

  LC_DEVICE TilePair(const PairPass& pair, const Row& p_row, const Row& q_row, int32_t start, int32_t end) {
    a.load(p_row, start);
    b.load(q_row, start);
    prefetch<Tile::kColumns>(p_row, start + Tile::kColumns, end);
    prefetch<Tile::kColumns>(q_row, start + Tile::kColumns, end);
    a.decode(p_row);
    b.decode(q_row);
    if constexpr (!kUsual) {
      a.cap(pair.p.transform);
      b.cap(pair.q.transform);
    }
  }
};

// A block takes a row, and each thread adds its columns in a fixed order.
template <class Formula, bool kUsual>
__global__ __launch_bounds__(kThreads, kResidentBlocks) void divergence_kernel(const PairPass pair,
                                                                               const Formula formula,
                                                                               DivergenceSums<double>* out) {
  // Sums move to float64 after this many columns, which keeps rounding from piling up.
  constexpr int32_t kRunColumns = 16 * Tile::kColumns;
  __shared__ BlockSum<DivergenceSums<double>> block_sum;
  const Row p_row = row_of<kUsual>(pair.p.values, block_index());
  const Row q_row = row_of<kUsual>(pair.q.values, block_index());
  const DivergenceRow<Formula> terms(pair, formula, block_index());
  DivergenceSums<double> total;
  for (int32_t first = 0; first < p_row.columns; first += kRunColumns) {
    const int32_t end = lesser(first + kRunColumns, p_row.columns);
    DivergenceSums<float> run;
#pragma unroll 1
    for (int32_t start = first; start < end; start += Tile::kColumns) {
      const TilePair<kUsual> tiles(pair, p_row, q_row, start, p_row.columns);
      with_flag(terms.is_plain(), [&](auto plain) {
#pragma unroll
        for (int i = 0; i < Tile::kSize; ++i) terms.template add<plain.value>(tiles.a[i], tiles.b[i], run);
      });
    }
    total = total + DivergenceSums<double>{run.value, run.q_mean};
  }
  total = block_sum.apply(total);
  if (thread_index() == 0) out[block_index()] = terms.finish(total);
}

// Rewrites the columns that one side's ids name, so that their sum is rounded to its format only once.
template <class GradientRow>
LC_DEVICE void write_id_columns(const PairGradientPass& pair, const GradientRow& terms, const Chunk& chunk,
                                bool is_p) {
  const SideGradient& side = is_p ? pair.to_p : pair.to_q;
  if (!side.out.data) return;
  const auto write = [&](int32_t column, float direct) {
    const Softmax p = pair.p_softmax(chunk.row);
    const Softmax q = pair.q_softmax(chunk.row);
    const float a = p.transform().cap(ColumnReader{}.read(pair.p.values.row(chunk.row), column));
    const float b = q.transform().cap(ColumnReader{}.read(pair.q.values.row(chunk.row), column));
    float p_gradient;
    float q_gradient;
    terms.template at<false>(a, b, p_gradient, q_gradient);
    write_column(side.out.row(chunk.row), column,
                 is_p ? p.to_input<true>(a, p_gradient + direct) : q.to_input<true>(b, q_gradient + direct));
  };
  side.for_each_id(pair.p, chunk.row, greater(chunk.start, 0), chunk.end, thread_index(), kThreads, write);
}

template <class GradientRow, class Task, bool kUsual>
__global__ __launch_bounds__(kThreads,
                             kResidentBlocks) void pair_gradient_kernel(const Task task,
                                                                        const OutputMatrix leading_out,
                                                                        int32_t chunks) {
  const PairGradientPass& pair = task.pair;
  const Chunk chunk(leading_out, chunks);
  const Row p_row = row_of<kUsual>(pair.p.values, chunk.row);
  const Row q_row = row_of<kUsual>(pair.q.values, chunk.row);
  const OutputRow p_out = row_of<kUsual>(pair.to_p.out, chunk.row);
  const OutputRow q_out = row_of<kUsual>(pair.to_q.out, chunk.row);
  const Softmax p = pair.p_softmax(chunk.row);
  const Softmax q = pair.q_softmax(chunk.row);
  const GradientRow terms(task, chunk.row);
  const bool is_plain =
      terms.is_plain() && (kUsual || !(p.transform().is_capped() || q.transform().is_capped()));
  const auto to_gradients = [&](Tile& a, Tile& b, auto plain) {
#pragma unroll
    for (int i = 0; i < Tile::kSize; ++i) {
      float p_gradient;
      float q_gradient;
      terms.template at<plain.value>(a[i], b[i], p_gradient, q_gradient);
      a.set(i, p.to_input < !kUsual && !plain.value > (a[i], p_gradient));
      b.set(i, q.to_input < !kUsual && !plain.value > (b[i], q_gradient));
    }
  };
  int32_t start = chunk.start;
  const int shifts = misalignment(p_row.data) | misalignment(q_row.data) | misalignment(p_out.data) |
                     misalignment(q_out.data);
  if (kUsual && is_plain && shifts == 0) {
#pragma unroll 1
    for (; start + Tile::kColumns <= chunk.end; start += Tile::kColumns) {
      Tile a;
      Tile b;
      a.load_plain(p_row.data, start);
      b.load_plain(q_row.data, start);
      prefetch<Tile::kColumns>(p_row, start + Tile::kColumns, chunk.end);
      prefetch<Tile::kColumns>(q_row, start + Tile::kColumns, chunk.end);
      a.decode(p_row);
      b.decode(q_row);
      to_gradients(a, b, std::true_type{});
      if (pair.to_p.out.data) a.store_plain(p_out.data, start);
      if (pair.to_q.out.data) b.store_plain(q_out.data, start);
    }
  }
#pragma unroll 1
  for (; start < chunk.end; start += Tile::kColumns) {
    TilePair<kUsual> tiles(pair, p_row, q_row, start, chunk.end);
    with_flag(is_plain, [&](auto plain) { to_gradients(tiles.a, tiles.b, plain); });
    tiles.a.store(p_out, start);
    tiles.b.store(q_out, start);
  }
  if constexpr (GradientRow::kHasIds) {
    __syncthreads();  // another thread wrote the id's column above, and must not write it last
    write_id_columns(pair, terms, chunk, true);
    write_id_columns(pair, terms, chunk, false);
  }
}

template <class GradientRow, class Task>
void launch_gradient(const Task& task, void* stream) {
  const PairGradientPass& pair = task.pair;
  const int32_t chunks = Chunk::count(pair.p.values.columns);
  const bool usual = has_usual_sides(pair) && is_usual(pair.to_p.out) && is_usual(pair.to_q.out);
  launch(
      usual ? pair_gradient_kernel<GradientRow, Task, true> : pair_gradient_kernel<GradientRow, Task, false>,
      int64_t{pair.rows} * chunks, stream, task, pair.to_p.out.data ? pair.to_p.out : pair.to_q.out, chunks);
}

template <class Formula>
void launch_sums(const DivergenceTask& task, const Formula& formula, void* stream) {
  launch(has_usual_sides(task.pair) ? divergence_kernel<Formula, true> : divergence_kernel<Formula, false>,
         task.pair.rows, stream, task.pair, formula, task.sums);
}

}  // namespace

void CudaBackend::divergence(const DivergenceTask& task) const {
  if (task.divergence.is_jensen_shannon) {
    launch_sums(task, task.divergence.jensen_shannon, stream_);
  } else {
    launch_sums(task, TotalVariation{}, stream_);
  }
}

void CudaBackend::divergence_gradient(const DivergenceGradientTask& task) const {
  if (task.divergence.is_jensen_shannon) {
    launch_gradient<DivergenceGradientRow<JensenShannon>>(task, stream_);
  } else {
    launch_gradient<DivergenceGradientRow<TotalVariation>>(task, stream_);
  }
}

void CudaBackend::pair_stats_gradient(const PairStatsGradientTask& task) const {
  launch_gradient<PairStatsGradientRow>(task, stream_);
}

}  // namespace logitcheck::cuda
