// The filters' kernels: the search for top-p's floor, and a scan that leaves some columns out.
#include "common/filter.h"
#include "cuda/backend.h"
#include "cuda/reduce.cuh"
#include "cuda/tiles.cuh"

namespace logitcheck::cuda {
namespace {

using Tile = FloatTile<2>;

// A bit for each column of a stretch of the row. A thread's group of columns is one byte.
struct ListedColumns {
  static constexpr int32_t kColumns = 1 << 16;
  static constexpr int kWords = kColumns / 32;

  uint32_t words[kWords];

  // Collective. A barrier must lie between this and the last reading.
  LC_DEVICE void mark(const UnlistedScanTask& task, int32_t first) {
#pragma unroll
    for (int i = 0; i < kWords; i += kThreads) words[i + thread_index()] = 0;
    __syncthreads();  // any thread may mark any word
#pragma unroll 1
    for (int32_t i = thread_index(); i < task.query.id_count; i += kThreads) {
      const int32_t at = task.logits.column_of(task.query.id(block_index(), i)) - first;
      if (at >= 0 && at < kColumns) atomicOr(&words[at / 32], 1U << at % 32);
    }
    __syncthreads();  // everyone reads the marks
  }

  LC_DEVICE void drop(Tile& tile, int32_t start) const {
#pragma unroll
    for (int group = 0; group < Tile::kSize; group += kGroupSize) {
      const auto at = static_cast<uint32_t>(Tile::column(start, group));
      const uint32_t bits = words[at / 32] >> at % 32 & 0xff;
      if (bits == 0) continue;
#pragma unroll
      for (int i = 0; i < kGroupSize; ++i) tile.set(group + i, bits >> i & 1 ? -kInfinity : tile[group + i]);
    }
  }
};

// A block takes a row. Sums move to float64 after each stretch, which keeps rounding from piling up.
template <bool kUsual>
__global__ __launch_bounds__(kThreads,
                             kResidentBlocks) void scan_unlisted_kernel(const UnlistedScanTask task) {
  __shared__ ListedColumns listed;
  __shared__ BlockMax<1> block_max;
  __shared__ BlockSums<2> block_sums;
  const Row row = row_of<kUsual>(task.logits.values, block_index());
  const float factor = task.logits.transform.of_row(block_index()).factor;
  Record& record = *task.records.at(block_index());  // only thread 0 touches it
  if (thread_index() == 0) record = {};
#pragma unroll 1
  for (int32_t first = 0; first < row.columns; first += ListedColumns::kColumns) {
    listed.mark(task, first);
    float max = -kInfinity;
    Sums<float> sums;
#pragma unroll 1
    for (int32_t start = first; start < lesser(first + ListedColumns::kColumns, row.columns);
         start += Tile::kColumns) {
      Tile tile;
      tile.load(row, start);
      prefetch<Tile::kColumns>(row, start + Tile::kColumns, row.columns);
      tile.decode(row);
      listed.drop(tile, start - first);
      if constexpr (!kUsual) tile.cap(task.logits.transform);
      const float new_max = fmaxf(max, tile.max());
      const Frame frame(new_max, factor);
      rebase(sums, max, frame);
      max = new_max;
      Sums<float> fresh;
#pragma unroll
      for (int i = 0; i < Tile::kSize; ++i) fresh.add_column(tile[i], frame);
      sums += fresh;
    }
    float joint[1] = {max};
    block_max.apply(joint);
    rebase(sums, max, Frame(joint[0], factor));
    float totals[] = {sums.mass, sums.moment};
    if (block_sums.apply(totals) && thread_index() == 0)
      record.merge({joint[0], totals[0], totals[1]}, factor);
  }
  const bool is_spoiled =
      __syncthreads_or(task.write_picks(block_index(), thread_index(), kThreads, ColumnReader{}));
  if (thread_index() == 0 && is_spoiled) record.mass = kNaN;
}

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

void CudaBackend::scan_unlisted(const UnlistedScanTask& task) const {
  const bool usual = is_usual(task.logits.values) && !task.logits.transform.is_capped();
  launch(usual ? scan_unlisted_kernel<true> : scan_unlisted_kernel<false>, task.query.rows, stream_, task);
}

void CudaBackend::search_floors(const FloorSearchTask& task) const {
  launch(search_floors_kernel, ceil_div<int64_t>(task.rows, kThreads), stream_, task);
}

void CudaBackend::mass_histogram(const MassHistogramTask& task) const {
  const bool usual = is_usual(task.logits.values) && !task.logits.transform.is_capped();
  launch(usual ? mass_histogram_kernel<true> : mass_histogram_kernel<false>, task.rows, stream_, task);
}

}  // namespace logitcheck::cuda
