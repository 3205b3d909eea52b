// Logits against a list of logprobs, such as a teacher's top k. One read splits each row into the listed
// logits and a record of the others. The divergence and its gradient then need only those.
#pragma once

#include "common/results.h"
#include "common/tasks.h"

namespace logitcheck {

// A row's record without the columns at its ids, followed by their raw logits as Field<double> picks.
// A pick of NaN or +inf spoils the record, and so does an id that is given twice.
struct UnlistedScanTask {
  Query query;
  Logits logits;
  Field<Record> records;
  Field<double> picks;

  // Workers 0 to count - 1 share a row's picks. True if this one met a value that spoils the row.
  template <class Reader>
  LC_INLINE bool write_picks(int32_t row, int worker, int workers, Reader reader) const {
    bool is_spoiled = false;
    LC_UNROLL(1)
    for (int32_t i = worker; i < query.id_count; i += workers) {
      const int32_t column = logits.column_of(query.id(row, i));
      const float value = column < 0 ? -kInfinity : reader.read(logits.values.row(row), column);
      picks.at(row)[i] = value;
      is_spoiled |= !(value < kInfinity);
    }
    return is_spoiled;
  }
};

// Both sides become distributions over the listed tokens and, with `has_tail`, one outcome for the others.
// A row without a meaningful answer gets NaN, and slopes of 0.
struct ListDivergenceTask {
  enum class Formula : int32_t { kKl, kJensenShannon, kTotalVariation };

  Query query;
  Transform transform;
  Field<const Record> unlisted;  // what UnlistedScanTask writes, merged over the whole vocabulary
  Field<const double> picks;
  const double* logprobs = nullptr;  // [rows, id_count]: the list's
  Formula formula = Formula::kKl;
  double beta = 0;
  bool list_is_p = true;
  bool has_tail = true;

  float* values = nullptr;  // [rows]
  // The value's derivatives.
  float* by_tail = nullptr;      // [rows], by the logsumexp of the unlisted columns
  float* by_picks = nullptr;     // [rows, id_count], by the raw logits
  float* by_logprobs = nullptr;  // [rows, id_count]
};

// One row of that task, in float64. The members of a Team share its entries. A Team has `first()` and
// `kSize`, and `sum`, `max` and `any`, whose result every member gets.
template <class Team, class Reader>
class ListRow {
 public:
  LC_INLINE ListRow(const ListDivergenceTask& task, int32_t row, Reader reader)
      : task_(task), row_(row), reader_(reader), factor_(task.transform.of_row(row).factor) {}

  LC_INLINE void run() {
    if (!find_maxima()) return;
    normalise();
    Term total;
    LC_UNROLL(1)
    for (int32_t i = Team::first(); i < outcomes(); i += Team::kSize) {
      const Term term = term_of(i < entries() ? log_weights(i) : tail_);
      total.value += term.value;
      total.slopes = {total.slopes.own + term.slopes.own, total.slopes.list + term.slopes.list};
    }
    total.value = Team::sum(total.value);
    if (Team::first() == 0) task_.values[row_] = saturate(total.value < 0 ? 0 : total.value);
    write_slopes({Team::sum(total.slopes.own), Team::sum(total.slopes.list)});
  }

 private:
  // float32 logprobs cannot tell a smaller tail from none, and none would make the reverse KL infinite.
  static constexpr double kLeastTail = 1e-7;
  // Up to here a list's tail may be rounding, and is taken for that where the logits have no other token.
  static constexpr double kRoundedTail = 1e-5;

  // A number for the logits, and one for the list.
  struct Both {
    double own = 0;
    double list = 0;
  };

  // One outcome's share of the divergence, and that share's derivatives by the two logprobs.
  struct Term {
    double value = 0;
    Both slopes;
    Both probabilities;
  };

  // The tail is the outcome after the entries.
  LC_INLINE int32_t entries() const { return task_.query.id_count; }
  LC_INLINE int32_t outcomes() const { return entries() + task_.has_tail; }
  LC_INLINE int64_t place(int32_t i) const { return int64_t{row_} * entries() + i; }
  LC_INLINE const Record& unlisted() const { return *task_.unlisted.at(row_); }

  LC_INLINE float capped(int32_t i) const {
    return reader_.cap(static_cast<float>(task_.picks.at(row_)[i]), {factor_, task_.transform.softcap()});
  }

  LC_INLINE double listed(int32_t i) const {
    return task_.query.id(row_, i) < 0 ? -kInfinity : task_.logprobs[place(i)];
  }

  // False if that settles the row.
  LC_INLINE bool find_maxima() {
    bool is_spoiled = !(unlisted().mass >= 0 && factor_ > 0);
    bool has_entries = false;
    LC_UNROLL(1)
    for (int32_t i = Team::first(); i < entries(); i += Team::kSize) {
      const int64_t id = task_.query.id(row_, i);
      is_spoiled |= id >= task_.query.vocab_size || !(listed(i) < kInfinity);
      has_entries |= id >= 0;
      own_max_ = fmaxf(own_max_, capped(i));
      list_max_ = fmaxf(list_max_, saturate(listed(i)));
    }
    own_max_ = Team::max(own_max_);
    list_max_ = Team::max(list_max_);
    const float row_max = fmaxf(own_max_, static_cast<float>(unlisted().max));
    if (Team::any(is_spoiled) || row_max == -kInfinity) return settle(kNaN);
    if (!Team::any(has_entries)) return settle(0);
    if (task_.has_tail) {
      own_max_ = row_max;
      list_max_ = fmaxf(list_max_, 0);
    } else if (own_max_ == -kInfinity || list_max_ == -kInfinity) {
      return settle(kNaN);
    }
    return true;
  }

