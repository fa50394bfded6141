// Rounding finished rows of floats into an 8-bit output.
#pragma once

#include "core/ops/merge.hpp"
#include "core/ops/quantize.hpp"

namespace rapt::core {

// From the row at offset `from` of `wide`. The place's `outer` is its sequence, also if it is
// packed.
template <class Lanes = OneLane>
RAPT_SHARED void quantize_row(const View& wide, int64_t from, const Operand& out, RowPlace place,
                              int32_t dim) {
  const RowBlock row{from, place.in(out),
                     scale_offset(out, place.outer, place.outer, place.head, place.token)};
  for (int32_t block = 0; block * block_length(out) < dim; ++block)
    quantize_block<Lanes>(wide, out, row.nth(block, out, dim), Rounding::up);
}

// A packed row of no sequence, which therefore has no head scale.
template <class Lanes = OneLane>
RAPT_SHARED void clear_row(const Operand& out, int64_t head, int64_t token, int32_t dim) {
  float zero = 0;
  const RowPlace place{0, head, token};
  if (out.scaling != Scaling::per_head)
    return quantize_row<Lanes>({.data = &zero}, 0, out, place, dim);
  for (int32_t column = Lanes::lane(); column < dim; column += Lanes::kLanes)
    static_cast<uint8_t*>(out.data)[place.in(out) + column * out.dim_stride] = 0;
}

// The pass after a kernel that has written `results` in place of the problem's output. It reads
// only the rows of some sequence, and fills the others if the problem asks for that.
struct QuantizeResults {
  Problem problem;
  View results;

  // They are numbered by sequence if they are dense, then by token, then by head.
  RAPT_SHARED int64_t rows() const { return problem.query_capacity() * problem.q_heads; }

  // `sequence` is -1 for a row of none.
  template <class Lanes = OneLane>
  RAPT_SHARED void run(int64_t sequence, int64_t head, int64_t token) const {
    const RowPlace place{sequence, head, token};
    if (sequence >= 0)
      quantize_row<Lanes>(results, place.in(results), problem.out, place, problem.v_dim);
    else if (problem.fills_out)
      clear_row<Lanes>(problem.out, head, token, problem.v_dim);
  }
};

}  // namespace rapt::core
