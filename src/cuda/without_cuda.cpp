// The CUDA backend of a build that has none.
#include "cuda/backend.hpp"
#include "cuda/ops/append.hpp"
#include "cuda/ops/merge.hpp"
#include "cuda/ops/prefix_plan.hpp"
#include "cuda/ops/quantize.hpp"
#include "cuda/ops/quantize_results.hpp"
#include "cuda/ops/steps.hpp"
#include "cuda/repack/repack.hpp"

namespace rapt::cuda {
namespace {

[[noreturn]] void refuse() {
  throw core::Error(
      core::Fault::unsupported,
      "the tensors are on a GPU, and this build of rapt has no CUDA code; it needs building "
      "again with nvcc on PATH, and with RAPT_CUDA_ARCHITECTURES where no GPU is present");
}

}  // namespace

int device_count() { return 0; }
core::Device describe_device(int) { refuse(); }
void copy_to_host(void*, const void*, size_t, const core::Launch&) { refuse(); }
void merge(const core::Merge&, const core::Launch&) { refuse(); }
void merge_and_quantize(const core::Merge&, const core::Operand&, const core::Launch&) { refuse(); }
void quantize_results(const core::QuantizeResults&, const core::Launch&) { refuse(); }
void plan_prefix(const core::PrefixPlan&, const core::Launch&) { refuse(); }
void copy(const core::Copies&, const core::Launch&) { refuse(); }
void rotate_and_append(const core::RotaryAppend&, const core::Launch&) { refuse(); }
void append_to_pages(const core::PagedAppend&, const core::Launch&) { refuse(); }
void run_items(const core::ItemStep&, const core::Launch&) { refuse(); }
void store_scores(const core::ScoreMatrix&, const core::Launch&) { refuse(); }
void convert(const core::Conversion&, const core::Launch&) { refuse(); }
void move_tiled_scales(const core::ScaleTiles&, const core::Launch&) { refuse(); }
void append(const core::Append&, const core::Launch&) { refuse(); }
void step_cache(const core::CacheStep&, const core::Launch&) { refuse(); }

const core::Kernel* repack::faster_kernel(const core::Problem&, const core::Device&,
                                          const core::Kernel&, Choose) {
  refuse();
}
core::Support repack::can_implement(const Route&) { refuse(); }
size_t repack::workspace_bytes(const Route&) { refuse(); }
void repack::launch(const Route&, const core::Launch&) { refuse(); }

}  // namespace rapt::cuda
