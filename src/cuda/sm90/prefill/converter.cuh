// The Hopper prefill's converter warpgroups, which ready 8-bit tiles for the matmuls.
#pragma once

#include "cuda/sm90/prefill/pipeline.cuh"
#include "cuda/sm90/prefill/requantize.cuh"

namespace rapt::cuda::sm90 {

// Takes a work's tiles through some parts, each of which has begin(), fetch(), settle() and
// convert(). A tile's scales are fetched while the one before is converted.
template <class... Parts>
RAPT_DEVICE void convert_tiles(const core::WorkTile& work, uint32_t& at, Parts... parts) {
  const int bottom = warp_uniform(work.key_tiles.begin);
  int tile = warp_uniform(work.key_tiles.end - 1);
  (parts.begin(work), ...);
  (parts.fetch(work, tile), ...);
  for (; tile >= bottom; --tile, ++at) {
    (parts.settle(), ...);
    (parts.fetch(work, max(tile - 1, bottom)), ...);
    (parts.convert(work, tile, at), ...);
  }
}

template <class Widener, class From, class To>
struct WideningPart {
  const core::Problem& problem;
  From& from;
  To& to;
  Widener widener;

  RAPT_DEVICE void begin(const core::WorkTile& work) { widener.begin(problem, work); }
  RAPT_DEVICE void fetch(const core::WorkTile& work, int tile) {
    widener.fetch(problem, work, tile);
  }
  RAPT_DEVICE void settle() { widener.settle(); }
  RAPT_DEVICE void convert(const core::WorkTile& work, int tile, uint32_t at) {
    from.await_full(at);
    to.await_free(at);
    widener.widen(problem, work, tile, from.tile(at), to.tile(at));
    to.publish(at);
    from.release_by_lane(at);
    __syncwarp();
  }
};

// The largest of one converter's values. Two calls in a row must not use the same `of_warps`.
template <KernelTraits D>
RAPT_DEVICE uint32_t top_over_warpgroup(int converter, uint32_t* of_warps, uint32_t own) {
  of_warps[ptx::unhoisted_thread() / 32 % 4] = __reduce_max_sync(kWholeWarp, own);
  ptx::named_sync(1 + D.groups + converter, 128);  // after the barriers of the consumers' turns
  const uint4 all = *reinterpret_cast<const uint4*>(of_warps);
  return warp_uniform(max(max(all.x, all.y), max(all.z, all.w)));
}

template <KernelTraits D>
struct LevellingPart {
  using Scales = BlockScales<D.keys, D.qk_dim>;

  const core::Problem& problem;
  Shared<D>& shared;
  int level_of_keys;
  bool& failed;
  ScaleRows rows;
  Scales scales;
  typename Scales::Packed shifts;

  RAPT_DEVICE void begin(const core::WorkTile& work) {
    rows.begin(problem, problem.k, work, false);
  }

  RAPT_DEVICE const uint8_t* row_of(const core::WorkTile& work, int tile) const {
    return rows.near(problem, problem.k, work, uint32_t(tile) * D.keys + Scales::row(), false);
  }

  RAPT_DEVICE void fetch(const core::WorkTile& work, int tile) {
    scales.fetch_along_row(row_of(work, tile), problem.k, problem.qk_dim);
  }

  RAPT_DEVICE void settle() {
    failed |= static_cast<int>(scales.top()) > level_of_keys;
    shifts = in_each_byte<typename Scales::Packed>(level_of_keys) - scales.packed();
  }

  RAPT_DEVICE void convert(const core::WorkTile&, int, uint32_t at) {
    shared.keys.await_full(at);
    level<Scales>(shared.keys.tile(at), shifts);
    shared.levelled_keys.publish(at);
  }
};

template <core::Element E, KernelTraits D>
class Converter {
 public:
  RAPT_DEVICE Converter(const Arguments& arguments, Shared<D>& shared)
      : arguments_(arguments), problem_(arguments.job.problem), shared_(shared) {}

  // With Values, it converts those too.
  template <bool Values>
  RAPT_DEVICE void convert_keys() {
    bool failed = false;
    for_each_work([&](const core::WorkTile& work) {
      const auto run = [&](auto part) {
        if constexpr (Values)
          convert_tiles(work, at_, part, values<ValueWidener<E, D.keys, D.v_dim>>());
        else
          convert_tiles(work, at_, part);
      };
      if constexpr (D.feed == Feed::levelled) {
        const uint32_t at = query_at_++;
        if (Values) level_queries(work, at);
        LevellingPart<D> part{problem_, shared_, 0, failed};
        part.level_of_keys = choose_key_level(work, at, part);
        run(part);
      } else {
        if (Values) widen_queries(work);
        run(WideningPart<RowWidener<E, true, D.keys, D.qk_dim>, typename Shared<D>::KeyBytes,
                         typename Shared<D>::Keys>{problem_, shared_.key_bytes, shared_.keys});
      }
    });
    if constexpr (D.feed == Feed::levelled)
      arguments_.failed_blocks[gridDim.x + blockIdx.x] =
          top_over_warpgroup<D>(0, shared_.levels.tops_for_keys[0], failed);
  }

