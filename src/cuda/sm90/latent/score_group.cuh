// The latent kernel's score warpgroup. It takes QK and the softmax, hands P to the value warpgroup,
// and adds up the columns of O for which that has no registers.
#pragma once

#include "cuda/collective/epilogue.cuh"
#include "cuda/collective/head_scales.cuh"
#include "cuda/collective/scattered_scores.cuh"
#include "cuda/collective/speculative_softmax.cuh"
#include "cuda/collective/two_level_accumulator.cuh"
#include "cuda/sm90/latent/pv.cuh"

namespace rapt::cuda::sm90::latent {

template <class C>
class ScoreGroup {
 public:
  static constexpr int kRegisters = 504 - 240 - C::kProducerRegisters;
  static constexpr int kAccumulators = core::greater(C::kScoreGroupBoxes, 1) * kBoxElements;

  RAPT_DEVICE ScoreGroup(const Arguments& arguments, SharedStorage<C>& shared,
                         TwoLevelAccumulator<kAccumulators>& outer, int warp)
      : arguments_(arguments),
        job_(arguments.job),
        shared_(shared),
        outer_(outer),
        first_row_(16 * warp) {}

  RAPT_DEVICE void attend(const core::WorkTile& work) {
    softmax_ = {};
    clear(o_accum_);
    const bool has_queries = warp_uniform(!work.key_tiles.empty());
    clear(q_);  // or the last work tile's would hold their registers through its epilogue
    q_scales_ = qv_scales_ = {};
    if (has_queries) take_queries();
    next_ = flags_of_step(step_at_);
    if (ends(next_)) {
      if (has_queries) release_shared_queries();
      ptx::named_sync(kHandoffTaken, kConsumerThreads);
      hand_off_sums();
      hand_off(Handoff::Kind::no_keys);
    } else {
      attend_keys(work);
    }
    shared_.steps.consumer_release(step_at_++);
    __syncwarp();
    if constexpr (kHasValues)
      store_rows<C::kElement>(o_accum_, softmax_, job_, work, arguments_.first_row() + first_row_);
  }

 private:
  using Position = typename SharedStorage<C>::Position;
  static constexpr bool kHasValues = C::kScoreGroupBoxes > 0;
  // QK starts once its first boxes have landed, and behind the PV before it. With too few stages,
  // loading those boxes may have to wait for that PV's.
  static constexpr int kFirstBoxes = C::kQkBoxes / 2;
  static constexpr bool kQkFollowsPv = C::kStages - C::kVBoxes >= C::kQkBoxes + 4;

  static RAPT_DEVICE bool ends(uint32_t flags) { return (flags & Step::kEnds) != 0; }

  RAPT_DEVICE void attend_keys(const core::WorkTile& work) {
    if (C::kScales && arguments_.scales_queries) {
      q_scales_ = head_scales_of(arguments_.layout.queries.of_key_boxes, work);
      qv_scales_ = head_scales_of(arguments_.layout.queries.of_value_boxes, work);
    }
    float scores[kBoxElements];
    multiply_keys<false>(scores);
    for (uint32_t count = 0;; ++count) {
      // The softmax. A jump over rare code misses the instruction cache, so there are only two.
      const bool last = ends(next_);
      if (modifies() | last | !softmax_.has_row_max()) {
        if (last) release_shared_queries();
        prepare_scores(scores, work);
      }
      compute_p(scores);
      const Position values = at_ + arguments_.layout.key_boxes;
      at_ = values + C::kVBoxes;
      if (!qk_reads_all_boxes()) wait_for_operand(values, C::kVBoxes);
      if constexpr (C::kScales) ptx::named_sync(kHandoffTaken, kConsumerThreads);
      const bool overflowed = softmax_.overflowed();
      if (overflowed | last | AccumFlush::at<kBoxSize>(count, false).any()) [[unlikely]] {
        if (overflowed) recompute_p(scores, work.sequence);
        if (const auto due = AccumFlush::at<kBoxSize>(count, last); kHasValues && due.any())
          outer_.exchange(due, o_accum_, softmax_);
      }
      softmax_.commit_row_sum();
      if (last) break;

      // O += P V in both warpgroups, and the next QK.
      hand_off(Handoff::Kind::more);
      begin_pv();
      shared_.steps.consumer_release(step_at_++);
      multiply_keys<true>(scores);
    }
    hand_off_sums();
    hand_off(Handoff::Kind::last);
    begin_pv();
    shared_.steps.consumer_release(step_at_++);
    end_pv<0>();
  }

