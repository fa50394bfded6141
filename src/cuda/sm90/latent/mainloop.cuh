// The latent kernel's two consumer warpgroups, which share 64 rows. The score warpgroup takes QK
// and the softmax, and hands P to the value warpgroup. Each adds up PV for its own columns.
#pragma once

#include "cuda/collective/epilogue.cuh"
#include "cuda/collective/two_level_accumulator.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/sm90/latent/config.cuh"

namespace rapt::cuda::sm90::latent {

inline constexpr int kBoxSteps = Box::kSteps;      // of 16 columns, or 16 keys
inline constexpr int kBoxElements = kBoxSize / 2;  // a thread's share of a box of accumulators
using PFragments = uint32_t[4 * kBoxSteps];

// O += P V for some boxes of V, which are then released.
template <class C, int N>
RAPT_DEVICE void add_values(float (&o_accum)[N], PFragments& p, const Arguments& arguments,
                            SharedStorage<C>& shared, typename SharedStorage<C>::Position first) {
  const uint32_t lane_address = shared.box(first + lane_id() % 16).address;
  hint::fence_operand(o_accum);
  hint::fence_operand(p);
  ptx::wgmma_fence();
#pragma unroll
  for (int box = 0; box < N / kBoxElements; ++box) {
    const ptx::Descriptor<128> values(lane_address, Box::kBytes, box);
#pragma unroll
    for (int step = 0; step < kBoxSteps; ++step)
      ptx::wgmma<C::kElement, true>(
          reinterpret_cast<float(&)[kBoxElements]>(o_accum[box * kBoxElements]), p + 4 * step,
          values.at(step * 16 * Box::kSpan), true);
  }
  ptx::wgmma_commit();
  ptx::wgmma_wait<0>();
  hint::fence_operand(o_accum);
  hint::fence_operand(p);
  shared.release_boxes(arguments, first, N / kBoxElements);
}

// The score warpgroup's softmax, of which the value warpgroup keeps a copy.
template <bool HasModifiers>
class SharedSoftmax : public Softmax<HasModifiers> {
 public:
  RAPT_DEVICE float4 packed() const {
    return {this->row_max_[0], this->row_max_[1], this->row_sum_[0], this->row_sum_[1]};
  }

  // Returns whether O must be rescaled.
  RAPT_DEVICE bool follow(float4 state) {
    const float old[2] = {this->row_max_[0], this->row_max_[1]};
    this->row_max_[0] = state.x, this->row_max_[1] = state.y, this->row_sum_[0] = state.z,
    this->row_sum_[1] = state.w;
#pragma unroll
    for (int r = 0; r < 2; ++r) this->rescale_factor_[r] = this->rescale_since(r, old[r]);
    return __any_sync(kWholeWarp, state.x != old[0] || state.y != old[1]);
  }
};

template <class C>
class ScoreGroup {
 public:
  static constexpr int kRegisters = 224;
  static constexpr int kAccumulators = core::greater(C::kScoreGroupBoxes, 1) * kBoxElements;

  RAPT_DEVICE ScoreGroup(const Arguments& arguments, SharedStorage<C>& shared,
                         TwoLevelAccumulator<kAccumulators>& outer, int warp)
      : arguments_(arguments),
        job_(arguments.job),
        shared_(shared),
        outer_(outer),
        first_row_(16 * warp) {}

