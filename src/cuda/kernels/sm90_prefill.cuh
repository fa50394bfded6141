// Prefill on Hopper's wgmma and TMA. See docs/kernels/sm90_prefill.md.
#pragma once

#include "cuda/kernels/sm90_producer.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/tile/output.cuh"

namespace rapt::cuda::sm90 {

// One warpgroup's 64 rows of each work.
template <core::Element E, bool General, Design D>
class Consumer {
 public:
  RAPT_DEVICE Consumer(const Arguments& arguments, Shared<D>& shared, int warp)
      : job_(arguments.job),
        stages_mask_(arguments.stages_mask),
        shared_(shared),
        group_(warp / 4),
        first_row_(16 * warp) {}

  RAPT_DEVICE void run() {
    if (group_ == D.groups - 1) pass_turn();
    for (ItemKind kind; (kind = await_kind(item_at_)) != ItemKind::end;
         item_at_ = item_at_.next()) {
      softmax_ = {};
      clear(sums_);
      if (kind == ItemKind::attends) attend();
      finish(softmax_, item_at_);
    }
  }

 private:
  using Memory = Shared<D>;
  using ItemAt = Position<Memory::kItems>;

  // What the producer has prepared for the current tile, as make_scores asks for it.
  struct PreparedTile {
    Consumer& consumer;
    const core::Work& work;
    Position<D.stages> at;

    RAPT_DEVICE core::Corner corner() const {
      return consumer.shared_.corners[at.slot_of_two_laps()];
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
    start_scores();
    ptx::await_matmuls<0>();
    weigh_scores();
    pack_weights<E>(weights_, scores_);
    for (;;) {
#pragma unroll 1
      while (!step_.last())
        if (step()) softmax_.rescale(sums_);
      if (!D.chain || await_kind(item_at_.next()) != ItemKind::attends) break;
      const Softmax<General> ended = softmax_;
      const ItemAt ended_at = item_at_;
      softmax_ = {};
      item_at_ = item_at_.next();
      take_queries();
      step();
      finish(ended, ended_at);
      clear(sums_);
    }
    start_values();
    ptx::await_matmuls<0>();
    end_values();
  }

  // This tile's QK and the last tile's PV go out together; then the next warpgroup has the tensor
  // cores while this one takes the softmax. Returns whether the sums need rescaling.
  RAPT_DEVICE bool step() {
    await_keys();
    await_turn();
    start_scores();
    start_values();
    pass_turn();
    ptx::await_matmuls<1>();
    const bool rescale = weigh_scores();
    // The assembler lifts this wait above most of the exponentials. Holding it below is slower.
    ptx::pin(scores_);
    ptx::await_matmuls<0>();
    end_values();
    pack_weights<E>(weights_, scores_);
    return rescale;
  }

  RAPT_DEVICE ItemKind await_kind(ItemAt at) {
    return static_cast<ItemKind>(warp_uniform(static_cast<int>(shared_.await_item(at).kind)));
  }

  RAPT_DEVICE void await_turn() const { ptx::named_sync(1 + group_, 256); }
  RAPT_DEVICE void pass_turn() const {
    ptx::named_arrive(group_ == D.groups - 1 ? 1 : 2 + group_, 256);
  }

  RAPT_DEVICE typename Memory::QueryTile query_tile() const {
    return {ptx::shared_address(shared_.query_tiles[query_at_.slot()])};
  }

  RAPT_DEVICE void take_queries() {
    shared_.queries.await_full(query_at_);
    if constexpr (D.queries_in_registers) {
#pragma unroll
      for (int step = 0; step < D.qk_dim / 16; ++step)
        ptx::load_matrices(queries_ + 4 * step, query_tile().fragment(first_row_, step));
      __syncwarp();
      release_queries();
    }
  }

  RAPT_DEVICE void release_queries() {
    shared_.queries.release(query_at_);
    query_at_ = query_at_.next();
  }

  RAPT_DEVICE void await_keys() {
    shared_.keys.await_full(key_at_);
    step_ = shared_.steps[key_at_.slot()];
  }

  RAPT_DEVICE void start_scores() {
    const ptx::Descriptor queries(query_tile().address + group_ * 64 * 128, 16);
    const ptx::Descriptor keys(ptx::shared_address(shared_.key_tiles[key_at_.slot()]), 16);
    if constexpr (D.queries_in_registers) ptx::pin(queries_);
    ptx::begin_matmuls();
#pragma unroll
    for (int step = 0; step < D.qk_dim / 16; ++step) {
      const uint64_t b = keys.at(Memory::KeyTile::step_offset(step));
      if constexpr (D.queries_in_registers)
        ptx::wgmma<E>(scores_, queries_ + 4 * step, b, step > 0);
      else
        ptx::wgmma<E>(scores_, queries.at(Memory::QueryTile::step_offset(step)), b, step > 0);
    }
    ptx::commit_matmuls();
    step_ = {warp_uniform(step_.bits)};
  }

