#include "tcgen05/interpreter/library.hpp"

#include <list>
#include <map>

#include "tcgen05/interpreter/machine.hpp"
#include "tcgen05/model/model.hpp"

namespace {

using tcgen05_model::Facts;

struct Module {
  std::string ptx;
  bool has_tcgen05;
  std::map<std::string, interpreter::Program> programs;
};

struct Session {
  bool lenient = false;
  Facts facts;
  std::vector<uint32_t> dropped_lines;
  std::vector<bool> ran;
  std::list<Module> modules;
  const char* last_ptx = "";
  std::string fault;
} session;

Module& module_of(const char* ptx) {
  for (Module& module : session.modules)
    if (std::strcmp(module.ptx.c_str(), ptx) == 0) return module;
  return session.modules.emplace_back(Module{ptx, std::strstr(ptx, "tcgen05.") != nullptr, {}});
}

}  // namespace

void tcgen05_configure(bool lenient, const uint32_t* facts, const uint32_t* dropped_lines,
                       size_t dropped_count) {
  session.lenient = lenient;
  session.facts = {};
  if (facts != nullptr) std::memcpy(static_cast<void*>(&session.facts), facts, sizeof(Facts));
  session.dropped_lines.assign(dropped_lines, dropped_lines + dropped_count);
  session.ran.clear();
}

size_t tcgen05_facts(uint32_t* to) {
  const Facts facts;
  std::memcpy(to, &facts, sizeof facts);
  return sizeof facts / sizeof *to;
}

const char* tcgen05_run(const char* ptx, const char* entry, uint32_t blocks, uint32_t threads,
                        uint32_t shared_bytes, void* const* arguments) {
  try {
    Module& module = module_of(ptx);
    interpreter::Launch launch{blocks, threads, shared_bytes, arguments, {}};
    if (module.has_tcgen05) {
      session.last_ptx = module.ptx.c_str();
      launch.dropped_lines = session.dropped_lines;
      launch.ran = &session.ran;
    }
    if (!module.programs.contains(entry))
      module.programs[entry] = interpreter::read_program(module.ptx, entry);
    tcgen05_model::Settings settings = tcgen05_model::settings_from_environment();
    settings.lenient = session.lenient;
    settings.facts = session.facts;
    interpreter::run(module.programs[entry], launch, settings);
    return "";
  } catch (const std::exception& error) {
    session.fault = error.what();
    return session.fault.c_str();
  }
}

const char* tcgen05_last_ptx() { return session.last_ptx; }

bool tcgen05_has_run(uint32_t line) { return line < session.ran.size() && session.ran[line]; }
