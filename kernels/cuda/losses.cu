// The second read of a pair: the sums of a divergence, or the gradients of both sides.
#include "common/pair_gradients.h"
#include "cuda/backend.h"
#include "cuda/chunks.cuh"
#include "cuda/reduce.cuh"

namespace logitcheck::cuda {
namespace {

using Tile = FloatTile<1>;

// The capped values of both sides.
struct TilePair {
  Tile a;
  Tile b;

  LC_DEVICE TilePair(const PairPass& pair, const Row& p_row, const Row& q_row, int32_t start, int32_t end) {
    a.load(p_row, start);
    b.load(q_row, start);
    prefetch<Tile::kColumns>(p_row, start + Tile::kColumns, end);
    prefetch<Tile::kColumns>(q_row, start + Tile::kColumns, end);
    a.decode(p_row.dtype);
    b.decode(q_row.dtype);
    a.cap(pair.p.transform);
    b.cap(pair.q.transform);
  }
};

// A block takes a row, and each thread adds its columns in a fixed order.
template <class Formula>
__global__ __launch_bounds__(kThreads, kResidentBlocks) void divergence_kernel(const PairPass pair,
                                                                               const Formula formula,
                                                                               DivergenceSums<double>* out) {
  // Sums move to float64 after this many columns, which keeps rounding from piling up.
  constexpr int32_t kRunColumns = 16 * Tile::kColumns;
  __shared__ BlockSum<DivergenceSums<double>> block_sum;
  const Row p_row = pair.p.values.row(block_index());
  const Row q_row = pair.q.values.row(block_index());
  const DivergenceRow<Formula> terms(pair, formula, block_index());
  DivergenceSums<double> total;
  for (int32_t first = 0; first < p_row.columns; first += kRunColumns) {
    const int32_t end = lesser(first + kRunColumns, p_row.columns);
    DivergenceSums<float> run;
#pragma unroll 1
    for (int32_t start = first; start < end; start += Tile::kColumns) {
      const TilePair tiles(pair, p_row, q_row, start, p_row.columns);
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

template <class GradientRow, class Task>
__global__ __launch_bounds__(kThreads,
                             kResidentBlocks) void pair_gradient_kernel(const Task task,
                                                                        const OutputMatrix leading_out,
                                                                        int32_t chunks) {
  const PairGradientPass& pair = task.pair;
  const Chunk chunk(leading_out, chunks);
  const Row p_row = pair.p.values.row(chunk.row);
  const Row q_row = pair.q.values.row(chunk.row);
  const OutputRow p_out = pair.to_p.out.row(chunk.row);
  const OutputRow q_out = pair.to_q.out.row(chunk.row);
  const Softmax p = pair.p_softmax(chunk.row);
  const Softmax q = pair.q_softmax(chunk.row);
  const GradientRow terms(task, chunk.row);
  const bool is_plain = terms.is_plain() && !p.transform().is_capped() && !q.transform().is_capped();
#pragma unroll 1
  for (int32_t start = chunk.start; start < chunk.end; start += Tile::kColumns) {
    TilePair tiles(pair, p_row, q_row, start, chunk.end);
    with_flag(is_plain, [&](auto plain) {
#pragma unroll
      for (int i = 0; i < Tile::kSize; ++i) {
        float p_gradient;
        float q_gradient;
        terms.template at<plain.value>(tiles.a[i], tiles.b[i], p_gradient, q_gradient);
        tiles.a.set(i, p.to_input<!plain.value>(tiles.a[i], p_gradient));
        tiles.b.set(i, q.to_input<!plain.value>(tiles.b[i], q_gradient));
      }
    });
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
  launch(pair_gradient_kernel<GradientRow, Task>, int64_t{pair.rows} * chunks, stream, task,
         pair.to_p.out.data ? pair.to_p.out : pair.to_q.out, chunks);
}

}  // namespace

void CudaBackend::divergence(const DivergenceTask& task) const {
  if (task.divergence.is_jensen_shannon) {
    launch(divergence_kernel<JensenShannon>, task.pair.rows, stream_, task.pair,
           task.divergence.jensen_shannon, task.sums);
  } else {
    launch(divergence_kernel<TotalVariation>, task.pair.rows, stream_, task.pair, TotalVariation{},
           task.sums);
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
