// Where a row's sums go: to the output, or to a partial result that is combined later.
#pragma once

#include "core/scores.hpp"
#include "cpu/kernels/arena.hpp"
#include "cpu/kernels/rows.hpp"

namespace rapt::cpu {

// One row's weighted values over some keys, and after them their weight.
template <class S>
class Partial {
  using Real = typename S::Real;
  using Weight = core::SoftmaxState<Real>;

 public:
  static size_t bytes(const core::Problem& problem) {
    return round_up<size_t>(static_cast<size_t>(problem.v_dim) * sizeof(Real), kCacheLine) +
           kCacheLine;
  }

  Partial(const core::Problem& problem, std::byte* slots, int64_t slot)
      : dims_(problem.v_dim),
        memory_(slots + static_cast<size_t>(slot) * bytes(problem)),
        weight_(memory_ + bytes(problem) - kCacheLine) {}

  [[nodiscard]] Real* values() const { return reinterpret_cast<Real*>(memory_); }
  [[nodiscard]] Weight weight() const {
    return {read<Real>(weight_), read<Real>(weight_ + sizeof(Real))};
  }

  void set(Weight weight, const Real* from) const {
    write(weight_, weight);
    for (int32_t dim = 0; dim < dims_; dim += S::kLanes)
      S::store(values() + dim, S::load(from + dim));
  }

  void add(Weight other, const Real* from) const {
    const Weight own = weight();
    if (other.empty()) return;
    if (own.empty()) return set(other, from);
    const Weight total = own + other;
    const Real own_factor = own.rescale_to(total.row_max);
    const Real other_factor = other.rescale_to(total.row_max);
    write(weight_, total);
    for (int32_t dim = 0; dim < dims_; dim += S::kLanes)
      S::store(values() + dim,
               S::load(values() + dim) * own_factor + S::load(from + dim) * other_factor);
  }

 private:
  int32_t dims_;
  std::byte* memory_;
  std::byte* weight_;
};

// Writes a row's LSE if one is wanted, and returns the factor from its weighted values to its
// output.
template <class S>
RAPT_SHARED typename S::Real settle_row(const core::Problem& problem,
                                        const core::Sequence& sequence, int32_t head, int32_t query,
                                        core::SoftmaxState<typename S::Real> weight) {
  // Asked for twice, so that the logarithm is compiled out of the path that needs no LSE.
  const auto finish = [&]() RAPT_INLINE_LAMBDA {
    return core::finish_row(problem, sequence, head, query, weight);
  };
  if (problem.lse.data != nullptr) core::store_lse(problem, sequence, head, query, finish().lse);
  return finish().factor;
}

// Overwrites `values` for an empty row.
template <class S>
void write_row(const core::Problem& problem, const core::Sequence& sequence, int32_t head,
               int32_t query, core::SoftmaxState<typename S::Real> weight,
               typename S::Real* values) {
  if (weight.empty()) fill<S>(values, problem.v_dim, 0);
  store_row<S>(problem.out, core::query_offset(problem.out, sequence, head, query), problem.v_dim,
               values, settle_row<S>(problem, sequence, head, query, weight));
}

// Adds a split row's parts in their order, and writes it.
template <class S>
void combine(const Job& job, const core::SplitRow& row) {
  const core::Problem& problem = *job.problem;
  const Partial<S> total(problem, job.partials, row.first_partial);
  for (int32_t index = 1; index < row.splits; ++index) {
    const Partial<S> part(problem, job.partials, row.first_partial + index * row.split_stride);
    total.add(part.weight(), part.values());
  }
  write_row<S>(problem, row.sequence, row.head, row.query, total.weight(), total.values());
}

}  // namespace rapt::cpu
