// ONNX's tensors seen as heads: (B, H, S, D), or (B, S, H * D) with a head count beside it.
#pragma once

#include "api/validate/layout.hpp"
#include "rapt/onnx.h"

namespace rapt::api::onnx {

struct Heads {
  core::View view;
  Extents extents;

  // `count` of them, from number `first`.
  [[nodiscard]] Heads some_heads(int64_t first, int64_t count) const;
  [[nodiscard]] Heads some_tokens(int64_t first, int64_t count) const;
  [[nodiscard]] Heads some_dims(int64_t first, int64_t count) const;
};

Heads heads_of(const Tensor& tensor);
// `count_name` says where `count` comes from.
Heads heads_of_hidden(const Tensor& tensor, int64_t count, const char* count_name);
// The same for (T, H * D), as one sequence.
Heads heads_of_packed(const Tensor& tensor, int64_t count, const char* count_name);
void check_head_counts(int64_t num_heads, int64_t kv_num_heads);

// Contiguous, as (B, H, S, D).
Heads compact_heads(void* data, core::Element element, const Extents& extents);

// Checks that both or neither are given, and that they fit these keys and values.
void check_past(const Tensor& past_key, const Tensor& past_value, const Heads& k, const Heads& v);

bool same_view(const Tensor& a, const Tensor& b);
// A past that is updated in place is checked as its present, so `instead` stands for it.
inline const Tensor* unless_in_place(const Tensor& past, const Tensor& present,
                                     const Tensor& instead) {
  return same_view(past, present) ? &instead : &past;
}

// An output's type, and its shape in the operator's 3-D or 4-D form.
struct OutputSpec {
  rapt_dtype dtype;
  Extents extents;
  bool hidden = false;

  [[nodiscard]] rapt_onnx_shape shape() const;
  // Checks an output that was given.
  [[nodiscard]] Heads heads_of(const Tensor& output) const;
};

}  // namespace rapt::api::onnx