  // S = Q K^T for the next step.
  template <bool AfterPv>
  RAPT_DEVICE void multiply_keys(float (&scores)[kBoxElements]) {
    step_ = next_;
    if constexpr (C::kScales) {
      float dots[kBoxElements] = {};
      add_scaled_dots<0>(scores, dots);
      next_ = flags_of_step(step_at_ + 1);
    } else {
      issue_dots<AfterPv>(scores);
      ptx::wgmma_wait<0>();
      hint::fence_operand(scores);
    }
    if (!releases_keys_late()) shared_.release_boxes(arguments_, at_, arguments_.layout.key_boxes);
  }

  RAPT_DEVICE void release_shared_queries() {
    if constexpr (C::kSharedQBoxes > 0) shared_.release_shared_queries(arguments_);
  }

  // Where QK reads all of a tile's boxes, the key boxes are released with the PV that follows them,
  // which keeps that off the way to the softmax.
  RAPT_DEVICE bool releases_keys_late() const {
    return kHasValues && !C::kScales && qk_reads_all_boxes();
  }
  RAPT_DEVICE bool qk_reads_all_boxes() const {
    return arguments_.layout.key_boxes == C::kQkBoxes - C::kVBoxes;
  }

  // The value warpgroup's deferred PV is let in behind these. Gathered boxes are waited for at
  // once, since each wait needs a slow fence.
  template <bool AfterPv>
  RAPT_DEVICE void issue_dots(float (&scores)[kBoxElements]) {
    const bool at_once = (step_ & Step::kGathered) != 0 && qk_reads_all_boxes();
    if constexpr (AfterPv && !kQkFollowsPv) end_pv<0>();
    wait_for_operand(at_, at_once ? C::kQkBoxes : kFirstBoxes);
    issue_qk<0, kFirstBoxes>(scores);
    if constexpr (AfterPv && kQkFollowsPv) end_pv<1>();
    if (!at_once) wait_for_operand(at_ + kFirstBoxes, C::kQkBoxes - kFirstBoxes);
    issue_qk<kFirstBoxes, C::kQkBoxes - 1>(scores);
    next_ = flags_of_step(step_at_ + 1);
    issue_qk<C::kQkBoxes - 1, C::kQkBoxes>(scores);
    ptx::named_sync(kHandoffTaken, kConsumerThreads);
    if (AfterPv && arguments_.defers) ptx::named_arrive(kQkIssued, kConsumerThreads);
  }

  // One matmul for each run of boxes that share a scale, from box Begin on.
  template <int Begin>
  RAPT_DEVICE void add_scaled_dots(float (&scores)[kBoxElements], float (&dots)[kBoxElements]) {
    constexpr int kEnd = Begin + (Begin < C::kQkBoxes - C::kVBoxes ? 1 : C::kScaleBoxes);
    wait_for_operand(at_ + Begin, kEnd - Begin);
    issue_qk<Begin, kEnd, Begin>(dots);
    float4 of_keys[kBoxSteps];
#pragma unroll
    for (int step = 0; step < kBoxSteps; ++step)
      of_keys[step] = shared_.scales_of_lane((at_ + Begin).stage, step);
    ptx::wgmma_wait<0>();
    hint::fence_operand(dots);
    if (arguments_.scales_queries) [[unlikely]] {
      const RowScales of_rows = Begin < arguments_.layout.key_boxes ? q_scales_ : qv_scales_;
#pragma unroll
      for (int i = 0; i < kBoxElements; ++i) dots[i] *= of_rows.of[Fragment::row(i)];
    }
#pragma unroll
    for (int i = 0; i < kBoxElements; ++i) {
      const float scale = (&of_keys[i / 8].x)[i / 4 % 2 * 2 + i % 2];
      scores[i] = Begin == 0 ? dots[i] * scale : fmaf(dots[i], scale, scores[i]);
    }
    hint::fence_operand(scores);
    if constexpr (kEnd < C::kQkBoxes) add_scaled_dots<kEnd>(scores, dots);
  }

