// Storing every score of a dense problem, which only ONNX's qk_matmul_output asks for.
#pragma once

#include "core/scores.hpp"

namespace rapt::core {

struct ScoreMatrix {
  Problem problem;
  View to;               // indexed by (sequence, query head, query, key)
  bool softmax = false;  // whether to store each row's probabilities in place of its scores
  Integers lens;         // optional: the call's key lengths, even where the problem leaves them out

  RAPT_SHARED bool has_bad_length(int32_t sequence) const {
    return lens && (lens[sequence] < 0 || lens[sequence] > problem.keys.capacity);
  }
};

template <class Real>
RAPT_SHARED SoftmaxState<Real> with_score(SoftmaxState<Real> state, Real score) {
  return score == -INFINITY ? state : state + SoftmaxState<Real>{score, 1};
}

// `row` is an element offset into the matrix; `state`, the whole row's, counts only for a softmax.
template <class Real>
RAPT_SHARED void store_score(const ScoreMatrix& matrix, int64_t row, int64_t key, Real score,
                             SoftmaxState<Real> state) {
  if (matrix.softmax)
    score = score == -INFINITY ? 0 : std::exp(score - state.row_max) / state.row_sum;
  store_real(matrix.to.data, matrix.to.element, row + key * matrix.to.dim_stride, score);
}

}  // namespace rapt::core
