// The boundary between code compiled once per instruction set and code compiled once.
// A tile is a few thousand columns as float32, small enough to stay in L1 between passes.
#pragma once

#include "common/difference.h"
#include "common/softmax.h"

namespace logitcheck::cpu {

constexpr int kTileColumns = 2048;

// Tiles are padded with -inf to a multiple of this, so that no pass has a tail.
constexpr int kTileStep = 64;

struct Tile {
  alignas(64) float values[kTileColumns];
  float group_maxima[kTileStep];  // of the raw columns that are equal modulo kTileStep; ignores NaN
  int columns;
  int padded;
  float max;  // ignores NaN

  // The row's next tile, which the arithmetic passes prefetch; null if there is none in sequence.
  const char* ahead;
  int ahead_bytes_per_column;
};

struct Simd {
  // Reads up to kTileColumns columns from `start`, at any stride.
  void (*read)(const Row& row, int32_t start, Tile& tile);
  void (*write)(const Tile& tile, const OutputRow& row, int32_t start);
  void (*cap)(Tile& tile, const RowTransform& transform);

  Sums<float> (*sums)(const Tile& tile, const Frame& frame);
  PairSums<float> (*pair_sums)(const Tile& a, const Tile& b, int begin, int end, const PairFrame& frame,
                               bool with_entropy);
  float (*max)(const Tile& tile, int begin, int end);
  float (*sum)(const Tile& tile);

  int (*count_above)(const Tile& tile, float value);
  // Writes the columns whose value is at least `floor`, in order, and returns how many there are.
  int (*find_at_least)(const Tile& tile, float floor, int* columns);

  // These replace capped values with results. `direct` may be null.
  void (*log_softmax)(Tile& tile, const Softmax& softmax, float lowest);
  void (*stats_gradient)(Tile& tile, const Tile* direct, const Softmax& softmax, StatsUpstream upstream);
  void (*kl_gradient)(Tile& a, Tile& b, const Softmax& p, const Softmax& q, KlUpstream upstream);

  void (*difference_of_group)(const DifferenceTask& task, int64_t group);
};

extern const Simd kAvx512Simd;
extern const Simd kAvx2Simd;
extern const Simd kPortableSimd;

}  // namespace logitcheck::cpu
