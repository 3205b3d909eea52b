#include <algorithm>

#include "fixture.h"

namespace logitcheck::test {
namespace {

class PairTest : public KernelTest {
 protected:
  // Both instances of the kernel: KL alone, and with the sides' statistics.
  static void check_pair(const HostTensor& p, const HostTensor& q, const Options& p_options = {},
                         const Options& q_options = {}, double floor = 0, const View& view = {}) {
    SCOPED_TRACE(::testing::Message() << "dtypes " << static_cast<int>(p.dtype) << " and "
                                      << static_cast<int>(q.dtype) << ", " << p.columns() << " columns");
    const Logits p_logits = place(p, p_options, view);
    const Logits q_logits = place(q, q_options);
    const Ask ask{lesser(p.columns(), 20), targets_for(p)};
    const PairStats plain = scan_pair(p_logits, q_logits, p.row_count());
    const PairStats full = scan_pair(p_logits, q_logits, p.row_count(), &ask);
    for (int row = 0; row < p.row_count(); ++row) {
      const double truth = reference_kl(Reference(p.rows[row], p_options), Reference(q.rows[row], q_options));
      for (const float kl : {plain.kl[row], full.kl[row]}) {
        EXPECT_FALSE(kl < 0) << "row " << row;
        EXPECT_TRUE(is_within(kl, truth, truth == 0 ? 0 : 1e-15 + floor, 1e-4)) << "row " << row;
      }
    }
    expect_stats(full.p, p, ask, p_options);
    expect_stats(full.q, q, ask, q_options);
    for (int row = 0; row < p.row_count(); ++row) {
      expect_comparison(full, row, ask.k, Reference(p.rows[row], p_options),
                        Reference(q.rows[row], q_options), 1e-5 + p_options.floor() + q_options.floor());
    }
    rig().release_all();
  }

