// The caches of GroupQueryAttention and PagedAttention, which may be quantised.
#pragma once

#include "api/onnx/steps.hpp"

namespace rapt::api::onnx {

class CacheFormats {
 public:
  // `values` is absent where they lie inside the keys, and both are where there is no past.
  struct Given {
    const Tensor &query, &keys, &values, &k_scale, &v_scale;
  };

  CacheFormats() = default;
  // Checks the types and the scales, for `heads` KV heads of size `dim`.
  CacheFormats(const Given& given, int64_t heads, int64_t dim);

  [[nodiscard]] bool quantized() const { return caches_.k.dim > 0; }
  [[nodiscard]] rapt_dtype dtype() const { return dtype_; }
  [[nodiscard]] core::Element element() const {
    return quantized() ? core::Element::e4m3 : floats_;
  }
  // The last extent of a cache.
  [[nodiscard]] int64_t stored_dim() const { return stored_dim_; }
  // A cache with the element size that copies and kernels must take it for.
  [[nodiscard]] Heads as_stored(Heads cache) const;

  // Makes `append` leave its keys and values in scratch memory, and quantises them from there into
  // the caches. Gives that scratch memory.
  template <class Append>
  std::pair<Heads, Heads> stage(Steps& steps, Append& append, const Extents& fresh, const Heads& k,
                                const Heads& v) const {
    const core::ScaledCaches caches = with_floats(steps, k, v, fresh);
    append.staged = true;
    append.k.to = caches.k.floats;
    append.v.to = caches.v.floats;
    steps.after_append.emplace_back(core::Quantization<Append>{caches, append});
    return {{caches.k.floats, fresh}, {caches.v.floats, fresh}};
  }

  // Lets the finished problem read quantised caches: where they lie if kernels can, else as floats.
  void read(Steps& steps, const Heads& k, const Heads& v) const;

 private:
  [[nodiscard]] core::ScaledCaches with_floats(Steps& steps, const Heads& k, const Heads& v,
                                               Extents extents) const;

  core::ScaledCaches caches_;  // all but the views
  core::Element floats_ = core::Element::f32;
  rapt_dtype dtype_ = RAPT_ABSENT;
  int64_t stored_dim_ = 0;
};

}  // namespace rapt::api::onnx