  RAPT_DEVICE bool weigh_scores() {
    ptx::pin(scores_);
    const core::Work& work = shared_.items[item_at_.slot()].work;
    const PreparedTile tile{*this, work, key_at_};
    shared_.keys.release(key_at_);
    key_at_ = key_at_.next();
    if (!D.queries_in_registers && step_.last()) release_queries();
    make_scores<General>(scores_, job_, work, first_row_, step_.tile() * D.keys, step_.needs(),
                         tile);
    return softmax_.weigh(scores_, job_);
  }

  RAPT_DEVICE void apply_mask(const core::Work& work, int first_row) {
    if constexpr (D.mask_stages > 0) {
      if (stages_mask_) {
        const typename Memory::MaskTile tile{
            ptx::shared_address(shared_.mask_tiles[mask_at_.slot()])};
        shared_.masks.await_full(mask_at_);
        add_staged_mask<E>(scores_, job_.problem.mask, tile, first_row);
        __syncwarp();
        shared_.masks.release(mask_at_);
        mask_at_ = mask_at_.next();
        return;
      }
    }
    add_mask<E, D.mask_stages == 0>(scores_, job_, work, first_row, step_.tile() * D.keys);
  }

  RAPT_DEVICE void start_values() {
    const ptx::Descriptor values(ptx::shared_address(shared_.value_tiles[value_at_.slot()]),
                                 Memory::ValueTile::kBoxBytes);
    shared_.values.await_full(value_at_);
    ptx::pin(sums_);
    ptx::pin(weights_);
    ptx::begin_matmuls();
#pragma unroll
    for (int step = 0; step < D.keys / 16; ++step)
      ptx::wgmma<E, true>(sums_, weights_ + 4 * step, values.at(step * 16 * 128), true);
    ptx::commit_matmuls();
  }

  RAPT_DEVICE void end_values() {
    ptx::pin(sums_);
    ptx::pin(weights_);
    shared_.values.release(value_at_);
    value_at_ = value_at_.next();
  }

  RAPT_DEVICE void finish(const Softmax<General>& softmax, ItemAt at) {
    store_rows<E>(sums_, softmax, job_, shared_.items[at.slot()].work, first_row_);
    shared_.release_item(at);
  }

  const Job& job_;
  const bool stages_mask_;
  Memory& shared_;
  const int group_;
  const int first_row_;
  ItemAt item_at_;
  Position<D.query_stages> query_at_;
  Position<D.stages> key_at_;
  Position<D.stages> value_at_;
  Position<Memory::kMaskSlots> mask_at_;
  Step step_;
  Softmax<General> softmax_;
  uint32_t queries_[D.qk_dim / 4];
  float scores_[D.keys / 2];
  uint32_t weights_[D.keys / 4];
  float sums_[D.v_dim / 2];
};

// The design comes as a type's member, since nvcc cannot name a kernel that takes a struct value.
template <core::Element E, bool General, class Choice>
__global__ __launch_bounds__(Choice::kDesign.threads(),
                             1) void sm90_prefill(const __grid_constant__ Arguments arguments) {
  constexpr Design D = Choice::kDesign;
  extern __shared__ __align__(1024) char pipeline[];
  auto& shared = *reinterpret_cast<Shared<D>*>(pipeline);
  static_assert(sizeof(shared) <= 227 * 1024);
  const int warp = warp_uniform(static_cast<int>(threadIdx.x / 32));
  if (threadIdx.x == 0) shared.init(arguments.stages_mask ? 3 : 2);
  if (threadIdx.x == 32) {
    ptx::prefetch_map(arguments.q);
    ptx::prefetch_map(arguments.k);
    ptx::prefetch_map(arguments.v);
  }
  ptx::admit_next_kernel();
  ptx::fetch_argument(arguments.job);
  __syncthreads();
  if (warp != 0) ptx::await_earlier_writes();  // warp 0 first finds its work
  if (warp < 4) {
    ptx::shrink_registers<D.producer_registers()>();
    produce<General>(arguments, shared, warp);
  } else {
    ptx::grow_registers<D.consumer_registers()>();
    Consumer<E, General, D>(arguments, shared, warp - 4).run();
  }
}

}  // namespace rapt::cuda::sm90
