// The operators of the filters and the losses.
#include <torch/csrc/stable/library.h>

#include "call.h"
#include "common/filter.h"
#include "common/pair_gradients.h"

namespace logitcheck::bindings {
namespace {

constexpr int kSearchWords = kWordsOf<FloorSearch>;

const FloorSearch* searches_in(Call& call, const Tensor& searches) {
  return reinterpret_cast<const FloorSearch*>(call.input<Word>(searches, "searches", kSearchWords));
}

// Without `masses`, `state` is stored records with a k, and else the searches. Returns those and the floors.
// The transform's floors are those of the filters that come before top-p.
std::vector<Tensor> search_floors(const Tensor& state, const OptionalTensor& masses, double scale,
                                  double softcap, double temperature, const OptionalTensor& row_temperatures,
                                  const OptionalTensor& floors, double top_p, bool keeps_exact, int64_t grain,
                                  bool has_window) {
  Call call(state);
  require(top_p >= 0 && top_p <= 1, "top_p must be between 0 and 1, got ", top_p);
  require(grain >= 0 && grain <= 16, "grain must be between 0 and 16, got ", grain);
  FloorSearchTask task{call.rows(),
                       call.transform({scale, softcap, temperature, row_temperatures, floors}),
                       top_p,
                       keeps_exact,
                       static_cast<int32_t>(grain),
                       has_window};
  if (masses) {
    task.before = searches_in(call, state);
    task.masses = call.input<int64_t>(masses, "masses", kBins);
  } else {
    const int64_t words = last_size(state);
    require(words > kWordsOf<Record>, "the records hold no keys");
    task.best_keys = Field<const Record>{call.input<Word>(state, "records", words), words}.after<const Key>(
        kWordsOf<Record>);
    task.earlier_floors = call.input<float>(floors, "floors");
  }
  task.after = reinterpret_cast<FloorSearch*>(call.result<Word>(kSearchWords));
  task.floors = call.result<float>();
  call.backend().search_floors(task);
  return call.take_results();
}

Tensor mass_histogram(const Tensor& logits, double scale, double softcap, double temperature,
                      const OptionalTensor& row_temperatures, const OptionalTensor& floors,
                      const Tensor& searches) {
  Call call(logits);
  call.backend().mass_histogram(
      {call.rows(), call.logits(logits, {scale, softcap, temperature, row_temperatures, floors}, 0),
       searches_in(call, searches), call.result<int64_t>(kBins)});
  return call.take_results().front();
}

PairPass pair_pass(Call& call, const Tensor& p, const TransformArguments& p_transform, const Tensor& q,
                   const TransformArguments& q_transform, int64_t column_offset, const Tensor& records) {
  require(last_size(p) == last_size(q), "p has ", last_size(p), " columns and q has ", last_size(q));
  return {call.rows(),
          call.logits(p, p_transform, column_offset),
          call.logits(q, q_transform, column_offset),
          {call.input<Word>(records, "records", kWordsOf<PairRecord>), kWordsOf<PairRecord>}};
}

SideGradient side_gradient(Call& call, const Tensor& logits, const OptionalTensor& out,
                           const OptionalTensor& sorted_ids = {}, const OptionalTensor& id_upstream = {}) {
  require(sorted_ids.has_value() == id_upstream.has_value(), "sorted_ids and id_upstream go together");
  SideGradient side;
  if (out) side.out = call.output_matrix(*out, static_cast<int32_t>(last_size(logits)));
  side.id_count = sorted_ids ? static_cast<int32_t>(last_size(*sorted_ids)) : 0;
  side.sorted_ids = call.input<int64_t>(sorted_ids, "sorted_ids", side.id_count);
  side.id_upstream = call.input<float>(id_upstream, "id_upstream", side.id_count);
  return side;
}

// Jensen-Shannon has a beta, and total variation has none.
Divergence divergence_of(std::optional<double> beta) {
  if (!beta) return {};
  require(*beta >= JensenShannon::kLeastBeta && *beta <= 0.5, "beta must be between ",
          JensenShannon::kLeastBeta, " and 0.5, got ", *beta);
  return {true, JensenShannon(*beta)};
}

Tensor divergence_sums(const Tensor& p, double p_scale, double p_softcap, double p_temperature,
                       const OptionalTensor& p_row_temperatures, const OptionalTensor& p_floors,
                       const Tensor& q, double q_scale, double q_softcap, double q_temperature,
                       const OptionalTensor& q_row_temperatures, const OptionalTensor& q_floors,
                       const Tensor& records, std::optional<double> beta) {
  Call call(p);
  call.backend().divergence(
      {pair_pass(call, p, {p_scale, p_softcap, p_temperature, p_row_temperatures, p_floors}, q,
                 {q_scale, q_softcap, q_temperature, q_row_temperatures, q_floors}, 0, records),
       divergence_of(beta), reinterpret_cast<DivergenceSums<double>*>(call.result<double>(2))});
  return call.take_results().front();
}

void divergence_gradient_into(const Tensor& p, double p_scale, double p_softcap, double p_temperature,
                              const OptionalTensor& p_row_temperatures, const OptionalTensor& p_floors,
                              const Tensor& q, double q_scale, double q_softcap, double q_temperature,
                              const OptionalTensor& q_row_temperatures, const OptionalTensor& q_floors,
                              const Tensor& records, const Tensor& sums, const Tensor& upstream,
                              std::optional<double> beta, const OptionalTensor& p_out,
                              const OptionalTensor& q_out) {
  Call call(p);
  call.backend().divergence_gradient(
      {{pair_pass(call, p, {p_scale, p_softcap, p_temperature, p_row_temperatures, p_floors}, q,
                  {q_scale, q_softcap, q_temperature, q_row_temperatures, q_floors}, 0, records),
        side_gradient(call, p, p_out), side_gradient(call, q, q_out),
        call.input<float>(upstream, "upstream")},
       divergence_of(beta),
       reinterpret_cast<const DivergenceSums<double>*>(call.input<double>(sums, "sums", 2))});
}

void pair_stats_gradient_into(const Tensor& p, double p_scale, double p_softcap, double p_temperature,
                              const OptionalTensor& p_row_temperatures, const OptionalTensor& p_floors,
                              const Tensor& q, double q_scale, double q_softcap, double q_temperature,
                              const OptionalTensor& q_row_temperatures, const OptionalTensor& q_floors,
                              int64_t column_offset, const Tensor& records, const Tensor& kl,
                              const Tensor& upstream, const Tensor& p_logsumexp_upstream,
                              const Tensor& p_entropy_upstream, const OptionalTensor& p_sorted_ids,
                              const OptionalTensor& p_id_upstream, const Tensor& q_logsumexp_upstream,
                              const Tensor& q_entropy_upstream, const OptionalTensor& q_sorted_ids,
                              const OptionalTensor& q_id_upstream, const OptionalTensor& p_out,
                              const OptionalTensor& q_out) {
  Call call(p);
  call.backend().pair_stats_gradient(
      {{pair_pass(call, p, {p_scale, p_softcap, p_temperature, p_row_temperatures, p_floors}, q,
                  {q_scale, q_softcap, q_temperature, q_row_temperatures, q_floors}, column_offset, records),
        side_gradient(call, p, p_out, p_sorted_ids, p_id_upstream),
        side_gradient(call, q, q_out, q_sorted_ids, q_id_upstream), call.input<float>(upstream, "upstream")},
       call.input<float>(kl, "kl"),
       call.input<float>(p_logsumexp_upstream, "p_logsumexp_upstream"),
       call.input<float>(p_entropy_upstream, "p_entropy_upstream"),
       call.input<float>(q_logsumexp_upstream, "q_logsumexp_upstream"),
       call.input<float>(q_entropy_upstream, "q_entropy_upstream")});
}

std::string upstream_schema(const std::string& side) {
  return "Tensor " + side + "logsumexp_upstream, Tensor " + side + "entropy_upstream, Tensor? " + side +
         "sorted_ids, Tensor? " + side + "id_upstream, ";
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(logitcheck, library) {
  const std::string pair = "(Tensor p, " + transform_schema("p_") + "Tensor q, " + transform_schema("q_");
  const std::string outs = "Tensor(a!)? p_out, Tensor(b!)? q_out) -> ()";
  const std::string schemas[] = {
      "mass_histogram(Tensor logits, " + transform_schema() + "Tensor searches) -> Tensor",
      "search_floors(Tensor state, Tensor? masses, " + transform_schema() +
          "float top_p, bool keeps_exact, int grain, bool has_window) -> Tensor[]",
      "divergence_sums" + pair + "Tensor records, float? beta) -> Tensor",
      "divergence_gradient_into" + pair + "Tensor records, Tensor sums, Tensor upstream, float? beta, " +
          outs,
      "pair_stats_gradient_into" + pair +
          "SymInt column_offset, Tensor records, Tensor kl, Tensor upstream, " + upstream_schema("p_") +
          upstream_schema("q_") + outs};
  for (const std::string& schema : schemas) library.def(schema.c_str());
}

STABLE_TORCH_LIBRARY_IMPL(logitcheck, CompositeExplicitAutograd, library) {
  library.impl("search_floors", TORCH_BOX(&search_floors));
  library.impl("mass_histogram", TORCH_BOX(&mass_histogram));
  library.impl("divergence_sums", TORCH_BOX(&divergence_sums));
  library.impl("divergence_gradient_into", TORCH_BOX(&divergence_gradient_into));
  library.impl("pair_stats_gradient_into", TORCH_BOX(&pair_stats_gradient_into));
}

}  // namespace logitcheck::bindings
