// Which calls go to cuDNN. Plain C++, so that it is tested with no GPU.
#pragma once

#include "cuda/cudnn/batching.hpp"

namespace rapt::cuda::cudnn {

// It lacks e5m2 because it rounds P to the inputs' element, and that one is too coarse.
inline constexpr core::Features kFeatures =
    core::kHalfTypes | core::kBands | core::kRaggedBatches |
    core::Features{
        core::Feature::fp8,         core::Feature::mxfp8, core::Feature::blocks_of_tokens,
        core::Feature::quantized_q, core::Feature::sinks, core::Feature::lse};

// Whether rows follow each other forwards, and those of one sequence or page lie within 32 bits.
// So must the whole of a tensor that cuDNN finds its own way in.
inline bool is_addressable(const Axes& axes, bool as_a_whole) {
  int64_t span = axes.extents[3];
  for (int axis = 0; axis < 3; ++axis) {
    if (axes.strides[axis] < axes.extents[3]) return false;
    if (axis > 0 || as_a_whole) span += (axes.extents[axis] - 1) * axes.strides[axis];
  }
  return span <= INT32_MAX;
}

inline bool is_addressable(const core::Problem& problem, const Batching& batching) {
  const auto [q, k, v, out] = stored_axes(problem);
  const bool paged = problem.keys.storage == core::Storage::paged;
  const bool whole = !batching.cuts;
  return is_addressable(q, whole) && is_addressable(out, whole) &&
         is_addressable(k, whole && !paged) && is_addressable(v, whole && !paged) &&
         (!paged || core::greater(k.strides[0], v.strides[0]) <= INT32_MAX);
}

inline bool has_one_scale(const core::Operand& operand, int32_t batch, int32_t heads) {
  return operand.scaling == core::Scaling::per_head &&
         (operand.scales.outer_stride == 0 || batch == 1) &&
         (operand.scales.head_stride == 0 || heads == 1);
}

inline core::Support can_implement_8_bit(const core::Problem& problem) {
  using core::Element;
  using core::Support;
  if (problem.q.element != Element::e4m3 || problem.k.element != Element::e4m3 ||
      problem.v.element != Element::e4m3)
    return Support::cannot("it takes 8-bit inputs only where q, k and v are all e4m3");
  const bool fp8 = has_one_scale(problem.q, problem.batch, problem.q_heads) &&
                   has_one_scale(problem.k, problem.batch, problem.kv_heads) &&
                   has_one_scale(problem.v, problem.batch, problem.kv_heads);
  if (!fp8 && !is_mxfp8(problem))
    return Support::cannot(
        "it needs one scale for each tensor, or MXFP8 with v blocked along tokens");
  if (!fp8 && (problem.qk_dim % core::kScaleBlock != 0 || problem.v_dim % core::kScaleBlock != 0))
    return Support::cannot("it needs MXFP8 head sizes that are multiples of 32");
  if (problem.out.element != Element::f16 && problem.out.element != Element::bf16)
    return Support::cannot("it needs out to be float16 or bfloat16");
  if (find_band(problem).left != Band::kOpen)
    return Support::cannot("it has no window for 8-bit inputs");
  return {};
}

// Only such a problem has a batching.
inline core::Support can_implement_sizes(const core::Problem& problem) {
  using core::Support;
  if (problem.query_capacity() == 0 || problem.batch == 0 || problem.q_heads == 0 ||
      problem.keys.capacity < 2)
    return Support::cannot("it needs a query, and room for two keys");
  if (problem.query_capacity() > kMostTokens / problem.q_heads ||
      problem.keys.capacity > kMostTokens)
    return Support::cannot("it needs at most 2^30 rows and keys");
  return {};
}

// Refuses what cuDNN cannot do, or cannot be trusted with. Tensor cores have their own needs too.
inline core::Support can_implement_options(const core::Problem& problem, const Batching& batching) {
  using core::Support;
  constexpr int32_t kGridLimit = 65535;
  if (batching.slots > kGridLimit || problem.q_heads > kGridLimit)
    return Support::cannot("it needs at most 65535 sequences and heads");
  if (problem.keys.storage == core::Storage::paged &&
      !std::has_single_bit(static_cast<uint32_t>(problem.pages.page_size)))
    return Support::cannot("it needs a page size that is a power of 2");
  if (core::has_quantized_input(problem)) {
    if (const Support support = can_implement_8_bit(problem); !support) return support;
    // On Hopper, cuDNN 9.19 takes FP8 in pieces and then hits an illegal instruction.
    if (batching.cuts || batching.table_pages > 0)
      return Support::cannot("it needs 8-bit inputs to be dense, and causal only from a corner");
  } else if (problem.out.element != problem.q.element) {
    return Support::cannot("it needs out to have the type of q");
  }
  if (!has_lengths(problem) && problem.keys.capacity > most_keys(problem))
    return Support::cannot("over so many keys its sums would miss float16's bound");
  if (!is_addressable(problem, batching))
    return Support::cannot("it needs forward strides, no broadcast and under 2^31 elements");
  return {};
}

// The multiplications of a call whose sequences fill their room.
inline double multiplications_of(const core::Problem& problem, const Band& band) {
  int64_t keys = problem.keys.capacity;
  if (problem.keys.storage == core::Storage::packed) keys /= problem.batch;
  if (band.left != Band::kOpen && band.right != Band::kOpen)
    keys = core::lesser(keys, int64_t{band.left} + band.right + 1);
  return static_cast<double>(problem.query_capacity()) * problem.q_heads *
         static_cast<double>(keys) * (problem.qk_dim + problem.v_dim);
}

// A caller who has not asked for cuDNN gets it where its tiles are filled and the call repays the
// passes round it. If the plan may never serve again, the call must repay a compilation too.
inline core::Support is_default_for(const core::Problem& problem, const core::Device& device) {
  using core::Support;
  constexpr int64_t kLeastQueries = 64;
  constexpr int32_t kLeastPageSize = 8;
  constexpr double kRepaysPasses = 0x1p34;  // 128 queries over 16384 keys, in 32 heads of 128
  constexpr double kRepaysPlan = 0x1p37;    // 4096 over 4096
  if (core::has_quantized_input(problem))
    return Support::cannot("with 8-bit inputs it rounds faint keys to 0, so it must be asked for");
  if (const Support support = can_implement_sizes(problem); !support) return support;
  const Batching batching = choose_batching(problem, device);
  if (const Support support = can_implement_options(problem, batching); !support) return support;
  if (batching.table_pages > 0 && problem.pages.page_size < kLeastPageSize)
    return Support::cannot("its fast kernels need pages of at least 8 tokens");
  if (problem.keys.storage == core::Storage::packed
          ? problem.query_capacity() / problem.batch < kLongSequence
          : longest_likely(problem) < kLeastQueries)
    return Support::cannot("so few queries would leave most of its tiles empty");
  const double multiplications = multiplications_of(problem, batching.band);
  if (batching.cuts && has_lasting_key_strides(problem))
    return multiplications >= kRepaysPasses
               ? Support{}
               : Support::cannot("the call is too short to repay the passes round cuDNN");
  return multiplications >= kRepaysPlan
             ? Support{}
             : Support::cannot("the call is too short to repay compiling a plan");
}

}  // namespace rapt::cuda::cudnn