  RAPT_DEVICE RowScales head_scales_of(const Source& source, const core::WorkTile& work) const {
    const core::Operand& operand = job_.problem.*source.operand;
    const auto of_row = [&](int r) {
      const int head =
          find_row(job_, work, Fragment::tile_row(arguments_.first_row() + first_row_, r)).head;
      return head_scale<false>(operand, work, operand.heads_per_scale > 1 ? work.kv_head : head);
    };
    return {{of_row(0), of_row(1)}};
  }

  // One lane reads a step, and later releases it.
  RAPT_DEVICE uint32_t flags_of_step(uint32_t at) {
    shared_.steps.consumer_wait(at);
    return warp_uniform(lane_id() == 0 ? shared_.steps[at].flags : 0);
  }

  // Boxes that the loaders write fill in order, so it first waits for the last, which takes fewer
  // of their issue slots than a spinning lane for each. They need a fence before wgmma reads them.
  RAPT_DEVICE void wait_for_operand(Position first, int boxes) {
    const bool gathered = C::kScales || (step_ & Step::kGathered) != 0;
    const Position last = first + (boxes - 1);
    if (gathered) shared_.full[last.stage].wait(last.phase);
    if (!gathered || boxes > 1) shared_.wait_for_boxes(first, boxes);
    if (gathered) ptx::fence_proxy_async();
  }

  RAPT_DEVICE void take_queries() {
    // One lane waits for a box, and one releases it. racecheck needs a barrier to follow that.
    const auto sync_warpgroup = [] { ptx::named_sync(kScoreGroupAlone, kWarpgroupThreads); };
    shared_.wait_for_boxes(at_, C::kRegisterQBoxes);
    sync_warpgroup();
#pragma unroll
    for (int step = 0; step < C::kRegisterQBoxes * kBoxSteps; ++step)
      ptx::load_matrices(q_ + 4 * step,
                         shared_.box((at_ + step / kBoxSteps).stage)
                             .fragment(hint::no_hoist(first_row_), step % kBoxSteps));
    hint::fence_operand(q_);
    // Barriers order these reads only before other threads' accesses. TMA could overtake them.
    ptx::fence_proxy_async();
    sync_warpgroup();
    shared_.release_boxes(arguments_, at_, C::kRegisterQBoxes);
    at_ = at_ + C::kRegisterQBoxes;
    if constexpr (C::kSharedQBoxes > 0) {
      shared_.wait_for_shared_queries(q_phase_);
      ptx::fence_proxy_async();
    }
    q_phase_ ^= 1;
  }

  // The sums start from zero at box First.
  template <int Begin, int End, int First = 0>
  RAPT_DEVICE void issue_qk(float (&scores)[kBoxElements]) {
    if constexpr (Begin == End) return;
    // With scales, a broadcast keeps all of Q's descriptors from being hoisted out of the main
    // loop.
    const uint32_t q_address = shared_.box(C::kStages).address;
    const auto queries =
        C::kScales ? Descriptor(q_address, 16) : Descriptor::of_uniform(q_address, 16);
    if constexpr (Begin == First) hint::fence_operand(q_);
    ptx::wgmma_fence();
#pragma unroll
    for (int box = Begin; box < End; ++box) {
      const auto keys = Descriptor::of_uniform(shared_.box((at_ + box).stage).address, 16);
#pragma unroll
      for (int step = 0; step < kBoxSteps; ++step) {
        const uint64_t b = keys.at(Box::step_offset(step));
        if (box < C::kRegisterQBoxes)
          ptx::wgmma<C::kElement>(scores, q_ + 4 * (box * kBoxSteps + step), b, box + step > First);
        else
          ptx::wgmma<C::kElement>(
              scores, queries.at((box - C::kRegisterQBoxes) * Box::kBytes + Box::step_offset(step)),
              b, box + step > First);
      }
    }
    ptx::wgmma_commit();
  }

  // Those of the key tile before `at_`.
  RAPT_DEVICE Position last_values() const { return at_ + (C::kStages - C::kVBoxes); }

  RAPT_DEVICE void begin_pv() {
    if constexpr (kHasValues && C::kScales) {
      const auto load_p = [&](int step, bool) {
        return uint4{p_[4 * step], p_[4 * step + 1], p_[4 * step + 2], p_[4 * step + 3]};
      };
      add_scaled_values(o_accum_, load_p, arguments_, shared_, last_values());
    } else if constexpr (kHasValues) {
      issue_pv<0, C::kScoreGroupBoxes>(o_accum_, p_, shared_, last_values());
    }
  }

