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

// The same for four vectors at a time. The last tile asks for itself.
class Ahead {
 public:
  explicit Ahead(const Tile& tile)
      : from_(tile.ahead ? tile.ahead : reinterpret_cast<const char*>(tile.values)),
        bytes_(tile.ahead_bytes_per_column) {}

  // Inlined early, or GCC takes it for a function without effects and drops the calls.
  LC_INLINE void fetch(int column) const {
    constexpr int kLineBytes = 64;
    const char* first = from_ + int64_t{column} * bytes_;
    for (int i = 0; i < ceil_div(4 * kLanes * 2, kLineBytes); ++i)
      __builtin_prefetch(first + i * (kLineBytes / 2) * bytes_);
    if (bytes_ == 2) return;
    for (int i = 0; i < 4 * kLanes * 2 / kLineBytes; ++i)
      __builtin_prefetch(first + (2 * i + 1) * kLineBytes);
  }

 private:
  const char* from_;
  int64_t bytes_;
};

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

void measure(const Row& row, int32_t start, Tile& tile) {
  tile.columns = lesser(kTileColumns, row.columns - start);
  tile.padded = ceil_div(tile.columns, kTileStep) * kTileStep;
  tile.ahead = row.stride == 1 && start + kTileColumns < row.columns ? row.at(start + kTileColumns) : nullptr;
  tile.ahead_bytes_per_column = element_bytes(row.dtype);
}

void drop_below(Tile& tile, float floor) {
  for (float *at = tile.values, *end = at + tile.padded; at < end; at += kLanes)
    store(kept(load(at), floor), at);
  for (int i = 0; i < kTileStep; i += kLanes)
    store(kept(load(tile.group_maxima + i), floor), tile.group_maxima + i);
  if (tile.max < floor) tile.max = -kInfinity;
}

void read(const Row& row, int32_t start, Tile& tile) {
  measure(row, start, tile);
  if (row.dtype == DType::kBFloat16) read_as<DType::kBFloat16>(row, start, tile);
  if (row.dtype == DType::kFloat16) read_as<DType::kFloat16>(row, start, tile);
  if (row.dtype == DType::kFloat32) read_as<DType::kFloat32>(row, start, tile);
  if (row.has_floor()) drop_below(tile, row.floor);
}

// Two bfloat16 columns to a lane.
using Words = uint32_t __attribute__((vector_size(sizeof(Lanes))));
using SignedHalves = int16_t __attribute__((vector_size(sizeof(Lanes))));
using UnsignedHalves = uint16_t __attribute__((vector_size(sizeof(Lanes))));

Words load_words(const char* from) {
  Words words;
  memcpy(&words, from, sizeof(words));
  return words;
}

Lanes unpack(Words words, int half) {
  return decltype(Lanes::v)(half == 0 ? words << 16 : words & 0xffff0000U);
}

// As integers, the largest signed one is the max, unless all are negative: then the smallest unsigned one is.
// A NaN may hide its group's max, in a row that it spoils anyway.
const char* read_packed(const Row& row, int32_t start, Tile& tile) {
  constexpr int kVectors = kTileStep / (2 * kLanes);
  measure(row, start, tile);
  const char* from = row.at(start);
  if (row.stride != 1) {
    auto* gathered = reinterpret_cast<char*>(tile.values);
    for (int i = 0; i < kTileColumns; ++i) memcpy(gathered + 2 * i, row.at(start + i), 2);
    from = gathered;
  }
  SignedHalves largest[kVectors];
  UnsignedHalves smallest[kVectors];
  for (int j = 0; j < kVectors; ++j) {
    largest[j] = SignedHalves{} - 1;
    smallest[j] = UnsignedHalves{} + 0xff80;
  }
  for (int i = 0; i < kTileColumns; i += kTileStep) {
    for (int j = 0; j < kVectors; ++j) {
      const Words words = load_words(from + 2 * i + j * sizeof(Words));
      const auto as_signed = SignedHalves(words);
      const auto as_unsigned = UnsignedHalves(words);
      largest[j] = as_signed > largest[j] ? as_signed : largest[j];
      smallest[j] = as_unsigned < smallest[j] ? as_unsigned : smallest[j];
    }
  }
  Lanes best(-kInfinity);
  for (int j = 0; j < 2 * kVectors; ++j) {
    const auto words = Words(largest[j / 2] >= 0 ? largest[j / 2] : SignedHalves(smallest[j / 2]));
    const Lanes maxima = at_least(unpack(words, j % 2), Lanes(-kInfinity));
    store(maxima, tile.group_maxima + j * kLanes);
    best = at_least(maxima, best);
  }
  tile.max = lane_max(best);
  return from;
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
  const Softcap softcap = transform.softcap;
  for (float *at = tile.values, *end = at + tile.padded; at < end; at += 4 * kLanes) {
    Lanes reach = magnitude(load(at));
    for (int j = 1; j < 4; ++j) reach = at_least(magnitude(load(at + j * kLanes)), reach);
    if (all(softcap.is_small(reach))) {
#pragma GCC unroll 4
      for (int j = 0; j < 4; ++j) store(softcap.of_small(load(at + j * kLanes)), at + j * kLanes);
    } else {
      for (int j = 0; j < 4; ++j) store(softcap.of_any(load(at + j * kLanes)), at + j * kLanes);
    }
  }
  // Rounding may put another column an ulp above this, which does the sums no harm.
  tile.max = lane_max(transform.softcap.of_any(Lanes(tile.max)));
}

