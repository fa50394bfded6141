// The host's side of decode: how many CTAs, in which groups and clusters, and which fix-up.
#pragma once

#include <bit>

#include "cuda/runtime/devices.hpp"
#include "cuda/runtime/tensor_cores.hpp"
#include "cuda/sm80/decode/kernel.cuh"
#include "cuda/sm80/decode/queries.hpp"

namespace rapt::cuda::decode {

// Up to this many steps of its loop, a fix-up by one CTA ends sooner than a second launch would.
inline constexpr int64_t kMostFixupSteps = 4;

// Later chips have them too, but only this one has run them.
inline bool has_clusters(const core::Device& device) {
  return device.architecture == 90 && has_machine_code_for(90);
}

// Whether some rows of 16-bit inputs are not whole, aligned chunks of 16 bytes.
inline bool needs_narrow_loads(const core::Problem& problem) {
  return !core::has_quantized_input(problem) &&
         !((problem.qk_dim | problem.v_dim) % 8 == 0 && has_aligned_rows(problem.q, 16) &&
           has_aligned_rows(problem.k, 16) && has_aligned_rows(problem.v, 16));
}

// For 16-bit inputs with contiguous rows.
inline InputEnds input_ends(const core::Problem& problem) {
  const auto end_of = [&](const core::View& view, const core::Tokens& tokens, int32_t heads,
                          int32_t dim) {
    const auto reach = [](int64_t count, int64_t stride) {
      return core::greater<int64_t>((count - 1) * stride, 0);
    };
    const bool paged = tokens.storage == core::Storage::paged;
    const int32_t sequences = tokens.storage == core::Storage::dense ? problem.batch : 1;
    const int64_t last_row =
        reach(paged ? problem.pages.pool_pages : sequences, view.outer_stride) +
        reach(heads, view.head_stride) +
        reach(paged ? problem.pages.page_size : tokens.capacity, view.token_stride);
    return reinterpret_cast<uintptr_t>(view.data) + 2 * (last_row + dim);
  };
  return {end_of(problem.q, problem.queries, problem.q_heads, problem.qk_dim),
          end_of(problem.k, problem.keys, problem.kv_heads, problem.qk_dim),
          end_of(problem.v, problem.keys, problem.kv_heads, problem.v_dim)};
}

template <class Mainloop>
struct Call {
  PreparedJob prepared;
  CtaGroups groups;
  FixedSplit fixed_split;
  SequenceSplits sequence_splits;
  WorkRange* fixup_list = nullptr;
  bool weighs_tiles = false;
  bool takes_whole_tiles = false;

  Call(const core::Problem& problem, const core::Device& device, void* workspace)
      : prepared(
            problem,
            make_decode_tiling(problem, decode_tile_queries(problem), kMostRows, Mainloop::kKeys),
            workspace) {
    const int ctas = resident_ctas(device, kSharedBytes<Mainloop>, Mainloop::kResidentCtas);
    const int64_t query_tiles =
        int64_t{problem.batch} *
        core::ceil_div(decode_tile_queries(problem), prepared.job.tiling.tokens);
    if (core::splits_follow_batch(problem))
      split_by_batch(problem, device, query_tiles, ctas);
    else
      split_by_sequence(problem, ctas);
  }

  void split_by_sequence(const core::Problem& problem, int ctas) {
    const core::Tiling& tiling = prepared.job.tiling;
    sequence_splits = make_sequence_splits(problem, tiling, Mainloop::kRunsOn);
    const int64_t queries = sequence_splits.queries_with_slots(problem);
    const uint32_t bits = member_bits_for(tiling, ctas);
    const int64_t most_ranges =
        problem.query_capacity() * (tiling.head_groups >> bits) * sequence_splits.most;
    groups = {static_cast<uint32_t>(core::lesser<int64_t>(ctas >> bits, most_ranges)), bits};
    if (int64_t{problem.batch} * tiling.head_groups > ctas) sequence_splits.tile_cost = kTileCost;
    if (sequence_splits.most == 1) return;
    prepared.reserve_partials(queries * problem.q_heads * sequence_splits.most);
    prepared.reserve_counters(static_cast<int>(queries * tiling.head_groups));
  }

  void split_by_batch(const core::Problem& problem, const core::Device& device, int64_t query_tiles,
                      int ctas) {
    const core::Tiling& tiling = prepared.job.tiling;
    const int64_t tile_blocks = core::ceil_div<int64_t>(problem.keys.capacity, tiling.keys);
    const int64_t tiles = query_tiles * tiling.head_groups;
    groups = form_groups(tiling, query_tiles, tile_blocks, ctas);
    if (has_clusters(device) && tiling.rows() <= kMostClusterRows)
      prefer_clusters(device, query_tiles, tile_blocks);
    weighs_tiles = tiles > groups.workers();
    if (weighs_tiles) groups.output_tiles = static_cast<uint32_t>(tiles >> groups.member_bits);
    takes_whole_tiles = query_tiles == problem.batch && suits_whole_tiles(problem, tiles);
    if (takes_whole_tiles) {
      const CtaGroups one_each{static_cast<uint32_t>(tiles >> groups.member_bits),
                               groups.member_bits};
      fixed_split = make_fixed_split(problem, tiling, one_each, Mainloop::kSplitCost);
      fixed_split.is_chosen = true;
    } else if (has_simple_lengths(problem) && problem.batch <= kThreads) {
      fixed_split = make_fixed_split(problem, tiling, groups, Mainloop::kSplitCost);
      fixed_split.is_chosen =
          fixed_split.groups_per_tile > 0 &&
          (problem.batch == 1 ||
           (core::kEqualLengths.serves(problem) && problem.left == core::kOpenWindow &&
            fixed_split.rule_for(groups, tile_blocks, tile_blocks * fixed_split.output_tiles) ==
                FixedSplit::Rule::equal));
    }
    const bool even = core::kEqualLengths.serves(problem) && tiles % groups.workers() == 0;
    if (tile_blocks <= 1 || groups.count == 1 || even) return;

    prepared.reserve_partials(partial_slots(tiling, groups));
    // In a ragged batch, the longest output tile may have many more splits than the mean.
    constexpr int64_t kLikelyRaggedSplits = 8;
    const int64_t likely_splits =
        core::greater<int64_t>(core::ceil_div<int64_t>(groups.workers(), tiles),
                               core::kEqualLengths.serves(problem) ? 1 : kLikelyRaggedSplits);
    if (takes_whole_tiles ||
        fixup_steps(core::lesser(likely_splits, tile_blocks)) <= kMostFixupSteps)
      prepared.reserve_counters(groups.ctas());
    else
      fixup_list = prepared.arena.take<WorkRange>(2 * groups.workers());
  }

