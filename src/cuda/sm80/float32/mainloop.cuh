// The float32 kernels' loop over the keys of one work tile.
#pragma once

#include "cuda/collective/scattered_scores.cuh"
#include "cuda/sm80/float32/epilogue.cuh"
#include "cuda/sm80/float32/operands.cuh"
#include "cuda/sm80/float32/scores.cuh"

namespace rapt::cuda::float32 {

template <class Config>
class Mainloop {
 public:
  RAPT_DEVICE Mainloop(const Arguments& arguments, const core::WorkTile& work, const Reach& reach,
                       char* memory)
      : arguments_(arguments),
        job_(arguments.job),
        work_(work),
        reach_(reach),
        slices_(reinterpret_cast<Slice*>(memory)),
        row_warp_(Config::kRowWarps == 1 ? 0 : warp_id() % Config::kRowWarps),
        slice_(Config::kMostSlices == 1 ? 0 : warp_id() / Config::kRowWarps) {}

  RAPT_DEVICE void run() {
    const Walk walk = begin_walk();
    const bool has_rows =
        warp_uniform(first_row() < live_queries(work_).size() * job_.tiling.heads);
    Queries<Config> queries(own_slice().low_queries[row_warp_]);
    Softmax<true> softmax;
    float o_accum[kColumns / 2] = {};

    // Prologue: Q and the first tile of K become terms.
    int tile = tile_below(walk, reach_.key_tiles.end);
    core::KeyPlace place = find_key(walk, tile);
    take_queries(queries, [&] { load(keys(), place), prefetch(values(), place); });
    __syncthreads();
    store(keys(), place, kOfKeys);
    load(values(), place);

    while (tile >= 0) {
      // S = QK. Meanwhile V becomes terms, and the next K starts on its way.
      Matmuls::publish_tile();
      const int key_tile = walk.key_tile(job_, tile);
      TileNeeds needs;
      float scores[kKeys / 2];
      Matmuls::multiply_keys(scores, queries, tile_of(kOfKeys), has_rows, [&] {
        needs = walk.needs(job_, tiling_with<kKeys>(job_).tiles_within(reach_.by_all), key_tile);
        tile = tile_below(walk, tile);
        const core::KeyPlace next = find_key(walk, tile);
        store(values(), place, kOfValues);
        place = next;
        load(keys(), place);
      });
      queries.apply_scales(scores, own_slice().scales[kOfKeys]);
      if (slices() > 1) share_dots(scores);
      Matmuls::publish_tile();

      // The softmax.
      Weights<kKeys> p;
      if (has_rows) {
        if (slices() > 1) sum_dots(scores);
        if (warp_uniform(arguments_.modifies_every_tile | needs.edge | needs.mask))
          modify_scores(scores, key_tile * kKeys, needs);
        if (softmax.compute_p<core::Element::f32>(scores, job_)) softmax.rescale(o_accum);
        p.take(scores, own_slice().scales[kOfValues]);
      } else {
        p = {};
      }

      // O += PV. Meanwhile the next K becomes terms, and the next V starts on its way.
      Matmuls::multiply_values(
          o_accum, p, tile_of(kOfValues), has_rows & values().columns > 0,
          [&] {
            if (tile >= 0) store(keys(), place, kOfKeys);
          },
          [&] { load(values(), place); });
    }
    store_slice(o_accum, softmax, arguments_, work_, hint::no_hoist(first_row()),
                slice_ * kColumns);
  }

 private:
  using Matmuls = typename Config::Matmuls;
  using Slice = typename Config::Slice;
  using Tile = typename Config::Tile;
  static constexpr int kColumns = Config::kColumns;
  static constexpr int kKeys = Config::kKeys;
  static constexpr int kWarpKeys = Config::kWarpKeys;
  using Walk = std::conditional_t<Config::kServesLists, ListWalk<kKeys, true>, KeyWalk<true>>;
  static constexpr int kOfKeys = 0;
  static constexpr int kOfValues = 1;
  static constexpr core::KeyPlace kNowhere{-1, 0};

  static RAPT_DEVICE int slices() {
    return Config::kMostSlices == 1 ? 1 : static_cast<int>(blockDim.x) / (32 * Config::kRowWarps);
  }
  RAPT_DEVICE int first_row() const { return 16 * row_warp_; }
  RAPT_DEVICE Slice& own_slice() const { return slices_[slice_]; }
  RAPT_DEVICE Tile tile_of(int input) const {
    return {ptx::shared_address(own_slice().tiles[input % Config::kTiles])};
  }
  RAPT_DEVICE bool is_scattered() const { return Config::kServesLists && job_.scattered; }
  RAPT_DEVICE bool widens() const { return Matmuls::kTakesAnyType && arguments_.widens; }

  // What this slice adds to the dot products is a part of q.k, or of qv.v.
  RAPT_DEVICE Source dot_source(const core::Operand& of_qk, const core::Operand& of_qv) const {
    const bool is_qv =
        Config::kMostSlices > 1 && slice_ >= arguments_.k_slices && slice_ < arguments_.dot_slices;
    const int first = (is_qv ? slice_ - arguments_.k_slices : slice_) * kColumns;
    return {is_qv ? of_qv : of_qk, first,
            (is_qv ? job_.problem.v_dim : job_.problem.qk_dim) - first};
  }
  RAPT_DEVICE Source keys() const { return dot_source(job_.problem.k, job_.problem.v); }
  RAPT_DEVICE Source values() const {
    return {job_.problem.v, slice_ * kColumns, job_.problem.v_dim - slice_ * kColumns};
  }

