// A back end with the memory that it runs on. Each test binary links one implementation of rigs().
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "common/backend.h"

namespace logitcheck::test {

class Rig {
 public:
  virtual ~Rig() = default;

  virtual std::string name() const = 0;
  virtual const Backend& backend() const = 0;

  // With few workers, a few rows get the launch plan that many rows would. A real card ignores this.
  virtual void use_few_workers(bool few) = 0;

  // An aligned address range, perhaps huge, of which only what is declared below may be touched.
  virtual char* reserve(size_t bytes);
  virtual void put_input(char* to, const void* from, size_t bytes);
  virtual void declare_output(char* at, size_t bytes);  // fills it with NaN
  virtual void get(void* to, const char* from, size_t bytes);
  virtual void release_all() { ranges_.clear(); }

 protected:
  std::vector<std::shared_ptr<void>> ranges_;
};

std::vector<Rig*> rigs();

}  // namespace logitcheck::test
