#include "common/difference.h"

#include "cpu/backend.h"

namespace logitcheck::cpu {

// Not through in_parallel(), which flushes to zero: a subnormal gap between float64 values is still a gap.
void CpuBackend::difference(const DifferenceTask& task) const {
  threads_.run(task.groups(), 1, [&](int64_t begin, int64_t end) {
    for (int64_t group = begin; group < end; ++group) simd_.difference_of_group(task, group);
  });
  auto total = DifferenceRecord::empty();
  for (int64_t group = 0; group < task.groups(); ++group) total = total + task.records()[group];
  task.finish(total);
  for (int64_t row = 0; task.row_squares && row < task.rows; ++row) task.fold_row(row);
}

}  // namespace logitcheck::cpu
