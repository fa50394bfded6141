// com.microsoft's MultiHeadAttention, and what is left of its Attention after the projection.
#include <algorithm>

#include "onnxruntime/attention_kernel.hpp"
#include "onnxruntime/operators.hpp"
#include "onnxruntime/strided.hpp"

namespace rapt::ort {
namespace {

[[noreturn]] void refuse(const char* name, const Tensor& tensor, const char* needed) {
  throw Error(ORT_INVALID_ARGUMENT,
              std::string(name) + " has shape " + tensor.describe_shape() + "; it needs " + needed);
}

class MultiHeadKernel : public AttentionKernel {
 public:
  explicit MultiHeadKernel(const OrtKernelInfo* info) : AttentionKernel(info) {
    const Attributes attributes(info);
    args_.size = sizeof args_;
    args_.num_heads = attributes.integer("num_heads").value_or(0);
    args_.unidirectional = attributes.integer("unidirectional") == 1;
    args_.has_mask_filter_value = attributes.real("mask_filter_value").has_value();
    args_.mask_filter_value = attributes.real("mask_filter_value").value_or(0);
    args_.scale = attributes.real("scale").value_or(0);
    args_.kernel = forced_kernel();
  }

 protected:
  // `past_length` may be absent.
  [[nodiscard]] rapt_multi_head_attention_args args_with(const Tensor& past_length) const {
    rapt_multi_head_attention_args args = args_;
    args.has_past_sequence_length = past_length.present();
    if (past_length.present())
      args.past_sequence_length = host_integer(past_length, "past_sequence_length");
    return args;
  }

 private:
  rapt_multi_head_attention_args args_{};
};

class MultiHeadAttention final : public MultiHeadKernel {
 public:
  using MultiHeadKernel::MultiHeadKernel;

  void compute(const Run& run) const override {
    rapt_multi_head_attention_args args = args_with(run.input(8));
    const auto [query, key, value] = operands(run);
    args.query = query.descriptor();
    args.key = key.descriptor();
    args.value = value.descriptor();
    args.bias = input(run, 3);
    args.key_padding_mask = input(run, 4);
    args.attention_bias = input(run, 5);
    args.past_key = input(run, 6);
    args.past_value = input(run, 7);
    make_outputs(run, args, rapt_multi_head_attention_shapes,
                 {&args.output, &args.present_key, &args.present_value});
    attend(run, args, rapt_multi_head_attention);
  }

 private:
  [[nodiscard]] std::array<Strided, 3> operands(const Run& run) const {
    constexpr size_t kPackedRank = 5;
    const Tensor query = run.input(0);
    const Tensor key = run.input(1);
    const auto part = [&](const Tensor& packed, int64_t index) {
      return Strided(packed, device())
          .select(3, index)
          .transposed(std::array<int64_t, 4>{0, 2, 1, 3});
    };
    if (query.shape.size() == kPackedRank) {
      if (query.shape[3] != 3 || key.present() || run.input(2).present())
        refuse("a packed query", query, "(B, S, H, 3, D), and no key or value");
      return {part(query, 0), part(query, 1), part(query, 2)};
    }
    if (key.shape.size() != kPackedRank)
      return {Strided(query, device()), Strided(key, device()), Strided(run.input(2), device())};
    if (key.shape[3] != 2 || run.input(2).present() || run.input(3).present())
      refuse("a packed key", key, "(B, S, H, 2, D), and no value or bias");
    return {Strided(query, device()), part(key, 0), part(key, 1)};
  }
};

// Its first input is the product of Attention's first two, and the rest are Attention's.
class ProjectedAttention final : public MultiHeadKernel {
 public:
  explicit ProjectedAttention(const OrtKernelInfo* info)
      : MultiHeadKernel(info),
        widths_(Attributes(info).integers("qkv_hidden_sizes")),
        shares_buffer_(Attributes(info).integer("past_present_share_buffer").value_or(0) != 0) {}

  void compute(const Run& run) const override {
    const Tensor past = run.input(3);
    const bool shared = shares_buffer_ && past.present();
    if (shared) host_integer(run.input(5), "past_sequence_length");
    if (past.present() && (past.shape.size() != 5 || past.shape[0] != 2))
      refuse("past", past, "(2, B, H, S, D)");
    rapt_multi_head_attention_args args = args_with(shared ? run.input(5) : Tensor{});
    const auto [query, key, value] = operands(run.input(0));
    const auto [past_key, past_value] = halves(past);
    args.query = query.descriptor();
    args.key = key.descriptor();
    args.value = value.descriptor();
    args.bias = input(run, 1);
    args.key_padding_mask = input(run, 2);
    args.past_key = past_key.descriptor();
    args.past_value = past_value.descriptor();
    args.attention_bias = input(run, 4);
    const rapt_onnx_shapes shapes =
        make_outputs(run, args, rapt_multi_head_attention_shapes, {&args.output});
    const auto& keys = shapes.outputs[1].shape;
    const auto [present_key, present_value] =
        halves(run.output(1, std::array<int64_t, 5>{2, keys[0], keys[1], keys[2], keys[3]}));
    args.present_key = present_key.descriptor();
    args.present_value = present_value.descriptor();
    attend(run, args, rapt_multi_head_attention);
  }

 private:
  [[nodiscard]] std::array<Strided, 2> halves(const Tensor& state) const {
    if (!state.present()) return {};
    const Strided both(state, device());
    return {both.select(0, 0), both.select(0, 1)};
  }

  [[nodiscard]] std::array<Strided, 3> operands(const Tensor& projected) const {
    const int64_t width = projected.shape.size() == 3 ? projected.shape[2] : 0;
    const std::vector<int64_t> widths = widths_.empty() ? std::vector(3, width / 3) : widths_;
    const auto fits = [&](int64_t part) { return part > 0 && part < width; };
    if (widths.size() != 3 || !std::ranges::all_of(widths, fits) ||
        widths[0] + widths[1] + widths[2] != width)
      refuse("the product of input and weights", projected,
             "(B, S, N), where N is the sum of qkv_hidden_sizes, or else a multiple of 3");
    const Strided all(projected, device());
    return {all.narrow(2, 0, widths[0]), all.narrow(2, widths[0], widths[1]),
            all.narrow(2, widths[0] + widths[1], widths[2])};
  }

  std::vector<int64_t> widths_;
  bool shares_buffer_;
};

}  // namespace

std::unique_ptr<Kernel> make_multi_head_attention(const OrtKernelInfo* info) {
  return std::make_unique<MultiHeadAttention>(info);
}

std::unique_ptr<Kernel> make_projected_attention(const OrtKernelInfo* info) {
  return std::make_unique<ProjectedAttention>(info);
}

}  // namespace rapt::ort
