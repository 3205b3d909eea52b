// Kernels that write a value per column: log-softmax and the gradients. One read and one write.
#include "common/softmax.h"
#include "cuda/backend.h"
#include "cuda/chunks.cuh"
#include "cuda/reduce.cuh"

namespace logitcheck::cuda {
namespace {

__global__ __launch_bounds__(kThreads, kResidentBlocks) void log_softmax_kernel(const LogSoftmaxTask task,
                                                                                int32_t chunks) {
  using Tile = FloatTile<2>;
  const Chunk chunk(task.out, chunks);
  const Row row = task.logits.values.row(chunk.row);
  const OutputRow out = task.out.row(chunk.row);
  const Softmax softmax(*task.records.at(chunk.row), task.logits.transform.of_row(chunk.row));
  const float lowest = lowest_finite(out.dtype);
#pragma unroll 1
  for (int32_t start = chunk.start; start < chunk.end; start += Tile::kColumns) {
    Tile tile;
    fetch(tile, row, start, chunk);
    tile.decode(row);
    tile.cap(task.logits.transform);
#pragma unroll
    for (int i = 0; i < Tile::kSize; ++i) tile.set(i, softmax.finite_logprob(tile[i], lowest));
    tile.store(out, start);
  }
}

// Rewrites the columns that ids name, so that their sum is rounded to the output's format only once.
LC_DEVICE void write_id_columns(const StatsGradientTask& task, const Chunk& chunk, const Softmax& softmax,
                                StatsUpstream upstream) {
  const int64_t* ids = task.sorted_ids + int64_t{chunk.row} * task.id_count;
  const float* id_upstream = task.id_upstream + int64_t{chunk.row} * task.id_count;
  for (int32_t i = thread_index(); i < task.id_count; i += kThreads) {
    const int32_t column = task.logits.column_of(ids[i]);
    const bool is_repeat = i > 0 && ids[i - 1] == ids[i];
    if (is_repeat || column < greater(chunk.start, 0) || column >= chunk.end) continue;
    float direct = 0;
    for (int32_t j = i; j < task.id_count && ids[j] == ids[i]; ++j) direct += id_upstream[j];
    const float x = softmax.transform().cap(ColumnReader{}.read(task.logits.values.row(chunk.row), column));
    write_column(task.out.row(chunk.row), column,
                 softmax.to_input<true>(x, upstream.shared_part(softmax, x) + direct));
  }
}

template <bool kColumnUpstream>
__global__ __launch_bounds__(kThreads,
                             kResidentBlocks) void stats_gradient_kernel(const StatsGradientTask task,
                                                                         int32_t chunks) {
  using Tile = FloatTile<kColumnUpstream ? 1 : 2>;
  const Chunk chunk(task.out, chunks);
  const Row row = task.logits.values.row(chunk.row);
  const Row direct_row = task.column_upstream.row(chunk.row);
  const OutputRow out = task.out.row(chunk.row);
  const Softmax softmax(*task.records.at(chunk.row), task.logits.transform.of_row(chunk.row));
  const StatsUpstream upstream = StatsUpstream::of(task, chunk.row);
#pragma unroll 1
  for (int32_t start = chunk.start; start < chunk.end; start += Tile::kColumns) {
    Tile tile;
    Tile direct;
    fetch(tile, row, start, chunk);
    if constexpr (kColumnUpstream) {
      fetch(direct, direct_row, start, chunk);
      direct.decode(direct_row);
    }
    tile.decode(row);
    tile.cap(task.logits.transform);
    with_flag(softmax.transform().is_capped(), [&](auto capped) {
#pragma unroll
      for (int i = 0; i < Tile::kSize; ++i) {
        const float shared = upstream.shared_part(softmax, tile[i]);
        tile.set(i, softmax.to_input<capped.value>(tile[i], kColumnUpstream ? shared + direct[i] : shared));
      }
    });
    tile.store(out, start);
  }
  if constexpr (!kColumnUpstream) {
    __syncthreads();  // another thread wrote the id's column above, and must not write it last
    write_id_columns(task, chunk, softmax, upstream);
  }
}

__global__ __launch_bounds__(kThreads,
                             kResidentBlocks) void kl_gradient_kernel(const KlGradientTask task,
                                                                      const OutputMatrix leading_out,
                                                                      int32_t chunks) {
  using Tile = FloatTile<1>;
  const Chunk chunk(leading_out, chunks);
  const Row p_row = task.p.values.row(chunk.row);
  const Row q_row = task.q.values.row(chunk.row);
  const OutputRow p_out = task.p_out.row(chunk.row);
  const OutputRow q_out = task.q_out.row(chunk.row);
  const Softmax p(task.records.at(chunk.row)->p, task.p.transform.of_row(chunk.row));
  const Softmax q(task.records.at(chunk.row)->q, task.q.transform.of_row(chunk.row));
  const KlUpstream upstream{task.upstream[chunk.row], task.kl[chunk.row]};
#pragma unroll 1
  for (int32_t start = chunk.start; start < chunk.end; start += Tile::kColumns) {
    Tile a;
    Tile b;
    fetch(a, p_row, start, chunk);
    fetch(b, q_row, start, chunk);
    a.decode(p_row);
    b.decode(q_row);
    a.cap(task.p.transform);
    b.cap(task.q.transform);
    with_flag(p.transform().is_capped() || q.transform().is_capped(), [&](auto capped) {
#pragma unroll
      for (int i = 0; i < Tile::kSize; ++i) {
        float p_value = a[i];
        float q_value = b[i];
        upstream.to_gradients<capped.value>(p, q, p_value, q_value);
        a.set(i, p_value);
        b.set(i, q_value);
      }
    });
    a.store(p_out, start);
    b.store(q_out, start);
  }
}

__global__ __launch_bounds__(kThreads, kResidentBlocks) void row_sum_kernel(const RowSumTask task) {
  using Tile = FloatTile<2>;
  __shared__ BlockSum<double> block_sum;
  const Row row = task.values.row(block_index());
  double total = 0;
#pragma unroll 1
  for (int32_t start = 0; start < row.columns; start += Tile::kColumns) {
    Tile tile;
    tile.load(row, start);
    prefetch<Tile::kColumns>(row, start + Tile::kColumns, row.columns);
    tile.decode(row);
    float sum = 0;
#pragma unroll
    for (int i = 0; i < Tile::kSize; ++i) sum += Tile::column(start, i) < row.columns ? tile[i] : 0;
    total += sum;
  }
  total = block_sum.apply(total);
  if (thread_index() == 0) task.sums[block_index()] = total;
}

}  // namespace

void CudaBackend::log_softmax(const LogSoftmaxTask& task) const {
  const int32_t chunks = Chunk::count(task.out.columns);
  launch(log_softmax_kernel, int64_t{task.rows} * chunks, stream_, task, chunks);
}

void CudaBackend::stats_gradient(const StatsGradientTask& task) const {
  const int32_t chunks = Chunk::count(task.out.columns);
  const auto kernel = task.column_upstream.data ? stats_gradient_kernel<true> : stats_gradient_kernel<false>;
  launch(kernel, int64_t{task.rows} * chunks, stream_, task, chunks);
}

void CudaBackend::kl_gradient(const KlGradientTask& task) const {
  const int32_t chunks = Chunk::count(task.p.values.columns);
  launch(kl_gradient_kernel, int64_t{task.rows} * chunks, stream_, task,
         task.p_out.data ? task.p_out : task.q_out, chunks);
}

void CudaBackend::row_sum(const RowSumTask& task) const { launch(row_sum_kernel, task.rows, stream_, task); }

}  // namespace logitcheck::cuda
