// The Hopper prefill's consumer warpgroups: QK, the softmax, PV and the epilogue.
#pragma once

#include "cuda/collective/head_scales.cuh"
#include "cuda/collective/speculative_softmax.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/sm90/prefill/fp8_guard.cuh"
#include "cuda/sm90/prefill/fp8_softmax.cuh"
#include "cuda/sm90/prefill/staged_e4m3.cuh"

namespace rapt::cuda::sm90 {

// One warpgroup's 64 rows of each work tile.
template <core::Element E, bool HasModifiers, KernelTraits Traits>
class Consumer {
 public:
  RAPT_DEVICE Consumer(const Arguments& arguments, SharedStorage<Traits>& shared,
                       TwoLevelAccumulator<Traits.v_dim / 2>& outer_accum, int warp)
      : arguments_(arguments),
        job_(arguments.job),
        stages_mask_(arguments.stages_mask),
        shared_(shared),
        outer_accum_(outer_accum),
        consumer_(warp / 4),
        first_row_(16 * warp) {}

  RAPT_DEVICE void run() {
    if (consumer_ == Traits.consumers - 1) ping_pong_arrive();
    bool overlaps = false;  // whether the other consumers overlap this work tile with the last
    for (WorkKind kind; (kind = wait_for_work(work_at_)) != WorkKind::end; ++work_at_) {
      if (overlaps && kind != WorkKind::sees_nothing) pass_turn();
      overlaps = Traits.cross_tile_overlap && kind != WorkKind::sees_nothing;
      if (kind == WorkKind::idle) {
        idle();
        continue;
      }
      softmax_ = {};
      clear(o_accum_);
      if (kind == WorkKind::attends) attend();
      // The page check ends before the next work tile is handed out, for which cross-tile overlap
      // has waited already.
      if (Traits.cross_tile_overlap ? kind != WorkKind::attends : Storage::checks_pages(arguments_))
        shared_.wait_for_work(work_at_ + 1);
      epilogue(softmax_, work_at_);
    }
    if constexpr (Traits.stages_out) ptx::wait_for_stores();
  }

 private:
  using Storage = SharedStorage<Traits>;
  using QueryTile = typename Storage::Queries::Tile;
  using KeyTile = typename Storage::Keys::Tile;
  using ValueTile = typename Storage::Values::Tile;
  // One instruction must fit the registers that a thread has at launch.
  static constexpr int kValueColumns = Traits.warpgroups() > 3 ? core::lesser(Traits.v_dim, 128)
                                                               : Traits.v_dim;
  static constexpr core::Element kScoreElement = Traits.fp8_qk() ? core::Element::e4m3 : E;
  static constexpr int kPingPongThreads = 2 * 128;
  static constexpr int kScores = Traits.keys / 2;
  static_assert(!Traits.converts() || !HasModifiers, "the registers would not suffice");

  // What the producer has prepared for the current tile, as make_scores asks for it.
  struct PreparedTile {
    static constexpr bool kMayHaveRanges = true;

    Consumer& consumer;
    const core::WorkTile& work;
    uint32_t at;

    RAPT_DEVICE core::Corner corner() const {
      core::Corner own;
      if (lane_id() == 0) own = consumer.shared_.metadata(at).corner;
      return {{warp_uniform(own.band.begin), warp_uniform(own.band.end)},
              {warp_uniform(own.keys.begin), warp_uniform(own.keys.end)}};
    }
    template <int N>
    RAPT_DEVICE void apply_mask(float (&)[N], int first_row) const {
      consumer.apply_mask(work, first_row);
    }
  };

  // Runs this work tile, and with cross-tile overlap those that follow it. The last one's epilogue
  // is left to the caller.
  RAPT_DEVICE void attend() {
    // Prologue: the first key tile, which has no PV to overlap with.
    take_queries();
    wait_for_keys();
    issue_qk<true>();
    ptx::wgmma_wait<0>();
    prepare_scores<true>();
    compute_p();
    end_step<true>();
    if (!Traits.fp8_qk() && !flags_.last()) wait_for_keys();
    for (;;) {
      // The main loop.
#pragma unroll 1
      while (!flags_.last()) {
        const uint32_t first_at = key_at_;
        bool needs_rescale = false;
#pragma unroll 1
        do needs_rescale = step<false>(key_at_ != first_at);
        while (next_ends_step(needs_rescale));
        end_step<false>(needs_rescale);
      }

      // Cross-tile overlap: the next work tile's first QK is issued with this one's last PV.
      if (!Traits.cross_tile_overlap || wait_for_work(work_at_ + 1) != WorkKind::attends) break;
      const Softmax<HasModifiers> ended = softmax_;
      const uint32_t ended_at = work_at_;
      softmax_ = {};
      ++work_at_;
      take_queries();
      wait_for_keys();
      step<true>();
      end_step<true>();
      epilogue(ended, ended_at);
      clear(o_accum_);
    }

    // The last PV.
    issue_pv();
    ptx::wgmma_wait<0>();
    end_pv();
  }