  RAPT_DEVICE void attend(const core::WorkTile& work) {
    const int first_row = arguments_.first_row() + first_row_;
    const KeyWalk<C::kHasModifiers> walk(job_, work);
    const core::Range interior = interior_tiles<kBoxSize>(job_, work);
    SharedSoftmax<C::kHasModifiers> softmax;
    float o_accum[kAccumulators] = {};
    int tile = warp_uniform(walk.below(job_, work.key_tiles.end));
    if (walk.holds(tile)) take_queries();
    for (uint32_t step = 0; warp_uniform(walk.holds(tile)); ++step) {
      // S = Q K^T. The next tile is looked up under it.
      float scores[kBoxElements];
      const bool gathered = !arguments_.fits_tma(work.sequence, tile);
      wait_for_operand(at_, C::kQkBoxes, gathered);
      start_scores(scores);
      const int next = walk.below(job_, tile);
      const bool last = !walk.holds(next);
      const TileNeeds needs = walk.needs(job_, interior, tile);
      end_scores(scores, last);

      // The online softmax.
      make_scores<C::kHasModifiers>(scores, job_, work, first_row, tile * kBoxSize, needs,
                                    TileFromWork<C::kElement>{job_, work, tile * kBoxSize});
      const bool rescales = softmax.template compute_p<C::kElement>(scores, job_);
      PFragments p;
      pack_p<C::kElement>(p, scores);

      // O += P V, in both warpgroups.
      const auto values = at_ + arguments_.first_value_box<C>();
      if (!arguments_.v_inside_k) wait_for_operand(values, C::kVBoxes, gathered);
      hand_off(p, softmax, last);
      if constexpr (C::kScoreGroupBoxes > 0) {
        if (rescales) softmax.rescale(o_accum);
        if (const auto due = AccumFlush::at<kBoxSize>(step, last); due.any()) [[unlikely]]
          outer_.exchange(due, o_accum, softmax);
        add_values(o_accum, p, arguments_, shared_, values);
      }
      at_ = at_ + arguments_.tile_boxes<C>();
      tile = next;
    }
    if constexpr (C::kScoreGroupBoxes > 0)
      store_rows<C::kElement>(o_accum, softmax, job_, work, first_row);
  }

 private:
  // Boxes that came by cp.async need a fence before wgmma reads them.
  RAPT_DEVICE void wait_for_operand(typename SharedStorage<C>::Position first, int boxes,
                                    bool gathered) {
    shared_.wait_for_boxes(first, boxes);
    if (gathered) ptx::fence_proxy_async();
  }

  RAPT_DEVICE void take_queries() {
    // One lane waits for a box, and one releases it. racecheck needs a barrier to follow that.
    const auto sync_warpgroup = [] { ptx::named_sync(1, kWarpgroupThreads); };
    shared_.wait_for_boxes(at_, C::kRegisterQBoxes);
    sync_warpgroup();
#pragma unroll
    for (int step = 0; step < C::kRegisterQBoxes * kBoxSteps; ++step)
      ptx::load_matrices(q_ + 4 * step,
                         shared_.box(at_ + step / kBoxSteps)
                             .fragment(hint::no_hoist(first_row_), step % kBoxSteps));
    hint::fence_operand(q_);
    sync_warpgroup();
    shared_.release_boxes(arguments_, at_, C::kRegisterQBoxes);
    at_ = at_ + C::kRegisterQBoxes;
    if constexpr (C::kSharedQBoxes > 0) shared_.q_full.wait(q_phase_);
    ptx::fence_proxy_async();
    q_phase_ ^= 1;
  }

  RAPT_DEVICE void start_scores(float (&scores)[kBoxElements]) {
    const uint32_t lane_address = shared_.box(at_ + lane_id() % 16).address;
    const ptx::Descriptor<128> queries(shared_.q_box(0).address, 16);
    hint::fence_operand(q_);
    ptx::wgmma_fence();
#pragma unroll
    for (int box = 0; box < C::kQkBoxes; ++box) {
      const ptx::Descriptor<128> keys(lane_address, 16, box);
#pragma unroll
      for (int step = 0; step < kBoxSteps; ++step) {
        const uint64_t b = keys.at(Box::step_offset(step));
        if (box < C::kRegisterQBoxes)
          ptx::wgmma<C::kElement>(scores, q_ + 4 * (box * kBoxSteps + step), b, box + step > 0);
        else
          ptx::wgmma<C::kElement>(
              scores, queries.at((box - C::kRegisterQBoxes) * Box::kBytes + Box::step_offset(step)),
              b, true);
      }
    }
    ptx::wgmma_commit();
  }

  // Releases what PV will not read.
  RAPT_DEVICE void end_scores(float (&scores)[kBoxElements], bool last) {
    ptx::wgmma_wait<0>();
    hint::fence_operand(scores);
    const int shared_with_v = arguments_.v_inside_k ? C::kVBoxes : 0;
    shared_.release_boxes(arguments_, at_ + shared_with_v, C::kQkBoxes - shared_with_v);
    if (C::kSharedQBoxes > 0 && last && lane_id() == 0) shared_.q_empty.arrive();
  }

