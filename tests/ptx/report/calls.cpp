#include "ptx/report/calls.h"

#include <algorithm>

#include "common/difference.h"
#include "common/filter.h"
#include "common/lists.h"
#include "common/pair_gradients.h"
#include "cuda/backend.h"

namespace ptx::report {
namespace {

using logitcheck::DType;
using logitcheck::kWordsOf;
using logitcheck::PairRecord;
using logitcheck::Record;
using logitcheck::Word;

constexpr double kElements = double{kRows} * kColumns;

const logitcheck::Backend& backend() {
  static const logitcheck::cuda::CudaBackend cuda(nullptr);
  return cuda;
}

template <class T>
Buffer<T> per_row(T value) {
  return {std::vector<T>(kRows, value), Access::kInput};
}

class ResultBuffers {
 public:
  explicit ResultBuffers(std::int64_t k) : top_logprobs_(kRows * k), top_ids_(kRows * k) {}

  logitcheck::Results results() {
    return {logsumexp_.data(),    entropy_.data(), logprobs_.data(),      nullptr,
            top_logprobs_.data(), top_ids_.data(), range_logprobs_.data()};
  }

 private:
  Buffer<float> logsumexp_{kRows};
  Buffer<float> entropy_{kRows};
  Buffer<float> logprobs_{kRows};
  Buffer<float> top_logprobs_;
  Buffer<std::int64_t> top_ids_;
  Buffer<float> range_logprobs_{std::int64_t{kRows} * logitcheck::kMostRanges};
};

class WideOutput {
 public:
  explicit WideOutput(DType dtype)
      : dtype_(dtype), storage_(std::int64_t{kRows} * kColumns * element_bytes(dtype)) {}

  logitcheck::OutputMatrix matrix() { return {storage_.data(), dtype_, kColumns, 1, {1, {}, {kColumns}}}; }

 private:
  DType dtype_;
  Buffer<char> storage_;
};

// Constructing one runs the scan, and keeps what a second pass needs.
struct Scanned {
  Scanned(const Side& side, std::int32_t k, std::int32_t ranges = 0) : stored(side) {
    const logitcheck::Query query = {kRows, kColumns, k, 1, targets.data(), false, {ranges, kColumns}};
    Buffer<Word> workspace(backend().scan_workspace_words(query, kColumns));
    ResultBuffers buffers(k);
    backend().scan(query, {stored.logits()}, {words.data(), buffers.results()}, workspace.data());
  }

  logitcheck::Field<const Record> records() { return {words.data(), kWordsOf<Record>}; }
  Workload workload() const { return {kElements, stored.bytes()}; }

  StoredSide stored;
  Buffer<std::int64_t> targets = per_row<std::int64_t>(kColumns / 3);
  Buffer<Word> words{std::int64_t{kRows} * kWordsOf<Record>};
};

struct ScannedPair {
  ScannedPair(const Side& p_side, const Side& q_side, std::int32_t k) : p(p_side), q(q_side) {
    const logitcheck::Query query = {kRows, kColumns, k};
    Buffer<Word> workspace(backend().pair_workspace_words(query, kColumns));
    ResultBuffers p_buffers(k);
    ResultBuffers q_buffers(k);
    logitcheck::PairOutput out = {words.data(), kl.data(), {}, {}};
    if (k > 0) out = {words.data(), kl.data(), p_buffers.results(), q_buffers.results()};
    backend().scan_pair(query, {p.logits()}, {q.logits()}, k > 0, out, workspace.data());
    if (k == 0) return;
    constexpr std::int32_t kKept = 5;
    Buffer<float> p_across(std::int64_t{kRows} * k);
    Buffer<float> q_across(std::int64_t{kRows} * k);
    Buffer<float> table(kRows * logitcheck::table_width(kKept));
    backend().compare({query,
                       {p.logits(), out.p, p_across.data()},
                       {q.logits(), out.q, q_across.data()},
                       {out.records, kWordsOf<PairRecord>},
                       out.kl,
                       0,
                       kKept,
                       table.data()});
  }

  logitcheck::PairPass pass() {
    return {kRows, p.logits(), q.logits(), {words.data(), kWordsOf<PairRecord>}};
  }
  Workload workload() const { return {kElements, p.bytes() + q.bytes()}; }

  StoredSide p;
  StoredSide q;
  Buffer<float> kl{kRows};
  Buffer<Word> words{std::int64_t{kRows} * kWordsOf<PairRecord>};
};

struct ScannedList {
  static constexpr int kListed = 64;
  static constexpr int kWords = kWordsOf<Record> + kListed;
  static constexpr std::int64_t kEntries = std::int64_t{kRows} * kListed;

