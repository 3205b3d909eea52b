// Entropy and the two likeliest tokens of each row, without torch. On a GPU the calls are the same, with
// cuda::CudaBackend and device pointers.
#include <logitcheck/cpu/backend.h>

#include <cstdio>
#include <vector>

int main() {
  using namespace logitcheck;
  constexpr int kRows = 2;
  constexpr int kColumns = 4;
  constexpr int kTop = 2;
  const float logits[kRows][kColumns] = {{0, 0, 0, 0}, {1, 3, 2, -kInfinity}};

  ScanSide side;
  side.logits.values.data = reinterpret_cast<const char*>(logits);
  side.logits.values.dtype = DType::kFloat32;
  side.logits.values.columns = kColumns;
  side.logits.values.layout.strides[0] = kColumns;

  float logsumexp[kRows];
  float entropy[kRows];
  float top_logprobs[kRows][kTop];
  int64_t top_ids[kRows][kTop];
  Word records[kRows][kWordsOf<Record>];
  Output out;
  out.records = records[0];
  out.results.logsumexp = logsumexp;
  out.results.entropy = entropy;
  out.results.top_logprobs = top_logprobs[0];
  out.results.top_ids = top_ids[0];

  const cpu::CpuBackend backend;
  const Query query{kRows, kColumns, kTop};
  std::vector<Word> workspace(backend.scan_workspace_words(query, kColumns));
  backend.scan(query, side, out, workspace.data());

  for (int row = 0; row < kRows; ++row) {
    std::printf("entropy %.4f, top ids %d %d\n", entropy[row], static_cast<int>(top_ids[row][0]),
                static_cast<int>(top_ids[row][1]));
  }
}
