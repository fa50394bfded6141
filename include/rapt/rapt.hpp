// The C++20 API of rapt, over its C ABI. docs/api.md gives the meaning of each argument.
#pragma once

#include <algorithm>
#include <array>
#include <initializer_list>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "rapt/rapt.h"

namespace rapt {

// Thrown by every function here, with one of the RAPT_ERROR_ codes.
class Error : public std::runtime_error {
 public:
  Error(rapt_status status, const std::string& message)
      : std::runtime_error(message), status_(status) {}
  [[nodiscard]] rapt_status status() const { return status_; }

 private:
  rapt_status status_;
};

enum class DType : rapt_dtype {
  float64 = RAPT_FLOAT64,
  float32 = RAPT_FLOAT32,
  float16 = RAPT_FLOAT16,
  bfloat16 = RAPT_BFLOAT16,
  int32 = RAPT_INT32,
  int64 = RAPT_INT64,
  boolean = RAPT_BOOL,
  uint8 = RAPT_UINT8,
  e4m3 = RAPT_FLOAT8_E4M3,
  e5m2 = RAPT_FLOAT8_E5M2,
};

// Specialise this for a 16-bit float type of your own, or give Tensor a DType.
template <class T>
inline constexpr DType dtype_of{RAPT_ABSENT};
template <>
inline constexpr DType dtype_of<double> = DType::float64;
template <>
inline constexpr DType dtype_of<float> = DType::float32;
template <>
inline constexpr DType dtype_of<int32_t> = DType::int32;
template <>
inline constexpr DType dtype_of<int64_t> = DType::int64;
template <>
inline constexpr DType dtype_of<bool> = DType::boolean;

enum class Layout : rapt_layout { bhsd = RAPT_BHSD, bshd = RAPT_BSHD, thd = RAPT_THD };

enum class Format : int32_t { fp8 = RAPT_FP8, mxfp8 = RAPT_MXFP8 };
// FP8 with a scale for each `block` elements of a row.
constexpr Format fp8_blocks(int32_t block) { return static_cast<Format>(RAPT_FP8_BLOCKS(block)); }
enum class Rounding : int32_t { up = RAPT_ROUND_UP, floor = RAPT_ROUND_FLOOR };

using Device = rapt_device;
inline constexpr Device cpu_device{RAPT_CPU, 0};
constexpr Device cuda_device(int32_t index = 0) { return {RAPT_CUDA, index}; }

// A shape, or strides in elements.
class Extents {
 public:
  Extents() = default;
  Extents(std::initializer_list<int64_t> values) : Extents(std::span<const int64_t>(values)) {}
  Extents(std::span<const int64_t> values) : size_(values.size()) {
    if (size_ > values_.size())
      throw Error(RAPT_ERROR_VALUE,
                  "a tensor has " + std::to_string(size_) + " axes; it needs at most 4");
    std::copy(values.begin(), values.end(), values_.begin());
  }

  [[nodiscard]] size_t size() const { return size_; }
  [[nodiscard]] const int64_t* data() const { return values_.data(); }

 private:
  std::array<int64_t, 4> values_{};
  size_t size_ = 0;
};

// A view of the caller's memory, compact and on the CPU unless told otherwise. A default-made one
// stands for an argument that is not given.
class Tensor {
 public:
  Tensor() = default;
  Tensor(const void* data, DType dtype, Extents shape, Device device = cpu_device)
      : view_{data, static_cast<rapt_dtype>(dtype), shape, {}, device} {}

  template <class T>
  requires(dtype_of<T> != DType{RAPT_ABSENT})
      Tensor(const T* data, Extents shape, Device device = cpu_device)
      : Tensor(data, dtype_of<T>, shape, device) {}

  [[nodiscard]] Tensor with_strides(Extents strides) const {
    if (strides.size() != view_.shape.size())
      throw Error(RAPT_ERROR_VALUE, "a tensor has " + std::to_string(strides.size()) +
                                        " strides; it needs " + std::to_string(view_.shape.size()));
    Tensor strided = *this;
    strided.view_.strides = strides;
    return strided;
  }

