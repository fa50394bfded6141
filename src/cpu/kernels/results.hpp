// The epilogue: a row's O accumulator goes to the output, or to a partial that is combined later.
#pragma once

#include "core/scores.hpp"
#include "cpu/kernels/arena.hpp"
#include "cpu/kernels/quantized_results.hpp"
#include "cpu/kernels/rows.hpp"

namespace rapt::cpu {

// One row's result over some keys: its unnormalised O accumulator, and then its softmax state.
template <class S>
class Partial {
  using Real = typename S::Real;
  using State = core::SoftmaxState<Real>;

 public:
  static size_t bytes(const core::Problem& problem) {
    return round_up<size_t>(static_cast<size_t>(problem.v_dim) * sizeof(Real), kCacheLine) +
           kCacheLine;
  }

  Partial(const core::Problem& problem, std::byte* partials, int64_t index)
      : dims_(problem.v_dim),
        memory_(partials + static_cast<size_t>(index) * bytes(problem)),
        state_(memory_ + bytes(problem) - kCacheLine) {}

  [[nodiscard]] Real* o_accum() const { return reinterpret_cast<Real*>(memory_); }
  [[nodiscard]] State state() const {
    return {read<Real>(state_), read<Real>(state_ + sizeof(Real))};
  }

  void set(State state, const Real* from) const {
    write(state_, state);
    for (int32_t dim = 0; dim < dims_; dim += S::kLanes)
      S::store(o_accum() + dim, S::load(from + dim));
  }

  void add(State other, const Real* from) const {
    const State own = state();
    if (other.empty()) return;
    if (own.empty()) return set(other, from);
    const State total = own + other;
    const Real own_factor = own.rescale_to(total.row_max);
    const Real other_factor = other.rescale_to(total.row_max);
    write(state_, total);
    for (int32_t dim = 0; dim < dims_; dim += S::kLanes)
      S::store(o_accum() + dim,
               S::load(o_accum() + dim) * own_factor + S::load(from + dim) * other_factor);
  }

 private:
  int32_t dims_;
  std::byte* memory_;
  std::byte* state_;
};

// Writes a row's LSE if one is wanted, and returns the factor from its O accumulator to its
// output.
template <class S>
RAPT_SHARED typename S::Real finish_and_store_lse(const core::Problem& problem,
                                                  const core::Sequence& sequence, int32_t head,
                                                  int32_t query,
                                                  core::SoftmaxState<typename S::Real> state) {
  // Asked for twice, so that the logarithm is compiled out of the path that needs no LSE.
  const auto finish = [&]() RAPT_INLINED {
    return core::finish_row(problem, sequence, head, query, state);
  };
  if (problem.lse.data != nullptr) core::store_lse(problem, sequence, head, query, finish().lse);
  return finish().factor;
}

// It may overwrite `o_accum`.
template <class S>
void write_row(const core::Problem& problem, const core::Sequence& sequence, int32_t head,
               int32_t query, core::SoftmaxState<typename S::Real> state,
               typename S::Real* o_accum) {
  if (state.empty()) fill<S>(o_accum, problem.v_dim, 0);
  const auto factor = finish_and_store_lse<S>(problem, sequence, head, query, state);
  const core::RowPlace place{sequence.index, head, sequence.first_query_row + query};
  if (core::is_quantized(problem.out))
    store_quantized_row<S>(problem.out, place, problem.v_dim, o_accum, factor);
  else
    store_row<S>(problem.out, place.in(problem.out), problem.v_dim, o_accum, factor);
}

// Adds a split row's partials in the order of their splits, and writes it.
template <class S>
void combine(const Job& job, const core::SplitRow& row) {
  const core::Problem& problem = *job.problem;
  const Partial<S> total(problem, job.partials, row.first_partial);
  for (int32_t index = 1; index < row.splits; ++index) {
    const Partial<S> partial(problem, job.partials, row.first_partial + index * row.split_stride);
    total.add(partial.state(), partial.o_accum());
  }
  write_row<S>(problem, row.sequence, row.head, row.query, total.state(), total.o_accum());
}

}  // namespace rapt::cpu
