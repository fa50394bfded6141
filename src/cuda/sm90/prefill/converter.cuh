// The Hopper prefill's converter warpgroups, which dequantise or requantise 8-bit tiles between the
// producer and the consumers.
#pragma once

#include "cuda/sm90/prefill/fp8_guard.cuh"
#include "cuda/sm90/prefill/requantize.cuh"
#include "cuda/sm90/prefill/shared_storage.cuh"

namespace rapt::cuda::sm90 {

// Takes a work tile's key tiles through some steps, each of which has begin(), fetch(),
// await_scales() and convert(). A tile's scales are fetched while the one before is converted.
template <class... Steps>
RAPT_DEVICE void convert_tiles(const core::WorkTile& work, uint32_t& at, Steps... steps) {
  const int first_tile = warp_uniform(work.key_tiles.begin);
  int tile = warp_uniform(work.key_tiles.end - 1);
  (steps.begin(work), ...);
  (steps.fetch(work, tile), ...);
  for (; tile >= first_tile; --tile, ++at) {
    (steps.await_scales(), ...);
    (steps.fetch(work, max(tile - 1, first_tile)), ...);
    (steps.convert(work, tile, at), ...);
  }
}

template <class Dequantizer, class From, class To>
struct DequantizeStep {
  const core::Problem& problem;
  From& from;
  To& to;
  Dequantizer dequantizer;

  RAPT_DEVICE void begin(const core::WorkTile& work) { dequantizer.begin(problem, work); }
  RAPT_DEVICE void fetch(const core::WorkTile& work, int tile) {
    dequantizer.fetch(problem, work, tile);
  }
  RAPT_DEVICE void await_scales() { dequantizer.await_scales(); }
  RAPT_DEVICE void convert(const core::WorkTile& work, int tile, uint32_t at) {
    from.consumer_wait(at);
    to.producer_acquire(at);
    dequantizer.dequantize(problem, work, tile, from.tile(at), to.tile(at));
    to.producer_commit(at);
    from.consumer_release_by_lane(at);
    __syncwarp();
  }
};

// The largest of one converter's values. Two calls in a row must not use the same `of_warps`.
template <KernelTraits Traits>
RAPT_DEVICE uint32_t max_over_warpgroup(int converter, uint32_t* of_warps, uint32_t own) {
  of_warps[hint::no_hoist_thread() / 32 % 4] = __reduce_max_sync(kWholeWarp, own);
  ptx::named_sync(1 + Traits.consumers + converter, 128);  // after the ping-pong's barriers
  const uint4 all = *reinterpret_cast<const uint4*>(of_warps);
  return warp_uniform(max(max(all.x, all.y), max(all.z, all.w)));
}

template <KernelTraits Traits>
struct RequantizeStep {
  using Scales = BlockScales<Traits.keys, Traits.qk_dim>;

  const core::Problem& problem;
  SharedStorage<Traits>& shared;
  int key_scale;
  bool& failed;
  ScaleRows rows;
  Scales scales;
  typename Scales::Packed shifts;

  RAPT_DEVICE void begin(const core::WorkTile& work) {
    rows.begin(problem, problem.k, work, false);
  }

  RAPT_DEVICE const uint8_t* row_of(const core::WorkTile& work, int tile) const {
    return rows.near(problem, problem.k, work, uint32_t(tile) * Traits.keys + Scales::row(), false);
  }

  RAPT_DEVICE void fetch(const core::WorkTile& work, int tile) {
    scales.fetch_along_row(row_of(work, tile), problem.k, problem.qk_dim);
  }

  RAPT_DEVICE void await_scales() {
    failed |= static_cast<int>(scales.largest()) > key_scale;
    shifts = in_each_byte<typename Scales::Packed>(key_scale) - scales.packed();
  }

  RAPT_DEVICE void convert(const core::WorkTile&, int, uint32_t at) {
    shared.keys.consumer_wait(at);
    requantize<Scales>(shared.keys.tile(at), shifts);
    shared.requantized_keys.producer_commit(at);
  }
};

template <core::Element E, KernelTraits Traits>
class Converter {
 public:
  RAPT_DEVICE Converter(const Arguments& arguments, SharedStorage<Traits>& shared)
      : arguments_(arguments), problem_(arguments.job.problem), shared_(shared) {}

  // With Values, it converts those too.
  template <bool Values>
  RAPT_DEVICE void convert_keys() {
    bool failed = false;
    for_each_attending([&](const core::WorkTile& work) {
      const auto run = [&](auto step) {
        if constexpr (Values)
          convert_tiles(work, at_, step, values<ValueDequantizer<E, Traits.keys, Traits.v_dim>>());
        else
          convert_tiles(work, at_, step);
      };
      if constexpr (Traits.path == InputPath::requantized_qk) {
        const uint32_t at = query_at_++;
        if (Values) requantize_queries(work, at);
        RequantizeStep<Traits> step{problem_, shared_, 0, failed};
        step.key_scale = warp_uniform(choose_key_scale(work, at, step));
        run(step);
      } else {
        if (Values) dequantize_queries(work);
        run(DequantizeStep<RowDequantizer<E, true, Traits.keys, Traits.qk_dim>,
                           typename SharedStorage<Traits>::KeyBytes,
                           typename SharedStorage<Traits>::Keys>{problem_, shared_.key_bytes,
                                                                 shared_.keys});
      }
    });
    if constexpr (Traits.path == InputPath::requantized_qk)
      failure_flag(arguments_, Failure::key_above_scale) =
          max_over_warpgroup<Traits>(0, shared_.requantize.maxima_for_keys[0], failed);
  }

