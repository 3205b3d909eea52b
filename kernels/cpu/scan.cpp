// One read of one or two tensors: a record per segment and a top-k list per span.
#include <optional>

#include "cpu/backend.h"
#include "cpu/candidates.h"
#include "cpu/column_reader.h"
#include "cpu/range_masses.h"

namespace logitcheck::cpu {
namespace {

// One side's tiles, with what is taken from their raw values on the way: top-k and rank.
class SideReader {
 public:
  SideReader(const Simd& simd, const SideScan& side, const Query& query, const Plan& plan)
      : simd_(simd), side_(side), query_(query), plan_(plan), candidates_(simd, plan.k) {}

  void start_row(int32_t batch_row) {
    const int32_t row = plan_.first_row + batch_row;
    row_ = side_.logits.values.row(row);
    transform_ = side_.logits.transform.of_row(row);
    target_ = query_.rank ? target_value(side_, query_, row, ColumnReader{&simd_}) : kInfinity;
  }

  // The tile's capped values.
  const Tile& read(int32_t start) {
    simd_.read(row_, start, tile_);
    candidates_.note(tile_);
    if (tile_.max > target_) above_ += simd_.count_above(tile_.values, tile_.padded, target_);
    simd_.cap(tile_, transform_);
    return tile_;
  }

  bool can_stay_packed() const {
    return row_.dtype == DType::kBFloat16 && !transform_.is_capped() && !query_.rank && !row_.has_floor();
  }

  // In place of read(), for a whole tile. If its values are needed after all, unpack() gives them.
  const char* read_packed(int32_t start) {
    const char* packed = simd_.read_packed(row_, start, tile_);
    candidates_.note(tile_);
    return packed;
  }

  const Tile& unpack(int32_t start) {
    simd_.read(row_, start, tile_);
    return tile_;
  }

  const Tile& tile() const { return tile_; }
  float factor() const { return transform_.factor; }
  int64_t take_count_above() { return std::exchange(above_, 0); }

  void finish_span(int32_t batch_row, int32_t span) {
    const int32_t start = span * plan_.segments_per_span * kSegmentColumns;
    candidates_.write(row_, start, side_.logits.column_offset, tile_, side_.keys.at(batch_row, span));
  }

 private:
  Tile tile_;
  const Simd& simd_;
  const SideScan& side_;
  const Query& query_;
  const Plan& plan_;
  Candidates candidates_;
  Row row_{};
  RowTransform transform_{};
  float target_ = 0;
  int64_t above_ = 0;
};

// Calls scan(batch_row, segment, first column, end column) for the segments of the spans in a range.
template <class Scan, class... Readers>
void for_each_segment(const Plan& plan, int32_t columns, int64_t begin, int64_t end, Scan scan,
                      Readers&... readers) {
  for (int64_t item = begin; item < end; ++item) {
    const auto batch_row = static_cast<int32_t>(item / plan.spans);
    const auto span = static_cast<int32_t>(item % plan.spans);
    (readers.start_row(batch_row), ...);
    const int32_t end_segment = lesser((span + 1) * plan.segments_per_span, plan.segments);
    for (int32_t segment = span * plan.segments_per_span; segment < end_segment; ++segment) {
      scan(batch_row, segment, segment * kSegmentColumns, lesser((segment + 1) * kSegmentColumns, columns));
    }
    (readers.finish_span(batch_row, span), ...);
  }
}

class PairScanner {
 public:
  PairScanner(const Simd& simd, PairFactors factors, bool with_entropy)
      : simd_(simd), factors_(factors), with_entropy_(with_entropy) {}

  PairRecord scan(const Tile& a, const Tile& b) const {
    const PairFrame frame = frame_of(a.max, b.max);
    if (simd_.look_far(a, b, frame)) {
      if (const std::optional<PairRecord> record = scan_coarsely(a, b, frame)) return *record;
    }
    const PairSums<float> whole = simd_.pair_sums(a, b, 0, a.padded, frame, with_entropy_);
    if (is_well_pivoted(whole)) return PairRecord::of(a.max, b.max, whole, factors_.q);
    PairRecord record;
    for (int begin = 0; begin < a.padded; begin += kTileStep) record.merge(scan_step(a, b, begin), factors_);
    return record;
  }

  // The commonest pair, two nearly equal bfloat16 sides, is never stored as float32.
  std::optional<PairRecord> scan_packed(const char* a, const char* b, const Tile& a_tile,
                                        const Tile& b_tile) const {
    const PairFrame frame = frame_of(a_tile.max, b_tile.max);
    PairSums<float> sums;
    if (!frame.has_small_pivot || !simd_.close_sums(a, b, a_tile, b_tile, frame, with_entropy_, sums) ||
        !is_well_pivoted(sums)) {
      return std::nullopt;
    }
    return PairRecord::of(a_tile.max, b_tile.max, sums, factors_.q);
  }

