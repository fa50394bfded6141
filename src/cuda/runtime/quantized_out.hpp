// Which 8-bit outputs the kernels that declare Feature::quantized_out write themselves.
#pragma once

#include "core/kernel.hpp"
#include "cuda/runtime/alignment.hpp"
#include "cuda/runtime/devices.hpp"
#include "cuda/variant.hpp"

namespace rapt::cuda {

// Those that collective/quantize.cuh serves.
RAPT_SHARED bool has_common_form(const core::Operand& out, int32_t dim) {
  const bool has_common_scales = out.scaling == core::Scaling::per_head
                                     ? out.scales.element == core::Element::f32 && dim % 16 == 0
                                     : out.scaling == core::Scaling::blocks_of_dims &&
                                           out.scales.dim_stride == 1 &&
                                           dim % core::kScaleBlock == 0;
  return out.element == kCommonFp8 && has_common_scales && has_aligned_rows(out, 16);
}

inline bool converts_to_fp8(const core::Device& device) {
  return device.architecture >= 89 && has_machine_code_for(device.architecture);
}

inline core::Support can_write_out(const core::Problem& problem, const core::Device& device) {
  if (!core::is_quantized(problem.out)) return {};
  if (!converts_to_fp8(device))
    return core::Support::cannot("this GPU's code has no FP8 conversion");
  if (problem.fills_out) return core::Support::cannot("it fills no rows of an 8-bit out");
  if (has_common_form(problem.out, problem.v_dim)) return {};
  return core::Support::cannot(
      "it writes only e4m3 in aligned runs of 16, by float32 head scales or in whole MXFP8 blocks");
}

}  // namespace rapt::cuda
