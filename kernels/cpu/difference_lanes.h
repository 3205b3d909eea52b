// The difference kernel's SIMD part. simd.cpp includes it, once per instruction set.
#pragma once

#include "common/difference.h"
#include "cpu/lanes.h"

namespace logitcheck::cpu {
namespace {

constexpr int kDoubleLanes = Lanes::kCount / 2;
using Doubles = double __attribute__((vector_size(kDoubleLanes * sizeof(double))));

// Both sides of up to kColumns elements, as float64 in L1.
struct DifferenceTile {
  static constexpr int kColumns = 512;

  alignas(64) double x[kColumns];
  alignas(64) double y[kColumns];
  alignas(64) double residues[kColumns];  // y's less x's
  alignas(64) double gaps[kColumns];
};

template <class D>
LC_INLINE D load_doubles(const double* from) {
  D values;
  memcpy(&values, from, sizeof(values));
  return values;
}

// Widens whole vectors, and returns how many elements they cover.
template <DType kType>
int widen_floats(const Elements& elements, int64_t start, int count, double* to) {
  using Floats = decltype(Lanes::v);
  using Wide = double __attribute__((vector_size(2 * sizeof(Floats))));
  constexpr int64_t kBytes = element_bytes(kType);
  const char* from = elements.as<char>() + start * kBytes;
  int i = 0;
  for (; i + Lanes::kCount <= count; i += Lanes::kCount) {
    __builtin_prefetch(from + (i + 2 * DifferenceTile::kColumns) * kBytes);
    const Wide wide = __builtin_convertvector(Lanes::read<kType>(from + i * kBytes).v, Wide);
    memcpy(to + i, &wide, sizeof(wide));
  }
  return i;
}

// With the type a constant, the switch in at() folds away and the compiler vectorises the loop.
template <ElementType kType>
int widen_plain(const Elements& elements, int64_t start, int count, double* to) {
  const Elements typed{elements.data, kType};
  for (int i = 0; i < count; ++i) to[i] = typed.at(start + i).value;
  return count;
}

int widen_vectors(const Elements& elements, int64_t start, int count, double* to) {
  switch (elements.type) {
    case ElementType::kBFloat16:
      return widen_floats<DType::kBFloat16>(elements, start, count, to);
    case ElementType::kFloat16:
      return widen_floats<DType::kFloat16>(elements, start, count, to);
    case ElementType::kFloat32:
      return widen_floats<DType::kFloat32>(elements, start, count, to);
    case ElementType::kFloat64:
      return widen_plain<ElementType::kFloat64>(elements, start, count, to);
    case ElementType::kInt8:
      return widen_plain<ElementType::kInt8>(elements, start, count, to);
    case ElementType::kUInt8:
      return widen_plain<ElementType::kUInt8>(elements, start, count, to);
    case ElementType::kInt32:
      return widen_plain<ElementType::kInt32>(elements, start, count, to);
    default:
      return 0;
  }
}

void widen(const Elements& elements, int64_t start, int count, double* to, double sign, double* residues) {
  for (int i = widen_vectors(elements, start, count, to); i < count; ++i) {
    const Exact exact = elements.at(start + i);
    to[i] = exact.value;
    residues[i] += sign * exact.residue;
  }
}

// Running sums, in vectors for the body of a tile and in plain doubles for its tail.
template <class D>
struct TileSums {
  static constexpr int kStep =
      sizeof(D) / sizeof(double);  // NOLINT(bugprone-sizeof-expression): D may be double

  Moments<D> x, y;
  Gaps<D> gaps;
  Squares<D> squares;

  static LC_INLINE TileSums empty() {
    return {Moments<D>::empty(), Moments<D>::empty(), Gaps<D>::empty(), Squares<D>::empty()};
  }

  // Returns false, having added nothing, where kFinite was wrong to assume. Sets `largest` gap otherwise.
  template <bool kFinite>
  LC_INLINE bool add_gaps(DifferenceTile& tile, int begin, int end, double& largest) {
    Gaps<D> new_gaps = gaps;
    Squares<D> new_squares = squares;
    D max{};
    for (int i = begin; i < end; i += kStep) {
      const D a = load_doubles<D>(tile.x + i);
      const D b = load_doubles<D>(tile.y + i);
      const D residue = load_doubles<D>(tile.residues + i);
      const D gap = kFinite ? new_gaps.add_finite(a, b, residue, new_squares)
                            : new_gaps.add(a, b, residue, new_squares);
      memcpy(tile.gaps + i, &gap, sizeof(gap));
      max = gap > max ? gap : max;
    }
    if (kFinite && !(total(new_squares.of_values) < kDoubleInfinity)) return false;
    gaps = new_gaps;
    squares = new_squares;
    for (int i = 0; i < kStep; ++i) largest = greater(largest, lane(max, i));
    return true;
  }