  explicit ScannedList(const Side& side) : stored(side) {
    const logitcheck::Field<Record> records{words.data(), kWords};
    backend().scan_unlisted({query(), stored.logits(), records, records.after<double>(kWordsOf<Record>)});
  }

  static std::vector<std::int64_t> scattered_ids() {
    std::vector<std::int64_t> listed(kEntries);
    for (std::int64_t i = 0; i < kEntries; ++i) listed[i] = i * 7919 % kColumns;
    return listed;
  }

  logitcheck::Query query() { return {kRows, kColumns, 0, kListed, ids.data()}; }
  Workload workload() const { return {kElements, stored.bytes()}; }

  StoredSide stored;
  Buffer<std::int64_t> ids{scattered_ids(), Access::kInput};
  Buffer<Word> words{std::int64_t{kRows} * kWords};
};

logitcheck::StatsGradientTask gradient_task(Scanned& scanned, const float* upstream, WideOutput& out) {
  logitcheck::StatsGradientTask task;
  task.rows = kRows;
  task.logits = scanned.stored.logits();
  task.records = scanned.records();
  task.logsumexp_upstream = upstream;
  task.out = out.matrix();
  return task;
}

logitcheck::Divergence jensen_shannon_or_variation(double beta) {
  return beta == 0 ? logitcheck::Divergence{} : logitcheck::Divergence{true, logitcheck::JensenShannon(beta)};
}

}  // namespace

Workload stats(const Side& side, std::int32_t k, std::int32_t ranges) {
  return Scanned(side, k, ranges).workload();
}

Workload divergence(const Side& p, const Side& q, std::int32_t k) { return ScannedPair(p, q, k).workload(); }

Workload difference(const Values& x, const Values& y) {
  const StoredSide x_side({x});
  const StoredSide y_side({y});
  Buffer<logitcheck::DifferenceResult> result(1);
  Buffer<logitcheck::Squares<double>> row_squares(kRows);
  logitcheck::DifferenceTask task = {kRows,
                                     kColumns,
                                     {x_side.logits().values.data, logitcheck::ElementType::kBFloat16},
                                     {y_side.logits().values.data, logitcheck::ElementType::kBFloat16},
                                     result.data(),
                                     row_squares.data()};
  Buffer<double> workspace(task.workspace_doubles());
  task.workspace = workspace.data();
  backend().difference(task);
  return {kElements, x_side.bytes() + y_side.bytes()};
}

Workload log_softmax(const Side& side) {
  Scanned scanned(side, 0);
  WideOutput out(DType::kFloat32);
  reset_counters();
  backend().log_softmax({kRows, scanned.stored.logits(), scanned.records(), out.matrix()});
  return scanned.workload();
}

Workload stats_gradient(const Side& side) {
  Scanned scanned(side, 0);
  WideOutput out(side.dtype);
  Buffer<float> upstream = per_row(1.0F);
  logitcheck::StatsGradientTask task = gradient_task(scanned, upstream.data(), out);
  task.entropy_upstream = upstream.data();
  task.id_count = 1;
  task.sorted_ids = scanned.targets.data();
  task.id_upstream = upstream.data();
  reset_counters();
  backend().stats_gradient(task);
  return scanned.workload();
}

Workload log_softmax_gradient(const Side& side) {
  Scanned scanned(side, 0);
  WideOutput out(side.dtype);
  const StoredSide column_upstream({side.values, DType::kFloat32});
  Buffer<float> upstream = per_row(1.0F);
  Buffer<double> sums(kRows);
  logitcheck::StatsGradientTask task = gradient_task(scanned, upstream.data(), out);
  task.column_upstream = column_upstream.logits().values;
  reset_counters();
  backend().row_sum({kRows, task.column_upstream, sums.data()});
  backend().stats_gradient(task);
  return {kElements, scanned.stored.bytes() + column_upstream.bytes()};
}

Workload divergence_gradient(const Side& p, const Side& q) {
  ScannedPair scanned(p, q, 0);
  WideOutput p_out(p.dtype);
  WideOutput q_out(q.dtype);
  Buffer<float> upstream = per_row(1.0F);
  reset_counters();
  backend().kl_gradient({kRows,
                         scanned.p.logits(),
                         scanned.q.logits(),
                         {scanned.words.data(), kWordsOf<PairRecord>},
                         scanned.kl.data(),
                         upstream.data(),
                         p_out.matrix(),
                         q_out.matrix()});
  return scanned.workload();
}

Workload filtered_stats(const Side& side) {
  const StoredSide stored(side);
  Buffer<float> floors = per_row(10.0F);
  logitcheck::Logits logits = stored.logits();
  logits.values.floors = floors.data();
  const logitcheck::Query query = {kRows, kColumns};
  Buffer<Word> workspace(backend().scan_workspace_words(query, kColumns));
  Buffer<Word> words(std::int64_t{kRows} * kWordsOf<Record>);
  ResultBuffers buffers(0);
  backend().scan(query, {logits}, {words.data(), buffers.results()}, workspace.data());
  return {kElements, stored.bytes()};
}

Workload unlisted_stats(const Side& side) { return ScannedList(side).workload(); }

Workload list_divergence(const Side& side) {
  ScannedList scanned(side);
  Buffer<double> logprobs(std::vector<double>(ScannedList::kEntries, -5), Access::kInput);
  Buffer<float> values(kRows);
  Buffer<float> by_tail(kRows);
  Buffer<float> by_picks(ScannedList::kEntries);
  Buffer<float> by_logprobs(ScannedList::kEntries);
  logitcheck::ListDivergenceTask task;
  task.query = scanned.query();
  task.unlisted = {scanned.words.data(), ScannedList::kWords};
  task.picks = task.unlisted.after<const double>(kWordsOf<Record>);
  task.logprobs = logprobs.data();
  task.values = values.data();
  task.by_tail = by_tail.data();
  task.by_picks = by_picks.data();
  task.by_logprobs = by_logprobs.data();
  backend().list_divergence(task);
  return scanned.workload();
}

namespace {

// The counters start with the first histogram, unless they are to include the search's own steps.
Workload search(const Side& side, bool has_window, int reads) {
  const StoredSide stored(side);
  std::vector<logitcheck::Key> best;
  for (auto row = side.values.begin(); row != side.values.end(); row += kColumns) {
    best.push_back(logitcheck::make_key(*std::max_element(row, row + kColumns), 0));
  }
  Buffer<logitcheck::Key> keys(best, Access::kInput);
  Buffer<logitcheck::FloorSearch> searches(kRows);
  Buffer<float> floors(kRows);
  Buffer<std::int64_t> masses(std::int64_t{kRows} * logitcheck::kBins);
  logitcheck::FloorSearchTask task{kRows,
                                   stored.logits().transform,
                                   0.9,
                                   false,
                                   16,
                                   has_window,
                                   {reinterpret_cast<const Word*>(keys.data()), 1}};
  task.before = task.after = searches.data();
  task.floors = floors.data();
  backend().search_floors(task);
  task.masses = masses.data();
  if (reads == 1) reset_counters();
  for (int read = 0; read < reads; ++read) {
    backend().mass_histogram({kRows, stored.logits(), searches.data(), masses.data()});
    if (reads > 1) backend().search_floors(task);
  }
  return {kElements, stored.bytes()};
}

}  // namespace

Workload mass_histogram(const Side& side) { return search(side, false, 1); }
Workload top_p_search(const Side& side) { return search(side, true, 3); }

Workload loss(const Side& p, const Side& q, double beta) {
  ScannedPair scanned(p, q, 0);
  Buffer<logitcheck::DivergenceSums<double>> sums(kRows);
  reset_counters();
  backend().divergence({scanned.pass(), jensen_shannon_or_variation(beta), sums.data()});
  return scanned.workload();
}

Workload loss_gradient(const Side& p, const Side& q, double beta, bool to_both) {
  ScannedPair scanned(p, q, 0);
  WideOutput p_out(p.dtype);
  WideOutput q_out(q.dtype);
  Buffer<logitcheck::DivergenceSums<double>> sums = per_row(logitcheck::DivergenceSums<double>{});
  Buffer<float> upstream = per_row(1.0F);
  reset_counters();
  backend().divergence_gradient({{scanned.pass(),
                                  {to_both ? p_out.matrix() : logitcheck::OutputMatrix{}},
                                  {q_out.matrix()},
                                  upstream.data()},
                                 jensen_shannon_or_variation(beta),
                                 sums.data()});
  return scanned.workload();
}

Workload pair_stats_gradient(const Side& p, const Side& q, bool to_both) {
  ScannedPair scanned(p, q, 0);
  WideOutput p_out(p.dtype);
  WideOutput q_out(q.dtype);
  Buffer<std::int64_t> targets = per_row<std::int64_t>(kColumns / 3);
  Buffer<float> upstream = per_row(1.0F);
  const float* ones = upstream.data();
  reset_counters();
  backend().pair_stats_gradient({{scanned.pass(),
                                  {p_out.matrix(), 1, targets.data(), ones},
                                  {to_both ? q_out.matrix() : logitcheck::OutputMatrix{}},
                                  ones},
                                 scanned.kl.data(),
                                 ones,
                                 ones,
                                 ones,
                                 ones});
  return scanned.workload();
}

}  // namespace ptx::report
