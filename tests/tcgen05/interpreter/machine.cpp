// The scheduler. The warp of highest priority runs until it waits, so some run far ahead and others
// starve. The seed sets the priorities, and in the random mode they keep changing.
#include "tcgen05/interpreter/machine.hpp"

#include <algorithm>
#include <bit>
#include <memory>
#include <utility>

#include "tcgen05/model/model.hpp"

namespace interpreter {
namespace {

using tcgen05_model::Mode;
using tcgen05_model::Model;
using State = Path::State;
using Then = Machine::Then;

constexpr uint32_t kSlice = 1 << 16;        // instructions, before a warp must give way
constexpr uint64_t kMostQuiet = 100000000;  // instructions with no event, before a block is endless
constexpr uint32_t kMostTimeouts = 16;

// Kept from launch to launch, since fresh pages cost more than a small kernel.
struct Storage {
  std::unique_ptr<Model> model{new Model};
  alignas(1024) uint8_t shared[tcgen05_model::kSharedBytes];
  alignas(1024) uint8_t parameters[32768];
  std::vector<Lanes> registers;
  std::vector<tcgen05_model::Chunk> local;
};

class Scheduler {
 public:
  Scheduler(const Program& program, const Launch& launch, Storage& storage)
      : program_(program),
        launch_(launch),
        storage_(storage),
        model_(*storage.model),
        machine_{program, model_, storage.parameters},
        warps_(launch.threads / 32),
        local_chunks_(program.local_bytes / 16 + 1),
        has_run_(program.code.size()) {
    for (size_t i = 0; i < program.parameters.size(); ++i)
      std::memcpy(storage.parameters + program.parameters[i].offset, launch.arguments[i],
                  program.parameters[i].bytes);
    storage.registers.resize(std::max(storage.registers.size(), warps_.size() * program.registers));
    storage.local.resize(std::max(storage.local.size(), launch.threads * local_chunks_));
    for (const Instruction& instruction : program.code)
      is_dropped_.push_back(std::ranges::count(launch.dropped_lines, instruction.line) != 0);
  }

  void run_block(uint32_t block, const tcgen05_model::Settings& settings) {
    start(block, settings);
    uint32_t events = 0, timeouts = 0;
    for (uint64_t quiet = 0; model_.live != 0 && !model_.failed();) {
      if (std::exchange(events, model_.events) != model_.events) quiet = timeouts = 0;
      if (Warp* warp = next_warp()) {
        quiet += run_slice(*warp);
        if (quiet > kMostQuiet) fail(model_, "it runs on with no end");
      } else if (!end_a_wait(model_)) {
        // A try_wait may be a probe, after which the warp does something else.
        if (++timeouts > kMostTimeouts) report_deadlock(model_);
        for (Warp& each : warps_) {
          each.times_out = true;
          for (Path& path : each.paths) path.events = events - 1;
        }
      }
    }
    if (model_.failed()) throw Error("block " + std::to_string(block) + ", " + model_.fault.text);
  }

  void note_lines(std::vector<bool>& ran) const {
    for (size_t i = 0; i < has_run_.size(); ++i) {
      const uint32_t line = program_.code[i].line;
      if (line >= ran.size()) ran.resize(line + 1);
      if (has_run_[i] != 0) ran[line] = true;
    }
  }

 private:
  [[nodiscard]] uint64_t value_of(const Preset& preset, uint32_t block, uint32_t thread) const {
    using Source = Preset::Source;
    switch (preset.source) {
      case Source::constant: return preset.value;
      case Source::local:
        return reinterpret_cast<uint64_t>(&storage_.local[thread * local_chunks_]) + preset.value;
      case Source::dynamic_shared: return program_.dynamic_shared;
      case Source::thread: return thread;
      case Source::lane: return thread % 32;
      case Source::lanes_below: return (1U << thread % 32) - 1;
      case Source::block: return block;
      case Source::threads: return launch_.threads;
      case Source::blocks: return launch_.blocks;
      case Source::shared_bytes: return model_.shared_bytes - 1024;
    }
    return 0;
  }

