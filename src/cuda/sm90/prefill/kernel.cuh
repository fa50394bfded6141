// Prefill on Hopper's wgmma and TMA. See docs/kernels/sm90_prefill.md.
#pragma once

#include "cuda/collective/epilogue.cuh"
#include "cuda/collective/head_scales.cuh"
#include "cuda/collective/speculative_softmax.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/sm90/prefill/converter.cuh"
#include "cuda/sm90/prefill/producer.cuh"

namespace rapt::cuda::sm90 {

// One warpgroup's 64 rows of each work.
template <core::Element E, bool General, KernelTraits D>
class Consumer {
 public:
  RAPT_DEVICE Consumer(const Arguments& arguments, Shared<D>& shared,
                       TwoLevelAccumulator<D.v_dim / 2>& stowed, int warp)
      : job_(arguments.job),
        stages_mask_(arguments.stages_mask),
        shared_(shared),
        stowed_(stowed),
        group_(warp / 4),
        first_row_(16 * warp) {}

  RAPT_DEVICE void run() {
    if (group_ == D.groups - 1) pass_turn();
    for (ItemKind kind; (kind = shared_.await_item(item_at_)) != ItemKind::end; ++item_at_) {
      softmax_ = {};
      clear(sums_);
      if (kind == ItemKind::attends) attend();
      finish(softmax_, item_at_);
    }
  }

 private:
  using Memory = Shared<D>;
  using QueryTile = typename Memory::Queries::Tile;
  using KeyTile = typename Memory::Keys::Tile;
  using ValueTile = typename Memory::Values::Tile;
  // One instruction must fit the registers that a thread has at launch.
  static constexpr int kValueColumns = D.warpgroups() > 3 ? core::lesser(D.v_dim, 128) : D.v_dim;
  static constexpr core::Element kScoreElement = D.fp8_scores() ? core::Element::e4m3 : E;
  static constexpr bool kLevelled = D.feed == Feed::levelled;
  static constexpr int kScores = D.keys / 2;
  static_assert(!D.converts() || !General, "the registers would not suffice");

  // What the producer has prepared for the current tile, as make_scores asks for it.
  struct PreparedTile {
    Consumer& consumer;
    const core::WorkTile& work;
    uint32_t at;

    RAPT_DEVICE core::Corner corner() const {
      core::Corner own;
      if (lane_id() == 0) own = consumer.shared_.note(at).corner;
      return {{warp_uniform(own.band.begin), warp_uniform(own.band.end)},
              {warp_uniform(own.keys.begin), warp_uniform(own.keys.end)}};
    }
    template <int N>
    RAPT_DEVICE void apply_mask(float (&)[N], int first_row) const {
      consumer.apply_mask(work, first_row);
    }
  };

  // Runs this item, and those that can be chained to it. The last one is left to finish.
  RAPT_DEVICE void attend() {
    take_queries();
    await_keys();
    static_assert(!kLevelled || !(D.chain || D.queries_in_registers));
    if constexpr (kLevelled) scales_.of[0] = scales_.of[1] = shared_.levels.scale(query_at_);
    start_scores();
    ptx::wgmma_wait<0>();
    take_scores<true>();
    weigh();
    softmax_.keep_weights();
    if (!step_.last()) await_keys();
    for (;;) {
#pragma unroll 1
      while (!step_.last()) {
        const bool unusual = step<false>();
        const bool overflowed = softmax_.overflowed();
        if (unusual | overflowed) [[unlikely]]
          mend(unusual, overflowed);
        softmax_.keep_weights();
      }
      if (!D.chain || shared_.await_item(item_at_ + 1) != ItemKind::attends) break;
      const Softmax<General> ended = softmax_;
      const uint32_t ended_at = item_at_;
      softmax_ = {};
      ++item_at_;
      take_queries();
      await_keys();
      step<true>();
      softmax_.keep_weights();
      finish(ended, ended_at);
      clear(sums_);
    }
    start_values();
    ptx::wgmma_wait<0>();
    end_values();
  }

  // This tile's QK and the last tile's PV go out together; then the next warpgroup has the tensor
  // cores while this one takes the softmax. Returns what take_scores() does.
  template <bool First>
  RAPT_DEVICE bool step() {
    await_turn();
    start_scores();
    start_values();
    pass_turn();
    ptx::wgmma_wait<1>();
    const bool unusual = take_scores<First>();
    if (!step_.last()) await_keys();
    ptx::wgmma_wait<0>();
    end_values();
    weigh();
    return unusual;
  }

