#include "rig.h"

#include <sys/mman.h>

#include <cstdlib>
#include <cstring>
#include <new>

namespace logitcheck::test {

char* Rig::reserve(size_t bytes) {
  // Small ranges come from the heap, where AddressSanitizer guards their ends.
  if (bytes < size_t{1} << 30) {
    ranges_.emplace_back(::operator new(bytes), [](void* range) { ::operator delete(range); });
  } else {
    void* range =
        mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (range == MAP_FAILED) throw std::bad_alloc();
    ranges_.emplace_back(range, [bytes](void* start) { munmap(start, bytes); });
  }
  return static_cast<char*>(ranges_.back().get());
}

void Rig::put_input(char* to, const void* from, size_t bytes) {
  if (bytes > 0) std::memcpy(to, from, bytes);
}

void Rig::declare_output(char* at, size_t bytes) { std::memset(at, 0xff, bytes); }

void Rig::get(void* to, const char* from, size_t bytes) {
  if (bytes > 0) std::memcpy(to, from, bytes);
}

}  // namespace logitcheck::test
