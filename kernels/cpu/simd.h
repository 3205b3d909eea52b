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
  float group_maxima[kTileStep];  // of the columns equal modulo kTileStep, in any order; ignores NaN
  int columns;
  int padded;
  float max;  // ignores NaN

  // The row's next tile, which the arithmetic passes prefetch; null if there is none in sequence.
  const char* ahead;
  int ahead_bytes_per_column;
};

// Enough for a KL that is not small, whatever the gaps.
struct CoarseSums {
  Sums<float> p;
  Sums<float> q;
  float cross;   // sum of p's w * q's offset * kOverhangScale
  float lowest;  // of those scaled offsets, where p has mass in float64
};

struct Simd {
  // Reads up to kTileColumns columns from `start`, at any stride.
  void (*read)(const Row& row, int32_t start, Tile& tile);
  // For kTileColumns bfloat16 columns: everything but the values, which close_sums() takes as they are.
  // Returns where they lie side by side, which for a strided row is in the tile.
  const char* (*read_packed)(const Row& row, int32_t start, Tile& tile);
  // False as soon as a column's gap is beyond the series. The pivot must be small, and the ratio 1.
  bool (*close_sums)(const char* a, const char* b, const Tile& a_tile, const Tile& b_tile,
                     const PairFrame& frame, bool with_entropy, PairSums<float>& sums);
  void (*write)(const Tile& tile, const OutputRow& row, int32_t start);
  void (*cap)(Tile& tile, const RowTransform& transform);

  // `weights` is null, or gets each column's.
  Sums<float> (*sums)(const Tile& tile, const Frame& frame, float* weights);
  // Reads up to a vector beyond the values.
  float (*sum_of)(const float* values, int count);
  // Whether the first columns look like unrelated sides, or masks on one of them.
  bool (*look_far)(const Tile& a, const Tile& b, const PairFrame& frame);
  CoarseSums (*coarse_sums)(const Tile& a, const Tile& b, const PairFrame& frame, bool with_entropy);
  PairSums<float> (*pair_sums)(const Tile& a, const Tile& b, int begin, int end, const PairFrame& frame,
                               bool with_entropy);
  float (*max)(const Tile& tile, int begin, int end);
  float (*sum)(const Tile& tile);

  // `count` is a multiple of kTileStep.
  int (*count_above)(const float* values, int count, float value);
  // The k-th largest of kTileStep values, none of them NaN.
  float (*kth_of_step)(const float* values, int k);
  // Lists, in order, the columns of the tile at `start` whose value is at least `floor`, and returns how many
  // there are. Only their values are sure to be in `tile`.
  int (*find_at_least)(const Row& row, int32_t start, float floor, Tile& tile, int* columns);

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
