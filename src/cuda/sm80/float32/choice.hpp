// The choice of a variant, a tiling and splits, by a forecast of the time.
#pragma once

#include "cuda/sm80/float32/launch.hpp"

namespace rapt::cuda::float32 {

// Costs are in steps of one key tile, as Variant::step_cost is.
struct Choice {
  const Variant* variant = nullptr;
  core::Tiling tiling;
  int slices = 0;
  int workers = 0;
  int64_t tiles = 0;
  int splits = 0;  // where the tiles leave half of the workers idle; otherwise the planner chooses
  float cost = INFINITY;
  float unsplit_cost = INFINITY;

  [[nodiscard]] int warps() const { return variant->warps * slices; }
};

Choice choose(Variants variants, const core::Problem& problem, const core::Device& device);

// As in Arguments.
bool widens(const core::Problem& problem);
bool in_vectors(const core::Problem& problem);

}  // namespace rapt::cuda::float32
