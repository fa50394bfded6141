// All that a cuDNN plan is built from. It holds capacities, and never a sequence's length.
#pragma once

#include <array>

#include "core/problem.hpp"

namespace rapt::cuda::cudnn {

// Which corner of the scores a causal mask's edge passes through.
enum class Diagonal : uint8_t { none, top_left, bottom_right };

struct Band {
  Diagonal diagonal = Diagonal::none;
  int64_t width = 0;  // the most keys that a query sees, or 0 for no limit

  bool operator==(const Band&) const = default;
};

// Along (sequence, head, token, dim).
struct Axes {
  std::array<int64_t, 4> extents{};
  std::array<int64_t, 4> strides{};

  static Axes compact(const std::array<int64_t, 4>& extents) {
    const auto [batch, heads, tokens, dim] = extents;
    return {extents, {heads * tokens * dim, tokens * dim, dim, 1}};
  }

  bool operator==(const Axes&) const = default;
};

struct PlanKey {
  int32_t device = 0;
  core::Element element = core::Element::f16;
  core::Scaling scaling = core::Scaling::none;     // that of q
  core::Element out_element = core::Element::f16;  // e4m3 goes compact into the scratch, not to out
  bool has_lengths = false;
  Band band;
  float scale = 1;
  Axes q, k, v, out;
  uint64_t context = 0;  // a plan's code is loaded into one CUDA context

  bool operator==(const PlanKey&) const = default;
};

}  // namespace rapt::cuda::cudnn
