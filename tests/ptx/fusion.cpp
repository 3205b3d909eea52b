// ptxas may fuse a mul and an add or sub that have no rounding modifier, and nvcc leaves such pairs in the
// PTX. Fusing all of them within a basic block exposes code that relies on the product being rounded.
#include <algorithm>
#include <string>
#include <vector>

#include "ptx/instructions/instruction_set.h"
#include "ptx/program.h"

namespace ptx {
namespace {

bool is_plain(const Instruction& instruction, const std::string& name) {
  const std::string& opcode = instruction.source->operation.opcode;
  return opcode == name + ".f32" || opcode == name + ".f64";
}

// Results come first among the operands: one register, or several in braces.
bool may_write(const Instruction& instruction, int slot) {
  const std::string& shape = instruction.source->operation.shape;
  const auto results = shape.rfind('{', 0) == 0
                           ? std::count(shape.begin(), std::find(shape.begin(), shape.end(), '}'), 'x')
                           : 1;
  const auto* first = instruction.operands.begin();
  return std::count(first, first + std::min<std::ptrdiff_t>(results, instruction.operand_count), slot) != 0;
}

void fuse(Instruction& sum, const std::vector<const Instruction*>& products) {
  const std::string& opcode = sum.source->operation.opcode;
  for (const int position : {1, 2}) {
    const auto product = std::find_if(products.begin(), products.end(), [&](const Instruction* candidate) {
      return candidate->operands[0] == sum.operands[position];
    });
    if (product == products.end()) continue;
    const char* fused = is_plain(sum, "add") ? "fma.rn"
                        : position == 1      ? "fused.subtract"
                                             : "fused.subtract_from";
    sum.form = &find_form(fused + opcode.substr(opcode.find('.')), plain_shape(4));
    sum.operands = {sum.operands[0], (*product)->operands[1], (*product)->operands[2],
                    sum.operands[3 - position]};
    sum.operand_count = 4;
    return;
  }
}

}  // namespace

void fuse_products(std::vector<Instruction>& code) {
  std::vector<bool> starts_block(code.size());
  for (const Instruction& instruction : code) {
    if (instruction.form->flow == Flow::kBranch) starts_block[instruction.target] = true;
  }
  std::vector<const Instruction*> products;  // Those whose three registers still hold the same values.
  for (std::size_t pc = 0; pc < code.size(); ++pc) {
    Instruction& instruction = code[pc];
    if (starts_block[pc] || instruction.form->flow == Flow::kBranch) products.clear();
    if (is_plain(instruction, "add") || is_plain(instruction, "sub")) fuse(instruction, products);
    const auto loses_factor = [&](const Instruction* product) {
      return may_write(instruction, product->operands[1]) || may_write(instruction, product->operands[2]);
    };
    const auto is_stale = [&](const Instruction* product) {
      return loses_factor(product) || may_write(instruction, product->operands[0]);
    };
    products.erase(std::remove_if(products.begin(), products.end(), is_stale), products.end());
    if (is_plain(instruction, "mul") && instruction.guard == kNoSlot && !loses_factor(&instruction)) {
      products.push_back(&instruction);
    }
  }
}

}  // namespace ptx
