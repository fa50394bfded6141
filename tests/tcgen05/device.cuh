// The model under a kernel that runs on an H100, whose wrappers call these functions in place of
// the instructions. Each block's model lies in global memory, behind a lock. Of the lanes that call
// together, the first runs the model, and the others its jobs. After a fault, threads exit.
#pragma once

#include <cuda_runtime.h>

#include <vector>

#include "tcgen05/model/model.hpp"

namespace tcgen05_model {
namespace detail {

inline constexpr uint32_t kWholeWarp = ~0U;
// A waiter sleeps this often with no event before it completes operations though some warp may
// still run, and after that many such rounds it reports a deadlock: some seconds.
inline constexpr uint32_t kQuietPolls = 4096, kQuietRounds = 2048;

struct Block {
  alignas(128) int lock;
  alignas(128) uint32_t team;  // the lanes that hold the lock
  Job job;
  uint32_t exited[kWarps];         // a bit for each lane
  uint32_t given[32 * kWarps][2];  // each thread's address and size
  Model model;
};

static __device__ Block* all_blocks;

MODEL_INLINE Block& own_block() { return all_blocks[blockIdx.x]; }
MODEL_INLINE uint32_t lane() { return threadIdx.x % 32; }

template <class Value>
MODEL_INLINE Value peek(const Value& value) {
  return *static_cast<const volatile Value*>(&value);
}

MODEL_CALL void enter(Block& block, uint32_t team) {
  while (peek(block.lock) != 0 || atomicCAS(&block.lock, 0, 1) != 0) __nanosleep(100);
  __threadfence_block();
  block.team = team;
  Model& model = block.model;
  model.warp = threadIdx.x / 32;
  if (model.shared_bytes != 0) return;
  uint32_t own;
  asm("mov.u32 %0, %%total_smem_size;" : "=r"(own));
  model.shared_bytes = min(own + 1024, kSharedBytes);  // the system's kilobyte comes first
  model.shared = static_cast<uint8_t*>(__cvta_shared_to_generic(1024)) - 1024;
}

MODEL_CALL void leave(Block& block) {
  Model& model = block.model;
  const uint32_t team = block.team;
  if (team == kWholeWarp) let_time_pass(model);
  // In the random mode, a warp now and then falls behind.
  const bool dawdles = model.settings.mode == Mode::random && draw(model, 64) == 0;
  block.job.type = Job::Type::none;
  __syncwarp(team);
  __syncwarp(team);
  __threadfence_block();
  atomicExch(&block.lock, 0);
  if (dawdles) __nanosleep(100000);
}

MODEL_CALL void help(Block& block, uint32_t team) {
  const uint32_t rank = __popc(team & ((1U << lane()) - 1)) - 1;
  for (Job job{Job::Type::poison}; job.type != Job::Type::none;) {
    __syncwarp(team);
    job = block.job;
    run_items(block.model, job, rank, __popc(team) - 1);
    __syncwarp(team);
  }
}

// Runs `instruction` once for the team, and gives each lane its result.
template <class Instruction>
MODEL_INLINE bool run(uint32_t team, Instruction instruction) {
  Block& block = own_block();
  const int leader = __ffs(team) - 1;
  int result = 0;
  __syncwarp(team);
  if (lane() == leader) {
    enter(block, team);
    if (!block.model.failed()) {
      if constexpr (std::is_void_v<decltype(instruction(block.model))>)
        instruction(block.model);
      else
        result = instruction(block.model);
    }
    if (block.model.failed()) result = -1;
    leave(block);
  } else {
    help(block, team);
  }
  result = __shfl_sync(team, result, leader);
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
  Model& model = own_block().model;
  const int leader = __ffs(team) - 1;
  uint32_t events = 0, quiet = 0;
  bool is_stuck = false;
  while (!run(team, [&](Model&) {
    if (passes(model)) return true;
    quiet = events == model.events ? quiet + is_stuck : 0;
    if (is_stuck && events == model.events && end_a_wait(model) && passes(model)) return true;
    if (quiet == kQuietRounds) report_deadlock(model);
    events = model.events;
    return false;
  })) {
    if (lane() == leader) {
      // A few lanes would be slow at an mma, so they leave it to whole warps.
      const auto all_wait = [&] {
        return team == kWholeWarp && quiet == 0 && (peek(model.live) & ~peek(model.idle)) == 0;
      };
      for (uint32_t polls = 0;; ++polls) {
        is_stuck = polls == kQuietPolls || all_wait();
        if (is_stuck || peek(model.events) != events || peek(model.fault.raised) != 0) break;
        __nanosleep(300);
      }
    }
  }
}

MODEL_CALL bool meet(uint32_t id, uint32_t threads, bool blocks, bool own) {
  const bool vote = __any_sync(kWholeWarp, own);
  if (id == 0 && threads == blockDim.x) threads = 0;
  if (!run(kWholeWarp, [&](Model& model) {
        named_barrier(model, id, threads, blocks, vote);
        return has_passed(model);
      }))
    wait_until(kWholeWarp, [](Model& model) { return has_passed(model); });
  return peek(own_block().model.warps[threadIdx.x / 32].reduced);
}

MODEL_CALL void touch(Role role, uint32_t address, uint32_t bytes) {
  const uint32_t team = __activemask();
  uint32_t* given = own_block().given[threadIdx.x];
  given[0] = address;
  given[1] = bytes;
  run(team, [&](Model& model) {
    for (uint32_t left = team; left != 0; left &= left - 1) {
      const uint32_t* each = own_block().given[32 * model.warp + __ffs(left) - 1];
      touch_shared(model, role, each[0], each[1]);
    }
  });
}

struct Load {
  TensorCopy copy;
  uint32_t mbarrier;
};

static __global__ void start_blocks(Block* all, Settings settings, uint32_t warps) {
  all_blocks = all;
  start(all[blockIdx.x].model, settings, blockIdx.x, warps);
}

struct Memory {
  Block* blocks = nullptr;
  int64_t capacity = 0, in_use = 0;
};
inline Memory memory;

}  // namespace detail

MODEL_CALL void share(Model& model, const Job& job) {
  detail::Block& block = detail::own_block();
  if (model.failed()) return;
  const uint32_t team = block.team;
  if (__popc(team) == 1) return run_items(model, job, 0, 1);
  block.job = job;
  __syncwarp(team);
  __syncwarp(team);
}

// The card's own TMA copies. The kernel's mbarrier is free for that, since its state is in the
// model.
MODEL_CALL void copy_tensor(Model& model, const Operation& operation) {
  const TensorCopy& copy = operation.copy;
  asm volatile("fence.proxy.async;" ::: "memory");
  if (operation.type == Operation::Type::tma_store) {
    asm volatile(
        "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%2, %3, %4, %5}], [%1];\n"
        "cp.async.bulk.commit_group;\n"
        "cp.async.bulk.wait_group 0;" ::"l"(copy.map),
        "r"(copy.shared), "r"(copy.at[0]), "r"(copy.at[1]), "r"(copy.at[2]), "r"(copy.at[3])
        : "memory");
    return;
  }
  const uint32_t landed = model.mbarrier_addresses[operation.mbarrier];
  asm volatile(
      "mbarrier.init.shared::cta.b64 [%2], 1;\n"
      "fence.proxy.async;\n"
      "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%2], %3;\n"
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%1], [%0, {%4, %5, %6, %7}], [%2];" ::"l"(copy.map),
      "r"(copy.shared), "r"(landed), "r"(copy.bytes), "r"(copy.at[0]), "r"(copy.at[1]),
      "r"(copy.at[2]), "r"(copy.at[3])
      : "memory");
  uint32_t done = 0;
  for (uint32_t polls = 0; done == 0 && polls < 1 << 20; ++polls)
    asm volatile(
        "{.reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], 0; selp.b32 %0, 1, 0, "
        "p;}"
        : "=r"(done)
        : "r"(landed)
        : "memory");
  if (done == 0) fail(model, "a TMA load's box does not have these bytes:", copy.bytes);
  asm volatile("mbarrier.inval.shared::cta.b64 [%0];" ::"r"(landed) : "memory");
}