  // For many short tiles, counting the batch's work and splitting some would cost more than it
  // saves.
  [[nodiscard]] bool suits_whole_tiles(const core::Problem& problem, int64_t tiles) const {
    constexpr int32_t kMostSequences = 1024;  // each CTA reads all their lengths
    // A second wave that is nearly empty takes as long as a full one.
    const bool spills_over = tiles > groups.workers() && tiles < 2 * groups.workers();
    const int64_t most_blocks = spills_over ? 4 : 8;
    const core::Tiling& tiling = prepared.job.tiling;
    return has_simple_lengths(problem) && groups.cluster_bits == 0 &&
           (tiles > groups.workers() || problem.batch > kThreads) &&
           problem.batch <= core::lesser<int64_t>(kMostSequences, problem.query_capacity()) &&
           most_keys_in_reach(problem, tiling) <= most_blocks * tiling.keys;
  }

  [[nodiscard]] int64_t fixup_steps(int64_t splits) const {
    // Tiles that have room for more queries than are likely mostly hold one.
    const core::Tiling& tiling = prepared.job.tiling;
    const bool full = tiling.tokens <= likely_queries(prepared.job.problem) &&
                      likely_queries(prepared.job.problem) <= prepared.job.problem.served.most;
    const int rows =
        core::ceil_div<int>(full ? tiling.rows() : tiling.heads, groups.cluster_size());
    const bool wide = fixes_up_widely<kThreads>(rows, splits);
    return core::ceil_div(rows * (wide ? kVecStride : kVecs<Mainloop::V::kVDim>), kThreads) *
           core::ceil_div<int64_t>(splits, wide ? 4 : 16);
  }

  // A cluster merges its results far sooner than separate CTAs do, but its size is a power of 2, so
  // some of the GPU may idle. An output tile of several clusters pays for both kinds of merge. That
  // is worth it only where a few short tiles would leave the GPU nearly empty.
  void prefer_clusters(const core::Device& device, int64_t query_tiles, int64_t tile_blocks) {
    constexpr uint32_t kMostSplitTiles = 16;
    constexpr uint32_t kMostClustersInTile = 16;
    const core::Tiling& tiling = prepared.job.tiling;
    const int64_t blocks = query_tiles * tiling.head_groups * tile_blocks;
    const int64_t affordable =
        blocks * 8 / (kLeastBusyEighths * groups.ctas()) + Mainloop::kSplitCost;
    for (uint32_t bits = kMostClusterBits; bits > 0; --bits) {
      if (tile_blocks <= 1 << (bits - 1)) continue;
      const CtaGroups clusters =
          form_cluster_groups(tiling, query_tiles, tile_blocks, bits,
                              resident_clusters<sm80_decode<Mainloop>>(grid(bits), device));
      if (clusters.count == 0) continue;
      const bool few_tiles = clusters.output_tiles * clusters.members() <= kMostSplitTiles &&
                             clusters.count <= kMostClustersInTile * clusters.output_tiles;
      if ((clusters.count == clusters.output_tiles || few_tiles) &&
          blocks <= affordable * clusters.ctas()) {
        groups = clusters;
        return;
      }
    }
  }

  [[nodiscard]] Grid grid(uint32_t cluster_bits) const {
    const int64_t whole = takes_whole_tiles ? fixed_split.output_tiles << groups.member_bits : 0;
    return {core::greater<int64_t>(groups.ctas(), whole), kThreads, kSharedBytes<Mainloop>,
            static_cast<int>(cluster_bits)};
  }

  void run(const core::Launch& launch) const {
    const unsigned row_warps = core::ceil_div(prepared.job.tiling.rows(), 16);
    const DecodeJob decode{prepared.job,
                           groups,
                           fixed_split,
                           sequence_splits,
                           fixup_list,
                           static_cast<int32_t>(std::bit_width(row_warps - 1)),
                           needs_narrow_loads(prepared.job.problem),
                           has_simple_lengths(prepared.job.problem),
                           weighs_tiles,
                           takes_whole_tiles,
                           input_ends(prepared.job.problem)};
    prepared.run(launch, [&] {
      launch_kernel<sm80_decode<Mainloop>>(grid(groups.cluster_bits), decode, launch);
    });
    if (fixup_list != nullptr)
      launch_kernel<stream_k_fixup<Mainloop::V::kVDim>>({2 * groups.workers(), kThreads}, decode,
                                                        launch);
  }
};

// For a main loop that comes as a std::type_identity.
template <class Named>
using NamedCall = Call<typename Named::type>;

// Each is compiled in a file of its own.
extern const Launcher bytes;
extern const Launcher direct;
extern const Launcher one_range;
extern const Launcher staged;
extern const Launcher staged_8_bit;

}  // namespace rapt::cuda::decode
