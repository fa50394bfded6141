// What the attention operators share: putting a node into the terms of rapt/onnx.h.
#pragma once

#include <atomic>

#include "onnxruntime/kernel.hpp"
#include "onnxruntime/settings.hpp"

namespace rapt::ort {

void check_rapt(rapt_status status);

// The value of an int32 input of one element that lies in host memory.
int64_t host_integer(const Tensor& tensor, const std::string& name);

// Scratch memory from the provider. Its pages stay mapped, and a GPU's allocator reuses it only in
// the stream's order.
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

class AttentionKernel : public Kernel {
 public:
  explicit AttentionKernel(const OrtKernelInfo* info);

 protected:
  [[nodiscard]] const char* forced_kernel() const {
    return settings_.kernel.empty() ? nullptr : settings_.kernel.c_str();
  }

  [[nodiscard]] rapt_tensor input(const Run& run, size_t index) const {
    return run.input(index).for_rapt(device());
  }

  template <class Args>
  rapt_onnx_shapes make_outputs(const Run& run, const Args& args,
                                rapt_status (*find_shapes)(const Args*, rapt_onnx_shapes*),
                                std::initializer_list<rapt_tensor*> outputs) const {
    rapt_onnx_shapes shapes{};
    shapes.size = sizeof shapes;
    check_rapt(find_shapes(&args, &shapes));
    for (size_t index = 0; rapt_tensor * output : outputs) {
      const rapt_onnx_shape& shape = shapes.outputs[index];
      *output = run.output(index++, std::span(shape.shape, shape.ndim)).for_rapt(device());
    }
    return shapes;
  }

  template <class Args>
  void attend(const Run& run, const Args& args,
              rapt_status (*call)(const Args*, const rapt_context*, const char**)) const {
    Workspace workspace(run, allocator());
    const rapt_context context = context_of(run, workspace);
    const char* kernel = nullptr;
    check_rapt(call(&args, &context, &kernel));
    if (kernel != nullptr && last_kernel_.exchange(kernel) != kernel) log(kernel);
  }

  [[nodiscard]] rapt_context context_of(const Run& run, Workspace& workspace) const;

 private:
  void log(const char* kernel) const;

  Settings settings_;
  std::string name_;
  const OrtLogger* logger_;
  mutable std::atomic<const char*> last_kernel_{nullptr};
};

}  // namespace rapt::ort
