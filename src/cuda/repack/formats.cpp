#include "cuda/repack/formats.hpp"

#include <algorithm>

#include "core/formats/scales.hpp"
#include "cuda/repack/passes.hpp"
#include "cuda/runtime/alignment.hpp"
#include "cuda/runtime/tensor_map.hpp"

namespace rapt::cuda::repack {
namespace {

using core::Element;
using core::Feature;

bool has_blocks(const core::Operand& operand) {
  return core::is_quantized(operand) && operand.scaling != core::Scaling::per_head;
}

// The 16-bit type that the inputs can share. Only bfloat16 has the range for all block scales.
std::optional<Element> half_type(const core::Problem& problem, core::Features features) {
  if (features.has(Feature::float32) || features.has(Feature::mixed_floats)) return std::nullopt;
  if (features.has(Feature::float16)) return Element::f16;
  const bool needs_bf16 = features.has(Feature::bfloat16) || features.has(Feature::mxfp8) ||
                          features.has(Feature::fp8_blocks);
  return !needs_bf16 && problem.out.element == Element::f16 ? Element::f16 : Element::bf16;
}

// Pads each head size to whole pieces of every input that has it, and finds what must be copied.
void settle(Formats& formats, const core::Problem& problem, const core::Device& device,
            bool gathers) {
  for (size_t i = 0; i < kInputs.size(); ++i) {
    const auto& [operand, dim, of_keys] = kInputs[i];
    if (operand == &core::Problem::qv && !problem.has_qv()) continue;
    Target& target = formats[i];
    const Target& partner = formats[i ^ 2];  // k has q, and v has qv
    const bool is_alone = operand == &core::Problem::v && !problem.has_qv();
    const int narrowest = core::lesser(core::bytes_of(target.element),
                                       core::bytes_of((is_alone ? target : partner).element));
    target.dim = core::round_up(core::greater(problem.*dim, 1), kPieceBytes / narrowest);
    target.is_needed = target.dim != problem.*dim || target.element != (problem.*operand).element ||
                       !has_loadable_rows(problem.*operand, device) || (of_keys && gathers);
  }
}

std::optional<Formats> requantized_formats(const core::Problem& problem,
                                           const core::Device& device) {
  const auto is_mxfp8 = [](const core::Operand& operand) {
    return has_blocks(operand) && operand.scaling != core::Scaling::fp8_blocks &&
           operand.element == Element::e4m3;
  };
  // Under batch_invariant no value may choose the arithmetic.
  if (!is_mxfp8(problem.q) || !is_mxfp8(problem.k) || !is_mxfp8(problem.v) || problem.has_qv() ||
      shares_copy(problem) || problem.batch_invariant)
    return std::nullopt;
  Formats formats;
  for (Target& target : formats) target.element = Element::e4m3;
  settle(formats, problem, device, false);
  if (std::ranges::any_of(formats, &Target::is_needed)) return std::nullopt;
  formats[0].is_needed = formats[1].is_needed = formats.requantizes = true;
  return formats;
}

}  // namespace

// A row that shares a sector of 32 bytes with the next would be read twice from the L2.
int64_t Target::row_bytes() const {
  constexpr int64_t kSectorBytes = 32;
  return core::round_up<int64_t>(int64_t{dim} * core::bytes_of(element), kSectorBytes);
}

std::optional<Formats> formats_for(const core::Problem& problem, const core::Device& device,
                                   Conversion conversion, bool gathers) {
  if (conversion == Conversion::requantized) return requantized_formats(problem, device);
  const core::Features features = core::features_of(problem);
  const auto wide =
      conversion == Conversion::to_32_bits ? Element::f32 : half_type(problem, features);
  if (!wide || features.has(Feature::float64)) return std::nullopt;
  Formats formats;
  for (size_t i = 0; i < kInputs.size(); ++i)
    formats[i].element =
        conversion == Conversion::least ? (problem.*kInputs[i].operand).element : *wide;
  settle(formats, problem, device, gathers);
  if (conversion == Conversion::to_32_bits) return formats;

  // Block scales are never copied, so they are multiplied into whatever moves. Where the keys move
  // they may be compacted, which moves both k and v.
  const bool copies_keys = formats.copies_keys();
  for (size_t i = 0; i < kInputs.size(); ++i) {
    const core::Operand& operand = problem.*kInputs[i].operand;
    Target& target = formats[i];
    if (!has_blocks(operand) || !(kInputs[i].of_keys ? copies_keys : target.is_needed)) continue;
    target.element = *wide;
    target.may_round = *wide == Element::f16;
    if (operand.scales.element != Element::e8m0 || (target.may_round && !kInputs[i].of_keys))
      return std::nullopt;
  }
  settle(formats, problem, device, gathers);
  return formats;
}

// An explained call may give k and v one made-up address, so equal head sizes prove nothing.
bool shares_copy(const core::Problem& problem) {
  return problem.v_dim < problem.qk_dim && !problem.has_qv() && core::has_v_inside_k(problem);
}

bool has_loadable_rows(const core::View& view, const core::Device& device) {
  return has_aligned_rows(view, kPieceBytes) &&
         (device.architecture != 90 || has_mappable_strides(view));
}

}  // namespace rapt::cuda::repack