  void start(uint32_t block, const tcgen05_model::Settings& settings) {
    std::memset(static_cast<void*>(&model_), 0, sizeof(tcgen05_model::Control));
    tcgen05_model::start(model_, settings, block, warps_.size());
    model_.shared = storage_.shared;
    model_.shared_bytes = program_.dynamic_shared + launch_.shared_bytes;
    std::memset(storage_.shared, 0xFF, model_.shared_bytes);
    for (uint32_t index = 0; index < warps_.size(); ++index) {
      Warp& warp = warps_[index] = {};
      warp.registers = &storage_.registers[size_t{index} * program_.registers];
      warp.paths = {{0, kAllLanes}};
      warp.is_loading.resize(program_.registers);
      for (const Preset& preset : program_.presets)
        if (block == 0 || preset.source == Preset::Source::block)
          for (uint32_t lane = 0; lane < 32; ++lane)
            warp.registers[preset.to][lane] = value_of(preset, block, 32 * index + lane);
      // Mostly, a group of four warps has one role, and falls behind as one.
      const bool follows = index % 4 != 0 && draw(model_, 4) != 0;
      warp.priority = follows ? warps_[index - 1].priority : new_priority();
    }
    lowest_ = 1U << 31;
  }

  uint32_t new_priority() { return (1U << 31) + draw(model_, 1024); }

  [[nodiscard]] bool can_run(const Path& path) const {
    return path.state == State::ready ||
           (path.state == State::waiting && path.events != model_.events);
  }

  Warp* next_warp() {
    Warp* best = nullptr;
    for (Warp& warp : warps_)
      if ((best == nullptr || warp.priority > best->priority) &&
          std::ranges::any_of(warp.paths, [&](const Path& path) { return can_run(path); }))
        best = &warp;
    return best;
  }

  // Joins paths that have met. The one that is furthest behind runs, so that more meet.
  Path* next_path(Warp& warp) {
    std::vector<Path>& paths = warp.paths;
    for (size_t i = paths.size(); i-- > 1;)
      for (size_t j = 0; j < i; ++j) {
        if (paths[i].next != paths[j].next || paths[i].depth != paths[j].depth) continue;
        paths[j] = {paths[j].next, paths[j].lanes | paths[i].lanes, paths[j].depth};
        paths.erase(paths.begin() + static_cast<ptrdiff_t>(i));
        break;
      }
    Path* best = nullptr;
    for (Path& path : paths)
      if (can_run(path) && (best == nullptr ||
                            std::pair(best->depth, path.next) < std::pair(path.depth, best->next)))
        best = &path;
    return best;
  }

  // Returns how many instructions ran.
  uint32_t run_slice(Warp& warp) {
    machine_.warp = &warp;
    machine_.registers = warp.registers;
    model_.warp = &warp - warps_.data();
    uint32_t count = 0;
    for (Path* path = nullptr; !model_.failed() && (path = next_path(warp)) != nullptr;) {
      try {
        step(warp, *path);
      } catch (const Error& error) {
        fail(model_, error.what());
      }
      if (++count == kSlice || machine_.then == Then::yield) {
        warp.priority = --lowest_;
        break;
      }
      if (machine_.then != Then::share_time) continue;
      let_time_pass(model_);
      if (model_.settings.mode == Mode::random && draw(model_, 8) == 0)
        warp.priority = new_priority();
      break;
    }
    return count;
  }

  // Whether all lanes that the instruction needs have come.
  bool gather(Warp& warp, Path& path, const Instruction& instruction) {
    uint32_t needed = instruction.gathers == Gathers::warp ? kAllLanes : 0;
    if (needed == 0)
      machine_.each([&](uint32_t lane) { needed |= machine_[instruction.members][lane]; });
    needed &= warp.live;
    if ((needed & ~machine_.active) == 0) return true;
    if ((needed & path.lanes & ~machine_.active) != 0)
      throw Error("only some of the lanes that it needs run it");
    path.state = State::gathering;
    if (instruction.gathers != Gathers::members_anywhere) return false;
    const auto is_member = [&](const Path& other) {
      return other.state == State::gathering && (other.lanes & needed) != 0 &&
             program_.code[other.next].gathers == Gathers::members_anywhere;
    };
    uint32_t there = 0;
    for (const Path& other : warp.paths) there |= is_member(other) ? other.lanes : 0;
    if ((needed & ~there) != 0) return false;
    for (Path& other : warp.paths)
      if (is_member(other)) other = {other.next + 1, other.lanes, other.depth};
    return false;
  }

