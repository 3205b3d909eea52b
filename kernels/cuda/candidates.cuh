// Exact top-k for a block. Keys above a running threshold are pushed to shared memory; when enough
// have gathered, they are cut to the best k, which raises the threshold. A key that finds no room waits
// in its thread and is offered again, so nothing is ever dropped.
// Every public method is collective: all threads of the block call it, and it contains barriers.
#pragma once

#include <cub/block/block_merge_sort.cuh>

#include "common/keys.h"
#include "cuda/launch.cuh"

namespace logitcheck::cuda {

template <int kKeysPerThread>
class BasicCandidates {
  static constexpr int kCapacity = kThreads * kKeysPerThread;
  using Sort = cub::BlockMergeSort<Key, kThreads, kKeysPerThread>;
  static_assert(sizeof(typename Sort::TempStorage) == (kCapacity + 1) * sizeof(Key),
                "sort_all() takes CUB's storage for an array of keys with one to spare");

 public:
  static constexpr int kLargestK = kCapacity / 2;

  struct Storage {
    Key keys[kCapacity];
    Key bounds[kThreads];
    Key threshold;  // candidates must exceed it
    int count;      // may pass kCapacity: those pushes failed
    typename Sort::TempStorage sort;
  };

  // Storage that earlier Candidates used may be passed as soon as they have finished.
  LC_DEVICE BasicCandidates(Storage& storage, int k, Key threshold = kNoKey) : storage_(storage), k_(k) {
    if (thread_index() == 0) {
      storage_.count = 0;
      storage_.threshold = threshold;
    }
    __syncthreads();  // no push may see the old count or threshold
  }

  // Each thread is about to offer the key `bound`, so the k-th best bound among groups of threads is
  // safe to filter by. It spares most pushes. For k up to kThreads.
  LC_DEVICE void raise_threshold(Key bound) {
    const int thread = thread_index();
    int groups = kWarpSize;
    while (groups < kThreads && 2 * groups < 3 * k_) groups *= 2;
    storage_.bounds[thread] = bound;
    __syncthreads();  // a group's first thread reads its members' bounds
    if (thread < groups) {
      for (int i = thread + groups; i < kThreads; i += groups) bound = greater(bound, storage_.bounds[i]);
      storage_.bounds[thread] = bound;
    }
    __syncthreads();  // groups read each other's bounds
    if (thread < groups && bound != kNoKey && count_greater(storage_.bounds, groups, bound) == k_ - 1) {
      storage_.threshold = greater(storage_.threshold, bound - 1);
    }
    __syncthreads();  // everyone reads the threshold
  }

  // Offers the columns of a tile whose ids lie before `end_id`, and whose keys below any `ceiling`.
  template <class Tile>
  LC_DEVICE void offer_tile(const Tile& tile, int32_t first_id, int32_t end_id,
                            const Key* ceiling = nullptr) {
    // Later ids lose a tie with the threshold. Rows of masks have little else.
    const Key threshold = storage_.threshold;
    const bool ties_lose = threshold != kNoKey && Tile::column(first_id, 0) > key_id(threshold);
    const float floor = key_value(threshold);
    uint32_t pending = 0;
#pragma unroll
    for (int i = 0; i < Tile::kSize; ++i) {
      if (tile[i] >= floor) pending |= 1U << i;
    }
    if (ties_lose && pending != 0 && tile.max() == floor) pending = 0;
    offer(pending, [&](int i) {
      const int32_t id = Tile::column(first_id, i);
      const Key key = make_key(tile.at_run_time(i), id);
      return id < end_id && (!ceiling || key < *ceiling) ? key : kNoKey;
    });
  }

  // Offers key_at(i) for each bit i of `pending`.
  template <class KeyAt>
  LC_DEVICE void offer(uint32_t pending, KeyAt key_at) {
    const int crowded = k_ + greater(k_, int{kWarpSize});
    int count = 0;
    do {
      bool needs_cut = false;
      for (; pending != 0; pending &= pending - 1) {
        const Key key = key_at(__ffs(static_cast<int>(pending)) - 1);
        if (key <= storage_.threshold) continue;
        const int slot = atomicAdd(&storage_.count, 1);
        needs_cut |= slot >= crowded;
        if (slot >= kCapacity) break;
        storage_.keys[slot] = key;
      }
      if (!__syncthreads_or(needs_cut)) return;
      count = cut();
    } while (count > kCapacity);
  }

  LC_DEVICE Key threshold() const { return storage_.threshold; }

  // Every thread gets the k-th best key, or kNoKey if there were fewer.
  LC_DEVICE Key finish() { return cut() >= k_ ? storage_.keys[k_ - 1] : kNoKey; }

  // Finishes, and writes the best k in falling order, padded with kNoKey.
  LC_DEVICE Key write(Key* out) {
    const int count = cut();
#pragma unroll
    for (int i = thread_index(), round = 0; round < kLargestK / kThreads; ++round, i += kThreads) {
      if (i < k_) out[i] = i < count ? storage_.keys[i] : kNoKey;
    }
    return count >= k_ ? storage_.keys[k_ - 1] : kNoKey;
  }

 private:
  static LC_DEVICE int count_greater(const Key* keys, int count, Key key) {
    int greater_keys = 0;
#pragma unroll 4
    for (int i = 0; i < count; ++i) greater_keys += keys[i] > key;
    return greater_keys;
  }

  // Leaves the best k sorted at the front. A barrier must separate it from the last push.
  // Returns the count that it found.
  LC_DEVICE int cut() {
    const int thread = thread_index();
    const int count = storage_.count;
    if (count <= kThreads) {
      // For so few keys, counting the better ones is cheaper than sorting.
      const Key key = thread < count ? storage_.keys[thread] : kNoKey;
      const int place = thread < count ? count_greater(storage_.keys, count, key) : k_;
      __syncthreads();  // keys move only after everyone has counted
      if (place < k_) keep(key, place);
    } else {
      sort_all(count);
    }
    if (thread == 0) storage_.count = lesser(count, k_);
    __syncthreads();  // the sorted keys, the count and the threshold are read by all
    return count;
  }

  LC_DEVICE void keep(Key key, int place) {
    storage_.keys[place] = key;
    if (place == k_ - 1) storage_.threshold = greater(storage_.threshold, key);
  }

  LC_DEVICE void sort_all(int count) {
    // The sort reads, and ignores, one key past the end of its storage; that read must be defined.
    if (thread_index() == 0) reinterpret_cast<Key*>(&storage_.sort)[kCapacity] = kNoKey;
    Key keys[kKeysPerThread];
    const int first = thread_index() * kKeysPerThread;
#pragma unroll
    for (int i = 0; i < kKeysPerThread; ++i) keys[i] = first + i < count ? storage_.keys[first + i] : kNoKey;
    // Its barriers also keep thread 0 from resetting the count before everyone has read it.
    Sort(storage_.sort).Sort(keys, [](Key a, Key b) { return a > b; });
#pragma unroll
    for (int i = 0; i < kKeysPerThread; ++i) keep(keys[i], first + i);
  }

  Storage& storage_;
  int k_;
};

// Those of a scan, and those for a larger k.
using Candidates = BasicCandidates<2>;
using ManyCandidates = BasicCandidates<8>;

constexpr int kLargestScanK = Candidates::kLargestK;

}  // namespace logitcheck::cuda
