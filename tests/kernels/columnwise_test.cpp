#include <numeric>

#include "columnwise_fixture.h"

namespace logitcheck::test {
namespace {

ON_EVERY_RIG(Columnwise, ColumnwiseTest);

TEST_P(Columnwise, LogSoftmax) {
  for_each_case([](const HostTensor& x, const Options& options, const Layouts& layouts) {
    const Logits logits = place(x, options, layouts.in);
    const auto truth = references(x, options);
    const DType dtype = options.scale == 1 ? x.dtype : DType::kFloat32;
    const LogSoftmaxTask task{3, logits, records_of(logits),
                              output_matrix(dtype, 3, x.columns(), layouts.out)};
    backend().log_softmax(task);
    expect_columns(task.out, 1e-5 + options.floor(), 1e-6,
                   [&](int row, int i) { return truth[row].logprobs[i]; });
  });
}

TEST_P(Columnwise, LogSoftmaxKeepsFiniteValuesFinite) {
  const HostTensor x(DType::kFloat32, 3, 2,
                     [](int row, int column) { return (column ? -3e38 : 3e38) / (row + 1); });
  const Options options{1, 0, 1.5};
  const Logits logits = place(x, options);
  for (const DType dtype : kDTypes) {
    const LogSoftmaxTask task{3, logits, records_of(logits), output_matrix(dtype, 3, 2)};
    backend().log_softmax(task);
    expect_columns(task.out, 1e-5, 1e-6,
                   [&](int row, int i) { return Reference(x.rows[row], options).logprobs[i]; });
  }
}

TEST_P(Columnwise, StatsGradient) {
  for_each_case([](const HostTensor& x, const Options& options, const Layouts& layouts) {
    const int64_t last = x.columns() - 1;
    const int64_t masked = x.columns() / 4;
    const std::vector<int64_t> ids = {0, 0, last, -100, masked, last, -100, -100, -100};
    const std::vector<float> id_upstream = {0.5f, 0.25f, -1, 0, 1, 1, 0, 0, 0};
    const std::vector<float> logsumexp = {0.75f, -2, 0};
    const std::vector<float> entropy = {1, -0.5f, 0};
    const Logits logits = place(x, options, layouts.in);
    const StatsGradientTask task{3,
                                 logits,
                                 records_of(logits),
                                 input(logsumexp),
                                 input(entropy),
                                 3,
                                 input(ids),
                                 input(id_upstream),
                                 {},
                                 output_matrix(x.dtype, 3, x.columns(), layouts.out)};
    backend().stats_gradient(task);
    const auto truth = references(x, options);
    expect_columns(task.out, 2e-5, 0, [&](int row, int i) {
      const Reference& softmax = truth[row];
      if (row == 2 || softmax.slopes[i] == 0) return 0.0;
      double gradient =
          softmax.probability(i) * (logsumexp[row] - entropy[row] * (softmax.logprobs[i] + softmax.entropy));
      for (int j = 3 * row; j < 3 * row + 3; ++j) gradient += ids[j] == i ? id_upstream[j] : 0;
      return gradient * softmax.slopes[i];
    });
  });
}

TEST_P(Columnwise, LogSoftmaxGradient) {
  for_each_case([](const HostTensor& x, const Options& options, const Layouts& layouts) {
    HostTensor upstream(x.dtype == DType::kFloat16 ? x.dtype : DType::kFloat32, 3, x.columns(),
                        [](int row, int column) { return std::sin(column + row); });
    upstream.set(2, 0, x.columns(), 0);
    const RowSumTask sum{3, place(upstream, {}, layouts.in.row_stride ? View{} : layouts.in).values,
                         output<double>(3)};
    backend().row_sum(sum);
    std::vector<float> minus_total(3);
    for (int row = 0; row < 3; ++row) {
      const double total = std::accumulate(upstream.rows[row].begin(), upstream.rows[row].end(), 0.0);
      EXPECT_TRUE(is_within(fetch(sum.sums, 3)[row], total, 1e-6 * std::sqrt(x.columns()), 0));
      minus_total[row] = static_cast<float>(-total);
    }
    StatsGradientTask task{3, place(x, options, layouts.in)};
    task.records = records_of(task.logits);
    task.logsumexp_upstream = input(minus_total);
    task.column_upstream = sum.values;
    task.out = output_matrix(x.dtype, 3, x.columns(), layouts.out);
    backend().stats_gradient(task);
    const auto truth = references(x, options);
    expect_columns(task.out, 2e-5, 0, [&](int row, int i) {
      if (row == 2) return 0.0;
      return (upstream.rows[row][i] + truth[row].probability(i) * minus_total[row]) * truth[row].slopes[i];
    });
  });
}

TEST_P(Columnwise, KlGradient) {
  for_each_case([](const HostTensor& x, const Options& options, const Layouts& layouts) {
    const HostTensor y = with_noise(x, options.scale == 1 ? x.dtype : DType::kFloat32, 0.5);
    const std::vector<float> upstream = {1, -0.7f, 0};
    KlGradientTask task{3, place(x, options, layouts.in), place(y)};
    const PairStats forward = scan_pair(task.p, task.q, 3);
    task.records = {input(forward.records), kWordsOf<PairRecord>};
    task.kl = input(forward.kl);
    task.upstream = input(upstream);
    // One side's output is left out in turn.
    if (x.dtype != DType::kFloat16) task.p_out = output_matrix(x.dtype, 3, x.columns(), layouts.out);
    if (x.dtype != DType::kFloat32) task.q_out = output_matrix(y.dtype, 3, x.columns());
    backend().kl_gradient(task);
    const auto p = references(x, options);
    const auto q = references(y, {});
    const double kl[] = {reference_kl(p[0], q[0]), reference_kl(p[1], q[1])};
    expect_columns(task.p_out, 2e-5, 0, [&](int row, int i) {
      if (row == 2 || p[row].slopes[i] == 0) return 0.0;
      const double pull = p[row].probability(i) * (p[row].logprobs[i] - q[row].logprobs[i] - kl[row]);
      return upstream[row] * pull * p[row].slopes[i];
    });
    expect_columns(task.q_out, 2e-5, 0, [&](int row, int i) {
      return row == 2 ? 0
                      : upstream[row] * (q[row].probability(i) - p[row].probability(i)) * q[row].slopes[i];
    });
  });
}

}  // namespace
}  // namespace logitcheck::test
