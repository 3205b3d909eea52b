#include "cpu/backend.h"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace logitcheck::cpu {
namespace {

// Subnormal results take a slow path on x86, and tiny weights make many. Setting the whole mode also
// keeps results from depending on what the caller set on some of the threads.
class FlushToZero {
#ifdef __x86_64__
 public:
  FlushToZero() { _mm_setcsr(_MM_MASK_MASK | _MM_FLUSH_ZERO_ON); }
  ~FlushToZero() { _mm_setcsr(saved_); }
  FlushToZero(const FlushToZero&) = delete;
  FlushToZero& operator=(const FlushToZero&) = delete;

 private:
  unsigned saved_ = _mm_getcsr();
#endif
};

}  // namespace

// Several spans a thread even out rows that do not divide among the threads.
int64_t CpuBackend::spans_wanted(bool /*with_top_k*/) const {
  return threads_.count == 1 ? 1 : 8 * threads_.count;
}

Backend::SpanLimits CpuBackend::span_limits() const { return {INT32_MAX, INT32_MAX}; }

void CpuBackend::in_parallel(int64_t items, int64_t columns, const Threads::Work& work) const {
  // Waking a thread costs about as much as scanning this many columns.
  constexpr int64_t kColumnsWorthAThread = 32768;
  if (items == 0) return;
  threads_.run(items, ceil_div(kColumnsWorthAThread, columns + kTileStep), [&](int64_t begin, int64_t end) {
    [[maybe_unused]] const FlushToZero flush;
    work(begin, end);
  });
}

}  // namespace logitcheck::cpu
