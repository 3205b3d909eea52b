#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <set>
#include <utility>

#include "ptx/executor.h"
#include "ptx/syntax.h"

namespace ptx {
namespace {

struct Token {
  std::string_view text;
  int line;
};

bool is_word_character(char c) {
  return std::isalnum(static_cast<unsigned char>(c)) != 0 || c == '_' || c == '$' || c == '%' || c == '.';
}

std::size_t token_end(std::string_view text, std::size_t begin) {
  if (text[begin] == '"') return std::min(text.find('"', begin + 1), text.size() - 1) + 1;
  std::size_t end = begin;
  while (end < text.size()) {
    if (text.substr(end, 2) == "::") {
      end += 2;
    } else if (is_word_character(text[end])) {
      ++end;
    } else {
      break;
    }
  }
  return std::max(end, begin + 1);
}

std::vector<Token> tokenize(std::string_view text) {
  std::vector<Token> tokens;
  int line = 1;
  for (std::size_t at = 0; at < text.size();) {
    if (std::isspace(static_cast<unsigned char>(text[at])) != 0) {
      line += text[at++] == '\n' ? 1 : 0;
      continue;
    }
    const std::string_view token = text.substr(at, token_end(text, at) - at);
    if (text.substr(at, 2) == "//" || token == ".loc" || token == ".file") {
      at = text.find('\n', at);
    } else {
      tokens.push_back({token, line});
      at += token.size();
    }
  }
  return tokens;
}

bool is_state_space(std::string_view word) {
  static const std::set<std::string_view> kSpaces = {".reg",   ".shared", ".local",
                                                     ".param", ".global", ".const"};
  return kSpaces.count(word) != 0;
}

class Parser {
 public:
  explicit Parser(std::string_view text) : tokens_(tokenize(text)) {}

  Module module() {
    Module module;
    while (next_ < tokens_.size()) {
      if (accept(".version") || accept(".target") || accept(".address_size")) {
        take();
      } else if (accept(".visible") || accept(".weak") || accept(".extern")) {
        continue;
      } else if (accept(".section")) {
        skip_past("}");
      } else if (accept(".entry") || accept(".func")) {
        add_function(module);
      } else {
        const Variable declared = variable();
        expect(";");
        module.variables[declared.name] = declared;
      }
    }
    return module;
  }

 private:
  [[noreturn]] void fail(const std::string& expected) const {
    throw Fault("PTX line " + std::to_string(peek().line) + ": expected " + expected + ", found '" +
                std::string(peek().text) + "'");
  }

  const Token& peek(std::size_t ahead = 0) const {
    if (next_ + ahead >= tokens_.size()) throw Fault("the PTX ends in the middle of a statement");
    return tokens_[next_ + ahead];
  }

  std::string take() {
    std::string text(peek().text);
    ++next_;
    return text;
  }

  bool accept(std::string_view text) {
    if (peek().text != text) return false;
    ++next_;
    return true;
  }

  void expect(const std::string& text) {
    if (!accept(text)) fail("'" + text + "'");
  }

  void skip_past(std::string_view text) {
    while (!accept(text)) ++next_;
  }

  std::string signed_word() { return accept("-") ? "-" + take() : take(); }

  std::uint64_t number() { return literal_bits(signed_word()); }

  std::size_t type_bytes() {
    static const std::map<std::string_view, std::size_t> kBytes = {
        {".pred", 1}, {".b8", 1},  {".u8", 1},  {".s8", 1},    {".b16", 2}, {".u16", 2},
        {".s16", 2},  {".f16", 2}, {".b32", 4}, {".u32", 4},   {".s32", 4}, {".f32", 4},
        {".b64", 8},  {".u64", 8}, {".s64", 8}, {".f16x2", 4}, {".f64", 8}};
    const auto found = kBytes.find(peek().text);
    if (found == kBytes.end()) fail("a type");
    ++next_;
    return found->second;
  }

