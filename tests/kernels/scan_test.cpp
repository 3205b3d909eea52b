#include <random>

#include "fixture.h"

namespace logitcheck::test {
namespace {

ON_EVERY_RIG(Scan, KernelTest);

// Rising, falling, all equal, two values, zeros of both signs, and mostly masked.
HostTensor hard_orders(DType dtype, int columns) {
  return {dtype, 6, columns, [](int row, int column) {
            const double values[] = {
                column * 1e-3,           column * -1e-3,          2.5,
                column % 3 ? 1.0 : -1.0, column % 2 ? 0.0 : -0.0, column % 9973 == 77 ? 1.0 : -kInfinity};
            return values[row];
          }};
}

TEST_P(Scan, MatchesFloat64AtRealWidths) {
  for (const int columns : {50257, 151936}) {
    for (const DType dtype : kDTypes) {
      const HostTensor x = model_like(dtype, 2, columns);
      ASSERT_LT(Reference(x.rows[0]).entropy, std::log(columns) - 2) << "flat rows would hide errors";
      for (const int k : {0, 20}) check_scan(x, {k, targets_for(x)});
    }
  }
}

TEST_P(Scan, AppliesScaleSoftcapAndTemperature) {
  for (const DType dtype : kDTypes) {
    HostTensor x = model_like(dtype, 2, 20011);
    x.set(1, 100, 9000, -kInfinity);
    for (const Options options : {Options{0.125, 0, 0.7}, Options{3, 30, 1}, Options{1, 2, 0.5}}) {
      for (const int k : {0, 5}) check_scan(x, {k, targets_for(x)}, options);
    }
  }
}

TEST_P(Scan, ReadsTheLastColumnAtEveryBoundary) {
  for (const int boundary : {1, 8, 64, 2048, 4096, 8192, 16384, 32768}) {
    for (int columns = greater(boundary - 1, 1); columns <= boundary + 1; ++columns) {
      for (const DType dtype : {DType::kBFloat16, DType::kFloat32}) {
        HostTensor x = model_like(dtype, 2, columns);
        x.set(0, columns - 1, columns, 20);
        check_scan(x, {lesser(columns, 3), targets_for(x)});
      }
    }
  }
}

TEST_P(Scan, TopKIsExactOnHardOrders) {
  for (const bool few_workers : {false, true}) {
    rig().use_few_workers(few_workers);
    for (const DType dtype : {DType::kBFloat16, DType::kFloat32}) {
      const HostTensor x = hard_orders(dtype, 50257);
      for (const int k : {1, 20, 256}) check_scan(x, {k, targets_for(x)});
    }
  }
  check_scan(hard_orders(DType::kFloat32, 151936), {256, {}});
}

// The scan keeps only the maxima of groups of columns, and here the k-th of them ties with many others.
TEST_P(Scan, TopKBreaksTiesBetweenGroupsByColumn) {
  std::mt19937 random(5);
  for (const DType dtype : {DType::kBFloat16, DType::kFloat32}) {
    const HostTensor x(dtype, 3, 40000, [&](int row, int /*column*/) {
      const auto draw = random() % (100 << 2 * row);
      return draw < 2 ? 3.0 : (draw < 12 ? 2.0 : -1.0);
    });
    for (const bool few_workers : {false, true}) {
      rig().use_few_workers(few_workers);
      for (const int k : {3, 20, 100}) check_scan(x, {k, {}});
    }
  }
}

TEST_P(Scan, TopKFindsColumnsThatShareAGroup) {
  rig().use_few_workers(true);
  for (const int period : {64, 1024, 2048, 16384}) {
    const HostTensor x(DType::kFloat32, 2, 200003, [&](int row, int column) {
      return column % period < 4 ? 9 + (row == 0 ? 1e-5 : -1e-5) * column : std::sin(column);
    });
    check_scan(x, {30, {}});
  }
}

TEST_P(Scan, TopKWorksForEveryK) {
  const HostTensor x = model_like(DType::kFloat16, 2, 1000);
  for (const int k : {2, 21, 22, 33, 43, 86, 171, 255, 257, 512, 513, 999, 1000}) check_scan(x, {k, {}});
  for (const int k : {1024, 1025}) check_scan(model_like(DType::kFloat32, 1, 5000), {k, {}});
  check_scan(hard_orders(DType::kBFloat16, 1500), {1500, {}});
  check_scan(model_like(DType::kBFloat16, 1, 50257), {600, {}});
}

TEST_P(Scan, AConstantCostsNoAccuracy) {
  const HostTensor base = model_like(DType::kFloat32, 1, 20000);
  const double constants[] = {1e3, -1e5, 1e7, 1e30, -3e38};
  const HostTensor x(DType::kFloat32, 5, 20000,
                     [&](int row, int i) { return base.rows[0][i] + constants[row]; });
  check_scan(x, {3, targets_for(x)}, {1.7, 0, 0.3});
}

TEST_P(Scan, MasksAreOrdinaryInput) {
  for (const DType dtype : kDTypes) {
    for (const float mask : {-kInfinity, lowest_finite(dtype)}) {
      HostTensor x = model_like(dtype, 5, 40000);
      x.set(0, 0, 33000, mask);
      x.set(1, 1, 40000, mask);
      x.set(2, 0, 39999, mask);
      x.set(3, 0, 40000, mask);
      x.set(4, 5000, 6000, mask);
      x.set(4, 7, 8, -lowest_finite(dtype));
      check_scan(x, {4, targets_for(x)}, {1, 0, 0.5});
    }
  }
}

TEST_P(Scan, NanAndInfinitySpoilOnlyTheirRow) {
  for (const DType dtype : kDTypes) {
    HostTensor x = model_like(dtype, 6, 20000);
    x.set(0, 0, 1, kNaN);
    x.set(1, 19999, 20000, kInfinity);
    x.set(3, 0, 20000, kNaN);
    x.set(4, 0, 17000, -kInfinity);
    x.set(4, 9001, 9002, kNaN);
    for (const double softcap : {0, 30}) check_scan(x, {5, targets_for(x)}, {1, softcap, 1});
    check_scan(x.slice(0, 400), {300, {}});
  }
}

TEST_P(Scan, PaddingAndStrayIdsReadNothing) {
  const HostTensor x = model_like(DType::kBFloat16, 4, 100);
  check_scan(x, {0, {-100, 100, INT64_MAX, INT64_MIN}});
  check_scan(x, {2, {5, 5, -1, 0, 99, 7, int64_t{1} << 32, 1, 2, 3, 4, 5}});
}

TEST_P(Scan, TakesATemperatureForEachRow) {
  const HostTensor x = model_like(DType::kFloat32, 5, 3000);
  const std::vector<float> temperatures = {0.25f, 3, 0, -1, kNaN};
  Logits logits = place(x);
  logits.transform = Transform(2, 0, 1, input(temperatures));
  const Stats stats = scan(logits, 5);
  for (int row = 0; row < 5; ++row) {
    const double truth = row < 2 ? Reference(x.rows[row], {2, 0, temperatures[row]}).entropy : kNaN;
    EXPECT_TRUE(is_within(stats.entropy[row], truth, 1e-5, 1e-6));
  }
}

TEST_P(Scan, GivesTheSameBitsAtAnyAddressAndStride) {
  for (const DType dtype : kDTypes) {
    for (const double softcap : {0, 20}) {
      const HostTensor x = model_like(dtype, 1, 26003);
      const Ask ask{7, targets_for(x)};
      const Stats aligned = scan(place(x, {1, softcap}), 1, ask);
      for (const View view : {View{1}, View{2}, View{3}, View{4}, View{5}, View{6}, View{7}, View{1, 0, 3}}) {
        EXPECT_TRUE(scan(place(x, {1, softcap}, view), 1, ask).has_same_bits(aligned)) << view.offset;
      }
    }
  }
}

TEST_P(Scan, GivesTheSameBitsAloneAndInABatch) {
  const HostTensor x = model_like(DType::kBFloat16, 9, 50257);
  const Stats alone = scan(place(x.only_row(8)), 1, {20, {}});
  rig().use_few_workers(true);
  const Stats batch = scan(place(x), 9, {20, {}});
  expect_stats(batch, x, {20, {}});
  EXPECT_TRUE(std::equal(alone.records.rbegin(), alone.records.rend(), batch.records.rbegin()));
  EXPECT_EQ(scan(place(x.only_row(8)), 1).records, alone.records);
}

TEST_P(Scan, OffsetsAre64Bit) {
  const HostTensor x = model_like(DType::kBFloat16, 3, 9000);
  for (const int k : {0, 3, 300}) check_scan(x, {k, targets_for(x)}, {}, kFarApart);
}

TEST_P(Scan, ColumnStridesAre64Bit) {
  for (const DType dtype : kDTypes) {
    const HostTensor x = model_like(dtype, 1, 2);
    check_scan(x, {2, {1}, 2}, {}, kFarApartColumns);
  }
}

TEST_P(Scan, TakesTheMassesOfRanges) {
  for (const DType dtype : kDTypes) {
    for (const auto& [columns, ranges] :
         {std::pair{1, 1}, {130, 128}, {1031, 128}, {16385, 3}, {50257, 128}, {40000, 1}}) {
      const HostTensor x = model_like(dtype, 2, columns);
      check_scan(x, {lesser(columns, 20), targets_for(x), ranges}, {}, View{columns % 2});
    }
    const HostTensor x = model_like(dtype, 1, 20011);
    check_scan(x, {0, {}, 127}, {1.5, 8, 0.7});
  }
}

TEST_P(Scan, ARangeFarBelowItsNeighboursKeepsItsMass) {
  for (const DType dtype : kDTypes) {
    HostTensor x = model_like(dtype, 6, 20000);
    x.set(0, 100, 9000, -300);
    x.set(1, 3000, 17000, lowest_finite(dtype));
    x.set(2, 0, 19990, -kInfinity);
    x.set(3, 777, 778, 500);
    x.set(4, 5, 6, kNaN);
    x.set(5, 0, 20000, -kInfinity);
    for (const double temperature : {1.0, 0.05}) check_scan(x, {5, {}, kMostRanges}, {1, 0, temperature});
  }
}

TEST(Ranges, HaveTheEdgesThatFingerprintsStore) {
  for (int count = 1; count <= kMostRanges; ++count) {
    for (const int64_t size :
         {int64_t{count}, int64_t{2} * count - 1, int64_t{50257}, int64_t{151936}, kMaxColumns - 1}) {
      const Ranges ranges(count, static_cast<int32_t>(size));
      for (int i = 1; i <= count; ++i) {
        ASSERT_EQ(ranges.edge(i), size * i / count);
        ASSERT_LT(ranges.at_or_before(ranges.edge(i) - 1), i);
      }
    }
  }
}

TEST_P(Scan, ALargeKTakesTiesMasksAndAnyOrder) {
  for (const DType dtype : {DType::kBFloat16, DType::kFloat32}) {
    HostTensor x = model_like(dtype, 5, 20000);
    x.set(1, 0, 20000, -2.5);
    x.set(2, 30, 19980, -kInfinity);
    std::sort(x.rows[3].begin(), x.rows[3].end());
    x.set(4, 900, 901, kNaN);
    for (const int k : {100, 1024, 2100}) check_scan(x, {k, {}});
  }
}

TEST_P(Scan, CapsValuesOnBothSidesOfTheSeriesLimit) {
  for (const DType dtype : kDTypes) {
    const HostTensor x(dtype, 4, 17000,
                       [](int row, int column) { return (column % 601 - 300) * (row + 1) / 20.0; });
    for (const int k : {0, 20}) check_scan(x, {k, targets_for(x)}, {1, 30, 1});
  }
}

TEST_P(Scan, FollowsSeveralLeadingAxes) {
  const HostTensor x = model_like(DType::kFloat32, 24, 11);
  Logits permuted = place(x);
  permuted.values.layout = {3, {4, 2, 3}, {11, 132, 44}};
  const HostTensor expected(x.dtype, 24, 11,
                            [&](int row, int column) { return x.rows[row / 6 + row % 6 * 4][column]; });
  expect_stats(scan(permuted, 24, {2, targets_for(x)}), expected, {2, targets_for(x)});
}

TEST_P(Scan, BatchesMoreRowsThanAGridHolds) {
  const HostTensor x = model_like(DType::kFloat32, 65540, 2);
  check_scan(x, {0, targets_for(x)});
}

TEST_P(Scan, ZeroRowsNeedNoWorkspace) {
  const Logits logits = place(model_like(DType::kFloat32, 1, 8));
  EXPECT_EQ(backend().scan_workspace_words({0, 8, 3}, 8), 0);
  EXPECT_TRUE(scan(logits, 0, {3, {}}).top_ids.empty());
}

TEST_P(Scan, WorkspaceStaysSmall) {
  for (const int rows : {1, 100, 8192, 1 << 24}) {
    EXPECT_LE(backend().pair_workspace_words({rows, 262144, 256}, 262144) * sizeof(Word), 8U << 20);
  }
}

}  // namespace
}  // namespace logitcheck::test