Sums<float> fold_lanes(const Sums<Lanes>& sums) { return {lane_sum(sums.mass), lane_sum(sums.moment)}; }

// Two vectors a step, with sums of their own, because one chain of additions would set the pace.
template <bool kKeepWeights>
Sums<float> sums_as(const Tile& tile, const Frame frame, float* weights) {
  const Ahead ahead(tile);
  const int padded = tile.padded;
  Sums<Lanes> total;
  for (int start = 0; start < padded; start += 2 * kRunColumns) {
    Sums<Lanes> runs[2];
    const int end = lesser(start + 2 * kRunColumns, padded);
    for (int i = start; i < end; i += 4 * kLanes) {
      ahead.fetch(i);
#pragma GCC unroll 4
      for (int j = 0; j < 4; ++j) {
        const Lanes weight = runs[j % 2].add_column(load(tile.values + i + j * kLanes), frame);
        if constexpr (kKeepWeights) store(weight, weights + i + j * kLanes);
      }
    }
    runs[0] += runs[1];
    total += runs[0];
  }
  return fold_lanes(total);
}

Sums<float> sums(const Tile& tile, const Frame& frame, float* weights) {
  return weights ? sums_as<true>(tile, frame, weights) : sums_as<false>(tile, frame, nullptr);
}