// One launch at a time, of a one-dimensional grid.
inline void before_launch(int64_t ctas, int threads, cudaStream_t stream) {
  using detail::Block, detail::memory;
  if (ctas > memory.capacity) {
    cudaFree(memory.blocks);
    memory = {};
    if (cudaMalloc(&memory.blocks, ctas * sizeof(Block)) != cudaSuccess) throw std::bad_alloc();
    memory.capacity = ctas;
  }
  memory.in_use = ctas;
  cudaMemset2DAsync(memory.blocks, sizeof(Block), 0,
                    sizeof(Block) - sizeof(Model) + sizeof(Control), ctas, stream);
  detail::start_blocks<<<ctas, 1, 0, stream>>>(memory.blocks, settings_from_environment(),
                                               threads / 32);
  // The kernel may start before the last one ends, and call the model before it waits for that.
  cudaStreamSynchronize(stream);
}

// Waits for the kernel. The result is the first block's fault, or empty.
inline std::string after_launch(cudaStream_t stream) {
  using detail::Block, detail::memory;
  struct Outcome {
    Fault fault;
    uint32_t live;
  };
  std::vector<Outcome> outcomes(memory.in_use);
  cudaMemcpy2DAsync(outcomes.data(), sizeof(Outcome), &memory.blocks->model.fault, sizeof(Block),
                    sizeof(Outcome), outcomes.size(), cudaMemcpyDeviceToHost, stream);
  if (const cudaError_t status = cudaStreamSynchronize(stream); status != cudaSuccess)
    return cudaGetErrorString(status);
  for (size_t block = 0; block < outcomes.size(); ++block) {
    const auto& [fault, live] = outcomes[block];
    if (fault.raised != 0 || live != 0)
      return "block " + std::to_string(block) + ", " +
             (fault.raised != 0 ? fault.text : "a thread did not call finish");
  }
  return {};
}

