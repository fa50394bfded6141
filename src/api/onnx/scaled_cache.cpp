#include "api/onnx/scaled_cache.hpp"

#include "api/validate/mask_axes.hpp"

namespace rapt::api::onnx {
namespace {

using core::CacheFormat;
using core::ScaledCache;

// Exporters add axes of one element, or join the heads and the columns.
core::View view_of_scales(const Tensor& scale, int64_t heads, int64_t dim) {
  scale.require_given(" with a quantised cache");
  scale.require_type(RAPT_FLOAT32);
  if (scale.rank() <= kMaxRank) {
    const MaskAxes axes(scale);
    const core::View& given = axes.view;
    const auto is_shaped = [&](const std::array<int64_t, kMaxRank>& shape) {
      return axes.extents == shape;
    };
    if (is_shaped({1, 1, 1, heads * dim}))
      return {given.data, 0, dim * given.dim_stride, 0, given.dim_stride};
    if (is_shaped({1, 1, heads, dim}))
      return {given.data, 0, given.token_stride, 0, given.dim_stride};
    if (axes.broadcasts_to({kMaxRank, {1, heads, 1, dim}})) return given;
  }
  bad_value(scale.has_shape(),
            "; it needs to broadcast to (kv_num_heads, 1, D) = ", Shape{3, {heads, 1, dim}},
            ", or to be a vector of as many elements");
}

ScaledCache read_side(const Tensor& cache, const Tensor& scale, int64_t heads, int64_t dim) {
  ScaledCache side;
  side.scales = view_of_scales(scale, heads, dim);
  side.dim = static_cast<int32_t>(dim);
  side.format = cache.dtype() == RAPT_INT8    ? CacheFormat::int8
                : cache.dtype() == RAPT_UINT8 ? CacheFormat::int4
                                              : CacheFormat::e4m3;
  return side;
}

void place(ScaledCache& side, const core::View& stored) {
  const int32_t bytes = ScaledCache::kRun / (side.format == CacheFormat::int4 ? 2 : 1);
  const auto strides =
      static_cast<uint64_t>(stored.outer_stride | stored.head_stride | stored.token_stride);
  side.stored = stored;
  side.in_runs = stored.dim_stride == 1 && core::lies_in(side.scales.dim_stride, 0, 1) &&
                 (reinterpret_cast<uintptr_t>(stored.data) | strides) % bytes == 0;
}

core::Operand read_in_place(const ScaledCache& side, const Heads& cache) {
  return {cache.view, side.scales, core::Scaling::per_head};
}

}  // namespace

CacheFormats::CacheFormats(const Given& given, int64_t heads, int64_t dim)
    : floats_(given.query.element()),
      dtype_(given.keys ? given.keys.dtype() : given.query.dtype()),
      stored_dim_(dim) {
  if (given.keys && given.values) given.values.require_type_of(given.keys);
  if (dtype_ != RAPT_INT8 && dtype_ != RAPT_UINT8 && dtype_ != RAPT_FLOAT8_E4M3) {
    if (given.keys) given.keys.require_type_of(given.query, ", or int8, float8_e4m3fn or uint8");
    for (const Tensor* scale : {&given.k_scale, &given.v_scale})
      scale->require_absent("unless a quantised cache is given");
    return;
  }
  if (dim == 0 || dim % ScaledCache::kRun != 0)
    fail(core::Fault::unsupported, "the head size is ", dim,
         "; with a quantised cache it needs to be a multiple of 8");
  caches_.heads = static_cast<int32_t>(heads);
  caches_.k = read_side(given.keys, given.k_scale, heads, dim);
  if (given.values) {
    caches_.v = read_side(given.values, given.v_scale, heads, dim);
  } else {
    given.v_scale.require_absent("without a cache of values");
  }
  if (dtype_ == RAPT_UINT8) stored_dim_ /= 2;
}

Heads CacheFormats::as_stored(Heads cache) const {
  cache.view.element = element();
  return cache;
}

core::ScaledCaches CacheFormats::with_floats(Steps& steps, const Heads& k, const Heads& v,
                                             Extents extents) const {
  core::ScaledCaches caches = caches_;
  extents.dim = caches.k.dim;
  place(caches.k, k.view);
  place(caches.v, v.view);
  caches.k.floats = steps.scratch(floats_, extents).view;
  caches.v.floats = caches.v.dim > 0 ? steps.scratch(floats_, extents).view : caches.k.floats;
  return caches;
}

void CacheFormats::read(Steps& steps, const Heads& k, const Heads& v) const {
  core::Problem& problem = steps.problem;
  const bool by_head = caches_.k.scales.dim_stride == 0 && caches_.v.scales.dim_stride == 0;
  if (dtype_ == RAPT_FLOAT8_E4M3 && by_head && caches_.v.dim > 0 && floats_ != core::Element::f64) {
    problem.k = read_in_place(caches_.k, k);
    problem.v = read_in_place(caches_.v, v);
    return;
  }
  const core::ScaledCaches caches = with_floats(steps, k, v, k.extents);
  problem.k = {caches.k.floats, {}};
  problem.v = {caches.v.floats, {}};
  steps.after_append.emplace_back(core::Dequantization{caches, problem});
}

}  // namespace rapt::api::onnx