  template <bool kFinite>
  LC_INLINE void add_moments(const DifferenceTile& tile, int begin, int end, double x_pivot, double y_pivot) {
    Moments<D> a = x;
    Moments<D> b = y;
    for (int i = begin; i < end; i += kStep) {
      if constexpr (kFinite) {
        a.add_finite(load_doubles<D>(tile.x + i), all_lanes<D>(x_pivot));
        b.add_finite(load_doubles<D>(tile.y + i), all_lanes<D>(y_pivot));
      } else {
        a.add(load_doubles<D>(tile.x + i), all_lanes<D>(x_pivot));
        b.add(load_doubles<D>(tile.y + i), all_lanes<D>(y_pivot));
      }
    }
    x = a;
    y = b;
  }

  // Most tiles are finite, so try the cheap form first: NaN or infinity shows in the sum of squares.
  LC_INLINE void add(DifferenceTile& tile, int begin, int end, double x_pivot, double y_pivot,
                     double& largest) {
    if (add_gaps<true>(tile, begin, end, largest)) {
      add_moments<true>(tile, begin, end, x_pivot, y_pivot);
    } else {
      add_gaps<false>(tile, begin, end, largest);
      add_moments<false>(tile, begin, end, x_pivot, y_pivot);
    }
  }

  LC_INLINE Squares<double> take_squares() {
    const Squares<double> taken{total(squares.of_gaps), total(squares.of_values)};
    squares = Squares<D>::empty();
    return taken;
  }

  LC_INLINE void add_to(DifferenceRecord& record) const {
    for (int i = 0; i < kStep; ++i) {
      record.x = record.x + lane_of<Moments>(x, i);
      record.y = record.y + lane_of<Moments>(y, i);
      record.gaps = record.gaps + lane_of<Gaps>(gaps, i);
    }
  }

  static LC_INLINE double lane(D values, int index) {
    if constexpr (kStep == 1) {
      return values;
    } else {
      return values[index];
    }
  }

  static LC_INLINE double total(D values) {
    double sum = 0;
    for (int i = 0; i < kStep; ++i) sum += lane(values, i);
    return sum;
  }

  // One lane of every member of a struct of D.
  template <template <class> class Members>
  static LC_INLINE Members<double> lane_of(const Members<D>& members, int index) {
    constexpr int kMembers = sizeof(Members<double>) / sizeof(double);
    D vectors[kMembers];
    double values[kMembers];
    memcpy(vectors, &members, sizeof(vectors));
    for (int i = 0; i < kMembers; ++i) values[i] = lane(vectors[i], index);
    return load_doubles<Members<double>>(values);
  }
};

void difference_of_group(const DifferenceTask& task, int64_t group) {
  const double x_pivot = task.x.pivot();
  const double y_pivot = task.y.pivot();
  auto record = DifferenceRecord::empty();
  auto body = TileSums<Doubles>::empty();
  auto tail = TileSums<double>::empty();
  DifferenceTile tile;
  const bool has_residues = task.x.has_residues() || task.y.has_residues();
  memset(tile.residues, 0, sizeof(tile.residues));
  const int64_t end = task.first_piece(group + 1);
  for (int64_t index = task.first_piece(group); index < end; ++index) {
    const DifferenceTask::Piece piece = task.piece(index);
    for (int done = 0; done < piece.count; done += DifferenceTile::kColumns) {
      const int64_t start = piece.start + done;
      const int count = lesser(piece.count - done, int{DifferenceTile::kColumns});
      const int in_vectors = count - count % kDoubleLanes;
      if (has_residues) memset(tile.residues, 0, sizeof(tile.residues));
      widen(task.x, start, count, tile.x, -1, tile.residues);
      widen(task.y, start, count, tile.y, 1, tile.residues);
      double largest = 0;
      body.add(tile, 0, in_vectors, x_pivot, y_pivot, largest);
      tail.add(tile, in_vectors, count, x_pivot, y_pivot, largest);
      if (largest > record.worst.size) {
        int first = 0;
        while (tile.gaps[first] != largest) ++first;
        record.worst = {largest, static_cast<double>(start + first)};
      }
    }
    const Squares<double> squares = body.take_squares() + tail.take_squares();
    record.squares = record.squares + squares;
    if (task.row_squares) task.piece_squares()[index] = squares;
  }
  body.add_to(record);
  tail.add_to(record);
  task.records()[group] = record;
}

}  // namespace
}  // namespace logitcheck::cpu
