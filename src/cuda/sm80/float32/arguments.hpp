// What the host hands to the float32 kernels.
#pragma once

#include "cuda/job.hpp"

namespace rapt::cuda::float32 {

inline constexpr int kWidestSlice = 128;
inline constexpr int kMostSlices = 5;

// Where a CTA learns its sequence's lengths. The last two need no planning launch.
enum class Planning : uint8_t {
  shared,  // from the planned schedule
  // It reads them. The schedule is that of a full batch, in which a work tile's one key tile stands
  // for the number of its split.
  padded_batch,
  packed_batch,  // it reads those of the whole batch, and nothing is split
};

struct Arguments {
  // Its scale is the call's and its softcap is 0, since the shared softcap's tanh is too coarse.
  Job job;
  float softcap = 0;
  float softcap_reciprocal = 0;
  int32_t dot_slices = 0;     // the slices that add to the dot products
  int32_t k_slices = 0;       // the first of those, which have q.k; the others have qv.v
  bool widens = false;        // some input is not float32
  bool in_vectors = false;    // all are, in aligned vectors of four
  bool out_in_pairs = false;  // the output is float32, in aligned pairs
  bool modifies_every_tile = false;
  Planning planning = Planning::shared;
};

}  // namespace rapt::cuda::float32
