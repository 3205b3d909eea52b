#include "cpu/candidates.h"

#include <algorithm>
#include <functional>
#include <utility>

namespace logitcheck::cpu {

namespace {

// From this many, passes over all of them beat a comparison's mispredicted branches.
constexpr size_t kMany = 256;

}  // namespace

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
      // Later ids lose a tie with the threshold. Rows of masks have little else.
      const float value = key_value(threshold);
      const float floor = first_id > key_id(threshold) ? std::nextafter(value, kInfinity) : value;
      const int count = simd_.find_at_least(row, start, floor, scratch, columns);
      for (int i = 0; i < count; ++i) {
        const Key key = make_key(scratch.values[columns[i]], first_id + columns[i]);
        if (key > threshold) keys_.push_back(key);
      }
    }
    if (keys_.size() >= crowded) {
      keep_best();
      threshold = keys_.back();
    }
    start += kTileColumns;
  }
  keep_best();
  std::copy(keys_.begin(), keys_.end(), out);
  keys_.clear();
  tile_maxima_.clear();
}

// Leaves k keys in falling order, padded with kNoKey.
void Candidates::keep_best() {
  if (keys_.size() < kMany) {
    std::sort(keys_.begin(), keys_.end(), std::greater<>());
  } else {
    // A stable sort by the logits' bytes, of which most are the same in all keys.
    Key varying = 0;
    for (const Key key : keys_) varying |= key ^ keys_.front();
    spare_keys_.resize(keys_.size());
    for (int shift = 32; shift < 64; shift += 8) {
      if ((varying >> shift & 0xff) == 0) continue;
      uint32_t places[256] = {};
      for (const Key key : keys_) ++places[~key >> shift & 0xff];
      uint32_t before = 0;
      for (uint32_t& place : places) before += std::exchange(place, before);
      for (const Key key : keys_) spare_keys_[places[~key >> shift & 0xff]++] = key;
      keys_.swap(spare_keys_);
    }
  }
  keys_.resize(k_, kNoKey);
}

float Candidates::take_floor() {
  float floor = -kInfinity;
  if (group_maxima_.size() == kTileStep) {
    floor = simd_.kth_of_step(group_maxima_.data(), k_);
  } else {
    // A bit at a time, until few more than k lie above it.
    const auto groups = static_cast<int>(lesser(group_maxima_.size(), size_t{1} << 24));
    Key found = 0;
    for (int bit = 63, above = groups; bit >= 32 && above > k_ + k_ / 16; --bit) {
      const Key tried = found | Key{1} << bit;
      const int count = simd_.count_above(group_maxima_.data(), groups, key_value(tried));
      if (count < k_) continue;
      found = tried;
      above = count;
    }
    floor = key_value(found);
  }
  std::fill(group_maxima_.begin(), group_maxima_.end(), -kInfinity);
  return floor;
}

}  // namespace logitcheck::cpu
