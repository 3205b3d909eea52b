// What a test sees of the PTX executor. Linking the executor in place of the CUDA runtime makes every
// launch run on the host, synchronously and under checks. Device addresses are host addresses.
// One thread at a time may use it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

namespace ptx {

// Thrown out of a launch. The message names the kernel, the PTX line, the block, the thread and the cause.
class Fault : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

enum class Access {
  kInput,   // Read-only. Costs no shadow memory, so it may span a large sparse range.
  kOutput,  // Writable, and unreadable until a kernel writes it. Workspaces are outputs too.
};

struct Region;

// Lets kernels touch a range of host memory while it lives. Where mappings overlap, the newest decides.
class Mapping {
 public:
  Mapping(const void* begin, std::size_t bytes, Access access);
  Mapping(Mapping&& other) noexcept;
  Mapping& operator=(Mapping&& other) noexcept;
  ~Mapping();

  // Whether every byte has been written. Inputs count as written.
  bool fully_written() const;

 private:
  std::unique_ptr<Region> region_;
};

// Restarts the sequence that orders blocks, warps, the sides of a branch and the lanes of an atomic.
void set_seed(std::uint64_t seed);

constexpr int kH100Multiprocessors = 132;

// What cudaDeviceGetAttribute reports. On a smaller card, launchers pick their many-rows plan for few rows.
void set_multiprocessors(int count);

// While one lives, a launch on any other stream is a fault. Its handle is for the code under test.
class Stream {
 public:
  Stream();
  ~Stream();
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;

  void* handle() { return this; }

 private:
  Stream* outer_;
};

// Instructions count once per warp, however many of its lanes take part.
struct Counters {
  std::uint64_t launches = 0;
  std::uint64_t blocks = 0;
  std::uint64_t warp_instructions = 0;      // PTX instructions, unweighted.
  std::uint64_t issue_slots = 0;            // The same, weighted by their cost on an H100.
  std::uint64_t special_operations = 0;     // Uses of the unit behind exp, log and reciprocal.
  std::uint64_t input_bytes_read = 0;       // Neighbouring lanes that read one address count once.
  std::uint64_t wide_input_bytes_read = 0;  // The part of those that came in 16-byte loads.
  std::map<std::string, std::uint64_t> issue_slots_by_opcode;

  Counters& operator+=(const Counters& other);
};

// Since the last reset: in total, and by the kernel's demangled name.
Counters counters();
std::map<std::string, Counters> counters_by_kernel();
void reset_counters();

// Sorted demangled names of the kernels linked into this program, and of those that have run to their end.
std::vector<std::string> registered_kernels();
std::vector<std::string> launched_kernels();

// The name under which the functions above list a mangled symbol.
std::string demangle(const std::string& symbol);

}  // namespace ptx
