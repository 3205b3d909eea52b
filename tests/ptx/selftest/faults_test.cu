// One deliberately faulty kernel for each check, beside its correct twin where the difference is small.
#include <cuda_runtime.h>
#include <sys/mman.h>

#include <cstdint>

#include "ptx/selftest/support.cuh"

namespace ptx::selftest {
namespace {

constexpr int kThreads = 64;
constexpr int kSeeds = 8;

__global__ void copy(const int* from, int* to) { to[threadIdx.x] = from[threadIdx.x]; }

TEST(Faults, NameTheKernelLineBlockThreadAndCause) {
  auto from = input(std::vector<int>(kThreads - 1));
  auto to = output<int>(kThreads);
  for (const char* part : {"::copy(int const*, int*)", "PTX line ", "`ld.global.u32 %r", "block 0, thread 63",
                           "4-byte read at 0x", "outside every mapping", "offset 252 from the nearest"}) {
    EXPECT_TRUE(faults_with(part, [&] { copy<<<1, kThreads>>>(from.data(), to.data()); }));
  }
}

TEST(Faults, ALaunchOnAnotherStream) {
  auto from = input(std::vector<int>(kThreads, 3));
  auto to = output<int>(kThreads);
  Stream stream;
  EXPECT_TRUE(
      faults_with("not on the caller's stream", [&] { copy<<<1, kThreads>>>(from.data(), to.data()); }));
  copy<<<1, kThreads, 0, static_cast<cudaStream_t>(stream.handle())>>>(from.data(), to.data());
  EXPECT_EQ(to.values, from.values);
}

__global__ void shuffle_among_active(unsigned* to, unsigned lanes) {
  to[threadIdx.x] = __shfl_xor_sync(__activemask() & lanes, threadIdx.x, 1);
}

TEST(Faults, TheActiveMaskAsAMemberMask) {
  auto to = output<unsigned>(kThreads);
  EXPECT_TRUE(faults_with("comes from activemask",
                          [&] { shuffle_among_active<<<1, kThreads>>>(to.data(), kFullMask); }));
}

TEST(GlobalMemory, AccessOutsideAMapping) {
  auto from = input(std::vector<int>(kThreads));
  auto to = output<int>(kThreads);
  EXPECT_TRUE(faults_with("offset -4 ", [&] { copy<<<1, kThreads>>>(from.data() - 1, to.data()); }));
  EXPECT_TRUE(faults_with("4-byte write", [&] { copy<<<1, kThreads>>>(from.data(), to.data() + 1); }));
}

TEST(GlobalMemory, MappingsMayRepeatOrBeEmptyAndEndWithTheirScope) {
  std::vector<int> from(kThreads, 7);
  auto to = output<int>(kThreads);
  {
    const Mapping whole(from.data(), kThreads * sizeof(int), Access::kInput);
    { const Mapping repeated(from.data(), kThreads * sizeof(int), Access::kInput); }
    const Mapping part(&from[3], sizeof(int), Access::kInput);
    const Mapping empty(&from[5], 0, Access::kOutput);
    copy<<<1, kThreads>>>(from.data(), to.data());
    EXPECT_EQ(to.values, from);
    EXPECT_TRUE(empty.fully_written());
  }
  EXPECT_TRUE(faults_with("outside every mapping", [&] { copy<<<1, kThreads>>>(from.data(), to.data()); }));
}

__global__ void load_vector(const int* from, int4* to) { *to = *reinterpret_cast<const int4*>(from); }

TEST(GlobalMemory, VectorLoadMisalignedOrPartlyOutside) {
  auto from = input(std::vector<int>(7));
  auto to = output<int4>(1);
  load_vector<<<1, 1>>>(from.data(), to.data());
  EXPECT_TRUE(faults_with("is misaligned", [&] { load_vector<<<1, 1>>>(from.data() + 2, to.data()); }));
  EXPECT_TRUE(faults_with("outside every", [&] { load_vector<<<1, 1>>>(from.data() + 4, to.data()); }));
}

TEST(GlobalMemory, WriteToAnInput) {
  auto from = input(std::vector<int>(kThreads, 1));
  auto other = input(std::vector<int>(kThreads, 2));
  EXPECT_TRUE(faults_with("changes an input", [&] { copy<<<1, kThreads>>>(from.data(), other.data()); }));
  EXPECT_EQ(other.values, std::vector<int>(kThreads, 2));
}

TEST(GlobalMemory, ReadOfUnwrittenWorkspace) {
  auto from = input(std::vector<int>(kThreads));
  auto workspace = output<int>(kThreads);
  auto to = output<int>(kThreads);
  copy<<<1, kThreads - 1>>>(from.data(), workspace.data());
  EXPECT_FALSE(workspace.mapping.fully_written());
  EXPECT_TRUE(faults_with("thread 63: read of output or workspace memory that nothing wrote",
                          [&] { copy<<<1, kThreads>>>(workspace.data(), to.data()); }));
  copy<<<1, kThreads>>>(from.data(), workspace.data());
  EXPECT_TRUE(workspace.mapping.fully_written());
  copy<<<1, kThreads>>>(workspace.data(), to.data());
}

__global__ void set_byte(char* to) { *to = 1; }

TEST(GlobalMemory, WritesAreTrackedByTheByte) {
  auto from = input(std::vector<int>(4));
  auto workspace = output<int>(8);
  auto to = output<int4>(1);
  load_vector<<<1, 1>>>(from.data(), reinterpret_cast<int4*>(workspace.data()));
  set_byte<<<1, 1>>>(reinterpret_cast<char*>(workspace.data() + 4));
  load_vector<<<1, 1>>>(workspace.data(), to.data());
  EXPECT_TRUE(faults_with("nothing wrote", [&] { copy<<<1, 1>>>(workspace.data() + 4, workspace.data()); }));
}

__global__ void read_while_one_block_writes(int* shared_by_all, int* to) {
  to[blockIdx.x] = *shared_by_all;
  __syncthreads();
  if (blockIdx.x == 0) *shared_by_all = 1;
}

TEST(GlobalMemory, RaceBetweenBlocks) {
  auto from = input(std::vector<int>(1));
  auto cell = output<int>(1);
  auto to = output<int>(3);
  EXPECT_TRUE(faults_with("another block wrote", [&] { copy<<<2, 1>>>(from.data(), cell.data()); }));
  for (int seed = 0; seed < kSeeds; ++seed) {
    set_seed(seed);
    EXPECT_TRUE(
        faults_with("another block", [&] { read_while_one_block_writes<<<3, 1>>>(cell.data(), to.data()); }));
  }
}

__global__ void prefetch(const int* at) { asm volatile("prefetch.global.L2 [%0];" ::"l"(at)); }

TEST(GlobalMemory, PrefetchOutsideAMapping) {
  auto from = input(std::vector<int>(4));
  prefetch<<<1, 1>>>(from.data() + 3);
  EXPECT_TRUE(faults_with("prefetch at", [&] { prefetch<<<1, 1>>>(from.data() + 4); }));
}

template <class Offset>
__global__ void read_row(const char* rows, Offset row, Offset stride, int* to) {
  *to = static_cast<unsigned char>(rows[static_cast<std::make_signed_t<Offset>>(row * stride)]);
}

TEST(GlobalMemory, OffsetThatWrapsAt32Bits) {
  constexpr std::size_t kStride = std::size_t{1} << 30;
  constexpr std::size_t kBytes = 4 * kStride;
  void* sparse =
      mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  ASSERT_NE(sparse, MAP_FAILED);
  auto* rows = static_cast<char*>(sparse);
  rows[3 * kStride] = 42;
  const Mapping mapping(rows, kBytes, Access::kInput);
  auto to = output<int>(1);
  read_row<std::uint64_t><<<1, 1>>>(rows, 3, kStride, to.data());
  EXPECT_EQ(to.values[0], 42);
  EXPECT_TRUE(
      faults_with("outside every", [&] { read_row<std::uint32_t><<<1, 1>>>(rows, 3, kStride, to.data()); }));
  munmap(sparse, kBytes);
}

TEST(GlobalMemory, AllocationsAreOutputsThatTheHostCanFill) {
  int* allocation = nullptr;
  ASSERT_EQ(cudaMalloc(&allocation, 4 * sizeof(int)), cudaSuccess);
  const std::vector<int> sent = {1, 2};
  cudaMemcpy(allocation, sent.data(), 2 * sizeof(int), cudaMemcpyHostToDevice);
  cudaMemset(allocation + 2, 0, sizeof(int));
  auto to = output<int>(4);
  copy<<<1, 3>>>(allocation, to.data());
  EXPECT_EQ(to.values, (std::vector<int>{1, 2, 0, 0}));
  EXPECT_TRUE(faults_with("nothing wrote", [&] { copy<<<1, 4>>>(allocation, to.data()); }));
  EXPECT_TRUE(faults_with("outside every", [&] { cudaMemset(allocation, 0, 5 * sizeof(int)); }));
  cudaFree(allocation);
  EXPECT_TRUE(faults_with("outside every", [&] { copy<<<1, 1>>>(allocation, to.data()); }));
}

enum class Barrier { kNone, kWarp, kBlock };

__device__ void wait(Barrier barrier) {
  if (barrier == Barrier::kWarp) __syncwarp();
  if (barrier == Barrier::kBlock) __syncthreads();
  asm volatile("" ::: "memory");
}

// Each thread writes its cell, reads its partner's, and writes its own again.
__global__ void exchange(int partner_bits, Barrier after_write, Barrier after_read, int* to) {
  __shared__ int cells[kThreads];
  cells[threadIdx.x] = 0;
  __syncthreads();
  cells[threadIdx.x] = 1;
  wait(after_write);
  to[threadIdx.x] = cells[threadIdx.x ^ partner_bits];
  wait(after_read);
  cells[threadIdx.x] = 2;
}

TEST(SharedMemory, RacesAreFoundInEveryOrder) {
  auto to = output<int>(kThreads);
  const auto races = [&](int partner_bits, Barrier after_write, Barrier after_read) {
    return faults_with("race on shared memory",
                       [&] { exchange<<<1, kThreads>>>(partner_bits, after_write, after_read, to.data()); });
  };
  for (int seed = 0; seed < kSeeds; ++seed) {
    set_seed(seed);
    exchange<<<1, kThreads>>>(0, Barrier::kNone, Barrier::kNone, to.data());
    exchange<<<1, kThreads>>>(1, Barrier::kWarp, Barrier::kWarp, to.data());
    exchange<<<1, kThreads>>>(32, Barrier::kBlock, Barrier::kBlock, to.data());
    EXPECT_TRUE(races(1, Barrier::kNone, Barrier::kBlock));
    EXPECT_TRUE(races(1, Barrier::kBlock, Barrier::kNone));
    EXPECT_TRUE(races(32, Barrier::kWarp, Barrier::kBlock));
    EXPECT_TRUE(races(32, Barrier::kBlock, Barrier::kWarp));
  }
}

// One thread of a warp writes a cell before or after all of them read it.
__global__ void broadcast(unsigned writer, bool writes_first, int* to) {
  __shared__ int cell;
  if (threadIdx.x == 0) cell = 0;
  __syncthreads();
  if (threadIdx.x == writer && writes_first) cell = 1;
  wait(Barrier::kNone);
  to[threadIdx.x] = cell;
  wait(Barrier::kNone);
  if (threadIdx.x == writer && !writes_first) cell = 1;
}

TEST(SharedMemory, BroadcastRacesWithAnyOfItsReaders) {
  auto to = output<int>(32);
  for (const bool writes_first : {false, true}) {
    broadcast<<<1, 1>>>(0, writes_first, to.data());
    for (const unsigned writer : {0, 9, 31}) {
      EXPECT_TRUE(
          faults_with("race on shared", [&] { broadcast<<<1, 32>>>(writer, writes_first, to.data()); }));
    }
  }
}

TEST(SharedMemory, AccessOutsideItsVariable) {
  auto to = output<int>(kThreads);
  EXPECT_TRUE(faults_with("outside every shared variable", [&] {
    exchange<<<1, kThreads>>>(kThreads, Barrier::kBlock, Barrier::kBlock, to.data());
  }));
}

__global__ void count_threads(unsigned blocks_that_clear, Barrier before_read, int* to) {
  __shared__ int count;
  if (threadIdx.x == 0 && blockIdx.x < blocks_that_clear) count = 0;
  __syncthreads();
  atomicAdd(&count, 1);
  wait(before_read);
  if (threadIdx.x == 0) to[blockIdx.x] = count;
}

TEST(SharedMemory, AtomicsRaceWithReadsButNotWithEachOther) {
  auto to = output<int>(1);
  count_threads<<<1, kThreads>>>(1, Barrier::kBlock, to.data());
  EXPECT_EQ(to.values[0], kThreads);
  EXPECT_TRUE(
      faults_with("race on shared", [&] { count_threads<<<1, kThreads>>>(1, Barrier::kWarp, to.data()); }));
}

TEST(SharedMemory, ReadOfWhatOnlyAnotherBlockWrote) {
  auto to = output<int>(8);
  EXPECT_TRUE(faults_with("read of shared memory that nothing wrote",
                          [&] { count_threads<<<8, kThreads>>>(7, Barrier::kBlock, to.data()); }));
}

__global__ void index_local_array(int written, int read, int* to) {
  int values[8] = {};
  values[written] = 5;
  *to = values[read];
}

TEST(LocalMemory, AccessOutsideTheFrame) {
  auto to = output<int>(1);
  index_local_array<<<1, 1>>>(7, 7, to.data());
  EXPECT_EQ(to.values[0], 5);
  EXPECT_TRUE(faults_with("local memory", [&] { index_local_array<<<1, 1>>>(8, 0, to.data()); }));
}

__global__ void barrier_for_some(unsigned threads) {
  if (threadIdx.x < threads) __syncthreads();
}

__global__ void two_barriers(int* to) {
  if (threadIdx.x < 32) {
    __syncthreads();
  } else {
    to[threadIdx.x] = __syncthreads_count(1);
  }
}

TEST(Convergence, BarrierThatNotAllThreadsReach) {
  auto to = output<int>(kThreads);
  barrier_for_some<<<1, kThreads>>>(kThreads);
  EXPECT_TRUE(
      faults_with("thread 32: the thread does not reach", [] { barrier_for_some<<<1, kThreads>>>(32); }));
  EXPECT_TRUE(
      faults_with("thread 40: the thread does not reach", [] { barrier_for_some<<<1, kThreads>>>(40); }));
  EXPECT_TRUE(faults_with("does not reach", [&] { two_barriers<<<1, kThreads>>>(to.data()); }));
}

__global__ void shuffle_in_half_a_warp(unsigned mask, int source, unsigned* to) {
  if (threadIdx.x < 16) to[threadIdx.x] = __shfl_sync(mask, threadIdx.x, source);
}

TEST(Convergence, ShuffleWithTheWrongMask) {
  auto to = output<unsigned>(16);
  const auto shuffle = [&](unsigned mask, int source) {
    shuffle_in_half_a_warp<<<1, 32>>>(mask, source, to.data());
  };
  shuffle(0xffff, 3);
  EXPECT_EQ(to.values, std::vector<unsigned>(16, 3));
  EXPECT_TRUE(faults_with("thread 16: the thread does not reach", [&] { shuffle(kFullMask, 3); }));
  EXPECT_TRUE(faults_with("not in its own member mask", [&] { shuffle(0xff, 3); }));
  EXPECT_TRUE(faults_with("shuffle from lane 16", [&] { shuffle(0xffff, 16); }));
}

__global__ void __launch_bounds__(128) bounded() {}

TEST(Launches, BeyondTheLimits) {
  const auto refused = [](dim3 grid, dim3 block, std::size_t shared_bytes = 0) {
    return faults_with("beyond CUDA's limits", [&] { barrier_for_some<<<grid, block, shared_bytes>>>(0); });
  };
  barrier_for_some<<<1, 1024, 48 * 1024>>>(0);
  EXPECT_TRUE(refused(0, 32));
  EXPECT_TRUE(refused(1U << 31, 32));
  EXPECT_TRUE(refused({1, 65536}, 32));
  EXPECT_TRUE(refused(1, 0));
  EXPECT_TRUE(refused(1, 1025));
  EXPECT_TRUE(refused(1, {64, 32}));
  EXPECT_TRUE(refused(1, 32, 48 * 1024 + 1));
  bounded<<<1, 128>>>();
  EXPECT_TRUE(faults_with("beyond CUDA's limits", [] { bounded<<<1, 129>>>(); }));
}

__global__ void trap() { __trap(); }

__global__ void spin(unsigned until) {
  for (unsigned i = 0; i != until; i += 2) asm volatile("");
}

TEST(Launches, TrapAndEndlessLoop) {
  EXPECT_TRUE(faults_with("trapped", [] { trap<<<1, 1>>>(); }));
  EXPECT_TRUE(faults_with("does not end", [] { spin<<<1, 32>>>(1); }));
}

__global__ void unknown_instruction(float* to) {
  if (to != nullptr) asm("sin.approx.f32 %0, %0;" : "+f"(*to));
}

__global__ void unknown_modifier(int* to) { asm("add.sat.s32 %0, %0, 1;" : "+r"(*to)); }

__global__ void unknown_register(unsigned* to) { asm("mov.u32 %0, %%smid;" : "=r"(*to)); }

TEST(Decoding, WhatIsUnknownFailsEvenWhereItWouldNotRun) {
  EXPECT_TRUE(faults_with("`sin.approx.f32 %f", [] { unknown_instruction<<<1, 1>>>(nullptr); }));
  EXPECT_TRUE(faults_with("unknown instruction or modifier", [] { unknown_modifier<<<1, 1>>>(nullptr); }));
  EXPECT_TRUE(faults_with("unknown operand '%smid'", [] { unknown_register<<<1, 1>>>(nullptr); }));
}

}  // namespace
}  // namespace ptx::selftest
