// The operators that write a value per column. They fill a tensor that the caller gives, so that the
// pieces of one result can be written in place.
#include <torch/csrc/stable/library.h>

#include "call.h"

namespace logitcheck::bindings {
namespace {

template <class R>
Field<const R> row_records(Call& call, const Tensor& records) {
  return {call.input<Word>(records, "records", kWordsOf<R>), kWordsOf<R>};
}

void log_softmax_into(const Tensor& logits, double scale, double softcap, double temperature,
                      const OptionalTensor& row_temperatures, const OptionalTensor& floors,
                      const Tensor& records, const Tensor& out) {
  Call call(logits);
  LogSoftmaxTask task;
  task.rows = call.rows();
  task.logits = call.logits(logits, {scale, softcap, temperature, row_temperatures, floors}, 0);
  task.records = row_records<Record>(call, records);
  task.out = call.output_matrix(out, task.logits.values.columns);
  call.backend().log_softmax(task);
}

void stats_gradient_into(const Tensor& logits, double scale, double softcap, double temperature,
                         const OptionalTensor& row_temperatures, const OptionalTensor& floors,
                         int64_t column_offset, const Tensor& records, const Tensor& logsumexp_upstream,
                         const OptionalTensor& entropy_upstream, const OptionalTensor& sorted_ids,
                         const OptionalTensor& id_upstream, const OptionalTensor& column_upstream,
                         const Tensor& out) {
  Call call(logits);
  require(sorted_ids.has_value() == id_upstream.has_value(), "sorted_ids and id_upstream go together");
  StatsGradientTask task;
  task.rows = call.rows();
  task.logits = call.logits(logits, {scale, softcap, temperature, row_temperatures, floors}, column_offset);
  task.records = row_records<Record>(call, records);
  task.logsumexp_upstream = call.input<float>(logsumexp_upstream, "logsumexp_upstream");
  task.entropy_upstream = call.input<float>(entropy_upstream, "entropy_upstream");
  task.id_count = sorted_ids ? static_cast<int32_t>(last_size(*sorted_ids)) : 0;
  task.sorted_ids = call.input<int64_t>(sorted_ids, "sorted_ids", task.id_count);
  task.id_upstream = call.input<float>(id_upstream, "id_upstream", task.id_count);
  if (column_upstream) {
    require(!sorted_ids && last_size(*column_upstream) == last_size(logits),
            "column_upstream needs the logits' shape, and no ids");
    task.column_upstream = call.matrix(*column_upstream, "column_upstream");
  }
  task.out = call.output_matrix(out, task.logits.values.columns);
  call.backend().stats_gradient(task);
}

void kl_gradient_into(const Tensor& p, double p_scale, double p_softcap, double p_temperature,
                      const OptionalTensor& p_row_temperatures, const OptionalTensor& p_floors,
                      const Tensor& q, double q_scale, double q_softcap, double q_temperature,
                      const OptionalTensor& q_row_temperatures, const OptionalTensor& q_floors,
                      const Tensor& records, const Tensor& kl, const Tensor& upstream,
                      const OptionalTensor& p_out, const OptionalTensor& q_out) {
  Call call(p);
  require(last_size(p) == last_size(q), "p has ", last_size(p), " columns and q has ", last_size(q));
  KlGradientTask task;
  task.rows = call.rows();
  task.p = call.logits(p, {p_scale, p_softcap, p_temperature, p_row_temperatures, p_floors}, 0);
  task.q = call.logits(q, {q_scale, q_softcap, q_temperature, q_row_temperatures, q_floors}, 0);
  task.records = row_records<PairRecord>(call, records);
  task.kl = call.input<float>(kl, "kl");
  task.upstream = call.input<float>(upstream, "upstream");
  if (p_out) task.p_out = call.output_matrix(*p_out, task.p.values.columns);
  if (q_out) task.q_out = call.output_matrix(*q_out, task.q.values.columns);
  call.backend().kl_gradient(task);
}

Tensor row_sum(const Tensor& values) {
  Call call(values);
  call.backend().row_sum({call.rows(), call.matrix(values, "values"), call.result<double>()});
  return call.take_results().front();
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(logitcheck, library) {
  for (const std::string& schema : {
           "log_softmax_into(Tensor logits, " + transform_schema() + "Tensor records, Tensor(a!) out) -> ()",
           "stats_gradient_into(Tensor logits, " + transform_schema() +
               "SymInt column_offset, Tensor records, Tensor logsumexp_upstream, Tensor? entropy_upstream, "
               "Tensor? sorted_ids, Tensor? id_upstream, Tensor? column_upstream, Tensor(a!) out) -> ()",
           "kl_gradient_into(Tensor p, " + transform_schema("p_") + "Tensor q, " + transform_schema("q_") +
               "Tensor records, Tensor kl, Tensor upstream, Tensor(a!)? p_out, Tensor(b!)? q_out) -> ()",
       }) {
    library.def(schema.c_str());
  }
  library.def("row_sum(Tensor values) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(logitcheck, CompositeExplicitAutograd, library) {
  library.impl("log_softmax_into", TORCH_BOX(&log_softmax_into));
  library.impl("stats_gradient_into", TORCH_BOX(&stats_gradient_into));
  library.impl("kl_gradient_into", TORCH_BOX(&kl_gradient_into));
  library.impl("row_sum", TORCH_BOX(&row_sum));
}

}  // namespace logitcheck::bindings
