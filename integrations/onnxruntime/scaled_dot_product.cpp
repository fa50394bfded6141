// ScaledDotProductAttention, which stands for MatMul, Softmax and MatMul. So it broadcasts as they
// do, which ONNX's Attention does not.
#include <algorithm>

#include "onnxruntime/attention_kernel.hpp"
#include "onnxruntime/operators.hpp"
#include "onnxruntime/strided.hpp"

namespace rapt::ort {
namespace {

enum Axis : uint8_t { kBatch, kHeads, kTokens, kColumns };
using Axes = std::vector<int64_t>;

[[noreturn]] void refuse(const std::string& message) { throw Error(ORT_INVALID_ARGUMENT, message); }

// Extents that disagree give one of them, and rapt then refuses the other by name.
int64_t broadcast(std::initializer_list<int64_t> extents) {
  const auto* found = std::ranges::find_if(extents, [](int64_t extent) { return extent != 1; });
  return found != extents.end() ? *found : 1;
}

Axes read_axes(const Attributes& attributes, const char* name) {
  Axes axes = attributes.integers(name);
  constexpr std::array<int64_t, 4> kInOrder{0, 1, 2, 3};
  if (axes.size() < 2 || axes.size() > kInOrder.size() ||
      !std::is_permutation(axes.begin(), axes.end(), kInOrder.begin()))
    refuse(std::string(name) + " needs to be a permutation of 2, 3 or 4 axes");
  return axes;
}

class ScaledDotProduct final : public AttentionKernel {
 public:
  explicit ScaledDotProduct(const OrtKernelInfo* info) : AttentionKernel(info) {
    const Attributes attributes(info);
    axes_ = {read_axes(attributes, "q_axes"), read_axes(attributes, "k_axes"),
             read_axes(attributes, "v_axes")};
    y_axes_ = read_axes(attributes, "y_axes");
    repeats_ = attributes.integer("repeats").value_or(1);
    if (repeats_ < 1 || repeats_ > INT32_MAX) refuse("repeats needs to be from 1 to 2^31 - 1");
    args_.size = sizeof args_;
    args_.has_scale = 1;
    args_.scale = attributes.real("scale").value_or(1);
    args_.softcap = attributes.real("softcap").value_or(0);
    args_.kernel = forced_kernel();
  }

  void compute(const Run& run) const override {
    Strided q = operand(run, 0);
    Cache keys = cache(run, 1);
    Cache values = cache(run, 2);
    if (run.input(3).shape.size() > y_axes_.size())
      refuse("the mask has shape " + run.input(3).describe_shape() +
             "; it needs at most the scores' rank");
    Strided mask = Strided(run.input(3), device()).with_rank(4);

    const Strided& k = keys.fresh;
    const Strided& v = values.fresh;
    const int64_t batch = broadcast({q[kBatch], k[kBatch], v[kBatch], mask[kBatch]});
    const int64_t kv_heads = broadcast({k[kHeads], v[kHeads]});
    const int64_t heads = broadcast({q[kHeads], kv_heads * repeats_, mask[kHeads]});
    const int64_t queries = broadcast({q[kTokens], mask[kTokens]});
    const int64_t tokens = values.whole()[kTokens];
    if ((kv_heads * repeats_ != heads && kv_heads * repeats_ != 1) ||
        (mask[kColumns] != 1 && mask[kColumns] != tokens))
      refuse("the heads of q, k and v, or the keys of v and the mask, do not broadcast");
    q = q.expanded({batch, heads, queries, q[kColumns]});
    mask = mask.expanded({1, 1, 1, tokens});

    // A present has its own past's shape, so one call fills both only where neither broadcasts.
    const bool alike = k[kBatch] == batch && v[kBatch] == batch && k[kHeads] == v[kHeads] &&
                       k[kTokens] == v[kTokens] && keys.whole()[kTokens] == tokens;
    for (Cache* each : {&keys, &values}) {
      if (alike) continue;
      if (each->present.present()) fill_present(run, *each);
      *each = {each->whole().expanded({batch, kv_heads, tokens, each->fresh[kColumns]}), {}, {}};
    }
    const Strided y = output(run, {batch, heads, queries, v[kColumns]});
    rapt_onnx_attention_args args = args_of(q, keys, values, y);
    args.attn_mask = mask.descriptor();
    attend(run, args, rapt_onnx_attention);
  }

