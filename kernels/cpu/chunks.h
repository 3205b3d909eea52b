// How kernels that write a value per column share out their work.
#pragma once

#include "cpu/backend.h"

namespace logitcheck::cpu {

// Calls work(row, first column, end column).
template <class Work>
void CpuBackend::for_each_chunk(int32_t rows, int32_t columns, Work work) const {
  const int32_t chunks = ceil_div(columns, kSegmentColumns);
  in_parallel(int64_t{rows} * chunks, lesser(columns, kSegmentColumns), [&](int64_t begin, int64_t end) {
    for (int64_t item = begin; item < end; ++item) {
      const auto first = static_cast<int32_t>(item % chunks) * kSegmentColumns;
      work(static_cast<int32_t>(item / chunks), first, lesser(first + kSegmentColumns, columns));
    }
  });
}

}  // namespace logitcheck::cpu
