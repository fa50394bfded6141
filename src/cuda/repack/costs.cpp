#include "cuda/repack/costs.hpp"

#include <algorithm>

#include "cuda/runtime/tensor_cores.hpp"

namespace rapt::cuda::repack {
namespace {

// An H100's, in a microsecond. Earlier chips have fewer FLOP for each byte, so a copy that pays by
// these figures pays there too.
constexpr float kFlops = 7e8F;
constexpr float kCopiedBytes = 2.6e6F;

// In microseconds.
constexpr float kCopyStartTime = 3;
constexpr float kSelectionTime = 5;
constexpr float kSecondLaunchTime = 14;  // which may find nothing to do
constexpr float kRequantizingTime = 5;   // the survey, and the launch for marked heads
// For each row of an 8-bit q that the Hopper prefill dequantises, while its consumers wait.
constexpr float kQueryRowTime = 1.5e-4F;

constexpr float kWasteOfSlowerKernel = 1;
constexpr float kWasteOfSlowerKernelIn8Bits = 3;
constexpr float kWasteOfDequantizing = 0.35F;
constexpr float kWasteOfDequantizingBlocks = 0.5F;  // on Hopper
constexpr float kGainOfFp8Matmuls = 0.1F;
constexpr float kWasteOfGathering = 0.5F;
constexpr float kWasteOfSmallBoxes = 0.12F;

// No copy pays with fewer rows for each key.
constexpr int64_t kFewestRows = 128;

// A cache that a few chunks would fill is taken to be half full. A wider one says nothing of the
// lengths, so even a prompt's first chunk must gain, which has only its own keys.
int64_t likely_keys(const core::Problem& problem, int64_t queries) {
  constexpr int64_t kFewChunks = 16;
  const int64_t capacity = problem.keys.capacity;
  if (problem.keys.storage == core::Storage::dense && !problem.keys.lens) return capacity;
  const int64_t own = core::lesser(capacity, queries);
  const bool is_cache = problem.keys.storage != core::Storage::packed || problem.batch == 1;
  return is_cache && capacity <= kFewChunks * queries ? core::greater(own, capacity / 2) : own;
}

// What one row wastes on one key.
float wasted_time(const core::Problem& problem, float waste) {
  const int32_t columns = problem.qk_dim + problem.v_dim * (problem.has_qv() ? 2 : 1);
  return 2 * static_cast<float>(core::greater(columns, 1)) * waste / kFlops;
}

// For one token of one head, on the keys' side or on the queries'.
float copy_time(const core::Problem& problem, const Formats& formats, bool of_keys) {
  int64_t bytes = 0;
  for (size_t i = 0; i < kInputs.size(); ++i) {
    const Input& input = kInputs[i];
    if (input.of_keys != of_keys || !formats[i].is_needed) continue;
    bytes += formats[i].row_bytes() +
             int64_t{problem.*input.dim} * core::bytes_of((problem.*input.operand).element);
  }
  return static_cast<float>(bytes) / kCopiedBytes;
}

int32_t widest_head(const core::Problem& problem) {
  return core::greater(problem.qk_dim, problem.v_dim);
}

// The Hopper prefill's 8-bit variants are tuned at head size 128. Narrower ones lack a third
// consumer, 96 runs as 128, and wider ones have fewer keys in a tile.
float waste_of_dequantizing(const core::Problem& problem, const core::Device& device) {
  if (device.architecture != 90 || needs_latent_kernel(problem, device))
    return kWasteOfDequantizing;
  const int32_t widest = widest_head(problem);
  const float slowdown = widest <= 64 || widest > 128 ? 1.2F : widest <= 96 ? 1.4F : 1;
  const bool has_blocks = core::features_of(problem).has(core::Feature::mxfp8);
  const float at_128 = has_blocks                   ? kWasteOfDequantizingBlocks
                       : suits_fp8_matmuls(problem) ? 0
                                                    : kWasteOfDequantizing;
  const float waste = slowdown * (1 + at_128) - 1;
  // The zeros that fill a variant's head size take their time too.
  const int32_t filled = core::greater(core::round_up(widest, 32), 64);
  return waste * static_cast<float>(filled) / static_cast<float>(core::greater(widest, 1));
}

}  // namespace

// Hopper's TMA takes one box for each page, and none where a page is no multiple of 8.
float waste_of_pages(const core::Problem& problem, const core::Device& device) {
  if (device.architecture != 90 || problem.keys.storage != core::Storage::paged) return 0;
  if (core::features_of(problem).has(core::Feature::float32)) return 0;  // that kernel has no TMA
  if (may_skip_keys(problem)) return 0;
  const int32_t page = problem.pages.page_size;
  if (page % 8 != 0) return kWasteOfGathering;
  // The latent kernel has three warps to issue its boxes. In a step, the prefill gains more by
  // reading the decodes under the chunks' matmuls.
  const bool is_step = problem.queries.storage == core::Storage::packed && problem.batch > 1;
  return page % 32 != 0 && !is_step && !needs_latent_kernel(problem, device) ? kWasteOfSmallBoxes
                                                                             : 0;
}

float waste_in_place(const core::Problem& problem, const core::Device& device,
                     const Formats& formats, bool on_best_kernel) {
  if (formats.requantizes) return waste_of_dequantizing(problem, device) + kGainOfFp8Matmuls;
  const bool widens =
      formats.k().element != problem.k.element || formats.v().element != problem.v.element;
  if (!on_best_kernel) return widens ? kWasteOfSlowerKernelIn8Bits : kWasteOfSlowerKernel;
  return core::greater(widens ? waste_of_dequantizing(problem, device) : 0,
                       waste_of_pages(problem, device));
}

bool suits_fp8_matmuls(const core::Problem& problem) {
  const auto is_fp8 = [](const core::Operand& operand) {
    return operand.scaling == core::Scaling::per_head;
  };
  return is_fp8(problem.q) && is_fp8(problem.k) && is_fp8(problem.v) &&
         problem.q.element == core::Element::e4m3 && problem.k.element == core::Element::e4m3 &&
         core::kUnmodifiedScores.serves(problem);
}

// With narrow heads the softmax is the bound, and only the 16-bit variants have a third consumer
// for it. From 65 to 96 that takes the variant which applies no head's scale.
bool gains_by_fp8_matmuls(const core::Problem& problem) {
  return widest_head(problem) > (suits_fp8_matmuls(problem) ? 64 : 96);
}

bool reads_inputs_fast(const core::Problem& problem, const core::Device& device) {
  return !core::has_quantized_input(problem) && waste_of_pages(problem, device) == 0 &&
         std::ranges::all_of(std::array{&problem.q, &problem.k, &problem.v},
                             [&](auto* input) { return has_loadable_rows(*input, device); });
}

bool may_waste_time(const core::Problem& problem, const core::Device& device) {
  return int64_t{likely_queries(problem)} * problem.group() >= kFewestRows &&
         !reads_inputs_fast(problem, device);
}

Threshold threshold_for(const core::Problem& problem, const Formats& formats, float waste) {
  return {.rows = copy_time(problem, formats, true) / wasted_time(problem, waste)};
}

bool is_likely_to_gain(const core::Problem& problem, const core::Device& device, const Goal& goal,
                       float waste) {
  // A packed batch may be one long sequence among short ones, which only counts if it alone is
  // copied. Otherwise all are taken to have the mean length.
  const bool packed = problem.queries.storage == core::Storage::packed;
  const int64_t sequences = packed && !goal.any_gains ? 1 : problem.batch;
  const int64_t queries =
      goal.any_gains ? problem.query_capacity() / sequences : likely_queries(problem);
  const int64_t keys =
      goal.any_gains ? problem.keys.capacity / sequences : likely_keys(problem, queries);
  core::Problem alike = problem;
  alike.queries = {core::Storage::dense, queries, {}, {}};
  alike.keys = {core::Storage::dense, keys, {}, {}};
  alike.kv_starts = alike.q_offsets = {};
  alike.bottom_right |= bool{problem.q_offsets};
  alike.mask.queries = alike.mask.keys = core::kMaxTokens;
  const core::Sequence sequence = core::find_sequence(alike, 0, {});

  const float saved = (rows_per_key(alike, sequence) - goal.threshold.rows) *
                      wasted_time(problem, waste) * static_cast<float>(sequence.keys.size()) *
                      static_cast<float>(problem.kv_heads);
  const bool spares_dequantizing =
      device.architecture == 90 && core::is_quantized(problem.q) && !suits_fp8_matmuls(problem);
  const float spent =
      (copy_time(problem, goal.formats, false) - (spares_dequantizing ? kQueryRowTime : 0)) *
      static_cast<float>(queries * problem.q_heads);
  const Plan plan(problem, goal, nullptr);
  const int32_t rounds = problem.kv_heads / plan.heads_in_round();
  const float launches =
      kCopyStartTime + (core::kEqualLengths.serves(problem) ? 0 : kSelectionTime) +
      (plan.leaves_some() ? kSecondLaunchTime : 0) + (plan.requantizes() ? kRequantizingTime : 0);
  return (saved - spent) * static_cast<float>(sequences) > static_cast<float>(rounds) * launches;
}

}  // namespace rapt::cuda::repack
