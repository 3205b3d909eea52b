// The operators that set logits against a list of logprobs.
#include "common/lists.h"

#include <torch/csrc/stable/library.h>

#include "call.h"

namespace logitcheck::bindings {
namespace {

// Stored records, as those of `scan`.
Tensor scan_unlisted(const Tensor& logits, double scale, double softcap, double temperature,
                     const OptionalTensor& row_temperatures, const OptionalTensor& floors,
                     int64_t column_offset, int64_t vocab_size, const Tensor& ids) {
  Call call(logits);
  const Query query = call.query(vocab_size, ids, 0, false);
  const int64_t words = kWordsOf<Record> + tail_words(query);
  const Field<Record> records{call.result<Word>(words), words};
  call.backend().scan_unlisted(
      {query, call.logits(logits, {scale, softcap, temperature, row_temperatures, floors}, column_offset),
       records, records.after<double>(kWordsOf<Record>)});
  return call.take_results().front();
}

// From those records, merged. A beta of 0 asks for KL(p || q), and none for the total variation.
// Returns the values, then their derivatives by the tail, the picks and the list's logprobs.
std::vector<Tensor> list_divergence(const Tensor& records, double scale, double softcap, double temperature,
                                    const OptionalTensor& row_temperatures, const OptionalTensor& floors,
                                    int64_t vocab_size, const Tensor& ids, const Tensor& logprobs,
                                    std::optional<double> beta, bool list_is_p, bool has_tail) {
  using Formula = ListDivergenceTask::Formula;
  Call call(records);
  require(!beta || (*beta >= 0 && *beta < 1), "beta must be at least 0 and below 1, got ", beta.value_or(0));
  ListDivergenceTask task;
  task.query = call.query(vocab_size, ids, 0, false);
  task.transform = call.transform({scale, softcap, temperature, row_temperatures, floors});
  const int64_t words = kWordsOf<Record> + tail_words(task.query);
  task.unlisted = {call.input<Word>(records, "records", words), words};
  task.picks = task.unlisted.after<const double>(kWordsOf<Record>);
  task.logprobs = call.input<double>(logprobs, "logprobs", task.query.id_count);
  task.beta = beta.value_or(0);
  task.formula = task.beta == 0 ? Formula::kKl : Formula::kJensenShannon;
  if (!beta) task.formula = Formula::kTotalVariation;
  task.list_is_p = list_is_p;
  task.has_tail = has_tail;
  task.values = call.result<float>();
  task.by_tail = call.result<float>();
  task.by_picks = call.result<float>(task.query.id_count);
  task.by_logprobs = call.result<float>(task.query.id_count);
  call.backend().list_divergence(task);
  return call.take_results();
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(logitcheck, library) {
  const std::string schemas[] = {"scan_unlisted(Tensor logits, " + transform_schema() +
                                     "SymInt column_offset, SymInt vocab_size, Tensor ids) -> Tensor",
                                 "list_divergence(Tensor records, " + transform_schema() +
                                     "SymInt vocab_size, Tensor ids, Tensor logprobs, float? beta, bool "
                                     "list_is_p, bool has_tail) -> Tensor[]"};
  for (const std::string& schema : schemas) library.def(schema.c_str());
}

STABLE_TORCH_LIBRARY_IMPL(logitcheck, CompositeExplicitAutograd, library) {
  library.impl("scan_unlisted", TORCH_BOX(&scan_unlisted));
  library.impl("list_divergence", TORCH_BOX(&list_divergence));
}

}  // namespace logitcheck::bindings
