// The histogram of a wide 16-bit row. Such a row holds only a few thousand different values, so counting them
// and weighing each once is faster than weighing every column. The masses are the very same integers.
#pragma once

#include "cpu/loss_simd.h"

namespace logitcheck::cpu {

class ValueCounts {
 public:
  // Where a filter or an earlier histogram has ruled out most columns, skipping them is faster still.
  static bool suits(const Row& row, const FloorSearch& search) {
    return row.dtype != DType::kFloat32 && row.stride == 1 && row.columns >= kValues / 4 &&
           search.deepest >= depth_of(bit_cast<uint32_t>(-kInfinity));
  }

  ValueCounts(const Simd& simd, const LossSimd& losses, const Row& row, const Binning& binning,
              int64_t* masses)
      : simd_(simd), losses_(losses), row_(row), binning_(binning), masses_(masses) {}

  void add_row() {
    // Bytes, which stay in the nearest cache. One that wraps round is 256 columns.
    uint8_t counts[kValues] = {};
    const char* data = row_.data;
    const int32_t whole = row_.columns / 4 * 4;
    for (int32_t column = 0; column < whole; column += 4) {
      uint64_t four = load<uint64_t>(data + 2 * int64_t{column});
      // In a run of masks, each count would wait for the one before.
      if (__builtin_expect(four == (four << 16 | four >> 48), 0)) {
        add(static_cast<uint16_t>(four), 4);
        continue;
      }
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i, four >>= 16) {
        const auto value = static_cast<uint16_t>(four);
        if (__builtin_expect(++counts[value] == 0, 0)) add(value, 256);
      }
    }
    for (int32_t column = whole; column < row_.columns; ++column) add(load<uint16_t>(row_.at(column)), 1);
    for (int first = 0; first < kValues; first += 8) {
      if (load<uint64_t>(counts + first) == 0) continue;
      for (int value = first; value < first + 8; ++value) add(static_cast<uint16_t>(value), counts[value]);
    }
    weigh();
  }

 private:
  static constexpr int kValues = 1 << 16;

  template <class T>
  static T load(const void* from) {
    T value;
    memcpy(&value, from, sizeof(value));
    return value;
  }

  void add(uint16_t value, int32_t count) {
    if (size_ > 0 && values_[size_ - 1] == value) {
      counts_[size_ - 1] += count;
      return;
    }
    if (size_ == kTileColumns) weigh();
    values_[size_] = value;
    counts_[size_++] = count;
  }

  // Moves the listed values into the masses.
  void weigh() {
    if (size_ == 0) return;
    Tile tile;
    int32_t weights[kTileColumns];
    simd_.read({reinterpret_cast<const char*>(values_), row_.dtype, size_, 1, row_.floor}, 0, tile);
    losses_.weigh(tile, binning_, weights);
    for (int i = 0; i < size_; ++i) {
      const uint32_t distance = depth_of(bit_cast<uint32_t>(tile.values[i])) - binning_.first;
      if (distance > binning_.reach) continue;
      masses_[lesser(distance >> binning_.shift, binning_.last_bin)] += int64_t{weights[i]} * counts_[i];
    }
    size_ = 0;
  }

  const Simd& simd_;
  const LossSimd& losses_;
  const Row& row_;
  const Binning& binning_;
  int64_t* masses_;
  uint16_t values_[kTileColumns];
  int32_t counts_[kTileColumns];
  int size_ = 0;
};

}  // namespace logitcheck::cpu