 private:
  struct Cache {
    Strided fresh, past, present;

    [[nodiscard]] const Strided& whole() const { return present.present() ? present : fresh; }
  };

  [[nodiscard]] Strided operand(const Run& run, size_t index) const {
    const Tensor tensor = run.input(index);
    if (tensor.shape.size() != axes_[index].size())
      refuse("input " + std::to_string(index) + " has shape " + tensor.describe_shape() +
             "; it needs " + std::to_string(axes_[index].size()) + " axes");
    return Strided(tensor, device()).transposed(axes_[index]).with_rank(4);
  }

  // `index` is that of the new tokens' input and of the present's output.
  [[nodiscard]] Cache cache(const Run& run, size_t index) const {
    Cache cache{operand(run, index), {}, {}};
    const Tensor past = run.input(index + 3);
    if (!past.present()) return cache;
    // Concat takes an empty past of any shape.
    if (past.elements() > 0) cache.past = Strided(past, device()).with_rank(4);
    const Strided& fresh = cache.fresh;
    const int64_t held = cache.past.present() ? cache.past[kTokens] : 0;
    const std::array shape{fresh[kBatch], fresh[kHeads], held + fresh[kTokens], fresh[kColumns]};
    cache.present = Strided(run.output(index, shape), device());
    if (!cache.present.present()) refuse("a node with a past needs both presents");
    return cache;
  }

  [[nodiscard]] Strided output(const Run& run, const std::array<int64_t, 4>& extents) const {
    const size_t rank = y_axes_.size();
    std::array<int64_t, 4> shape{};
    std::array<int64_t, 4> inverse{};
    for (size_t axis = 0; axis < rank; ++axis) {
      shape[axis] = extents[extents.size() - rank + y_axes_[axis]];
      inverse[y_axes_[axis]] = static_cast<int64_t>(axis);
    }
    const Tensor y = run.output(0, std::span(shape).first(rank));
    return Strided(y, device()).transposed(std::span(inverse).first(rank)).with_rank(4);
  }

  [[nodiscard]] rapt_onnx_attention_args args_of(const Strided& q, const Cache& keys,
                                                 const Cache& values, const Strided& y) const {
    rapt_onnx_attention_args args = args_;
    args.q = q.descriptor();
    args.k = keys.fresh.descriptor();
    args.v = values.fresh.descriptor();
    args.past_key = keys.past.descriptor();
    args.past_value = values.past.descriptor();
    args.y = y.descriptor();
    args.present_key = keys.present.descriptor();
    args.present_value = values.present.descriptor();
    return args;
  }

  // A call with no queries does only that.
  void fill_present(const Run& run, const Cache& cache) const {
    const Strided none = cache.fresh.narrow(kTokens, 0, 0);
    const Cache unwanted{cache.fresh, cache.past, {}};
    const rapt_onnx_attention_args args = args_of(none, cache, unwanted, none);
    Workspace workspace(run, allocator());
    const rapt_context context = context_of(run, workspace);
    check_rapt(rapt_onnx_attention(&args, &context, nullptr));
  }

  rapt_onnx_attention_args args_{};
  std::array<Axes, 3> axes_;
  Axes y_axes_;
  int64_t repeats_ = 1;
};

}  // namespace

std::unique_ptr<Kernel> make_scaled_dot_product(const OrtKernelInfo* info) {
  return std::make_unique<ScaledDotProduct>(info);
}

}  // namespace rapt::ort
