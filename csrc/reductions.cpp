// The operators that reduce rows: scan and merge, for one tensor and for a pair.
// With `finish` they return a record a row and then results; without, one tensor of whole stored records.
#include <torch/csrc/stable/library.h>

#include "call.h"

namespace logitcheck::bindings {
namespace {

// logsumexp and entropy, then those of logprobs, rank, top_logprobs and top_ids that were asked for.
Results allocate_results(Call& call, const Query& query, bool has_ids) {
  Results results;
  results.logsumexp = call.result<float>();
  results.entropy = call.result<float>();
  if (has_ids) results.logprobs = call.result<float>(query.id_count);
  if (query.rank) results.rank = call.result<int64_t>();
  if (query.k > 0) {
    results.top_logprobs = call.result<float>(query.k);
    results.top_ids = call.result<int64_t>(query.k);
  }
  return results;
}

Output allocate_output(Call& call, const Query& query, bool has_ids, bool finish) {
  if (!finish) return {call.result<Word>(kWordsOf<Record> + tail_words(query)), {}};
  return {call.result<Word>(kWordsOf<Record>), allocate_results(call, query, has_ids)};
}

PairOutput allocate_pair_output(Call& call, const Query& query, bool has_ids, bool stats, bool finish) {
  require(stats || (!has_ids && query.k == 0), "ids and k need stats=True");
  PairOutput out;
  out.records = call.result<Word>(kWordsOf<PairRecord> + (finish ? 0 : 2 * tail_words(query)));
  if (finish) out.kl = call.result<float>();
  if (finish && stats) {
    out.p = allocate_results(call, query, has_ids);
    out.q = allocate_results(call, query, has_ids);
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

std::vector<Tensor> scan(const Tensor& logits, const OptionalTensor& target_values, double scale,
                         double softcap, double temperature, const OptionalTensor& row_temperatures,
                         int64_t column_offset, int64_t vocab_size, const OptionalTensor& ids, int64_t k,
                         bool rank, bool finish) {
  Call call(logits);
  const Query query = call.query(vocab_size, ids, k, rank);
  const ScanSide side = scan_side(
      call, query, call.logits(logits, {scale, softcap, temperature, row_temperatures}, column_offset),
      target_values, finish);
  const Output out = allocate_output(call, query, ids.has_value(), finish);
  call.backend().scan(query, side, out,
                      call.workspace(call.backend().scan_workspace_words(query, side.logits.values.columns)));
  return call.take_results();
}

std::vector<Tensor> scan_pair(const Tensor& p, const OptionalTensor& p_target_values, double p_scale,
                              double p_softcap, double p_temperature,
                              const OptionalTensor& p_row_temperatures, const Tensor& q,
                              const OptionalTensor& q_target_values, double q_scale, double q_softcap,
                              double q_temperature, const OptionalTensor& q_row_temperatures,
                              int64_t column_offset, int64_t vocab_size, const OptionalTensor& ids, int64_t k,
                              bool rank, bool stats, bool finish) {
  Call call(p);
  require(last_size(p) == last_size(q), "p has ", last_size(p), " columns and q has ", last_size(q));
  const Query query = call.query(vocab_size, ids, k, rank);
  const ScanSide p_side = scan_side(
      call, query, call.logits(p, {p_scale, p_softcap, p_temperature, p_row_temperatures}, column_offset),
      p_target_values, finish);
  const ScanSide q_side = scan_side(
      call, query, call.logits(q, {q_scale, q_softcap, q_temperature, q_row_temperatures}, column_offset),
      q_target_values, finish);
  const PairOutput out = allocate_pair_output(call, query, ids.has_value(), stats, finish);
  call.backend().scan_pair(
      query, p_side, q_side, stats, out,
      call.workspace(call.backend().pair_workspace_words(query, p_side.logits.values.columns)));
  return call.take_results();
}

std::vector<Tensor> merge(const Tensor& records, double scale, double softcap, double temperature,
                          const OptionalTensor& row_temperatures, int64_t vocab_size,
                          const OptionalTensor& ids, int64_t k, bool rank, bool finish) {
  Call call(records, 1);
  const Query query = call.query(vocab_size, ids, k, rank);
  const Transform transform = call.transform({scale, softcap, temperature, row_temperatures});
  const Word* stored = call.stacked_records(records, kWordsOf<Record> + tail_words(query));
  call.backend().merge(query, transform, stored, static_cast<int32_t>(records.size(0)),
                       allocate_output(call, query, ids.has_value(), finish));
  return call.take_results();
}

std::vector<Tensor> merge_pair(const Tensor& records, double p_scale, double p_softcap, double p_temperature,
                               const OptionalTensor& p_row_temperatures, double q_scale, double q_softcap,
                               double q_temperature, const OptionalTensor& q_row_temperatures,
                               int64_t vocab_size, const OptionalTensor& ids, int64_t k, bool rank,
                               bool stats, bool finish) {
  Call call(records, 1);
  const Query query = call.query(vocab_size, ids, k, rank);
  const Transform p = call.transform({p_scale, p_softcap, p_temperature, p_row_temperatures});
  const Transform q = call.transform({q_scale, q_softcap, q_temperature, q_row_temperatures});
  const Word* stored = call.stacked_records(records, kWordsOf<PairRecord> + 2 * tail_words(query));
  call.backend().merge_pair(query, p, q, stored, static_cast<int32_t>(records.size(0)),
                            allocate_pair_output(call, query, ids.has_value(), stats, finish));
  return call.take_results();
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(logitcheck, library) {
  const std::string query = "SymInt vocab_size, Tensor? ids, SymInt k, bool rank, ";
  const std::string ending = "bool finish) -> Tensor[]";
  for (const std::string& schema : {
           "scan(Tensor logits, Tensor? target_values, " + transform_schema() + "SymInt column_offset, " +
               query,
           "scan_pair(Tensor p, Tensor? p_target_values, " + transform_schema("p_") +
               "Tensor q, Tensor? q_target_values, " + transform_schema("q_") + "SymInt column_offset, " +
               query + "bool stats, ",
           "merge(Tensor records, " + transform_schema() + query,
           "merge_pair(Tensor records, " + transform_schema("p_") + transform_schema("q_") + query +
               "bool stats, ",
       }) {
    library.def((schema + ending).c_str());
  }
}

STABLE_TORCH_LIBRARY_IMPL(logitcheck, CompositeExplicitAutograd, library) {
  library.impl("scan", TORCH_BOX(&scan));
  library.impl("scan_pair", TORCH_BOX(&scan_pair));
  library.impl("merge", TORCH_BOX(&merge));
  library.impl("merge_pair", TORCH_BOX(&merge_pair));
}

}  // namespace logitcheck::bindings
