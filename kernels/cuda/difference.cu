// The difference kernel: a block scans a group of pieces, a warp to a piece, and a second kernel folds.
#include <cub/warp/warp_reduce.cuh>

#include "common/difference.h"
#include "cuda/backend.h"
#include "cuda/formats.cuh"
#include "cuda/reduce.cuh"

namespace logitcheck::cuda {
namespace {

// A lane takes this many neighbouring columns at a time: 16 bytes of bfloat16.
constexpr int kBatch = 8;

// The float64 sums alone fill 48 registers, so these kernels get twice the others' share.
constexpr int kResidentDifferenceBlocks = kResidentBlocks / 2;

template <class Format>
LC_DEVICE void read_words(const char* from, float (&values)[kBatch]) {
  constexpr int kPerLoad = 4 * Format::kPerWord;
#pragma unroll
  for (int first = 0; first < kBatch; first += kPerLoad) {
    const uint4 loaded = __ldg(reinterpret_cast<const uint4*>(from) + first / kPerLoad);
    const uint32_t words[] = {loaded.x, loaded.y, loaded.z, loaded.w};
#pragma unroll
    for (int i = 0; i < kPerLoad; ++i) {
      values[first + i] = Format::unpack(words[i / Format::kPerWord], i % Format::kPerWord);
    }
  }
}

// For bfloat16, float16 and float32. An unaligned batch holds the same columns, in narrower loads.
LC_DEVICE void read_batch(const Elements& elements, int64_t start, float (&values)[kBatch]) {
  const auto dtype = static_cast<DType>(elements.type);
  const Row row{elements.as<char>() + start * element_bytes(dtype), dtype, kBatch, 1};
  if (reinterpret_cast<uintptr_t>(row.data) % sizeof(uint4) != 0) {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) values[i] = ColumnReader{}.read(row, i);
  } else if (dtype == DType::kFloat32) {
    read_words<Float32>(row.data, values);
  } else if (dtype == DType::kBFloat16) {
    read_words<BFloat16>(row.data, values);
  } else {
    read_words<Float16>(row.data, values);
  }
}

static_assert(static_cast<DType>(ElementType::kBFloat16) == DType::kBFloat16 &&
              static_cast<DType>(ElementType::kFloat16) == DType::kFloat16 &&
              static_cast<DType>(ElementType::kFloat32) == DType::kFloat32);

// One side's finite batches. Most cards have few float64 units, so what float32 does exactly stays in it.
struct FiniteSide {
  double pivot;
  float min = kInfinity;
  float max = -kInfinity;

  LC_DEVICE double add(float value, Moments<double>& moments, Squares<double>& squares) {
    min = fminf(min, value);
    max = fmaxf(max, value);
    const double wide = value;
    moments.add_to_sums(wide - pivot, fabs(wide));
    squares.of_values += wide * wide;
    return wide;
  }

  LC_DEVICE void add_extremes_to(Moments<double>& moments) const { moments.add_to_extremes(min, max); }
};

// One thread's sums. It meets its columns in rising order, so the first of equal gaps stays the worst.
struct Scanner {
  FiniteSide x_side, y_side;
  DifferenceRecord record;