  RAPT_DEVICE void mend(bool unusual, bool overflowed) {
    if (unusual) {
      softmax_.rescale(sums_);
      stowed_.exchange(step_.stowing(), sums_, softmax_);
    }
    if (overflowed) {
      softmax_.correct(scores_, scales(), shared_.item(item_at_).work.sequence);
      softmax_.rescale(sums_);
      weigh();
    }
  }

  RAPT_DEVICE void weigh() { softmax_.weigh(weights_, scores_, scales(), sums_[0]); }

  RAPT_DEVICE RowScales scales() const {
    const float scale = Softmax<General>::scale_for(job_);
    return D.converts() ? scales_ : RowScales{{scale, scale}};
  }

  RAPT_DEVICE void await_turn() const {
    if constexpr (D.takes_turns()) ptx::named_sync(1 + group_, 256);
  }
  RAPT_DEVICE void pass_turn() const {
    if constexpr (D.takes_turns()) ptx::named_arrive(group_ == D.groups - 1 ? 1 : 2 + group_, 256);
  }

  RAPT_DEVICE void take_queries() {
    if constexpr (D.converts() && !kLevelled) take_head_scales();
    kLevelled ? shared_.levelled_queries.await_full(query_at_)
              : shared_.queries.await_full(query_at_);
    if constexpr (D.queries_in_registers) {
      const QueryTile tile = shared_.queries.tile(query_at_);
#pragma unroll
      for (int step = 0; step < QueryTile::kSteps; ++step)
        ptx::load_matrices(queries_ + 4 * step, tile.fragment(first_row_, step));
      __syncwarp();
      shared_.queries.release(query_at_++);
    }
  }

  RAPT_DEVICE RowScales head_scales() const {
    return with_head_scales(job_.scale_log2, job_, shared_.item(item_at_).work,
                            unhoisted(first_row_));
  }

  RAPT_DEVICE void take_head_scales() {
    scales_ = head_scales();
    odd_scales_ = __ballot_sync(
        kWholeWarp, !core::folds_into_exp2(scales_.of[0]) | !core::folds_into_exp2(scales_.of[1]));
    if (odd_scales_ != 0) scales_ = {{1, 1}};
  }

  RAPT_DEVICE void await_keys() {
    kLevelled ? shared_.levelled_keys.await_full(key_at_) : shared_.keys.await_full(key_at_);
    // In all lanes, the assembler would wait for it here.
    if (lane_id() == 0) next_step_ = shared_.note(key_at_).step;
  }

  RAPT_DEVICE void start_scores() {
    using Descriptor = ptx::Descriptor<KeyTile::kSpan>;
    const Descriptor queries(shared_.queries.tile(query_at_).from_row(64 * group_).address, 16);
    const Descriptor keys(shared_.keys.tile(key_at_).address, 16);
    if constexpr (D.queries_in_registers) ptx::pin(queries_);
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < KeyTile::kSteps; ++step) {
      const uint64_t b = keys.at(KeyTile::step_offset(step));
      if constexpr (D.queries_in_registers)
        ptx::wgmma<kScoreElement>(scores_, queries_ + 4 * step, b, step > 0);
      else
        ptx::wgmma<kScoreElement>(scores_, queries.at(QueryTile::step_offset(step)), b, step > 0);
    }
    ptx::wgmma_commit();
    step_ = {warp_uniform(next_step_.bits)};
  }

  // Readies this tile's dot products to be weighed. A usual tile takes one branch past it all.
  // Returns whether the sums must be rescaled or stowed.
  template <bool First>
  RAPT_DEVICE bool take_scores() {
    ptx::pin(scores_);
    const core::WorkTile& work = shared_.item(item_at_).work;
    const PreparedTile tile{*this, work, key_at_};
    shared_.keys.release(key_at_++);
    if (!D.queries_in_registers && step_.last()) shared_.queries.release(query_at_++);
    if (!General && !First && softmax_.settled() & (step_.extras() | odd_scales_) == 0)
      return false;
    if (odd_scales_ != 0) {
      const RowScales scales = head_scales();
#pragma unroll
      for (int i = 0; i < kScores; ++i) scores_[i] *= scales.of[i / 2 % 2];
    }
    make_scores<General>(scores_, job_, work, first_row_, step_.tile() * D.keys, step_.needs(),
                         tile);
    if (!First && softmax_.settled() & !step_.stowing().any()) return false;
    softmax_.settle(scores_, scales(), work.sequence);
    return true;
  }

