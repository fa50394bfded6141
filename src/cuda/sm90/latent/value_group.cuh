// The latent kernel's value warpgroup, which adds up most columns of O.
#pragma once

#include "cuda/collective/epilogue.cuh"
#include "cuda/collective/two_level_accumulator.cuh"
#include "cuda/sm90/latent/pv.cuh"

namespace rapt::cuda::sm90::latent {

// The value warpgroup's copy of the score warpgroup's softmax.
template <bool HasModifiers>
class FollowingSoftmax : public Softmax<HasModifiers> {
 public:
  template <int N>
  RAPT_DEVICE void follow(float2 row_max, float (&o_accum)[N], bool is_first) {
    const float old[2] = {this->row_max_[0], this->row_max_[1]};
    this->row_max_[0] = row_max.x, this->row_max_[1] = row_max.y;
    if (!__any_sync(kWholeWarp, row_max.x != old[0] || row_max.y != old[1]) || is_first) [[likely]]
      return;
#pragma unroll
    for (int r = 0; r < 2; ++r) this->rescale_factor_[r] = this->rescale_since(r, old[r]);
    this->rescale(o_accum);
  }

  // One lane of the quad holds all of each.
  RAPT_DEVICE void set_row_sums(float2 sums) {
    this->row_sum_[0] = lane_id() % 4 == 0 ? sums.x : 0;
    this->row_sum_[1] = lane_id() % 4 == 0 ? sums.y : 0;
  }
};

template <class C>
class ValueGroup {
 public:
  static constexpr int kRegisters = 240;
  static constexpr int kAccumulators = C::kValueGroupBoxes * kBoxElements;

  RAPT_DEVICE ValueGroup(const Arguments& arguments, SharedStorage<C>& shared,
                         TwoLevelAccumulator<kAccumulators>& outer, int warp)
      : arguments_(arguments), shared_(shared), outer_(outer), first_row_(16 * warp) {
    ptx::named_arrive(kHandoffTaken, kConsumerThreads);
  }

  RAPT_DEVICE void attend(const core::WorkTile& work) {
    const Handoff& handoff = in_shared_memory<Handoff>();
    const auto quad = [] { return hint::no_hoist_thread() % kWarpgroupThreads / 4; };
    FollowingSoftmax<C::kHasModifiers> softmax;
    float o_accum[kAccumulators] = {};
    if (warp_uniform(!work.key_tiles.empty())) at_ = at_ + C::kRegisterQBoxes;
    for (uint32_t count = 0;; ++count) {
      // The score warpgroup has waited for V before it hands off.
      ptx::named_sync(kHandoffFull, kConsumerThreads);
      const auto kind = static_cast<Handoff::Kind>(warp_uniform(static_cast<int>(handoff.kind)));
      if (kind == Handoff::Kind::no_keys) break;
      const bool last = kind == Handoff::Kind::last;
      softmax.follow(handoff.row_maxima[quad()], o_accum, count == 0);
      if (const auto due = AccumFlush::at<kBoxSize>(count, last); due.any()) [[unlikely]]
        outer_.exchange(due, o_accum, softmax);
      at_ = at_ + (arguments_.layout.key_boxes + C::kScoreGroupBoxes);
      if constexpr (C::kScales)
        add_scaled_values(
            o_accum,
            [&](int step, bool is_last) {
              const uint4 pairs = ptx::load_shared(ptx::shared_address(
                  &shared_.p[step][hint::no_hoist_thread() % kWarpgroupThreads]));
              if (is_last && !last) ptx::named_arrive(kHandoffTaken, kConsumerThreads);
              return pairs;
            },
            arguments_, shared_, at_);
      else
        add_values(o_accum, last);
      at_ = at_ + C::kValueGroupBoxes;
      if (last) break;
    }
    softmax.set_row_sums(handoff.row_sums[quad()]);
    ptx::named_arrive(kHandoffTaken, kConsumerThreads);
    store_rows<C::kElement, false, C::kScoreGroupBoxes * kBoxSize>(
        o_accum, softmax, arguments_.job, work, arguments_.first_row() + first_row_);
  }

 private:
  // Alone, the tensor cores would idle under each softmax. So the last boxes wait until the next
  // QK has been issued.
  RAPT_DEVICE void add_values(float (&o_accum)[kAccumulators], bool last) {
    constexpr int kAtOnce = C::kValueGroupBoxes - C::kDeferredBoxes;
    const uint32_t thread = hint::no_hoist_thread() % kWarpgroupThreads;
    PFragments p;
#pragma unroll
    for (int step = 0; step < kBoxSteps; ++step)
      reinterpret_cast<uint4*>(p)[step] = shared_.p[step][thread];
    if (!last) ptx::named_arrive(kHandoffTaken, kConsumerThreads);
    const auto add = [&]<int Begin, int End> {
      issue_pv<Begin, End>(o_accum, p, shared_, at_);
      ptx::wgmma_wait<0>();
      hint::fence_operand(o_accum);
      hint::fence_operand(p);
      shared_.release_boxes(arguments_, at_ + Begin, End - Begin);
    };
    if constexpr (kAtOnce > 0) add.template operator()<0, kAtOnce>();
    if (!last && arguments_.defers) ptx::named_sync(kQkIssued, kConsumerThreads);
    add.template operator()<kAtOnce, C::kValueGroupBoxes>();
  }

  const Arguments& arguments_;
  SharedStorage<C>& shared_;
  TwoLevelAccumulator<kAccumulators>& outer_;
  const int first_row_;
  typename SharedStorage<C>::Position at_;
};

}  // namespace rapt::cuda::sm90::latent