  // A mov only hands on what is still to come, as ptxas takes such moves out.
  static void check_loaded(Warp& warp, const Instruction& instruction) {
    const auto& named = instruction.named;
    if (std::none_of(named.begin() + instruction.moved_to, named.end(),
                     [&](Register each) { return warp.is_loading[each]; }))
      return;
    if (instruction.moved_to == 0)
      throw Error("it uses a tcgen05.ld's register. Missing: a tcgen05.wait::ld");
    for (uint32_t i = 0; i < instruction.moved_to; ++i) warp.is_loading[named[i]] = true;
  }

  void step(Warp& warp, Path& path) {
    const Instruction& instruction = program_.code[path.next];
    model_.line = instruction.line;
    machine_.then = Then::go_on;
    machine_.place = path.next;
    machine_.active = path.lanes;
    machine_.is_dropped = is_dropped_[path.next] != 0;
    path.state = State::ready;
    if (instruction.guard != kSink) {
      uint32_t holds = 0;
      for (uint32_t lane = 0; lane < 32; ++lane)
        holds |= (machine_[instruction.guard][lane] & 1) << lane;
      machine_.active &= instruction.guard_is_negated ? ~holds : holds;
    }
    if (machine_.active != 0) {
      if (instruction.gathers != Gathers::none && !gather(warp, path, instruction)) return;
      if (warp.loads) check_loaded(warp, instruction);
      has_run_[path.next] = 1;
      instruction.run(machine_);
    }
    if (machine_.then == Then::wait) {
      path.state = State::waiting;
      path.events = model_.events;
      return;
    }
    ++path.next;
    if (machine_.then == Then::branch) take_branches(warp, path);
  }

  void take_branches(Warp& warp, Path& path) {
    const uint32_t depth = path.depth;
    path.lanes &= ~machine_.active;
    if (path.lanes == 0) warp.paths.erase(warp.paths.begin() + (&path - warp.paths.data()));
    for (const Path& taken : machine_.branches)
      warp.paths.push_back({taken.next, taken.lanes, depth + taken.depth});
    if (machine_.branches.empty()) {
      warp.live &= ~machine_.active;
      for (Path& other : warp.paths) other.state = State::ready;
      if (warp.live == 0) exit_warp(model_);
    }
    machine_.branches.clear();
  }

  const Program& program_;
  const Launch& launch_;
  Storage& storage_;
  Model& model_;
  Machine machine_;
  std::vector<Warp> warps_;
  size_t local_chunks_;
  std::vector<uint8_t> has_run_, is_dropped_;
  uint32_t lowest_ = 0;
};

}  // namespace

uint32_t Machine::uniform(Register index) const {
  const uint32_t first = registers[index][std::countr_zero(active)];
  each([&](uint32_t lane) {
    if (static_cast<uint32_t>(registers[index][lane]) != first)
      throw Error("the lanes give different operands");
  });
  return first;
}

void Machine::branch(uint32_t lanes, uint32_t to, int deeper) {
  then = Then::branch;
  if (!branches.empty() && branches.back().next == to)
    branches.back().lanes |= lanes;
  else
    branches.push_back({to, lanes, static_cast<uint32_t>(deeper)});
}

void run(const Program& program, const Launch& launch, const tcgen05_model::Settings& settings) {
  static const auto storage = std::make_unique<Storage>();
  if (launch.blocks == 0 || launch.threads == 0 || launch.threads % 32 != 0 ||
      launch.threads > program.most_threads ||
      program.dynamic_shared + launch.shared_bytes > tcgen05_model::kSharedBytes)
    throw Error(
        "a launch needs whole warps, within the kernel's limit and the chip's shared memory");
  Scheduler scheduler(program, launch, *storage);
  for (uint32_t block = 0; block < launch.blocks; ++block) scheduler.run_block(block, settings);
  if (launch.ran != nullptr) scheduler.note_lines(*launch.ran);
}

}  // namespace interpreter
