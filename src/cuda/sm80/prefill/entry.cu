// The mma.sync prefill's table entry, and its 16-bit kernels.
#include "cuda/sm80/prefill/launch.cuh"

namespace rapt::cuda {
using core::Feature;

constexpr auto launcher_for = by_input_width<sm80::Call, sm80::for_8_bit_inputs>;

extern constexpr core::Implementation sm80_prefill_kernel{
    .features =
        core::kHalfTypes | core::k8BitFormats | core::kRaggedBatches | core::kBands |
        core::kScoreModifiers |
        core::Features{Feature::key_ranges, Feature::sinks, Feature::lse, Feature::num_splits,
                       Feature::batch_invariant, Feature::some_sequences},
    .fast_paths = kSharedFastPaths,
    .can_implement = [](const core::Problem& problem,
                        const core::Device&) { return tensor_cores_can_implement(problem); },
    .workspace_bytes = chosen_workspace<launcher_for>,
    .launch = launch_chosen<launcher_for>};

}  // namespace rapt::cuda
