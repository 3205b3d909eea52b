// Runs a case on every rig, and moves its data to and from that rig's memory.
#pragma once

#include <gtest/gtest.h>

#include "reference.h"
#include "rig.h"

namespace logitcheck::test {

// How a tensor lies in memory, in elements.
struct View {
  int64_t offset = 0;      // from an aligned address
  int64_t row_stride = 0;  // 0 for no gap between rows
  int64_t column_stride = 1;
};

// Rows this far apart have offsets that overflow 32 bits, signed or not.
constexpr View kFarApart{0, (int64_t{1} << 31) + 8};

// Columns this far apart have a stride that no 32 bits hold. For one row.
constexpr View kFarApartColumns{0, 1, (int64_t{1} << 32) + 8};

struct Ask {
  int k = 0;
  std::vector<int64_t> ids;  // the same number for each row; with one each, ranks are asked for too
  int ranges = 0;
};

struct Stats {
  std::vector<float> logsumexp, entropy, logprobs, top_logprobs;
  std::vector<int64_t> rank, top_ids;
  std::vector<Word> records;
  std::vector<float> range_logprobs;

  bool has_same_bits(const Stats& other) const;
};

struct PairStats {
  std::vector<float> kl;
  Stats p, q;
  std::vector<Word> records;
  std::vector<float> q_at_p_top, p_at_q_top, table;  // with a k; the table keeps all of them
};

class KernelTest : public ::testing::TestWithParam<Rig*> {
 protected:
  void SetUp() override { rig().use_few_workers(false); }
  void TearDown() override { rig().release_all(); }

  static Rig& rig() { return *GetParam(); }
  static const Backend& backend() { return rig().backend(); }

  template <class T>
  static const T* input(const std::vector<T>& values) {
    char* memory = rig().reserve(values.size() * sizeof(T));
    rig().put_input(memory, values.data(), values.size() * sizeof(T));
    return reinterpret_cast<const T*>(memory);
  }

  template <class T>
  static T* output(int64_t count) {
    char* memory = rig().reserve(count * sizeof(T));
    rig().declare_output(memory, count * sizeof(T));
    return reinterpret_cast<T*>(memory);
  }

  template <class T>
  static std::vector<T> fetch(const T* from, int64_t count) {
    std::vector<T> values(count);
    rig().get(values.data(), reinterpret_cast<const char*>(from), count * sizeof(T));
    return values;
  }

  static Logits place(const HostTensor& tensor, const Options& options = {}, const View& view = {});
  static OutputMatrix output_matrix(DType dtype, int rows, int columns, const View& view = {});
  static HostTensor fetch(const OutputMatrix& matrix, int rows);

  static Query query(int rows, int vocab_size, const Ask& ask);
  static Results results(const Query& query);
  static Stats fetch(const Query& query, const Results& results);

  static Stats scan(const Logits& logits, int rows, const Ask& ask = {});
  static PairStats scan_pair(const Logits& p, const Logits& q, int rows, const Ask* stats = nullptr);

  // Scans, and holds everything to the contract.
  static void check_scan(const HostTensor& x, const Ask& ask, const Options& options = {},
                         const View& view = {});
};

// Infinities and NaN must match. Finite truths beyond `largest` are expected to saturate.
::testing::AssertionResult is_within(double actual, double truth, double atol, double rtol,
                                     double largest = FLT_MAX);

void expect_stats(const Stats& stats, const HostTensor& x, const Ask& ask, const Options& options = {});

// A target for each row, spread over the columns.
std::vector<int64_t> targets_for(const HostTensor& x);

}  // namespace logitcheck::test

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are types
#define ON_EVERY_RIG(Suite, Fixture)                             \
  using Suite = Fixture;                                         \
  INSTANTIATE_TEST_SUITE_P(, Suite, ::testing::ValuesIn(rigs()), \
                           [](const auto& rig_info) { return rig_info.param->name(); })
// NOLINTEND(bugprone-macro-parentheses)
