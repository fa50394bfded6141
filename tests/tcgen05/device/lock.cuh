// How a GPU's threads share the model. Each block's lies in global memory, behind a lock, and one
// lane runs it at a time. Its jobs are bound by the latency of that memory, so all that wait take
// part in them.
#pragma once

#include "tcgen05/model/model.hpp"

namespace tcgen05_model {
namespace detail {

inline constexpr uint32_t kWholeWarp = ~0U;
// After this many polls a waiter looks whether the block has had an event, and after that many
// looks with none it reports a deadlock.
inline constexpr uint32_t kPolls = 4096, kQuietLooks = 128;

struct Block {
  alignas(128) int lock;
  int unclaimed, unfinished;  // items of the job
  alignas(128) Job job;
  uint32_t exited[kWarps];  // a bit for each lane
  Model model;
};

static __device__ Block* all_blocks;

MODEL_INLINE Block& own_block() { return all_blocks[blockIdx.x]; }
MODEL_INLINE uint32_t lane() { return threadIdx.x % 32; }
MODEL_INLINE bool is_first(uint32_t lanes) { return lane() == __ffs(lanes) - 1; }

template <class Value>
MODEL_INLINE Value peek(const Value& value) {
  return *static_cast<const volatile Value*>(&value);
}

// A whole warp, or one lane. Nothing here synchronises a part of a warp, and nothing sleeps: with
// both, launches on Hopper now and then hung.
struct Team {
  bool is_warp;

