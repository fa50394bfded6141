// What every operator is built on: one node of a session, and one run of it.
#pragma once

#include <optional>
#include <vector>

#include "onnxruntime/tensor.hpp"

namespace rapt::ort {

// The attributes of a node, while its kernel is being made.
class Attributes {
 public:
  explicit Attributes(const OrtKernelInfo* info) : info_(info) {}

  [[nodiscard]] std::optional<int64_t> integer(const char* name) const;
  [[nodiscard]] std::optional<float> real(const char* name) const;
  [[nodiscard]] std::optional<std::string> text(const char* name) const;
  // Empty where it is not given.
  [[nodiscard]] std::vector<int64_t> integers(const char* name) const;

 private:
  const OrtKernelInfo* info_;
};

class Run {
 public:
  explicit Run(OrtKernelContext* context) : context_(context) {}

  // Both give an absent tensor where the node leaves one out.
  [[nodiscard]] Tensor input(size_t index) const;
  [[nodiscard]] Tensor output(size_t index, std::span<const int64_t> shape) const;

  [[nodiscard]] void* stream() const;
  [[nodiscard]] OrtKernelContext* context() const { return context_; }

 private:
  OrtKernelContext* context_;
};

// It runs on the device of whichever provider its node is assigned to.
class Kernel {
 public:
  explicit Kernel(const OrtKernelInfo* info);
  virtual ~Kernel() = default;

  // Several runs of a session may call this at once.
  virtual void compute(const Run& run) const = 0;

  [[nodiscard]] rapt_device device() const { return device_; }
  [[nodiscard]] bool on_gpu() const { return device_.kind == RAPT_CUDA; }
  [[nodiscard]] OrtAllocator& allocator() const { return *allocator_; }

 protected:
  // Copies all of `from`, unless `to` is absent or is the same memory.
  void copy_unless_same(const Run& run, const Tensor& from, const Tensor& to) const;

 private:
  Owned<OrtAllocator> allocator_;
  rapt_device device_{};
};

}  // namespace rapt::ort
