// The Hopper prefill's job, with the maps through which TMA reads its tensors.
#pragma once

#include <cuda.h>

#include "cuda/job.hpp"

namespace rapt::cuda::sm90 {

struct Arguments {
  CUtensorMap q{}, k{}, v{}, mask{};
  Job job;
  int32_t box_keys = 0;      // keys in one box of k and v; 0 where pages are too small for TMA
  bool stages_mask = false;  // whether TMA brings the mask's mixed tiles to shared memory
  // A word for each block of a levelling launch: whether it met a key that it could not level.
  uint32_t* failed_blocks = nullptr;
  int32_t redoes = 0;  // above 0, the launch runs only if one of so many of those words is set
};

// The bytes in a row of each input's boxes.
struct Spans {
  int q, k, v;
};

Arguments make_arguments(const Job& job, const Spans& spans);

// Sets stages_mask, if TMA can read the mask.
void map_mask(Arguments& arguments);

}  // namespace rapt::cuda::sm90
