#include "ptx/instructions/instruction_set.h"

#include <cfenv>

#include "ptx/executor.h"

namespace ptx {

void copy_some_lanes(Slot& to, const Slot& from, Lanes lanes) {
  for (int lane = 0; lane < kWarpSize; ++lane) {
    const u32 chosen = 0U - ((lanes >> lane) & 1U);
    to.lanes[lane] = (from.lanes[lane] & chosen) | (to.lanes[lane] & ~chosen);
  }
}

std::string plain_shape(std::size_t operands) {
  std::string shape;
  for (std::size_t i = 0; i < operands; ++i) shape += i == 0 ? "x" : ",x";
  return shape;
}

void InstructionSet::add(const std::string& opcode, const std::string& shape, Form form) {
  if (!forms_.emplace(opcode + " " + shape, std::move(form)).second)
    throw Fault(opcode + " is defined twice");
}

void InstructionSet::add_rounded(const std::string& opcode, const std::string& known, std::size_t operands,
                                 int mode) {
  Form form = find(known, plain_shape(operands));
  form.run = [nearest = form.run, mode](const Instruction& instruction, Warp& warp, Lanes lanes) {
    std::fesetround(mode);
    nearest(instruction, warp, lanes);
    std::fesetround(FE_TONEAREST);
  };
  add(opcode, plain_shape(operands), std::move(form));
}

const Form& InstructionSet::find(const std::string& opcode, const std::string& shape) const {
  const auto found = forms_.find(opcode + " " + shape);
  if (found == forms_.end()) throw Fault("unknown instruction or modifier");
  return found->second;
}

const Form& find_form(const std::string& opcode, const std::string& shape) {
  static const InstructionSet complete = [] {
    InstructionSet set;
    add_bit_instructions(set);
    add_integer_instructions(set);
    add_float_instructions(set);
    add_half_instructions(set);
    add_approximate_instructions(set);
    add_conversion_instructions(set);
    add_memory_instructions(set);
    add_control_instructions(set);
    return set;
  }();
  return complete.find(opcode, shape);
}

}  // namespace ptx
