// The operators that reduce rows: scan and merge, for one tensor and for a pair.
// With `finish` they return a record a row and then results; without, one tensor of whole stored records.
#include <torch/csrc/stable/library.h>

#include "call.h"

namespace logitcheck::bindings {
namespace {

// logsumexp and entropy, then those of logprobs, rank, top_logprobs, top_ids and range_logprobs that were
// asked for.
Results allocate_results(Call& call, const Query& query, const OptionalTensor& ids) {
  Results results;
  results.logsumexp = call.result<float>();
  results.entropy = call.result<float>();
  if (ids)
    results.logprobs = call.has_one_a_row(*ids) ? call.result<float>() : call.result<float>(query.id_count);
  if (query.rank) results.rank = call.result<int64_t>();
  if (query.k > 0) {
    results.top_logprobs = call.result<float>(query.k);
    results.top_ids = call.result<int64_t>(query.k);
  }
  if (query.ranges.count() > 0) results.range_logprobs = call.result<float>(query.ranges.count());
  return results;
}

Output allocate_output(Call& call, const Query& query, const OptionalTensor& ids, bool finish) {
  if (!finish) return {call.result<Word>(kWordsOf<Record> + tail_words(query)), {}};
  return {call.result<Word>(kWordsOf<Record>), allocate_results(call, query, ids)};
}

PairOutput allocate_pair_output(Call& call, const Query& query, const OptionalTensor& ids, bool stats,
                                bool finish) {
  require(stats || (!ids && query.k == 0), "ids and k need stats=True");
  PairOutput out;
  out.records = call.result<Word>(kWordsOf<PairRecord> + (finish ? 0 : 2 * tail_words(query)));
  if (finish) out.kl = call.result<float>();
  if (finish && stats) {
    out.p = allocate_results(call, query, ids);
    out.q = allocate_results(call, query, ids);
  }
  return out;
}

ScanSide scan_side(Call& call, const Query& query, const Logits& logits, const OptionalTensor& target_values,
                   bool finish) {
  const int64_t end = int64_t{logits.column_offset} + logits.values.columns;
  const bool is_whole = logits.values.columns == query.vocab_size;
  require(end <= query.vocab_size, "the columns end at ", end, ", beyond the vocabulary of ",
          query.vocab_size);
  require(is_whole || !finish, "results need all ", query.vocab_size, " columns, got ",
          logits.values.columns);
  require(is_whole || !query.rank || target_values, "a rank within a shard needs the targets' values");
  return {logits, call.input<float>(target_values, "target_values")};
}

std::vector<Tensor> scan_ranges(const Tensor& logits, const OptionalTensor& target_values, double scale,
                                double softcap, double temperature, const OptionalTensor& row_temperatures,
                                const OptionalTensor& floors, int64_t column_offset, int64_t vocab_size,
                                const OptionalTensor& ids, int64_t k, bool rank, int64_t ranges,
                                bool finish) {
  Call call(logits);
  const Query query = call.query(vocab_size, ids, k, rank, ranges);
  const ScanSide side =
      scan_side(call, query,
                call.logits(logits, {scale, softcap, temperature, row_temperatures, floors}, column_offset),
                target_values, finish);
  const Output out = allocate_output(call, query, ids, finish);
  call.backend().scan(query, side, out,
                      call.workspace(call.backend().scan_workspace_words(query, side.logits.values.columns)));
  return call.take_results();
}

std::vector<Tensor> scan(const Tensor& logits, const OptionalTensor& target_values, double scale,
                         double softcap, double temperature, const OptionalTensor& row_temperatures,
                         const OptionalTensor& floors, int64_t column_offset, int64_t vocab_size,
                         const OptionalTensor& ids, int64_t k, bool rank, bool finish) {
  return scan_ranges(logits, target_values, scale, softcap, temperature, row_temperatures, floors,
                     column_offset, vocab_size, ids, k, rank, 0, finish);
}

// The commonest call, with as few arguments and results as can be: a whole tensor as it is, and no records.
std::vector<Tensor> scan_plain(const Tensor& logits, const OptionalTensor& ids, int64_t k, bool rank) {
  Call call(logits);
  const Query query = call.query(last_size(logits), ids, k, rank);
  const ScanSide side{{call.matrix(logits, "logits")}};
  const Results results = allocate_results(call, query, ids);
  const int64_t record_words = int64_t{query.rows} * kWordsOf<Record>;
  Word* words = call.workspace(record_words + call.backend().scan_workspace_words(query, query.vocab_size));
  call.backend().scan(query, side, {words, results}, words + record_words);
  return call.take_results();
}

std::vector<Tensor> scan_pair(const Tensor& p, const OptionalTensor& p_target_values, double p_scale,
                              double p_softcap, double p_temperature,
                              const OptionalTensor& p_row_temperatures, const OptionalTensor& p_floors,
                              const Tensor& q, const OptionalTensor& q_target_values, double q_scale,
                              double q_softcap, double q_temperature,
                              const OptionalTensor& q_row_temperatures, const OptionalTensor& q_floors,
                              int64_t column_offset, int64_t vocab_size, const OptionalTensor& ids, int64_t k,
                              bool rank, bool stats, bool finish) {
  Call call(p);
  require(last_size(p) == last_size(q), "p has ", last_size(p), " columns and q has ", last_size(q));
  const Query query = call.query(vocab_size, ids, k, rank);
  const ScanSide p_side = scan_side(
      call, query,
      call.logits(p, {p_scale, p_softcap, p_temperature, p_row_temperatures, p_floors}, column_offset),
      p_target_values, finish);
  const ScanSide q_side = scan_side(
      call, query,
      call.logits(q, {q_scale, q_softcap, q_temperature, q_row_temperatures, q_floors}, column_offset),
      q_target_values, finish);
  const PairOutput out = allocate_pair_output(call, query, ids, stats, finish);
  call.backend().scan_pair(
      query, p_side, q_side, stats, out,
      call.workspace(call.backend().pair_workspace_words(query, p_side.logits.values.columns)));
  return call.take_results();
}

// For two whole tensors: scan_pair's results, q's logprobs of p's top ids, p's of q's, and the table that
// common/comparison.h describes.
std::vector<Tensor> compare_pair(const Tensor& p, double p_scale, double p_softcap, double p_temperature,
                                 const OptionalTensor& p_row_temperatures, const OptionalTensor& p_floors,
                                 const Tensor& q, double q_scale, double q_softcap, double q_temperature,
                                 const OptionalTensor& q_row_temperatures, const OptionalTensor& q_floors,
                                 const OptionalTensor& ids, int64_t k, bool rank, int64_t kept,
                                 double logprob_rtol) {
  Call call(p);
  require(last_size(p) == last_size(q), "p has ", last_size(p), " columns and q has ", last_size(q));
  require(k > 0 && kept >= 0 && kept <= k, "k must be positive and kept between 0 and k, got ", k, " and ",
          kept);
  const Query query = call.query(last_size(p), ids, k, rank);
  const Logits p_logits =
      call.logits(p, {p_scale, p_softcap, p_temperature, p_row_temperatures, p_floors}, 0);
  const Logits q_logits =
      call.logits(q, {q_scale, q_softcap, q_temperature, q_row_temperatures, q_floors}, 0);
  const PairOutput out = allocate_pair_output(call, query, ids, true, true);
  auto* q_at_p_top = call.result<float>(k);
  auto* p_at_q_top = call.result<float>(k);
  auto* table = call.result<float>(table_width(kept));
  call.backend().scan_pair(query, {p_logits}, {q_logits}, true, out,
                           call.workspace(call.backend().pair_workspace_words(query, query.vocab_size)));
  call.backend().compare({query,
                          {p_logits, out.p, p_at_q_top},
                          {q_logits, out.q, q_at_p_top},
                          {out.records, kWordsOf<PairRecord>},
                          out.kl,
                          static_cast<float>(logprob_rtol),
                          static_cast<int32_t>(kept),
                          table});
  return call.take_results();
}

std::vector<Tensor> merge_ranges(const Tensor& records, double scale, double softcap, double temperature,
                                 const OptionalTensor& row_temperatures, const OptionalTensor& floors,
                                 int64_t vocab_size, const OptionalTensor& ids, int64_t k, bool rank,
                                 int64_t ranges, bool finish) {
  Call call(records, 1);
  const Query query = call.query(vocab_size, ids, k, rank, ranges);
  const Transform transform = call.transform({scale, softcap, temperature, row_temperatures, floors});
  const Word* stored = call.stacked_records(records, kWordsOf<Record> + tail_words(query));
  call.backend().merge(query, transform, stored, static_cast<int32_t>(records.size(0)),
                       allocate_output(call, query, ids, finish));
  return call.take_results();
}

std::vector<Tensor> merge(const Tensor& records, double scale, double softcap, double temperature,
                          const OptionalTensor& row_temperatures, const OptionalTensor& floors,
                          int64_t vocab_size, const OptionalTensor& ids, int64_t k, bool rank, bool finish) {
  return merge_ranges(records, scale, softcap, temperature, row_temperatures, floors, vocab_size, ids, k,
                      rank, 0, finish);
}

std::vector<Tensor> merge_pair(const Tensor& records, double p_scale, double p_softcap, double p_temperature,
                               const OptionalTensor& p_row_temperatures, const OptionalTensor& p_floors,
                               double q_scale, double q_softcap, double q_temperature,
                               const OptionalTensor& q_row_temperatures, const OptionalTensor& q_floors,
                               int64_t vocab_size, const OptionalTensor& ids, int64_t k, bool rank,
                               bool stats, bool finish) {
  Call call(records, 1);
  const Query query = call.query(vocab_size, ids, k, rank);
  const Transform p = call.transform({p_scale, p_softcap, p_temperature, p_row_temperatures, p_floors});
  const Transform q = call.transform({q_scale, q_softcap, q_temperature, q_row_temperatures, q_floors});
  const Word* stored = call.stacked_records(records, kWordsOf<PairRecord> + 2 * tail_words(query));
  call.backend().merge_pair(query, p, q, stored, static_cast<int32_t>(records.size(0)),
                            allocate_pair_output(call, query, ids, stats, finish));
  return call.take_results();
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(logitcheck, library) {
  const std::string query = "SymInt vocab_size, Tensor? ids, SymInt k, bool rank, ";
  const std::string ending = "bool finish) -> Tensor[]";
  for (const std::string& schema : {
           "scan(Tensor logits, Tensor? target_values, " + transform_schema() + "SymInt column_offset, " +
               query,
           "scan_ranges(Tensor logits, Tensor? target_values, " + transform_schema() +
               "SymInt column_offset, " + query + "SymInt ranges, ",
           "merge_ranges(Tensor records, " + transform_schema() + query + "SymInt ranges, ",
           "scan_pair(Tensor p, Tensor? p_target_values, " + transform_schema("p_") +
               "Tensor q, Tensor? q_target_values, " + transform_schema("q_") + "SymInt column_offset, " +
               query + "bool stats, ",
           "merge(Tensor records, " + transform_schema() + query,
           "merge_pair(Tensor records, " + transform_schema("p_") + transform_schema("q_") + query +
               "bool stats, ",
       }) {
    library.def((schema + ending).c_str());
  }
  library.def("scan_plain(Tensor logits, Tensor? ids, SymInt k, bool rank) -> Tensor[]");
  library.def(("compare_pair(Tensor p, " + transform_schema("p_") + "Tensor q, " + transform_schema("q_") +
               "Tensor? ids, SymInt k, bool rank, SymInt kept, float logprob_rtol) -> Tensor[]")
                  .c_str());
}

STABLE_TORCH_LIBRARY_IMPL(logitcheck, CompositeExplicitAutograd, library) {
  library.impl("scan", TORCH_BOX(&scan));
  library.impl("scan_pair", TORCH_BOX(&scan_pair));
  library.impl("scan_ranges", TORCH_BOX(&scan_ranges));
  library.impl("scan_plain", TORCH_BOX(&scan_plain));
  library.impl("compare_pair", TORCH_BOX(&compare_pair));
  library.impl("merge_ranges", TORCH_BOX(&merge_ranges));
  library.impl("merge", TORCH_BOX(&merge));
  library.impl("merge_pair", TORCH_BOX(&merge_pair));
}

}  // namespace logitcheck::bindings
