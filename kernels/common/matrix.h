// A tensor seen as rows and columns, with whatever strides it has.
#pragma once

#include <type_traits>

#include "common/portable.h"

namespace logitcheck {

enum class DType : int32_t { kBFloat16, kFloat16, kFloat32 };

LC_INLINE constexpr int element_bytes(DType dtype) { return dtype == DType::kFloat32 ? 4 : 2; }

LC_INLINE constexpr float lowest_finite(DType dtype) {
  if (dtype == DType::kFloat16) return -65504.0f;
  return dtype == DType::kBFloat16 ? -0x1.fep127f : -FLT_MAX;
}

// Row and column numbers are 32-bit; every offset computed from them is 64-bit.
constexpr int64_t kMaxRows = INT32_MAX;
constexpr int64_t kMaxColumns = int64_t{1} << 30;

// Leading axes, outermost first, after joining those that follow each other in memory.
struct RowLayout {
  static constexpr int kMaxAxes = 6;

  int32_t axes = 1;
  uint32_t sizes[kMaxAxes] = {};
  int64_t strides[kMaxAxes] = {};

  LC_INLINE int64_t offset(uint32_t row) const {
    int64_t elements = 0;
    if (axes > 1) {
      // Unrolled, or a kernel would copy its parameters to local memory to index them.
      LC_UNROLL(kMaxAxes)
      for (int axis = kMaxAxes - 1; axis > 0; --axis) {
        if (axis >= axes) continue;
        elements += (row % sizes[axis]) * strides[axis];
        row /= sizes[axis];
      }
    }
    return elements + row * strides[0];
  }
};

// NaN stays.
template <class F>
LC_INLINE F kept(F x, float floor) {
  return select(x < F(floor), F(-kInfinity), x);
}

// Byte is `const char` for inputs and `char` for outputs. Strides count elements.
template <class Byte>
struct BasicRow {
  Byte* data;
  DType dtype;
  int32_t columns;
  int64_t stride;
  float floor = -kInfinity;  // a value below it reads as -inf

  LC_INLINE bool has_floor() const { return floor > -kInfinity; }
  LC_INLINE Byte* at(int32_t column) const { return data + column * stride * element_bytes(dtype); }
};

template <class Byte>
struct BasicMatrix {
  Byte* data = nullptr;
  DType dtype = DType::kFloat32;
  int32_t columns = 0;
  int64_t column_stride = 1;
  RowLayout layout;
  const float* floors = nullptr;  // [rows], or null; only for inputs

  LC_INLINE float floor(int32_t index) const {
    return std::is_const_v<Byte> && floors ? floors[index] : -kInfinity;
  }

  LC_INLINE BasicRow<Byte> row(int32_t index) const {
    return {data + layout.offset(index) * element_bytes(dtype), dtype, columns, column_stride, floor(index)};
  }
};

using Row = BasicRow<const char>;
using Matrix = BasicMatrix<const char>;
using OutputRow = BasicRow<char>;
using OutputMatrix = BasicMatrix<char>;

}  // namespace logitcheck
