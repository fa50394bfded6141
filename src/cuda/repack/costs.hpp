// A rough model of what reading in place wastes, and of what repacking costs.
#pragma once

#include "cuda/repack/plan.hpp"

namespace rapt::cuda::repack {

// These give the time that is wasted, as a share of the best kernel's.
float waste_of_pages(const core::Problem& problem, const core::Device& device);
float waste_in_place(const core::Problem& problem, const core::Device& device,
                     const Formats& formats, bool on_best_kernel);

// Whether the problem's products of q and k can run on FP8 matmuls as they are.
bool suits_fp8_matmuls(const core::Problem& problem);

// Whether those, after requantising if the inputs are MXFP8, beat any 16-bit copy.
bool gains_by_fp8_matmuls(const core::Problem& problem);

// Whether q, k and v suit the best kernel as they are.
bool reads_inputs_fast(const core::Problem& problem, const core::Device& device);

// A quick look, which clears most calls: whether any waste could be worth a copy.
bool may_waste_time(const core::Problem& problem, const core::Device& device);

// What a sequence must reach for its copy to take less time than it saves.
Threshold threshold_for(const core::Problem& problem, const Formats& formats, float waste);

// Whether a call of these shapes is likely to save more than its copies and launches take.
bool is_likely_to_gain(const core::Problem& problem, const core::Device& device, const Goal& goal,
                       float waste);

}  // namespace rapt::cuda::repack
