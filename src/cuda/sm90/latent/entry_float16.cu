// The latent kernel's variants for float16.
#include "cuda/sm90/latent/launch.cuh"

namespace rapt::cuda::sm90::latent {

const Launcher for_float16 = kLauncher<Call, Configs<core::Element::f16>>;

}  // namespace rapt::cuda::sm90::latent
