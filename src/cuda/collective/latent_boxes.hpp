// How the latent kernels lay out their inputs' columns, in boxes of 64.
//
// A key tile is some key boxes, which only QK reads, and then V's boxes. QK reads the first
// `qk_boxes` of them all, so with qv or a v inside k it runs on into V's. Q's boxes match.
#pragma once

#include "core/problem.hpp"

namespace rapt::cuda {

inline constexpr int kBoxSize = 64;
inline constexpr int kMostBoxes = 9;

// The columns of an input from which some consecutive boxes come. Those from `dim` on are zeros.
struct Source {
  core::Operand core::Problem::*operand;
  int16_t first_column;
  int16_t dim;
};

struct Sources {
  Source of_key_boxes;
  Source of_value_boxes;
};

struct BoxLayout {
  Sources keys, queries;
  int32_t key_boxes = 0;
};

inline int boxes_in(int32_t dim) { return core::ceil_div(dim, kBoxSize); }

// The fewest boxes that QK must read, if V has `v_boxes`.
inline int least_qk_boxes(const core::Problem& problem, int v_boxes) {
  if (problem.has_qv()) return boxes_in(problem.qk_dim) + boxes_in(problem.v_dim);
  return core::greater(boxes_in(problem.qk_dim), core::has_v_inside_k(problem) ? v_boxes : 0);
}

// For head sizes that fit so many boxes.
inline BoxLayout lay_out_boxes(const core::Problem& problem, int qk_boxes, int v_boxes) {
  using core::Problem;
  const auto qk_dim = static_cast<int16_t>(problem.qk_dim);
  const auto v_dim = static_cast<int16_t>(problem.v_dim);
  if (!problem.has_qv() && core::has_v_inside_k(problem)) {
    const auto past_v = static_cast<int16_t>(v_boxes * kBoxSize);
    return {{{&Problem::k, past_v, qk_dim}, {&Problem::k, 0, qk_dim}},
            {{&Problem::q, past_v, qk_dim}, {&Problem::q, 0, qk_dim}},
            qk_boxes - v_boxes};
  }
  return {{{&Problem::k, 0, qk_dim}, {&Problem::v, 0, v_dim}},
          {{&Problem::q, 0, qk_dim}, {&Problem::qv, 0, v_dim}},
          problem.has_qv() ? core::greater(boxes_in(qk_dim), qk_boxes - v_boxes) : qk_boxes};
}

}  // namespace rapt::cuda
