// All that a cuDNN plan is built from. It holds capacities, and never a sequence's length.
#pragma once

#include <array>

#include "core/problem.hpp"

namespace rapt::cuda::cudnn {

// Which corner of the scores the diagonal of a causal mask or a window passes through.
enum class Diagonal : uint8_t { none, top_left, bottom_right };

struct Band {
  static constexpr int32_t kOpen = -1;

  Diagonal diagonal = Diagonal::none;
  int32_t left = kOpen;   // how many keys a query sees before the one on the diagonal
  int32_t right = kOpen;  // and after it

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
  core::Scaling scaling = core::Scaling::none;  // that of q
  core::Element out_element = core::Element::f16;
  bool has_lengths = false;
  bool has_offsets = false;  // each sequence starts at its own offset, in all that is not paged
  int32_t table_pages = 0;   // the width of the page table, where k and v are pools
  Band band;
  float scale = 1;
  Axes q, k, v, out;
  uint64_t context = 0;  // a plan's code is loaded into one CUDA context

  bool operator==(const PlanKey&) const = default;
};

}  // namespace rapt::cuda::cudnn
