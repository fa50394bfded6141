// The tables of a rotary embedding.
#pragma once

#include "api/errors.hpp"
#include "api/validate/tensor.hpp"
#include "core/ops/rotary.hpp"

namespace rapt::api {

// Checks tables that are to rotate `rotated`, whose head size is `dim`.
inline core::Rotary rotary_tables(const Tensor& cos, const Tensor& sin, const Tensor& rotated,
                                  int64_t dim) {
  for (const Tensor* table : {&cos, &sin}) table->require_type_of(rotated);
  if (cos.rank() != 2 || cos.empty() || cos.extent(1) > dim / 2)
    bad_value(cos.has_shape(), "; it needs (positions, pairs), with 1 or more positions and ",
              "from 1 to ", dim / 2, " pairs");
  sin.require_shape({2, {cos.extent(0), cos.extent(1)}}, "that of the cosines");

  const auto view_of = [](const Tensor& table) -> core::View {
    const int64_t dim_stride = table.extent(1) > 1 ? table.stride(1) : 1;
    return {table.data(), 0, 0, table.stride(0), dim_stride, table.element()};
  };
  core::Rotary rotary;
  rotary.cos = view_of(cos);
  rotary.sin = view_of(sin);
  rotary.pairs = static_cast<int32_t>(cos.extent(1));
  rotary.positions = cos.extent(0);
  return rotary;
}

}  // namespace rapt::api
