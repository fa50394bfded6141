#include "functions.hpp"
#include "host_threads.hpp"
#include "redirect.hpp"
#include "scalars.hpp"
#include "watchers.hpp"

namespace rapt::python {
namespace {

nb::list kernels() {
  nb::list names;
  while (const char* name = rapt_kernel_name(names.size())) names.append(name);
  return names;
}

void set_threads(nb::handle threads) {
  const int64_t count = read_integer("threads", threads);
  if (count < 0 || count > INT32_MAX)
    raise(PyExc_ValueError, "threads is %R; it needs 1 or more, or 0 for the default",
          threads.ptr());
  set_num_threads(static_cast<int32_t>(count));
}

void redirect_builtin(nb::handle builtin, nb::handle target) {
  if (!redirect(builtin.ptr(), target.ptr())) throw nb::python_error();
}

}  // namespace
}  // namespace rapt::python

NB_MODULE(_native, module) {
  using namespace rapt::python;
  // A daemon thread may still be inside a call when the interpreter exits.
  nb::set_leak_warnings(false);
  load_helpers();
  define_attention(module);
  define_observer(module);
  define_onnx(module);
  define_quantization(module);
  define_serving(module);
  module.def("is_watched",
             [](nb::handle given) { return WatcherSearch(true).finds_watcher(given); });
  module.def("redirect", redirect_builtin, nb::arg(), nb::arg().none());
  module.def("kernels", kernels);
  module.def("cuda_architectures", [] { return RAPT_CUDA_ARCHITECTURES; });
  module.def("cudnn_plans_built", rapt_cudnn_plans_built);
  module.def("set_num_threads", set_threads, nb::arg().none());
  module.def("num_threads", rapt_num_threads);
  module.def("version", rapt_version);
}
