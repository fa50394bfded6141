// The Hopper prefill's job, with the maps through which TMA reads its tensors.
#pragma once

#include <cuda.h>

#include "core/kernel.hpp"
#include "cuda/job.hpp"

namespace rapt::cuda::sm90 {

// For each sequence and KV head, the bits of the largest squared norm in each slice of its keys.
struct KeyNorms {
  uint32_t* words = nullptr;
  int32_t slices = 0;

  RAPT_SHARED uint32_t* of(const core::Problem& problem, int64_t sequence, int32_t kv_head) const {
    return words + (sequence * problem.kv_heads + kv_head) * slices;
  }
};

int32_t key_norm_slices(const core::Problem& problem, const core::Device& device);
void launch_key_norms(const Job& job, const KeyNorms& norms, const core::Launch& launch);

struct Arguments {
  CUtensorMap q{}, k{}, v{}, mask{};
  Job job;
  int32_t box_keys = 0;      // keys in one box of k and v; 0 where pages are too small for TMA
  bool stages_mask = false;  // whether TMA brings the mask's mixed tiles to shared memory
  KeyNorms key_norms{};
  // A word for each CTA of a launch with an FP8 QK: whether it met inputs too large for that. A
  // requantising launch has as many again: whether the CTA met a key above its chosen scale.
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