  // This 8-bit tensor as a quantised one. A negative `block_axis` counts from the end.
  [[nodiscard]] Tensor with_scales(const Tensor& scales, Format format,
                                   int32_t block_axis = -1) const {
    Tensor quantized = *this;
    quantized.scales_ = scales.view_;
    quantized.format_ = static_cast<int32_t>(format);
    quantized.axes_after_blocks_ =
        (block_axis < 0 ? 0 : static_cast<int32_t>(view_.shape.size())) - 1 - block_axis;
    return quantized;
  }

  // These point into this object.
  [[nodiscard]] rapt_tensor descriptor() const { return view_.descriptor(); }
  [[nodiscard]] rapt_scales scales() const {
    return {scales_.descriptor(), format_, axes_after_blocks_};
  }

 private:
  struct View {
    const void* data;
    rapt_dtype dtype;
    Extents shape;
    Extents strides;
    Device device;

    [[nodiscard]] rapt_tensor descriptor() const {
      return {const_cast<void*>(data),
              dtype,
              static_cast<int32_t>(shape.size()),
              shape.data(),
              strides.size() > 0 ? strides.data() : nullptr,
              device};
    }
  };

  View view_{};
  View scales_{};
  int32_t format_ = RAPT_UNSCALED;
  int32_t axes_after_blocks_ = 0;
};

// The stream, workspace and threads of a call: see rapt_context.
struct Context : rapt_context {
  Context() : rapt_context{} { size = sizeof(rapt_context); }
};

struct Window {
  int64_t left = -1;
  int64_t right = -1;
};

// One list of `indices` serves `rows` queries, and each entry names `keys` keys.
struct IndexBlock {
  int64_t rows = 1;
  int64_t keys = 1;
};

// Each member has an initialiser, so that compilers do not warn of those that a caller leaves out.
struct AttentionOptions {
  Layout layout = Layout::bhsd;
  std::optional<double> scale{};
  bool causal = false;
  Window window{};
  std::optional<int64_t> q_offset{};
  Tensor q_offsets{};
  double softcap = 0;
  Tensor mask{};
  Tensor alibi_slopes{};
  Tensor sinks{};
  Tensor q_lens{};
  Tensor kv_lens{};
  Tensor kv_starts{};
  Tensor cu_seqlens_q{};
  Tensor cu_seqlens_kv{};
  Tensor page_table{};
  int64_t num_splits = 0;
  bool batch_invariant = false;
  const char* kernel = nullptr;
  Tensor lse{};      // written, if given
  int64_t fill = 0;  // a sum of RAPT_FILL_ values
  Tensor qv{};
  Tensor indices{};
  IndexBlock index_block{};
  Tensor key_ranges{};
  int64_t shared_prefix = 0;
  Tensor shared_prefix_tensor{};
};

struct AppendOptions {
  Layout layout = Layout::bhsd;
  Tensor cu_seqlens{};
  Tensor page_table{};

  // Done in the same pass, for caches without scales: see rapt_append_args.
  Tensor new_kv_lens{};  // written, if given
  Tensor rotary_cos{};
  Tensor rotary_sin{};
  Tensor rotary_positions{};
  Tensor q{};
  Tensor rotated_q{};  // written, if given
  Tensor cu_seqlens_q{};
  bool rotary_interleaved = false;
  bool q_at_first_position = false;

  // For fp8 caches: a value that the scale would clip is an error, or NaN on a GPU.
  bool k_must_fit = false;
  bool v_must_fit = false;

