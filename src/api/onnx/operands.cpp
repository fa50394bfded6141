#include "api/onnx/operands.hpp"

#include <algorithm>

namespace rapt::api::onnx {
namespace {

constexpr const char* kHiddenAxes = "(B, S, H * D)";

// Through an integer, since an empty tensor has no memory for a pointer to move in.
void* advanced(const core::View& view, int64_t elements) {
  const auto bytes = static_cast<uintptr_t>(elements * core::bytes_of(view.element));
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(view.data) + bytes);
}

Heads hidden_heads(const Tensor& tensor, const Extents& extents) {
  const int32_t last = tensor.rank() - 1;
  const int64_t step = tensor.stride(last);
  const std::array shape{extents.outer, extents.tokens, extents.heads, extents.dim};
  const std::array strides{tensor.stride(0), tensor.stride(last - 1), step * extents.dim, step};
  const rapt_tensor split{tensor.data(), tensor.dtype(), kMaxRank,
                          shape.data(),  strides.data(), tensor.device()};
  return {kBshd.view_of(Tensor(tensor.name(), split)), extents};
}

int64_t head_size_of(const Tensor& tensor, int64_t count, const char* count_name) {
  const int64_t hidden = tensor.extent(tensor.rank() - 1);
  if (count < 1 || count > INT32_MAX)
    bad_value(count_name, " is ", count, "; with ", tensor.rank(),
              "-D inputs it needs to be from 1 to 2^31 - 1");
  if (hidden % count != 0 || hidden / count > core::kMaxHeadSize)
    bad_value(tensor.has_shape(), "; it needs a last extent that is ", count_name, ", ", count,
              ", times a head size of at most ", core::kMaxHeadSize);
  return hidden / count;
}

}  // namespace

Heads Heads::some_heads(int64_t first, int64_t count) const {
  Heads some = *this;
  some.view.data = advanced(view, first * view.head_stride);
  some.extents.heads = count;
  return some;
}

Heads Heads::some_tokens(int64_t first, int64_t count) const {
  Heads some = *this;
  some.view.data = advanced(view, first * view.token_stride);
  some.extents.tokens = count;
  return some;
}

Heads Heads::some_dims(int64_t first, int64_t count) const {
  Heads some = *this;
  some.view.data = advanced(view, first * view.dim_stride);
  some.extents.dim = count;
  return some;
}

Heads heads_of(const Tensor& tensor) {
  const Extents extents = kBhsd.extents_of(tensor);
  return {kBhsd.view_of(tensor), extents};
}

Heads heads_of_hidden(const Tensor& tensor, int64_t count, const char* count_name) {
  tensor.require_rank(3, kHiddenAxes);
  const int64_t dim = head_size_of(tensor, count, count_name);
  return hidden_heads(tensor, {tensor.limited_extent(0, "a first extent"), count,
                               tensor.limited_extent(1, "a length"), dim});
}

Heads heads_of_packed(const Tensor& tensor, int64_t count, const char* count_name) {
  tensor.require_rank(2, "(T, H * D)");
  const int64_t dim = head_size_of(tensor, count, count_name);
  return hidden_heads(tensor, {1, count, tensor.limited_extent(0, "a token count"), dim});
}

void check_head_counts(int64_t num_heads, int64_t kv_num_heads) {
  if (num_heads < 1 || num_heads > INT32_MAX / 3)
    bad_value("num_heads is ", num_heads, "; it needs to be from 1 to ", INT32_MAX / 3);
  if (kv_num_heads < 1 || num_heads % kv_num_heads != 0)
    bad_value("kv_num_heads is ", kv_num_heads, "; it needs to divide num_heads, ", num_heads);
}

bool same_view(const Tensor& a, const Tensor& b) {
  if (!a || !b || a.data() != b.data() || a.rank() != kMaxRank || b.rank() != kMaxRank)
    return false;
  for (int32_t axis = 0; axis < a.rank(); ++axis) {
    if (a.extent(axis) != b.extent(axis) || a.stride(axis) != b.stride(axis)) return false;
  }
  return true;
}

Heads compact_heads(void* data, core::Element element, const Extents& extents) {
  const int64_t head_stride = core::greater<int64_t>(extents.tokens, 1) * extents.dim;
  return {{data, extents.heads * head_stride, head_stride, extents.dim, 1, element}, extents};
}

void check_past(const Tensor& past_key, const Tensor& past_value, const Heads& k, const Heads& v) {
  if (!past_key && !past_value) return;
  past_key.require_given(" with past_value");
  past_value.require_given(" with past_key");
  Extents extents = k.extents;
  extents.tokens = kBhsd.extents_of(past_key).tokens;
  kBhsd.require(past_key, extents);
  extents.dim = v.extents.dim;
  kBhsd.require(past_value, extents);
}

rapt_onnx_shape OutputSpec::shape() const {
  if (hidden) return {dtype, 3, {extents.outer, extents.tokens, extents.heads * extents.dim}};
  return {dtype, kMaxRank, {extents.outer, extents.heads, extents.tokens, extents.dim}};
}

Heads OutputSpec::heads_of(const Tensor& output) const {
  const rapt_onnx_shape wanted = shape();
  Shape whole{wanted.ndim};
  std::ranges::copy(wanted.shape, whole.extents.begin());
  output.require_type(dtype);
  output.require_shape(whole, "the operator's shape");
  return hidden ? hidden_heads(output, extents) : Heads{kBhsd.view_of(output), extents};
}

}  // namespace rapt::api::onnx