  // Each kind of V has a loop of its own, since a branch costs a lone warp some 50 cycles.
  RAPT_DEVICE void convert_values() {
    for_each_attending([&](const core::WorkTile& work) {
      if constexpr (Traits.path == InputPath::requantized_qk) requantize_queries(work, query_at_++);
      if constexpr (Traits.path == InputPath::dequantized) dequantize_queries(work);
      if constexpr (E == core::Element::bf16) {
        if (problem_.v.scaling == core::Scaling::blocks_of_tokens) {
          using Branchless = ColumnDequantizer<Traits.keys, Traits.v_dim, true>;
          return Branchless::can_be_branchless(problem_, work)
                     ? convert_tiles(work, at_, values<Branchless>())
                     : convert_tiles(work, at_,
                                     values<ColumnDequantizer<Traits.keys, Traits.v_dim>>());
        }
      }
      convert_tiles(work, at_, values<RowDequantizer<E, false, Traits.keys, Traits.v_dim>>());
    });
  }

 private:
  template <class Convert>
  RAPT_DEVICE void for_each_attending(Convert convert) {
    shared_.for_each_work_tile([&](const core::WorkTile& work, bool attends) {
      if (attends) convert(work);
    });
  }

  template <class Dequantizer>
  RAPT_DEVICE auto values() {
    return DequantizeStep<Dequantizer, typename SharedStorage<Traits>::ValueBytes,
                          typename SharedStorage<Traits>::Values>{problem_, shared_.value_bytes,
                                                                  shared_.values};
  }

  using QueryScales = BlockScales<Traits.rows(), Traits.qk_dim>;

  RAPT_DEVICE int choose_key_scale(const core::WorkTile& work, uint32_t at,
                                   RequantizeStep<Traits> first_tile) {
    first_tile.begin(work);
    ptx::prefetch_to_l2(first_tile.row_of(work, work.key_tiles.end - 1));
    QueryScales queries;
    queries.fetch_for_queries(arguments_.job, work, 0);
    const uint32_t own_queries = hint::no_hoist(queries.largest());
    first_tile.fetch(work, work.key_tiles.end - 1);
    const uint32_t own_keys = first_tile.scales.largest();
    const int query_scale =
        max_over_warpgroup<Traits>(0, shared_.requantize.maxima_for_keys[0], own_queries);
    const int first_key_scale =
        max_over_warpgroup<Traits>(0, shared_.requantize.maxima_for_keys[1], own_keys);
    const KeyScale keys = key_scale_for(arguments_.job, query_scale, first_key_scale);
    if (hint::no_hoist_thread() % 128 == 0) shared_.requantize.scale(at) = keys.scale;
    __syncwarp();
    return keys.byte;
  }

  // The converter of V does this, since it has less to do.
  RAPT_DEVICE void requantize_queries(const core::WorkTile& work, uint32_t at) {
    QueryScales scales;
    scales.fetch_for_queries(arguments_.job, work, 0);
    const uint32_t query_scale = max_over_warpgroup<Traits>(
        Traits.converters - 1, shared_.requantize.maxima_for_queries[at % 2], scales.largest());
    shared_.queries.consumer_wait(at);
    requantize<QueryScales>(
        shared_.queries.tile(at),
        in_each_byte<typename QueryScales::Packed>(query_scale) - scales.packed());
    shared_.requantized_queries.producer_commit(at);
  }

  RAPT_DEVICE void dequantize_queries(const core::WorkTile& work) {
    if (!shared_.dequantizes_queries(problem_)) return;
    const uint32_t at = query_at_++;
    shared_.queries.producer_acquire(at);
    cuda::dequantize_queries<E, Traits.rows(), 128>(arguments_.job, work, 0,
                                                    shared_.queries.tile(at));
    shared_.queries.producer_commit(at);
  }

  const Arguments& arguments_;
  const core::Problem& problem_;
  SharedStorage<Traits>& shared_;
  uint32_t at_ = 0;
  uint32_t query_at_ = 0;
};

template <core::Element E, KernelTraits Traits>
RAPT_DEVICE void convert(const Arguments& arguments, SharedStorage<Traits>& shared, int which) {
  Converter<E, Traits> converter(arguments, shared);
  if constexpr (Traits.path == InputPath::fp8_qk)
    converter.convert_values();
  else if constexpr (Traits.converters == 1)
    converter.template convert_keys<true>();
  else
    which == 0 ? converter.template convert_keys<false>() : converter.convert_values();
}

}  // namespace rapt::cuda::sm90
