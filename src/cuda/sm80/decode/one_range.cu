// The one-range decode's kernels.
#include "cuda/sm80/decode/launch.cuh"
#include "cuda/sm80/decode/one_range.cuh"

namespace rapt::cuda::decode {
namespace {

template <class V>
struct OneRangeCall {
  PreparedJob prepared;
  OneRangeGrid grid;

  OneRangeCall(const core::Problem& problem, const core::Device& device, void* workspace)
      : prepared(problem, make_one_range_tiling(problem, 1), workspace),
        grid(choose_one_range_grid(problem, device.multiprocessors)) {
    prepared.job.tiling.keys *= grid.warps;
    if (!grid.may_split()) return;
    prepared.reserve_partials(grid.ctas() * prepared.job.tiling.rows());
    prepared.reserve_counters(static_cast<int>(grid.ctas()));
  }

  template <int Warps, bool Plain = false>
  static void run_with(const OneRangeJob& decode, const core::Launch& launch) {
    launch_kernel<sm80_decode_one_range<V, Warps, Plain>>(
        {decode.grid.ctas(), 32 * Warps, kReductionBytes<V::kVDim, Warps>}, decode, launch);
  }

  void run(const core::Launch& launch) const {
    const OneRangeJob decode{prepared.job, grid};
    if (grid.warps == 1) return run_with<1>(decode, launch);
    if (is_plain(decode))
      return grid.warps == 4 ? run_with<4, true>(decode, launch)
                             : run_with<8, true>(decode, launch);
    grid.warps == 4 ? run_with<4>(decode, launch) : run_with<8>(decode, launch);
  }
};

}  // namespace

const Launcher one_range = kLauncher<OneRangeCall, DirectHalfVariants>;

}  // namespace rapt::cuda::decode