  template <int LaterGroups>
  RAPT_DEVICE void end_pv() {
    if constexpr (kHasValues && !C::kScales) {
      ptx::wgmma_wait<LaterGroups>();
      hint::fence_operand(o_accum_);
      hint::fence_operand(p_);
      constexpr int kKeyBoxes = C::kQkBoxes - C::kVBoxes;
      const int late = releases_keys_late() ? kKeyBoxes : 0;
      shared_.release_boxes(arguments_, at_ + (C::kStages - C::kVBoxes - late),
                            late + C::kScoreGroupBoxes);
    }
  }

  RAPT_DEVICE bool modifies() const {
    return C::kHasModifiers || (step_ & (Step::kEdge | Step::kGaps)) != 0;
  }

  RAPT_DEVICE void modify(float (&scores)[kBoxElements], const core::WorkTile& work) {
    const int first_row = arguments_.first_row() + first_row_;
    const TileNeeds needs{(step_ & Step::kEdge) != 0, (step_ & Step::kMask) != 0};
    const Step& step = shared_.steps[step_at_];
    const int first_key = warp_uniform(lane_id() == 0 ? step.first_key : 0);
    if (job_.scattered)
      make_scattered_scores<C::kHasModifiers>(scores, job_, work, first_row, first_key,
                                              warp_uniform(lane_id() == 0 ? step.named : 0),
                                              needs.edge);
    else
      make_scores<C::kHasModifiers>(scores, job_, work, first_row, first_key, needs,
                                    TileFromWork<C::kElement, true>{job_, work, first_key});
  }

  RAPT_DEVICE RowScales scales() const {
    const float scale = Softmax<C::kHasModifiers>::scale_for(job_);
    return {{scale, scale}};
  }

  RAPT_DEVICE void prepare_scores(float (&scores)[kBoxElements], const core::WorkTile& work) {
    if (modifies()) modify(scores, work);
    if (softmax_.has_row_max()) return;
    softmax_.find_row_max(scores, scales(), work.sequence);
    softmax_.rescale(o_accum_);
  }

  RAPT_DEVICE void compute_p(const float (&scores)[kBoxElements]) {
    softmax_.template compute_p<false>(p_, scores, scales(), 0);
  }

  RAPT_DEVICE void recompute_p(float (&scores)[kBoxElements], const core::Sequence& sequence) {
    softmax_.raise_overflowed(scores, scales(), sequence);
    softmax_.rescale(o_accum_);
    compute_p(scores);
  }

  RAPT_DEVICE void hand_off_sums() {
    const float2 sums{softmax_.state(0).row_sum, softmax_.state(1).row_sum};
    if (lane_id() % 4 == 0)
      in_shared_memory<Handoff>().row_sums[threadIdx.x % kWarpgroupThreads / 4] = sums;
  }

  RAPT_DEVICE void hand_off(Handoff::Kind kind) {
    Handoff& handoff = in_shared_memory<Handoff>();
    const uint32_t thread = threadIdx.x % kWarpgroupThreads;
#pragma unroll
    for (int step = 0; step < kBoxSteps; ++step)
      shared_.p[step][thread] = {p_[4 * step], p_[4 * step + 1], p_[4 * step + 2],
                                 p_[4 * step + 3]};
    if (thread % 4 == 0)
      handoff.row_maxima[thread / 4] = {softmax_.row_max(0), softmax_.row_max(1)};
    if (thread == 0) handoff.kind = kind;
    ptx::named_arrive(kHandoffFull, kConsumerThreads);
  }

  const Arguments& arguments_;
  const Job& job_;
  SharedStorage<C>& shared_;
  TwoLevelAccumulator<kAccumulators>& outer_;
  const int first_row_;
  Position at_;
  uint32_t step_, next_;  // their flags
  uint32_t step_at_ = 0;
  uint32_t q_phase_ = 0;
  SpeculativeSoftmax<C::kElement, C::kHasModifiers, 8> softmax_;
  uint32_t q_[4 * kBoxSteps * C::kRegisterQBoxes];
  RowScales q_scales_, qv_scales_;
  PFragments p_;
  float o_accum_[kAccumulators];
};

}  // namespace rapt::cuda::sm90::latent
