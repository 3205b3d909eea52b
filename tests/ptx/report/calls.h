// The library's calls, made through the real launchers. Each returns what its counts are divided by.
#pragma once

#include "ptx/report/inputs.h"
#include "ptx/report/report.h"

namespace ptx::report {

// Logsumexp, entropy and one logprob a row, and the best k.
Workload stats(const Side& side, std::int32_t k = 0, std::int32_t ranges = 0);

// KL alone; or, with k, also both sides' stats.
Workload divergence(const Side& p, const Side& q, std::int32_t k = 0);

// The elementwise difference of two bfloat16 tensors, with its sums row by row.
Workload difference(const Values& x, const Values& y);

// These count the second pass only, not the scan that comes before it.
Workload log_softmax(const Side& side);
Workload stats_gradient(const Side& side);
Workload log_softmax_gradient(const Side& side);
Workload divergence_gradient(const Side& p, const Side& q);
Workload pair_stats_gradient(const Side& p, const Side& q, bool to_both);

// The same for Jensen-Shannon, or with a beta of 0 for total variation.
Workload loss(const Side& p, const Side& q, double beta);
Workload loss_gradient(const Side& p, const Side& q, double beta, bool to_both);

// The statistics of what reaches a floor, and of what a list of 64 ids leaves.
Workload filtered_stats(const Side& side);
Workload unlisted_stats(const Side& side);

// The second of those, then KL from the list with its derivatives.
Workload list_divergence(const Side& side);

// One histogram in which every column counts, and the whole search for top-p's floor in bfloat16.
Workload mass_histogram(const Side& side);
Workload top_p_search(const Side& side);

}  // namespace ptx::report
