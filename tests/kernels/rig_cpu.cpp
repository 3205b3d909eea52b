// A rig for each instruction set of this processor.
#include <deque>
#include <thread>

#include "cpu/backend.h"
#include "rig.h"

namespace logitcheck::test {
namespace {

cpu::Threads three_threads() {
  return {3, [](int64_t items, int64_t /*grain*/, const cpu::Threads::Work& work) {
            std::thread first(work, 0, items / 3);
            std::thread second(work, items / 3, 2 * items / 3);
            work(2 * items / 3, items);
            first.join();
            second.join();
          }};
}

class CpuRig final : public Rig {
 public:
  explicit CpuRig(const cpu::Isa& isa) : name_(isa.name), serial_(isa), threaded_(isa, three_threads()) {}

  std::string name() const override { return name_; }
  const Backend& backend() const override { return few_ ? serial_ : threaded_; }
  void use_few_workers(bool few) override { few_ = few; }

 private:
  std::string name_;
  cpu::CpuBackend serial_;
  cpu::CpuBackend threaded_;
  bool few_ = false;
};

}  // namespace

std::vector<Rig*> rigs() {
  static std::deque<CpuRig> owned(cpu::available_isas().begin(), cpu::available_isas().end());
  std::vector<Rig*> all;
  all.reserve(owned.size());
  for (CpuRig& rig : owned) all.push_back(&rig);
  return all;
}

}  // namespace logitcheck::test