  // Releases the work tile's stages as they fill, and leaves the tensor cores to the others.
  RAPT_DEVICE void idle() {
    wait_for_queries();
    shared_.queries.consumer_release(query_at_++);
#pragma unroll 1
    for (;;) {
      wait_for_keys();
      take_flags();
      shared_.keys.consumer_release(key_at_++);
      if (Traits.mask_stages > 0 && stages_mask_ && flags_.needs().mask) {
        shared_.masks.consumer_wait(mask_at_);
        shared_.masks.consumer_release_by_lane(mask_at_++);
      }
      shared_.values.consumer_wait(value_at_);
      shared_.values.consumer_release(value_at_++);
      if (flags_.last()) break;
      pass_turn();
    }
    shared_.release_work(work_at_);
  }

  // This key tile's QK and the previous one's PV are issued together. In the ping-pong, the next
  // consumer then has the tensor cores while this one takes the softmax. Returns what
  // prepare_scores() does.
  template <bool First>
  RAPT_DEVICE bool step(bool ends_last_step = false) {
    ping_pong_wait();
    issue_qk<First>(ends_last_step);
    issue_pv();
    ping_pong_arrive();
    ptx::wgmma_wait<1>();  // QK is done
    const bool needs_rescale = prepare_scores<First>();
    if (!Traits.fp8_qk() && !flags_.last()) wait_for_keys();
    ptx::wgmma_wait<0>();  // PV is done, so P's registers are free
    end_pv();
    compute_p();
    return needs_rescale;
  }

  // After an FP8 QK, a step that has no rare end leaves the usual one to the next step.
  RAPT_DEVICE bool next_ends_step(bool needs_rescale) const {
    if constexpr (Traits.fp8_qk()) return !softmax_.overflowed_or(needs_rescale | flags_.last());
    return false;
  }

  // Rarely, a row max has moved, a flush is due, or the speculation has failed.
  template <bool First>
  RAPT_DEVICE void end_step(bool needs_rescale = false) {
    if constexpr (Traits.fp8_qk()) {
      end_fp8_step<First>(needs_rescale);
    } else if constexpr (!First) {
      const bool overflowed = softmax_.overflowed();
      if (needs_rescale | overflowed) [[unlikely]] {
        if (needs_rescale) rescale_and_flush();
        if (overflowed) {
          softmax_.raise_overflowed(scores_, scales(), work().sequence);
          softmax_.rescale(o_accum_);
          compute_p();
        }
      }
    }
    softmax_.commit_row_sum();
  }

  RAPT_DEVICE void rescale_and_flush() {
    softmax_.rescale(o_accum_);
    outer_accum_.exchange(flags_.flush(), o_accum_, softmax_);
  }

  RAPT_DEVICE void compute_p() {
    if constexpr (Traits.fp8_qk())
      softmax_.template finish_p<Traits.early_scores>(p_, scores_);
    else
      softmax_.compute_p(p_, scores_, scales(), o_accum_[0]);
  }

  RAPT_DEVICE RowScales scales() const {
    const float scale = Softmax<HasModifiers>::scale_for(job_);
    if (odd_scales_ != 0) return {{1, 1}};
    return Traits.head_scales && !HasModifiers ? scales_ : RowScales{{scale, scale}};
  }

  // Consumer c waits on named barrier 1 + c, on which the consumer before it arrives.
  RAPT_DEVICE void ping_pong_wait() const {
    if constexpr (Traits.ping_pong()) ptx::named_sync(1 + consumer_, kPingPongThreads);
  }
  RAPT_DEVICE void ping_pong_arrive() const {
    if constexpr (Traits.ping_pong())
      ptx::named_arrive(consumer_ == Traits.consumers - 1 ? 1 : 2 + consumer_, kPingPongThreads);
  }

  RAPT_DEVICE void pass_turn() const {
    ping_pong_wait();
    ping_pong_arrive();
  }

  RAPT_DEVICE WorkKind wait_for_work(uint32_t at) { return shared_.wait_for_work(at, consumer_); }

