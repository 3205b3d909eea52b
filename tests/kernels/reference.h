// The specification: plain float64 on one row at a time.
#pragma once

#include "tensors.h"

namespace logitcheck::test {

struct Options {
  double scale = 1;
  double softcap = 0;
  double temperature = 1;

  // What rounding capped values to float32 may cost: a few ulp of the cap, on the column and on the max.
  double floor() const { return 4e-7 * softcap / temperature; }
};

struct Reference {
  Values logprobs;
  Values slopes;  // of the transform; 0 for a mask
  double logsumexp;
  double entropy;

  explicit Reference(const Values& row, const Options& options = {});

  double probability(size_t column) const { return std::exp(logprobs[column]); }
};

std::vector<int64_t> reference_top_ids(const Values& row, int k);
double reference_kl(const Reference& p, const Reference& q);

}  // namespace logitcheck::test
