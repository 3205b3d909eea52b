#pragma once

#include <gtest/gtest.h>

#include <string>
#include <utility>
#include <vector>

#include "ptx/executor.h"

namespace ptx::selftest {

constexpr unsigned kFullMask = 0xffffffff;

// A vector that kernels can reach.
template <class T>
struct Mapped {
  Mapped(std::vector<T> initial, Access access)
      : values(std::move(initial)), mapping(values.data(), values.size() * sizeof(T), access) {}

  T* data() { return values.data(); }

  std::vector<T> values;
  Mapping mapping;
};

template <class T>
Mapped<T> input(std::vector<T> values) {
  return {std::move(values), Access::kInput};
}

template <class T>
Mapped<T> output(std::size_t count) {
  return {std::vector<T>(count), Access::kOutput};
}

// Succeeds if the action throws a Fault whose message holds `text`.
template <class Action>
testing::AssertionResult faults_with(const std::string& text, Action action) {
  try {
    action();
  } catch (const Fault& fault) {
    if (std::string(fault.what()).find(text) != std::string::npos) return testing::AssertionSuccess();
    return testing::AssertionFailure() << "another fault: " << fault.what();
  }
  return testing::AssertionFailure() << "no fault";
}

}  // namespace ptx::selftest