  LC_INLINE bool settle(float value) const {
    if (Team::first() == 0) {
      task_.values[row_] = value;
      task_.by_tail[row_] = 0;
    }
    LC_UNROLL(1)
    for (int32_t i = Team::first(); i < entries(); i += Team::kSize)
      task_.by_picks[place(i)] = task_.by_logprobs[place(i)] = 0;
    return false;
  }

  // Before normalising, and from each side's max.
  LC_INLINE Both log_weights(int32_t i) const {
    return {(double{capped(i)} - own_max_) * factor_, listed(i) - list_max_};
  }

  LC_INLINE void normalise() {
    Both mass;
    LC_UNROLL(1)
    for (int32_t i = Team::first(); i < entries(); i += Team::kSize) {
      const Both logs = log_weights(i);
      mass = {mass.own + exp(logs.own), mass.list + exp(logs.list)};
    }
    mass = {Team::sum(mass.own), Team::sum(mass.list)};
    if (task_.has_tail) {
      const double rest = 1 - mass.list * exp(double{list_max_});
      const bool is_complete = unlisted().mass == 0 && rest < kRoundedTail;
      tail_follows_list_ = !is_complete && rest >= kLeastTail;
      tail_ = {(unlisted().max - own_max_) * factor_ + log(unlisted().mass),
               is_complete ? -kInfinity : log(fmax(rest, kLeastTail)) - list_max_};
      mass = {mass.own + exp(tail_.own), mass.list + exp(tail_.list)};
    }
    log_mass_ = {log(mass.own), log(mass.list)};
  }

  LC_INLINE Term term_of(const Both& logs) const {
    const double own = logs.own - log_mass_.own;
    const double list = logs.list - log_mass_.list;
    const double log_p = task_.list_is_p ? list : own;
    const double log_q = task_.list_is_p ? own : list;
    const double p = exp(log_p);
    const double q = exp(log_q);
    double value = 0;
    double by_p = 0;
    double by_q = 0;
    if (task_.formula == ListDivergenceTask::Formula::kTotalVariation) {
      const double half = p == q ? 0 : copysign(0.5, p - q);
      by_p = half * p;
      by_q = -half * q;
      value = by_p + by_q;
    } else if (task_.formula == ListDivergenceTask::Formula::kJensenShannon) {
      const double log_mixture = log(fmax(task_.beta * p + (1 - task_.beta) * q, DBL_MIN));
      by_p = p > 0 ? task_.beta * p * (log_p - log_mixture) : 0;
      by_q = q > 0 ? (1 - task_.beta) * q * (log_q - log_mixture) : 0;
      value = by_p + by_q;
    } else if (p > 0 && log_q == -kInfinity) {
      value = kInfinity;
    } else {
      by_p = p > 0 ? p * (log_p - log_q) : 0;
      by_q = -p;
      // q - p adds up to 0, and takes the normalisers' rounding with it.
      value = by_p + (q - p);
    }
    return task_.list_is_p ? Term{value, {by_q, by_p}, {q, p}} : Term{value, {by_p, by_q}, {p, q}};
  }

  LC_INLINE double softcap_slope(int32_t i) const {
    if (!task_.transform.is_capped()) return 1;
    const Softcap& softcap = task_.transform.softcap();
    const float share = at_most(magnitude(capped(i)) * reciprocal(softcap.limit()), 1);
    return softcap.inner_factor() * softcap.limit() * (1 - share) * (1 + share);
  }

  // The value's derivatives by an outcome's two log-weights.
  LC_INLINE static Both centred(const Term& term, const Both& total) {
    return {term.slopes.own - term.probabilities.own * total.own,
            term.slopes.list - term.probabilities.list * total.list};
  }

  LC_INLINE void write_slopes(const Both& total) const {
    const Term tail = task_.has_tail ? term_of(tail_) : Term{};
    const Both by_tail = centred(tail, total);
    if (Team::first() == 0) task_.by_tail[row_] = saturate(by_tail.own);
    // The list's tail is what its entries leave, so it shrinks as each of them grows.
    const double by_listed_mass = tail_follows_list_ ? -by_tail.list / tail.probabilities.list : 0;
    LC_UNROLL(1)
    for (int32_t i = Team::first(); i < entries(); i += Team::kSize) {
      const Term term = term_of(log_weights(i));
      const Both slopes = centred(term, total);
      task_.by_logprobs[place(i)] = saturate(slopes.list + by_listed_mass * term.probabilities.list);
      task_.by_picks[place(i)] = saturate(slopes.own * factor_ * softcap_slope(i));
    }
  }

  const ListDivergenceTask& task_;
  int32_t row_;
  Reader reader_;
  float factor_;
  float own_max_ = -kInfinity;
  float list_max_ = -kInfinity;
  Both tail_;
  Both log_mass_;
  bool tail_follows_list_ = false;
};

}  // namespace logitcheck
