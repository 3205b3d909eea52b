// Exact top-k of tiles that arrive in column order.
#pragma once

#include <vector>

#include "common/keys.h"
#include "cpu/simd.h"

namespace logitcheck::cpu {

// Writes the best k of `keys` in falling order, padded with kNoKey. Reorders `keys`.
void write_best(std::vector<Key>& keys, int32_t k, Key* out);

class Candidates {
 public:
  Candidates(const Simd& simd, int32_t k) : simd_(simd), k_(k) {}

  void offer(const Tile& tile, int32_t first_id);

  // Writes the list, and starts afresh for another row.
  void write(Key* out);

 private:
  float floor_within(const Tile& tile) const;
  void cut();

  const Simd& simd_;
  int32_t k_;
  std::vector<Key> keys_;
  Key threshold_ = kNoKey;  // the k-th best so far, once there are k
};

}  // namespace logitcheck::cpu
