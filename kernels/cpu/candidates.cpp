#include "cpu/candidates.h"

#include <algorithm>
#include <functional>

namespace logitcheck::cpu {

void write_best(std::vector<Key>& keys, int32_t k, Key* out) {
  if (keys.size() > static_cast<size_t>(k)) {
    std::nth_element(keys.begin(), keys.begin() + k, keys.end(), std::greater<>());
  }
  keys.resize(k, kNoKey);
  std::sort(keys.begin(), keys.end(), std::greater<>());
  std::copy(keys.begin(), keys.end(), out);
}

// With twice as many groups as k, few more than k columns reach the floor.
Candidates::Candidates(const Simd& simd, int32_t k)
    : simd_(simd), k_(k), group_maxima_(size_t{kTileStep} * ceil_div(k, kTileStep / 2), -kInfinity) {}

void Candidates::note(const Tile& tile) {
  if (k_ == 0) return;
  float* held = group_maxima_.data() + next_group_;
  for (int i = 0; i < kTileStep; ++i) held[i] = greater(held[i], tile.group_maxima[i]);
  next_group_ = next_group_ + kTileStep == group_maxima_.size() ? 0 : next_group_ + kTileStep;
  tile_maxima_.push_back(tile.max);
}

void Candidates::write(const Row& row, int32_t start, int32_t column_offset, Tile& scratch, Key* out) {
  if (k_ == 0) return;
  const size_t crowded = size_t{2} * k_ + kTileStep;
  Key threshold = make_key(take_floor(), INT32_MAX);
  for (const float max : tile_maxima_) {
    const int32_t first_id = column_offset + start;
    if (make_key(max, first_id) > threshold) {
      int columns[kTileColumns];
      simd_.read(row, start, scratch);
      const int count = simd_.find_at_least(scratch, key_value(threshold), columns);
      for (int i = 0; i < count; ++i) {
        const Key key = make_key(scratch.values[columns[i]], first_id + columns[i]);
        if (key > threshold) keys_.push_back(key);
      }
    }
    if (keys_.size() >= crowded) {
      std::nth_element(keys_.begin(), keys_.begin() + k_ - 1, keys_.end(), std::greater<>());
      keys_.resize(k_);
      threshold = keys_.back();
    }
    start += kTileColumns;
  }
  write_best(keys_, k_, out);
  keys_.clear();
  tile_maxima_.clear();
}

float Candidates::take_floor() {
  const auto kth = group_maxima_.begin() + k_ - 1;
  std::nth_element(group_maxima_.begin(), kth, group_maxima_.end(), std::greater<>());
  const float floor = *kth;
  std::fill(group_maxima_.begin(), group_maxima_.end(), -kInfinity);
  return floor;
}

}  // namespace logitcheck::cpu
