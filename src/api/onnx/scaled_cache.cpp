#include "api/onnx/scaled_cache.hpp"

namespace rapt::api::onnx {
namespace {

using core::CacheFormat;
using core::ScaledCache;

ScaledCache read_side(const Tensor& cache, const Tensor& scale, int64_t heads, int64_t dim) {
  scale.require_given(" with a quantised cache");
  scale.require_type(RAPT_FLOAT32);
  bool compact = scale.rank() <= kMaxRank;
  int64_t count = 1;
  for (int32_t axis = scale.rank() - 1; compact && axis >= 0; --axis) {
    compact = scale.extent(axis) == 1 || scale.stride(axis) == count;
    if (compact) count *= scale.extent(axis);
  }
  if (!compact || (count != 1 && count != heads * dim))
    bad_value(scale.has_shape(), "; it needs one element, or kv_num_heads * D = ", heads * dim,
              " that lie side by side");
  ScaledCache side;
  side.scales = static_cast<const float*>(scale.data());
  side.scale_step = count == 1 ? 0 : 1;
  side.dim = static_cast<int32_t>(dim);
  side.format = cache.dtype() == RAPT_INT8    ? CacheFormat::int8
                : cache.dtype() == RAPT_UINT8 ? CacheFormat::int4
                                              : CacheFormat::e4m3;
  return side;
}

void check_runs(const ScaledCache& side) {
  const core::View& view = side.stored;
  const int32_t bytes = ScaledCache::kRunBytes / (side.format == CacheFormat::int4 ? 2 : 1);
  const auto strides =
      static_cast<uint64_t>(view.outer_stride | view.head_stride | view.token_stride);
  if (view.dim_stride != 1 || (reinterpret_cast<uintptr_t>(view.data) | strides) % bytes != 0)
    fail(core::Fault::unsupported, "a quantised cache needs contiguous rows that start on ", bytes,
         " bytes");
}

core::Operand read_in_place(const ScaledCache& side, const Heads& cache) {
  return {cache.view, {.data = const_cast<float*>(side.scales)}, core::Scaling::per_head};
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
  if (dim == 0 || dim % ScaledCache::kRunBytes != 0)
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
  caches.k.stored = k.view;
  caches.v.stored = v.view;
  caches.k.floats = steps.scratch(floats_, extents).view;
  caches.v.floats = caches.v.dim > 0 ? steps.scratch(floats_, extents).view : caches.k.floats;
  check_runs(caches.k);
  check_runs(caches.v.dim > 0 ? caches.v : caches.k);
  return caches;
}

void CacheFormats::read(Steps& steps, const Heads& k, const Heads& v) const {
  core::Problem& problem = steps.problem;
  const bool one_scale_each = caches_.k.scale_step == 0 && caches_.v.scale_step == 0;
  if (dtype_ == RAPT_FLOAT8_E4M3 && one_scale_each && caches_.v.dim > 0 &&
      floats_ != core::Element::f64) {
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
