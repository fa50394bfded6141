#include "cpu/ops/rows.hpp"
#include "cpu/ops/steps.hpp"

namespace rapt::cpu {
namespace {

struct Threads {
  static constexpr int run_width(core::Element /*element*/) { return 8; }

  static bool has_whole_runs(const core::View& view, int32_t dim) {
    return view.dim_stride == 1 && dim % run_width(view.element) == 0;
  }

  template <core::Element kElement, int kWidth, class Step>
  static void run(const Step& step, const core::Launch& launch) {
    for_each_row(launch.threads, step.items(), step.item_elements() * core::bytes_of(kElement),
                 [&](int64_t item) { step.template run<kElement, kWidth>(item, {}); });
  }
};

}  // namespace

void run_items(const core::ItemStep& step, const core::Launch& launch) {
  core::run_on<Threads>(step, launch);
}

}  // namespace rapt::cpu