float sum_of(const float* values, int count) {
  constexpr float kPlaces[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  Lanes totals[4] = {Lanes(0.0f), Lanes(0.0f), Lanes(0.0f), Lanes(0.0f)};
  int i = 0;
  for (; i + 4 * kLanes <= count; i += 4 * kLanes) {
    for (int j = 0; j < 4; ++j) totals[j] = totals[j] + load(values + i + j * kLanes);
  }
  for (; i < count; i += kLanes) {
    totals[0] = totals[0] +
                select(load(kPlaces) < Lanes(static_cast<float>(count - i)), load(values + i), Lanes(0.0f));
  }
  return lane_sum((totals[0] + totals[1]) + (totals[2] + totals[3]));
}

bool look_far(const Tile& p, const Tile& q, const PairFrame& frame) {
  Lanes far(0.0f);
  for (int i = 0; i < kTileStep; i += kLanes) {
    const Lanes a = load(p.values + i);
    const Lanes b = load(q.values + i);
    const Lanes gap = select(a == b, Lanes(0.0f), frame.any_gap(a, b));
    far = far + select(magnitude(gap) < Lanes(kSeriesLimit), Lanes(0.0f), Lanes(1.0f));
  }
  return 3 * lane_sum(far) > kTileStep;
}

template <bool kEntropy>
CoarseSums coarse_sums_as(const Tile& p, const Tile& q, const PairFrame frame) {
  const Ahead p_ahead(p);
  const Ahead q_ahead(q);
  const int padded = p.padded;
  Sums<Lanes> p_total;
  Sums<Lanes> q_total;
  Lanes cross_total(0.0f);
  Lanes lowest(0.0f);
  for (int start = 0; start < padded; start += kRunColumns) {
    Sums<Lanes> p_run;
    Sums<Lanes> q_run;
    Lanes cross(0.0f);
    const int end = lesser(start + kRunColumns, padded);
    for (int step = start; step < end; step += 4 * kLanes) {
      p_ahead.fetch(step);
      q_ahead.fetch(step);
      for (int j = 0; j < 4; ++j) {
        const Lanes b = load(q.values + step + j * kLanes);
        const Lanes offset = load(p.values + step + j * kLanes) - Lanes(frame.p.shift);
        const Lanes power = offset * Lanes(frame.p.slope);
        const Lanes weight = power_of_two(power);
        const Lanes scaled = multiply_add(b, Lanes(kOverhangScale), Lanes(-frame.q.shift * kOverhangScale));
        const auto is_weightless = power < Lanes(kNoWeight);
        const Lanes q_offset = select(is_weightless, Lanes(0.0f), scaled);
        p_run.mass = p_run.mass + weight;
        p_run.add_moment(weight, offset);
        cross = multiply_add(weight, q_offset, cross);
        lowest = at_most(q_offset, lowest);
        Sums<Lanes> q_sums = q_run;
        q_sums.add_column(b, frame.q);
        q_run = {q_sums.mass, kEntropy ? q_sums.moment : q_run.moment};
      }
    }
    p_total += p_run;
    q_total += q_run;
    cross_total = cross_total + cross;
  }
  return {fold_lanes(p_total), fold_lanes(q_total), lane_sum(cross_total), -lane_max(-lowest)};
}

CoarseSums coarse_sums(const Tile& a, const Tile& b, const PairFrame& frame, bool with_entropy) {
  return with_entropy ? coarse_sums_as<true>(a, b, frame) : coarse_sums_as<false>(a, b, frame);
}

// A function of its own, so that the common loop has the registers to itself.
template <bool kEntropy>
__attribute__((noinline)) PairSums<Lanes> far_sums(const float* p, const float* q, unsigned vectors,
                                                   const PairFrame frame) {
  PairSums<Lanes> sums;
  for (; vectors != 0; vectors &= vectors - 1) {
    const Lanes a = load(p + __builtin_ctz(vectors) * kLanes);
    const Lanes b = load(q + __builtin_ctz(vectors) * kLanes);
    const Lanes gap = frame.any_gap(a, b);
    sums.add_any<kEntropy>(a, b, at_least(gap, Lanes(-kLargestGap)), frame);
    if (bits_of(gap < Lanes(-kLargestGap)) != 0) {
      sums.overhang = sums.overhang + Overhang(frame).of(a, b) + Lanes(Overhang::doubt(frame));
    }
  }
  return sums;
}

template <bool kEntropy>
PairSums<float> pair_sums_as(const Tile& p, const Tile& q, int begin, int end, const PairFrame frame) {
  const Ahead p_ahead(p);
  const Ahead q_ahead(q);
  const Lanes close_limit(frame.has_small_pivot ? kSeriesLimit : 0);
  PairSums<Lanes> total;
  for (int start = begin; start < end; start += kRunColumns) {
    const int run_end = lesser(start + kRunColumns, end);
    unsigned far_vectors = 0;
    PairSums<Lanes> run;
    for (int step = start; step < run_end; step += 4 * kLanes) {
      p_ahead.fetch(step);
      q_ahead.fetch(step);
#pragma GCC unroll 4
      for (int j = 0; j < 4; ++j) {
        const int i = step + j * kLanes;
        const Lanes a = load(p.values + i);
        const Lanes b = load(q.values + i);
        const Lanes gap = frame.close_gap(a, b);
        if (__builtin_expect(all(magnitude(gap) < close_limit), true)) {
          run.add_close<kEntropy>(a, b, gap, frame);
        } else {
          far_vectors |= 1U << (i - start) / kLanes;
        }
      }
    }
    run.finish_close();
    total += run;
    if (far_vectors != 0) total += far_sums<kEntropy>(p.values + start, q.values + start, far_vectors, frame);
  }
  return {fold_lanes(total.p), fold_lanes(total.q), lane_sum(total.gap), lane_sum(total.excess),
          lane_sum(total.overhang)};
}

PairSums<float> pair_sums(const Tile& a, const Tile& b, int begin, int end, const PairFrame& frame,
                          bool with_entropy) {
  return with_entropy ? pair_sums_as<true>(a, b, begin, end, frame)
                      : pair_sums_as<false>(a, b, begin, end, frame);
}

template <bool kEntropy>
bool close_sums_as(const char* p, const char* q, const Ahead p_ahead, const Ahead q_ahead,
                   const PairFrame frame, PairSums<float>& sums) {
  PairSums<Lanes> total;
  for (int start = 0; start < kTileColumns; start += kRunColumns) {
    PairSums<Lanes> run;
    Lanes reach(0.0f);
    for (int step = start; step < start + kRunColumns; step += 4 * kLanes) {
      p_ahead.fetch(step);
      q_ahead.fetch(step);
#pragma GCC unroll 4
      for (int j = 0; j < 4; ++j) {
        const Lanes a = unpack(load_words(p + 2 * step + j / 2 * sizeof(Words)), j % 2);
        const Lanes b = unpack(load_words(q + 2 * step + j / 2 * sizeof(Words)), j % 2);
        const Lanes gap = multiply_add(b - a, Lanes(frame.factor), Lanes(-frame.pivot));
        reach = at_least(magnitude(gap), reach);
        run.add_close<kEntropy>(a, b, gap, frame);
      }
    }
    if (!all(reach < Lanes(kSeriesLimit)) || !all(run.gap == run.gap)) return false;
    run.finish_close();
    total += run;
  }
  sums = {fold_lanes(total.p), fold_lanes(total.q), lane_sum(total.gap), lane_sum(total.excess)};
  return true;
}

bool close_sums(const char* a, const char* b, const Tile& a_tile, const Tile& b_tile, const PairFrame& frame,
                bool with_entropy, PairSums<float>& sums) {
  return (with_entropy ? close_sums_as<true> : close_sums_as<false>)(a, b, Ahead(a_tile), Ahead(b_tile),
                                                                     frame, sums);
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

int count_above(const float* values, int count, float value) {
  Lanes above(0.0f);
  for (int i = 0; i < count; i += kLanes) {
    above = above + select(Lanes(value) < load(values + i), Lanes(1.0f), Lanes(0.0f));
  }
  return static_cast<int>(lane_sum(above));
}

float kth_of_step(const float* values, int k) {
  Lanes kth(-kInfinity);
  for (int i = 0; i < kTileStep; i += 4 * kLanes) {
    Lanes ranks[4] = {Lanes(0.0f), Lanes(0.0f), Lanes(0.0f), Lanes(0.0f)};
    for (int other = 0; other < kTileStep; ++other) {
      for (int j = 0; j < 4; ++j) {
        const auto is_reached = load(values + i + j * kLanes) <= Lanes(values[other]);
        ranks[j] = select(is_reached, ranks[j] + Lanes(1.0f), ranks[j]);
      }
    }
    for (int j = 0; j < 4; ++j) {
      const auto has_enough = Lanes(static_cast<float>(k)) <= ranks[j];
      kth = at_least(select(has_enough, load(values + i + j * kLanes), kth), kth);
    }
  }
  return lane_max(kth);
}

template <DType kType>
int find_as(const char* from, float floor, Tile& tile, int* columns) {
  const auto at = [from](int column) { return Lanes::read<kType>(from + column * element_bytes(kType)); };
  // The steps that hold any are listed first, without a branch: for a large k no branch could be predicted.
  int starts[kTileColumns / kTileStep + 1];
  int steps = 0;
  for (int i = 0, end = tile.padded; i < end; i += kTileStep) {
    Lanes best(-kInfinity);
    for (int j = 0; j < kTileStep; j += kLanes) best = at_least(at(i + j), best);
    starts[steps] = i;
    steps += bits_of(Lanes(floor) <= best) != 0;
  }
  int count = 0;
  for (int step = 0; step < steps; ++step) {
    uint64_t bits = 0;
    for (int j = 0; j < kTileStep; j += kLanes) {
      const Lanes x = at(starts[step] + j);
      store(x, tile.values + starts[step] + j);
      bits |= uint64_t{bits_of(Lanes(floor) <= x)} << j;
    }
    for (; bits != 0; bits &= bits - 1) columns[count++] = starts[step] + __builtin_ctzll(bits);
  }
  while (count > 0 && columns[count - 1] >= tile.columns) --count;
  return count;
}

int find_at_least(const Row& row, int32_t start, float floor, Tile& tile, int* columns) {
  measure(row, start, tile);
  if (row.stride != 1 || tile.columns != tile.padded || floor < row.floor) {
    read(row, start, tile);
    return find_as<DType::kFloat32>(reinterpret_cast<const char*>(tile.values), floor, tile, columns);
  }
  if (row.dtype == DType::kBFloat16) return find_as<DType::kBFloat16>(row.at(start), floor, tile, columns);
  if (row.dtype == DType::kFloat16) return find_as<DType::kFloat16>(row.at(start), floor, tile, columns);
  return find_as<DType::kFloat32>(row.at(start), floor, tile, columns);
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
                                    read_packed,
                                    close_sums,
                                    write,
                                    cap,
                                    sums,
                                    sum_of,
                                    look_far,
                                    coarse_sums,
                                    pair_sums,
                                    max_of,
                                    sum,
                                    count_above,
                                    kth_of_step,
                                    find_at_least,
                                    log_softmax,
                                    stats_gradient,
                                    kl_gradient,
                                    difference_of_group};

}  // namespace logitcheck::cpu
