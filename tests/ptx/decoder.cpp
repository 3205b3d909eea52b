#include <algorithm>
#include <cstring>
#include <unordered_map>
#include <utility>

#include "ptx/executor.h"
#include "ptx/instructions/instruction_set.h"
#include "ptx/machine.h"
#include "ptx/program.h"

namespace ptx {
namespace {

// Unmapped bytes before each shared and local variable, so that an overrun does not land in a neighbour.
constexpr std::size_t kGuardBytes = 256;

// The label that ends every function body, where `ret` leads.
const char* const kReturnLabel = "return address";

struct Symbol {
  enum class Kind { kRegister, kAddress, kCallArgument };
  Kind kind = Kind::kRegister;
  bool wide = true;
  int slot = kNoSlot;  // Given at first use, which keeps a loop's registers close together.
  std::uint64_t address = 0;
};

struct Jump {
  std::size_t instruction;
  std::string label;
};

struct Scope {
  std::unordered_map<std::string, Symbol> symbols;
  std::unordered_map<std::string, int> labels;
  std::vector<Jump> open_jumps;
};

std::size_t place(std::vector<Extent>& space, const Variable& variable, std::size_t gap) {
  const std::size_t alignment = variable.alignment;
  const std::size_t free = (space.empty() ? 0 : space.back().end()) + gap;
  space.push_back({(free + alignment - 1) / alignment * alignment, variable.bytes()});
  return space.back().begin;
}

Symbol address_symbol(std::uint64_t address, Symbol::Kind kind = Symbol::Kind::kAddress) {
  return {kind, true, kNoSlot, address};
}

class Decoder {
 public:
  explicit Decoder(const Module& module) : module_(module), scopes_(1) {}

  Program decode_kernel(const Function& kernel) {
    Scope parameters;
    for (const Variable& parameter : kernel.parameters) {
      parameters.symbols[parameter.name] = address_symbol(place(program_.parameters, parameter, 0));
    }
    add_body(kernel, std::move(parameters));
    emit(kernel.body.back(), find_form("exit", ""));
    if (const Instruction* collective = find_scheduled_mask(program_.code)) {
      current_ = collective->source;
      throw Fault("its member mask comes from activemask, which may leave lanes out");
    }
    fuse_products(program_.code);
    find_joins(program_.code);
    program_.max_threads = kernel.max_threads;
    return std::move(program_);
  }

  const Statement* current() const { return current_; }

 private:
  int next_pc() const { return static_cast<int>(program_.code.size()); }

  int new_slot(bool wide) { return std::exchange(program_.slots, program_.slots + (wide ? 2 : 1)); }

  int constant_slot(std::uint64_t bits) {
    const auto [entry, is_new] = constant_slots_.try_emplace(bits);
    if (is_new) {
      entry->second = new_slot(true);
      program_.constants.push_back({entry->second, bits});
    }
    return entry->second;
  }

  std::uint64_t add_table(const Variable& variable) {
    if (variable.initializer.size() > variable.elements) throw Fault("unsupported initializer");
    std::byte* table = program_.tables.emplace_back(variable.bytes()).data();
    for (std::size_t i = 0; i < variable.initializer.size(); ++i) {
      const std::uint64_t bits = literal_bits(variable.initializer[i]);
      std::memcpy(table + i * variable.element_bytes, &bits, variable.element_bytes);
    }
    return reinterpret_cast<std::uint64_t>(table);
  }

  void declare(const Variable& variable, Scope& scope) {
    if (variable.elements == 0) throw Fault("dynamic shared memory is not supported");
    Symbol symbol;
    if (variable.space == ".reg") {
      symbol.wide = variable.element_bytes == 8;
    } else if (variable.space == ".shared") {
      // A function inlined twice has one copy of its shared variables.
      const auto [entry, is_new] = shared_addresses_.try_emplace(&variable);
      if (is_new) entry->second = place(program_.shared_variables, variable, kGuardBytes);
      symbol = address_symbol(entry->second);
    } else if (variable.space == ".local") {
      symbol = address_symbol(place(program_.local_variables, variable, kGuardBytes));
    } else if (variable.space == ".param") {
      symbol = address_symbol(place(program_.local_variables, variable, 0), Symbol::Kind::kCallArgument);
    } else {
      symbol = address_symbol(add_table(variable));
    }
    if (variable.numbered == 0) scope.symbols[variable.name] = symbol;
    for (int i = 0; i < variable.numbered; ++i) scope.symbols[variable.name + std::to_string(i)] = symbol;
  }

  // Null for a literal. The module's variables and the special registers are declared at first use.
  Symbol* find_symbol(const std::string& name) {
    for (auto scope = scopes_.rbegin(); scope != scopes_.rend(); ++scope) {
      const auto found = scope->symbols.find(name);
      if (found != scope->symbols.end()) return &found->second;
    }
    Scope& outermost = scopes_.front();
    if (module_.variables.count(name) != 0) {
      declare(module_.variables.at(name), outermost);
    } else if (name == "_") {
      outermost.symbols[name] = Symbol{};
    } else if (is_special_register(name)) {
      program_.special_registers.push_back({new_slot(false), name});
      outermost.symbols[name] = {Symbol::Kind::kRegister, false, program_.special_registers.back().slot};
    } else {
      return nullptr;
    }
    return &outermost.symbols[name];
  }

