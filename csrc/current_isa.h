#pragma once

#include <atomic>

#include "cpu/isa.h"

namespace logitcheck::bindings {

// The instruction set that CPU tensors use: the fastest, unless a test or a benchmark chose another.
inline std::atomic<const cpu::Isa*>& current_isa() {
  static std::atomic<const cpu::Isa*> isa{&cpu::available_isas().front()};
  return isa;
}

}  // namespace logitcheck::bindings
