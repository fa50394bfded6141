// Which problems decode takes, and how many blocks share them.
#include <bit>

#include "cuda/backend.hpp"
#include "cuda/host/tensor_cores.hpp"
#include "cuda/kernels/sm80_decode.cuh"

namespace rapt::cuda {
namespace {

constexpr int kMostQueries = 16;

// The most partial values that one block adds up sooner than a second launch would.
constexpr int64_t kMostCombinedAlone = 20000;

// The longest that a sequence's queries are likely to be. A packed batch can be longer only if some
// of its sequences are empty, and then takes more tiles.
int32_t likely_queries(const core::Problem& problem) {
  const int64_t others = problem.queries.storage == core::Storage::packed ? problem.batch - 1 : 0;
  return static_cast<int32_t>(
      core::clamp<int64_t>(problem.queries.capacity - others, 1, core::kMaxTokens));
}

template <class V>
struct Call {
  using Shape = decode::Shape<V::kQkDim, V::kVDim>;
  PreparedJob prepared;
  core::Teams teams;
  core::Segment* cuts = nullptr;

  Call(const core::Problem& problem, const core::Device& device, void* workspace)
      : prepared(problem,
                 core::make_decode_tiling(problem, likely_queries(problem), decode::kMostRows,
                                          Shape::kKeys),
                 workspace) {
    const int blocks = resident_blocks(device, Shape::kSharedBytes, 2);
    if (problem.num_splits > 0)
      prepared.schedule(device, blocks);
    else
      share_out(problem, blocks);
  }

  void share_out(const core::Problem& problem, int blocks) {
    const core::Tiling& tiling = prepared.job.tiling;
    const int64_t lane_cells = core::ceil_div<int64_t>(problem.keys.capacity, tiling.keys);
    const int64_t query_tiles =
        int64_t{problem.batch} * core::ceil_div(likely_queries(problem), tiling.tokens);
    teams = core::form_teams(tiling, query_tiles, lane_cells, blocks);
    if (lane_cells <= 1 || teams.count == 1) return;

    prepared.reserve_partials(core::share_slots(tiling, teams));
    const int64_t likely_parts =
        core::ceil_div<int64_t>(teams.blocks(), query_tiles * tiling.head_groups);
    if (core::greater<int64_t>(likely_parts, 8) * tiling.rows() * problem.v_dim <=
        kMostCombinedAlone)
      prepared.reserve_counters(teams.blocks());
    else
      cuts = prepared.arena.take<core::Segment>(2 * teams.blocks());
  }

  void run(const core::Launch& launch) const {
    const unsigned row_warps = core::ceil_div(prepared.job.tiling.rows(), 16);
    const decode::Arguments arguments{prepared.job, teams, cuts,
                                      static_cast<int32_t>(std::bit_width(row_warps - 1)),
                                      decode::is_usual(prepared.job.problem)};
    Grid grid = prepared.grid(decode::kThreads, Shape::kSharedBytes);
    if (teams.count > 0) grid.blocks = teams.blocks();
    prepared.run(launch, [&] {
      launch_kernel<decode::sm80_decode<V::kElement, V::kGeneral, Shape>>(grid, arguments, launch);
    });
    if (cuts != nullptr)
      launch_kernel<decode::combine_cuts<V::kVDim>>({2 * grid.blocks, decode::kThreads}, arguments,
                                                    launch);
  }
};

double most_cells(const core::Problem& problem) {
  constexpr int kFewestKeys = 32;
  const core::Tiling tiling = core::make_decode_tiling(problem, 1, decode::kMostRows, kFewestKeys);
  return static_cast<double>(problem.query_capacity()) * tiling.head_groups *
         static_cast<double>(problem.keys.capacity / kFewestKeys + 2);
}

core::Verdict judge(const core::Problem& problem, const core::Device& device) {
  const core::Verdict verdict = judge_for_tensor_cores(problem);
  if (verdict.fit == core::Verdict::Fit::cannot) return verdict;
  if (problem.batch_invariant)
    return core::Verdict::cannot(
        "its shares of the keys follow the whole batch, against batch_invariant");
  if (problem.q_heads > 0 && most_cells(problem) > INT32_MAX)
    return core::Verdict::cannot("it counts the batch's key tiles in 32 bits");
  const int64_t queries = likely_queries(problem);
  if (queries > kMostQueries) return core::Verdict::defers("a sequence may have over 16 queries");
  if (device.architecture == 90 && queries > 1 &&
      queries * problem.q_heads > int64_t{decode::kMostRows} * problem.kv_heads)
    return core::Verdict::defers("a KV head has over 64 query rows, which wgmma serves faster");
  return verdict;
}

}  // namespace

const core::Kernel sm80_decode{"sm80_decode", core::DeviceKind::cuda,  is_sm80_or_later,
                               judge,         variant_workspace<Call>, launch_variant<Call>};

}  // namespace rapt::cuda
