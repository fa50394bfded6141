// The Hopper prefill's job, with the maps through which TMA reads its tensors.
#pragma once

#include <cuda.h>

#include "cuda/job.hpp"

namespace rapt::cuda::sm90 {

// Why a launch with an FP8 QK may have to be done again. See fp8_guard.cuh and requantize.cuh.
enum class Failure : uint32_t { large_products, large_scores, key_above_scale };

struct Arguments {
  CUtensorMap q{}, k{}, v{}, mask{};
  Job job;
  int32_t box_keys = 0;      // keys in one box of k and v; 0 where pages are too small for TMA
  bool stages_mask = false;  // whether TMA brings the mask's mixed tiles to shared memory
  // A word for each kind of Failure and each CTA.
  uint32_t* failure_flags = nullptr;
  int32_t fallback_flags = 0;  // above 0, the launch runs only if one of so many flags is set
};

// The bytes in a row of each input's boxes.
struct Spans {
  int q, k, v;
};

Arguments make_arguments(const Job& job, const Spans& spans);

// Sets stages_mask, if TMA can read the mask.
void map_mask(Arguments& arguments);

}  // namespace rapt::cuda::sm90
