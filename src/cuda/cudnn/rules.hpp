// Which calls go to cuDNN, and how they are put to it. Plain C++, so that it is tested with no GPU.
#pragma once

#include <optional>

#include "core/formats/scales.hpp"
#include "core/kernel.hpp"
#include "cuda/cudnn/plan_key.hpp"

namespace rapt::cuda::cudnn {

// It lacks e5m2 because it rounds P to the inputs' element, and that one is too coarse.
inline constexpr core::Features kFeatures =
    core::kHalfTypes | core::kBands |
    core::Features{
        core::Feature::fp8,         core::Feature::mxfp8,  core::Feature::blocks_of_tokens,
        core::Feature::quantized_q, core::Feature::q_lens, core::Feature::kv_lens,
        core::Feature::q_offsets,   core::Feature::lse};

// A version is 10000 * major + 100 * minor + patch. 9.10.0 and 9.10.1 have faulty attention.
inline bool is_sound_version(size_t version) {
  return version >= 90300 && version != 91000 && version != 91001;
}

// The data-centre Blackwell chips, whose full speed needs instructions that only cuDNN uses.
inline bool is_sm100(const core::Device& device) { return device.architecture / 10 == 10; }

// These versions give wrong results for one query on Blackwell.
inline bool has_faulty_decode(size_t version, const core::Device& device) {
  const bool faulty_version = version >= 91900 && version <= 92500 && version != 92401;
  return faulty_version && device.architecture >= 100 && device.architecture < 120;
}

inline bool has_lengths(const core::Problem& problem) {
  return problem.queries.lens || problem.keys.lens;
}

// The band of cuDNN's that shows each query the same keys as the problem does, if there is one.
inline std::optional<Band> find_band(const core::Problem& problem) {
  const int64_t queries = problem.queries.capacity;
  const int64_t keys = problem.keys.capacity;
  if (problem.left == core::kOpenWindow && problem.right == core::kOpenWindow) return Band{};
  if (problem.q_offsets) return std::nullopt;

  const bool from_end =
      problem.bottom_right || (!has_lengths(problem) && problem.q_offset == keys - queries);
  const bool windowed = problem.left < (from_end ? keys : core::kOpenWindow);
  if (queries == 1) return from_end && !windowed ? std::optional(Band{}) : std::nullopt;
  if (problem.right != 0) return std::nullopt;
  if (!from_end) {
    if (problem.q_offset != 0 || windowed) return std::nullopt;
    return Band{Diagonal::top_left};
  }
  if (queries > keys) return std::nullopt;
  // The two diagonals of a square are one, and cuDNN serves the first in more versions.
  const bool square = !has_lengths(problem) && queries == keys;
  return Band{square ? Diagonal::top_left : Diagonal::bottom_right,
              windowed ? problem.left + 1 : 0};
}

// An axis of extent 1 may have any stride. It gets the one that it has in a compact tensor.
inline Axes axes_of(const core::View& view, int64_t batch, int64_t heads, int64_t tokens,
                    int64_t dim) {
  int64_t token = view.token_stride;
  if (tokens == 1) token = heads > 1 ? heads * view.head_stride : dim;
  const int64_t head = heads > 1 ? view.head_stride : tokens * token;
  const int64_t outer = batch > 1 ? view.outer_stride : core::greater(heads * head, tokens * token);
  return {{batch, heads, tokens, dim}, {outer, head, token, view.dim_stride}};
}

inline PlanKey plan_key(const core::Problem& problem, const core::Device& device) {
  const int64_t queries = problem.queries.capacity;
  const int64_t keys = problem.keys.capacity;
  // Elsewhere than on SM100, cuDNN gives 8-bit inputs only an 8-bit result.
  const bool narrow_out = core::is_quantized(problem.q) && !is_sm100(device);
  return {device.index,
          problem.q.element,
          problem.q.scaling,
          narrow_out ? core::Element::e4m3 : problem.out.element,
          has_lengths(problem),
          find_band(problem).value_or(Band{}),
          static_cast<float>(problem.scale),
          axes_of(problem.q, problem.batch, problem.q_heads, queries, problem.qk_dim),
          axes_of(problem.k, problem.batch, problem.kv_heads, keys, problem.qk_dim),
          axes_of(problem.v, problem.batch, problem.kv_heads, keys, problem.v_dim),
          axes_of(problem.out, problem.batch, problem.q_heads, queries, problem.v_dim)};
}

// Whether rows follow each other forwards, at offsets that fit 32 bits.
inline bool is_addressable(const Axes& axes) {
  int64_t span = axes.extents[3];
  for (int axis = 0; axis < 3; ++axis) {
    if (axes.strides[axis] < axes.extents[3]) return false;
    span += (axes.extents[axis] - 1) * axes.strides[axis];
  }
  return span <= INT32_MAX;
}

inline bool has_one_scale(const core::Operand& operand, int32_t batch, int32_t heads) {
  return operand.scaling == core::Scaling::per_head &&
         (operand.scales.outer_stride == 0 || batch == 1) &&
         (operand.scales.head_stride == 0 || heads == 1);
}

inline bool is_mxfp8(const core::Problem& problem) {
  return problem.q.scaling == core::Scaling::blocks_of_dims &&
         problem.k.scaling == core::Scaling::blocks_of_dims &&
         problem.v.scaling == core::Scaling::blocks_of_tokens;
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
  if (find_band(problem).value_or(Band{}).width > 0)
    return Support::cannot("it has no window for 8-bit inputs");
  return {};
}

// For such 8-bit calls, cuDNN 9.24 on SM100 may split the keys, and then writes float16's bits to a
// bfloat16 result.
inline bool has_faulty_split(const core::Problem& problem, const core::Device& device,
                             size_t version) {
  constexpr int64_t kFewestSplitKeys = 4096;
  return version / 100 == 924 && is_sm100(device) && problem.out.element == core::Element::bf16 &&
         problem.queries.capacity > 1 && problem.keys.capacity >= kFewestSplitKeys &&
         find_band(problem) == Band{};
}

// Refuses the 8-bit formats that this cuDNN lacks on this GPU.
inline core::Support library_can_implement_8_bit(const core::Problem& problem,
                                                 const core::Device& device, size_t version) {
  using core::Support;
  if (!core::has_quantized_input(problem)) return {};
  // cuDNN may take wider heads there, and then gives wrong results.
  if (is_sm100(device) && (problem.qk_dim > 192 || problem.v_dim > 128))
    return Support::cannot("on this GPU, it needs 8-bit head sizes up to 192 for k and 128 for v");
  if (has_faulty_split(problem, device, version))
    return Support::cannot(
        "on this GPU, cuDNN 9.24 gives wrong bfloat16 results over many 8-bit keys");
  if (is_mxfp8(problem)) {
    return is_sm100(device) && version >= 92100
               ? Support{}
               : Support::cannot("it runs MXFP8 only on SM100, from cuDNN 9.21");
  }
  return (device.architecture == 90 || is_sm100(device)) && version >= 91300
             ? Support{}
             : Support::cannot("it runs FP8 only on Hopper and SM100, from cuDNN 9.13");
}

// Refuses what cuDNN cannot do, or cannot be trusted with. Tensor cores have their own needs too.
inline core::Support can_implement_options(const core::Problem& problem) {
  using core::Support;
  constexpr int32_t kGridLimit = 65535;
  if (problem.query_capacity() == 0 || problem.keys.capacity < 2)
    return Support::cannot("it needs a query, and room for two keys");
  if (problem.batch > kGridLimit || problem.q_heads > kGridLimit)
    return Support::cannot("it needs at most 65535 sequences and heads");
  if (!find_band(problem)) return Support::cannot("it has no causal mask or window of this shape");
  if (core::has_quantized_input(problem)) {
    if (const Support support = can_implement_8_bit(problem); !support) return support;
  } else if (problem.out.element != problem.q.element) {
    return Support::cannot("it needs out to have the type of q");
  }
  constexpr int64_t kMostFloat16Keys = 750'000;  // its error is 1.2e-3 at 2^20
  if (problem.q.element == core::Element::f16 && problem.queries.capacity > 1 &&
      !problem.keys.lens && problem.keys.capacity > kMostFloat16Keys)
    return Support::cannot("over so many keys its sums would miss float16's bound");
  const PlanKey key = plan_key(problem, {});
  for (const Axes* axes : {&key.q, &key.k, &key.v, &key.out}) {
    if (!is_addressable(*axes))
      return Support::cannot("it needs forward strides, no broadcast and under 2^31 elements");
  }
  return {};
}

// Each new shape costs a compilation. A caller who has not asked for cuDNN pays for one only where
// the shape will come again, or the call is long.
inline core::Support is_worth_a_plan(const core::Problem& problem) {
  using core::Support;
  constexpr double kLongCall = 0x1p37;  // multiplications: 4096 tokens in 32 heads of 128
  if (const Support support = can_implement_options(problem); !support) return support;
  if (problem.queries.capacity == 1) {
    if (core::has_quantized_input(problem))
      return Support::cannot("an 8-bit decode is bound by its bytes, not by the tensor cores");
    return problem.keys.lens ? Support{}
                             : Support::cannot("without kv_lens, each step would compile a plan");
  }
  if (problem.keys.lens) return Support::cannot("NaN past kv_lens would make its prefill slow");
  const double pairs = static_cast<double>(problem.query_capacity()) * problem.q_heads *
                       static_cast<double>(problem.keys.capacity);
  return pairs * (problem.qk_dim + problem.v_dim) >= kLongCall
             ? Support{}
             : Support::cannot("the call is too short to repay compiling a plan");
}

}  // namespace rapt::cuda::cudnn