  // Each kind of V has a loop of its own, since a branch costs a lone warp some 50 cycles.
  RAPT_DEVICE void convert_values() {
    for_each_work([&](const core::WorkTile& work) {
      if constexpr (D.feed == Feed::levelled) level_queries(work, query_at_++);
      if constexpr (D.feed == Feed::widened) widen_queries(work);
      if constexpr (E == core::Element::bf16) {
        if (problem_.v.scaling == core::Scaling::blocks_of_tokens) {
          using Usual = ColumnWidener<D.keys, D.v_dim, true>;
          return Usual::is_usual(problem_, work)
                     ? convert_tiles(work, at_, values<Usual>())
                     : convert_tiles(work, at_, values<ColumnWidener<D.keys, D.v_dim>>());
        }
      }
      convert_tiles(work, at_, values<RowWidener<E, false, D.keys, D.v_dim>>());
    });
  }

 private:
  template <class Convert>
  RAPT_DEVICE void for_each_work(Convert convert) {
    shared_.for_each_item([&](const core::WorkTile& work, bool attends) {
      if (attends) convert(work);
    });
  }

  template <class Widener>
  RAPT_DEVICE auto values() {
    return WideningPart<Widener, typename Shared<D>::ValueBytes, typename Shared<D>::Values>{
        problem_, shared_.value_bytes, shared_.values};
  }

  using QueryScales = BlockScales<D.rows(), D.qk_dim>;

  RAPT_DEVICE int choose_key_level(const core::WorkTile& work, uint32_t at,
                                   LevellingPart<D> first_tile) {
    first_tile.begin(work);
    ptx::prefetch_to_l2(first_tile.row_of(work, work.key_tiles.end - 1));
    QueryScales queries;
    queries.fetch_for_queries(arguments_.job, work, 0);
    const uint32_t own_queries = unhoisted(queries.top());
    first_tile.fetch(work, work.key_tiles.end - 1);
    const uint32_t own_keys = first_tile.scales.top();
    const int top_of_queries =
        top_over_warpgroup<D>(0, shared_.levels.tops_for_keys[0], own_queries);
    const int top_of_keys = top_over_warpgroup<D>(0, shared_.levels.tops_for_keys[1], own_keys);
    const KeyLevel keys = key_level(arguments_.job, top_of_queries, top_of_keys);
    if (ptx::unhoisted_thread() % 128 == 0) shared_.levels.scale(at) = keys.scale;
    __syncwarp();
    return keys.byte;
  }

  // The converter of V does this, since it has less to do.
  RAPT_DEVICE void level_queries(const core::WorkTile& work, uint32_t at) {
    QueryScales scales;
    scales.fetch_for_queries(arguments_.job, work, 0);
    const uint32_t top = top_over_warpgroup<D>(
        D.converters - 1, shared_.levels.tops_for_queries[at % 2], scales.top());
    shared_.queries.await_full(at);
    level<QueryScales>(shared_.queries.tile(at),
                       in_each_byte<typename QueryScales::Packed>(top) - scales.packed());
    shared_.levelled_queries.publish(at);
  }

  RAPT_DEVICE void widen_queries(const core::WorkTile& work) {
    if (!shared_.widens_queries(problem_)) return;
    const uint32_t at = query_at_++;
    shared_.queries.await_free(at);
    cuda::widen_queries<E, D.rows(), 128>(arguments_.job, work, 0, shared_.queries.tile(at));
    shared_.queries.publish(at);
  }

  const Arguments& arguments_;
  const core::Problem& problem_;
  Shared<D>& shared_;
  uint32_t at_ = 0;
  uint32_t query_at_ = 0;
};

template <core::Element E, KernelTraits D>
RAPT_DEVICE void convert(const Arguments& arguments, Shared<D>& shared, int which) {
  Converter<E, D> converter(arguments, shared);
  if constexpr (D.feed == Feed::fp8)
    converter.convert_values();
  else if constexpr (D.converters == 1)
    converter.template convert_keys<true>();
  else
    which == 0 ? converter.template convert_keys<false>() : converter.convert_values();
}

}  // namespace rapt::cuda::sm90
