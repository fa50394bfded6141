// The least that a GPU kernel needs: see docs/adding_a_kernel.md. Each thread computes one element
// of the output, so it is correct and very slow.
#include "core/scores.hpp"
#include "cuda/ptx/grid.cuh"
#include "cuda/runtime/launch.hpp"

namespace rapt::cuda {
namespace {

using core::Feature;
using core::Problem;

constexpr int kThreads = 128;
constexpr int64_t kMostBlocks = 1 << 16;

RAPT_DEVICE float load(const core::View& view, int64_t row, int32_t column) {
  return core::load_real<float>(view.data, view.element, row + column * view.dim_stride);
}

RAPT_DEVICE void attend(const Problem& problem, const core::Sequence& sequence, int32_t head,
                        int32_t query, int32_t column) {
  const core::RowScorer<float> scorer(problem, sequence, head, query);
  const int64_t q_row = core::query_offset(problem.q, sequence, head, query);
  const int32_t kv_head = head / problem.group();

  // The online softmax, one key at a time.
  core::SoftmaxState<float> state;
  float o_accum = 0;
  for (int32_t key = scorer.seen.begin; key < scorer.seen.end; ++key) {
    const core::KeyPlace place = core::find_key(problem, sequence, key);
    const int64_t k_row = core::key_offset(problem.k, place, kv_head);
    float dot = 0;
    for (int32_t dim = 0; dim < problem.qk_dim; ++dim)
      dot += load(problem.q, q_row, dim) * load(problem.k, k_row, dim);
    const float score = scorer.score(problem, dot, key);
    if (score == -INFINITY) continue;
    const auto next = state + core::SoftmaxState<float>{score, 1};
    const float value = load(problem.v, core::key_offset(problem.v, place, kv_head), column);
    o_accum = o_accum * state.rescale_to(next.row_max) + std::exp(score - next.row_max) * value;
    state = next;
  }

  // The epilogue applies the sink, and gives zeros to a row that saw no key.
  const auto result = core::finish_row(problem, sequence, head, query, state);
  const core::View& out = problem.out;
  core::store_real(out.data, out.element,
                   core::query_offset(out, sequence, head, query) + column * out.dim_stride,
                   o_accum * result.factor);
  if (column == 0) core::store_lse(problem, sequence, head, query, result.lse);
}

RAPT_SHARED int64_t count_outputs(const Problem& problem) {
  return problem.query_capacity() * problem.q_heads * problem.v_dim;
}

__global__ void __launch_bounds__(kThreads) minimal(const __grid_constant__ Problem problem) {
  ptx::pdl_trigger_and_wait(problem);
  for (int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x; index < count_outputs(problem);
       index += int64_t{gridDim.x} * kThreads) {
    const int64_t row = index / problem.v_dim;
    const int64_t batch_head = row / problem.queries.capacity;
    const auto sequence = static_cast<int32_t>(batch_head / problem.q_heads);
    attend(problem, core::find_sequence(problem, sequence, {}),
           static_cast<int32_t>(batch_head % problem.q_heads),
           static_cast<int32_t>(row % problem.queries.capacity),
           static_cast<int32_t>(index % problem.v_dim));
  }
}

core::Support can_implement(const Problem& problem, const core::Device& /*device*/) {
  // A single float32 sum loses accuracy over many keys.
  if (problem.keys.capacity > 4096) return core::Support::cannot("it takes at most 4096 keys");
  if (problem.v_dim == 0) return core::Support::cannot("it needs a head size above 0");
  return {};
}

void launch_minimal(const Problem& problem, const core::Launch& launch) {
  const DeviceGuard guard(launch.device.index);
  const int64_t blocks = core::ceil_div<int64_t>(count_outputs(problem), kThreads);
  launch_kernel<minimal>({core::lesser(blocks, kMostBlocks), kThreads}, problem, launch);
}

}  // namespace

extern constexpr core::Implementation cuda_minimal_kernel{
    .features = core::kHalfTypes | core::kBands | core::kScoreModifiers |
                core::Features{Feature::float32, Feature::sinks, Feature::lse},
    .can_implement = can_implement,
    .is_default_for = [](const Problem&,
                         const core::Device&) { return core::Support::cannot("it is an example"); },
    .workspace_bytes = [](const Problem&, const core::Device&) { return size_t{0}; },
    .launch = launch_minimal};

}  // namespace rapt::cuda
