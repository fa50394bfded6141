// Runs a Program's blocks one after another, a warp at a time, over the model.
#pragma once

#include <array>
#include <span>

#include "tcgen05/interpreter/program.hpp"

namespace tcgen05_model {
struct Model;
struct Settings;
}  // namespace tcgen05_model

namespace interpreter {

using Lanes = std::array<uint64_t, 32>;
inline constexpr uint32_t kAllLanes = ~0U;

// Lanes of a warp that run together.
struct Path {
  enum class State : uint8_t { ready, gathering, waiting };
  uint32_t next = 0, lanes = 0, depth = 0;
  State state = State::ready;
  uint32_t events = 0;  // the model's, when it began to wait
};

struct Warp {
  Lanes* registers = nullptr;
  std::vector<Path> paths;
  uint32_t live = kAllLanes, priority = 0;
  bool is_at_barrier = false;
  bool times_out = false;        // its next try_wait returns though it fails
  std::vector<bool> is_loading;  // for each register: a tcgen05.ld has not been waited for
  bool loads = false;
};

struct Machine {
  const Program& program;
  tcgen05_model::Model& model;
  uint8_t* parameters;

  // Of the instruction in hand
  Warp* warp = nullptr;
  Lanes* registers = nullptr;
  uint32_t place = 0, active = 0;
  bool is_dropped = false;  // a test has taken it out, so a wait passes at once

  // What it asks of the scheduler
  enum class Then : uint8_t { go_on, share_time, yield, wait, branch } then = Then::go_on;
  std::vector<Path> branches = {};  // where the active lanes go. `depth` is a change.

  Lanes& operator[](Register index) const { return registers[index]; }

  template <class Function>
  void each(Function function) const {
    for (uint32_t lane = 0, lanes = active; lanes != 0; ++lane, lanes >>= 1)
      if ((lanes & 1) != 0) function(lane);
  }

  // A value that all active lanes must share.
  [[nodiscard]] uint32_t uniform(Register index) const;
  [[nodiscard]] uint32_t address_32(const Argument& argument, uint32_t lane) const {
    return registers[argument.registers[0]][lane] + argument.offset;
  }

  void branch(uint32_t lanes, uint32_t to, int deeper = 0);
};

struct Launch {
  uint32_t blocks, threads, shared_bytes;
  void* const* arguments;
  std::span<const uint32_t> dropped_lines;
  std::vector<bool>* ran = nullptr;  // gets true for each line that runs
};

// Throws the first fault.
void run(const Program& program, const Launch& launch, const tcgen05_model::Settings& settings);

}  // namespace interpreter
