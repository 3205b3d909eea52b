#include <algorithm>
#include <cstring>
#include <numeric>

#include "columnwise_fixture.h"
#include "common/filter.h"
#include "common/lists.h"
#include "common/pair_gradients.h"

namespace logitcheck::test {
namespace {

// A divergence of one row, and its derivatives by each side's transformed logits. Beta 0 is total variation.
struct ReferenceLoss {
  double value = 0;
  Values by_p;
  Values by_q;

  ReferenceLoss(const Reference& p, const Reference& q, double beta) {
    double p_mean = 0;
    double q_mean = 0;
    for (size_t i = 0; i < p.logprobs.size(); ++i) {
      const double a = p.probability(i);
      const double b = q.probability(i);
      const double mixture = beta * a + (1 - beta) * b;
      const double half = a > b ? 0.5 : -0.5;
      by_p.push_back(a == 0 ? 0 : a * (beta == 0 ? half : beta * std::log(a / mixture)));
      by_q.push_back(b == 0 ? 0 : b * (beta == 0 ? -half : (1 - beta) * std::log(b / mixture)));
      p_mean += by_p.back();
      q_mean += by_q.back();
    }
    value = p_mean + q_mean;
    for (size_t i = 0; i < by_p.size(); ++i) {
      by_p[i] -= p.probability(i) * p_mean;
      by_q[i] -= q.probability(i) * q_mean;
    }
  }
};

class LossTest : public ColumnwiseTest {
 protected:
  static constexpr float kUpstream[] = {1, -0.7f, 0};

  // The second side is `y`, untransformed. `kl` gets the forward pass's.
  static PairGradientPass pass_of(const HostTensor& x, const HostTensor& y, const Options& options,
                                  const Layouts& layouts, const float** kl = nullptr) {
    PairGradientPass pair;
    pair.rows = 3;
    pair.p = place(x, options, layouts.in);
    pair.q = place(y);
    const Ask entropies;
    const PairStats forward = scan_pair(pair.p, pair.q, 3, kl ? &entropies : nullptr);
    pair.records = {input(forward.records), kWordsOf<PairRecord>};
    pair.upstream = input(std::vector<float>(kUpstream, kUpstream + 3));
    // One side's output is left out in turn.
    if (x.dtype != DType::kFloat16) pair.to_p.out = output_matrix(x.dtype, 3, x.columns(), layouts.out);
    if (x.dtype != DType::kFloat32) pair.to_q.out = output_matrix(y.dtype, 3, x.columns());
    if (kl) *kl = input(forward.kl);
    return pair;
  }

