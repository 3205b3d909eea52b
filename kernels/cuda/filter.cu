// The filters' kernels: histograms of mass, and a copy without the columns below a floor.
#include "common/filter.h"
#include "cuda/backend.h"
#include "cuda/chunks.cuh"

namespace logitcheck::cuda {
namespace {

using Tile = FloatTile<2>;

__global__ __launch_bounds__(kThreads, kResidentBlocks) void keep_kernel(const KeepTask task,
                                                                         int32_t chunks) {
  const Chunk chunk(task.out, chunks);
  const Row row = task.values.row(chunk.row);
  const OutputRow out = task.out.row(chunk.row);
  const float floor = task.floors[chunk.row];
#pragma unroll 1
  for (int32_t start = chunk.start; start < chunk.end; start += Tile::kColumns) {
    Tile tile;
    fetch(tile, row, start, chunk);
    tile.decode(row.dtype);
#pragma unroll
    for (int i = 0; i < Tile::kSize; ++i) tile.set(i, kept(tile[i], floor));
    tile.store(out, start);
  }
}

// Most of a row falls into a few bins, so lanes have copies of their own, and at most two share a bank.
// Shared memory adds only 32 bits at a time: `wrapped` sums the weights modulo 2^32, and `high` their upper
// halves. Those give the whole sum as long as the lower halves' sum is below 2^32.
struct SharedBins {
  static constexpr int kCopies = 16;
  static constexpr int32_t kMostColumns = kCopies << 16;
  static_assert(kBins == kThreads);

  struct alignas(16) Words {
    uint32_t of_bin[kBins][kCopies];
  };
  Words wrapped;
  Words high;

  // This and take() touch only the bin with the thread's own number.
  LC_DEVICE void clear() {
#pragma unroll
    for (int i = 0; i < kCopies / kVectorWords; ++i) *own(wrapped, i) = *own(high, i) = uint4{};
  }

  LC_DEVICE void add(uint32_t bin, uint32_t weight) {
    atomicAdd(&wrapped.of_bin[bin][threadIdx.x % kCopies], weight);
    atomicAdd(&high.of_bin[bin][threadIdx.x % kCopies], weight >> 16);
  }

  LC_DEVICE int64_t take() {
    int64_t mass = 0;
#pragma unroll 1
    for (int copy = 0; copy < kCopies; ++copy) {
      const uint32_t upper = high.of_bin[thread_index()][copy];
      mass += (int64_t{upper} << 16) + (wrapped.of_bin[thread_index()][copy] - (upper << 16));
    }
    return mass;
  }

  static LC_DEVICE uint4* own(Words& words, int vector) {
    return reinterpret_cast<uint4*>(words.of_bin[thread_index()]) + vector;
  }
};

__global__ __launch_bounds__(kThreads,
                             kResidentBlocks) void mass_histogram_kernel(const MassHistogramTask task) {
  __shared__ SharedBins bins;
  const Row row = task.logits.values.row(block_index());
  const Binning binning(task, block_index());
  int64_t mass = 0;
  for (int32_t first = 0; first < row.columns; first += SharedBins::kMostColumns) {
    const int32_t end = lesser(first + SharedBins::kMostColumns, row.columns);
    bins.clear();
    __syncthreads();  // any thread may add to any bin
#pragma unroll 1
    for (int32_t start = first; start < end; start += Tile::kColumns) {
      Tile tile;
      tile.load(row, start);
      prefetch<Tile::kColumns>(row, start + Tile::kColumns, row.columns);
      tile.decode(row.dtype);
      with_flag(binning.transform.is_capped(), [&](auto capped) {
#pragma unroll
        for (int i = 0; i < Tile::kSize; ++i) {
          const uint32_t distance = depth_of(__float_as_uint(tile[i])) - binning.first;
          if (distance > binning.span) continue;
          const float x = capped.value ? task.logits.transform.softcap().of_any(tile[i]) : tile[i];
          bins.add(distance >> binning.shift, __float2uint_rn(binning.weight(x)));
        }
      });
    }
    __syncthreads();  // a bin is read once everyone has added to it
    mass += bins.take();
  }
  task.masses[int64_t{block_index()} * kBins + thread_index()] = mass;
}

}  // namespace

void CudaBackend::keep(const KeepTask& task) const {
  const int32_t chunks = Chunk::count(task.out.columns);
  launch(keep_kernel, int64_t{task.rows} * chunks, stream_, task, chunks);
}

void CudaBackend::mass_histogram(const MassHistogramTask& task) const {
  launch(mass_histogram_kernel, task.rows, stream_, task);
}

}  // namespace logitcheck::cuda
