// PTX text as a tree. The parser knows the grammar and nothing of what an instruction means.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace ptx {

struct Variable {
  std::string space;  // ".reg", ".shared", ".local", ".param", ".global" or ".const".
  std::string name;
  std::size_t element_bytes = 0;
  std::size_t elements = 1;  // Zero for an array of open length.
  std::size_t alignment = 0;
  int numbered = 0;  // "%r<9>" declares %r0 to %r8.
  std::vector<std::string> initializer;

  std::size_t bytes() const { return element_bytes * elements; }
};

struct Operation {
  std::string guard;  // A predicate's name, or empty.
  bool guard_negated = false;
  std::string opcode;                 // With its modifiers: "ld.global.v2.u32".
  std::vector<std::string> operands;  // Names and literals, left to right.
  std::string shape;                  // Their punctuation, with x for each operand: "{x,x},[x]".
  std::int64_t offset = 0;            // Of the address operand.
};

struct Statement {
  enum class Kind { kOpenScope, kCloseScope, kLabel, kDeclaration, kOperation };
  Kind kind = Kind::kOperation;
  int line = 0;
  std::string label;
  Variable variable;
  Operation operation;
};

struct Function {
  std::vector<Variable> results;
  std::vector<Variable> parameters;
  std::uint64_t max_threads = 1024;  // From __launch_bounds__.
  std::vector<Statement> body;       // Including its outer braces.
};

struct Module {
  std::map<std::string, Variable> variables;
  std::map<std::string, Function> functions;
};

// Throws Fault on text that it does not understand.
Module parse(std::string_view text);

// The statement's line and text, for messages.
std::string describe(const Statement& statement);

// The bits of an integer or hexadecimal floating-point literal. Throws Fault on anything else.
std::uint64_t literal_bits(const std::string& literal);

}  // namespace ptx
