// The search for top-p's floor.
#include "common/filter.h"
#include "cuda/backend.h"
#include "cuda/tiles.cuh"

namespace logitcheck::cuda {
namespace {

using Tile = FloatTile<2>;

__global__ __launch_bounds__(kThreads,
                             kResidentBlocks) void search_floors_kernel(const FloorSearchTask task) {
  const int64_t row = int64_t{block_index()} * kThreads + thread_index();
  if (row < task.rows) task.run(static_cast<int32_t>(row));
}

// Most of a row falls into a few bins, so lanes have copies of their own, and at most two share a bank.
// Shared memory adds only 32 bits at a time: `wrapped` sums the weights modulo 2^32, and `high` their upper
// halves. Those give the whole sum as long as the lower halves' sum is below 2^32.
struct SharedBins {
  static constexpr int kCopies = 16;
  static constexpr int32_t kMostColumns = kCopies << 16;
  static_assert(kBins == kThreads);

  // Side by side, so that one address serves both.
  struct alignas(16) Bin {
    uint32_t wrapped[kCopies];
    uint32_t high[kCopies];
  };
  Bin bins[kBins];

  // This and take() touch only the bin with the thread's own number.
  LC_DEVICE void clear() {
#pragma unroll
    for (int i = 0; i < 2 * kCopies / kVectorWords; ++i)
      reinterpret_cast<uint4*>(&bins[thread_index()])[i] = {};
  }

  // The address in shared memory of this thread's copy in the first bin.
  LC_DEVICE uint32_t own_copy() const {
    return opaque(static_cast<uint32_t>(__cvta_generic_to_shared(&bins[0].wrapped[threadIdx.x % kCopies])));
  }

  // With atomicAdd(), the compiler would build both addresses anew for each column.
  static LC_DEVICE void add(uint32_t own_copy, uint32_t bin, uint32_t weight) {
    asm volatile(
        "{.reg .u32 at, old; mad.lo.u32 at, %0, %1, %2;"
        "atom.shared.add.u32 old, [at], %3; atom.shared.add.u32 old, [at+%4], %5;}" ::"r"(bin),
        "n"(sizeof(Bin)), "r"(own_copy), "r"(weight), "n"(sizeof(Bin::wrapped)), "r"(weight >> 16)
        : "memory");
  }

  LC_DEVICE int64_t take() {
    const Bin& own = bins[thread_index()];
    int64_t mass = 0;
#pragma unroll 1
    for (int i = 0; i < kCopies; ++i) {
      const int copy = (i + thread_index()) % kCopies;  // or all lanes would read one bank
      mass += (int64_t{own.high[copy]} << 16) + (own.wrapped[copy] - (own.high[copy] << 16));
    }
    return mass;
  }
};

// depth_of() in two instructions: the sign's copies decide whether the other 31 bits are inverted.
LC_DEVICE uint32_t quick_depth_of(float value) {
  const int bits = __float_as_int(value);
  uint32_t depth;
  asm("lop3.b32 %0, %1, %2, 0x7fffffff, 0xd2;" : "=r"(depth) : "r"(bits), "r"(bits >> 31));  // a ^ (~b & c)
  return depth;
}

template <bool kUsual>
__global__ __launch_bounds__(kThreads,
                             kResidentBlocks) void mass_histogram_kernel(const MassHistogramTask task) {
  __shared__ SharedBins bins;
  const Row row = row_of<kUsual>(task.logits.values, block_index());
  const FloorSearch& search = task.searches[block_index()];
  const Binning binning(task.logits.transform, search, block_index());
  const uint32_t own_copy = bins.own_copy();
  const int32_t columns = search.shift == FloorSearch::kDone ? 0 : row.columns;
  int64_t mass = 0;
  for (int32_t first = 0; first < columns; first += SharedBins::kMostColumns) {
    const int32_t end = lesser(first + SharedBins::kMostColumns, row.columns);
    bins.clear();
    __syncthreads();  // any thread may add to any bin
#pragma unroll 1
    for (int32_t start = first; start < end; start += Tile::kColumns) {
      Tile tile;
      tile.load(row, start);
      prefetch<Tile::kColumns>(row, start + Tile::kColumns, row.columns);
      tile.decode(row);
      with_flag(!kUsual && binning.transform.is_capped(), [&](auto capped) {
#pragma unroll
        for (int i = 0; i < Tile::kSize; ++i) {
          const uint32_t distance = quick_depth_of(tile[i]) - binning.first;
          if (distance > binning.reach) continue;
          const float x = capped.value ? task.logits.transform.softcap().of_any(tile[i]) : tile[i];
          SharedBins::add(own_copy, lesser(distance >> binning.shift, binning.last_bin),
                          __float2uint_rn(binning.weight(x)));
        }
      });
    }
    __syncthreads();  // a bin is read once everyone has added to it
    mass += bins.take();
  }
  task.masses[int64_t{block_index()} * kBins + thread_index()] = mass;
}

}  // namespace

void CudaBackend::search_floors(const FloorSearchTask& task) const {
  launch(search_floors_kernel, ceil_div<int64_t>(task.rows, kThreads), stream_, task);
}

void CudaBackend::mass_histogram(const MassHistogramTask& task) const {
  const bool usual = is_usual(task.logits.values) && !task.logits.transform.is_capped();
  launch(usual ? mass_histogram_kernel<true> : mass_histogram_kernel<false>, task.rows, stream_, task);
}

}  // namespace logitcheck::cuda