  RAPT_DEVICE const core::WorkTile& work() const { return shared_.work_slot(work_at_).work; }

  RAPT_DEVICE void wait_for_queries() { shared_.queries.consumer_wait(query_at_); }

  // A barrier does not wait for loads, so only a finished QK shows that Q has been read.
  template <bool First>
  RAPT_DEVICE void release_queries() {
    if (Traits.queries_in_registers ? First : flags_.last())
      shared_.queries.consumer_release(query_at_++);
  }

  RAPT_DEVICE void take_queries() {
    if constexpr (Traits.head_scales && !Traits.fp8_qk()) take_head_scales();
    wait_for_queries();
    if (Traits.fp8_qk() && arguments_.key_scales != nullptr)
      shared_.requantized_queries.consumer_wait(query_at_);
    if constexpr (Traits.queries_in_registers) {
      const QueryTile tile = shared_.queries.tile(query_at_);
#pragma unroll
      for (int step = 0; step < QueryTile::kSteps; ++step)
        ptx::load_matrices(queries_ + 4 * step, tile.fragment(first_row_, step));
    }
  }

  RAPT_DEVICE void take_head_scales() {
    scales_ = with_head_scales<Traits.fp8_qk()>(HasModifiers ? job_.scale : job_.scale_log2, job_,
                                                work(), hint::no_hoist(first_row_));
    if constexpr (HasModifiers || Traits.fp8_qk()) return;
    odd_scales_ = __ballot_sync(
        kWholeWarp, !core::folds_into_exp2(scales_.of[0]) | !core::folds_into_exp2(scales_.of[1]));
  }

  RAPT_DEVICE void wait_for_keys() {
    shared_.keys.consumer_wait(key_at_);
    // If all lanes loaded it, ptxas would wait for the load here.
    if (!Traits.fp8_qk() && lane_id() == 0) next_flags_ = shared_.metadata(key_at_).flags;
  }

  RAPT_DEVICE void take_flags() {
    flags_ = {warp_uniform((Traits.fp8_qk() ? shared_.metadata(key_at_).flags : next_flags_).bits)};
  }

  template <bool First>
  RAPT_DEVICE void issue_qk(bool ends_last_step = false) {
    using Descriptor = ptx::Descriptor<KeyTile::kSpan>;
    const Descriptor queries(
        shared_.queries.tile(query_at_).from_row(kConsumerRows * consumer_).address, 16);
    const Descriptor keys(shared_.keys.tile(key_at_).address, 16);
    if constexpr (Traits.queries_in_registers) hint::fence_operand(queries_);
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < KeyTile::kSteps; ++step) {
      const uint64_t b = keys.at(KeyTile::step_offset(step));
      if constexpr (Traits.queries_in_registers)
        ptx::wgmma<kScoreElement>(scores_, queries_ + 4 * step, b, step > 0);
      else
        ptx::wgmma<kScoreElement>(scores_, queries.at(QueryTile::step_offset(step)), b, step > 0);
    }
    ptx::wgmma_commit();
    take_flags();
    if constexpr (Traits.fp8_qk()) while_fp8_qk_runs<First>(ends_last_step);
  }

  // Readies this tile's dot products for compute_p(). An interior tile takes one branch past it
  // all. Returns whether the O accumulator must be rescaled or flushed.
  template <bool First>
  RAPT_DEVICE bool prepare_scores() requires(!Traits.fp8_qk()) {
    hint::fence_operand(scores_);
    const core::WorkTile& work = shared_.work_slot(work_at_).work;
    const PreparedTile tile{*this, work, key_at_};
    shared_.keys.consumer_release(key_at_++);
    release_queries<First>();
    if (!HasModifiers && !First && softmax_.has_row_max() & (flags_.extras() | odd_scales_) == 0)
      return false;
    if (odd_scales_ != 0) {
#pragma unroll
      for (int i = 0; i < kScores; ++i) scores_[i] *= scales_.of[Fragment::row(i)];
    }
    make_scores<HasModifiers, HasModifiers || Traits.only_hides>(
        scores_, job_, work, first_row_, flags_.tile() * Traits.keys, flags_.needs(), tile,
        HasModifiers ? scales_ : RowScales{});
    if (!First && softmax_.has_row_max() & !flags_.flush().any()) return false;
    softmax_.find_row_max(scores_, scales(), work.sequence);
    return true;
  }

  template <bool First>
  RAPT_DEVICE bool prepare_scores() requires(Traits.fp8_qk()) {
    return prepare_fp8_scores<First>();
  }

