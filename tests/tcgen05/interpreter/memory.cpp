// Loads, stores and atomics. Generic, global and local addresses are the host's own.
#include "tcgen05/interpreter/machine.hpp"
#include "tcgen05/model/barriers.hpp"

namespace interpreter {
namespace {

using tcgen05_model::Role;

enum class Space : uint8_t { generic, shared, parameter };

Space take_space(Statement& s) {
  const int space = s.take_one({"shared", "shared::cta", "param", "global", "local", "const"});
  return space == 0 || space == 1 ? Space::shared : space == 2 ? Space::parameter : Space::generic;
}

// One thread runs at a time, and there is no cache.
void take_hints(Statement& s) {
  s.take_all({"volatile", "weak", "relaxed", "acquire", "release", "acq_rel", "cta", "gpu", "sys",
              "nc", "ca", "cg", "cs", "wb", "L1::no_allocate", "L1::evict_last", "L2::128B",
              "L2::256B", "L2::cache_hint"});
}

uint8_t* pointer_to(uint64_t address) {
  return reinterpret_cast<uint8_t*>(address);  // NOLINT(performance-no-int-to-ptr)
}

uint64_t base_of(const Machine& m, Space space) {
  return reinterpret_cast<uint64_t>(space == Space::shared      ? m.model.shared
                                    : space == Space::parameter ? m.parameters
                                                                : nullptr);
}

// Tells the model of an access to shared memory.
uint8_t* locate(Machine& m, Space space, uint64_t address, uint32_t bytes, Role role) {
  if (space == Space::shared) address = static_cast<uint32_t>(address);
  // A function's parameters are in local memory.
  if (address >> 32 == 0) address += base_of(m, space);
  if (address % bytes != 0 || address < 65536) throw Error("an address is misaligned or null");
  const uint64_t in_shared = address - base_of(m, Space::shared);
  if (space == Space::shared || in_shared < tcgen05_model::kSharedBytes) {
    touch_shared(m.model, role, in_shared, bytes);
    if (m.model.failed()) throw Error("");
  }
  return pointer_to(address);
}

Handler decode_transfer(Statement& s, Space space) {
  const bool stores = s.opcode == "st";
  const uint32_t count = s.take_number("v", 1);
  const Type type = s.take_type();
  const Argument place = s.arguments.at(stores ? 0 : 1);
  const std::vector<Register> values = s.arguments.at(stores ? 1 : 0).registers;
  if (values.size() != count) throw Error("its vector has the wrong size");
  return [=, bytes = type.bytes()](Machine& m) {
    m.each([&](uint32_t lane) {
      uint8_t* at = locate(m, space, m[place.registers[0]][lane] + place.offset, count * bytes,
                           stores ? Role::store : Role::load);
      for (const Register value : values) {
        uint64_t word = stores ? m[value][lane] : 0;
        for (uint32_t i = 0; i < bytes; ++i, ++at) {
          if (stores)
            *at = static_cast<uint8_t>(word >> 8 * i);
          else
            word |= uint64_t{*at} << 8 * i;
        }
        if (!stores) m[value][lane] = type.extend(word);
      }
    });
  };
}

// To the model they are loads, since they do not race with each other.
Handler decode_atomic(Statement& s, Space space) {
  const int way = s.take_one({"add", "exch", "cas", "min", "max", "and", "or"});
  const Type type = s.take_type();
  if (way < 0 || type.is_float()) throw Error("its operation is unknown");
  const size_t first = s.opcode == "atom" ? 1 : 0;
  return [=, to = first == 1 ? s[0] : kSink, place = s.arguments.at(first), given = s[first + 1],
          swap = s[first + 2]](Machine& m) {
    m.each([&](uint32_t lane) {
      uint8_t* at =
          locate(m, space, m[place.registers[0]][lane] + place.offset, type.bytes(), Role::load);
      uint64_t a = 0;
      std::memcpy(&a, at, type.bytes());
      a = type.extend(a);
      const uint64_t b = type.extend(m[given][lane]);
      const bool is_less =
          type.is_signed() ? static_cast<int64_t>(a) < static_cast<int64_t>(b) : a < b;
      const uint64_t results[] = {
          a + b, b, a == b ? m[swap][lane] : a, is_less ? a : b, is_less ? b : a, a & b, a | b};
      std::memcpy(at, &results[way], type.bytes());
      m[to][lane] = a;
    });
  };
}

Handler decode_matrices(Statement& s) {
  s.require({"sync", "aligned", "m8n8", "shared", "b16"});
  s.gathers = Gathers::warp;
  const bool stores = s.opcode == "stmatrix";
  const uint32_t count = s.take_number("x", 0);
  return [=, place = s.arguments.at(stores ? 0 : 1),
          values = s.arguments.at(stores ? 1 : 0).registers](Machine& m) {
    std::array<uint8_t*, 32> rows{};
    for (uint32_t row = 0; row < 8 * count; ++row)
      rows.at(row) =
          locate(m, Space::shared, m.address_32(place, row), 16, stores ? Role::store : Role::load);
    for (uint32_t matrix = 0; matrix < count; ++matrix)
      for (uint32_t lane = 0; lane < 32; ++lane) {
        void *at = rows[8 * matrix + lane / 4] + lane % 4 * 4, *value = &m[values.at(matrix)][lane];
        std::memcpy(stores ? at : value, stores ? value : at, 4);
      }
  };
}

}  // namespace

Handler decode_memory(Statement& s) {
  const std::string_view op = s.opcode;
  if (op == "ldmatrix" || op == "stmatrix") return decode_matrices(s);
  // The reader makes this one, for an argument or a result of a call.
  if (op == "pass")
    return [to = s[0], from = s[1], bytes = s.arguments[0].offset](Machine& m) {
      m.each([&](uint32_t lane) {
        std::memcpy(pointer_to(m[to][lane]), pointer_to(m[from][lane]), bytes);
      });
    };
  if (op != "ld" && op != "st" && op != "atom" && op != "red" && op != "cvta") return {};
  const Space space = take_space(s);
  take_hints(s);
  if (op == "ld" || op == "st") return decode_transfer(s, space);
  if (op != "cvta") return decode_atomic(s, space);
  s.require({"u64"});
  return [space, leaves = s.take("to"), to = s[0], from = s[1],
          offset = s.arguments.at(1).offset](Machine& m) {
    const uint64_t base = base_of(m, space);
    m.each([&](uint32_t lane) { m[to][lane] = m[from][lane] + offset + (leaves ? -base : base); });
  };
}

}  // namespace interpreter
