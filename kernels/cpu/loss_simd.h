// The tile passes of the filters and the losses, compiled once per instruction set like those of simd.h.
#pragma once

#include "common/filter.h"
#include "common/pair_gradients.h"
#include "cpu/simd.h"

namespace logitcheck::cpu {

// Neighbouring columns add to different copies of a bin, so that none waits for the one before it.
constexpr int kBinCopies = 4;
using Bins = int64_t[kBinCopies][kBins + 8];

// Both sides of a tile. The gradients replace the capped values; a `direct` is null or is added to them.
struct GradientTiles {
  Tile& a;
  Tile& b;
  const Softmax& p;
  const Softmax& q;
  const Tile* p_direct;
  const Tile* q_direct;
};

template <class Formula>
using SumPass = DivergenceSums<double> (*)(const Tile& a, const Tile& b, const DivergenceRow<Formula>& row);

template <class GradientRow>
using GradientPass = void (*)(const GradientTiles& tiles, const GradientRow& row);

struct LossSimd {
  // Takes raw values, and returns the mass past the span.
  int64_t (*add_masses)(const Tile& tile, const Binning& binning, Bins& bins);
  // The weights that add_masses() would give the values.
  void (*weigh)(const Tile& tile, const Binning& binning, int32_t* weights);

  SumPass<JensenShannon> jensen_shannon;
  SumPass<TotalVariation> total_variation;
  GradientPass<DivergenceGradientRow<JensenShannon>> jensen_shannon_gradient;
  GradientPass<DivergenceGradientRow<TotalVariation>> total_variation_gradient;
  GradientPass<PairStatsGradientRow> pair_stats_gradient;
};

extern const LossSimd kAvx512LossSimd;
extern const LossSimd kAvx2LossSimd;
extern const LossSimd kPortableLossSimd;

}  // namespace logitcheck::cpu
