#include "fixture.h"

#include <algorithm>

namespace logitcheck::test {
namespace {

template <class Byte>
int64_t row_bytes(const BasicMatrix<Byte>& matrix) {
  return matrix.columns == 0
             ? 0
             : ((matrix.columns - 1) * matrix.column_stride + 1) * element_bytes(matrix.dtype);
}

// Not Matrix::row, which is under test.
char* row_start(const OutputMatrix& matrix, int row) {
  return matrix.data + row * matrix.layout.strides[0] * element_bytes(matrix.dtype);
}

OutputMatrix reserve_matrix(Rig& rig, DType dtype, int rows, int columns, const View& view) {
  OutputMatrix matrix{nullptr, dtype, columns, view.column_stride, {}};
  matrix.layout.strides[0] = view.row_stride ? view.row_stride : columns * view.column_stride;
  const int64_t before_last_row = view.offset + std::max(rows - 1, 0) * matrix.layout.strides[0];
  matrix.data = rig.reserve(before_last_row * element_bytes(dtype) + row_bytes(matrix)) +
                view.offset * element_bytes(dtype);
  return matrix;
}

template <class T>
bool same_bits(const std::vector<T>& a, const std::vector<T>& b) {
  return a.size() == b.size() && (a.empty() || memcmp(a.data(), b.data(), a.size() * sizeof(T)) == 0);
}

void expect_row(const Stats& stats, const Values& values, size_t row, const Ask& ask, size_t id_count,
                const Options& options) {
  const Reference truth(values, options);
  const auto is_close = [&](double actual, double expected) {
    return is_within(actual, expected, 1e-5 + options.floor(), 1e-6);
  };
  EXPECT_TRUE(is_close(stats.logsumexp[row], truth.logsumexp)) << "logsumexp";
  EXPECT_TRUE(is_close(stats.entropy[row], truth.entropy)) << "entropy";
  const bool is_spoiled = std::isnan(truth.logsumexp);
  for (size_t i = row * id_count; i < (row + 1) * id_count; ++i) {
    const int64_t id = ask.ids[i];
    const bool exists = id >= 0 && id < static_cast<int64_t>(values.size());
    EXPECT_TRUE(is_close(stats.logprobs[i], exists ? truth.logprobs[id] : (id < 0 ? 0 : kNaN)))
        << "id " << id;
    if (id_count > 1 || is_spoiled) continue;
    const auto is_larger = [&](double value) { return value > values[id]; };
    EXPECT_EQ(stats.rank[row], exists ? 1 + std::count_if(values.begin(), values.end(), is_larger) : 0);
  }
  const auto top_ids = is_spoiled ? std::vector<int64_t>() : reference_top_ids(values, ask.k);
  for (int i = 0; i < ask.k; ++i) {
    const int64_t id = stats.top_ids[row * ask.k + i];
    ASSERT_EQ(id, is_spoiled ? i : top_ids[i]) << "place " << i;
    ASSERT_TRUE(is_close(stats.top_logprobs[row * ask.k + i], truth.logprobs[id])) << "place " << i;
  }
  for (int64_t i = 0; i < ask.ranges; ++i) {
    const auto edge = [&](int64_t index) {
      return truth.logprobs.begin() + static_cast<int64_t>(values.size()) * index / ask.ranges;
    };
    const double logprob = Reference(Values(edge(i), edge(i + 1))).logsumexp;
    ASSERT_TRUE(
        is_close(stats.range_logprobs[row * ask.ranges + i], std::isnan(truth.entropy) ? kNaN : logprob))
        << "range " << i;
  }
}

}  // namespace

bool Stats::has_same_bits(const Stats& other) const {
  return same_bits(logsumexp, other.logsumexp) && same_bits(entropy, other.entropy) &&
         same_bits(logprobs, other.logprobs) && same_bits(top_logprobs, other.top_logprobs) &&
         same_bits(range_logprobs, other.range_logprobs) && rank == other.rank && top_ids == other.top_ids &&
         records == other.records;
}

Logits KernelTest::place(const HostTensor& tensor, const Options& options, const View& view) {
  const OutputMatrix matrix = reserve_matrix(rig(), tensor.dtype, tensor.row_count(), tensor.columns(), view);
  const int bytes = element_bytes(tensor.dtype);
  const Logits logits{{matrix.data, matrix.dtype, matrix.columns, matrix.column_stride, matrix.layout},
                      Transform(options.scale, options.softcap, options.temperature)};
  if (view.column_stride == kFarApartColumns.column_stride) {
    for (int column = 0; column < tensor.columns(); ++column) {
      const uint32_t bits = encode(tensor.dtype, tensor.rows[0][column]);
      rig().put_input(matrix.data + column * view.column_stride * bytes, &bits, bytes);
    }
    return logits;
  }
  // Gaps between strided columns hold NaN. Rows without gaps go over in one piece.
  const int rows_at_once = view.row_stride == 0 && view.column_stride == 1 ? tensor.row_count() : 1;
  for (int first = 0; first < tensor.row_count(); first += rows_at_once) {
    std::vector<char> memory(rows_at_once * row_bytes(matrix), '\xff');
    for (int row = 0; row < rows_at_once; ++row) {
      for (int column = 0; column < tensor.columns(); ++column) {
        const uint32_t bits = encode(tensor.dtype, tensor.rows[first + row][column]);
        memcpy(&memory[row * row_bytes(matrix) + column * view.column_stride * bytes], &bits, bytes);
      }
    }
    rig().put_input(row_start(matrix, first), memory.data(), memory.size());
  }
  return logits;
}

OutputMatrix KernelTest::output_matrix(DType dtype, int rows, int columns, const View& view) {
  const OutputMatrix matrix = reserve_matrix(rig(), dtype, rows, columns, view);
  for (int row = 0; row < rows; ++row) rig().declare_output(row_start(matrix, row), row_bytes(matrix));
  return matrix;
}

HostTensor KernelTest::fetch(const OutputMatrix& matrix, int rows) {
  const int bytes = element_bytes(matrix.dtype);
  std::vector<char> memory;
  return {matrix.dtype, rows, matrix.columns, [&](int row, int column) {
            if (column == 0) memory = fetch(row_start(matrix, row), row_bytes(matrix));
            uint32_t bits = 0;
            memcpy(&bits, &memory[column * matrix.column_stride * bytes], bytes);
            return decode(matrix.dtype, bits);
          }};
}

Query KernelTest::query(int rows, int vocab_size, const Ask& ask) {
  const int id_count = rows == 0 ? 0 : static_cast<int>(ask.ids.size()) / rows;
  return {rows, vocab_size, ask.k, id_count, input(ask.ids), id_count == 1, {ask.ranges, vocab_size}};
}

Results KernelTest::results(const Query& query) {
  const int64_t rows = query.rows;
  return {output<float>(rows),
          output<float>(rows),
          output<float>(rows * query.id_count),
          output<int64_t>(query.rank ? rows : 0),
          output<float>(rows * query.k),
          output<int64_t>(rows * query.k),
          output<float>(rows * query.ranges.count())};
}

Stats KernelTest::fetch(const Query& query, const Results& results) {
  const int64_t rows = query.rows;
  return {fetch(results.logsumexp, rows),
          fetch(results.entropy, rows),
          fetch(results.logprobs, rows * query.id_count),
          fetch(results.top_logprobs, rows * query.k),
          fetch(results.rank, query.rank ? rows : 0),
          fetch(results.top_ids, rows * query.k),
          {},
          fetch(results.range_logprobs, rows * query.ranges.count())};
}

Stats KernelTest::scan(const Logits& logits, int rows, const Ask& ask) {
  const Query asked = query(rows, logits.values.columns, ask);
  const int64_t words = int64_t{rows} * kWordsOf<Record>;
  const Output out{output<Word>(words), results(asked)};
  backend().scan(asked, {logits}, out, output<Word>(backend().scan_workspace_words(asked, asked.vocab_size)));
  Stats stats = fetch(asked, out.results);
  stats.records = fetch(out.records, words);
  return stats;
}

PairStats KernelTest::scan_pair(const Logits& p, const Logits& q, int rows, const Ask* stats) {
  const Query asked = query(rows, p.values.columns, stats ? *stats : Ask{});
  const int64_t words = int64_t{rows} * kWordsOf<PairRecord>;
  PairOutput out{output<Word>(words), output<float>(rows), {}, {}};
  if (stats) {
    out.p = results(asked);
    out.q = results(asked);
  }
  backend().scan_pair(asked, {p}, {q}, stats != nullptr, out,
                      output<Word>(backend().pair_workspace_words(asked, asked.vocab_size)));
  PairStats found{fetch(out.kl, rows), stats ? fetch(asked, out.p) : Stats{},
                  stats ? fetch(asked, out.q) : Stats{}, fetch(out.records, words)};
  if (asked.k == 0) return found;
  const int64_t tops = int64_t{rows} * asked.k;
  const ComparisonTask task{asked,
                            {p, out.p, output<float>(tops)},
                            {q, out.q, output<float>(tops)},
                            {out.records, kWordsOf<PairRecord>},
                            out.kl,
                            0,
                            asked.k,
                            output<float>(rows * table_width(asked.k))};
  backend().compare(task);
  found.q_at_p_top = fetch(task.q.at_other_top, tops);
  found.p_at_q_top = fetch(task.p.at_other_top, tops);
  found.table = fetch(task.table, rows * table_width(asked.k));
  return found;
}

void KernelTest::check_scan(const HostTensor& x, const Ask& ask, const Options& options, const View& view) {
  SCOPED_TRACE(::testing::Message() << "dtype " << static_cast<int>(x.dtype) << ", " << x.columns()
                                    << " columns, k " << ask.k << ", softcap " << options.softcap
                                    << ", offset " << view.offset);
  expect_stats(scan(place(x, options, view), x.row_count(), ask), x, ask, options);
  rig().release_all();
}

::testing::AssertionResult is_within(double actual, double truth, double atol, double rtol, double largest) {
  if (std::isfinite(truth)) truth = std::clamp(truth, -largest, largest);
  const bool matches = std::isfinite(truth) ? std::abs(actual - truth) <= atol + rtol * std::abs(truth)
                                            : actual == truth || (std::isnan(actual) && std::isnan(truth));
  if (matches) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure() << actual << " should be " << truth;
}

void expect_stats(const Stats& stats, const HostTensor& x, const Ask& ask, const Options& options) {
  ASSERT_GT(x.row_count(), 0);
  for (size_t row = 0; row < x.rows.size(); ++row) {
    SCOPED_TRACE("row " + std::to_string(row));
    expect_row(stats, x.rows[row], row, ask, ask.ids.size() / x.rows.size(), options);
  }
}

std::vector<int64_t> targets_for(const HostTensor& x) {
  std::vector<int64_t> targets(x.rows.size());
  for (size_t row = 0; row < targets.size(); ++row) {
    targets[row] = x.columns() - 1 - static_cast<int64_t>(row * 40503 % greater(x.columns(), 1));
  }
  return targets;
}

}  // namespace logitcheck::test
