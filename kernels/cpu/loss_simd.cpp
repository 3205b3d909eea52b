// Compiled once per instruction set, under the same rules as simd.cpp.
#include "cpu/loss_simd.h"

#include "cpu/lanes.h"

namespace logitcheck::cpu {
namespace {

constexpr int kLanes = Lanes::kCount;

using Vector = decltype(Lanes::v);
using Words = uint32_t __attribute__((vector_size(sizeof(Lanes))));
using Integers = int32_t __attribute__((vector_size(sizeof(Lanes))));

// With the mantissa between 1 / sqrt(2) and sqrt(2), the polynomial is within a relative 2e-7.
inline Lanes binary_log(Lanes x) {
  const Integers exponent = (Integers(x.v) - 0x3f3504f3) >> 23;
  const Lanes f = Lanes(Vector(Words(x.v) - (Words(exponent) << 23))) - Lanes(1.0f);
  // Two chains, which run side by side.
  const Lanes square = f * f;
  Lanes odd = multiply_add(square, Lanes(-0.142376485f), Lanes(-0.249321541f));
  Lanes even = multiply_add(square, Lanes(0.232478295f), Lanes(0.287312746f));
  odd = multiply_add(square, multiply_add(square, odd, Lanes(-0.360223353f)), Lanes(-0.72135295f));
  even = multiply_add(square, multiply_add(square, even, Lanes(0.480915888f)), Lanes(1.442695f));
  return multiply_add(f, multiply_add(f, odd, even), Lanes(__builtin_convertvector(exponent, Vector)));
}

LC_INLINE void prefetch_ahead(const Tile& tile, int column) {
  if (tile.ahead) __builtin_prefetch(tile.ahead + int64_t{column} * tile.ahead_bytes_per_column);
}

bool any(Integers mask) { return !all(Lanes(Vector(mask)) == Lanes(0.0f)); }

LC_INLINE Integers weights_of(Lanes x, const Binning& binning) {
  const Lanes capped = binning.transform.is_capped() ? binning.transform.softcap.of_any(x) : x;
  const Lanes weight = at_most(binning.weight(capped) + Lanes(0.5f), Lanes(Binning::kUnit));
  return __builtin_convertvector(weight.v, Integers);
}

void weigh(const Tile& tile, const Binning& binning, int32_t* weights) {
  for (int i = 0; i < tile.padded; i += kLanes) {
    const Integers whole = weights_of(load(tile.values + i), binning);
    memcpy(weights + i, &whole, sizeof(whole));
  }
}

// Lists the vectors that have a column in a bin, with a weight of 0 for the others, and then adds them up.
template <bool kHasRest>
int64_t add_masses_as(const Tile& tile, const Binning binning, Bins& bins) {
  alignas(64) uint32_t weights[kTileColumns + kLanes];
  alignas(64) uint32_t places[kTileColumns + kLanes];
  // The rest modulo 2^32, and its upper halves: together they give its whole sum.
  Words wrapped = {};
  Words high = {};
  const int end = tile.padded;
  int count = 0;
  for (int i = 0; i < end; i += kLanes) {
    prefetch_ahead(tile, i);
    const Lanes x = load(tile.values + i);
    const Words distance = depth_of(Words(x.v)) - binning.first;
    const Integers is_binned = distance <= binning.span;
    if (!kHasRest && !any(is_binned)) continue;
    const Integers whole = weights_of(x, binning);
    const Integers binned = whole & is_binned;
    if constexpr (kHasRest) {
      const auto rest = Words((whole & (distance <= binning.reach)) - binned);
      wrapped += rest;
      high += rest >> 16;
    }
    if (!any(binned != 0)) continue;
    const Words place = distance >> binning.shift & (kBins - 1);
    memcpy(weights + count, &binned, sizeof(binned));
    memcpy(places + count, &place, sizeof(place));
    count += kLanes;
  }
  for (int i = 0; i < count; i += kBinCopies) {
#pragma GCC unroll 4
    for (int copy = 0; copy < kBinCopies; ++copy) bins[copy][places[i + copy]] += weights[i + copy];
  }
  int64_t rest = 0;
  for (int i = 0; kHasRest && i < kLanes; ++i)
    rest += (int64_t{high[i]} << 16) + (wrapped[i] - (high[i] << 16));
  return rest;
}

int64_t add_masses(const Tile& tile, const Binning& binning, Bins& bins) {
  return (binning.reach > binning.span ? add_masses_as<true> : add_masses_as<false>)(tile, binning, bins);
}

template <bool kPlain, class Formula>
DivergenceSums<double> sums_as(const Tile& a, const Tile& b, const DivergenceRow<Formula> row) {
  const int end = a.padded;
  DivergenceSums<Lanes> sums;
  for (int i = 0; i < end; i += kLanes) {
    prefetch_ahead(a, i);
    prefetch_ahead(b, i);
    row.template add<kPlain>(load(a.values + i), load(b.values + i), sums);
  }
  return {lane_sum(sums.value), lane_sum(sums.q_mean)};
}

template <class Formula>
DivergenceSums<double> sums(const Tile& a, const Tile& b, const DivergenceRow<Formula>& row) {
  return row.is_plain() ? sums_as<true>(a, b, row) : sums_as<false>(a, b, row);
}

// Takes copies: a reference might alias a tile, and would be reloaded after every store.
template <bool kPlain, class GradientRow>
void gradient_as(const GradientTiles tiles, const GradientRow row) {
  const Softmax p = tiles.p;
  const Softmax q = tiles.q;
  const int end = tiles.a.padded;
  for (int i = 0; i < end; i += kLanes) {
    prefetch_ahead(tiles.a, i);
    prefetch_ahead(tiles.b, i);
    const Lanes a = load(tiles.a.values + i);
    const Lanes b = load(tiles.b.values + i);
    Lanes p_gradient;
    Lanes q_gradient;
    row.template at<kPlain>(a, b, p_gradient, q_gradient);
    if (GradientRow::kHasIds && tiles.p_direct) p_gradient = p_gradient + load(tiles.p_direct->values + i);
    if (GradientRow::kHasIds && tiles.q_direct) q_gradient = q_gradient + load(tiles.q_direct->values + i);
    store(p.to_input<!kPlain>(a, p_gradient), tiles.a.values + i);
    store(q.to_input<!kPlain>(b, q_gradient), tiles.b.values + i);
  }
}

template <class GradientRow>
void gradient(const GradientTiles& tiles, const GradientRow& row) {
  const bool is_plain =
      row.is_plain() && !tiles.p.transform().is_capped() && !tiles.q.transform().is_capped();
  is_plain ? gradient_as<true>(tiles, row) : gradient_as<false>(tiles, row);
}

}  // namespace

const LossSimd LOGITCHECK_LOSS_TABLE = {add_masses, weigh, sums, sums, gradient, gradient, gradient};

}  // namespace logitcheck::cpu
