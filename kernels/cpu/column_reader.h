// Single columns, decoded and capped by the code that the scans use, so that both round alike.
#pragma once

#include "cpu/simd.h"

namespace logitcheck::cpu {

struct ColumnReader {
  const Simd* simd;

  float read(const Row& row, int32_t column) const {
    if (row.dtype == DType::kBFloat16) {
      return kept(bit_cast<float>(uint32_t{*reinterpret_cast<const uint16_t*>(row.at(column))} << 16),
                  row.floor);
    }
    Tile tile;
    simd->read({row.at(column), row.dtype, 1, 1, row.floor}, 0, tile);
    return tile.values[0];
  }

  float cap(float x, const RowTransform& transform) const {
    if (!transform.is_capped()) return x;
    Tile tile;
    simd->read({reinterpret_cast<const char*>(&x), DType::kFloat32, 1, 1}, 0, tile);
    simd->cap(tile, transform);
    return tile.values[0];
  }
};

}  // namespace logitcheck::cpu
