// A mask of up to four axes as (B, Hq, Sq, Skv), of which it may leave out the first few.
#pragma once

#include "api/validate/tensor.hpp"

namespace rapt::api {

struct MaskAxes {
  explicit MaskAxes(const Tensor& mask) {
    std::array<int64_t, kMaxRank> strides{};
    for (int32_t axis = 0; axis < mask.rank(); ++axis) {
      extents[axis + kMaxRank - mask.rank()] = mask.extent(axis);
      strides[axis + kMaxRank - mask.rank()] = mask.stride(axis);
    }
    view = {mask.data(), strides[0], strides[1], strides[2], strides[3], mask.element()};
  }

  [[nodiscard]] int64_t queries() const { return extents[2]; }
  [[nodiscard]] int64_t keys() const { return extents[3]; }

  // Only as many axes count as `whole` has.
  [[nodiscard]] bool broadcasts_to(const Shape& whole) const {
    for (int32_t axis = 0; axis < whole.rank; ++axis) {
      if (extents[axis] != 1 && extents[axis] != whole.extents[axis]) return false;
    }
    return true;
  }

  std::array<int64_t, kMaxRank> extents{1, 1, 1, 1};
  core::View view;
};

}  // namespace rapt::api
