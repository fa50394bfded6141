// Attention and GroupQueryAttention: their nodes, put into the terms of rapt/onnx.h.
#include <atomic>

#include "onnxruntime/operators.hpp"
#include "onnxruntime/settings.hpp"

namespace rapt::ort {
namespace {

void check_rapt(rapt_status status) {
  switch (status) {
    case RAPT_OK: return;
    case RAPT_ERROR_VALUE:
    case RAPT_ERROR_TYPE: throw Error(ORT_INVALID_ARGUMENT, rapt_last_error());
    case RAPT_ERROR_UNSUPPORTED: throw Error(ORT_NOT_IMPLEMENTED, rapt_last_error());
    default: throw Error(ORT_FAIL, rapt_last_error());
  }
}

void run_on_session_threads(void* context, void (*task)(void*, size_t), void* argument,
                            size_t count) {
  // It fails only if a task throws, and rapt's do not.
  succeeded(api().KernelContext_ParallelFor(static_cast<const OrtKernelContext*>(context), task,
                                            count, 0, argument));
}

// GPU scratch memory from the provider, whose allocator reuses it only in the stream's order.
class Workspace {
 public:
  Workspace(const Run& run, OrtAllocator& allocator) : run_(run), allocator_(allocator) {}
  ~Workspace() {
    if (memory_ != nullptr) allocator_.Free(&allocator_, memory_);
  }
  Workspace(const Workspace&) = delete;
  Workspace& operator=(const Workspace&) = delete;

  static void* allocate(void* workspace, size_t bytes) {
    auto& self = *static_cast<Workspace*>(workspace);
    try {
      check(api().KernelContext_GetScratchBuffer(
          self.run_.context(), self.allocator_.Info(&self.allocator_), bytes, &self.memory_));
      return self.memory_;
    } catch (const std::exception&) {
      return nullptr;
    }
  }

 private:
  const Run& run_;
  OrtAllocator& allocator_;
  void* memory_ = nullptr;
};

std::string node_name(const OrtKernelInfo* info) {
  size_t size = 0;
  check(api().KernelInfo_GetNodeName(info, nullptr, &size));
  std::string name(size, '\0');
  check(api().KernelInfo_GetNodeName(info, name.data(), &size));
  name.pop_back();
  return name;
}

class AttentionKernel : public Kernel {
 public:
  explicit AttentionKernel(const OrtKernelInfo* info)
      : Kernel(info),
        settings_(Settings::of(info)),
        name_(node_name(info)),
        logger_(get<const OrtLogger*>(api().KernelInfo_GetLogger, info)) {}

 protected:
  [[nodiscard]] const char* forced_kernel() const {
    return settings_.kernel.empty() ? nullptr : settings_.kernel.c_str();
  }

  [[nodiscard]] rapt_tensor input(const Run& run, size_t index) const {
    return run.input(index).for_rapt(device());
  }

  template <class Args>
  void make_outputs(const Run& run, const Args& args,
                    rapt_status (*find_shapes)(const Args*, rapt_onnx_shapes*),
                    std::initializer_list<rapt_tensor*> outputs) const {
    rapt_onnx_shapes shapes{};
    shapes.size = sizeof shapes;
    check_rapt(find_shapes(&args, &shapes));
    for (size_t index = 0; rapt_tensor * output : outputs) {
      const rapt_onnx_shape& shape = shapes.outputs[index];
      *output = run.output(index++, std::span(shape.shape, shape.ndim)).for_rapt(device());
    }
  }

  template <class Args>
  void attend(const Run& run, const Args& args,
              rapt_status (*call)(const Args*, const rapt_context*, const char**)) const {
    Workspace workspace(run, allocator());
    rapt_context context{};
    context.size = sizeof context;
    context.cudnn = settings_.cudnn;
    if (on_gpu()) {
      context.stream = run.stream();
      context.allocate = Workspace::allocate;
      context.allocator = &workspace;
    } else {
      context.parallel_for = run_on_session_threads;
      context.pool = run.context();
      context.threads = settings_.threads > 0 ? settings_.threads : rapt_num_threads();
    }
    const char* kernel = nullptr;
    check_rapt(call(&args, &context, &kernel));
    if (kernel != nullptr && last_kernel_.exchange(kernel) != kernel) log(kernel);
  }

 private:
  void log(const char* kernel) const {
    const std::string message = "node '" + name_ + "' runs on rapt kernel " + kernel;
    const OrtLoggingLevel level =
        settings_.log_kernels ? ORT_LOGGING_LEVEL_WARNING : ORT_LOGGING_LEVEL_INFO;
    check(api().Logger_LogMessage(logger_, level, message.c_str(), __FILE__, __LINE__, "rapt"));
  }