  RAPT_DEVICE void apply_mask(const core::WorkTile& work, int first_row) {
    if constexpr (D.mask_stages > 0) {
      if (stages_mask_) {
        shared_.masks.await_full(mask_at_);
        add_staged_mask<E>(scores_, job_.problem.mask, shared_.masks.tile(mask_at_), first_row);
        shared_.masks.release_by_lane(mask_at_++);
        return;
      }
    }
    add_mask<E, D.mask_stages == 0>(scores_, job_, work, first_row, step_.tile() * D.keys);
  }

  RAPT_DEVICE void start_values() {
    const ptx::Descriptor<128> values(shared_.values.tile(value_at_).address, ValueTile::kBoxBytes);
    shared_.values.await_full(value_at_);
    ptx::pin(sums_);
    ptx::pin(weights_);
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < D.keys / 16; ++step) {
#pragma unroll
      for (int column = 0; column < D.v_dim; column += kValueColumns)
        ptx::wgmma<E, true>(reinterpret_cast<float(&)[kValueColumns / 2]>(sums_[column / 2]),
                            weights_ + 4 * step,
                            values.at(ValueTile::step_offset(column / 16) + step * 16 * 128), true);
    }
    ptx::wgmma_commit();
  }

  RAPT_DEVICE void end_values() {
    ptx::pin(sums_);
    ptx::pin(weights_);
    shared_.values.release(value_at_++);
  }

  RAPT_DEVICE void finish(const Softmax<General>& softmax, uint32_t at) {
    const core::WorkTile& work = shared_.item(at).work;
    if constexpr (D.converts()) apply_value_scale(sums_, job_, work);
    store_rows<E, D.converts()>(sums_, softmax, job_, work, first_row_);
    shared_.release_item(at);
  }

  const Job& job_;
  const bool stages_mask_;
  Memory& shared_;
  TwoLevelAccumulator<D.v_dim / 2>& stowed_;
  const int group_;
  const int first_row_;
  uint32_t item_at_ = 0;
  uint32_t query_at_ = 0;
  uint32_t key_at_ = 0;
  uint32_t value_at_ = 0;
  uint32_t mask_at_ = 0;
  Step step_;
  Step next_step_{};
  SpeculativeSoftmax<E, General> softmax_;
  RowScales scales_;
  uint32_t odd_scales_ = 0;  // the lanes that have one
  uint32_t queries_[4 * QueryTile::kSteps];
  float scores_[kScores];
  uint32_t weights_[D.keys / 4];
  float sums_[D.v_dim / 2];
};

RAPT_DEVICE bool any_block_failed(const Arguments& arguments) {
  ptx::pdl_trigger_and_wait();
  bool failed = false;
  for (int block = threadIdx.x; block < arguments.redoes; block += blockDim.x)
    failed |= arguments.failed_blocks[block] != 0;
  return __syncthreads_or(failed);
}

// The design comes as a type's member, since nvcc cannot name a kernel that takes a struct value.
template <class Choice>
__global__ __launch_bounds__(Choice::kTraits.threads(),
                             1) void sm90_prefill(const __grid_constant__ Arguments arguments) {
  constexpr KernelTraits D = Choice::kTraits;
  constexpr core::Element E = Choice::kElement;
  constexpr bool General = Choice::kGeneral;
  extern __shared__ __align__(1024) char pipeline[];
  auto& shared = *reinterpret_cast<Shared<D>*>(pipeline);
  static_assert(sizeof(shared) <= 227 * 1024);
  const int warp = warp_id();
  if constexpr (D.feed == Feed::widened) {
    if (arguments.redoes > 0 && !any_block_failed(arguments)) return;
  }
  if (threadIdx.x == 0) shared.init(arguments);
  shared.clear_spare_queries(arguments.job.tiling);
  if (threadIdx.x == 32) {
    ptx::prefetch_map(arguments.q);
    ptx::prefetch_map(arguments.k);
    ptx::prefetch_map(arguments.v);
  }
  ptx::pdl_trigger();
  ptx::fetch_argument(arguments.job);
  __syncthreads();
  if (warp != 0) ptx::pdl_wait();  // warp 0 first finds its work
  if (warp < 4) {
    ptx::setmaxnreg_dec<D.producer_registers>();
    produce<General>(arguments, shared, warp);
  } else if (D.converts() && warp >= 4 + 4 * D.groups) {
    if constexpr (D.converts()) {
      ptx::setmaxnreg_dec<D.converter_registers>();
      convert<E>(arguments, shared, warp / 4 - 1 - D.groups);
    }
  } else {
    ptx::setmaxnreg_inc<D.consumer_registers()>();
    TwoLevelAccumulator<D.v_dim / 2> stowed;
    Consumer<E, General, D>(arguments, shared, stowed, warp - 4).run();
  }
}

}  // namespace rapt::cuda::sm90
