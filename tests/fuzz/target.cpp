// libFuzzer's entry points.
#include <cstdio>
#include <cstdlib>

#include "trial.hpp"

namespace rapt::fuzz {
namespace {

bool try_settings(Trial& trial) {
  const int32_t threads = trial.small_integer(trial.up_to(2000));
  const bool set = trial.run([&] { return rapt_set_num_threads(threads); });
  require(rapt_num_threads() >= 1, "there is a thread");
  // With more, one input would not always take the same paths.
  rapt_set_num_threads(1);
  const char* kernel = rapt_kernel_name(static_cast<size_t>(trial.edge()));
  require(kernel == nullptr || std::strncmp(kernel, "cpu_", 4) == 0, "kernels have their names");
  require(rapt_cudnn_plans_built() == 0, "the CPU needs no plan of cuDNN");
  return set;
}

struct Family {
  const char* name;
  bool (*attempt)(Trial&);
  size_t inputs = 0;
  size_t runs = 0;
};

std::array<Family, 10> families{{{"attention", try_attention},
                                 {"ONNX Attention", try_onnx_attention},
                                 {"GroupQueryAttention", try_group_query_attention},
                                 {"append", try_append},
                                 {"merge", try_merge},
                                 {"conversions", try_conversion},
                                 {"tiled scales", try_tiled_scales},
                                 {"settings", try_settings},
                                 {"MultiHeadAttention", try_multi_head_attention},
                                 {"PagedAttention", try_paged_attention}}};

void print_shares() {
  for (const Family& family : families)
    std::fprintf(stderr, "%-20s %9zu inputs, of which %9zu ran\n", family.name, family.inputs,
                 family.runs);
}

}  // namespace
}  // namespace rapt::fuzz

extern "C" int LLVMFuzzerInitialize(int* /*argc*/, char*** /*argv*/) {
  rapt_set_num_threads(1);
  return std::atexit(rapt::fuzz::print_shares);
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  rapt::fuzz::Trial trial({data, size});
  auto& family =
      rapt::fuzz::families[trial.one_of({0, 1, 2, 3, 4, 5, 6, 7, 0, 0, 0, 0, 1, 2, 3, 8, 9})];
  ++family.inputs;
  if (family.attempt(trial)) ++family.runs;
  return 0;
}
