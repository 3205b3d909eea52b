#include "common/difference.h"

#include <algorithm>
#include <array>
#include <limits>

#include "fixture.h"

namespace logitcheck::test {
namespace {

// The truth is summed in long double, which also holds every 64-bit integer.
using Wide = long double;

struct Side {
  ElementType type;
  std::vector<char> bytes;
  std::vector<Wide> values;

  template <class T>
  void push(T stored, Wide value) {
    const auto* first = reinterpret_cast<const char*>(&stored);
    bytes.insert(bytes.end(), first, first + sizeof(T));
    values.push_back(value);
  }
};

Side floats(const HostTensor& tensor) {
  Side side{static_cast<ElementType>(tensor.dtype), {}, {}};
  for (const Values& row : tensor.rows) {
    for (const double value : row) {
      const uint32_t bits = encode(tensor.dtype, value);
      if (tensor.dtype == DType::kFloat32) {
        side.push(bits, value);
      } else {
        side.push(static_cast<uint16_t>(bits), value);
      }
    }
  }
  return side;
}

template <class T, class Fill>
Side numbers(ElementType type, int64_t count, Fill fill) {
  Side side{type, {}, {}};
  for (int64_t i = 0; i < count; ++i) side.push(static_cast<T>(fill(i)), static_cast<T>(fill(i)));
  return side;
}

::testing::AssertionResult is_close(double actual, Wide truth, Wide scale = 0) {
  return is_within(actual, static_cast<double>(truth), static_cast<double>(1e-12 * scale), 1e-12, DBL_MAX);
}

void expect_moments(const Moments<double>& found, double pivot, const std::vector<Wide>& values) {
  Moments<Wide> truth{0, 0, 0, 0, 0, 0, kInfinity, -kInfinity};
  for (const Wide exact : values) {
    const Wide value = static_cast<double>(exact);
    truth.nans += std::isnan(value);
    truth.positive_infinities += value == kInfinity;
    truth.negative_infinities += value == -kInfinity;
    if (!std::isfinite(value)) continue;
    truth.sum += value - pivot;
    truth.squares += (value - pivot) * (value - pivot);
    truth.magnitudes += std::abs(value);
    truth.min = std::min(truth.min, value);
    truth.max = std::max(truth.max, value);
  }
  EXPECT_EQ(found.nans, truth.nans);
  EXPECT_EQ(found.positive_infinities, truth.positive_infinities);
  EXPECT_EQ(found.negative_infinities, truth.negative_infinities);
  EXPECT_TRUE(is_close(found.sum, truth.sum, truth.magnitudes));
  EXPECT_TRUE(is_close(found.squares, truth.squares));
  EXPECT_TRUE(is_close(found.magnitudes, truth.magnitudes));
  EXPECT_EQ(found.min, truth.min);
  EXPECT_EQ(found.max, truth.max);
}

struct Found {
  DifferenceResult result;
  std::vector<Squares<double>> rows;
};

void expect_gaps(const Found& found, const std::vector<Wide>& x, const std::vector<Wide>& y) {
  Gaps<Wide> gaps{};
  Squares<Wide> total{};
  std::vector<Squares<Wide>> rows(found.rows.size());
  WorstGap worst{};
  for (size_t i = 0; i < x.size(); ++i) {
    const bool is_finite = std::isfinite(x[i]) && std::isfinite(y[i]);
    const bool is_mismatch = !is_finite && x[i] != y[i] && !(std::isnan(x[i]) && std::isnan(y[i]));
    const Wide finite_gap = is_finite ? std::abs(x[i] - y[i]) : 0;
    const Wide gap = is_mismatch ? kInfinity : finite_gap;
    gaps.non_finite += !is_finite;
    gaps.mismatches += is_mismatch;
    gaps.unequal += finite_gap > 0;
    gaps.sum += finite_gap;
    if (static_cast<double>(gap) > worst.size) worst = {static_cast<double>(gap), static_cast<double>(i)};
    for (Squares<Wide>* squares : {&total, &rows[i / (x.size() / rows.size())]}) {
      squares->of_gaps += gap * gap;
      squares->of_values += is_finite ? x[i] * x[i] + y[i] * y[i] : 0;
    }
  }
  const DifferenceRecord& record = found.result.record;
  EXPECT_EQ(record.gaps.non_finite, gaps.non_finite);
  EXPECT_EQ(record.gaps.mismatches, gaps.mismatches);
  EXPECT_EQ(record.gaps.unequal, gaps.unequal);
  EXPECT_TRUE(is_close(record.gaps.sum, gaps.sum));
  EXPECT_TRUE(is_close(record.squares.of_gaps, total.of_gaps));
  EXPECT_TRUE(is_close(record.squares.of_values, total.of_values));
  EXPECT_EQ(record.worst.size, worst.size);
  EXPECT_EQ(record.worst.index, worst.index);
  for (size_t row = 0; row < rows.size(); ++row) {
    ASSERT_TRUE(is_close(found.rows[row].of_gaps, rows[row].of_gaps)) << "row " << row;
    ASSERT_TRUE(is_close(found.rows[row].of_values, rows[row].of_values)) << "row " << row;
  }
}

class DifferenceTest : public KernelTest {
 protected:
  static Elements place_elements(const Side& side, size_t offset) {
    const size_t skipped = offset * (side.bytes.size() / side.values.size());
    char* memory = rig().reserve(skipped + side.bytes.size()) + skipped;
    rig().put_input(memory, side.bytes.data(), side.bytes.size());
    return {memory, side.type};
  }