  [[nodiscard]] MODEL_INLINE int size() const { return is_warp ? 32 : 1; }
  [[nodiscard]] MODEL_INLINE int rank() const { return is_warp ? lane() : 0; }
  [[nodiscard]] MODEL_INLINE bool any(bool own) const {
    return is_warp ? __any_sync(kWholeWarp, own) : own;
  }
  MODEL_INLINE void sync() const {
    if (is_warp) __syncwarp();
  }
};

// Calls function(team) for the warp if all its lanes are here and give the same `key`, and else for
// each lane in turn.
template <class Function>
MODEL_INLINE void as_teams(Function function, uint64_t key = 0) {
  const uint32_t here = __activemask();
  const bool is_warp = here == kWholeWarp && __match_any_sync(kWholeWarp, key) == kWholeWarp;
#pragma unroll 1
  for (uint32_t left = is_warp ? 1 : here; left != 0; left &= left - 1)
    if (is_warp || is_first(left)) function(Team{is_warp});
}

// Runs items of the job until all are claimed.
MODEL_CALL void assist(Block& block, Team team) {
  const int size = team.size(), rank = team.rank();
  for (;;) {
    int left = rank == 0 && peek(block.unclaimed) > 0 ? atomicSub(&block.unclaimed, size) : 0;
    if (team.is_warp) left = __shfl_sync(kWholeWarp, left, 0);
    if (left <= 0) return;
    __threadfence_block();
    if (const int item = max(left - size, 0) + rank; item < left)
      run_item(block.model, block.job, item);
    __threadfence_block();
    team.sync();
    if (rank == 0) atomicSub(&block.unfinished, min(left, size));
  }
}

// Assists until `holds` is true in some lane, or `polls` have passed, and returns which. After a
// fault the team exits.
template <class Condition>
MODEL_INLINE bool poll(Team team, Condition holds, uint64_t polls = ~uint64_t{0}) {
  for (Block& block = own_block(); polls > 0; --polls, assist(block, team)) {
    if (team.any(peek(block.model.fault.raised) != 0)) asm volatile("exit;");
    if (team.any(holds())) return true;
  }
  return false;
}

// Gets the lock for the lane that `runs`.
MODEL_CALL void enter(Block& block, Team team, bool runs) {
  team.sync();
  poll(team, [&] { return runs && peek(block.lock) == 0 && atomicCAS(&block.lock, 0, 1) == 0; });
  if (!runs) return;
  __threadfence_block();
  Model& model = block.model;
  model.warp = threadIdx.x / 32;
  uint32_t shared_bytes;
  asm("mov.u32 %0, %%total_smem_size;" : "=r"(shared_bytes));
  model.shared_bytes = min(shared_bytes + 1024, kSharedBytes);  // the system's kilobyte comes first
  model.shared = static_cast<uint8_t*>(__cvta_shared_to_generic(1024)) - 1024;
}

// In the random mode, a team now and then falls behind.
MODEL_CALL void leave(Block& block, Team team, bool runs) {
  Model& model = block.model;
  bool dawdles = false;
  if (runs) {
    let_time_pass(model);
    while (model.live != 0 && (model.live & ~model.idle) == 0 && !model.failed() &&
           end_a_wait(model)) {
    }
    dawdles = model.settings.mode == Mode::random && draw(model, 64) == 0;
    __threadfence_block();
    atomicExch(&block.lock, 0);
  }
  team.sync();
  if (team.any(dawdles))
    poll(
        team, [] { return false; }, 64);
}

// One lane of the team `runs` the instruction, and all get its result.
template <class Instruction>
MODEL_INLINE bool run(Team team, bool runs, Instruction instruction) {
  Block& block = own_block();
  bool result = false;
  enter(block, team, runs);
  if (runs) {
    if constexpr (std::is_void_v<decltype(instruction(block.model))>)
      instruction(block.model);
    else
      result = instruction(block.model);
  }
  leave(block, team, runs);
  return team.any(result);
}

template <class Instruction>
MODEL_INLINE bool run(Team team, Instruction instruction) {
  return run(team, team.rank() == 0, instruction);
}

// For an instruction that does the same for one lane as for many.
template <class Instruction>
MODEL_INLINE void run_for_any(Instruction instruction) {
  as_teams([&](Team team) { run(team, instruction); });
}

// Each lane that issues runs the instruction in turn.
template <class Instruction>
MODEL_INLINE void run_for_each(bool issues, Instruction instruction) {
  as_teams([&](Team team) {
    uint32_t left = team.is_warp ? __ballot_sync(kWholeWarp, issues) : uint32_t{issues} << lane();
    for (; left != 0; left &= left - 1) run(team, is_first(left), instruction);
  });
}

// For an instruction of the whole warp, whose lanes must give the same address.
template <class Instruction>
MODEL_INLINE void run_aligned(uint32_t address, Instruction instruction) {
  const bool is_uniform = __match_any_sync(kWholeWarp, address) == kWholeWarp;
  run({true}, [&](Model& model) {
    if (is_uniform)
      instruction(model);
    else
      fail(model, "the lanes give different operands");
  });
}

template <class Test>
MODEL_INLINE void wait_until(Team team, Test passes) {
  const Warp& self = own_block().model.warps[threadIdx.x / 32];
  uint32_t wakes = 0, events = 0, quiet_looks = 0;
  bool was_woken = true;
  const auto look = [&](Model& model) {
    if (passes(model)) return true;
    wakes = self.wakes;
    // The model may take a warp to be busy that is in a wait of its own.
    const bool is_quiet = !was_woken && events == model.events && !end_a_wait(model);
    quiet_looks = is_quiet ? quiet_looks + 1 : 0;
    if (quiet_looks == kQuietLooks) report_deadlock(model);
    events = model.events;
    return false;
  };
  while (!run(team, look))
    was_woken = poll(
        team, [&] { return team.rank() == 0 && peek(self.wakes) != wakes; }, kPolls);
}

}  // namespace detail

MODEL_CALL void share(Model& model, const Job& job) {
  detail::Block& block = detail::own_block();
  if (model.failed()) return;
  block.job = job;
  atomicExch(&block.unfinished, job.items);
  __threadfence_block();
  atomicExch(&block.unclaimed, job.items);
  while (detail::peek(block.unfinished) != 0) detail::assist(block, {false});
  __threadfence_block();
}

}  // namespace tcgen05_model
