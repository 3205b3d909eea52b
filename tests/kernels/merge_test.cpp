#include "fixture.h"

namespace logitcheck::test {
namespace {

class MergeTest : public KernelTest {
 protected:
  // Uneven shards: narrower than k, empty, and wider than a segment.
  static constexpr int kEdges[] = {0, 3, 3, 17000, 17010, 20000};
  static constexpr int kShards = 5;

  static ScanSide shard(const HostTensor& x, int index, const Ask& ask) {
    std::vector<float> target_values(ask.ids.size());
    for (size_t row = 0; row < ask.ids.size(); ++row) {
      target_values[row] = static_cast<float>(x.rows[row][ask.ids[row]]);
    }
    ScanSide side{place(x.slice(kEdges[index], kEdges[index + 1])), input(target_values)};
    side.logits.column_offset = kEdges[index];
    return side;
  }

  static HostTensor masked_in_places(DType dtype, unsigned seed) {
    HostTensor x = model_like(dtype, 3, 20000, seed);
    x.set(1, 3, 17000, -kInfinity);
    x.set(2, 0, 20000, 1.0);
    return x;
  }
};

ON_EVERY_RIG(Merge, MergeTest);

TEST_P(Merge, ShardsGiveTheWholeRowsResults) {
  const HostTensor x = masked_in_places(DType::kBFloat16, 0);
  for (const int k : {0, 20, 300, 1100}) {
    const Ask ask{k, targets_for(x), k == 300 ? 0 : kMostRanges};
    const Query asked = query(3, x.columns(), ask);
    const int64_t words = 3 * (kWordsOf<Record> + tail_words(asked));
    Word* stored = output<Word>(kShards * words);
    for (int i = 0; i < kShards; ++i) {
      const ScanSide side = shard(x, i, ask);
      backend().scan(asked, side, {stored + i * words, {}},
                     output<Word>(backend().scan_workspace_words(asked, side.logits.values.columns)));
    }
    // In two levels, as a list of shards on each of several ranks would be.
    Word* halves = output<Word>(2 * words);
    backend().merge(asked, {}, stored, 1, {halves, {}});
    backend().merge(asked, {}, stored + words, kShards - 1, {halves + words, {}});
    const Output out{output<Word>(int64_t{3} * kWordsOf<Record>), results(asked)};
    backend().merge(asked, {}, halves, 2, out);
    expect_stats(fetch(asked, out.results), x, ask);
  }
}

TEST_P(Merge, ShardsGiveTheWholeRowsKl) {
  const HostTensor p = masked_in_places(DType::kFloat32, 1);
  const HostTensor q = with_noise(p, p.dtype, 1e-5);
  const Ask ask{20, targets_for(p)};
  const Query asked = query(3, p.columns(), ask);
  const int64_t words = 3 * (kWordsOf<PairRecord> + 2 * tail_words(asked));
  Word* stored = output<Word>(kShards * words);
  for (int i = 0; i < kShards; ++i) {
    backend().scan_pair(asked, shard(p, i, ask), shard(q, i, ask), true,
                        {stored + i * words, nullptr, {}, {}},
                        output<Word>(backend().pair_workspace_words(asked, kEdges[i + 1] - kEdges[i])));
  }
  const PairOutput out{output<Word>(int64_t{3} * kWordsOf<PairRecord>), output<float>(3), results(asked),
                       results(asked)};
  backend().merge_pair(asked, {}, {}, stored, kShards, out);
  for (int row = 0; row < 3; ++row) {
    const double truth = reference_kl(Reference(p.rows[row]), Reference(q.rows[row]));
    EXPECT_TRUE(is_within(fetch(out.kl, 3)[row], truth, 1e-15, 1e-4)) << "row " << row;
  }
  expect_stats(fetch(asked, out.p), p, ask);
  expect_stats(fetch(asked, out.q), q, ask);
}

TEST_P(Merge, FoldsMoreSegmentsThanAWarpHasLanes) {
  const HostTensor p = model_like(DType::kBFloat16, 1, 34 * kSegmentColumns);
  const HostTensor q = with_noise(p, p.dtype, 0.02);
  const Ask ask{40, targets_for(p)};
  const PairStats stats = scan_pair(place(p), place(q), 1, &ask);
  EXPECT_TRUE(is_within(stats.kl[0], reference_kl(Reference(p.rows[0]), Reference(q.rows[0])), 1e-15, 1e-4));
  expect_stats(stats.q, q, ask);
}

}  // namespace
}  // namespace logitcheck::test
