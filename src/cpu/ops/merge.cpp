#include "cpu/ops/merge.hpp"

#include <algorithm>
#include <array>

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

template <core::Element E, class Real>
void merge_row(const core::Merge& merge, core::RowPlace place) {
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
    const core::View to = merge.result.out;
    for_each_element(count, place.in(to) + begin * to.dim_stride, to.dim_stride,
                     [&](int32_t index, int64_t offset) {
                       core::store_real(to.data, E, offset, o_accum[index]);
                     });
  }
}

}  // namespace

void merge(const core::Merge& merge, const core::Launch& launch) {
  core::with_merge_types(merge, [&]<core::Element E, class Real>() {
    const int64_t row_bytes = (merge.count + 1) * (merge.dim + 1) * core::bytes_of(E);
    for_each_row(launch.threads, merge.rows(), row_bytes,
                 [&](int64_t row) { merge_row<E, Real>(merge, merge.place_of(row)); });
  });
}

}  // namespace rapt::cpu
