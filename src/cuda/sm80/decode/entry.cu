// Which problems decode takes, and which of its main loops serves each.
#include "cuda/collective/head_scales.cuh"
#include "cuda/repack/plan.hpp"
#include "cuda/runtime/quantized_out.hpp"
#include "cuda/scheduler/one_range.hpp"
#include "cuda/sm80/decode/launch.cuh"

namespace rapt::cuda {
namespace {

using core::Feature;

constexpr int kMostQueries = 16;

// An upper bound on the places in the schedulers' line, and on the slots for partial results.
double most_counted(const core::Problem& problem) {
  constexpr int kFewestKeys = 32;
  const core::Tiling tiling =
      make_decode_tiling(problem, decode_tile_queries(problem), decode::kMostRows, kFewestKeys);
  auto queries = static_cast<double>(problem.query_capacity());
  if (problem.queries.storage == core::Storage::packed)
    queries = core::lesser(queries, static_cast<double>(problem.batch) * problem.served.most);
  const double blocks =
      static_cast<double>(problem.keys.capacity / kFewestKeys + 2 + kTileCost) * tiling.head_groups;
  if (core::splits_follow_batch(problem)) return queries * blocks;
  const SequenceSplits splits = make_sequence_splits(problem, tiling);
  const double padding = 2.0 * splits.least_blocks * tiling.head_groups;
  return queries * padding +
         static_cast<double>(splits.queries_with_slots(problem)) *
             core::greater(2 * blocks, static_cast<double>(problem.q_heads) * splits.most);
}

// The most keys that one warp may add up. Warps divide the keys, unless the rows need them.
// The widest variant has keys for only two.
double most_keys_of_warp(const core::Problem& problem, const core::Device& device) {
  const int64_t rows = int64_t{decode_tile_queries(problem)} * problem.group();
  const bool two_warps = rows > 16 || problem.v_dim > 128 || problem.qk_dim > 192;
  const double warp_fraction = rows > 32 ? 1 : two_warps ? 0.5 : 0.25;
  const double tiles = static_cast<double>(problem.batch) * problem.kv_heads;
  return static_cast<double>(problem.keys.capacity) * warp_fraction *
         core::lesser(tiles / device.multiprocessors, 1.0);
}

// A CTA starts each output tile afresh, which takes longer the more rows and columns it has.
bool has_many_short_tiles(const core::Problem& problem, const core::Device& device) {
  constexpr int kMostKeys = 1280;
  const bool large = problem.queries.capacity * problem.q_heads > int64_t{8} * problem.kv_heads ||
                     core::greater(problem.qk_dim, problem.v_dim) > 128;
  return large && problem.keys.capacity <= kMostKeys &&
         int64_t{problem.batch} * problem.kv_heads > 2 * device.multiprocessors;
}

// What narrow loads make of a 16-bit problem: aligned rows, padded with zeros.
core::Problem as_loaded(core::Problem problem) {
  problem.qk_dim = core::round_up(problem.qk_dim, 8);
  problem.v_dim = core::round_up(problem.v_dim, 8);
  for (core::View* view : {&problem.q, &problem.k, &problem.v})
    *view = {.dim_stride = 1, .element = view->element};
  return problem;
}

// Only a forced call gets here with so many queries, each of which has slots for all its splits.
bool has_too_many_slots(const core::Problem& problem) {
  constexpr int64_t kMostSlots = 1 << 24;
  const int64_t queries = core::lesser<int64_t>(problem.queries.capacity, problem.served.most);
  if (!problem.batch_invariant || queries <= kMostQueries) return false;
  const SequenceSplits splits = make_sequence_splits(
      problem, make_decode_tiling(problem, decode_tile_queries(problem), decode::kMostRows, 32));
  return splits.queries_with_slots(problem) > kMostSlots / problem.q_heads / splits.most;
}

// What the main loops serve whose warps load their own keys.
constexpr core::Features kByWarp =
    core::kHalfTypes | core::kRaggedBatches | core::kBands |
    core::Features{Feature::odd_scale,    Feature::sinks,           Feature::lse,
                   Feature::num_splits,   Feature::batch_invariant, Feature::some_sequences,
                   Feature::quantized_out};
constexpr core::FastPath kDirect{"direct mainloop", kByWarp};
constexpr core::FastPath kBytes{
    "byte mainloop",
    kByWarp | core::Features{Feature::fp8, Feature::mxfp8, Feature::fp8_blocks, Feature::e5m2,
                             Feature::quantized_q, Feature::softcap, Feature::alibi}};
constexpr std::array kFastPaths{core::kEqualLengths,
                                core::kUnmodifiedScores,
                                core::kNormalizeOnly,
                                kSimpleLengths,
                                kDirect,
                                kBytes};

bool has_tiles_of_one_warp(const core::Problem& problem) {
  return problem.group() <= 16 && decode_tile_queries(problem) <= queries_in_warp(problem);
}

bool has_near_rows(const core::View& view) {
  return view.token_stride >= 0 && view.token_stride <= INT32_MAX;
}

// For tiles whose rows fit one warp.
bool suits_direct_mainloop(const core::Problem& problem) {
  return kDirect.serves(problem) && !decode::needs_narrow_loads(problem) &&
         has_near_rows(problem.k) && has_near_rows(problem.v) &&
         core::greater(problem.qk_dim, problem.v_dim) <= 128 && problem.group() <= 16;
}

// Whether 32 bits count the units from a head's first key to any other, in a sequence or a pool.
bool is_within_32_bits(const core::Problem& problem, const core::View& view, int unit_bytes) {
  const auto reach = [](int64_t count, int64_t stride) -> double {
    return count <= 1 ? 0 : stride < 0 ? INFINITY : static_cast<double>(count - 1) * stride;
  };
  const double elements = problem.keys.storage == core::Storage::paged
                              ? reach(problem.pages.pool_pages, view.outer_stride) +
                                    reach(problem.pages.page_size, view.token_stride)
                              : reach(problem.keys.capacity, view.token_stride);
  return elements * core::bytes_of(view.element) / unit_bytes <= UINT32_MAX;
}

bool suits_byte_mainloop(const core::Problem& problem) {
  using enum core::Scaling;
  const core::Scaling scaling = problem.k.scaling;
  const auto suits = [&](const core::Operand& operand, int32_t dim) {
    if (operand.scaling != scaling) return false;
    if (scaling == fp8_blocks)
      return operand.block >= dim && operand.scales.element == core::Element::f32;
    return scaling == per_head ? has_float32_scales(operand) : operand.scales.dim_stride == 1;
  };
  const auto is_near = [&](const core::Operand& operand) {
    return is_within_32_bits(problem, operand, 16) &&
           (scaling == per_head || is_within_32_bits(problem, operand.scales, 1));
  };
  const bool is_wide = core::greater(problem.qk_dim, problem.v_dim) > 128;
  return scaling != none && kBytes.serves(problem) &&
         (!is_wide || has_tiles_of_one_warp(problem)) && suits(problem.k, problem.qk_dim) &&
         suits(problem.v, problem.v_dim) && is_near(problem.k) && is_near(problem.v) &&
         (!core::is_quantized(problem.q) ||
          (scaling != fp8_blocks && suits(problem.q, problem.qk_dim)));
}

bool has_fp8_blocks(const core::Problem& problem) {
  return core::features_of(problem).has(Feature::fp8_blocks);
}

core::Support can_implement(const core::Problem& problem, const core::Device& device) {
  if (const core::Support support = can_write_out(problem, device); !support) return support;
  if (has_too_many_slots(problem))
    return core::Support::cannot(
        "under batch_invariant so many queries need too large a workspace");
  if (most_counted(problem) >= INT32_MAX)
    return core::Support::cannot("it counts the batch's key tiles in 32 bits");
  if (has_fp8_blocks(problem) && !suits_byte_mainloop(problem))
    return core::Support::cannot(
        "of FP8 blocks it takes only a float32 scale for each row of k and of v, beside a float q "
        "and no mask, and with head sizes over 128 up to 16 rows for each KV head");
  constexpr HeadSizeLimit kAnyUpTo256{kUpTo256.most, "it needs head sizes from 1 to 256"};
  return tensor_cores_can_implement(
      decode::needs_narrow_loads(problem) ? as_loaded(problem) : problem, kAnyUpTo256);
}

// Narrow loads are slow for rows that pass through the registers. But keys that find no room in the
// copy would be read more slowly still, and so would a call with a mask.
bool gains_by_repacking(const core::Problem& problem) {
  const double keys = static_cast<double>(problem.batch) * problem.kv_heads *
                      static_cast<double>(problem.keys.capacity);
  const auto is_gathered = [](const core::View& view, int32_t dim) {
    return view.dim_stride != 1 || (dim % 64 == 0 && !has_aligned_rows(view, 4));
  };
  return (is_gathered(problem.k, problem.qk_dim) || is_gathered(problem.v, problem.v_dim)) &&
         !problem.mask && keys * core::bytes_of_key(as_loaded(problem)) <= repack::kKeyBudget;
}

core::Support is_default_for(const core::Problem& problem, const core::Device& device) {
  // A sequence must get the same kernel in every batch.
  if (problem.batch_invariant) {
    if (has_fp8_blocks(problem))
      return core::Support::cannot("it takes FP8 blocks only in some batches");
    if (core::lesser<int64_t>(problem.queries.capacity, problem.served.most) <=
        decode_most_queries(problem))
      return {};
    return core::Support::cannot("under batch_invariant it takes only sequences of up to 16 rows");
  }
  const int64_t queries = decode_tile_queries(problem);
  if (queries > kMostQueries) return core::Support::cannot("a sequence may have over 16 queries");
  if (problem.q.element == core::Element::f16 && problem.num_splits == 0 &&
      most_keys_of_warp(problem, device) > kMostKeysInSplit)
    return core::Support::cannot("over so many keys its sums might miss float16's bound");
  if (decode::needs_narrow_loads(problem))
    return gains_by_repacking(problem)
               ? core::Support::cannot("an aligned copy of these rows is read faster")
               : core::Support{};
  // With lengths on the device, the prefill must also pay for its planning launch.
  const int64_t most_rows =
      core::kEqualLengths.serves(problem) ? decode::kMostRows / 2 : decode::kMostRows;
  if (device.architecture == 90 && queries > 1 &&
      queries * problem.q_heads > most_rows * problem.kv_heads)
    return core::Support::cannot("a KV head has so many query rows that wgmma serves it faster");
  if (device.architecture == 90 && core::kEqualLengths.serves(problem) &&
      !core::has_quantized_input(problem) && has_many_short_tiles(problem, device))
    return core::Support::cannot("the prefill's loads run on from one short sequence to the next");
  return {};
}

// The byte main loop dequantises a key for every 16 rows, and the staged one once.
bool staging_is_faster(const core::Problem& problem) {
  return problem.k.scaling == core::Scaling::blocks_of_dims &&
         int64_t{decode_tile_queries(problem)} * problem.group() > 32;
}

bool suits_one_range(const core::Problem& problem, const core::Device& device) {
  const auto queries = static_cast<int32_t>(problem.queries.capacity);
  const bool one_tile = core::lesser(queries, problem.served.most) <= queries_in_warp(problem);
  const bool takes_queries = problem.queries.storage == core::Storage::packed
                                 ? one_tile || !problem.batch_invariant
                                 : one_tile && problem.served.contains(queries);
  return has_simple_lengths(problem) && takes_queries && problem.num_splits == 0 &&
         choose_one_range_grid(problem, device.multiprocessors).warps > 0;
}

const Launcher& launcher_for(const core::Problem& problem, const core::Device& device) {
  if (suits_direct_mainloop(problem)) {
    if (suits_one_range(problem, device)) return decode::one_range;
    if (has_tiles_of_one_warp(problem)) return decode::direct;
  }
  if (suits_byte_mainloop(problem) && !staging_is_faster(problem)) {
    // Its per-sequence splits are longer than the one-range kernel's.
    const bool may_choose = !problem.batch_invariant && problem.group() <= 16 &&
                            core::greater(problem.qk_dim, problem.v_dim) <= 128;
    return may_choose && suits_one_range(problem, device) ? decode::one_range : decode::bytes;
  }
  return core::has_quantized_input(problem) ? decode::staged_8_bit : decode::staged;
}

size_t workspace_bytes(const core::Problem& problem, const core::Device& device) {
  return launcher_for(problem, device).workspace_bytes(problem, device);
}

void launch_decode(const core::Problem& problem, const core::Launch& launch) {
  launcher_for(problem, launch.device).launch(problem, launch);
}

}  // namespace

extern constexpr core::Implementation sm80_decode_kernel{
    .features =
        core::kHalfTypes | core::k8BitFormats | core::kRaggedBatches | core::kBands |
        core::kScoreModifiers |
        core::Features{Feature::fp8_blocks, Feature::sinks, Feature::lse, Feature::num_splits,
                       Feature::batch_invariant, Feature::some_sequences, Feature::quantized_out},
    .fast_paths = kFastPaths,
    .can_implement = can_implement,
    .is_default_for = is_default_for,
    .workspace_bytes = workspace_bytes,
    .launch = launch_decode};

}  // namespace rapt::cuda
