// The kernels on a GPU. common/backend.h shows the arguments.
//
//   const cuda::CudaBackend backend(stream);
//   Word* workspace = nullptr;
//   cudaMallocAsync(&workspace, sizeof(Word) * backend.scan_workspace_words(query, columns), stream);
//   backend.scan(query, side, out, workspace);  // returns before the kernels have run
//   cudaFreeAsync(workspace, stream);
#pragma once

#include "common/backend.h"

namespace logitcheck::cuda {

// Enqueues on one stream of the current device. A failed launch throws std::runtime_error.
class CudaBackend final : public Backend {
 public:
  // The stream is a cudaStream_t; void* keeps CUDA's headers out of callers.
  explicit CudaBackend(void* stream) : stream_(stream) {}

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

  void* stream_;
};

}  // namespace logitcheck::cuda
