#include "reference.h"

#include <algorithm>
#include <numeric>

namespace logitcheck::test {

Reference::Reference(const Values& row, const Options& options) : logprobs(row), slopes(row.size()) {
  double max = -kInfinity;
  for (size_t i = 0; i < row.size(); ++i) {
    if (std::isinf(row[i])) continue;
    const double scaled = options.scale * row[i];
    const double capped = options.softcap == 0 ? 0 : std::tanh(scaled / options.softcap);
    logprobs[i] = (options.softcap == 0 ? scaled : options.softcap * capped) / options.temperature;
    slopes[i] = options.scale * (1 - capped * capped) / options.temperature;
    max = std::max(max, logprobs[i]);
  }
  long double mass = 0;
  for (const double value : logprobs) mass += value == -kInfinity ? 0 : std::exp(value - max);
  const double log_mass = std::isinf(mass) ? kNaN : static_cast<double>(std::log(mass));
  logsumexp = max + log_mass;
  entropy = 0;
  for (double& value : logprobs) {
    value = value - max - log_mass;
    if (value != -kInfinity) entropy -= std::exp(value) * value;
  }
}

std::vector<int64_t> reference_top_ids(const Values& row, int k) {
  std::vector<int64_t> ids(row.size());
  std::iota(ids.begin(), ids.end(), 0);
  std::partial_sort(ids.begin(), ids.begin() + k, ids.end(),
                    [&](int64_t a, int64_t b) { return row[a] != row[b] ? row[a] > row[b] : a < b; });
  ids.resize(k);
  return ids;
}

// As a sum of non-negative terms: even in float64, sum p * (log p - log q) is noise near 1e-15.
double reference_kl(const Reference& p, const Reference& q) {
  double kl = 0;
  for (size_t i = 0; i < p.logprobs.size(); ++i) {
    const double share = p.probability(i);
    const double gap = share == 0 ? 1 : q.logprobs[i] - p.logprobs[i];
    kl += std::abs(gap) < 0.5 ? share * (std::expm1(gap) - gap) : q.probability(i) - share - share * gap;
  }
  return kl;
}

}  // namespace logitcheck::test
