// The Hopper prefill's converter warpgroup, which readies 8-bit tiles for the matmuls.
#pragma once

#include "cuda/kernels/sm90_levelling.cuh"
#include "cuda/kernels/sm90_pipeline.cuh"

namespace rapt::cuda::sm90 {

template <core::Element E, Design D>
class Converter {
 public:
  RAPT_DEVICE Converter(const Job& job, Shared<D>& shared) : job_(job), shared_(shared) {}

  RAPT_DEVICE void run() {
    shared_.for_each_item([&](const core::Work& work, bool attends) {
      if (attends) convert(work);
    });
  }

 private:
  static constexpr bool kLevels = D.feed == Feed::levelled;
  static constexpr bool kWidensKeys = D.feed == Feed::widened;
  static constexpr int kBarrier = 1 + D.groups;  // after the consumers' turns

  // In the consumers' order, which has K a tile ahead of V. Each one's scales are fetched before
  // the other is converted.
  RAPT_DEVICE void convert(const core::Work& work) {
    const int top = warp_uniform(work.key_tiles.end - 1);
    const int bottom = warp_uniform(work.key_tiles.begin);
    fetch_for_keys(work, top);
    convert_queries(work);
    for (int tile = top; tile >= bottom - 1; --tile) {
      if (tile < top) values_.fetch(job_, work, tile + 1);
      if (tile >= bottom) convert_keys();
      if (tile > bottom) fetch_for_keys(work, tile - 1);
      if (tile < top) widen(values_, shared_.value_bytes, shared_.values, value_at_++);
    }
  }

  RAPT_DEVICE void convert_queries(const core::Work& work) {
    if constexpr (kLevels) {
      BlockScales<D.rows(), D.qk_dim> scales;
      scales.fetch_for_queries(job_, work, 0);
      top_of_queries_ = warp_uniform(top_of(scales));
      shared_.queries.await_full(query_at_);
      level(shared_.queries.tile(query_at_), scales, top_of_queries_);
      shared_.levelled_queries.publish(query_at_++);
    } else if constexpr (kWidensKeys) {
      if (!shared_.widens_queries(job_.problem)) return;
      shared_.queries.await_free(query_at_);
      widen_queries<E, D.rows(), 128>(job_, work, 0, shared_.queries.tile(query_at_));
      shared_.queries.publish(query_at_++);
    }
  }

  RAPT_DEVICE void fetch_for_keys(const core::Work& work, int tile) {
    if constexpr (kLevels) key_scales_.template fetch_for_tile<true>(job_, work, tile);
    if constexpr (kWidensKeys) keys_.fetch(job_, work, tile);
  }

  RAPT_DEVICE void convert_keys() {
    if constexpr (kLevels) level_keys(key_at_++);
    if constexpr (kWidensKeys) widen(keys_, shared_.key_bytes, shared_.keys, key_at_++);
  }

  template <class TileWidener, class From, class To>
  RAPT_DEVICE void widen(TileWidener& widener, From& from, To& to, uint32_t at) {
    from.await_full(at);
    to.await_free(at);
    widener.widen(job_, from.tile(at), to.tile(at), shared_.converter.column_factors);
    to.publish(at);
    from.release(at);
    __syncwarp();
  }

  RAPT_DEVICE void level_keys(uint32_t at) {
    const uint32_t top = top_of(key_scales_);
    const float scale = levelled_scale(job_, top_of_queries_, top);
    shared_.keys.await_full(at);
    if (__any_sync(kWholeWarp, scale != 0)) {
      level(shared_.keys.tile(at), key_scales_, top);
    } else {
      auto* kept = shared_.converter.key_scales[shared_.keys.slot(at)] + key_scales_.first_block();
#pragma unroll
      for (int block = 0; block < key_scales_.kBlocks; ++block)
        kept[block][key_scales_.row()] = key_scales_[block];
    }
    shared_.note(at).levelled_scale = scale;
    shared_.levelled_keys.publish(at);
  }

  // The largest scale of the whole tile.
  template <class Scales>
  RAPT_DEVICE uint32_t top_of(const Scales& scales) {
    uint32_t top = 0;
#pragma unroll
    for (int block = 0; block < Scales::kBlocks; ++block) top = max(top, scales[block]);
    uint32_t* of_warps = shared_.converter.top_scales[tops_taken_++ % 2];
    of_warps[ptx::unhoisted_thread() / 32 % 4] = __reduce_max_sync(kWholeWarp, top);
    ptx::named_sync(kBarrier, 128);
    const uint4 all = *reinterpret_cast<const uint4*>(of_warps);
    return max(max(all.x, all.y), max(all.z, all.w));
  }

  const Job& job_;
  Shared<D>& shared_;
  uint32_t query_at_ = 0;
  uint32_t key_at_ = 0;
  uint32_t value_at_ = 0;
  uint32_t tops_taken_ = 0;
  uint32_t top_of_queries_ = 0;
  BlockScales<D.keys, D.qk_dim> key_scales_;
  Widener<E, true, D.keys, D.qk_dim> keys_;
  Widener<E, false, D.keys, D.v_dim> values_;
};

}  // namespace rapt::cuda::sm90
