// How a GPU's threads share the model. Each block's lies in global memory, behind a lock. Of the
// lanes that call together, which are a team, the first runs it. Its jobs are bound by the latency
// of that memory, so the other lanes and all waiting warps take part in them.
#pragma once

#include "tcgen05/model/model.hpp"

namespace tcgen05_model {
namespace detail {

inline constexpr uint32_t kWholeWarp = ~0U;
// After this many polls a waiter looks whether the block has had an event, and after that many
// looks with none it reports a deadlock: about a second.
inline constexpr uint32_t kPolls = 4096, kQuietLooks = 128;

struct Block {
  alignas(128) int lock;
  int unclaimed, unfinished;   // items of the job
  alignas(128) uint32_t team;  // that holds the lock
  bool is_leaving;
  Job job;
  uint32_t exited[kWarps];  // a bit for each lane
  Model model;
};

static __device__ Block* all_blocks;

MODEL_INLINE Block& own_block() { return all_blocks[blockIdx.x]; }
MODEL_INLINE uint32_t lane() { return threadIdx.x % 32; }
MODEL_INLINE bool leads(uint32_t team) { return lane() == __ffs(team) - 1; }

template <class Value>
MODEL_INLINE Value peek(const Value& value) {
  return *static_cast<const volatile Value*>(&value);
}

// What `function` gives in the team's first lane.
template <class Function>
MODEL_INLINE int by_leader(uint32_t team, Function function) {
  return __shfl_sync(team, leads(team) ? static_cast<int>(function()) : 0, __ffs(team) - 1);
}

// Runs items of the job, until all are claimed.
MODEL_CALL void assist(Block& block, uint32_t team) {
  const int size = __popc(team), rank = __popc(team & ((1U << lane()) - 1));
  for (;;) {
    const int left = by_leader(
        team, [&] { return peek(block.unclaimed) > 0 ? atomicSub(&block.unclaimed, size) : 0; });
    if (left <= 0) return __nanosleep(20);
    __threadfence_block();
    if (const int item = max(left - size, 0) + rank; item < left)
      run_item(block.model, block.job, item);
    __threadfence_block();
    __syncwarp(team);
    if (leads(team)) atomicSub(&block.unfinished, min(left, size));
  }
}

// True in the first lane, which then has the lock. The others return once it has left.
MODEL_CALL bool enter(Block& block, uint32_t team) {
  while (
      !by_leader(team, [&] { return peek(block.lock) == 0 && atomicCAS(&block.lock, 0, 1) == 0; }))
    assist(block, team);
  if (!leads(team)) {
    for (bool is_leaving = false; !is_leaving; __syncwarp(team)) {
      __syncwarp(team);
      is_leaving = block.is_leaving;
      if (!is_leaving) assist(block, team & (team - 1));
    }
    return false;
  }
  __threadfence_block();
  block.team = team;
  block.is_leaving = false;
  Model& model = block.model;
  model.warp = threadIdx.x / 32;
  uint32_t shared_bytes;
  asm("mov.u32 %0, %%total_smem_size;" : "=r"(shared_bytes));
  model.shared_bytes = min(shared_bytes + 1024, kSharedBytes);  // the system's kilobyte comes first
  model.shared = static_cast<uint8_t*>(__cvta_shared_to_generic(1024)) - 1024;
  return true;
}

// False after a fault.
MODEL_CALL bool leave(Block& block) {
  Model& model = block.model;
  const uint32_t team = block.team;
  let_time_pass(model);
  while (model.live != 0 && (model.live & ~model.idle) == 0 && !model.failed() &&
         end_a_wait(model)) {
  }
  // In the random mode, a warp now and then falls behind.
  const bool dawdles = model.settings.mode == Mode::random && draw(model, 64) == 0;
  const bool goes_on = !model.failed();
  block.is_leaving = true;
  __syncwarp(team);
  __syncwarp(team);
  __threadfence_block();
  atomicExch(&block.lock, 0);
  if (dawdles) __nanosleep(100000);
  return goes_on;
}

// Runs `instruction` once for the team, and gives each lane its result. After a fault they exit.
template <class Instruction>
MODEL_INLINE bool run(uint32_t team, Instruction instruction) {
  Block& block = own_block();
  int result = 0;
  __syncwarp(team);
  if (enter(block, team)) {
    if (!block.model.failed()) {
      if constexpr (std::is_void_v<decltype(instruction(block.model))>)
        instruction(block.model);
      else
        result = instruction(block.model);
    }
    if (!leave(block)) result = -1;
  }
  result = __shfl_sync(team, result, __ffs(team) - 1);
  if (result < 0) asm volatile("exit;");
  return result > 0;
}

// Runs instruction(model, lane, that lane's operands) for each lane that issues.
template <class Operands, class Instruction>
MODEL_INLINE void run_for_each(bool issues, const Operands& operands, Instruction instruction,
                               uint32_t team = __activemask()) {
  for (uint32_t left = __ballot_sync(team, issues); left != 0; left &= left - 1) {
    const int from = __ffs(left) - 1;
    uint32_t words[sizeof operands / 4];
    memcpy(words, &operands, sizeof words);
    for (uint32_t& word : words) word = __shfl_sync(team, word, from);
    Operands given;
    memcpy(&given, words, sizeof words);
    run(team, [&](Model& model) { instruction(model, from, given); });
  }
}

// For an instruction that all lanes of a warp must give the same address.
template <class Instruction>
MODEL_INLINE bool run_aligned(uint32_t address, Instruction instruction) {
  const bool is_uniform = __match_any_sync(kWholeWarp, address) == kWholeWarp;
  return run(kWholeWarp, [&](Model& model) {
    return is_uniform ? instruction(model) : fail(model, "the lanes give different operands");
  });
}

template <class Test>
MODEL_INLINE void wait_until(uint32_t team, Test passes) {
  Block& block = own_block();
  const Warp& self = block.model.warps[threadIdx.x / 32];
  uint32_t wakes = 0, events = 0, quiet_looks = 0, polls = 0;
  const auto look = [&](Model& model) {
    if (passes(model)) return true;
    wakes = self.wakes;
    // The model may take a warp to be busy that is in a wait of its own.
    quiet_looks =
        polls == kPolls && events == model.events && !end_a_wait(model) ? quiet_looks + 1 : 0;
    if (quiet_looks == kQuietLooks) report_deadlock(model);
    events = model.events;
    return false;
  };
  const auto is_woken = [&] { return (peek(self.wakes) ^ wakes) | peek(block.model.fault.raised); };
  while (!run(team, look))
    for (polls = 0; polls < kPolls && !by_leader(team, is_woken); ++polls) assist(block, team);
}

}  // namespace detail

MODEL_CALL void share(Model& model, const Job& job) {
  detail::Block& block = detail::own_block();
  if (model.failed()) return;
  const uint32_t team = block.team;
  block.job = job;
  atomicExch(&block.unfinished, job.items);
  __threadfence_block();
  atomicExch(&block.unclaimed, job.items);
  if (__popc(team) == 1) detail::assist(block, team);
  __syncwarp(team);
  __syncwarp(team);
  while (detail::peek(block.unfinished) != 0) __nanosleep(20);
  __threadfence_block();
}

}  // namespace tcgen05_model