  Symbol resolve(const std::string& name) {
    Symbol* symbol = find_symbol(name);
    if (symbol == nullptr) return {Symbol::Kind::kAddress, true, constant_slot(literal_bits(name))};
    if (symbol->slot == kNoSlot) {
      const bool is_register = symbol->kind == Symbol::Kind::kRegister;
      symbol->slot = is_register ? new_slot(symbol->wide) : constant_slot(symbol->address);
    }
    return *symbol;
  }

  Instruction& emit(const Statement& statement, const Form& form) {
    Instruction instruction;
    instruction.form = &form;
    instruction.source = &statement;
    instruction.offset = statement.operation.offset;
    if (!statement.operation.guard.empty()) {
      instruction.guard = resolve(statement.operation.guard).slot;
      instruction.guard_negated = statement.operation.guard_negated;
    }
    return program_.code.emplace_back(instruction);
  }

  void add_jump(const Statement& statement, const std::string& label) {
    scopes_.back().open_jumps.push_back({program_.code.size(), label});
    emit(statement, find_form(statement.operation.opcode, statement.operation.shape));
  }

  void close_scope() {
    const Scope scope = std::move(scopes_.back());
    scopes_.pop_back();
    for (const Jump& jump : scope.open_jumps) {
      const auto found = scope.labels.find(jump.label);
      if (found != scope.labels.end()) {
        program_.code[jump.instruction].target = found->second;
      } else if (scopes_.size() > 1) {
        scopes_.back().open_jumps.push_back(jump);
      } else {
        throw Fault("unknown label " + jump.label);
      }
    }
  }

  // The operands of a call are its results, the function, and its arguments.
  void inline_call(const Operation& call) {
    const std::size_t results = call.shape.front() == '(' ? 1 : 0;
    const auto found = module_.functions.find(call.operands.at(results));
    if (found == module_.functions.end()) throw Fault("the called function has no body here");
    const Function& callee = found->second;
    if (!call.guard.empty() || std::count(call_stack_.begin(), call_stack_.end(), &callee) != 0) {
      throw Fault("guarded and recursive calls are not supported");
    }
    Scope parameters;
    if (results != 0) parameters.symbols[callee.results.at(0).name] = resolve(call.operands[0]);
    for (std::size_t i = 0; i < callee.parameters.size(); ++i) {
      parameters.symbols[callee.parameters[i].name] = resolve(call.operands.at(results + 1 + i));
    }
    add_body(callee, std::move(parameters));
  }

  void add_operation(const Statement& statement) {
    const Operation& operation = statement.operation;
    std::string opcode = operation.opcode;
    if (opcode == "bra" || opcode == "bra.uni") return add_jump(statement, operation.operands.at(0));
    if (opcode == "ret") return add_jump(statement, kReturnLabel);
    if (opcode == "call.uni") return inline_call(operation);

    std::vector<Symbol> operands;
    for (const std::string& name : operation.operands) {
      operands.push_back(resolve(name));
      const std::size_t space = opcode.find(".param.");
      if (operands.back().kind == Symbol::Kind::kCallArgument && space != std::string::npos) {
        opcode.replace(space, std::strlen(".param"), ".argument");
      }
    }
    Instruction& instruction = emit(statement, find_form(opcode, operation.shape));
    for (const Symbol& operand : operands) {
      instruction.wide_operands |= static_cast<unsigned>(operand.wide) << instruction.operand_count;
      instruction.operands.at(instruction.operand_count++) = operand.slot;
    }
    if (instruction.form->narrow_result && instruction.is_wide(0)) {
      throw Fault("the result is narrower than its register");
    }
  }

  void add_body(const Function& function, Scope parameters) {
    call_stack_.push_back(&function);
    scopes_.push_back(std::move(parameters));
    for (const Statement& statement : function.body) {
      current_ = &statement;
      switch (statement.kind) {
        case Statement::Kind::kOpenScope:
          scopes_.emplace_back();
          break;
        case Statement::Kind::kCloseScope:
          close_scope();
          break;
        case Statement::Kind::kLabel:
          scopes_.back().labels[statement.label] = next_pc();
          break;
        case Statement::Kind::kDeclaration:
          declare(statement.variable, scopes_.back());
          break;
        case Statement::Kind::kOperation:
          add_operation(statement);
          break;
      }
    }
    scopes_.back().labels[kReturnLabel] = next_pc();
    close_scope();
    call_stack_.pop_back();
  }

  const Module& module_;
  Program program_;
  std::vector<Scope> scopes_;
  std::vector<const Function*> call_stack_;
  std::unordered_map<std::uint64_t, int> constant_slots_;
  std::unordered_map<const Variable*, std::size_t> shared_addresses_;
  const Statement* current_ = nullptr;
};

}  // namespace

Program decode(const Module& module, const std::string& kernel) {
  const auto found = module.functions.find(kernel);
  if (found == module.functions.end()) throw Fault("it is missing from the PTX");
  Decoder decoder(module);
  try {
    return decoder.decode_kernel(found->second);
  } catch (const Fault& fault) {
    throw Fault(describe(*decoder.current()) + ": " + fault.what());
  }
}

}  // namespace ptx
