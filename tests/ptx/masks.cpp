#include <algorithm>
#include <set>

#include "ptx/instructions/instruction_set.h"
#include "ptx/program.h"

namespace ptx {

const Instruction* find_scheduled_mask(const std::vector<Instruction>& code) {
  // Whatever is computed from such a mask is one too. A second round follows the loops.
  std::set<int> scheduled;
  const auto is_scheduled = [&](int slot) { return scheduled.count(slot) != 0; };
  for (int round = 0; round < 2; ++round) {
    for (const Instruction& instruction : code) {
      if (instruction.operand_count == 0) continue;
      const auto* first = instruction.operands.begin();
      const auto* end = first + instruction.operand_count;
      if (instruction.form->flow == Flow::kCollective && is_scheduled(end[-1])) return &instruction;
      const Operation& operation = instruction.source->operation;
      const bool has_result = operation.shape.front() == 'x';
      if (operation.opcode == "activemask.b32" || (has_result && std::any_of(first + 1, end, is_scheduled))) {
        scheduled.insert(*first);
      }
    }
  }
  return nullptr;
}

}  // namespace ptx
