// The last step of a call that shares a prefix: adding the prefix to the results that the sharing
// rows have from their other keys. It is an item step, and an item is a row.
#pragma once

#include "core/ops/fresh_tokens.hpp"
#include "core/ops/merge.hpp"
#include "core/ops/rotary.hpp"

namespace rapt::core {

inline constexpr int32_t kMostPrefixSplits = 32;

// The lengths of the call over the prefix, in which each split of the keys is a sequence.
struct SharedLengths {
  int32_t splits;  // 0 if nothing is shared
  // NOLINTBEGIN(modernize-avoid-c-arrays): device code indexes them
  int32_t first_query;  // 0, so that it and queries[0] are the prefix sums of one packed sequence
  int32_t queries[kMostPrefixSplits];
  int32_t first_keys[kMostPrefixSplits];
  int32_t end_keys[kMostPrefixSplits];
  // NOLINTEND(modernize-avoid-c-arrays)
};

struct PrefixMerge {
  static constexpr bool kNeedsRuns = false;

  Merge whole;
  Partial shared;  // compact, in the accumulator's type, and with one split after the other
  const SharedLengths* lengths = nullptr;
  const bool* shares = nullptr;  // by outer * tokens + token

  // The plan has written this before the step can start.
  RAPT_SHARED bool is_idle() const { return lengths->splits == 0; }
  RAPT_SHARED int64_t items() const { return whole.rows(); }
  [[nodiscard]] int64_t item_elements() const { return whole.dim; }
  [[nodiscard]] Element element() const { return whole.result.out.element; }
  template <class Fits>
  [[nodiscard]] bool all_rows(const Fits& fits) const {
    return fits(whole.result.out, whole.dim);
  }

  template <Element kElement, int kWidth>
  RAPT_SHARED void run(int64_t item, ThreadSlice thread) const {
    // A call has under 2^31 rows.
    const auto query = static_cast<uint32_t>(item) / static_cast<uint32_t>(whole.heads);
    if (is_idle() || !shares[query]) return;
    const auto outer = query / static_cast<uint32_t>(whole.tokens);
    const RowPlace place{outer, item - query * whole.heads, query - outer * whole.tokens};
    if (shared.out.element == Element::f64)
      merge_row<kElement, Element::f64, kWidth>(place, thread);
    else
      merge_row<kElement, Element::f32, kWidth>(place, thread);
  }

 private:
  // The tensor cores' rounding of P can push a mean of the largest float16 values just past them.
  template <Element kElement, class Real>
  RAPT_SHARED static Real within_range(Real mean) {
    constexpr Real kLargest = 65504;
    const bool may_be_rounding = kElement == Element::f16 && std::abs(mean) < kLargest * 257 / 256;
    return may_be_rounding ? clamp(mean, -kLargest, kLargest) : mean;
  }

  template <Element kElement, Element kPartElement, int kWidth>
  RAPT_SHARED void merge_row(RowPlace place, ThreadSlice thread) const {
    using Part = Neighbours<kPartElement, kWidth>;
    using Result = Neighbours<kElement, kWidth>;
    using Real = typename Part::Real;
    const View& out = whole.result.out;
    Real& lse = static_cast<Real*>(whole.result.lse.data)[place.in(whole.result.lse)];
    const Real* lses = static_cast<const Real*>(shared.lse.data) + place.in(shared.lse);
    const int64_t rows = whole.rows();
    const int32_t splits = lengths->splits;
    const Real own_lse = lse;
    Real high = own_lse;
    for (int32_t split = 0; split < splits; ++split) high = greater(high, lses[split * rows]);
    if (high == -INFINITY) high = 0;
#ifdef __CUDA_ARCH__
    __syncwarp();  // all have read the LSE that the first lane replaces
#endif

    for (int32_t column = thread.index * kWidth; column < whole.dim;
         column += thread.count * kWidth) {
      Result result = Result::load(out, place.in(out), column);
      Real total = std::exp(own_lse - high);
      Part sums;
      for (int index = 0; index < kWidth; ++index) sums.set(index, total * result.get(index));
      for (int32_t split = 0; split < splits; ++split) {
        const Real weight = std::exp(lses[split * rows] - high);
        const Part part =
            Part::load(shared.out, place.in(shared.out) + split * rows * whole.dim, column);
        total += weight;
        for (int index = 0; index < kWidth; ++index)
          sums.set(index, sums.get(index) + weight * part.get(index));
      }
      if (total == 0) return;
      const Real factor = 1 / total;
      for (int index = 0; index < kWidth; ++index) {
        const Real mean = within_range<kElement>(sums.get(index) * factor);
        result.set(index, static_cast<typename Result::Real>(mean));
      }
      result.store(out, place.in(out), column);
      if (column == 0) lse = high + std::log(total);
    }
  }
};

}  // namespace rapt::core
