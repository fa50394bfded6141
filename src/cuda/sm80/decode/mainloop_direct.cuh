// Decode's direct main loop. Each warp takes its own steps of direct_step.cuh, with no shared
// memory and no barrier. The first 16 lanes find the step's rows in k, and the others in v.
#pragma once

#include "cuda/sm80/decode/direct_step.cuh"
#include "cuda/sm80/decode/step_softmax.cuh"

namespace rapt::cuda::decode {

template <class Variant, int Warps = kWarps>
class DirectMainloop {
 public:
  using V = Variant;
  static constexpr int kKeys = 16 * Warps;
  // Narrow rows need a third CTA on the multiprocessor to keep enough bytes in flight.
  static constexpr int kResidentCtas = V::kVDim <= 64 ? 3 : 2;
  static constexpr int kSplitCost = 2;
  static constexpr int kStageBytes = 0;
  static constexpr bool kChecksPages = true;  // those that it reads
  // Its loads can run on into the CTA's next split while one is reduced.
  static constexpr bool kRunsOn = Warps == kWarps;

  RAPT_DEVICE DirectMainloop(const DecodeJob& decode, const core::WorkTile& work, char* memory)
      : DirectMainloop(decode.job, work, memory) {}

  RAPT_DEVICE DirectMainloop(const Job& job, const core::WorkTile& work, char*)
      : job_(job),
        work_(work),
        finder_(job.problem, work),
        first_row_(lane_id() < 16 ? finder_.first_row<2>(job.problem.k, work)
                                  : finder_.first_row<2>(job.problem.v, work)) {}

  RAPT_DEVICE void start() { start(work_.key_tiles.end); }

  // Issues the first loads. Each run() then takes the key tiles that `work` has, up to `end_tile`.
  RAPT_DEVICE void start(uint32_t end_tile) {
    steps_.start(work_, end_tile);
    if (steps_.left == 0) return;
    finder_.look_up(steps_.key);
    const char* row = row_at(finder_.take());
    const Rows<4> values = value_rows(row);
    load_keys(row);
    load_values(values);
    finder_.look_up(steps_.key + kKeys);
    load_queries();
  }

  // A range of two steps would otherwise wait for the memory in both. In a long one, prefetching
  // only takes bandwidth away.
  RAPT_DEVICE void prefetch_if_short() const {
    if (finder_.paged() || steps_.left != 2) return;
    const char* row = row_at({0, finder_.own_key(steps_.key + kKeys)});
    const int bytes = 2 * (lane_id() < 16 ? job_.problem.qk_dim : job_.problem.v_dim);
#pragma unroll
    for (int byte = 0; byte < 2 * V::kQkDim; byte += 128)
      ptx::prefetch_to_l2(row + byte, byte < bytes);
  }

  RAPT_DEVICE void abandon() {}

  RAPT_DEVICE void run() { run(work_); }

  // `edges` is the work tile, or a copy that is cheaper to hold, for the steps that need its edges.
  RAPT_DEVICE void run(const core::WorkTile& edges) {
    clear(step_.o_accum);
    softmax_ = {};
    if (steps_.left == 0) return;
    const int own = work_.key_tiles.end - static_cast<int>(steps_.key / kKeys);
    const int later = kRunsOn ? warp_uniform(max(steps_.left - own, 0)) : 0;
    const core::Range interior = work_.sequence.seen_by_all(live_queries(work_));
#pragma unroll 1
    for (bool first = true; steps_.left > later; first = false) {
      // Find the next step's rows. The wait for the page table must not move into a branch, where
      // it would not count.
      const int first_key = steps_.take();
      const char* next = row_at(finder_.take());
      asm volatile("" : "+l"(next));

      // S = QK.
      float scores[8] = {};
      step_.multiply_keys(scores);
      if (steps_.left > 0) load_keys(next);
      finder_.look_up(steps_.key + kKeys);

      // Scale, hide what is not visible, and take the online softmax.
#pragma unroll
      for (float& score : scores) score *= job_.scale;
      const bool edge = first_key < interior.begin || first_key > interior.end - 16;
      make_scores<false>(scores, job_, edges, 0, first_key, {edge, false},
                         TileFromWork<V::kElement>{job_, edges, first_key});
      take_softmax<V::kElement, 2>(softmax_, scores, step_.o_accum, first);

      // O += PV.
      step_.multiply_values(scores);
      if (steps_.left > 0) load_values(value_rows(next));
    }
  }

  RAPT_DEVICE core::SoftmaxState<float> state(int r) const {
    return finder_.checked(softmax_.state(r));
  }

  RAPT_DEVICE void write_o_accum(int r, float* row) const { step_.write_o_accum(r, row); }

 private:
  using Step = DirectStep<V>;

  template <int Count>
  struct Rows {
    const char* of[Count];
  };

  // The strides are chosen again in each step, to hold no registers.
  RAPT_DEVICE const char* row_at(FoundKey place) const {
    const core::View &k = job_.problem.k, &v = job_.problem.v;
    const bool in_k = hint::no_hoist_thread() % 32 < 16;
    const auto token_stride = static_cast<uint32_t>(in_k ? k.token_stride : v.token_stride);
    return hint::mad_wide(first_row_ + place.page * ((in_k ? k.outer_stride : v.outer_stride) * 2),
                          place.token, token_stride * 2);
  }

  // The rows that lanes finder(n, lane) have found. No load may come between two of these in the
  // same branch: ptxas would copy its result, and so wait for it.
  template <int Count, class Finder>
  static RAPT_DEVICE Rows<Count> shuffled(const char* found, Finder finder) {
    const uint32_t lane = hint::no_hoist_thread() % 32;
    Rows<Count> rows;
#pragma unroll
    for (int n = 0; n < Count; ++n)
      rows.of[n] = reinterpret_cast<const char*>(
          __shfl_sync(kWholeWarp, reinterpret_cast<uintptr_t>(found), finder(n, lane)));
    return rows;
  }

  static RAPT_DEVICE Rows<4> value_rows(const char* found) {
    return shuffled<4>(found, [](int n, uint32_t lane) { return 16 + scored_key(n, lane); });
  }

  RAPT_DEVICE void load_keys(const char* found) {
    const Rows<2> rows = shuffled<2>(found, [](int r, uint32_t lane) { return lane / 4 + 8 * r; });
    // With predicates that both rows share, ptxas would mix their loads.
#pragma unroll
    for (int r = 0; r < 2; ++r)
      step_.load_key(r, rows.of[r] + 2 * Step::key_column(),
                     job_.problem.qk_dim - hint::no_hoist_thread() % 4 * 8);
  }

  RAPT_DEVICE void load_values(Rows<4> rows) {
#pragma unroll
    for (int key = 0; key < 4; ++key)
      step_.load_value(key, rows.of[key] + 2 * Step::value_column(),
                       job_.problem.v_dim - Step::value_column());
  }

  RAPT_DEVICE void load_queries() {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      if (r == 1 && has_few_rows(job_, work_, 0)) break;
      const QueryPlace place(job_, work_, 0, r);
      step_.load_query(r, row_address(job_.problem.q, place.offset + Step::key_column()),
                       place.columns - Step::key_column());
    }
  }

  const Job& job_;
  const core::WorkTile& work_;
  KeyFinder finder_;
  const char* const first_row_;
  WarpSteps<kKeys> steps_;
  Step step_;
  Softmax<true> softmax_;
};

}  // namespace rapt::cuda::decode
