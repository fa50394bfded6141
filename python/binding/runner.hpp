// Calls the library without the GIL, on the caller's stream and with the caller's allocator.
#pragma once

#include <exception>

#include "tensors.hpp"

namespace rapt::python {

class Runner {
 public:
  explicit Runner(Tensors& tensors);
  Runner(const Runner&) = delete;
  ~Runner();

  template <class Args>
  void run(rapt_status (*function)(const Args*, const rapt_context*), const Args& args) {
    thread_ = PyEval_SaveThread();
    const rapt_status status = function(&args, &context_);
    take_gil();
    if (allocation_error_) std::rethrow_exception(allocation_error_);
    check(status);
    tensors_.finish();
  }

 private:
  void* allocate_directly(int64_t bytes);
  void* allocate_in_python(int64_t bytes);
  void take_gil();

  Tensors& tensors_;
  rapt_context context_{};
  PyThreadState* thread_ = nullptr;
  dlpack::ManagedTensor* workspace_ = nullptr;
  std::exception_ptr allocation_error_;
};

}  // namespace rapt::python
