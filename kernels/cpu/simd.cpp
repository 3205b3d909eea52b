// Compiled once per instruction set. It exports one table, and must use nothing from the standard
// library that the compiler could emit as a shared inline function; a test checks its symbols.
#include "cpu/simd.h"

#include "cpu/difference_lanes.h"
#include "cpu/lanes.h"

namespace logitcheck::cpu {
namespace {

constexpr int kLanes = Lanes::kCount;

// Sums are taken in runs of this many columns and then added up, which keeps rounding from piling up.
constexpr int kRunColumns = 16 * kLanes;

void prefetch_ahead(const Tile& tile, int column) {
  if (tile.ahead) __builtin_prefetch(tile.ahead + int64_t{column} * tile.ahead_bytes_per_column);
}

float max_of(const Tile& tile, int begin, int end) {
  Lanes best[4] = {Lanes(-kInfinity), Lanes(-kInfinity), Lanes(-kInfinity), Lanes(-kInfinity)};
  for (int i = begin; i < end; i += 4 * kLanes) {
    for (int j = 0; j < 4; ++j) best[j] = at_least(load(tile.values + i + j * kLanes), best[j]);
  }
  return lane_max(at_least(at_least(best[0], best[1]), at_least(best[2], best[3])));
}

template <DType kType>
void read_as(const Row& row, int32_t start, Tile& tile) {
  constexpr int64_t kBytes = element_bytes(kType);
  constexpr int kVectors = kTileStep / kLanes;
  const char* from = row.at(start);
  const int columns = tile.columns;
  const int whole = row.stride == 1 ? columns / kTileStep * kTileStep : 0;
  for (int i = whole; i < columns; i += kLanes) {
    char gathered[kLanes * kBytes] = {};
    for (int j = 0; j < lesser(kLanes, columns - i); ++j) {
      memcpy(gathered + j * kBytes, from + (i + j) * row.stride * kBytes, kBytes);
    }
    store(Lanes::read<kType>(gathered), tile.values + i);
  }
  for (int i = columns; i < tile.padded; ++i) tile.values[i] = -kInfinity;

  Lanes best[kVectors];
  for (Lanes& lanes : best) lanes = Lanes(-kInfinity);
  for (int i = 0; i < whole; i += kTileStep) {
    for (int j = 0; j < kVectors; ++j) {
      const Lanes x = Lanes::read<kType>(from + (i + j * kLanes) * kBytes);
      store(x, tile.values + i + j * kLanes);
      best[j] = at_least(x, best[j]);
    }
  }
  for (int i = whole; i < tile.padded; i += kTileStep) {
    for (int j = 0; j < kVectors; ++j) best[j] = at_least(load(tile.values + i + j * kLanes), best[j]);
  }
  for (int j = 0; j < kVectors; ++j) {
    store(best[j], tile.group_maxima + j * kLanes);
    best[0] = at_least(best[j], best[0]);
  }
  tile.max = lane_max(best[0]);
}

void read(const Row& row, int32_t start, Tile& tile) {
  tile.columns = lesser(kTileColumns, row.columns - start);
  tile.padded = ceil_div(tile.columns, kTileStep) * kTileStep;
  tile.ahead = row.stride == 1 && start + kTileColumns < row.columns ? row.at(start + kTileColumns) : nullptr;
  tile.ahead_bytes_per_column = element_bytes(row.dtype);
  if (row.dtype == DType::kBFloat16) return read_as<DType::kBFloat16>(row, start, tile);
  if (row.dtype == DType::kFloat16) return read_as<DType::kFloat16>(row, start, tile);
  read_as<DType::kFloat32>(row, start, tile);
}

template <DType kType>
void write_as(const Tile& tile, const OutputRow& row, int32_t start) {
  constexpr int64_t kBytes = element_bytes(kType);
  char* to = row.at(start);
  const int columns = tile.columns;
  const int whole = row.stride == 1 ? columns / kLanes * kLanes : 0;
  for (int i = 0; i < whole; i += kLanes) load(tile.values + i).write<kType>(to + i * kBytes);
  for (int i = whole; i < columns; i += kLanes) {
    char rounded[kLanes * kBytes];
    load(tile.values + i).write<kType>(rounded);
    for (int j = 0; j < lesser(kLanes, columns - i); ++j) {
      memcpy(to + (i + j) * row.stride * kBytes, rounded + j * kBytes, kBytes);
    }
  }
}

void write(const Tile& tile, const OutputRow& row, int32_t start) {
  if (row.dtype == DType::kBFloat16) return write_as<DType::kBFloat16>(tile, row, start);
  if (row.dtype == DType::kFloat16) return write_as<DType::kFloat16>(tile, row, start);
  write_as<DType::kFloat32>(tile, row, start);
}

// Replaces each value with change(value, column).
template <class Change>
void rewrite(Tile& tile, Change change) {
  const int end = tile.padded;
  for (int i = 0; i < end; i += kLanes) {
    prefetch_ahead(tile, i);
    store(change(load(tile.values + i), i), tile.values + i);
  }
}

void cap(Tile& tile, const RowTransform& transform) {
  if (!transform.is_capped()) return;
  rewrite(tile,
          [transform](Lanes x, int) { return softcapped(x, transform.softcap, transform.inner_factor); });
  tile.max = max_of(tile, 0, tile.padded);
}

Sums<float> fold_lanes(const Sums<Lanes>& sums) { return {lane_sum(sums.mass), lane_sum(sums.moment)}; }

Sums<float> sums(const Tile& tile, const Frame& frame) {
  Sums<Lanes> total;
  for (int start = 0; start < tile.padded; start += kRunColumns) {
    Sums<Lanes> run;
    const int end = lesser(start + kRunColumns, tile.padded);
    for (int i = start; i < end; i += kLanes) {
      prefetch_ahead(tile, i);
      run.add_column(load(tile.values + i), frame);
    }
    total += run;
  }
  return fold_lanes(total);
}

template <bool kEntropy>
PairSums<float> pair_sums_as(const Tile& p, const Tile& q, int begin, int end, const PairFrame frame) {
  const Lanes close_limit(frame.has_small_pivot() ? kSeriesLimit : 0);
  PairSums<Lanes> total;
  for (int start = begin; start < end; start += kRunColumns) {
    const int run_end = lesser(start + kRunColumns, end);
    // One loop for each kind of vector keeps both within the registers.
    unsigned far_vectors = 0;
    PairSums<Lanes> run;
    for (int i = start; i < run_end; i += kLanes) {
      prefetch_ahead(p, i);
      prefetch_ahead(q, i);
      const Lanes a = load(p.values + i);
      const Lanes b = load(q.values + i);
      const Lanes gap = frame.close_gap(a, b);
      if (all(magnitude(gap) < close_limit)) {
        run.add_close<kEntropy>(a, b, gap, frame);
      } else {
        far_vectors |= 1U << (i - start) / kLanes;
      }
    }
    run.finish_close();
    for (; far_vectors != 0; far_vectors &= far_vectors - 1) {
      const int i = start + __builtin_ctz(far_vectors) * kLanes;
      const Lanes a = load(p.values + i);
      const Lanes b = load(q.values + i);
      run.add_any<kEntropy>(a, b, frame.any_gap(a, b), frame);
    }
    total += run;
  }
  return {fold_lanes(total.p), fold_lanes(total.q), lane_sum(total.gap), lane_sum(total.excess)};
}

PairSums<float> pair_sums(const Tile& a, const Tile& b, int begin, int end, const PairFrame& frame,
                          bool with_entropy) {
  return with_entropy ? pair_sums_as<true>(a, b, begin, end, frame)
                      : pair_sums_as<false>(a, b, begin, end, frame);
}

float sum(const Tile& tile) {
  const int whole = tile.columns / kLanes * kLanes;
  Lanes total(0.0f);
  for (int i = 0; i < whole; i += kLanes) {
    prefetch_ahead(tile, i);
    total = total + load(tile.values + i);
  }
  float rest = 0;
  for (int i = whole; i < tile.columns; ++i) rest += tile.values[i];
  return lane_sum(total) + rest;
}

int count_above(const Tile& tile, float value) {
  Lanes count(0.0f);
  for (int i = 0; i < tile.padded; i += kLanes) {
    count = count + select(Lanes(value) < load(tile.values + i), Lanes(1.0f), Lanes(0.0f));
  }
  return static_cast<int>(lane_sum(count));
}

int find_at_least(const Tile& tile, float floor, int* columns) {
  int count = 0;
  const int end = tile.padded;
  for (int i = 0; i < end; i += 4 * kLanes) {
    Lanes best(-kInfinity);
    for (int j = 0; j < 4; ++j) best = at_least(load(tile.values + i + j * kLanes), best);
    if (bits_of(Lanes(floor) <= best) == 0) continue;
    uint64_t found = 0;
    for (int j = 0; j < 4; ++j) {
      found |= uint64_t{bits_of(Lanes(floor) <= load(tile.values + i + j * kLanes))} << j * kLanes;
    }
    for (; found != 0; found &= found - 1) columns[count++] = i + __builtin_ctzll(found);
  }
  while (count > 0 && columns[count - 1] >= tile.columns) --count;
  return count;
}

// The lambdas take copies: a reference might alias the tile, and would be reloaded after every store.
void log_softmax(Tile& tile, const Softmax& softmax, float lowest) {
  rewrite(tile, [softmax, lowest](Lanes x, int) { return softmax.finite_logprob(x, lowest); });
}

void stats_gradient(Tile& tile, const Tile* direct, const Softmax& softmax, StatsUpstream upstream) {
  rewrite(tile, [softmax, upstream, direct](Lanes x, int i) {
    const Lanes shared = upstream.shared_part(softmax, x);
    return softmax.to_input<true>(x, direct ? shared + load(direct->values + i) : shared);
  });
}

void kl_gradient(Tile& a, Tile& b, const Softmax& p, const Softmax& q, KlUpstream upstream) {
  rewrite(a, [&b, p, q, upstream](Lanes p_value, int i) {
    prefetch_ahead(b, i);
    Lanes q_value = load(b.values + i);
    upstream.to_gradients<true>(p, q, p_value, q_value);
    store(q_value, b.values + i);
    return p_value;
  });
}

}  // namespace

const Simd LOGITCHECK_SIMD_TABLE = {read,
                                    write,
                                    cap,
                                    sums,
                                    pair_sums,
                                    max_of,
                                    sum,
                                    count_above,
                                    find_at_least,
                                    log_softmax,
                                    stats_gradient,
                                    kl_gradient,
                                    difference_of_group};

}  // namespace logitcheck::cpu
