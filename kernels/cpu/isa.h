// The instruction sets that this processor can run.
#pragma once

#include <string>
#include <vector>

#include "cpu/simd.h"

namespace logitcheck::cpu {

struct LossSimd;

struct Isa {
  std::string name;  // "avx512", "avx2" or "portable"
  const Simd* simd;
  const LossSimd* losses;
};

// Fastest first; never empty.
const std::vector<Isa>& available_isas();

// Throws std::invalid_argument for a name that is not available.
const Isa& isa_named(const std::string& name);

}  // namespace logitcheck::cpu
