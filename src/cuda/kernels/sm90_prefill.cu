// The Hopper prefill's tile shapes and its launch.
#include <numeric>

#include "cuda/backend.hpp"
#include "cuda/host/tensor_cores.hpp"
#include "cuda/host/tensor_map.hpp"
#include "cuda/kernels/sm90_prefill.cuh"

namespace rapt::cuda {
namespace {

constexpr sm90::Design design_for(int qk_dim, int v_dim, bool general) {
  const bool roomy = qk_dim <= 128;
  sm90::Design design{.qk_dim = qk_dim,
                      .v_dim = v_dim,
                      .keys = v_dim > 128 ? 80 : 128,
                      .groups = 2,
                      .stages = 2,
                      .query_stages = 1};
  if (general) {
    design.mask_stages = roomy ? 2 : 0;
  } else if (qk_dim <= 96) {
    // The softmax takes as long as the matmuls here, so a third warpgroup pays.
    design.groups = 3;
    design.keys = qk_dim <= 64 ? 128 : 96;
    design.stages = qk_dim <= 64 ? 4 : 2;
    design.query_stages = 2;
    design.chain = true;
  } else {
    design.queries_in_registers = design.chain = roomy;
  }
  return design;
}

int64_t outer_extent(const core::Problem& problem, const core::Tokens& tokens) {
  if (tokens.storage == core::Storage::paged) return problem.pages.pool_pages;
  return tokens.storage == core::Storage::dense ? problem.batch : 1;
}

void map_mask(sm90::Arguments& arguments) {
  const core::Problem& problem = arguments.job.problem;
  const core::Mask& mask = problem.mask;
  const MapExtents extents{core::lesser<int64_t>(mask.keys, problem.keys.capacity), problem.q_heads,
                           core::lesser<int64_t>(mask.queries, problem.queries.capacity),
                           problem.batch};
  arguments.stages_mask = mask && bytes_of(mask.element) <= 2 && has_aligned_rows(mask, 16) &&
                          has_mappable_strides(mask) && extents.dim > 0 && extents.tokens > 0;
  if (arguments.stages_mask)
    arguments.mask =
        make_tensor_map(mask, extents, arguments.job.tiling.heads, arguments.job.tiling.tokens);
}

sm90::Arguments make_arguments(const Job& job) {
  const core::Problem& problem = job.problem;
  sm90::Arguments arguments{.job = job, .box_keys = job.tiling.keys};
  arguments.q = make_tensor_map(problem.q,
                                {problem.qk_dim, problem.q_heads, problem.queries.capacity,
                                 outer_extent(problem, problem.queries)},
                                job.tiling.heads, job.tiling.tokens);
  arguments.k = arguments.v = arguments.q;
  int64_t tokens = problem.keys.capacity;
  if (tokens == 0) return arguments;
  if (problem.keys.storage == core::Storage::paged) {
    tokens = problem.pages.page_size;
    // A box is whole swizzle periods of 8 rows, from one page.
    const int common = std::gcd(problem.pages.page_size, job.tiling.keys);
    arguments.box_keys = common % 8 == 0 ? common : 0;
  }
  if (arguments.box_keys == 0) return arguments;
  const int64_t outer = outer_extent(problem, problem.keys);
  arguments.k = make_tensor_map(problem.k, {problem.qk_dim, problem.kv_heads, tokens, outer}, 1,
                                arguments.box_keys);
  arguments.v = make_tensor_map(problem.v, {problem.v_dim, problem.kv_heads, tokens, outer}, 1,
                                arguments.box_keys);
  return arguments;
}

template <class V>
struct Choice {
  static constexpr sm90::Design kDesign = design_for(V::kQkDim, V::kVDim, V::kGeneral);
};

template <class V>
struct Call {
  static constexpr sm90::Design kDesign = Choice<V>::kDesign;
  PreparedJob prepared;

  Call(const core::Problem& problem, const core::Device& device, void* workspace)
      : prepared(problem, core::make_tiling(problem, kDesign.rows(), kDesign.keys), workspace) {
    prepared.schedule(device, device.multiprocessors);
    if (!problem.uniform() || prepared.most_items() > device.multiprocessors)
      prepared.reserve_counters(1);
  }

  void run(const core::Launch& launch) const {
    sm90::Arguments arguments = make_arguments(prepared.job);
    if (kDesign.mask_stages > 0) map_mask(arguments);
    const Grid grid{core::lesser<int64_t>(prepared.most_items(), launch.device.multiprocessors),
                    kDesign.threads(), sizeof(sm90::Shared<kDesign>)};
    prepared.run(launch, [&] {
      launch_kernel<sm90::sm90_prefill<V::kElement, V::kGeneral, Choice<V>>>(grid, arguments,
                                                                             launch);
    });
  }
};

core::Verdict judge(const core::Problem& problem, const core::Device&) {
  const core::Verdict verdict = judge_for_tensor_cores(problem);
  if (verdict.fit == core::Verdict::Fit::cannot) return verdict;
  if (!has_mappable_strides(problem.q) || !has_mappable_strides(problem.k) ||
      !has_mappable_strides(problem.v))
    return core::Verdict::cannot("TMA needs strides from 0 to 2^40 bytes");
  if (problem.query_capacity() * problem.q_heads > (1 << 30) ||
      problem.keys.capacity > INT32_MAX - 256)
    return core::Verdict::cannot("it counts rows and tokens in 32 bits");
  return verdict;
}

}  // namespace

const core::Kernel sm90_prefill{
    "sm90_prefill",
    core::DeviceKind::cuda,
    [](const core::Device& device) { return device.architecture == 90; },
    judge,
    variant_workspace<Call>,
    launch_variant<Call>};

}  // namespace rapt::cuda
