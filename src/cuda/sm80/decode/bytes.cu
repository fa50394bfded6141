// The stream-K kernels of decode's byte main loop.
#include "cuda/sm80/decode/launch.cuh"
#include "cuda/sm80/decode/mainloop_bytes.cuh"

namespace rapt::cuda::decode {
namespace {

struct Mainloops {
  template <class Visit>
  static auto with(const core::Problem& problem, Visit visit) {
    return with_byte_variant<256>(problem, [&]<int Dim, bool BlockScaled> {
      return visit(std::type_identity<ByteMainloop<Dim, BlockScaled>>{});
    });
  }
};

}  // namespace

const Launcher bytes = kLauncher<NamedCall, Mainloops>;

}  // namespace rapt::cuda::decode