  Settings settings_;
  std::string name_;
  const OrtLogger* logger_;
  mutable std::atomic<const char*> last_kernel_{nullptr};
};

class Attention final : public AttentionKernel {
 public:
  explicit Attention(const OrtKernelInfo* info) : AttentionKernel(info) {
    const Attributes attributes(info);
    args_.size = sizeof args_;
    args_.is_causal = attributes.integer("is_causal").value_or(0);
    args_.q_num_heads = attributes.integer("q_num_heads").value_or(0);
    args_.kv_num_heads = attributes.integer("kv_num_heads").value_or(0);
    args_.qk_matmul_output_mode = attributes.integer("qk_matmul_output_mode").value_or(0);
    args_.softmax_precision = attributes.integer("softmax_precision").value_or(0);
    args_.has_scale = attributes.real("scale").has_value();
    args_.scale = attributes.real("scale").value_or(0);
    args_.softcap = attributes.real("softcap").value_or(0);
    args_.left_window_size = attributes.integer("left_window_size").value_or(-1);
    args_.right_window_size = attributes.integer("right_window_size").value_or(-1);
    args_.has_window = args_.left_window_size != -1 || args_.right_window_size != -1;
    args_.kernel = forced_kernel();
  }

  void compute(const Run& run) const override {
    rapt_onnx_attention_args args = args_;
    args.q = input(run, 0);
    args.k = input(run, 1);
    args.v = input(run, 2);
    args.attn_mask = input(run, 3);
    args.past_key = input(run, 4);
    args.past_value = input(run, 5);
    args.nonpad_kv_seqlen = input(run, 6);
    make_outputs(run, args, rapt_onnx_attention_shapes,
                 {&args.y, &args.present_key, &args.present_value, &args.qk_matmul_output});
    attend(run, args, rapt_onnx_attention);
  }

 private:
  rapt_onnx_attention_args args_{};
};

class GroupQueryAttention final : public AttentionKernel {
 public:
  explicit GroupQueryAttention(const OrtKernelInfo* info) : AttentionKernel(info) {
    const Attributes attributes(info);
    args_.size = sizeof args_;
    args_.num_heads = attributes.integer("num_heads").value_or(0);
    args_.kv_num_heads = attributes.integer("kv_num_heads").value_or(0);
    args_.local_window_size = attributes.integer("local_window_size").value_or(-1);
    args_.do_rotary = attributes.integer("do_rotary") == 1;
    args_.rotary_interleaved = attributes.integer("rotary_interleaved") == 1;
    args_.smooth_softmax = attributes.integer("smooth_softmax") == 1;
    args_.bidirectional = attributes.integer("causal") == 0;
    args_.scale = attributes.real("scale").value_or(0);
    args_.softcap = attributes.real("softcap").value_or(0);
    args_.kernel = forced_kernel();
  }

  void compute(const Run& run) const override {
    rapt_group_query_attention_args args = args_;
    args.query = input(run, 0);
    args.key = input(run, 1);
    args.value = input(run, 2);
    args.past_key = input(run, 3);
    args.past_value = input(run, 4);
    args.seqlens_k = input(run, 5);
    args.total_sequence_length = total_sequence_length(run.input(6));
    args.cos_cache = input(run, 7);
    args.sin_cache = input(run, 8);
    args.position_ids = input(run, 9);
    args.attention_bias = input(run, 10);
    args.head_sink = input(run, 11);
    args.query_seqlens = input(run, 16);
    make_outputs(run, args, rapt_group_query_attention_shapes,
                 {&args.output, &args.present_key, &args.present_value});
    attend(run, args, rapt_group_query_attention);
  }

 private:
  static int64_t total_sequence_length(const Tensor& on_host) {
    if (!on_host.present() || on_host.elements() != 1)
      throw Error(ORT_INVALID_ARGUMENT, "total_sequence_length has shape " +
                                            on_host.describe_shape() + "; it needs one element");
    return *static_cast<const int32_t*>(on_host.data);
  }

  rapt_group_query_attention_args args_{};
};

}  // namespace

std::unique_ptr<Kernel> make_attention(const OrtKernelInfo* info) {
  return std::make_unique<Attention>(info);
}

std::unique_ptr<Kernel> make_group_query_attention(const OrtKernelInfo* info) {
  return std::make_unique<GroupQueryAttention>(info);
}

}  // namespace rapt::ort