  Tensor slots{};  // in place of kv_lens, which is then {}
};

struct Explanation {
  std::string kernel;
  size_t workspace_bytes = 0;
  std::string declined;         // a line "name: reason" for each faster kernel
  std::string prefix_kernel{};  // the one that reads a shared prefix, if any
};

namespace detail {

inline void check(rapt_status status) {
  if (status != RAPT_OK) throw Error(status, rapt_last_error());
}

inline rapt_attention_args attention_args(const Tensor& q, const Tensor& k, const Tensor& v,
                                          const Tensor& out, const AttentionOptions& options) {
  rapt_attention_args args{};
  args.size = sizeof args;
  args.q = q.descriptor();
  args.k = k.descriptor();
  args.v = v.descriptor();
  args.out = out.descriptor();
  args.lse = options.lse.descriptor();
  args.mask = options.mask.descriptor();
  args.alibi_slopes = options.alibi_slopes.descriptor();
  args.sinks = options.sinks.descriptor();
  args.q_lens = options.q_lens.descriptor();
  args.kv_lens = options.kv_lens.descriptor();
  args.kv_starts = options.kv_starts.descriptor();
  args.cu_seqlens_q = options.cu_seqlens_q.descriptor();
  args.cu_seqlens_kv = options.cu_seqlens_kv.descriptor();
  args.page_table = options.page_table.descriptor();
  args.q_offsets = options.q_offsets.descriptor();
  args.layout = static_cast<rapt_layout>(options.layout);
  args.causal = options.causal ? 1 : 0;
  args.has_scale = options.scale ? 1 : 0;
  args.has_window = 1;
  args.has_q_offset = options.q_offset ? 1 : 0;
  args.batch_invariant = options.batch_invariant ? 1 : 0;
  args.scale = options.scale.value_or(0);
  args.softcap = options.softcap;
  args.fill = options.fill;
  args.window_left = options.window.left;
  args.window_right = options.window.right;
  args.q_offset = options.q_offset.value_or(0);
  args.num_splits = options.num_splits;
  args.kernel = options.kernel;
  args.q_scales = q.scales();
  args.k_scales = k.scales();
  args.v_scales = v.scales();
  args.out_scales = out.scales();
  args.qv = options.qv.descriptor();
  args.qv_scales = options.qv.scales();
  args.indices = options.indices.descriptor();
  args.index_rows = options.index_block.rows;
  args.index_keys = options.index_block.keys;
  args.key_ranges = options.key_ranges.descriptor();
  args.shared_prefix = options.shared_prefix;
  args.shared_prefix_tensor = options.shared_prefix_tensor.descriptor();
  return args;
}

inline std::vector<rapt_tensor> descriptors(std::span<const Tensor> tensors) {
  std::vector<rapt_tensor> result;
  result.reserve(tensors.size());
  for (const Tensor& tensor : tensors) result.push_back(tensor.descriptor());
  return result;
}

inline rapt_quantize_args quantize_args(const Tensor& values, const Tensor& quantized,
                                        Layout layout, Rounding rounding) {
  return {sizeof(rapt_quantize_args),       values.descriptor(),
          quantized.descriptor(),           quantized.scales(),
          static_cast<rapt_layout>(layout), static_cast<int32_t>(rounding)};
}

inline rapt_tiled_scales_args tiled_scales_args(const Tensor& quantized, const Tensor& tiled,
                                                Layout layout) {
  return {sizeof(rapt_tiled_scales_args), quantized.scales(), tiled.descriptor(),
          static_cast<rapt_layout>(layout)};
}

}  // namespace detail

inline void attention(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& out,
                      const AttentionOptions& options = {}, const Context& context = {}) {
  const rapt_attention_args args = detail::attention_args(q, k, v, out, options);
  detail::check(rapt_attention(&args, &context));
}

inline Explanation explain(const Tensor& q, const Tensor& k, const Tensor& v,
                           const Tensor& out = {}, const AttentionOptions& options = {}) {
  const rapt_attention_args args = detail::attention_args(q, k, v, out, options);
  rapt_explanation explanation{};
  explanation.size = sizeof explanation;
  detail::check(rapt_explain(&args, &explanation));
  return {explanation.kernel, explanation.workspace_bytes, explanation.declined,
          explanation.prefix_kernel != nullptr ? explanation.prefix_kernel : ""};
}

inline void merge(std::span<const Tensor> outs, std::span<const Tensor> lses, const Tensor& out,
                  const Tensor& lse, Layout layout = Layout::bhsd, const Context& context = {}) {
  if (lses.size() != outs.size())
    throw Error(RAPT_ERROR_VALUE, "lses has " + std::to_string(lses.size()) +
                                      " parts; it needs the " + std::to_string(outs.size()) +
                                      " of outs");
  const std::vector<rapt_tensor> out_parts = detail::descriptors(outs);
  const std::vector<rapt_tensor> lse_parts = detail::descriptors(lses);
  rapt_merge_args args{};
  args.size = sizeof args;
  args.parts = outs.size();
  args.outs = out_parts.data();
  args.lses = lse_parts.data();
  args.out = out.descriptor();
  args.out_scales = out.scales();
  args.lse = lse.descriptor();
  args.layout = static_cast<rapt_layout>(layout);
  detail::check(rapt_merge(&args, &context));
}

inline size_t merge_workspace_bytes(size_t parts) { return rapt_merge_workspace_bytes(parts); }

inline void append(const Tensor& k_cache, const Tensor& v_cache, const Tensor& k, const Tensor& v,
                   const Tensor& kv_lens, const AppendOptions& options = {},
                   const Context& context = {}) {
  rapt_append_args args{};
  args.size = sizeof args;
  args.k_cache = k_cache.descriptor();
  args.v_cache = v_cache.descriptor();
  args.k = k.descriptor();
  args.v = v.descriptor();
  args.kv_lens = kv_lens.descriptor();
  args.cu_seqlens = options.cu_seqlens.descriptor();
  args.page_table = options.page_table.descriptor();
  args.layout = static_cast<rapt_layout>(options.layout);
  args.k_scales = k_cache.scales();
  args.v_scales = v_cache.scales();
  args.new_kv_lens = options.new_kv_lens.descriptor();
  args.rotary_cos = options.rotary_cos.descriptor();
  args.rotary_sin = options.rotary_sin.descriptor();
  args.rotary_positions = options.rotary_positions.descriptor();
  args.q = options.q.descriptor();
  args.rotated_q = options.rotated_q.descriptor();
  args.cu_seqlens_q = options.cu_seqlens_q.descriptor();
  args.rotary_interleaved = options.rotary_interleaved ? 1 : 0;
  args.q_at_first_position = options.q_at_first_position ? 1 : 0;
  args.k_must_fit = options.k_must_fit ? 1 : 0;
  args.v_must_fit = options.v_must_fit ? 1 : 0;
  args.slots = options.slots.descriptor();
  detail::check(rapt_append(&args, &context));
}

// Writes the data and the scales of `quantized`, which comes from Tensor::with_scales.
inline void quantize(const Tensor& values, const Tensor& quantized, Layout layout = Layout::bhsd,
                     Rounding rounding = Rounding::up, const Context& context = {}) {
  const rapt_quantize_args args = detail::quantize_args(values, quantized, layout, rounding);
  detail::check(rapt_quantize(&args, &context));
}

inline void dequantize(const Tensor& quantized, const Tensor& values, Layout layout = Layout::bhsd,
                       const Context& context = {}) {
  const rapt_quantize_args args = detail::quantize_args(values, quantized, layout, Rounding::up);
  detail::check(rapt_dequantize(&args, &context));
}

// The scales of an MXFP8 tensor, to and from a vector in cuDNN's F8_128x4 order.
inline size_t tiled_scales_bytes(const Tensor& quantized, Layout layout = Layout::bhsd) {
  const Tensor none;
  const rapt_tiled_scales_args args = detail::tiled_scales_args(quantized, none, layout);
  size_t bytes = 0;
  detail::check(rapt_tiled_scales_bytes(&args, &bytes));
  return bytes;
}

inline void export_scales(const Tensor& quantized, const Tensor& tiled,
                          Layout layout = Layout::bhsd, const Context& context = {}) {
  const rapt_tiled_scales_args args = detail::tiled_scales_args(quantized, tiled, layout);
  detail::check(rapt_export_scales(&args, &context));
}

inline void import_scales(const Tensor& tiled, const Tensor& quantized,
                          Layout layout = Layout::bhsd, const Context& context = {}) {
  const rapt_tiled_scales_args args = detail::tiled_scales_args(quantized, tiled, layout);
  detail::check(rapt_import_scales(&args, &context));
}

inline std::vector<std::string_view> kernels() {
  std::vector<std::string_view> names;
  while (const char* name = rapt_kernel_name(names.size())) names.emplace_back(name);
  return names;
}

inline void set_num_threads(int32_t threads) { detail::check(rapt_set_num_threads(threads)); }
inline int32_t num_threads() { return rapt_num_threads(); }
inline std::string_view version() { return rapt_version(); }

}  // namespace rapt
