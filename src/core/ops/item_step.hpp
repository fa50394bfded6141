// Steps that are made of independent items. A CPU thread or a warp takes one item at a time.
//
// A step has items(), item_elements(), the element() of its floats, and run<kElement, kWidth>(item,
// thread), which moves runs of kWidth neighbours. kWidth is above 1 if the step has kNeedsRuns, or
// if all_rows(fits) finds that each of its views fits.
#pragma once

#include <variant>

#include "core/ops/paged_append.hpp"
#include "core/ops/prefix_merge.hpp"
#include "core/ops/rotary_append.hpp"
#include "core/ops/scaled_cache.hpp"

namespace rapt::core {

using ItemStep = std::variant<BiasAdd, RmsNorm, PaddingBias, Quantization<RotaryAppend>,
                              Quantization<PagedAppend>, Dequantization, PrefixMerge>;

// Calls Device::run<kElement, kWidth>(step, launch).
template <class Device, Element kElement, class Step, class Launch>
void run_in_width(const Step& step, const Launch& launch) {
  if constexpr (!Step::kNeedsRuns) {
    if (!step.all_rows(Device::has_whole_runs))
      return Device::template run<kElement, 1>(step, launch);
  }
  Device::template run<kElement, Device::run_width(kElement)>(step, launch);
}

template <class Device, class Launch>
void run_on(const ItemStep& any, const Launch& launch) {
  const auto run = [&](const auto& step) {
    if (step.items() == 0 || step.item_elements() == 0) return;
    switch (step.element()) {
      case Element::f64: return run_in_width<Device, Element::f64>(step, launch);
      case Element::f32: return run_in_width<Device, Element::f32>(step, launch);
      case Element::f16: return run_in_width<Device, Element::f16>(step, launch);
      default: return run_in_width<Device, Element::bf16>(step, launch);
    }
  };
  std::visit(run, any);
}

}  // namespace rapt::core