  RAPT_DEVICE void hand_off(const PFragments& p, const SharedSoftmax<C::kHasModifiers>& softmax,
                            bool last) {
    shared_.handoff.empty.wait(handoff_phase_ ^= 1);
#pragma unroll
    for (int step = 0; step < kBoxSteps; ++step)
      shared_.p_and_q[0][step][threadIdx.x % kWarpgroupThreads] = {
          p[4 * step], p[4 * step + 1], p[4 * step + 2], p[4 * step + 3]};
    shared_.handoff.softmax[threadIdx.x % kWarpgroupThreads] = softmax.packed();
    if (threadIdx.x % kWarpgroupThreads == 0) shared_.handoff.last = last;
    shared_.handoff.full.arrive();
  }

  const Arguments& arguments_;
  const Job& job_;
  SharedStorage<C>& shared_;
  TwoLevelAccumulator<kAccumulators>& outer_;
  const int first_row_;
  typename SharedStorage<C>::Position at_;
  uint32_t q_phase_ = 0;
  uint32_t handoff_phase_ = 0;
  uint32_t q_[4 * kBoxSteps * C::kRegisterQBoxes];
};

template <class C>
class ValueGroup {
 public:
  static constexpr int kRegisters = 240;
  static constexpr int kAccumulators = C::kValueGroupBoxes * kBoxElements;

  RAPT_DEVICE ValueGroup(const Arguments& arguments, SharedStorage<C>& shared,
                         TwoLevelAccumulator<kAccumulators>& outer, int warp)
      : arguments_(arguments), shared_(shared), outer_(outer), first_row_(16 * warp) {}

  RAPT_DEVICE void attend(const core::WorkTile& work) {
    const Job& job = arguments_.job;
    const KeyWalk<C::kHasModifiers> walk(job, work);
    bool last = !warp_uniform(walk.holds(walk.below(job, work.key_tiles.end)));
    if (!last) at_ = at_ + C::kRegisterQBoxes;
    SharedSoftmax<C::kHasModifiers> softmax;
    float o_accum[kAccumulators] = {};
    for (uint32_t step = 0; !last; ++step) {
      // The score warpgroup has waited for V before it hands off.
      PFragments p;
      float4 state;
      last = take_handoff(p, state);
      if (softmax.follow(state) && step > 0) softmax.rescale(o_accum);
      if (const auto due = AccumFlush::at<kBoxSize>(step, last); due.any()) [[unlikely]]
        outer_.exchange(due, o_accum, softmax);
      const auto values = at_ + (arguments_.first_value_box<C>() + C::kScoreGroupBoxes);
      add_values(o_accum, p, arguments_, shared_, values);
      at_ = at_ + arguments_.tile_boxes<C>();
    }
    store_rows<C::kElement, false, C::kScoreGroupBoxes * kBoxSize>(
        o_accum, softmax, job, work, arguments_.first_row() + first_row_);
  }

 private:
  // Returns whether it is the work tile's last.
  RAPT_DEVICE bool take_handoff(PFragments& p, float4& state) {
    const uint32_t thread = hint::no_hoist_thread() % kWarpgroupThreads;
    shared_.handoff.full.wait(handoff_phase_);
    handoff_phase_ ^= 1;
#pragma unroll
    for (int step = 0; step < kBoxSteps; ++step)
      reinterpret_cast<uint4*>(p)[step] = shared_.p_and_q[0][step][thread];
    state = shared_.handoff.softmax[thread];
    const uint32_t last = shared_.handoff.last;
    shared_.handoff.empty.arrive();
    return warp_uniform(last) != 0;
  }

  const Arguments& arguments_;
  SharedStorage<C>& shared_;
  TwoLevelAccumulator<kAccumulators>& outer_;
  const int first_row_;
  typename SharedStorage<C>::Position at_;
  uint32_t handoff_phase_ = 0;
};

}  // namespace rapt::cuda::sm90::latent
