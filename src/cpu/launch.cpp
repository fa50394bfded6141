#include "cpu/launch.hpp"

#include <cstdlib>
#include <memory>
#include <new>
#include <utility>

#include "core/ops/quantize_results.hpp"
#include "core/per_thread.hpp"
#include "core/unowned_rows.hpp"
#include "cpu/threads/pool.hpp"

namespace rapt::cpu {
namespace {

constexpr size_t kPageBytes = 4096;

// Fresh pages cost more than a small call, so a calling thread keeps this much between calls.
constexpr size_t kMostKeptBytes = size_t{64} << 20;

// Values that a worker must have to combine before it is worth waking.
constexpr int64_t kCombinedPerWorker = 1 << 16;

struct Free {
  void operator()(std::byte* data) const { std::free(data); }
};
using Pointer = std::unique_ptr<std::byte, Free>;

struct Block {
  Pointer data;
  size_t bytes = 0;
};

const core::PerThread<Block> kept_blocks;

// The calling thread's memory, on loan: a host's pool may start another call on this thread.
class Memory {
 public:
  explicit Memory(size_t bytes) : kept_(kept_blocks.get()), block_(std::exchange(kept_, {})) {
    if (block_.bytes >= bytes) return;
    block_ = {};
    bytes = core::round_up(bytes, kPageBytes);
    block_ = {Pointer(static_cast<std::byte*>(std::aligned_alloc(kPageBytes, bytes))), bytes};
    if (!block_.data) throw std::bad_alloc();
  }
  ~Memory() {
    if (block_.bytes <= kMostKeptBytes) kept_ = std::move(block_);
  }
  Memory(const Memory&) = delete;
  Memory& operator=(const Memory&) = delete;

  [[nodiscard]] std::byte* data() const { return block_.data.get(); }

 private:
  Block& kept_;
  Block block_;
};

void fill_row(const core::Problem& problem, int64_t row) {
  if (!core::is_quantized(problem.out)) return core::fill_row(problem, row, 0, 1);
  for (int32_t head = 0; problem.fills_out && head < problem.q_heads; ++head)
    core::clear_row(problem.out, head, row, problem.v_dim);
  core::fill_lse_row(problem, row, 0, 1);
}

void fill_unowned_rows(const core::Problem& problem) {
  const auto fill = [&](core::RowGap gap) {
    for (int64_t row = gap.begin; row < gap.end; ++row) fill_row(problem, row);
  };
  fill(core::leading_gap(problem));
  core::TokensBefore before;
  for (int32_t index = 0; index < problem.batch; ++index) {
    fill(core::gap_after(problem, index, before));
    before = core::step_past(problem, index, before);
  }
}

void run(Plan plan, const Routines& routines, const core::HostThreads& host) {
  const core::Problem& problem = *plan.job.problem;
  const size_t scratch_bytes = core::round_up(routines.scratch_bytes(plan.job), kPageBytes);
  const size_t all_scratch = scratch_bytes * static_cast<size_t>(plan.workers);
  size_t partial_bytes = 0;
  if (__builtin_mul_overflow(routines.partial_bytes(problem), plan.totals.partials,
                             &partial_bytes) ||
      partial_bytes > SIZE_MAX / 2)
    throw std::bad_alloc();
  const Memory memory(all_scratch + partial_bytes);
  plan.job.partials = memory.data() + all_scratch;

  const int64_t turns = core::ceil_div(plan.tasks(), plan.tasks_per_turn);
  parallel_for(host, plan.workers, turns, [&](int64_t turn, int worker) {
    const int64_t end = core::lesser((turn + 1) * plan.tasks_per_turn, plan.tasks());
    for (int64_t task = turn * plan.tasks_per_turn; task < end; ++task)
      routines.attend(plan.job, plan.work(task),
                      memory.data() + scratch_bytes * static_cast<size_t>(worker));
  });
  if (plan.totals.split_rows == 0) return;
  const auto combiners = static_cast<int>(core::clamp<int64_t>(
      plan.totals.partials * problem.v_dim / kCombinedPerWorker, 1, plan.workers));
  parallel_for(host, combiners, plan.totals.split_rows,
               [&](int64_t row, int) { routines.combine(plan.job, plan.split_row(row)); });
}

}  // namespace

void launch(const core::Problem& problem, const Routines& routines, Phase phase,
            const core::HostThreads& host) {
  try {
    run(make_plan(problem, routines, phase, available_threads(host)), routines, host);
  } catch (const std::bad_alloc&) {
    throw core::Error(core::Fault::out_of_memory,
                      problem.num_splits > 1
                          ? "no memory for the partial results; a lower num_splits needs less"
                          : "no memory for the CPU kernel's scratch space");
  }
  if (problem.fills_unowned_rows()) fill_unowned_rows(problem);
}

}  // namespace rapt::cpu
