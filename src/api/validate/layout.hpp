// Which of a tensor's axes is which.
#pragma once

#include "api/errors.hpp"
#include "api/validate/tensor.hpp"

namespace rapt::api {

static_assert(core::kMaxHeadSize == RAPT_MAX_HEAD_SIZE);

struct Extents {
  int64_t outer = 1;  // sequences or pages
  int64_t heads = 0;
  int64_t tokens = 0;
  int64_t dim = 0;
};

struct Layout {
  int32_t rank;
  int32_t head_axis;
  int32_t token_axis;
  const char* axes;

  [[nodiscard]] bool packed() const { return rank == 3; }

  [[nodiscard]] Extents extents_of(const Tensor& tensor) const {
    tensor.require_rank(rank, axes);
    return {packed() ? 1 : tensor.limited_extent(0, "a first extent"),
            tensor.limited_extent(head_axis, "a head count"),
            packed() ? tensor.extent(token_axis) : tensor.limited_extent(token_axis, "a length"),
            tensor.limited_extent(rank - 1, "a head size", core::kMaxHeadSize)};
  }

  [[nodiscard]] Shape shape_of(const Extents& extents) const {
    Shape shape{rank, {extents.outer}};
    shape.extents[head_axis] = extents.heads;
    shape.extents[token_axis] = extents.tokens;
    shape.extents[rank - 1] = extents.dim;
    return shape;
  }

  void require(const Tensor& tensor, const Extents& extents) const {
    tensor.require_shape(shape_of(extents), axes);
  }

  // An axis of one element gets a stride that no kernel has a reason to decline.
  [[nodiscard]] core::View view_of(const Tensor& tensor) const {
    const int64_t dim = tensor.extent(rank - 1);
    const auto stride = [&](int32_t axis) {
      return tensor.extent(axis) > 1 ? tensor.stride(axis) : dim;
    };
    return {tensor.data(),
            packed() ? 0 : stride(0),
            stride(head_axis),
            stride(token_axis),
            dim > 1 ? tensor.stride(rank - 1) : 1,
            tensor.element()};
  }

  // The LSE of an output with these extents has its heads before its tokens in every layout.
  [[nodiscard]] core::View lse_view_of(const Tensor& lse, const Extents& extents) const {
    if (packed()) {
      lse.require_shape({2, {extents.heads, extents.tokens}}, "(H, T)");
      return {lse.data(), 0, lse.stride(0), lse.stride(1), 0, lse.element()};
    }
    lse.require_shape({3, {extents.outer, extents.heads, extents.tokens}}, "(B, H, S)");
    return {lse.data(), lse.stride(0), lse.stride(1), lse.stride(2), 0, lse.element()};
  }
};

inline constexpr Layout kBhsd{4, 1, 2, "(B, H, S, D)"};
inline constexpr Layout kBshd{4, 2, 1, "(B, S, H, D)"};
inline constexpr Layout kThd{3, 1, 0, "(T, H, D)"};
inline constexpr Layout kHeadsFirstPool{4, 1, 2, "(pages, H, page_size, D)"};
inline constexpr Layout kTokensFirstPool{4, 2, 1, "(pages, page_size, H, D)"};

inline const Layout& layout_named(int64_t layout) {
  if (layout == RAPT_BHSD) return kBhsd;
  if (layout == RAPT_BSHD) return kBshd;
  if (layout == RAPT_THD) return kThd;
  bad_value("layout is ", layout, "; it needs RAPT_BHSD, RAPT_BSHD or RAPT_THD");
}

// What goes with packed tensors has its tokens before its heads.
inline const Layout& dense_layout(int64_t layout) { return layout == RAPT_BHSD ? kBhsd : kBshd; }

inline const Layout& pool_layout(int64_t layout) {
  return layout == RAPT_BHSD ? kHeadsFirstPool : kTokensFirstPool;
}

}  // namespace rapt::api
