// How kernels that write a value per column share out their work.
#pragma once

#include "cuda/tiles.cuh"

namespace logitcheck::cuda {

constexpr int32_t kChunkColumns = 32768;

// The columns that one block writes. Chunks start up to 7 columns early, where the output is aligned:
// unlike a sum, a column's value does not depend on which thread computes it.
struct Chunk {
  int32_t row;
  int32_t start;
  int32_t end;

  static int32_t count(int32_t columns) { return columns == 0 ? 0 : ceil_div(columns + 7, kChunkColumns); }

  LC_DEVICE Chunk(const OutputMatrix& out, int32_t chunks)
      : row(static_cast<int32_t>(blockIdx.x / static_cast<unsigned>(chunks))),
        start((block_index() - row * chunks) * kChunkColumns -
              misalignment(out.row(row).data) / element_bytes(out.dtype)),
        end(lesser(start + kChunkColumns, out.columns)) {}
};

template <class Tile>
LC_DEVICE void fetch(Tile& tile, const Row& row, int32_t start, const Chunk& chunk) {
  tile.load(row, start);
  prefetch<Tile::kColumns>(row, start + Tile::kColumns, chunk.end);
}

}  // namespace logitcheck::cuda