  // These are in fp8_mainloop.cuh.
  template <bool First>
  RAPT_DEVICE void while_fp8_qk_runs(bool ends_last_step);
  template <bool First>
  RAPT_DEVICE bool prepare_fp8_scores();
  template <bool First>
  RAPT_DEVICE void end_fp8_step(bool needs_rescale);
  RAPT_DEVICE void hide_unseen_keys();

  RAPT_DEVICE void apply_mask(const core::WorkTile& work, int first_row) {
    if constexpr (Traits.mask_stages > 0) {
      if (Traits.only_hides || stages_mask_) {
        shared_.masks.consumer_wait(mask_at_);
        if constexpr (Traits.only_hides)
          add_staged_mask<core::Element::boolean>(scores_, shared_.masks.tile(mask_at_), first_row);
        else
          add_staged_mask<E>(scores_, job_.problem.mask, shared_.masks.tile(mask_at_), first_row);
        ptx::fence_proxy_async();  // or TMA could overtake those reads
        shared_.masks.consumer_release_by_lane(mask_at_++);
        return;
      }
    }
    add_mask<E, Traits.mask_stages == 0>(scores_, job_, work, first_row,
                                         flags_.tile() * Traits.keys);
  }

  RAPT_DEVICE void issue_pv() {
    const ptx::Descriptor<128> values(shared_.values.tile(value_at_).address, ValueTile::kBoxBytes);
    shared_.values.consumer_wait(value_at_);
    hint::fence_operand(o_accum_);
    hint::fence_operand(p_);
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < Traits.keys / 16; ++step) {
#pragma unroll
      for (int column = 0; column < Traits.v_dim; column += kValueColumns)
        ptx::wgmma<E, true>(reinterpret_cast<float(&)[kValueColumns / 2]>(o_accum_[column / 2]),
                            p_ + 4 * step,
                            values.at(ValueTile::step_offset(column / 16) + step * 16 * 128), true);
    }
    ptx::wgmma_commit();
  }

  RAPT_DEVICE void end_pv() {
    hint::fence_operand(o_accum_);
    hint::fence_operand(p_);
    shared_.values.consumer_release(value_at_++);
  }

  RAPT_DEVICE void store(const Softmax<HasModifiers>& softmax, const core::WorkTile& work,
                         const bool& stages) {
    if (is_e4m3(job_.problem.out)) [[unlikely]] {
      if constexpr (Traits.stages_out) {
        if (warp_uniform(stages) &&
            store_staged_e4m3(o_accum_, softmax, arguments_, work, shared_.out_tile(), first_row_))
          return;
      }
      if (finishes_rows(work)) return store_e4m3_rows(o_accum_, softmax, job_, work, first_row_);
    } else if constexpr (Traits.stages_out) {
      if (warp_uniform(stages) &&
          store_staged_rows<Traits.staged_element(E)>(o_accum_, softmax, arguments_, work,
                                                      shared_.out_tile(), first_row_))
        return;
    }
    store_rows<E, Traits.converts()>(o_accum_, softmax, job_, work, first_row_);
  }

  RAPT_DEVICE void epilogue(const Softmax<HasModifiers>& softmax, uint32_t at) {
    const core::WorkTile& work = shared_.work_slot(at).work;
    if constexpr (Traits.head_scales)
      apply_value_scale<Traits.path == InputPath::fp8_qk>(o_accum_, job_, work);
    store(softmax, work, shared_.work_slot(at).stages_rows);
    shared_.release_work(at);
  }

  const Arguments& arguments_;
  const Job& job_;
  const bool stages_mask_;
  Storage& shared_;
  TwoLevelAccumulator<Traits.v_dim / 2>& outer_accum_;
  const int consumer_;
  const int first_row_;
  uint32_t work_at_ = 0;
  uint32_t query_at_ = 0;
  uint32_t key_at_ = 0;
  uint32_t value_at_ = 0;
  uint32_t mask_at_ = 0;
  StageFlags flags_;
  StageFlags next_flags_{};
  std::conditional_t<Traits.fp8_qk(), Fp8Softmax, SpeculativeSoftmax<E, HasModifiers, 8>> softmax_;
  RowScales scales_;
  uint32_t odd_scales_ = 0;  // the lanes whose head scales cannot fold into exp2
  uint32_t queries_[4 * QueryTile::kSteps];
  float scores_[kScores];
  uint32_t p_[Traits.keys / 4];
  float o_accum_[Traits.v_dim / 2];
};

}  // namespace rapt::cuda::sm90
