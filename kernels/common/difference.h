// The elementwise difference of two tensors of any real dtype, summed in float64 in one read.
#pragma once

#include "common/portable.h"

namespace logitcheck {

enum class ElementType : int32_t {
  kBFloat16,
  kFloat16,
  kFloat32,
  kFloat64,
  kInt8,
  kInt16,
  kInt32,
  kInt64,
  kUInt8,
  kUInt16,
  kUInt32,
  kUInt64,
};

// An element is exactly value + residue. Only 64-bit integers beyond 2^53 have a residue.
struct Exact {
  double value;
  double residue;
};

constexpr double kDoubleInfinity = __builtin_huge_val();

LC_INLINE float from_half_bits(uint32_t bits) {
  const uint32_t size = bits & 0x7fff;
  const uint32_t normal = (size << 13) + ((size >= 0x7c00 ? 224U : 112U) << 23);
  const auto subnormal = bit_cast<uint32_t>(static_cast<float>(size) * 0x1p-24f);
  return bit_cast<float>((size < 0x400 ? subnormal : normal) | (bits & 0x8000) << 16);
}

template <class Integer>
LC_INLINE Exact from_wide_integer(Integer whole) {
  // Without its low 11 bits, a 64-bit integer fits a double.
  const auto low = static_cast<double>(static_cast<int32_t>(whole & 0x7ff));
  const auto high = static_cast<double>(whole & ~Integer{0x7ff});
  const double value = high + low;
  return {value, (high - value) + low};
}

// Contiguous elements, aligned to their own size.
struct Elements {
  const void* data = nullptr;
  ElementType type = ElementType::kFloat32;

  LC_INLINE bool is_logit_type() const { return type <= ElementType::kFloat32; }
  LC_INLINE bool has_residues() const { return type == ElementType::kInt64 || type == ElementType::kUInt64; }

  template <class T>
  LC_INLINE const T* as() const {
    return static_cast<const T*>(data);
  }

  LC_INLINE Exact at(int64_t index) const {
    switch (type) {
      case ElementType::kBFloat16:
        return {bit_cast<float>(uint32_t{as<uint16_t>()[index]} << 16), 0};
      case ElementType::kFloat16:
        return {from_half_bits(as<uint16_t>()[index]), 0};
      case ElementType::kFloat32:
        return {as<float>()[index], 0};
      case ElementType::kFloat64:
        return {as<double>()[index], 0};
      case ElementType::kInt8:
        return {static_cast<double>(as<int8_t>()[index]), 0};
      case ElementType::kInt16:
        return {static_cast<double>(as<int16_t>()[index]), 0};
      case ElementType::kInt32:
        return {static_cast<double>(as<int32_t>()[index]), 0};
      case ElementType::kInt64:
        return from_wide_integer(as<int64_t>()[index]);
      case ElementType::kUInt8:
        return {static_cast<double>(as<uint8_t>()[index]), 0};
      case ElementType::kUInt16:
        return {static_cast<double>(as<uint16_t>()[index]), 0};
      case ElementType::kUInt32:
        return {static_cast<double>(as<uint32_t>()[index]), 0};
      default:
        return from_wide_integer(as<uint64_t>()[index]);
    }
  }

  // Moments are summed about this value, so that a large offset does not cancel the variance away.
  LC_INLINE double pivot() const {
    const double first = at(0).value;
    return first - first == 0 ? first : 0;
  }
};

// The sums are templates over D: double, or on the CPU a compiler vector of doubles, whose comparisons
// and ?: work lane by lane. Counts are doubles too, and exact to 2^53.

template <class D>
LC_INLINE D all_lanes(double value) {
  return D{} + value;
}

LC_INLINE double absolute(double x) { return __builtin_fabs(x); }

template <class D>
LC_INLINE D absolute(D x) {
  using Bits = decltype(x < x);
  return D(Bits(x) & INT64_MAX);
}

template <class D, class Condition>
LC_INLINE void count_where(Condition condition, D& count) {
  count = condition ? count + 1 : count;
}

// One side's moments, over its finite elements.
template <class D>
struct Moments {
  D nans, positive_infinities, negative_infinities;
  D sum, squares;  // about the pivot
  D magnitudes, min, max;

  static LC_INLINE Moments empty() {
    const D zero{};
    return {
        zero, zero, zero, zero, zero, zero, all_lanes<D>(kDoubleInfinity), all_lanes<D>(-kDoubleInfinity)};
  }

  LC_INLINE void add_finite(D x, D pivot) {
    add_to_sums(x - pivot, absolute(x));
    add_to_extremes(x, x);
  }

  LC_INLINE void add(D x, D pivot) {
    const auto finite = absolute(x) < kDoubleInfinity;
    add_to_sums(finite ? x - pivot : D{}, finite ? absolute(x) : D{});
    add_to_extremes(finite ? x : min, finite ? x : max);
    count_where(x != x, nans);
    count_where(x == kDoubleInfinity, positive_infinities);
    count_where(x == -kDoubleInfinity, negative_infinities);
  }

  LC_INLINE void add_to_sums(D offset, D size) {
    sum += offset;
    squares += offset * offset;
    magnitudes += size;
  }

  LC_INLINE void add_to_extremes(D low, D high) {
    min = low < min ? low : min;
    max = high > max ? high : max;
  }
};

// The two sums behind rel_diff, which are also wanted row by row.
template <class D>
struct Squares {
  D of_gaps, of_values;

  static LC_INLINE Squares empty() { return {D{}, D{}}; }

