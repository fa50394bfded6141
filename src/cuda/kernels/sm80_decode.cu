// Which problems decode takes, and how many blocks share them.
#include <bit>
#include <cstdlib>
#include <numeric>

#include "cuda/backend.hpp"
#include "cuda/host/tensor_cores.hpp"
#include "cuda/kernels/sm80_decode.cuh"

namespace rapt::cuda {
namespace {

constexpr int kMostQueries = 16;

int knob(const char* name, int usual) { const char* text = std::getenv(name); return text ? std::atoi(text) : usual; }

// The longest that a sequence's queries are likely to be. A packed batch can be longer only if some
// of its sequences are empty, and then takes more tiles.
int32_t likely_queries(const core::Problem& problem) {
  const int64_t others = problem.queries.storage == core::Storage::packed ? problem.batch - 1 : 0;
  return static_cast<int32_t>(core::clamp<int64_t>(problem.queries.capacity - others, 1, core::kMaxTokens));
}

template <class V>
struct Call {
  using Shape = decode::Shape<V::kQkDim, V::kVDim>;
  PreparedJob prepared;
  core::Teams teams{.count = 0};
  core::Segment* cuts = nullptr;

  Call(const core::Problem& problem, const core::Device& device, void* workspace)
      : prepared(problem,
                 core::make_decode_tiling(problem, likely_queries(problem), decode::kMostRows, Shape::kKeys),
                 workspace) {
    const int blocks = resident_blocks(device, Shape::kSharedBytes, knob("K_BLOCKS", 2));
    if (problem.num_splits > 0)
      prepared.schedule(device, blocks);
    else
      form_teams(problem, blocks);
  }

  void form_teams(const core::Problem& problem, int blocks) {
    const core::Tiling& tiling = prepared.job.tiling;
    teams.members = core::lesser(std::gcd(tiling.head_groups, knob("K_MEMBERS", 8)), int(std::bit_floor(unsigned(blocks))));
    teams.least_share = knob("K_LEAST", 2);
    const int64_t lane_cells = core::ceil_div<int64_t>(problem.keys.capacity, tiling.keys);
    const int64_t lanes = core::ceil_div<int64_t>(likely_queries(problem), tiling.tokens) * problem.batch *
                          (tiling.head_groups / teams.members);
    teams.count = static_cast<int32_t>(core::lesser<int64_t>(
        core::ceil_div<int64_t>(lanes * core::clamp<int64_t>(lane_cells, 1, 1 << 16), teams.least_share),
        blocks / teams.members));
    if (lane_cells <= 1 || teams.count == 1) return;

    prepared.reserve_partials(core::share_slots(tiling, teams));
    const int64_t likely_parts = core::ceil_div<int64_t>(teams.count, lanes) + 1;
    if (likely_parts * tiling.rows() * problem.v_dim <= knob("K_ALONE", 32768))
      prepared.reserve_counters(teams.count * teams.members);
    else
      cuts = prepared.arena.take<core::Segment>(2 * teams.count * teams.members);
  }

  void run(const core::Launch& launch) const {
    const unsigned row_warps = core::ceil_div(prepared.job.tiling.rows(), 16);
    const decode::Arguments arguments{prepared.job, teams, cuts, int32_t(std::bit_ceil(row_warps))};
    Grid grid = prepared.grid(decode::kThreads, Shape::kSharedBytes);
    if (teams.count > 0) grid.blocks = teams.count * teams.members;
    prepared.run(launch, [&] {
      launch_kernel<decode::sm80_decode<V::kElement, V::kGeneral, Shape>>(grid, arguments, launch);
    });
    if (cuts != nullptr)
      launch_kernel<decode::combine_cuts>({2 * grid.blocks, decode::kCombineThreads}, arguments, launch);
  }
};

core::Verdict judge(const core::Problem& problem, const core::Device& device) {
  const core::Verdict verdict = judge_for_tensor_cores(problem);
  if (verdict.fit == core::Verdict::Fit::cannot) return verdict;
  if (problem.batch_invariant)
    return core::Verdict::cannot("its shares of the keys follow the whole batch, against batch_invariant");
  const int64_t queries = likely_queries(problem);
  if (queries > kMostQueries) return core::Verdict::defers("a sequence may have over 16 queries");
  if (device.architecture == 90 && queries > 1 && queries * problem.q_heads > int64_t{decode::kMostRows} * problem.kv_heads)
    return core::Verdict::defers("a KV head has over 64 query rows, which wgmma serves faster");
  return verdict;
}

}  // namespace

const core::Kernel sm80_decode{"sm80_decode", core::DeviceKind::cuda, is_sm80_or_later, judge,
                               variant_workspace<Call>, launch_variant<Call>};

}  // namespace rapt::cuda
