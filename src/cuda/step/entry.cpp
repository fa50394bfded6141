// A step whose lengths only the device knows, as two launches: decode for the sequences with few
// queries, and a prefill for the others. Each ends at once if it finds none of its own.
#include <algorithm>

#include "cuda/backend.hpp"
#include "cuda/repack/costs.hpp"
#include "cuda/runtime/tensor_cores.hpp"
#include "cuda/runtime/tensor_map.hpp"
#include "cuda/sm80/decode/queries.hpp"

namespace rapt::cuda {
namespace {

using core::Feature;
using core::Support;

// Made on loading and never destroyed, as the kernel table is.
const auto* const rows = new std::vector(kernels());

// The first kernel that would take the problem by default, or null. The Hopper prefill relies on
// when decode lets it start, so no other kernel may come before it.
const core::Kernel* kernel_for(const core::Problem& problem, const core::Device& device) {
  const core::Features features = core::features_of(problem);
  const auto takes = [&](const core::Kernel& row) {
    const bool is_decode = std::string_view(row.name) == "sm80_decode";
    return is_decode == (problem.served.least == 0) && row.runs_on(device) &&
           row.features.includes(features) &&
           (row.is_default_for == nullptr || row.is_default_for(problem, device)) &&
           (row.can_implement == nullptr || row.can_implement(problem, device));
  };
  const auto found = std::ranges::find_if(*rows, takes);
  return found != rows->end() ? &*found : nullptr;
}

core::Problem serving(core::Problem problem, core::QueryCounts served) {
  problem.served = served;
  if (served.least > 0) problem.fills_out = problem.fills_lse = false;
  return problem;
}

// One of the two launches.
struct Half {
  core::Problem problem;
  const core::Kernel* kernel;

  Half(const core::Problem& whole, const core::Device& device, core::QueryCounts served)
      : problem(serving(whole, served)), kernel(kernel_for(problem, device)) {}

  [[nodiscard]] size_t workspace_bytes(const core::Device& device) const {
    return core::round_up(kernel->workspace_bytes(problem, device), core::kWorkspaceAlignment);
  }
};

struct Step {
  Half decodes;
  Half chunks;

  Step(const core::Problem& problem, const core::Device& device)
      : decodes(problem, device, {0, decode_most_queries(problem)}),
        chunks(problem, device, {decodes.problem.served.most + 1, core::kMaxTokens}) {}
};

Support can_implement(const core::Problem& problem, const core::Device& device) {
  if (problem.queries.storage != core::Storage::packed && !problem.queries.lens)
    return Support::cannot("every sequence has as many queries");
  if (problem.queries.capacity <= decode_most_queries(problem))
    return Support::cannot("no sequence can have more queries than a decode");
  const Step step(problem, device);
  if (step.decodes.kernel == nullptr)
    return Support::cannot("decode would not take the short sequences");
  if (step.chunks.kernel == nullptr)
    return Support::cannot("no prefill would take the long sequences");
  return {};
}

// With an FP8 QK it does. Dequantising k too is slower than decode's reads, but over few keys by
// less than a second launch takes.
bool prefill_reads_8_bits_fast(const core::Problem& problem) {
  constexpr double kFewKeys = 7.5e5;  // of all heads, in a full cache
  const double keys = static_cast<double>(problem.keys.capacity) * problem.batch * problem.kv_heads;
  return repack::suits_fp8_matmuls(problem) ||
         (keys <= kFewKeys && core::kUnmodifiedScores.serves(problem) &&
          dequantization_for(problem).path != InputPath::two_terms);
}

// It then also overlaps their reads with the chunks' matmuls.
bool prefill_reads_decodes_fast(const core::Problem& problem, const core::Device& device) {
  constexpr int32_t kKeysInTile = 128;
  // Without TMA, finding rows of up to this size takes longer than reading them.
  constexpr int32_t kShortRow = 64;
  if (device.architecture != 90) return false;
  if (core::has_quantized_input(problem))
    return keys_in_box(problem, kKeysInTile) > 0 && prefill_reads_8_bits_fast(problem);
  return keys_in_box(problem, kKeysInTile) > 0 ||
         (problem.qk_dim > kShortRow && core::kUnmodifiedScores.serves(problem) &&
          has_mappable_strides(problem.k) && has_mappable_strides(problem.v));
}

Support is_default_for(const core::Problem& problem, const core::Device& device) {
  // Only so does a sequence's kernel follow from its own length.
  if (problem.batch_invariant) return {};
  if (problem.queries.storage != core::Storage::packed)
    return Support::cannot("the queries are not packed");
  if (likely_queries(problem) <= decode_most_queries(problem)) {
    constexpr int64_t kFewRows = 32;
    if (problem.queries.capacity <= kFewRows)
      return Support::cannot("a second launch would cost more than so short a chunk could");
    return {};
  }
  if (problem.keys.storage == core::Storage::packed || problem.batch == 1)
    return Support::cannot("the batch is unlikely to hold decodes");
  if (prefill_reads_decodes_fast(problem, device))
    return Support::cannot("the prefill serves the decodes beside a chunk as fast");
  return {};
}

size_t workspace_bytes(const core::Problem& problem, const core::Device& device) {
  const Step step(problem, device);
  return step.decodes.workspace_bytes(device) + step.chunks.workspace_bytes(device);
}

void launch(const core::Problem& problem, const core::Launch& launch) {
  const Step step(problem, launch.device);
  step.decodes.kernel->launch(step.decodes.problem, launch);
  core::Launch second = launch;
  second.workspace =
      static_cast<char*>(launch.workspace) + step.decodes.workspace_bytes(launch.device);
  step.chunks.kernel->launch(step.chunks.problem, second);
}

}  // namespace

extern constexpr core::Implementation mixed_step_kernel{
    .features = core::kHalfTypes | core::k8BitFormats | core::kRaggedBatches | core::kBands |
                core::kScoreModifiers |
                core::Features{Feature::sinks, Feature::lse, Feature::num_splits,
                               Feature::batch_invariant, Feature::quantized_out},
    .can_implement = can_implement,
    .is_default_for = is_default_for,
    .workspace_bytes = workspace_bytes,
    .launch = launch};

}  // namespace rapt::cuda
