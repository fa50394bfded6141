// What the host hands to the attention kernels.
#pragma once

#include "core/schedule/schedule.hpp"
#include "core/scores.hpp"

namespace rapt::cuda {

// One byte for each tile of the mask, written by the scan kernel. Broadcast axes have stride 0.
struct MaskSummary {
  static constexpr uint8_t kShows = 1;   // some key is visible
  static constexpr uint8_t kAlters = 2;  // some score is changed or hidden

  uint8_t* kinds = nullptr;
  int64_t sequence_stride = 0;
  int64_t head_group_stride = 0;
  int64_t query_tile_stride = 0;
  int32_t key_tile_stride = 0;
};

// The partial results of split rows. A slot has a SoftmaxState and an unnormalised O accumulator,
// in float32, or in float64 for float64 inputs.
struct Partials {
  void* states = nullptr;
  void* o_accum = nullptr;
};

using CounterWord = unsigned long long;  // the type that atomics take

// Counters in workspace that nobody has cleared. See scheduler/counter.cuh.
struct Counters {
  CounterWord* words = nullptr;
  uint64_t zero = 0;
};

// The planned schedule. With equal lengths its runs come from the host. Otherwise the planning
// kernel writes a run for each sequence, and after them one whose `before` holds the totals.
struct Schedule {
  core::UniformRuns uniform;
  core::Counts uniform_total;
  core::Run* runs = nullptr;
  int32_t run_count = 0;
  // With a page table, a word for each sequence. Each byte stands for an eighth of the sequence's
  // entries, and the planning kernel sets it if one of those is bad.
  uint64_t* bad_pages = nullptr;

  RAPT_SHARED uint64_t bad_pages_of(const core::Sequence& sequence) const {
    return bad_pages != nullptr ? bad_pages[sequence.index] : 0;
  }
  RAPT_SHARED int64_t total(int64_t core::Counts::*counter) const {
    return runs != nullptr ? runs[run_count].before.*counter : uniform_total.*counter;
  }
  RAPT_SHARED const core::Run& run_of(int64_t core::Counts::*counter, int64_t index) const {
    if (runs != nullptr) return core::find_run(runs, run_count, counter, index);
    return index < uniform.last_wave.before.*counter ? uniform.full_waves : uniform.last_wave;
  }
};

struct Job {
  core::Problem problem;
  core::Tiling tiling;
  Schedule schedule;
  MaskSummary summary;
  Partials partials;
  Counters counters;
  float scale = 0;       // of a dot product, into softcap's tanh if there is one
  float scale_log2 = 0;  // of a dot product, into exp2
  float softcap = 0;
  int32_t heads_reciprocal = 0;  // row * this >> 16 = row / tiling.heads
  int32_t run_keys = 0;         // a power of 2; aligned runs of so many keys have a constant stride
  bool normalize_only = false;  // out is aligned, and core::kNormalizeOnly serves the problem
  bool aligned_out = false;     // rows of out are contiguous and start on 16 bytes
  bool out_is_half4 = false;    // and they are whole vectors of four 16-bit elements
  bool native_mask = false;     // the mask is boolean, or of the kernel's 16-bit type
  bool aligned_mask = false;    // the mask is native, and its rows are contiguous pairs
  bool lists_tiles = false;     // there are key lists, whose entries name whole key tiles
  bool scattered = false;       // there are key lists, and a key tile holds keys from anywhere

  RAPT_SHARED int64_t work_tiles() const { return schedule.total(&core::Counts::work_tiles); }

  template <class Index = int64_t>
  RAPT_SHARED core::WorkTile work_tile(int64_t index) const {
    const core::Run& run = schedule.run_of(&core::Counts::work_tiles, index);
    const uint64_t bad_pages = schedule.bad_pages_of(run.sequence);
    core::WorkTile found = core::find_work<Index>(problem, tiling, run, index);
    if (bad_pages != 0) found.sequence.poison = NAN;
    return found;
  }
};

// The tiling with its key count as a constant, which turns divisions into shifts.
template <int Keys, bool MayList = false>
RAPT_SHARED core::Tiling tiling_with(const Job& job) {
  return {job.tiling.heads, job.tiling.tokens, Keys, job.tiling.head_groups,
          MayList ? job.tiling.listed_keys : core::kNoKey};
}

// The combine works on vectors of four columns, to which a slot is padded. A row always has one,
// whose thread writes the LSE.
RAPT_SHARED int32_t vecs_in_row(const Job& job) {
  return core::greater((job.problem.v_dim + 3) / 4, 1);
}

// A row of a work tile. One that does not exist lies past the tile's queries.
struct Row {
  int32_t head = 0;
  int32_t query = 0;
  bool exists = false;
};

RAPT_SHARED int32_t token_of_row(const Job& job, int32_t row) {
  return row * job.heads_reciprocal >> 16;
}

RAPT_SHARED Row find_row(const Job& job, const core::WorkTile& work, int32_t row) {
  const int32_t token = token_of_row(job, row);
  const bool exists = token < work.queries.end - work.queries.begin;
  return {work.first_head + row - token * job.tiling.heads,
          work.queries.begin + (exists ? token : 0), exists};
}

// The work tile's queries that may see keys, which leaves out padding.
RAPT_SHARED core::Range live_queries(const core::WorkTile& work) {
  return {work.queries.begin, core::lesser(work.queries.end, work.sequence.queries)};
}

}  // namespace rapt::cuda