  // Returns false, having added nothing, if the batch holds NaN or infinity.
  LC_DEVICE bool add_finite_batch(const DifferenceTask& task, int64_t start, Squares<double>& squares) {
    float x[kBatch];
    float y[kBatch];
    read_batch(task.x, start, x);
    read_batch(task.y, start, y);
    float zero_or_nan = 0;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) zero_or_nan = fmaf(x[i], 0, fmaf(y[i], 0, zero_or_nan));
    if (zero_or_nan != 0) return false;
    int unequal = 0;
    int worst = -1;
    // Gaps are never negative, so their bits are in their order.
    auto worst_bits = bit_cast<int64_t>(record.worst.size);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const double wide_x = x_side.add(x[i], record.x, squares);
      const double gap = y_side.add(y[i], record.y, squares) - wide_x;
      squares.of_gaps += gap * gap;
      record.gaps.sum += fabs(gap);
      unequal += x[i] != y[i];
      const int64_t bits = bit_cast<int64_t>(gap) & INT64_MAX;
      if (bits > worst_bits) worst = i;
      worst_bits = greater(worst_bits, bits);
    }
    record.gaps.unequal += unequal;
    if (worst >= 0) record.worst = {bit_cast<double>(worst_bits), static_cast<double>(start + worst)};
    return true;
  }

  LC_DEVICE void add_each(const DifferenceTask& task, int64_t start, int count, Squares<double>& squares) {
#pragma unroll 1
    for (int64_t index = start; index < start + count; ++index) {
      const Exact x = task.x.at(index);
      const Exact y = task.y.at(index);
      record.x.add(x.value, x_side.pivot);
      record.y.add(y.value, y_side.pivot);
      const double gap = record.gaps.add(x.value, y.value, y.residue - x.residue, squares);
      if (gap > record.worst.size) record.worst = {gap, static_cast<double>(index)};
    }
  }

  LC_DEVICE const DifferenceRecord& finish() {
    x_side.add_extremes_to(record.x);
    y_side.add_extremes_to(record.y);
    return record;
  }
};

__global__ void __launch_bounds__(kThreads, kResidentDifferenceBlocks)
    difference_scan(const DifferenceTask task) {
  using WarpSquares = cub::WarpReduce<Squares<double>>;
  __shared__ WarpSquares::TempStorage warp_storage[kWarps];
  __shared__ BlockSum<DifferenceRecord> block_sum;

  const int warp = thread_index() / kWarpSize;
  const int lane = thread_index() % kWarpSize;
  const bool in_batches = task.x.is_logit_type() && task.y.is_logit_type();
  Scanner scanner{{task.x.pivot()}, {task.y.pivot()}, DifferenceRecord::empty()};
  const int64_t end = task.first_piece(block_index() + 1);
  for (int64_t index = task.first_piece(block_index()) + warp; index < end; index += kWarps) {
    const DifferenceTask::Piece piece = task.piece(index);
    Squares<double> squares{};
    for (int column = lane * kBatch; column < piece.count; column += kWarpSize * kBatch) {
      const int count = lesser(piece.count - column, int{kBatch});
      if (in_batches && count == kBatch && scanner.add_finite_batch(task, piece.start + column, squares))
        continue;
      scanner.add_each(task, piece.start + column, count, squares);
    }
    scanner.record.squares = scanner.record.squares + squares;
    if (task.row_squares) {
      // The whole warp shares `index`, so all 32 lanes arrive. Only lane 0 gets the sum.
      squares =
          WarpSquares(warp_storage[warp]).Reduce(squares, [](const auto& a, const auto& b) { return a + b; });
      if (lane == 0) task.piece_squares()[index] = squares;
      __syncwarp();  // before the storage is used again
    }
  }
  const DifferenceRecord total = block_sum.apply(scanner.finish());
  if (thread_index() == 0) task.records()[block_index()] = total;
}

// Every thread folds one row's pieces, and block 0 the groups' records as well.
__global__ void __launch_bounds__(kThreads, 1) difference_merge(const DifferenceTask task) {
  __shared__ BlockSum<DifferenceRecord> block_sum;

  const int64_t row = int64_t{block_index()} * kThreads + thread_index();
  if (task.row_squares && row < task.rows) task.fold_row(row);
  if (block_index() != 0) return;
  auto record = DifferenceRecord::empty();
  for (int64_t group = thread_index(); group < task.groups(); group += kThreads) {
    record = record + task.records()[group];
  }
  record = block_sum.apply(record);
  if (thread_index() == 0) task.finish(record);
}

}  // namespace

void CudaBackend::difference(const DifferenceTask& task) const {
  launch(difference_scan, task.groups(), stream_, task);
  launch(difference_merge, task.row_squares ? ceil_div<int64_t>(task.rows, kThreads) : 1, stream_, task);
}

}  // namespace logitcheck::cuda