  LC_INLINE void add(D x, D y, D gap) {
    of_gaps += gap * gap;
    of_values += x * x + y * y;
  }
};

// Pairs with a non-finite element stay out of the sums. Unless both are NaN or the same infinity they are a
// mismatch: its gap, which both `add`s return, is infinite, and so is its row's sum of squared gaps.
template <class D>
struct Gaps {
  D non_finite, mismatches, unequal, sum;

  static LC_INLINE Gaps empty() { return {D{}, D{}, D{}, D{}}; }

  LC_INLINE D add_finite(D x, D y, D residue, Squares<D>& squares) {
    const D gap = absolute((y - x) + residue);
    squares.add(x, y, gap);
    sum += gap;
    count_where(gap > 0, unequal);
    return gap;
  }

  LC_INLINE D add(D x, D y, D residue, Squares<D>& squares) {
    const auto finite = (absolute(x) < kDoubleInfinity) & (absolute(y) < kDoubleInfinity);
    const auto alike = finite | (x == y) | ((x != x) & (y != y));
    const D gap = add_finite(finite ? x : D{}, finite ? y : D{}, finite ? residue : D{}, squares);
    count_where(finite == 0, non_finite);
    count_where(alike == 0, mismatches);
    squares.of_gaps = alike ? squares.of_gaps : all_lanes<D>(kDoubleInfinity);
    return alike ? gap : all_lanes<D>(kDoubleInfinity);
  }
};

// The largest gap, and among equals the first.
struct WorstGap {
  double size, index;

  LC_INLINE void consider(double gap, double at) {
    if (gap > size || (gap == size && at < index)) *this = {gap, at};
  }
};

struct DifferenceRecord {
  Moments<double> x, y;
  Gaps<double> gaps;
  Squares<double> squares;
  WorstGap worst;

  static LC_INLINE DifferenceRecord empty() {
    return {Moments<double>::empty(), Moments<double>::empty(), {}, {}, {}};
  }
};

LC_INLINE Moments<double> operator+(const Moments<double>& a, const Moments<double>& b) {
  return {a.nans + b.nans,
          a.positive_infinities + b.positive_infinities,
          a.negative_infinities + b.negative_infinities,
          a.sum + b.sum,
          a.squares + b.squares,
          a.magnitudes + b.magnitudes,
          lesser(a.min, b.min),
          greater(a.max, b.max)};
}

LC_INLINE Gaps<double> operator+(const Gaps<double>& a, const Gaps<double>& b) {
  return {a.non_finite + b.non_finite, a.mismatches + b.mismatches, a.unequal + b.unequal, a.sum + b.sum};
}

LC_INLINE Squares<double> operator+(const Squares<double>& a, const Squares<double>& b) {
  return {a.of_gaps + b.of_gaps, a.of_values + b.of_values};
}

LC_INLINE DifferenceRecord operator+(const DifferenceRecord& a, const DifferenceRecord& b) {
  WorstGap worst = a.worst;
  worst.consider(b.worst.size, b.worst.index);
  return {a.x + b.x, a.y + b.y, a.gaps + b.gaps, a.squares + b.squares, worst};
}

// python/logitcheck/ops/difference.py reads these doubles by position.
struct DifferenceResult {
  DifferenceRecord record;
  double x_pivot, y_pivot;
};

// Rows are cut into pieces, and runs of pieces into groups that each yield a record. The cuts depend on
// the shape alone, so the number of threads cannot change a bit of the result.
struct DifferenceTask {
  static constexpr int64_t kPieceColumns = 4096;
  static constexpr int64_t kGroupElements = 8 * kPieceColumns;
  static constexpr int64_t kMaxGroups = 1056;  // four waves of two blocks on an H100's 132 SMs

  int64_t rows = 0;  // both at least 1
  int64_t columns = 0;
  Elements x, y;
  DifferenceResult* result = nullptr;
  Squares<double>* row_squares = nullptr;  // [rows], or null
  double* workspace = nullptr;             // workspace_doubles(), asked after row_squares is set

  struct Piece {
    int64_t start;
    int32_t count;
  };

  LC_INLINE int64_t pieces_per_row() const { return ceil_div(columns, int64_t{kPieceColumns}); }
  LC_INLINE int64_t pieces() const { return rows * pieces_per_row(); }
  LC_INLINE int64_t groups() const {
    return lesser(ceil_div(rows * columns, int64_t{kGroupElements}), int64_t{kMaxGroups});
  }
  LC_INLINE int64_t first_piece(int64_t group) const { return group * pieces() / groups(); }

  LC_INLINE Piece piece(int64_t index) const {
    const int64_t row = index / pieces_per_row();
    const int64_t column = (index - row * pieces_per_row()) * kPieceColumns;
    return {row * columns + column, static_cast<int32_t>(lesser(columns - column, int64_t{kPieceColumns}))};
  }

  LC_INLINE DifferenceRecord* records() const { return reinterpret_cast<DifferenceRecord*>(workspace); }
  LC_INLINE Squares<double>* piece_squares() const {
    return reinterpret_cast<Squares<double>*>(records() + groups());
  }
  LC_INLINE int64_t workspace_doubles() const {
    constexpr int64_t kRecordDoubles = sizeof(DifferenceRecord) / sizeof(double);
    return groups() * kRecordDoubles + (row_squares ? 2 * pieces() : 0);
  }

  LC_INLINE void fold_row(int64_t row) const {
    const Squares<double>* own = piece_squares() + row * pieces_per_row();
    Squares<double> total{};
    for (int64_t i = 0; i < pieces_per_row(); ++i) total = total + own[i];
    row_squares[row] = total;
  }

  LC_INLINE void finish(const DifferenceRecord& total) const { *result = {total, x.pivot(), y.pivot()}; }
};

}  // namespace logitcheck
