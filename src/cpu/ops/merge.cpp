#include "cpu/ops/merge.hpp"

#include <algorithm>
#include <array>

#include "cpu/ops/quantize_results.hpp"
#include "cpu/ops/rows.hpp"

namespace rapt::cpu {
namespace {

constexpr int32_t kBlock = 256;

// Calls body(index, offset), in a loop that the compiler can vectorise where the stride is 1.
template <class Body>
void for_each_element(int32_t count, int64_t first, int64_t stride, const Body& body) {
  if (stride == 1) {
    for (int32_t index = 0; index < count; ++index) body(index, first + index);
  } else {
    for (int32_t index = 0; index < count; ++index) body(index, first + index * stride);
  }
}

// Writes the row's LSE, and its values as Result to `to`, where they start at `first`.
template <core::Element E, class Real, core::Element Result = E>
void merge_row(const core::Merge& merge, core::RowPlace place, const core::View to, int64_t first) {
  const auto total = core::total_state<Real>(merge.parts, merge.count, place);
  core::store_merged_lse(merge.result.lse, place, total);

  std::array<Real, kBlock> o_accum;
  for (int32_t begin = 0; begin < merge.dim; begin += kBlock) {
    const int32_t count = std::min(kBlock, merge.dim - begin);
    std::fill_n(o_accum.begin(), count, Real{0});
    for (int64_t partial = 0; partial < merge.count; ++partial) {
      const auto state = core::state_of<Real>(merge.parts[partial], place);
      if (state.empty()) continue;
      const Real factor = core::merge_factor(state, total);
      const core::View from = merge.parts[partial].out;
      for_each_element(count, place.in(from) + begin * from.dim_stride, from.dim_stride,
                       [&](int32_t index, int64_t offset) {
                         o_accum[index] += factor * core::load_real<Real>(from.data, E, offset);
                       });
    }
    for_each_element(count, first + begin * to.dim_stride, to.dim_stride,
                     [&](int32_t index, int64_t offset) {
                       core::store_real(to.data, Result, offset, o_accum[index]);
                     });
  }
}

int64_t bytes_of_row(const core::Merge& merge) {
  return (merge.count + 1) * (merge.dim + 1) * core::bytes_of(merge.result.out.element);
}

}  // namespace

void merge(const core::Merge& merge, const core::Launch& launch) {
  core::with_merge_types(merge, [&]<core::Element E, class Real>() {
    for_each_row(launch.threads, merge.rows(), bytes_of_row(merge), [&](int64_t row) {
      const core::RowPlace place = merge.place_of(row);
      merge_row<E, Real>(merge, place, merge.result.out, place.in(merge.result.out));
    });
  });
}

void merge_and_quantize(const core::Merge& merge, const core::Operand& out,
                        const core::Launch& launch) {
  core::with_merge_types(merge, [&]<core::Element E, class Real>() {
    for_each_row(launch.threads, merge.rows(), bytes_of_row(merge), [&](int64_t row) {
      std::array<float, core::kMaxHeadSize> values;
      const core::View floats{.data = values.data(), .dim_stride = 1};
      const core::RowPlace place = merge.place_of(row);
      merge_row<E, Real, core::Element::f32>(merge, place, floats, 0);
      quantize_row(floats, out, place, merge.dim);
    });
  });
}

}  // namespace rapt::cpu
