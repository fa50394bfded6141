// The latent kernel's variants for bfloat16.
#include "cuda/sm90/latent/launch.cuh"

namespace rapt::cuda::sm90::latent {

const Launcher for_bfloat16 = kLauncher<Call, Configs<core::Element::bf16>>;

}  // namespace rapt::cuda::sm90::latent
