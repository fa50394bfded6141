// Turns PTX into a Program. Nothing recurses, so each function has one set of registers and one
// frame in local memory.
#include <cstring>
#include <map>
#include <unordered_map>
#include <utility>

#include "tcgen05/interpreter/tokens.hpp"

namespace interpreter {
namespace {

using Source = Preset::Source;

struct Symbol {
  Register address = kSink;      // or the register itself
  uint32_t bytes = 0;            // or how many registers a name such as %r<9> stands for
  std::vector<uint32_t> labels;  // one, or the targets of a brx
};
using Scope = std::unordered_map<std::string_view, Symbol>;

struct Variable {
  std::string_view name;
  uint32_t alignment = 1, element_bytes = 0, bytes = 0;
};

struct Function {
  size_t signature = 0, body = 0;  // among the tokens
  bool is_wanted = false;
  uint32_t label = 0;
  Register return_to = kSink;
  Scope scope;
  std::vector<Symbol> results, parameters;
};

uint32_t reserve(uint32_t& used, const Variable& variable) {
  const uint32_t offset = (used + variable.alignment - 1) / variable.alignment * variable.alignment;
  used = offset + variable.bytes;
  return offset;
}

class Reader {
 public:
  explicit Reader(std::string_view ptx) : tokens_(ptx) {}

  Program read(std::string_view entry) {
    program_.presets.push_back({kZero, Source::constant, 0});
    index_module();
    want(entry, true);
    // Reading one adds those that it calls.
    for (size_t done = 0; done < wanted_.size();) read_function(*wanted_[done++]);
    reserve(program_.dynamic_shared, {"", dynamic_alignment_});
    return std::move(program_);
  }

 private:
  Register preset(Source source, uint64_t value) {
    const auto [place, is_new] = presets_.try_emplace({source, value}, program_.registers);
    if (is_new) program_.presets.push_back({program_.registers++, source, value});
    return place->second;
  }

  uint32_t new_label() {
    program_.labels.push_back(0);
    return program_.labels.size() - 1;
  }

  void index_module() {
    while (!tokens_.ended()) {
      const std::string_view word = tokens_.next();
      if (word == ".entry" || word == ".func") {
        index_function();
      } else if (word == ".global" || word == ".const" || word == ".shared") {
        const size_t start = tokens_.at - 1;
        module_variables_[read_variable().name] = start;
        while (tokens_.next() != ";") {
        }
      }
    }
  }

  void index_function() {
    const size_t signature = tokens_.at;
    if (tokens_.take("("))
      while (tokens_.next() != ")") {
      }
    const std::string_view name = tokens_.next();
    while (tokens_.peek() != "{" && tokens_.peek() != ";") ++tokens_.at;
    if (tokens_.take(";")) return;
    functions_[name].signature = signature;
    for (int depth = 0; (depth += (tokens_.peek() == "{") - (tokens_.peek() == "}")) > 0;)
      ++tokens_.at;
  }

  Variable read_variable() {
    Variable variable;
    while (tokens_.peek()[0] == '.') {
      const std::string_view word = tokens_.next().substr(1);
      const uint32_t bytes = type_named(word).bytes();
      if (bytes != 0) variable.bytes = variable.element_bytes = bytes;
      variable.alignment =
          std::max<uint32_t>(variable.alignment, word == "align" ? tokens_.number() : bytes);
    }
    variable.name = tokens_.next();
    if (tokens_.take("[")) {
      variable.bytes *= tokens_.is_number() ? tokens_.number() : 0;
      tokens_.expect("]");
    }
    return variable;
  }

  Symbol place_global(const Variable& variable) {
    auto& words = program_.globals.emplace_back((variable.bytes + variable.alignment) / 8 + 1);
    const uint64_t address = (reinterpret_cast<uint64_t>(words.data()) + variable.alignment - 1) &
                             -uint64_t{variable.alignment};
    char* to = reinterpret_cast<char*>(words.data()) +
               (address - reinterpret_cast<uint64_t>(words.data()));
    if (tokens_.take("=")) {
      tokens_.take("{");
      do {
        const uint64_t value = tokens_.number();
        std::memcpy(to, &value, variable.element_bytes);
        to += variable.element_bytes;
      } while (tokens_.take(","));
    }
    return {preset(Source::constant, address), variable.bytes, {}};
  }

  Symbol& declare(Scope& scope) {
    const std::string_view space = tokens_.next();
    const Variable variable = read_variable();
    Symbol& symbol = scope[variable.name] = {kSink, variable.bytes, {}};
    if (space == ".local" || space == ".param") {
      symbol.address = preset(Source::local, reserve(program_.local_bytes, variable));
    } else if (space != ".shared") {
      symbol = place_global(variable);
    } else if (variable.bytes != 0) {
      symbol.address = preset(Source::constant, reserve(program_.dynamic_shared, variable));
    } else {
      symbol.address = preset(Source::dynamic_shared, 0);
      dynamic_alignment_ = std::max(dynamic_alignment_, variable.alignment);
    }
    return symbol;
  }

