// A PTX kernel, read and ready to run.
#pragma once

#include <cstdint>
#include <functional>
#include <initializer_list>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace interpreter {

// What the PTX has that is unknown or wrong.
struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct Machine;
using Handler = std::function<void(Machine&)>;

// An index into a warp's registers. Constants and the addresses of variables are registers too.
using Register = uint32_t;
inline constexpr Register kSink = 0, kZero = 1;

// A value may have stray bits above its type's, so each reader extends it.
struct Type {
  enum class Family : uint8_t { bits, signed_integer, ieee, bfloat, e4m3, e5m2 };
  Family family = Family::bits;
  uint32_t bits = 0;   // of one element
  uint32_t count = 1;  // elements in a register

  [[nodiscard]] bool is_float() const { return family >= Family::ieee; }
  [[nodiscard]] bool is_signed() const { return family == Family::signed_integer; }
  [[nodiscard]] uint32_t bytes() const { return bits * count / 8; }
  [[nodiscard]] uint64_t extend(uint64_t value) const {
    const uint64_t sign = uint64_t{is_signed()} << (bits - 1);
    return ((value & ~uint64_t{0} >> (64 - bits * count)) ^ sign) - sign;
  }
};

// Its `bits` are 0 if there is none of that name.
Type type_named(std::string_view name);

struct Argument {
  std::vector<Register> registers;  // of a vector or `a|b`; or an address, and then coordinates
  int64_t offset = 0;
  std::vector<uint32_t> labels;
  bool is_address = false, is_negated = false;
};

// The lanes that must come to an instruction together.
enum class Gathers : uint8_t { none, warp, members, members_anywhere };

// One instruction's text, in parts. Its decoder must take every modifier.
struct Statement {
  std::string_view opcode;
  std::vector<std::string_view> modifiers;
  std::vector<Argument> arguments;
  Gathers gathers = Gathers::none;  // the members are its last argument

  bool take(std::string_view modifier);
  int take_one(std::initializer_list<std::string_view> choices);  // an index, or -1
  void take_all(std::initializer_list<std::string_view> optional);
  void require(std::initializer_list<std::string_view> needed);
  uint32_t take_number(std::string_view prefix, uint32_t otherwise);  // as in v4 or x32
  Type take_type();                                                   // the first that is left
  [[nodiscard]] bool has_float_type() const;

  // The first register of an argument, or zero if there are fewer.
  [[nodiscard]] Register operator[](size_t index) const {
    return index < arguments.size() ? arguments[index].registers.at(0) : kZero;
  }
};

// Each returns an empty handler for an opcode that is not its own.
Handler decode_control(Statement& statement);
Handler decode_asynchronous(Statement& statement);
Handler decode_memory(Statement& statement);
Handler decode_float(Statement& statement);
Handler decode_integer(Statement& statement);

struct Instruction {
  Handler run;
  uint32_t line = 0;
  Register guard = kSink, members = kSink;
  bool guard_is_negated = false;
  Gathers gathers = Gathers::none;
  std::vector<Register> named;  // all of its registers
  uint32_t moved_to = 0;        // how many of the first of those a mov writes
};

// What a register holds as a block starts.
struct Preset {
  enum class Source : uint8_t {
    constant,
    local,
    dynamic_shared,
    thread,
    lane,
    lanes_below,
    block,
    threads,
    blocks,
    shared_bytes
  };
  Register to;
  Source source;
  uint64_t value;  // the constant, or an offset
};

struct Parameter {
  uint32_t offset, bytes;
};

struct Program {
  std::vector<Instruction> code;
  std::vector<uint32_t> labels;  // each one's place in the code
  std::vector<Preset> presets;
  std::vector<Parameter> parameters;
  std::vector<std::vector<uint64_t>> globals;
  uint32_t registers = 2, local_bytes = 0, parameter_bytes = 0, most_threads = 1024;
  uint32_t dynamic_shared =
      1024;  // its address. The system's kilobyte and static variables come first.
};

// The entry of that name, with the functions that it calls.
Program read_program(std::string_view ptx, std::string_view entry);

}  // namespace interpreter
