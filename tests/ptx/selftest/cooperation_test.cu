// Correct kernels whose threads work together: collectives, CUB, divergence, ordering and the counters.
#include <cuda_runtime.h>

#include <algorithm>
#include <cstdint>
#include <cub/block/block_reduce.cuh>
#include <numeric>
#include <random>

#include "ptx/selftest/support.cuh"

namespace ptx::selftest {
namespace {

constexpr int kThreads = 256;

std::vector<int> random_integers(int count) {
  std::mt19937 random(count);
  std::vector<int> values(count);
  for (int& value : values) value = static_cast<int>(random() % 2001) - 1000;
  return values;
}

struct WarpResults {
  int up, down, butterfly, indexed, sum, lowest, half_highest, any, all;
  unsigned ballot, active;
};

__global__ void warp_collectives(const int* from, WarpResults* to) {
  const int value = from[threadIdx.x];
  WarpResults& mine = to[threadIdx.x];
  mine.up = __shfl_up_sync(kFullMask, value, 3, 8);
  mine.down = __shfl_down_sync(kFullMask, value, 5, 16);
  mine.butterfly = __shfl_xor_sync(kFullMask, value, 9);
  mine.indexed = __shfl_sync(kFullMask, value, 6, 4);
  mine.sum = static_cast<int>(__reduce_add_sync(kFullMask, value));
  mine.lowest = __reduce_min_sync(kFullMask, value);
  mine.half_highest = __reduce_max_sync(threadIdx.x < 16 ? 0xffffU : 0xffff0000U, value);
  mine.ballot = __ballot_sync(kFullMask, value > 0);
  mine.any = __any_sync(kFullMask, value > 0);
  mine.all = __all_sync(kFullMask, value > 0);
  if (value > 0) mine.active = __activemask();
}

TEST(Collectives, MatchTheirDefinitions) {
  auto from = input(random_integers(32));
  auto to = output<WarpResults>(32);
  warp_collectives<<<1, 32>>>(from.data(), to.data());
  const std::vector<int>& values = from.values;
  unsigned positive = 0;
  for (int lane = 0; lane < 32; ++lane) positive |= static_cast<unsigned>(values[lane] > 0) << lane;
  for (int lane = 0; lane < 32; ++lane) {
    const WarpResults& got = to.values[lane];
    const auto half = values.begin() + lane / 16 * 16;
    EXPECT_EQ(got.up, values[lane % 8 >= 3 ? lane - 3 : lane]);
    EXPECT_EQ(got.down, values[lane % 16 + 5 < 16 ? lane + 5 : lane]);
    EXPECT_EQ(got.butterfly, values[lane ^ 9]);
    EXPECT_EQ(got.indexed, values[lane / 4 * 4 + 2]);
    EXPECT_EQ(got.sum, std::accumulate(values.begin(), values.end(), 0));
    EXPECT_EQ(got.lowest, *std::min_element(values.begin(), values.end()));
    EXPECT_EQ(got.half_highest, *std::max_element(half, half + 16));
    EXPECT_EQ(got.ballot, positive);
    EXPECT_EQ(got.any, 1);
    EXPECT_EQ(got.all, 0);
    EXPECT_EQ(got.active, values[lane] > 0 ? positive : 0);
  }
}

__global__ void block_votes(int* to) {
  const int votes[] = {__syncthreads_count(threadIdx.x % 3 == 0), __syncthreads_or(threadIdx.x == 70),
                       __syncthreads_or(threadIdx.x > 999), __syncthreads_and(threadIdx.x != 70),
                       __syncthreads_and(threadIdx.x < 999)};
  if (threadIdx.x != 5) return;
  for (const int vote : votes) *to++ = vote;
}

TEST(Collectives, BarrierVotesCountAPartialWarp) {
  auto to = output<int>(5);
  block_votes<<<1, 100>>>(to.data());
  EXPECT_EQ(to.values, (std::vector<int>{34, 1, 0, 0, 1}));
}

struct Summary {
  double sum;
  float highest;
  float lowest;
};

__global__ void reduce_blocks(const int* from, Summary* to) {
  using Reduce = cub::BlockReduce<Summary, kThreads>;
  __shared__ Reduce::TempStorage storage;
  const auto value = static_cast<float>(from[blockIdx.x * kThreads + threadIdx.x]);
  const Summary total = Reduce(storage).Reduce(Summary{value, value, value}, [](Summary a, Summary b) {
    return Summary{a.sum + b.sum, fmaxf(a.highest, b.highest), fminf(a.lowest, b.lowest)};
  });
  if (threadIdx.x == 0) to[blockIdx.x] = total;
}

TEST(Cub, BlockReduce) {
  constexpr int kBlocks = 3;
  auto from = input(random_integers(kBlocks * kThreads));
  auto to = output<Summary>(kBlocks);
  reduce_blocks<<<kBlocks, kThreads>>>(from.data(), to.data());
  auto begin = from.values.begin();
  for (const Summary& got : to.values) {
    EXPECT_EQ(got.sum, std::accumulate(begin, begin + kThreads, 0));
    EXPECT_EQ(got.highest, *std::max_element(begin, begin + kThreads));
    EXPECT_EQ(got.lowest, *std::min_element(begin, begin + kThreads));
    begin += kThreads;
  }
}

__device__ const int kPrimes[4] = {2, 3, 5, 7};

__device__ __noinline__ int times_prime(const int* generic, unsigned index) {
  return *generic * kPrimes[index % 4];
}

__global__ void call_with_each_space(const int* global, int* to) {
  __shared__ int shared[32];
  shared[threadIdx.x] = 100;
  const int local = 10000;
  to[threadIdx.x] = times_prime(global, threadIdx.x) + times_prime(&shared[threadIdx.x], threadIdx.x) +
                    times_prime(&local, threadIdx.x);
}

TEST(Calls, TakeGenericPointersAndReadTables) {
  auto one = input(std::vector<int>{1});
  auto to = output<int>(4);
  call_with_each_space<<<1, 4>>>(one.data(), to.data());
  EXPECT_EQ(to.values, (std::vector<int>{20202, 30303, 50505, 70707}));
}

__global__ void number_threads(unsigned* to) {
  const unsigned block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  const unsigned thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
  const unsigned index = block * blockDim.x * blockDim.y * blockDim.z + thread;
  to[index] = index;
}

TEST(Launches, CoverEveryDimensionAndAreListed) {
  const auto lists_it = [](const std::vector<std::string>& names) {
    return std::count(names.begin(), names.end(),
                      "ptx::selftest::(anonymous namespace)::number_threads(unsigned int*)");
  };
  EXPECT_EQ(lists_it(registered_kernels()), 1);
  EXPECT_EQ(lists_it(launched_kernels()), 0);
  auto to = output<unsigned>(24 * 105);
  cudaLaunchConfig_t config = {};
  config.gridDim = {2, 3, 4};
  config.blockDim = {3, 5, 7};
  ASSERT_EQ(cudaLaunchKernelEx(&config, number_threads, to.data()), cudaSuccess);
  EXPECT_TRUE(to.mapping.fully_written());
  EXPECT_EQ(lists_it(launched_kernels()), 1);
}

// The rare side of the branch lies after the join, as nvcc lays out cold code.
__global__ void rejoin_after_cold_block(unsigned* to) {
  asm volatile(
      "{ .reg .pred rare; setp.lt.u32 rare, %1, 3; @rare bra COLD;"
      "  JOIN: activemask.b32 %0; bra.uni END;"
      "  COLD: bra.uni JOIN;"
      "  END: }"
      : "=r"(to[threadIdx.x])
      : "r"(threadIdx.x));
}

__global__ void rejoin_after_uneven_loop(unsigned* to) {
#pragma unroll 1
  for (unsigned i = 0; i < threadIdx.x; ++i) asm volatile("");
  to[threadIdx.x] = __activemask();
}

// An exit that no lane takes puts the join at the kernel's end, so the lanes must meet at the vote.
__global__ void meet_before_the_join(unsigned* to) {
  asm volatile(
      "{ .reg .pred low, never; setp.lt.u32 low, %1, 3; setp.gt.u32 never, %1, 99;"
      "  @low bra MEET; @never exit;"
      "  MEET: vote.sync.ballot.b32 %0, low, 0xffffffff; activemask.b32 %0; }"
      : "=r"(to[threadIdx.x])
      : "r"(threadIdx.x));
}

TEST(Divergence, LanesRunTogetherAgain) {
  for (const auto kernel : {rejoin_after_cold_block, rejoin_after_uneven_loop, meet_before_the_join}) {
    for (int seed = 0; seed < 4; ++seed) {
      set_seed(seed);
      auto to = output<unsigned>(32);
      kernel<<<1, 32>>>(to.data());
      EXPECT_EQ(to.values, std::vector<unsigned>(32, kFullMask));
    }
  }
}

__global__ void take_tickets(unsigned* counter, unsigned* tickets) {
  tickets[blockIdx.x * blockDim.x + threadIdx.x] = atomicAdd(counter, 1U);
}

std::vector<unsigned> arrival_order(std::uint64_t seed, int blocks, int threads) {
  auto counter = output<unsigned>(1);
  auto tickets = output<unsigned>(static_cast<std::size_t>(blocks) * threads);
  cudaMemset(counter.data(), 0, sizeof(unsigned));
  set_seed(seed);
  take_tickets<<<blocks, threads>>>(counter.data(), tickets.data());
  return tickets.values;
}

TEST(Ordering, FollowsTheSeedForBlocksWarpsAndLanes) {
  EXPECT_EQ(arrival_order(1, 4, kThreads), arrival_order(1, 4, kThreads));
  EXPECT_NE(arrival_order(1, 16, 1), arrival_order(2, 16, 1));
  EXPECT_NE(arrival_order(1, 1, 32), arrival_order(2, 1, 32));
  const auto by_warp = [](std::vector<unsigned> tickets) {
    for (unsigned& ticket : tickets) ticket /= 32;
    return tickets;
  };
  EXPECT_NE(by_warp(arrival_order(1, 1, kThreads)), by_warp(arrival_order(2, 1, kThreads)));
}

// Lanes below `busy_lanes` do a move, a float64 addition and an exponential more than the others.
__global__ void counted(const uint4* vectors, const int* scalar, unsigned busy_lanes, uint4* to) {
  uint4 vector = vectors[threadIdx.x];
  vector.x += *scalar;
  asm volatile(
      "{ .reg .pred idle; .reg .f64 wide; setp.ge.u32 idle, %1, %2; @idle bra END;"
      "  mov.f64 wide, 0d0000000000000000; add.f64 wide, wide, wide; ex2.approx.ftz.f32 %0, %0; END: }"
      : "+r"(vector.y)
      : "r"(threadIdx.x), "r"(busy_lanes));
  to[threadIdx.x] = vector;
}

TEST(Counters, WeighInstructionsByTheWarp) {
  auto vectors = input(std::vector<uint4>(64));
  auto scalar = input(std::vector<int>(1));
  auto to = output<uint4>(64);
  const auto count = [&](unsigned busy_lanes) {
    reset_counters();
    counted<<<1, 64>>>(vectors.data(), scalar.data(), busy_lanes, to.data());
    return counters();
  };
  const Counters idle = count(0);
  EXPECT_EQ(idle.launches, 1);
  EXPECT_EQ(idle.special_operations, 0);
  EXPECT_EQ(idle.wide_input_bytes_read, 64 * 16);
  EXPECT_EQ(idle.input_bytes_read, 64 * 16 + 2 * 4);
  for (const auto& [busy_lanes, busy_warps] : {std::pair{1U, 1U}, {32U, 1U}, {33U, 2U}}) {
    const Counters busy = count(busy_lanes);
    EXPECT_EQ(busy.warp_instructions - idle.warp_instructions, busy_warps * 3);
    EXPECT_EQ(busy.issue_slots - idle.issue_slots, busy_warps * (0 + 2 + 1));
    EXPECT_EQ(busy.special_operations, busy_warps);
  }
}

}  // namespace
}  // namespace ptx::selftest
