// The kernels' public interface. It knows no framework, allocates no device memory and never waits
// for a device. Arguments are trusted: validating them is the caller's job.
//
// The entropy of each row of contiguous float32 logits, with every pointer on the back end's device:
//
//   ScanSide side;
//   side.logits.values.data = reinterpret_cast<const char*>(logits);
//   side.logits.values.dtype = DType::kFloat32;
//   side.logits.values.columns = columns;
//   side.logits.values.layout.strides[0] = columns;
//   Output out;
//   out.records = records;  // rows * kWordsOf<Record> words
//   out.results.logsumexp = logsumexp;
//   out.results.entropy = entropy;
//   const Query query{rows, columns, /*k=*/0};
//   backend.scan(query, side, out, workspace);  // backend.scan_workspace_words(query, columns) words
#pragma once

#include <cstddef>

#include "common/comparison.h"

namespace logitcheck {

struct DifferenceTask;
struct UnlistedScanTask;
struct ListDivergenceTask;
struct FloorSearchTask;
struct MassHistogramTask;
struct DivergenceTask;
struct DivergenceGradientTask;
struct PairStatsGradientTask;

class Backend {
 public:
  virtual ~Backend() = default;

  // Scans need this many words of scratch memory on the back end's device. At most 8 MiB for k <= 256.
  int64_t scan_workspace_words(const Query& query, int32_t columns) const;
  int64_t pair_workspace_words(const Query& query, int32_t columns) const;

  // One read of the logits.
  void scan(const Query& query, const ScanSide& side, const Output& out, Word* workspace) const;

  // One read of both. The sides have the same columns. Stored records hold entropies only `with_stats`.
  void scan_pair(const Query& query, const ScanSide& p, const ScanSide& q, bool with_stats,
                 const PairOutput& out, Word* workspace) const;

  // Folds contiguous stored records [parts, rows, words], in the order of their parts.
  void merge(const Query& query, const Transform& transform, const Word* records, int32_t parts,
             const Output& out) const;
  void merge_pair(const Query& query, const Transform& p, const Transform& q, const Word* records,
                  int32_t parts, const PairOutput& out) const;

  virtual void compare(const ComparisonTask& task) const = 0;
  virtual void log_softmax(const LogSoftmaxTask& task) const = 0;
  virtual void stats_gradient(const StatsGradientTask& task) const = 0;
  virtual void kl_gradient(const KlGradientTask& task) const = 0;
  virtual void row_sum(const RowSumTask& task) const = 0;
  virtual void difference(const DifferenceTask& task) const = 0;
  virtual void scan_unlisted(const UnlistedScanTask& task) const = 0;
  virtual void list_divergence(const ListDivergenceTask& task) const = 0;
  virtual void search_floors(const FloorSearchTask& task) const = 0;
  virtual void mass_histogram(const MassHistogramTask& task) const = 0;
  virtual void divergence(const DivergenceTask& task) const = 0;
  virtual void divergence_gradient(const DivergenceGradientTask& task) const = 0;
  virtual void pair_stats_gradient(const PairStatsGradientTask& task) const = 0;

 protected:
  struct SpanLimits {
    int32_t k;         // the largest that a scan can carry
    int32_t segments;  // the most in one span
  };

 private:
  Plan plan(const Query& query, int32_t columns, int sides) const;
  int64_t workspace_words(const Query& query, int32_t columns, int sides) const;
  void merge_sides(MergeStep p, MergeStep q, const Field<const PairRecord>& records,
                   const PairOutput& out) const;

  // How many spans keep the device busy.
  virtual int64_t spans_wanted(bool with_top_k) const = 0;
  virtual SpanLimits span_limits() const = 0;

  // Steps always have at least one row.
  virtual void run(const ScanStep& step) const = 0;
  virtual void run(const PairScanStep& step) const = 0;
  virtual void run(const MergeStep& step) const = 0;
  virtual void run(const PairMergeStep& step) const = 0;
};

}  // namespace logitcheck
