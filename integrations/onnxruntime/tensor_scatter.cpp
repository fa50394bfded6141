// TensorScatter, which writes only the new tokens when its output is its input's own memory.
#include "onnxruntime/gpu/runtime.hpp"
#include "onnxruntime/operators.hpp"

namespace rapt::ort {
namespace {

[[noreturn]] void refuse(const std::string& message) { throw Error(ORT_INVALID_ARGUMENT, message); }

void check_shapes(const Tensor& past, const Tensor& update, const Tensor& indices, size_t axis) {
  if (element_bytes(past.type) == 0 || update.type != past.type)
    refuse("past_cache and update need one element type, of a whole number of bytes");
  bool fits = update.shape.size() == past.shape.size();
  for (size_t i = 0; fits && i < past.shape.size(); ++i)
    fits = i == axis ? update.shape[i] <= past.shape[i] : update.shape[i] == past.shape[i];
  if (!fits)
    refuse("update has shape " + update.describe_shape() + "; it needs past_cache's " +
           past.describe_shape() + ", but for an extent no larger on axis " + std::to_string(axis));
  if (indices.present() && (indices.shape.size() != 1 || indices.shape[0] != past.shape[0]))
    refuse("write_indices has shape " + indices.describe_shape() + "; it needs (" +
           std::to_string(past.shape[0]) + ")");
}

void check_host_indices(const Scatter& scatter) {
  const int64_t last = scatter.capacity - scatter.tokens;
  for (int64_t entry = 0; entry < scatter.batch; ++entry) {
    if (const int64_t start = scatter.start_of(entry); !scatter.fits(start))
      refuse("write_indices[" + std::to_string(entry) + "] is " + std::to_string(start) +
             "; it needs 0 to " + std::to_string(last) + ", for the update to fit the cache");
  }
}

int32_t nan_byte(ONNXTensorElementDataType type) {
  switch (type) {
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_DOUBLE:
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT:
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16:
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_BFLOAT16:
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT8E4M3FN:
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT8E5M2: return 0xFF;
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT8E4M3FNUZ:
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT8E5M2FNUZ: return 0x80;
    default: return -1;
  }
}

class TensorScatter final : public Kernel {
 public:
  explicit TensorScatter(const OrtKernelInfo* info) : Kernel(info) {
    const Attributes attributes(info);
    const std::string mode = attributes.text("mode").value_or("linear");
    if (mode != "linear" && mode != "circular")
      refuse("mode is '" + mode + "'; it needs linear or circular");
    circular_ = mode == "circular";
    axis_ = attributes.integer("axis").value_or(-2);
  }

  void compute(const Run& run) const override {
    const Tensor past = run.input(0);
    Scatter scatter = describe(past, run.input(1), run.input(2));
    if (!on_gpu()) check_host_indices(scatter);
    const Tensor present = run.output(0, past.shape);
    scatter.cache = static_cast<char*>(present.data);
    if (past.bytes() == 0) return;
    copy_unless_same(run, past, present);
    if (!on_gpu()) return scatter_on_host(scatter);
    if (scatter.rows() > 0) gpu::scatter({device().index, run.stream()}, scatter);
  }

 private:
  [[nodiscard]] Scatter describe(const Tensor& past, const Tensor& update,
                                 const Tensor& indices) const {
    const auto rank = static_cast<int64_t>(past.shape.size());
    const int64_t axis = axis_ < 0 ? axis_ + rank : axis_;
    if (axis < 1 || axis >= rank)
      refuse("axis is " + std::to_string(axis_) + "; it needs to be one after the batch in " +
             "past_cache's shape " + past.describe_shape());
    check_shapes(past, update, indices, axis);
    const Tensor runs{nullptr, past.type, past.shape.subspan(1, axis - 1)};
    const Tensor row{nullptr, past.type, past.shape.subspan(axis + 1)};
    return {.cache = nullptr,
            .update = static_cast<const char*>(update.data),
            .write_indices = static_cast<const int64_t*>(indices.data),
            .batch = past.shape[0],
            .runs = runs.elements(),
            .tokens = update.shape[axis],
            .capacity = past.shape[axis],
            .row_bytes = static_cast<int64_t>(row.bytes()),
            .circular = circular_,
            .nan_byte = nan_byte(past.type)};
  }

  int64_t axis_ = 0;
  bool circular_ = false;
};

}  // namespace

std::unique_ptr<Kernel> make_tensor_scatter(const OrtKernelInfo* info) {
  return std::make_unique<TensorScatter>(info);
}

}  // namespace rapt::ort
