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

void Candidates::offer(const Tile& tile, int32_t first_id) {
  if (k_ == 0 || make_key(tile.max, first_id) <= threshold_) return;
  const int crowded = k_ + std::max(k_ / 2, 8);
  int columns[kTileColumns];
  int count = threshold_ == kNoKey ? kTileColumns : simd_.find_at_least(tile, key_value(threshold_), columns);
  if (count > 2 * int64_t{crowded} || threshold_ == kNoKey) {
    count = simd_.find_at_least(tile, std::max(floor_within(tile), key_value(threshold_)), columns);
  }
  for (int i = 0; i < count; ++i) {
    const Key key = make_key(tile.values[columns[i]], first_id + columns[i]);
    if (key > threshold_) keys_.push_back(key);
  }
  if (keys_.size() >= static_cast<size_t>(threshold_ == kNoKey ? k_ : crowded)) cut();
}

void Candidates::write(Key* out) {
  write_best(keys_, k_, out);
  keys_.clear();
  threshold_ = kNoKey;
}

// A value that k of the tile's columns reach. It spares pushing all of a first or a rising tile.
float Candidates::floor_within(const Tile& tile) const {
  if (k_ > kTileColumns / 4) return -kInfinity;
  const int groups = ceil_div(2 * k_, kTileStep) * kTileStep;
  float maxima[kTileColumns / 2];
  simd_.group_maxima(tile, groups, maxima);
  std::nth_element(maxima, maxima + k_ - 1, maxima + groups, std::greater<>());
  return maxima[k_ - 1];
}

void Candidates::cut() {
  std::nth_element(keys_.begin(), keys_.begin() + k_ - 1, keys_.end(), std::greater<>());
  keys_.resize(k_);
  threshold_ = keys_.back();
}

}  // namespace logitcheck::cpu
