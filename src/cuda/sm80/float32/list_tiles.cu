// Lists the query tiles of a packed batch of many prompts. Nothing is split or sorted, so this
// takes a small part of the planning kernel's time.
#include "cuda/collective/unowned_rows.cuh"
#include "cuda/sm80/float32/launch.hpp"

namespace rapt::cuda::float32 {
namespace {

constexpr int kThreads = 512;
constexpr int kFillingCtas = 8;

__global__ __launch_bounds__(kThreads) void list_tiles(
    const __grid_constant__ Arguments arguments) {
  const core::Problem& problem = arguments.job.problem;
  ptx::pdl_trigger_and_wait(arguments);
  if (blockIdx.x > 0) return fill_unowned_rows<kThreads>(problem, blockIdx.x - 1, kFillingCtas);

  const core::Range mine = sequences_of_thread<kThreads>(problem.batch);
  const core::TokensBefore first = tokens_before<kThreads>(problem, mine);
  const auto for_each_sequence = [&](auto visit) {
    core::TokensBefore before = first;
    for (int index = mine.begin; index < mine.end; ++index) {
      const core::Span rows =
          core::find_span(problem.queries, index, index + 1 == problem.batch, before.queries);
      visit(PackedTile{index, arguments.tiles_of(rows), before});
      before = core::step_past(problem, index, before);
    }
  };
  int count = 0;
  int total = 0;
  for_each_sequence([&](PackedTile end) { count += end.tile; });
  PackedTile* to = arguments.packed_tiles + scan_cta<kThreads>(count, total);
  for_each_sequence([&](PackedTile each) {
    while (each.tile-- > 0) *to++ = each;
  });
  for (int64_t slot = total + threadIdx.x; slot < arguments.slots; slot += kThreads)
    arguments.packed_tiles[slot] = {};
}

}  // namespace

void launch_list_tiles(const Arguments& arguments, const core::Launch& launch) {
  const int ctas = 1 + (arguments.job.problem.fills_unowned_rows() ? kFillingCtas : 0);
  launch_kernel<list_tiles>({ctas, kThreads}, arguments, launch);
}

}  // namespace rapt::cuda::float32