 private:
  PairFrame frame_of(float p_max, float q_max) const {
    const auto p_factor = static_cast<float>(factors_.p);
    const auto q_factor = static_cast<float>(factors_.q);
    return {p_max, q_max, p_factor, q_factor, factor_ratio(p_factor, q_factor)};
  }

  // As cheap as the close sums. Nothing, unless the tile's own KL is far above their rounding.
  std::optional<PairRecord> scan_coarsely(const Tile& a, const Tile& b, const PairFrame& frame) const {
    constexpr double kLeastShare = 0.05;
    constexpr double kUnderflow = 0x1p-126 * kTileColumns * 1e6;
    const CoarseSums sums = simd_.coarse_sums(a, b, frame, with_entropy_);
    PairRecord record{Record::of(a.max, sums.p), Record::of(b.max, sums.q)};
    const double unit = factors_.q / kOverhangScale;
    const double cross = sums.lowest == -kInfinity ? -kInfinity : sums.cross * unit;
    record.gap = cross - factors_.p * record.p.moment;
    record.excess = record.q.mass - record.p.mass - record.gap;
    if (record.p.mass == 0 || record.gap == -kInfinity) return record;
    const double size = record.p.mass - cross - factors_.p * record.p.moment;
    const double weighted_kl = record.p.mass * log(record.q.mass / record.p.mass) - record.gap;
    if (weighted_kl > kLeastShare * size + kUnderflow * (1 - sums.lowest) * unit) return record;
    return std::nullopt;
  }

  PairRecord scan_step(const Tile& a, const Tile& b, int begin) const {
    const int end = begin + kTileStep;
    const float p_max = simd_.max(a, begin, end);
    const float q_max = simd_.max(b, begin, end);
    const PairSums<float> step = simd_.pair_sums(a, b, begin, end, frame_of(p_max, q_max), with_entropy_);
    if (can_trust(step)) return PairRecord::of(p_max, q_max, step, factors_.q);
    PairRecord record;
    for (int i = begin; i < end; ++i) record.merge(PairRecord::of_column(a.values[i], b.values[i]), factors_);
    return record;
  }

  const Simd& simd_;
  PairFactors factors_;
  bool with_entropy_;
};

int64_t span_columns(const Plan& plan, int32_t columns) {
  return lesser(int64_t{plan.segments_per_span} * kSegmentColumns, int64_t{columns});
}

}  // namespace

void CpuBackend::run(const ScanStep& step) const {
  const Plan& plan = step.plan;
  const int32_t columns = step.side.logits.values.columns;
  in_parallel(int64_t{plan.rows} * plan.spans, span_columns(plan, columns), [&](int64_t begin, int64_t end) {
    SideReader reader(simd_, step.side, step.query, plan);
    RangeMasses ranges(simd_, step);
    const auto scan = [&](int32_t batch_row, int32_t segment, int32_t first_column, int32_t end_column) {
      Record record;
      for (int32_t start = first_column; start < end_column; start += kTileColumns) {
        const Tile& tile = reader.read(start);
        // From the segment's max so far, most tiles merge without an exponential.
        const float max = greater(tile.max, static_cast<float>(record.max));
        const float factor = reader.factor();
        record.merge(Record::of(max, simd_.sums(tile, Frame(max, factor), ranges.weights())), factor);
        if (plan.ranges > 0) ranges.add(tile, batch_row, start, max, factor);
      }
      record.above = reader.take_count_above();
      *step.records.at(batch_row, segment) = record;
    };
    for_each_segment(plan, columns, begin, end, scan, reader);
  });
}

void CpuBackend::run(const PairScanStep& step) const {
  const Plan& plan = step.plan;
  const int32_t columns = step.p.logits.values.columns;
  in_parallel(
      int64_t{plan.rows} * plan.spans, 2 * span_columns(plan, columns), [&](int64_t begin, int64_t end) {
        SideReader p(simd_, step.p, step.query, plan);
        SideReader q(simd_, step.q, step.query, plan);
        const auto scan = [&](int32_t batch_row, int32_t segment, int32_t first_column, int32_t end_column) {
          const PairFactors factors{p.factor(), q.factor()};
          const PairScanner scanner(simd_, factors, step.with_stats);
          PairRecord record;
          int32_t start = first_column;
          // Where one tile is not close, the segment's others will hardly be.
          bool is_close = p.can_stay_packed() && q.can_stay_packed() && factors.p == factors.q;
          for (; is_close && start + kTileColumns <= end_column; start += kTileColumns) {
            const auto close =
                scanner.scan_packed(p.read_packed(start), q.read_packed(start), p.tile(), q.tile());
            is_close = close.has_value();
            record.merge(is_close ? *close : scanner.scan(p.unpack(start), q.unpack(start)), factors);
          }
          for (; start < end_column; start += kTileColumns) {
            record.merge(scanner.scan(p.read(start), q.read(start)), factors);
          }
          record.p.above = p.take_count_above();
          record.q.above = q.take_count_above();
          *step.records.at(batch_row, segment) = record;
        };
        for_each_segment(plan, columns, begin, end, scan, p, q);
      });
}

}  // namespace logitcheck::cpu
