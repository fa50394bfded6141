// The Hopper prefill's job, with the maps through which TMA reads its tensors.
#pragma once

#include <cuda.h>

#include "cuda/runtime/prepared_job.hpp"

namespace rapt::cuda::sm90 {

struct Arguments {
  CUtensorMap q{}, k{}, v{}, mask{}, out{};
  Job job;
  PlanSettings plan{};
  bool plans = false;             // whether each CTA plans the batch, with these settings
  bool checks_pages = false;      // and so checks the page table too
  core::Run* own_runs = nullptr;  // the batch's for each CTA
  // The launch before this one served the step's decodes. It let this one start only once it had
  // waited for the earlier kernels.
  bool follows_decodes = false;
  int32_t box_keys = 0;      // keys in one box of k and v; 0 where pages are too small for TMA
  bool stages_mask = false;  // whether TMA brings the mask's mixed tiles to shared memory
  bool stages_out = false;   // whether TMA can store a warp's rows
  // Where k and v have been requantised, k's scale for each sequence and KV head. See
  // requantized.cuh.
  float* key_scales = nullptr;
};

// The bytes in a row of each input's boxes.
struct Spans {
  int q, k, v;
};

Arguments make_arguments(const Job& job, const Spans& spans);

bool can_map_mask(const core::Problem& problem);

// Sets stages_mask, if TMA can read the mask.
void map_mask(Arguments& arguments);

// Sets stages_out, if TMA can write the output of a kernel for `element` and `v_dim` columns.
void map_out(Arguments& arguments, core::Element element, int v_dim);

}  // namespace rapt::cuda::sm90