  static void expect_comparison(const PairStats& found, int row, int k, const Reference& p,
                                const Reference& q, double atol) {
    const float* table = &found.table[row * table_width(k)];
    if (!std::isfinite(p.logsumexp) || !std::isfinite(q.logsumexp)) {
      EXPECT_TRUE(std::isnan(table[0]));
      return;
    }
    const auto gap_at = [&](int64_t id) {
      return std::abs(std::max(p.logprobs[id], -100.0) - std::max(q.logprobs[id], -100.0));
    };
    double largest = 0;
    for (int i = 0; i < k; ++i) {
      const int64_t p_id = found.p.top_ids[row * k + i];
      const int64_t q_id = found.q.top_ids[row * k + i];
      ASSERT_TRUE(is_within(found.q_at_p_top[row * k + i], q.logprobs[p_id], atol, 1e-6));
      ASSERT_TRUE(is_within(found.p_at_q_top[row * k + i], p.logprobs[q_id], atol, 1e-6));
      ASSERT_EQ(bit_cast<int32_t>(table[6 + table_side_width(k) + i]), q_id);
      largest = std::max({largest, gap_at(p_id), gap_at(q_id)});
    }
    EXPECT_EQ(table[0], found.kl[row]);
    EXPECT_NEAR(table[1], largest, 4 * atol);
    EXPECT_NEAR(gap_at(bit_cast<int32_t>(table[2])), largest, 4 * atol);
  }
};

ON_EVERY_RIG(Pair, PairTest);

// With this many rows a worker could take a whole one, which has more segments than a CUDA block can note.
TEST_P(Pair, StatisticsWithoutTopKOnManyWideRows) {
  constexpr int kRows = 64;
  const HostTensor x = model_like(DType::kBFloat16, 1, 10 * kSegmentColumns + 1);
  Logits repeated = place(x);
  repeated.values.layout.strides[0] = 0;
  rig().use_few_workers(true);
  const Ask ask;
  const PairStats stats = scan_pair(repeated, repeated, kRows, &ask);
  EXPECT_EQ(stats.kl, std::vector<float>(kRows, 0));
  EXPECT_TRUE(is_within(stats.q.entropy.back(), Reference(x.rows[0]).entropy, 1e-5, 1e-6));
}

TEST_P(Pair, HoldsItsAccuracyFromTinyToHugeNoise) {
  const HostTensor p = model_like(DType::kFloat32, 1, 151936);
  for (const double noise : {1.5e-6, 1e-4, 1e-2, 0.3, 1.0, 5.0, 100.0}) {
    SCOPED_TRACE(noise);
    check_pair(p, with_noise(p, DType::kFloat32, noise));
  }
  EXPECT_LT(reference_kl(Reference(p.rows[0]), Reference(with_noise(p, p.dtype, 1.5e-6).rows[0])), 2e-12);
}

TEST_P(Pair, TakesEveryPairOfDtypes) {
  const HostTensor base = model_like(DType::kFloat32, 2, 50257);
  for (const DType p : kDTypes) {
    for (const DType q : kDTypes) check_pair(with_noise(base, p, 0), with_noise(base, q, 0.01));
  }
}

TEST_P(Pair, TakesUnrelatedSides) {
  for (const DType dtype : kDTypes)
    check_pair(model_like(dtype, 1, 151936, 1), model_like(dtype, 1, 151936, 2));
}

TEST_P(Pair, IsExactlyZeroForEqualInputs) {
  for (const DType dtype : kDTypes) {
    HostTensor x = with_noise(model_like(dtype, 3, 40000), dtype, 15);
    x.set(1, 0, 20000, -kInfinity);
    x.set(2, 300, 35000, lowest_finite(dtype));
    for (const Options options : {Options{}, Options{0.3, 0, 0.7}, Options{1, 30, 0.9}}) {
      check_pair(x, x, options, options);
    }
  }
}

TEST_P(Pair, SurvivesAnOutlierAtThePivotOfAFlatRow) {
  const double outliers[] = {1e-3, 0.05, 0.6, 0.99, 1.01, 1.3, 2, 5, 9, 200};
  for (const DType dtype : {DType::kFloat32, DType::kFloat16}) {
    const HostTensor flat(dtype, 10, 16384, [](int /*row*/, int /*column*/) { return 0; });
    const HostTensor peaked(dtype, 10, 16384,
                            [&](int row, int i) { return i == 1601 * row ? outliers[row] : 0; });
    check_pair(flat, peaked);
    check_pair(peaked, flat);
  }
}

TEST_P(Pair, SurvivesAnOutlierAmongTinyNoise) {
  const HostTensor p = model_like(DType::kFloat32, 3, 20000);
  HostTensor q = with_noise(p, DType::kFloat32, 1e-5);
  q.set(0, 777, 778, p.rows[0][777] - 200);
  q.set(1, 777, 778, p.rows[1][777] + 200);
  q.set(2, 777, 778, p.rows[2][777] + 1.5);
  check_pair(p, q);
  check_pair(q, p);
}

TEST_P(Pair, MasksAreOrdinaryInput) {
  for (const DType dtype : kDTypes) {
    for (const float mask : {-kInfinity, lowest_finite(dtype)}) {
      HostTensor p = model_like(dtype, 6, 20000);
      HostTensor q = with_noise(p, dtype, 1e-3);
      p.set(0, 0, 17000, mask);  // both sides
      q.set(0, 0, 17000, mask);
      p.set(1, 10, 16500, mask);   // p only
      q.set(2, 4321, 4322, mask);  // q only
      q.set(3, 0, 16500, mask);
      p.set(4, 50, 5000, lowest_finite(dtype));  // two conventions
      q.set(4, 50, 5000, -kInfinity);
      p.set(5, 0, 20000, mask);  // a whole row
      check_pair(p, q, {1, 0, 0.5}, {1, 0, 0.5});
    }
  }
}

TEST_P(Pair, TakesAFilterOnOneSide) {
  for (const DType dtype : {DType::kBFloat16, DType::kFloat32}) {
    const HostTensor whole = model_like(dtype, 3, 20000);
    const double masks[] = {-kInfinity, lowest_finite(dtype), -1e4};
    const HostTensor noisy = with_noise(whole, dtype, 0.01);
    const HostTensor filtered(dtype, 3, 20000, [&](int row, int i) {
      return whole.rows[row][i] > 6 ? noisy.rows[row][i] : masks[row];
    });
    for (const double temperature : {1.0, 0.05, 1e6}) {
      SCOPED_TRACE(temperature);
      const Options options{1, 0, temperature};
      check_pair(whole, filtered, options, options);
      check_pair(filtered, whole, options, options);
    }
    check_pair(whole, filtered, {}, {1, 0, 0.7});
  }
}

TEST_P(Pair, TakesAMaskUnderTheLargestFactor) {
  HostTensor p(DType::kFloat32, 2, 3000, [](int /*row*/, int i) { return i % 7 * 1e-24; });
  p.set(0, 9, 10, -6e-23);
  HostTensor q = p;
  q.set(0, 9, 10, -1e-4);
  q.set(1, 9, 10, -kInfinity);
  check_pair(p, q, {1e12, 0, 1e-12}, {1e12, 0, 1e-12});
}

TEST_P(Pair, TakesOneSoftcapOnBothSides) {
  const HostTensor p = model_like(DType::kBFloat16, 2, 20000);
  HostTensor q = with_noise(p, p.dtype, 0.1);
  q.set(1, 500, 600, -kInfinity);
  for (const double softcap : {5.0, 30.0}) check_pair(p, q, {1, softcap, 1}, {1, softcap, 0.9}, 1e-7);
}

TEST_P(Pair, SelectsALargeKOnBothSides) {
  const HostTensor p = model_like(DType::kBFloat16, 1, 9000);
  const HostTensor q = with_noise(p, DType::kFloat16, 0.1);
  const Ask ask{300, {}};
  const PairStats found = scan_pair(place(p), place(q), 1, &ask);
  expect_stats(found.p, p, ask);
  expect_stats(found.q, q, ask);
  expect_comparison(found, 0, ask.k, Reference(p.rows[0]), Reference(q.rows[0]), 1e-5);
}

TEST_P(Pair, CountsMassThatFloat32CannotHold) {
  HostTensor p = model_like(DType::kFloat32, 3, 9000);
  for (int row = 0; row < 3; ++row) p.set(row, 100, 101, -85);
  HostTensor q = p;
  q.set(0, 100, 101, -FLT_MAX);
  q.set(1, 100, 101, -kInfinity);
  p.set(2, 100, 101, -400);
  q.set(2, 100, 101, -kInfinity);
  check_pair(p, q);
}

TEST_P(Pair, ALargeConstantHidesNothing) {
  const HostTensor q = model_like(DType::kFloat32, 4, 9000);
  const double constants[] = {20, -1e4, 1e9, -3e38};
  const HostTensor noisy = with_noise(q, q.dtype, 0.05);
  check_pair(
      HostTensor(q.dtype, 4, 9000, [&](int row, int i) { return noisy.rows[row][i] + constants[row]; }), q);
}

TEST_P(Pair, TakesUnequalTransforms) {
  const HostTensor p = model_like(DType::kBFloat16, 2, 20000);
  check_pair(p, p, {}, {1, 0, 1.15});
  check_pair(p, p, {1, 30, 1}, {}, 1e-7);
  const HostTensor eighth(p.dtype, 2, 20000, [&](int row, int column) { return p.rows[row][column] / 8; });
  check_pair(p, eighth, {}, {8, 0, 1});
}

TEST_P(Pair, NanAndInfinitySpoilOnlyTheirRowAndSide) {
  for (const DType dtype : kDTypes) {
    HostTensor p = model_like(dtype, 6, 9000);
    HostTensor q = with_noise(p, dtype, 0.01);
    p.set(0, 5, 6, kNaN);
    q.set(1, 8999, 9000, kNaN);
    p.set(2, 70, 71, kInfinity);
    q.set(2, 70, 71, kInfinity);
    p.set(3, 9, 10, -kInfinity);
    q.set(3, 9, 10, kNaN);
    q.set(4, 0, 9000, -kInfinity);
    check_pair(p, q);
  }
}

TEST_P(Pair, ReadsNarrowUnalignedAndDistantRows) {
  for (const int columns : {1, 7, 2049, 16385}) {
    const HostTensor p = model_like(DType::kBFloat16, 3, columns);
    for (const View view : {View{3}, View{0, 0, 2}, kFarApart}) {
      for (const DType dtype : {DType::kBFloat16, DType::kFloat32}) {
        check_pair(p, with_noise(p, dtype, 0.1), {}, {}, 0, view);
      }
    }
  }
}

TEST_P(Pair, GivesTheSameBitsAloneAndInABatch) {
  const HostTensor p = model_like(DType::kBFloat16, 9, 50257);
  const HostTensor q = with_noise(p, p.dtype, 0.2);
  const Ask ask{256, {}};
  const PairStats alone = scan_pair(place(p.only_row(7)), place(q.only_row(7)), 1, &ask);
  rig().use_few_workers(true);
  const PairStats batch = scan_pair(place(p), place(q), 9, &ask);
  expect_stats(batch.q, q, ask);
  EXPECT_TRUE(std::equal(alone.records.begin(), alone.records.end(),
                         &batch.records[size_t{7} * kWordsOf<PairRecord>]));
}

}  // namespace
}  // namespace logitcheck::test