  Symbol declare_entry_parameter(Scope& scope) {
    const Variable variable = read_variable();
    const uint32_t offset = reserve(program_.parameter_bytes, variable);
    program_.parameters.push_back({offset, variable.bytes});
    return scope[variable.name] = {preset(Source::constant, offset), variable.bytes, {}};
  }

  // Reads a function's signature, and leaves its body for later.
  Function& want(std::string_view name, bool is_entry) {
    if (!functions_.contains(name)) throw Error("the PTX has no function " + std::string(name));
    Function& function = functions_[name];
    if (std::exchange(function.is_wanted, true)) return function;
    const size_t resume = std::exchange(tokens_.at, function.signature);
    const auto read_list = [&](std::vector<Symbol>& list) {
      if (!tokens_.take("(")) return;
      for (; !tokens_.take(")"); tokens_.take(","))
        list.push_back(is_entry ? declare_entry_parameter(function.scope)
                                : declare(function.scope));
    };
    read_list(function.results);
    tokens_.next();
    read_list(function.parameters);
    while (tokens_.peek() != "{")
      if (const auto word = tokens_.next(); word == ".maxntid" || word == ".reqntid")
        program_.most_threads = tokens_.number();
    function.body = std::exchange(tokens_.at, resume);
    function.label = new_label();
    if (!is_entry) function.return_to = program_.registers++;
    wanted_.push_back(&function);
    return function;
  }

  void read_function(Function& function) {
    tokens_.at = function.body;
    program_.labels[function.label] = program_.code.size();
    return_to_ = function.return_to;
    scopes_ = {function.scope};
    read_block();
    emit_return({});
  }

  // Labels may be used before they stand.
  void declare_labels() {
    int depth = 0;
    for (size_t ahead = 0; depth >= 0; ++ahead) {
      const std::string_view word = tokens_.peek(ahead);
      depth += (word == "{") - (word == "}");
      if (depth == 0 && word == ":") scopes_.back()[tokens_.peek(ahead - 1)].labels = {new_label()};
    }
  }

  void read_block() {
    tokens_.expect("{");
    scopes_.emplace_back();
    declare_labels();
    while (!tokens_.take("}")) {
      const std::string_view word = tokens_.peek();
      if (word == "{") {
        read_block();
      } else if (tokens_.peek(1) == ":") {
        read_label();
      } else {
        if (word == ".reg")
          declare_registers();
        else if (word == ".local" || word == ".shared" || word == ".param")
          declare(scopes_.back());
        else if (word == ".pragma")
          tokens_.at += 2;
        else
          read_instruction();
        tokens_.expect(";");
      }
    }
    scopes_.pop_back();
  }

  void read_label() {
    std::vector<uint32_t>& labels = scopes_.back()[tokens_.next()].labels;
    tokens_.expect(":");
    program_.labels[labels[0]] = program_.code.size();
    if (!tokens_.take(".branchtargets")) return;
    for (labels.clear(); !tokens_.take(";"); tokens_.take(","))
      labels.push_back(find(tokens_.next()).labels.at(0));
  }

  void declare_registers() {
    while (tokens_.peek()[0] == '.') tokens_.next();
    do {
      Symbol& symbol = scopes_.back()[tokens_.next()];
      if (tokens_.take("<")) {
        symbol.bytes = tokens_.number();
        tokens_.expect(">");
      } else {
        symbol.address = program_.registers++;
      }
    } while (tokens_.take(","));
  }

  Register special_register(std::string_view name) {
    static const std::map<std::string_view, Source> kSpecial = {
        {"%tid.x", Source::thread},
        {"%laneid", Source::lane},
        {"%lanemask_lt", Source::lanes_below},
        {"%ctaid.x", Source::block},
        {"%ntid.x", Source::threads},
        {"%nctaid.x", Source::blocks},
        {"%total_smem_size", Source::shared_bytes}};
    if (const auto found = kSpecial.find(name); found != kSpecial.end())
      return preset(found->second, 0);
    if (name.ends_with("id.y") || name.ends_with("id.z"))
      return preset(Source::constant, name[1] == 'n');
    if (name == "_") return kSink;
    throw Error("line " + std::to_string(tokens_.line()) + ": unknown name " + std::string(name));
  }

  // Numbered registers and the module's variables get room when they are first used.
  Symbol find(std::string_view name) {
    const std::string_view stem = name.substr(0, name.find_last_not_of("0123456789") + 1);
    for (auto scope = scopes_.rbegin(); scope != scopes_.rend(); ++scope) {
      if (const auto found = scope->find(name); found != scope->end()) return found->second;
      if (const auto found = scope->find(stem);
          found != scope->end() && found->second.address == kSink && found->second.bytes != 0)
        return (*scope)[name] = {program_.registers++, 0, {}};
    }
    if (!module_variables_.contains(name)) return {special_register(name), 0, {}};
    if (!module_.contains(name)) {
      const size_t resume = std::exchange(tokens_.at, module_variables_[name]);
      declare(module_);
      tokens_.at = resume;
    }
    return module_[name];
  }