  RAPT_DEVICE Walk begin_walk() const {
    if constexpr (Config::kServesLists)
      return {job_, work_, reach_};
    else
      return {job_, work_, reach_.key_tiles.begin};
  }

  // Negative after the last.
  RAPT_DEVICE int tile_below(const Walk& walk, int tile) const {
    tile = walk.below(job_, tile);
    return warp_uniform(walk.holds(tile) ? tile : -1);
  }

  // The lane's key among the warp's part of a tile.
  RAPT_DEVICE core::KeyPlace find_key(const Walk& walk, int tile) const {
    if (tile < 0) return kNowhere;
    const int key_tile = walk.key_tile(job_, tile);
    const int row = row_warp_ * kWarpKeys + own_lane() % kWarpKeys;
    const uint32_t key = is_scattered() ? reach_.key_in(job_, key_tile, row, reach_.by_any)
                                        : uint32_t(key_tile) * kKeys + row;
    if (!reach_.by_any.contains(key)) return kNowhere;
    return core::find_key(job_.problem, work_.sequence, static_cast<int32_t>(key));
  }

  RAPT_DEVICE RowPlace key_row(const core::Operand& operand, core::KeyPlace place) const {
    return {
        place.outer >= 0, core::key_offset(operand, place, work_.kv_head),
        core::scale_offset(operand, work_.sequence.index, place.outer, work_.kv_head, place.token)};
  }

  RAPT_DEVICE void prefetch(const Source& source, core::KeyPlace place) const {
    if (widens() || source.operand.dim_stride != 1) place = kNowhere;
    splitter_.prefetch(source, key_row(source.operand, place));
  }

  RAPT_DEVICE void load(const Source& source, core::KeyPlace place) {
    if (!arguments_.in_vectors) [[unlikely]]
      prefetch(source, place), place = kNowhere;
    splitter_.load(source, key_row(source.operand, place));
  }

  // Reads what load() could not.
  template <class Splitter, class AnyTile>
  RAPT_DEVICE void read_late(Splitter& splitter, const Source& source, const RowPlace& own,
                             AnyTile tile) const {
    widens() ? splitter.widen(source, own, tile) : splitter.load_elements(source, own);
  }

  RAPT_DEVICE void store(const Source& source, core::KeyPlace place, int input) {
    const Tile tile = tile_of(input).from_row(row_warp_ * kWarpKeys);
    if constexpr (Config::kTiles == 1) __syncwarp();
    if (!arguments_.in_vectors) [[unlikely]]
      read_late(splitter_, source, key_row(source.operand, place), tile);
    splitter_.store(tile, own_slice().scales[input] + row_warp_ * kWarpKeys);
  }

  // `meanwhile` runs while Q's loads are in flight.
  template <class Meanwhile>
  RAPT_DEVICE void take_queries(Queries<Config>& queries, Meanwhile meanwhile) {
    using QueryTile = typename Queries<Config>::Tile;
    const Source source = dot_source(job_.problem.q, job_.problem.qv);
    const QueryTile tile{tile_of(kOfKeys).address + row_warp_ * QueryTile::kBytes};
    float* scales = reinterpret_cast<float*>(own_slice().scales) + first_row();
    const Row row = find_row(job_, work_, first_row() + own_lane() % 16);
    RowPlace own{row.exists && row.query < work_.sequence.queries,
                 core::query_offset(source.operand, work_.sequence, row.head, row.query)};
    RowSplitter<16, kColumns> splitter;
    splitter.load(source, {own.exists && arguments_.in_vectors, own.data});
    meanwhile();
    if (!arguments_.in_vectors) [[unlikely]] {
      own.scales = core::query_scale_offset(source.operand, work_.sequence, row.head, row.query);
      read_late(splitter, source, own, tile);
    }
    splitter.store(tile, scales);
    __syncwarp();
    queries.take(tile, scales, is_scattered() ? 1 : job_.scale);
  }

  RAPT_DEVICE float4* dots_of(int slice) const {
    auto* exchanges = reinterpret_cast<typename Config::Exchange*>(slices_ + slices());
    return exchanges[slice].dots[row_warp_] + own_lane();
  }

  template <int N>
  RAPT_DEVICE void share_dots(const float (&dots)[N]) const {
    float4* to = dots_of(slice_);
#pragma unroll
    for (int i = 0; i < N; i += 4) to[8 * i] = {dots[i], dots[i + 1], dots[i + 2], dots[i + 3]};
  }

  // Every slice adds them in the same order, so all get the same softmax.
  template <int N>
  RAPT_DEVICE void sum_dots(float (&dots)[N]) const {
    clear(dots);
#pragma unroll 1
    for (int slice = 0; slice < arguments_.dot_slices; ++slice) {
      const float4* from = dots_of(slice);
#pragma unroll
      for (int i = 0; i < N; i += 4) {
        const float4 vec = from[8 * i];
        dots[i] += vec.x, dots[i + 1] += vec.y, dots[i + 2] += vec.z, dots[i + 3] += vec.w;
      }
    }
  }

  template <int N>
  RAPT_DEVICE void modify_scores(float (&scores)[N], int first_key, TileNeeds needs) const {
    if (is_scattered()) return detail::score_one_by_one(scores, job_, work_, 0, first_key);
    float32::modify_scores(scores, arguments_, work_, first_row(), first_key, needs);
  }

  const Arguments& arguments_;
  const Job& job_;
  const core::WorkTile& work_;
  const Reach& reach_;
  Slice* const slices_;
  const int row_warp_;
  const int slice_;
  RowSplitter<kWarpKeys, kColumns> splitter_;
};

}  // namespace rapt::cuda::float32