  static Found run(const Side& x, const Side& y, int64_t rows, size_t offset = 0, bool by_row = true) {
    DifferenceTask task{rows, static_cast<int64_t>(x.values.size()) / rows, place_elements(x, offset),
                        place_elements(y, 2 * offset)};
    task.result = output<DifferenceResult>(1);
    if (by_row) task.row_squares = output<Squares<double>>(rows);
    task.workspace = output<double>(task.workspace_doubles());
    backend().difference(task);
    Found found{fetch(task.result, 1)[0], {}};
    if (by_row) found.rows = fetch(task.row_squares, rows);
    rig().release_all();
    return found;
  }

  static void check(const Side& x, const Side& y, int64_t rows) {
    SCOPED_TRACE(::testing::Message() << "types " << static_cast<int>(x.type) << " and "
                                      << static_cast<int>(y.type) << ", " << x.values.size() << " elements");
    const Found found = run(x, y, rows);
    expect_moments(found.result.record.x, found.result.x_pivot, x.values);
    expect_moments(found.result.record.y, found.result.y_pivot, y.values);
    expect_gaps(found, x.values, y.values);
  }

  // Across the type's whole range, against itself with a few last bits changed, and against floats.
  template <class T>
  static void check_integers(ElementType type) {
    constexpr int kCount = 1203;
    const auto value = [](int64_t i) {
      const T ends[] = {std::numeric_limits<T>::min(), std::numeric_limits<T>::max()};
      return i < 2 ? ends[i] : static_cast<T>(i * 0x9e3779b97f4a7c15ULL);
    };
    const Side x = numbers<T>(type, kCount, value);
    check(x, numbers<T>(type, kCount, [&](int64_t i) { return value(i) ^ T(i % 100 == 1); }), 3);
    check(numbers<double>(ElementType::kFloat64, kCount, value), x, 1);
  }
};

ON_EVERY_RIG(Difference, DifferenceTest);

TEST_P(Difference, EveryPairOfLogitTypes) {
  for (const DType x_type : kDTypes) {
    const HostTensor x = model_like(x_type, 3, 4099);
    for (const DType y_type : kDTypes) check(floats(x), floats(with_noise(x, y_type, 0.01)), 3);
  }
}

TEST_P(Difference, IntegersKeepEveryBit) {
  check_integers<int8_t>(ElementType::kInt8);
  check_integers<int16_t>(ElementType::kInt16);
  check_integers<int32_t>(ElementType::kInt32);
  check_integers<int64_t>(ElementType::kInt64);
  check_integers<uint8_t>(ElementType::kUInt8);
  check_integers<uint16_t>(ElementType::kUInt16);
  check_integers<uint32_t>(ElementType::kUInt32);
  check_integers<uint64_t>(ElementType::kUInt64);
}

TEST_P(Difference, Float64KeepsEveryBit) {
  const auto side = [](double step) {
    return numbers<double>(ElementType::kFloat64, 777,
                           [step](int64_t i) { return 1 + step * double(i % 5); });
  };
  check(side(0), side(DBL_EPSILON), 7);
}

// One element; tails alone; more rows than a block has threads; a whole piece; real widths.
TEST_P(Difference, Shapes) {
  const int shapes[][2] = {{1, 1}, {1, 7}, {600, 3}, {9, 4096}, {3, 50257}, {1, 151936}};
  for (const auto& [rows, columns] : shapes) {
    const HostTensor x(DType::kBFloat16, rows, columns,
                       [](int row, int column) { return sin(row + column + 1); });
    check(floats(x), floats(with_noise(x, x.dtype, 0.1)), rows);
  }
}

TEST_P(Difference, MoreGroupsThanTheMergeHasThreads) {
  constexpr int64_t kCount = 257 * DifferenceTask::kGroupElements + 5;
  Side x{ElementType::kBFloat16, std::vector<char>(2 * kCount, 0x3f), std::vector<Wide>(kCount)};
  Side y = x;
  y.bytes.back() = 0x40;
  const DifferenceRecord record = run(x, y, 1, 0, false).result.record;
  const double value = decode(DType::kBFloat16, 0x3f3f);
  EXPECT_EQ(record.x.magnitudes, kCount * value);
  EXPECT_EQ(record.gaps.unequal, 1);
  EXPECT_EQ(record.worst.size, decode(DType::kBFloat16, 0x403f) - value);
  EXPECT_EQ(record.worst.index, kCount - 1);
}

TEST_P(Difference, NonFiniteValues) {
  constexpr double kValues[] = {1, kNaN, kInfinity, -kInfinity};
  for (const DType dtype : kDTypes) {
    for (const double in_x : kValues) {
      for (const double in_y : kValues) {
        HostTensor x = model_like(dtype, 3, 1031);
        HostTensor y = with_noise(x, dtype, 0.01);
        for (auto [tensor, value] : {std::pair{&x, in_x}, std::pair{&y, in_y}}) {
          tensor->set(0, 0, 1, -kInfinity);  // where the pivot comes from
          tensor->set(1, 500, 600, value);
          tensor->set(1, 1030, 1031, value);
        }
        check(floats(x), floats(y), 3);
      }
    }
  }
}

TEST_P(Difference, NothingFinite) {
  const Side masked = floats(HostTensor(DType::kFloat16, 2, 100, [](int, int) { return -kInfinity; }));
  check(masked, masked, 2);
}

TEST_P(Difference, TheFirstOfEqualGapsIsTheWorst) {
  const auto from = [](int first) {
    return floats(
        HostTensor(DType::kFloat32, 1, 70001, [first](int, int column) { return column >= first; }));
  };
  for (const int first : {0, 4093, 33000, 70000, 70001}) check(from(70001), from(first), 1);
}

TEST_P(Difference, BitsDependOnNeitherAddressNorWorkers) {
  const HostTensor values = model_like(DType::kBFloat16, 9, 8200);
  const Side x = floats(values);
  const Side y = floats(with_noise(values, DType::kFloat32, 0.01));
  using Bits = std::array<uint64_t, sizeof(DifferenceResult) / sizeof(uint64_t)>;
  const auto first = bit_cast<Bits>(run(x, y, 9).result);
  EXPECT_EQ(bit_cast<Bits>(run(x, y, 9, 1).result), first);
  rig().use_few_workers(true);
  EXPECT_EQ(bit_cast<Bits>(run(x, y, 9, 3, false).result), first);
}

TEST(DifferencePlan, CoversATensorBeyond32BitOffsets) {
  const DifferenceTask task{70000, 151936};
  const DifferenceTask::Piece last = task.piece(task.first_piece(task.groups()) - 1);
  EXPECT_EQ(last.start + last.count, int64_t{70000} * 151936);
}

}  // namespace
}  // namespace logitcheck::test