  void read_values(Argument& argument, bool is_list) {
    do {
      if (tokens_.take("{")) {
        read_values(argument, true);
        tokens_.expect("}");
        continue;
      }
      const Symbol symbol = tokens_.is_number()
                                ? Symbol{preset(Source::constant, tokens_.number()), 0, {}}
                                : find(tokens_.next());
      argument.registers.push_back(symbol.address);
      argument.labels = symbol.labels;
      while (tokens_.take("+")) argument.offset += static_cast<int64_t>(tokens_.number());
    } while (tokens_.take("|") || (is_list && tokens_.take(",")));
  }

  Argument read_argument() {
    Argument argument;
    argument.is_negated = tokens_.take("!");
    argument.is_address = tokens_.take("[");
    read_values(argument, argument.is_address);
    if (argument.is_address) tokens_.expect("]");
    return argument;
  }

  void read_instruction() {
    Instruction instruction;
    instruction.line = tokens_.line();
    if (tokens_.take("@")) {
      instruction.guard_is_negated = tokens_.take("!");
      instruction.guard = find(tokens_.next()).address;
    }
    std::string_view rest = tokens_.next();
    Statement statement;
    for (size_t dot = 0; (dot = rest.rfind('.')) != std::string_view::npos;
         rest = rest.substr(0, dot))
      statement.modifiers.insert(statement.modifiers.begin(), rest.substr(dot + 1));
    statement.opcode = rest;
    if (rest == "call") return read_call(instruction);
    if (rest == "ret") return emit_return(instruction);
    for (; tokens_.peek() != ";"; tokens_.take(",")) statement.arguments.push_back(read_argument());
    emit(instruction, statement);
  }

  void emit_return(const Instruction& instruction) {
    emit(instruction, {return_to_ == kSink ? "exit" : "ret", {}, {{{return_to_}, 0, {}}}});
  }

  void read_call(const Instruction& instruction) {
    const auto read_list = [&] {
      std::vector<Symbol> list;
      if (tokens_.take("("))
        for (; !tokens_.take(")"); tokens_.take(",")) list.push_back(find(tokens_.next()));
      tokens_.take(",");
      return list;
    };
    const auto copy = [&](const std::vector<Symbol>& to, const std::vector<Symbol>& from) {
      for (size_t i = 0; i < to.size(); ++i)
        emit(instruction,
             {"pass", {}, {{{to[i].address}, to[i].bytes, {}}, {{from.at(i).address}, 0, {}}}});
    };
    const std::vector<Symbol> results = read_list();
    const Function& callee = want(tokens_.next(), false);
    tokens_.take(",");
    copy(callee.parameters, read_list());
    emit(instruction, {"call", {}, {{{callee.return_to}, 0, {callee.label}}}});
    copy(results, callee.results);
  }

  void emit(Instruction instruction, Statement statement) {
    for (const Argument& argument : statement.arguments)
      instruction.named.insert(instruction.named.end(), argument.registers.begin(),
                               argument.registers.end());
    if (statement.opcode == "mov")
      instruction.moved_to = statement.arguments.at(0).registers.size();
    try {
      for (auto* decode :
           {decode_control, decode_asynchronous, decode_memory, decode_float, decode_integer})
        if (!instruction.run) instruction.run = decode(statement);
      if (!instruction.run) throw Error("it is unknown");
      if (!statement.modifiers.empty())
        throw Error("." + std::string(statement.modifiers[0]) + " is unknown");
    } catch (const std::exception& error) {
      // The plan and the combine have much code that no call here reaches.
      const std::string why = std::string(statement.opcode) + ": " + error.what();
      instruction.run = [why](Machine&) { throw Error(why); };
      statement.gathers = Gathers::none;
    }
    instruction.gathers = statement.gathers;
    if (statement.gathers >= Gathers::members)
      instruction.members = statement.arguments.back().registers.at(0);
    program_.code.push_back(std::move(instruction));
  }

  Tokens tokens_;
  Program program_;
  std::map<std::pair<Source, uint64_t>, Register> presets_;
  std::map<std::string_view, Function> functions_;
  std::map<std::string_view, size_t> module_variables_;
  std::vector<Function*> wanted_;
  std::vector<Scope> scopes_;
  Scope module_;
  Register return_to_ = kSink;
  uint32_t dynamic_alignment_ = 16;
};

}  // namespace

Program read_program(std::string_view ptx, std::string_view entry) {
  return Reader(ptx).read(entry);
}

}  // namespace interpreter