  static void check_divergence(double beta) {
    for_each_case([&](const HostTensor& x, const Options& options, const Layouts& layouts) {
      const HostTensor y = with_noise(x, x.dtype, 0.5);
      const PairGradientPass pair = pass_of(x, y, options, layouts);
      const Divergence divergence = beta == 0 ? Divergence{} : Divergence{true, JensenShannon(beta)};
      auto* sums = output<DivergenceSums<double>>(3);
      backend().divergence({static_cast<const PairPass&>(pair), divergence, sums});
      const auto found = fetch(sums, 3);
      const auto p = references(x, options);
      const auto q = references(y, {});
      const ReferenceLoss truth[] = {{p[0], q[0], beta}, {p[1], q[1], beta}};
      for (int row = 0; row < 2; ++row) EXPECT_TRUE(is_within(found[row].value, truth[row].value, 0, 1e-4));
      EXPECT_TRUE(std::isnan(found[2].value));

      backend().divergence_gradient({pair, divergence, input(found)});
      expect_columns(pair.to_p.out, 2e-5, 0, [&](int row, int i) {
        return row == 2 ? 0 : kUpstream[row] * truth[row].by_p[i] * p[row].slopes[i];
      });
      expect_columns(pair.to_q.out, 2e-5, 0, [&](int row, int i) {
        return row == 2 ? 0 : kUpstream[row] * truth[row].by_q[i] * q[row].slopes[i];
      });
    });
  }
};

ON_EVERY_RIG(Loss, LossTest);

TEST_P(Loss, JensenShannonAndItsGradient) { check_divergence(0.3); }
TEST_P(Loss, JensenShannonAtASmallBeta) { check_divergence(0.01); }
TEST_P(Loss, TotalVariationAndItsGradient) { check_divergence(0); }

TEST_P(Loss, PairStatsGradient) {
  for_each_case([](const HostTensor& x, const Options& options, const Layouts& layouts) {
    const HostTensor y = with_noise(x, x.dtype, 0.5);
    const std::vector<float> logsumexp = {0.75f, -2, 0};
    const std::vector<float> entropy = {1, -0.5f, 0};
    const std::vector<int64_t> ids = {0, x.columns() - 1, -100};
    PairStatsGradientTask task;
    task.pair = pass_of(x, y, options, layouts, &task.kl);
    task.pair.to_q = {task.pair.to_q.out, 1, input(ids), input(logsumexp)};
    task.p_logsumexp_upstream = task.q_entropy_upstream = input(logsumexp);
    task.p_entropy_upstream = task.q_logsumexp_upstream = input(entropy);
    backend().pair_stats_gradient(task);
    const auto p = references(x, options);
    const auto q = references(y, {});
    const double kl[] = {reference_kl(p[0], q[0]), reference_kl(p[1], q[1])};
    const auto own = [](const Reference& side, int i, double of_logsumexp, double of_entropy) {
      return side.probability(i) * (of_logsumexp - of_entropy * (side.logprobs[i] + side.entropy));
    };
    expect_columns(task.pair.to_p.out, 2e-5, 0, [&](int row, int i) {
      if (row == 2 || p[row].slopes[i] == 0) return 0.0;
      const double pull = p[row].probability(i) * (p[row].logprobs[i] - q[row].logprobs[i] - kl[row]);
      return (kUpstream[row] * pull + own(p[row], i, logsumexp[row], entropy[row])) * p[row].slopes[i];
    });
    expect_columns(task.pair.to_q.out, 2e-5, 0, [&](int row, int i) {
      if (row == 2 || q[row].slopes[i] == 0) return 0.0;
      const double push = kUpstream[row] * (q[row].probability(i) - p[row].probability(i));
      return push + own(q[row], i, entropy[row], logsumexp[row]) + (i == ids[row] ? logsumexp[row] : 0);
    });
  });
}

HostTensor without(const HostTensor& x, const std::function<bool(int, int)>& is_dropped) {
  return {x.dtype, x.row_count(), x.columns(),
          [&](int row, int i) { return is_dropped(row, i) ? -kInfinity : x.rows[row][i]; }};
}

TEST_P(Loss, WhatIsBelowAFloorReadsAsMasked) {
  for_each_case([](const HostTensor& x, const Options& options, const Layouts& layouts) {
    const std::vector<float> floors = {static_cast<float>(x.rows[0][3]), static_cast<float>(x.rows[1][0]), 2};
    const HostTensor masked = without(x, [&](int row, int i) { return x.rows[row][i] < floors[row]; });
    Logits logits = place(x, options, layouts.in);
    logits.values.floors = input(floors);
    for (const int k : {5, lesser(x.columns(), 300)}) {
      const Ask ask{k, targets_for(x)};
      expect_stats(scan(logits, 3, ask), masked, ask, options);
    }
    const auto truth = references(masked, options);
    const PairStats pair = scan_pair(logits, place(x, options), 3);
    EXPECT_TRUE(is_within(pair.kl[0], reference_kl(truth[0], references(x, options)[0]), 1e-12, 1e-4));
  });
}

TEST_P(Loss, UnlistedScan) {
  for_each_case([](const HostTensor& x, const Options& options, const Layouts& layouts) {
    const auto best =
        static_cast<int>(std::max_element(x.rows[0].begin(), x.rows[0].end()) - x.rows[0].begin());
    const Ask ask{0,
                  {best, best == x.columns() - 1 ? 0 : x.columns() - 1, -1, 0, -1, x.columns() / 2, 1, 2, 3}};
    const HostTensor others = without(
        x, [&](int row, int i) { return std::count(&ask.ids[3 * row], &ask.ids[3 * row] + 3, i) > 0; });
    constexpr int kWords = kWordsOf<Record> + 3;
    const Field<Record> records{output<Word>(3 * kWords), kWords};
    const Logits logits = place(x, options, layouts.in);
    backend().scan_unlisted(
        {query(3, x.columns(), ask), logits, records, records.after<double>(kWordsOf<Record>)});
    const auto found = fetch(reinterpret_cast<const double*>(records.first), 3 * kWords);
    for (int row = 0; row < 2; ++row) {
      const double* own = &found[row * kWords];
      const double logsumexp = own[0] * logits.transform.of_row(row).factor + std::log(own[1]);
      EXPECT_TRUE(
          is_within(logsumexp, references(others, options)[row].logsumexp, 1e-5 + options.floor(), 1e-6));
      for (int i = 0; i < 3; ++i) {
        const int64_t id = ask.ids[3 * row + i];
        EXPECT_EQ(own[kWordsOf<Record> + i], id < 0 ? -kInfinity : x.rows[row][id]);
      }
    }
    EXPECT_TRUE(std::isnan(found[2 * kWords + 1]));
  });
}

TEST_P(Loss, AnIdThatIsListedTwiceSpoilsItsRow) {
  const HostTensor x = model_like(DType::kBFloat16, 2, 70001);
  constexpr int kWords = kWordsOf<Record> + 3;
  const Field<Record> records{output<Word>(2 * kWords), kWords};
  backend().scan_unlisted({query(2, x.columns(), {0, {70000, 5, 70000, -1, 5, -1}}), place(x), records,
                           records.after<double>(kWordsOf<Record>)});
  const auto found = fetch(reinterpret_cast<const double*>(records.first), 2 * kWords);
  EXPECT_TRUE(std::isnan(found[1]));
  EXPECT_GT(found[kWords + 1], 0);
}

// More entries than a warp has lanes. The tail of the logits has mass 7 at the logit 1.
TEST_P(Loss, KlToAListAndItsDerivatives) {
  constexpr int kListed = 45;
  std::vector<Word> stored = {bit_cast<Word>(1.0), bit_cast<Word>(7.0), 0, 0};
  Ask ask;
  Values p;
  Values q;
  for (int i = 0; i < kListed; ++i) {
    ask.ids.push_back(i);
    stored.push_back(bit_cast<Word>(i % 7 / 4.0));
    p.push_back((1 + i % 3) / 100.0);
    q.push_back(std::exp(i % 7 / 4.0));
  }
  Values logprobs = p;
  for (double& each : logprobs) each = std::log(each);
  p.push_back(1 - std::accumulate(p.begin(), p.end(), 0.0));
  q.push_back(7 * std::exp(1.0));
  const double mass = std::accumulate(q.begin(), q.end(), 0.0);
  for (double& each : q) each /= mass;

  ListDivergenceTask task;
  task.query = query(1, 100, ask);
  task.unlisted = {input(stored), kWordsOf<Record> + kListed};
  task.picks = task.unlisted.after<const double>(kWordsOf<Record>);
  task.logprobs = input(logprobs);
  task.values = output<float>(1);
  task.by_tail = output<float>(1);
  task.by_picks = output<float>(kListed);
  task.by_logprobs = output<float>(kListed);
  backend().list_divergence(task);

  double kl = 0;
  for (int i = 0; i <= kListed; ++i) kl += p[i] * std::log(p[i] / q[i]);
  EXPECT_TRUE(is_within(fetch(task.values, 1)[0], kl, 0, 1e-7));
  EXPECT_TRUE(is_within(fetch(task.by_tail, 1)[0], q.back() - p.back(), 0, 1e-7));
  const auto by_picks = fetch(task.by_picks, kListed);
  const auto by_logprobs = fetch(task.by_logprobs, kListed);
  for (int i = 0; i < kListed; ++i) {
    EXPECT_TRUE(is_within(by_picks[i], q[i] - p[i], 0, 1e-7));
    EXPECT_TRUE(is_within(by_logprobs[i], p[i] * std::log(p[i] / q[i] * q.back() / p.back()), 0, 1e-7));
  }
}

// The rank of a float among all, from the top.
int64_t place_from_top(double value) {
  const auto size = static_cast<float>(std::abs(value));
  uint32_t bits = 0;
  std::memcpy(&bits, &size, sizeof bits);
  return std::signbit(value) ? (int64_t{1} << 31) + bits : INT32_MAX - int64_t{bits};
}

TEST_P(Loss, MassHistogram) {
  for_each_case([](const HostTensor& x, const Options& options, const Layouts& layouts) {
    std::vector<float> maxima(2);
    for (int row = 0; row < 2; ++row) {
      maxima[row] = static_cast<float>(*std::max_element(x.rows[row].begin(), x.rows[row].end()));
    }
    // The second row's bins start at its max, and the fourth takes all the rest.
    const int64_t below_all = place_from_top(-kInfinity);
    const std::vector<FloorSearch> searches = {
        {0, UINT32_MAX, UINT32_MAX, 0, 24, maxima[0]},
        {place_from_top(maxima[1]), place_from_top(maxima[1]) + (3 << 24) - 1, below_all, 0, 24, maxima[1]}};
    const MassHistogramTask task{2, place(x, options, layouts.in), input(searches),
                                 output<int64_t>(2 * kBins)};
    backend().mass_histogram(task);
    const auto found = fetch(task.masses, 2 * kBins);
    const auto truth = references(x, options);
    for (size_t row = 0; row < 2; ++row) {
      const double top = *std::max_element(truth[row].logprobs.begin(), truth[row].logprobs.end());
      Values masses(kBins);
      Values counts(kBins);
      for (int i = 0; i < x.columns(); ++i) {
        const int64_t depth = place_from_top(x.rows[row][i]);
        const int64_t bin = depth > searches[row].last ? 3 : (depth - searches[row].first) >> 24;
        masses[bin] += std::exp(truth[row].logprobs[i] - top) * 0x1p31;
        ++counts[bin];
      }
      for (int bin = 0; bin < kBins; ++bin) {
        // Each weight is rounded to an integer.
        ASSERT_TRUE(is_within(static_cast<double>(found[row * kBins + bin]), masses[bin], counts[bin] / 2,
                              1e-5 + options.floor()))
            << "row " << row << ", bin " << bin;
      }
    }
  });
}

TEST_P(Loss, TheSearchEndsAtTheFloorOfTopP) {
  for_each_case([](const HostTensor& x, const Options& options, const Layouts& layouts) {
    const auto truth = references(x, options);
    const auto top_key = [&](int row) {
      return make_key(static_cast<float>(*std::max_element(x.rows[row].begin(), x.rows[row].end())), 0);
    };
    std::vector<Key> keys{top_key(0), top_key(1)};
    const double top_p = x.columns() % 2 == 0 ? 0.5 : 0.999;
    const int grain = x.dtype == DType::kBFloat16 ? 16 : (x.dtype == DType::kFloat16 ? 13 : 0);
    const Logits logits = place(x, options, layouts.in);
    FloorSearchTask task{
        2, logits.transform, top_p, false, grain, true, {reinterpret_cast<const Word*>(input(keys)), 1}};
    for (int reads = 0;; ++reads) {
      task.after = output<FloorSearch>(2);
      task.floors = output<float>(2);
      backend().search_floors(task);
      if (reads == 1 + ceil_div(32 - grain, kDigitBits)) break;
      task.before = input(fetch(task.after, 2));
      auto* masses = output<int64_t>(2 * kBins);
      backend().mass_histogram({2, logits, task.before, masses});
      task.masses = input(fetch(masses, 2 * kBins));
    }
    const auto floors = fetch(task.floors, 2);
    for (int row = 0; row < 2; ++row) {
      double mass = 0;
      double last = kInfinity;
      for (int i = 0; i < x.columns(); ++i)
        last = x.rows[row][i] < floors[row] ? last : std::min(last, x.rows[row][i]);
      double above_last = 0;
      for (int i = 0; i < x.columns(); ++i) {
        mass += x.rows[row][i] >= last ? truth[row].probability(i) : 0;
        above_last += x.rows[row][i] > last ? truth[row].probability(i) : 0;
      }
      EXPECT_GE(mass, top_p - 2e-5);
      EXPECT_LT(above_last, top_p + 2e-5);
      EXPECT_EQ(fetch(task.after, 2)[row].shift, FloorSearch::kDone);
    }
  });
}

}  // namespace
}  // namespace logitcheck::test