// These need the whole warp.

MODEL_CALL void alloc(uint32_t result, uint32_t columns) {
  detail::run_aligned(result, [&](Model& model) { return alloc(model, result, columns); });
}

MODEL_CALL void dealloc(uint32_t address, uint32_t columns) {
  detail::run_aligned(address, [&](Model& model) { return dealloc(model, address, columns); });
}

MODEL_CALL void relinquish_alloc_permit() {
  detail::run(detail::kWholeWarp, [](Model& model) { relinquish_alloc_permit(model); });
}

MODEL_CALL void ld_32x32b(uint32_t address, uint32_t* __restrict__ to, int columns) {
  detail::run_aligned(address, [&](Model& model) { return ld_32x32b(model, address, columns); });
  const uint32_t* __restrict__ from = loaded_words(detail::own_block().model, threadIdx.x, address);
#pragma unroll 16
  for (int i = 0; i < columns; ++i) to[i] = from[i];
}

MODEL_CALL void st_32x32b(uint32_t address, const uint32_t* __restrict__ from, int columns) {
  uint32_t* __restrict__ to = words_to_store(detail::own_block().model, threadIdx.x, address);
#pragma unroll 16
  for (int i = 0; i < min(columns, 128); ++i) to[i] = from[i];
  detail::run_aligned(address, [&](Model& model) {
    st_32x32b(model, address, columns);
    return true;
  });
}

MODEL_CALL void wait_ld() {
  detail::run(detail::kWholeWarp, [](Model& model) { wait_for(model, Stream::ld); });
}

MODEL_CALL void wait_st() {
  detail::run(detail::kWholeWarp, [](Model& model) { wait_for(model, Stream::st); });
}

MODEL_INLINE void bar_sync(int id, int threads) { detail::meet(id, threads, true, false); }
MODEL_INLINE void bar_arrive(int id, int threads) { detail::meet(id, threads, false, false); }
MODEL_INLINE bool bar_red_or(int id, int threads, bool own) {
  return detail::meet(id, threads, true, own);
}

// These take any lanes, but are quickest with all.

MODEL_CALL void mma(bool issues, Kind kind, uint32_t d, uint64_t a, bool a_in_tmem, uint64_t b,
                    uint32_t instruction, bool accumulate, uint32_t a_scales = 0,
                    uint32_t b_scales = 0) {
  detail::run_for_each(
      issues, MmaOperands{kind, a_in_tmem, accumulate, d, a, b, instruction, a_scales, b_scales},
      [](Model& model, uint32_t lane, const MmaOperands& given) { mma(model, lane, given); });
}

