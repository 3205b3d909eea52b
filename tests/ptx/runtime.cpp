// The stand-in for the CUDA runtime: one H100, no asynchrony. A call that is missing here fails to link.
// Nothing returns an error code that a caller could ignore; misuse throws Fault.
#include <cuda_runtime_api.h>

#include <cstdlib>
#include <cstring>
#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "ptx/executor.h"
#include "ptx/memory.h"
#include "ptx/registry.h"

namespace {

constexpr std::size_t kAllocationAlignment = 256;

int multiprocessors = ptx::kH100Multiprocessors;
ptx::Stream* current_stream = nullptr;

struct Configuration {
  dim3 grid;
  dim3 block;
  std::size_t shared_bytes;
  cudaStream_t stream;
};

// A stack, because the arguments of one launch may themselves launch kernels.
std::vector<Configuration>& configurations() {
  static std::vector<Configuration> stack;
  return stack;
}

std::map<void*, ptx::Mapping>& allocations() {
  static std::map<void*, ptx::Mapping> all;
  return all;
}

ptx::Extent extent_of(const void* begin, std::size_t bytes) {
  return {reinterpret_cast<std::size_t>(begin), bytes};
}

ptx::Region& device_region(ptx::Extent range) {
  ptx::Region* region = ptx::find_region(range);
  if (region == nullptr) throw ptx::Fault("cudaMemcpy or cudaMemset reaches outside every mapping");
  return *region;
}

void note_host_write(ptx::Extent range) {
  ptx::Region& region = device_region(range);
  if (!region.history) throw ptx::Fault("cudaMemcpy or cudaMemset changes an input");
  region.history->mark_written_by_host(range);
}

cudaError_t launch(const void* function, dim3 grid, dim3 block, void** arguments, std::size_t shared_bytes,
                   cudaStream_t stream) {
  if (current_stream != nullptr && stream != current_stream->handle()) {
    throw ptx::Fault("the launch is not on the caller's stream");
  }
  ptx::launch(function, {{grid.x, grid.y, grid.z}, {block.x, block.y, block.z}, shared_bytes}, arguments);
  return cudaSuccess;
}

// What nvcc's generated code hands to __cudaRegisterFatBinary.
struct FatbinWrapper {
  int magic;
  int version;
  const void* fatbin;
};

}  // namespace

void ptx::set_multiprocessors(int count) { multiprocessors = count; }

ptx::Stream::Stream() : outer_(std::exchange(current_stream, this)) {}
ptx::Stream::~Stream() { current_stream = outer_; }

// NOLINTBEGIN(bugprone-reserved-identifier,readability-*): CUDA chose these names.
extern "C" {

void** __cudaRegisterFatBinary(void* wrapper) {
  return reinterpret_cast<void**>(ptx::register_binary(static_cast<FatbinWrapper*>(wrapper)->fatbin));
}

void __cudaRegisterFunction(void** binary, const char* host_function, char*, const char* symbol, int, uint3*,
                            uint3*, dim3*, dim3*, int*) {
  ptx::register_kernel(reinterpret_cast<ptx::Binary*>(binary), host_function, symbol);
}

// The decoder finds variables in the PTX, and binaries live as long as the program.
void __cudaRegisterVar(void**, char*, char*, const char*, int, size_t, int, int) {}
void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
char __cudaInitModule(void**) { return 1; }

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, cudaStream_t stream) {
  configurations().push_back({grid, block, shared_bytes, stream});
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes, void* stream) {
  const Configuration pushed = configurations().back();
  configurations().pop_back();
  *grid = pushed.grid;
  *block = pushed.block;
  *shared_bytes = pushed.shared_bytes;
  *static_cast<cudaStream_t*>(stream) = pushed.stream;
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(cudaKernel_t* kernel, const void* function) {
  *kernel = static_cast<cudaKernel_t>(const_cast<void*>(function));
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(cudaKernel_t kernel, dim3 grid, dim3 block, void** arguments,
                               size_t shared_bytes, cudaStream_t stream) {
  return launch(kernel, grid, block, arguments, shared_bytes, stream);
}

// The stubs of CUDA 12 call this one.
cudaError_t cudaLaunchKernel(const void* function, dim3 grid, dim3 block, void** arguments,
                             size_t shared_bytes, cudaStream_t stream) {
  return launch(function, grid, block, arguments, shared_bytes, stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* function, void** arguments) {
  if (config->numAttrs != 0) throw ptx::Fault("launch attributes are not supported");
  return launch(function, config->gridDim, config->blockDim, arguments, config->dynamicSmemBytes,
                config->stream);
}

cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaDeviceSynchronize() { return cudaSuccess; }

const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaSuccess ? "no error" : "CUDA error under the PTX executor";
}

cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  if (attribute != cudaDevAttrMultiProcessorCount) {
    throw ptx::Fault("unknown device attribute " + std::to_string(attribute));
  }
  *value = multiprocessors;
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  *pointer =
      std::aligned_alloc(kAllocationAlignment, (bytes / kAllocationAlignment + 1) * kAllocationAlignment);
  if (*pointer == nullptr) throw ptx::Fault("cudaMalloc is out of memory");
  allocations().emplace(*pointer, ptx::Mapping(*pointer, bytes, ptx::Access::kOutput));
  return cudaSuccess;
}

cudaError_t cudaFree(void* pointer) {
  if (pointer != nullptr && allocations().erase(pointer) == 0) {
    throw ptx::Fault("cudaFree of memory that cudaMalloc did not return");
  }
  std::free(pointer);
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  if (kind != cudaMemcpyHostToDevice && kind != cudaMemcpyDeviceToHost) {
    throw ptx::Fault("cudaMemcpy must name a direction between host and device");
  }
  if (bytes == 0) return cudaSuccess;
  if (kind == cudaMemcpyHostToDevice) {
    note_host_write(extent_of(to, bytes));
  } else {
    device_region(extent_of(from, bytes));
  }
  std::memcpy(to, from, bytes);
  return cudaSuccess;
}

cudaError_t cudaMemset(void* to, int value, size_t bytes) {
  if (bytes == 0) return cudaSuccess;
  note_host_write(extent_of(to, bytes));
  std::memset(to, value, bytes);
  return cudaSuccess;
}

}  // extern "C"
// NOLINTEND(bugprone-reserved-identifier,readability-*)
