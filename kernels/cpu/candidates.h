// A span's exact top-k. The scan only notes maxima; from them comes a floor that k columns reach, and just
// the tiles that reach it are read again, from the cache. Keeping a running list costs several times more,
// in mispredicted branches.
#pragma once

#include <vector>

#include "common/keys.h"
#include "cpu/simd.h"

namespace logitcheck::cpu {

class Candidates {
 public:
  Candidates(const Simd& simd, int32_t k);

  // Takes the span's tiles in column order, before any softcap.
  void note(const Tile& tile);

  // Writes the list of the span at `start`, and starts afresh. `scratch` is overwritten.
  void write(const Row& row, int32_t start, int32_t column_offset, Tile& scratch, Key* out);

 private:
  float take_floor();
  void keep_best();

  const Simd& simd_;
  int32_t k_;
  std::vector<float> tile_maxima_;
  std::vector<float> group_maxima_;  // tiles take turns at runs of kTileStep of them
  size_t next_group_ = 0;
  std::vector<Key> keys_;  // equal logits are in the order of their ids
  std::vector<Key> spare_keys_;
};

}  // namespace logitcheck::cpu
