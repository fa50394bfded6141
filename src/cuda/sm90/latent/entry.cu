// Which problems the latent kernel takes, and its launch.
#include "cuda/runtime/tensor_cores.hpp"
#include "cuda/runtime/tensor_map.hpp"
#include "cuda/sm90/latent/kernel.cuh"

namespace rapt::cuda {
namespace {

using namespace sm90::latent;
using core::Feature;
using core::Support;

constexpr HeadSizeLimit kUpTo576{9 * kBoxSize,
                                 "it needs head sizes that are multiples of 8, up to 576"};

struct Configs {
  template <class Visit>
  static auto with(const core::Problem& problem, Visit visit) {
    return problem.q.element == core::Element::bf16 ? sized<core::Element::bf16>(problem, visit)
                                                    : sized<core::Element::f16>(problem, visit);
  }

  template <core::Element E, class Visit>
  static auto sized(const core::Problem& problem, Visit visit) {
    const auto fits = [&](int qk_boxes, int v_boxes) {
      return problem.qk_dim <= qk_boxes * kBoxSize && problem.v_dim <= v_boxes * kBoxSize;
    };
    if (!core::kUnmodifiedScores.serves(problem))
      return fits(8, 8) ? visit(Config<E, true, 8, 8>{}) : visit(Config<E, true, 9, 9>{});
    if (fits(5, 4)) return visit(Config<E, false, 5, 4>{});
    if (fits(6, 6)) return visit(Config<E, false, 6, 6>{});
    if (fits(8, 8)) return visit(Config<E, false, 8, 8>{});
    if (fits(9, 8)) return visit(Config<E, false, 9, 8>{});
    return visit(Config<E, false, 9, 9>{});
  }
};

// Under batch_invariant the tiles may not follow the lengths.
int32_t queries_to_tile_for(const core::Problem& problem) {
  return problem.batch_invariant ? 2 * kBoxSize : likely_queries(problem);
}

// Of the tiling that fills its rows best and the one that keeps a KV head's query heads together,
// whichever has fewer tiles.
core::Tiling tiling_for(const core::Problem& problem, int rows) {
  const int32_t queries = queries_to_tile_for(problem);
  const auto tiles = [queries](const core::Tiling& tiling) {
    return int64_t{core::ceil_div(queries, tiling.tokens)} * tiling.head_groups;
  };
  const core::Tiling full = core::make_tiling(problem, rows, kBoxSize);
  core::Tiling together = full;
  for (together.heads = core::lesser(problem.group(), rows); problem.group() % together.heads != 0;)
    --together.heads;
  together.tokens = rows / together.heads;
  together.head_groups = problem.q_heads / together.heads;
  return tiles(together) < tiles(full) ? together : full;
}

template <class C>
struct Call {
  int cluster_bits;
  PreparedJob prepared;
  int clusters;

  // One CTA reads K faster than the L2 can serve all of them, so where a KV head has rows for two
  // CTAs, those form a cluster and share each load.
  Call(const core::Problem& problem, const core::Device& device, void* workspace)
      : cluster_bits(int64_t{queries_to_tile_for(problem)} * problem.group() > kBoxSize ? 1 : 0),
        prepared(problem, tiling_for(problem, kBoxSize << cluster_bits), workspace),
        clusters(cluster_bits == 0
                     ? device.multiprocessors
                     : core::greater(resident_clusters<sm90_latent<C>>(grid(1), device), 1)) {
    prepared.schedule(device, clusters);
  }

  [[nodiscard]] Grid grid(int64_t count) const {
    return {count << cluster_bits, kThreads, sizeof(SharedStorage<C>), cluster_bits};
  }

  [[nodiscard]] Arguments arguments() const {
    const core::Problem& problem = prepared.job.problem;
    Arguments arguments{.job = prepared.job,
                        .box_keys = keys_in_box(problem, kBoxSize),
                        .cluster_bits = cluster_bits,
                        .v_inside_k = core::has_v_inside_k(problem)};
    if (arguments.box_keys == 0) return arguments;
    arguments.k = make_key_map(problem, problem.k, problem.qk_dim, arguments.box_keys);
    arguments.v = make_key_map(problem, problem.v, problem.v_dim, arguments.box_keys);
    return arguments;
  }

  void run(const core::Launch& launch) const {
    prepared.run(launch, [&] {
      launch_kernel<sm90_latent<C>>(
          grid(core::lesser<int64_t>(prepared.most_work_tiles(), clusters)), arguments(), launch);
    });
  }
};

Support can_implement(const core::Problem& problem, const core::Device&) {
  if (const Support support = tensor_cores_can_implement(problem, kUpTo576); !support)
    return support;
  return has_32_bit_coordinates(problem);
}

Support is_default_for(const core::Problem& problem, const core::Device&) {
  if (core::greater(problem.qk_dim, problem.v_dim) > kUpTo256.most) return {};
  return Support::cannot("its boxes would be mostly empty at head sizes up to 256");
}

}  // namespace

extern constexpr core::Implementation sm90_latent_kernel{
    .features =
        core::kHalfTypes | core::kRaggedBatches | core::kBands | core::kScoreModifiers |
        core::Features{Feature::sinks, Feature::lse, Feature::num_splits, Feature::batch_invariant},
    .fast_paths = kSharedFastPaths,
    .can_implement = can_implement,
    .is_default_for = is_default_for,
    .workspace_bytes = variant_workspace<Call, Configs>,
    .launch = launch_variant<Call, Configs>};

}  // namespace rapt::cuda