  Variable variable() {
    if (!is_state_space(peek().text)) fail("a declaration");
    Variable declared;
    declared.space = take();
    if (accept(".align")) declared.alignment = number();
    declared.element_bytes = type_bytes();
    declared.alignment = std::max(declared.alignment, declared.element_bytes);
    declared.name = take();
    if (accept("<")) {
      declared.numbered = static_cast<int>(number());
      expect(">");
    } else if (accept("[")) {
      declared.elements = peek().text == "]" ? 0 : number();
      expect("]");
    }
    if (accept("=")) {
      while (peek().text != ";") {
        if (!accept("{") && !accept(",") && !accept("}")) declared.initializer.push_back(signed_word());
      }
    }
    return declared;
  }

  std::vector<Variable> parameter_list() {
    std::vector<Variable> parameters;
    if (!accept("(")) return parameters;
    while (!accept(")")) {
      parameters.push_back(variable());
      accept(",");
    }
    return parameters;
  }

  void add_function(Module& module) {
    Function function;
    function.results = parameter_list();
    const std::string name = take();
    function.parameters = parameter_list();
    while (peek().text != "{") {
      if (accept(";")) return;  // Only a prototype.
      if (accept(".maxntid")) {
        function.max_threads = number();
        while (accept(",")) function.max_threads *= number();
      } else if (accept(".minnctapersm") || accept(".maxnreg")) {
        number();
      } else {
        fail("a function body");
      }
    }
    int depth = 0;
    do {
      depth += static_cast<int>(peek().text == "{") - static_cast<int>(peek().text == "}");
      add_statement(function.body);
    } while (depth > 0);
    module.functions[name] = std::move(function);
  }

  void add_statement(std::vector<Statement>& body) {
    if (accept(".pragma")) return skip_past(";");
    Statement statement;
    statement.line = peek().line;
    if (accept("{")) {
      statement.kind = Statement::Kind::kOpenScope;
    } else if (accept("}")) {
      statement.kind = Statement::Kind::kCloseScope;
    } else if (peek(1).text == ":") {
      statement.kind = Statement::Kind::kLabel;
      statement.label = take();
      expect(":");
    } else if (is_state_space(peek().text)) {
      statement.kind = Statement::Kind::kDeclaration;
      statement.variable = variable();
      while (accept(",")) {
        body.push_back(statement);
        statement.variable.name = take();
      }
      expect(";");
    } else {
      statement.operation = operation();
    }
    body.push_back(std::move(statement));
  }

  Operation operation() {
    Operation parsed;
    if (accept("@")) {
      parsed.guard_negated = accept("!");
      parsed.guard = take();
    }
    parsed.opcode = take();
    while (!accept(";")) {
      if (accept("+")) {
        parsed.offset = static_cast<std::int64_t>(number());
      } else if (peek().text == "-" || is_word_character(peek().text[0])) {
        parsed.operands.push_back(signed_word());
        parsed.shape += 'x';
      } else {
        parsed.shape += take();
      }
    }
    return parsed;
  }

  std::vector<Token> tokens_;
  std::size_t next_ = 0;
};

}  // namespace

Module parse(std::string_view text) { return Parser(text).module(); }

std::string describe(const Statement& statement) {
  const Operation& operation = statement.operation;
  std::string text = operation.opcode + (operation.shape.empty() ? "" : " ");
  auto operand = operation.operands.begin();
  for (const char mark : operation.shape) {
    if (mark == ']' && operation.offset != 0) text += "+" + std::to_string(operation.offset);
    text += mark == 'x' ? *operand++ : std::string(1, mark);
  }
  return "PTX line " + std::to_string(statement.line) + (text.empty() ? "" : " `" + text + "`");
}

std::uint64_t literal_bits(const std::string& literal) {
  const bool is_float = literal.size() > 2 && literal[0] == '0' &&
                        std::string_view("fFdD").find(literal[1]) != std::string_view::npos;
  const char* digits = literal.c_str() + (is_float ? 2 : 0);
  char* end = nullptr;
  const std::uint64_t bits = std::strtoull(digits, &end, is_float ? 16 : 0);
  const std::string_view suffix(end);
  if (end == digits || !(suffix.empty() || suffix == "U")) throw Fault("unknown operand '" + literal + "'");
  return bits;
}

}  // namespace ptx
