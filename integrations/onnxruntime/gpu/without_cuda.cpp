// The GPU runtime of a build that has no CUDA code.
#include <stdexcept>

#include "onnxruntime/gpu/runtime.hpp"

namespace rapt::ort::gpu {
namespace {

[[noreturn]] void refuse() {
  throw std::runtime_error(
      "this build of rapt has no CUDA code; RAPT_CUDA_ARCHITECTURES names the GPUs to build for");
}

}  // namespace

int count() { refuse(); }
Stream stream_of(int) { refuse(); }
void synchronize(const Stream&) { refuse(); }
void* allocate(int, size_t) { refuse(); }
void release(int, void*) noexcept {}
void copy(const Stream&, void*, const void*, size_t) { refuse(); }
void scatter(const Stream&, const Scatter&) { refuse(); }

}  // namespace rapt::ort::gpu
