// The last step of a call that shares a prefix: each row's result from its two parts and its sink.
// It is an item step, and an item is a row.
#pragma once

#include "core/ops/merge.hpp"
#include "core/ops/rotary.hpp"

namespace rapt::core {

// Which parts a query has a result in. A packed row of no sequence has none.
enum class PrefixParts : uint8_t { none, own, both };

struct PrefixMerge {
  static constexpr bool kNeedsRuns = false;

  Merge whole;  // its `parts` are the two below, which are compact and in the accumulator's type
  Partial shared, own;
  const PrefixParts* parts_of_query = nullptr;  // by outer * tokens + token
  HeadValues sinks;
  bool fills_out = false;
  bool fills_lse = false;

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
    const auto outer = query / static_cast<uint32_t>(whole.tokens);
    const RowPlace place{outer, item - query * whole.heads, query - outer * whole.tokens};
    if (own.out.element == Element::f64)
      merge_row<kElement, Element::f64, kWidth>(place, parts_of_query[query], thread);
    else
      merge_row<kElement, Element::f32, kWidth>(place, parts_of_query[query], thread);
  }

 private:
  template <class Real>
  RAPT_SHARED static SoftmaxState<Real> state_with_lse(Real lse) {
    return {lse, lse == -INFINITY ? Real{0} : Real{1}};
  }

  // The tensor cores' rounding of P can push a mean of the largest float16 values just past them.
  template <Element kElement, class Real>
  RAPT_SHARED static Real within_range(Real mean) {
    constexpr Real kLargest = 65504;
    const bool may_be_rounding = kElement == Element::f16 && std::abs(mean) < kLargest * 257 / 256;
    return may_be_rounding ? clamp(mean, -kLargest, kLargest) : mean;
  }

  template <Element kElement, Element kPartElement, int kWidth>
  RAPT_SHARED void merge_row(RowPlace place, PrefixParts parts, ThreadSlice thread) const {
    using Part = Neighbours<kPartElement, kWidth>;
    using Result = Neighbours<kElement, kWidth>;
    using Real = typename Part::Real;
    const bool has_own = parts != PrefixParts::none;
    const bool has_shared = parts == PrefixParts::both;
    const auto state_in = [&](const Partial& part, bool present) RAPT_INLINED {
      const auto* lses = static_cast<const Real*>(part.lse.data);
      return state_with_lse<Real>(present ? lses[place.in(part.lse)] : -INFINITY);
    };
    const auto own_state = state_in(own, has_own);
    const auto shared_state = state_in(shared, has_shared);
    const auto total =
        own_state + shared_state +
        state_with_lse<Real>(sinks && has_own ? sinks.at<Real>(0, place.head) : -INFINITY);
    const View& out = whole.result.out;
    const View& lse = whole.result.lse;
    if (thread.index == 0 && lse.data != nullptr && (has_own || fills_lse))
      store_merged_lse(lse, place, total);
    if (!has_own && !fills_out) return;

    const Real own_factor = own_state.empty() ? 0 : merge_factor(own_state, total);
    const Real shared_factor = shared_state.empty() ? 0 : merge_factor(shared_state, total);
    for (int32_t column = thread.index * kWidth; column < whole.dim;
         column += thread.count * kWidth) {
      const Part a = has_own ? Part::load(own.out, place.in(own.out), column) : Part{};
      const Part b = has_shared ? Part::load(shared.out, place.in(shared.out), column) : Part{};
      Result result;
      for (int index = 0; index < kWidth; ++index) {
        const Real mean = own_factor * a.get(index) + shared_factor * b.get(index);
        result.set(index, static_cast<typename Result::Real>(within_range<kElement>(mean)));
      }
      result.store(out, place.in(out), column);
    }
  }
};

}  // namespace rapt::core
