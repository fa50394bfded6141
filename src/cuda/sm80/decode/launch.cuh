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

// The widest load, up to 16 bytes, that suits every row of q, k and v. Where that is one element,
// the rows need not be contiguous.
inline int32_t load_bytes(const core::Problem& problem) {
  if (core::has_quantized_input(problem)) return 16;
  // Narrow loads gather q element by element, whatever their width.
  const bool wide = (problem.qk_dim | problem.v_dim) % 8 == 0 && has_aligned_rows(problem.q, 16);
  int32_t bytes = wide ? 16 : 8;
  for (const core::View* view : {&problem.k, &problem.v})
    while (bytes > 2 && !has_aligned_rows(*view, bytes)) bytes /= 2;
  return bytes;
}

template <class Mainloop>
struct Call {
  PreparedJob prepared;
  CtaGroups groups;
  FixedSplit fixed_split;
  SequenceSplits sequence_splits;
  WorkRange* fixup_list = nullptr;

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
    sequence_splits = make_sequence_splits(problem, tiling);
    const int64_t queries = sequence_splits.queries_with_slots(problem);
    const uint32_t bits = member_bits_for(tiling, ctas);
    const int64_t most_ranges =
        problem.query_capacity() * (tiling.head_groups >> bits) * sequence_splits.most;
    groups = {static_cast<uint32_t>(core::lesser<int64_t>(ctas >> bits, most_ranges)), bits};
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
    if (has_simple_lengths(problem) && problem.batch <= kThreads) {
      fixed_split = make_fixed_split(problem, tiling, groups, Mainloop::kSplitCost);
      fixed_split.is_chosen =
          fixed_split.groups_per_tile > 0 &&
          (problem.batch == 1 ||
           (core::kEqualLengths.serves(problem) && problem.left == core::kOpenWindow &&
            fixed_split.rule_for(groups, tile_blocks, tile_blocks * fixed_split.output_tiles) ==
                FixedSplit::Rule::equal));
    }
    const bool whole_tiles = core::kEqualLengths.serves(problem) && tiles % groups.workers() == 0;
    if (tile_blocks <= 1 || groups.count == 1 || whole_tiles) return;

    prepared.reserve_partials(partial_slots(tiling, groups));
    // In a ragged batch, the longest output tile may have many more splits than the mean.
    constexpr int64_t kLikelyRaggedSplits = 8;
    const int64_t likely_splits =
        core::greater<int64_t>(core::ceil_div<int64_t>(groups.workers(), tiles),
                               core::kEqualLengths.serves(problem) ? 1 : kLikelyRaggedSplits);
    if (fixup_steps(core::lesser(likely_splits, tile_blocks)) <= kMostFixupSteps)
      prepared.reserve_counters(groups.ctas());
    else
      fixup_list = prepared.arena.take<WorkRange>(2 * groups.workers());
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
    return {groups.ctas(), kThreads, kSharedBytes<Mainloop>, static_cast<int>(cluster_bits)};
  }

  void run(const core::Launch& launch) const {
    const unsigned row_warps = core::ceil_div(prepared.job.tiling.rows(), 16);
    const DecodeJob decode{prepared.job,
                           groups,
                           fixed_split,
                           sequence_splits,
                           fixup_list,
                           static_cast<int32_t>(std::bit_width(row_warps - 1)),
                           load_bytes(prepared.job.problem),
                           has_simple_lengths(prepared.job.problem)};
    prepared.run(launch, [&] {
      launch_kernel<sm80_decode<Mainloop>>(grid(groups.cluster_bits), decode, launch);
    });
    if (fixup_list != nullptr)
      launch_kernel<stream_k_fixup<Mainloop::V::kVDim>>({2 * groups.workers(), kThreads}, decode,
                                                        launch);
  }
};

// Calls visit(Variant<...>{}) with the direct main loop's head sizes that serve the problem.
template <core::Element E, InputPath I, class Visit>
auto with_direct_size(const core::Problem& problem, Visit visit) {
  return core::greater(problem.qk_dim, problem.v_dim) <= 64
             ? visit(Variant<E, true, 64, 64, I>{})
             : visit(Variant<E, true, 128, 128, I>{});
}

struct DirectHalfVariants {
  template <class Visit>
  static auto with(const core::Problem& problem, Visit visit) {
    return problem.q.element == core::Element::bf16
               ? with_direct_size<core::Element::bf16, InputPath::native>(problem, visit)
               : with_direct_size<core::Element::f16, InputPath::native>(problem, visit);
  }
};

// For a main loop that comes as a std::type_identity.
template <class Named>
using NamedCall = Call<typename Named::type>;

// Each is compiled in a file of its own.
extern const Launcher direct;
extern const Launcher one_range;
extern const Launcher staged;
extern const Launcher staged_8_bit;

}  // namespace rapt::cuda::decode
