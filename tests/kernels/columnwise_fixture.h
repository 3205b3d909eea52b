// Cases and checks for the kernels that visit each column once more after a scan.
#pragma once

#include "fixture.h"

namespace logitcheck::test {

struct Layouts {
  View in;
  View out;
};

// Aligned, equally and unequally misaligned, strided, and beyond 32-bit offsets.
constexpr Layouts kLayouts[] = {{}, {{3}, {3}}, {{1}, {6}}, {{0, 0, 2}, {0, 0, 3}}, {kFarApart, kFarApart}};
constexpr Options kOptions[] = {{}, {0.5, 0, 0.8}, {2, 10, 1.5}};

class ColumnwiseTest : public KernelTest {
 protected:
  // Calls check(x, options, layouts). The rows are ordinary, partly masked, and spoiled.
  template <class Check>
  static void for_each_case(Check check) {
    const auto run = [&](DType dtype, int columns, const Options& options, const Layouts& layouts) {
      SCOPED_TRACE(::testing::Message()
                   << "dtype " << static_cast<int>(dtype) << ", " << columns << " columns, scale "
                   << options.scale << ", offset " << layouts.out.offset);
      HostTensor x = model_like(dtype, 3, columns);
      x.set(1, columns / 4, columns / 2, -kInfinity);
      x.set(2, 1, 2, kNaN);
      check(x, options, layouts);
      rig().release_all();
    };
    for (const DType dtype : kDTypes) {
      for (const Options& options : kOptions) run(dtype, 9001, options, {});
    }
    for (const Layouts& layouts : kLayouts) run(DType::kBFloat16, 32765, {}, layouts);
    for (const int columns : {5, 50257, 151936}) run(DType::kBFloat16, columns, {}, {});
    run(DType::kFloat32, 32767, {}, {{1}, {2}});
  }

  // `atol` comes before rounding to the output's dtype.
  static void expect_columns(const OutputMatrix& out, double atol, double rtol,
                             const HostTensor::Fill& truth) {
    const HostTensor actual = fetch(out, 3);
    for (int row = 0; row < 3; ++row) {
      for (int column = 0; column < out.columns; ++column) {
        ASSERT_TRUE(is_within(actual.rows[row][column], truth(row, column),
                              truth(row, column) == 0 ? 0 : atol, rtol + rounding_error(out.dtype),
                              -lowest_finite(out.dtype)))
            << "row " << row << ", column " << column;
      }
    }
  }

  static std::vector<Reference> references(const HostTensor& x, const Options& options) {
    return {Reference(x.rows[0], options), Reference(x.rows[1], options), Reference(x.rows[2], options)};
  }

  static Field<const Record> records_of(const Logits& logits) {
    return {input(scan(logits, 3).records), kWordsOf<Record>};
  }
};

}  // namespace logitcheck::test
