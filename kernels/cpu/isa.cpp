#include "cpu/isa.h"

#include <stdexcept>

#include "cpu/loss_simd.h"

namespace logitcheck::cpu {
namespace {

std::vector<Isa> detect() {
  std::vector<Isa> isas;
#ifdef __x86_64__
  // Every processor with AVX2 and FMA has F16C too.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) {
      isas.push_back({"avx512", &kAvx512Simd, &kAvx512LossSimd});
    }
    isas.push_back({"avx2", &kAvx2Simd, &kAvx2LossSimd});
  }
#endif
  isas.push_back({"portable", &kPortableSimd, &kPortableLossSimd});
  return isas;
}

}  // namespace

const std::vector<Isa>& available_isas() {
  static const std::vector<Isa> isas = detect();
  return isas;
}

const Isa& isa_named(const std::string& name) {
  std::string names;
  for (const Isa& isa : available_isas()) {
    if (isa.name == name) return isa;
    names += (names.empty() ? "" : ", ") + isa.name;
  }
  throw std::invalid_argument("instruction set '" + name + "' is not available; this processor has " + names);
}

}  // namespace logitcheck::cpu
