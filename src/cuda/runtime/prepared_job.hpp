// A job with its workspace laid out, and the small kernels that run around an attention kernel.
#pragma once

#include "cuda/job.hpp"
#include "cuda/runtime/alignment.hpp"
#include "cuda/runtime/launch.hpp"

namespace rapt::cuda {

// Hands out the workspace piece by piece. With a null base it only measures.
class Arena {
 public:
  explicit Arena(void* base) : base_(reinterpret_cast<uintptr_t>(base)) {}

  // Never null, so that a job reads the same while it is measured.
  template <class T>
  T* take(int64_t count) {
    const uintptr_t address = (base_ != 0 ? base_ : core::kWorkspaceAlignment) + used_;
    used_ += core::round_up(static_cast<size_t>(count) * sizeof(T), core::kWorkspaceAlignment);
    return reinterpret_cast<T*>(address);  // NOLINT(performance-no-int-to-ptr)
  }

  [[nodiscard]] size_t used() const { return used_; }

 private:
  uintptr_t base_;
  size_t used_ = 0;
};

// How many entries the mask's summary has along each axis.
struct SummaryShape {
  int64_t sequences = 0;
  int64_t head_groups = 0;
  int64_t query_tiles = 0;
  int64_t key_tiles = 0;

  [[nodiscard]] RAPT_SHARED int64_t tiles() const {
    return sequences * head_groups * query_tiles * key_tiles;
  }
};

// What the planning kernel knows of a sequence before it has put them in order.
struct PlanEntry {
  core::Run run;
  core::Load load;
};

inline constexpr int kPlanThreads = 256;  // a larger batch keeps its entries in the workspace

struct PlanSettings {
  core::Machine machine;
  int64_t partial_slots = 0;
  PlanEntry* entries = nullptr;

  // These are for a kernel that plans for itself.
  int32_t most_splits = 1;
  float cached_keys = 0;  // of one KV head, in the machine's cache_bytes
  // How many steps it takes to read a key tile that no other query tile reads. Above 1, such
  // sequences are memory-bound.
  int32_t reading_steps = 1;
};

// For an attention kernel whose CTAs each plan a batch of up to `most_sequences` themselves. They
// then also check the page table, and fill the rows of no sequence.
struct OwnPlanning {
  int32_t most_sequences = 0;
  int32_t reading_steps = 1;
};

void launch_mask_scan(const Job& job, const SummaryShape& shape, const core::Launch& launch);
void launch_plan(const Job& job, const PlanSettings& settings, const core::Launch& launch);
void launch_combine(const Job& job, int64_t most_rows, int likely_splits,
                    const core::Launch& launch);

class PreparedJob {
 public:
  PreparedJob(const core::Problem& problem, const core::Tiling& tiling, void* workspace);

  // Gives the job a planned schedule for `workers` CTAs at a time, and room for its partial
  // results.
  void schedule(const core::Device& device, int workers, const OwnPlanning& own = {});
  void reserve_partials(int64_t slots);
  void reserve_counters(int count);

  // An upper bound, if the lengths are valid.
  [[nodiscard]] int64_t most_work_tiles() const { return most_work_tiles_; }

  // Null unless the attention kernel has to plan.
  [[nodiscard]] const PlanSettings* own_plan() const { return plans_itself_ ? &plan_ : nullptr; }

  // A grid with a CTA for each work tile.
  [[nodiscard]] Grid grid(int threads, int shared_bytes) const {
    return {core::lesser<int64_t>(most_work_tiles_, 1 << 20), threads, shared_bytes};
  }

  template <class LaunchAttention>
  void run(const core::Launch& launch, LaunchAttention launch_attention) const {
    if (summary_.tiles() > 0) launch_mask_scan(job, summary_, launch);
    if (job.schedule.runs != nullptr && !plans_itself_) launch_plan(job, plan_, launch);
    launch_attention();
    if (most_split_rows_ > 0) launch_combine(job, most_split_rows_, likely_splits_, launch);
  }

  Job job;
  Arena arena;

 private:
  void reserve_summary();

  SummaryShape summary_;
  PlanSettings plan_;
  bool plans_itself_ = false;
  int64_t most_work_tiles_ = 0;
  int64_t most_split_rows_ = 0;
  int likely_splits_ = 1;
};

}  // namespace rapt::cuda
