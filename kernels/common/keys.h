// Top-k keys: a logit and its id in one integer, so that a larger key is a better candidate.
// Keys of a row are unique, so the order in which candidates arrive cannot change the result.
#pragma once

#include "common/portable.h"

namespace logitcheck {

using Key = uint64_t;

// Below every logit's key. It fills the lists of shards narrower than k.
constexpr Key kNoKey = 0;

LC_INLINE Key make_key(float value, int32_t id) {
  // -0 and +0 are equal logits, so only their ids may order them.
  const uint32_t bits = value == 0 ? 0 : bit_cast<uint32_t>(value);
  const uint32_t ordered = bits ^ (static_cast<uint32_t>(static_cast<int32_t>(bits) >> 31) | 0x80000000U);
  return Key{ordered} << 32 | ~static_cast<uint32_t>(id);
}

LC_INLINE int32_t key_id(Key key) { return static_cast<int32_t>(~static_cast<uint32_t>(key)); }

// -inf for kNoKey.
LC_INLINE float key_value(Key key) {
  const auto ordered = static_cast<uint32_t>(key >> 32);
  return at_least(bit_cast<float>(ordered >> 31 ? ordered ^ 0x80000000U : ~ordered), -kInfinity);
}

}  // namespace logitcheck
