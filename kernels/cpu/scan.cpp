// One read of one or two tensors: a record per segment and a top-k list per span.
#include "cpu/backend.h"
#include "cpu/candidates.h"
#include "cpu/column_reader.h"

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
    if (tile_.max > target_) above_ += simd_.count_above(tile_, target_);
    simd_.cap(tile_, transform_);
    return tile_;
  }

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
    const PairSums<float> whole = sums(a, b, 0, a.padded, a.max, b.max);
    if (is_well_pivoted(whole)) return PairRecord::of(a.max, b.max, whole);
    PairRecord record;
    for (int begin = 0; begin < a.padded; begin += kTileStep) record.merge(scan_step(a, b, begin), factors_);
    return record;
  }

 private:
  PairSums<float> sums(const Tile& a, const Tile& b, int begin, int end, float p_max, float q_max) const {
    const auto p_factor = static_cast<float>(factors_.p);
    const auto q_factor = static_cast<float>(factors_.q);
    const PairFrame frame(p_max, q_max, p_factor, q_factor, factor_ratio(p_factor, q_factor));
    return simd_.pair_sums(a, b, begin, end, frame, with_entropy_);
  }

  PairRecord scan_step(const Tile& a, const Tile& b, int begin) const {
    const int end = begin + kTileStep;
    const float p_max = simd_.max(a, begin, end);
    const float q_max = simd_.max(b, begin, end);
    const PairSums<float> step = sums(a, b, begin, end, p_max, q_max);
    if (can_trust(step)) return PairRecord::of(p_max, q_max, step);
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
    const auto scan = [&](int32_t batch_row, int32_t segment, int32_t first_column, int32_t end_column) {
      Record record;
      for (int32_t start = first_column; start < end_column; start += kTileColumns) {
        const Tile& tile = reader.read(start);
        record.merge(Record::of(tile.max, simd_.sums(tile, Frame(tile.max, reader.factor()))),
                     reader.factor());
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
          for (int32_t start = first_column; start < end_column; start += kTileColumns) {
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
