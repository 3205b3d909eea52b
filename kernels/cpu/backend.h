// The kernels on the CPU, with the best instruction set that it has. common/backend.h shows the arguments.
//
//   const cpu::CpuBackend backend;
//   std::vector<Word> workspace(backend.scan_workspace_words(query, columns));
//   backend.scan(query, side, out, workspace.data());
#pragma once

#include <functional>
#include <utility>

#include "common/backend.h"
#include "cpu/isa.h"

namespace logitcheck::cpu {

// The caller's thread pool. `run` calls work(begin, end) on disjoint ranges that cover [0, items), each
// of about `grain` items or more, and returns when all have finished. The default uses no threads.
struct Threads {
  using Work = std::function<void(int64_t begin, int64_t end)>;

  int count = 1;
  std::function<void(int64_t items, int64_t grain, const Work& work)> run =
      [](int64_t items, int64_t /*grain*/, const Work& work) { work(0, items); };
};

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(const Isa& isa = available_isas().front(), Threads threads = {})
      : simd_(*isa.simd), losses_(*isa.losses), threads_(std::move(threads)) {}

  void compare(const ComparisonTask& task) const override;
  void log_softmax(const LogSoftmaxTask& task) const override;
  void stats_gradient(const StatsGradientTask& task) const override;
  void kl_gradient(const KlGradientTask& task) const override;
  void row_sum(const RowSumTask& task) const override;
  void difference(const DifferenceTask& task) const override;
  void scan_unlisted(const UnlistedScanTask& task) const override;
  void list_divergence(const ListDivergenceTask& task) const override;
  void search_floors(const FloorSearchTask& task) const override;
  void mass_histogram(const MassHistogramTask& task) const override;
  void divergence(const DivergenceTask& task) const override;
  void divergence_gradient(const DivergenceGradientTask& task) const override;
  void pair_stats_gradient(const PairStatsGradientTask& task) const override;

 private:
  int64_t spans_wanted(bool with_top_k) const override;
  SpanLimits span_limits() const override;
  void run(const ScanStep& step) const override;
  void run(const PairScanStep& step) const override;
  void run(const MergeStep& step) const override;
  void run(const PairMergeStep& step) const override;

  // Shares out items that each cost about as much as reading `columns` columns.
  void in_parallel(int64_t items, int64_t columns, const Threads::Work& work) const;

  template <class Work>
  void for_each_chunk(int32_t rows, int32_t columns, Work work) const;

  const Simd& simd_;
  const LossSimd& losses_;
  Threads threads_;
};

}  // namespace logitcheck::cpu