MODEL_CALL void cp_32x128b_warpx4(bool issues, uint32_t address, uint64_t source) {
  detail::run_for_each(issues, ulonglong2{address, source},
                       [](Model& model, uint32_t lane, ulonglong2 given) {
                         cp_32x128b_warpx4(model, lane, given.x, given.y);
                       });
}

MODEL_CALL void commit(bool issues, uint32_t mbarrier) {
  detail::run_for_each(issues, mbarrier, [](Model& model, uint32_t lane, uint32_t given) {
    commit(model, lane, given);
  });
}

MODEL_CALL void fence_before_thread_sync() {
  detail::run(__activemask(), [](Model& model) { fence_before_thread_sync(model); });
}

MODEL_CALL void fence_after_thread_sync() {
  detail::run(__activemask(), [](Model& model) { fence_after_thread_sync(model); });
}

MODEL_CALL void fence_proxy_async() {
  detail::run(__activemask(), [](Model& model) { fence_proxy_async(model); });
}

MODEL_CALL void fence_mbarrier_init() {
  detail::run(__activemask(), [](Model& model) { fence_mbarrier_init(model); });
}

MODEL_CALL void mbarrier_init(uint32_t mbarrier, uint32_t arrivals) {
  detail::run_for_each(true, uint2{mbarrier, arrivals}, [](Model& model, uint32_t, uint2 given) {
    mbarrier_init(model, given.x, given.y);
  });
}

// With no arrivals it is an expect_tx.
MODEL_CALL void mbarrier_arrive(bool issues, uint32_t mbarrier, uint32_t arrivals = 1,
                                uint32_t bytes = 0) {
  // The first of the lanes that arrive at one mbarrier stands for all.
  const uint32_t team = __activemask(), alike = __match_any_sync(team, issues ? mbarrier : ~0U);
  const uint3 sums{mbarrier, __reduce_add_sync(alike, arrivals), __reduce_add_sync(alike, bytes)};
  detail::run_for_each(
      issues && detail::lane() == __ffs(alike) - 1, sums,
      [](Model& model, uint32_t, uint3 given) {
        mbarrier_arrive(model, given.x, given.y, given.z);
      },
      team);
}

MODEL_CALL void mbarrier_wait(uint32_t mbarrier, uint32_t parity) {
  const uint32_t team = __activemask();
  detail::wait_until(__match_any_sync(team, uint64_t{mbarrier} << 32 | parity),
                     [&](Model& model) { return mbarrier_try_wait(model, mbarrier, parity); });
  __syncwarp(team);
}

MODEL_CALL void tma_load(bool issues, uint32_t to, const void* map, uint32_t mbarrier,
                         uint32_t box_bytes, int c0, int c1, int c2, int c3) {
  detail::run_for_each(issues, detail::Load{{map, to, box_bytes, {c0, c1, c2, c3}, 4}, mbarrier},
                       [](Model& model, uint32_t, const detail::Load& given) {
                         tma_load(model, given.copy, given.mbarrier);
                       });
}

MODEL_CALL void tma_store(bool issues, const void* map, uint32_t from, uint32_t box_bytes, int c0,
                          int c1, int c2, int c3) {
  detail::run_for_each(
      issues, TensorCopy{map, from, box_bytes, {c0, c1, c2, c3}, 4},
      [](Model& model, uint32_t, const TensorCopy& given) { tma_store(model, given); });
}

MODEL_CALL void bulk_commit_group() {
  detail::run(__activemask(), [](Model& model) { bulk_commit_group(model); });
}

MODEL_CALL void bulk_wait_group(int pending) {
  detail::run(__activemask(), [&](Model& model) { bulk_wait_group(model, pending); });
}

// The model sees an ordinary access to shared memory only if it is told.
MODEL_INLINE void wrote_shared(uint32_t address, uint32_t bytes) {
  detail::touch(Role::store, address, bytes);
}
MODEL_INLINE void read_shared(uint32_t address, uint32_t bytes) {
  detail::touch(Role::load, address, bytes);
}

// Each thread's last call.
MODEL_CALL void finish() {
  const uint32_t team = __activemask();
  detail::run(team, [&](Model& model) {
    if ((detail::own_block().exited[model.warp] |= team) == detail::kWholeWarp) exit_warp(model);
  });
}

}  // namespace tcgen05_model
