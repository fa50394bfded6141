#include "cpu/ops/append.hpp"
#include "cpu/ops/rows.hpp"
#include "cpu/ops/steps.hpp"

namespace rapt::cpu {
namespace {

using core::Element;

constexpr int kRunWidth = 8;

template <Element kElement, int kWidth, class Step>
void move_token(const Step& step, int64_t row) {
  for (int64_t head = 0; head < step.heads(); ++head) {
    const core::HeadMove move = core::find_head(step, row, head, /*sorted=*/true);
    for (int32_t column = 0; column < move.dim(); column += kWidth)
      core::move_run<kElement, kWidth>(step.rotary, move, column);
  }
}

template <int kWidth, class Step>
auto token_mover(const Step& step) {
  if (step.has_mixed_elements()) return move_token<core::kMixedElements, 1, Step>;
  switch (step.k.to.element) {
    case Element::f64: return move_token<Element::f64, kWidth, Step>;
    case Element::f32: return move_token<Element::f32, kWidth, Step>;
    case Element::f16: return move_token<Element::f16, kWidth, Step>;
    default: return move_token<Element::bf16, kWidth, Step>;
  }
}

bool in_runs(const core::MovedHeads& moved) {
  const core::Rotary& rotary = moved.rotary;
  bool whole = rotary.pairs == 0 || (rotary.cos.dim_stride == 1 && rotary.sin.dim_stride == 1);
  for (const core::Transfer* transfer : {&moved.q, &moved.k, &moved.v})
    whole = whole && transfer->from.dim_stride == 1 && transfer->to.dim_stride == 1 &&
            transfer->dim % kRunWidth == 0;
  return whole && rotary.pairs % kRunWidth == 0;
}

template <class Step>
void run_step(const Step& step, const core::Launch& launch) {
  // The host has refused every bad value.
  for (int32_t index = 0; index < step.stated(); ++index)
    core::state(step, index, /*sorted=*/true, /*legal=*/true);
  const auto move = in_runs(step) ? token_mover<kRunWidth>(step) : token_mover<1>(step);
  const int64_t row_bytes = step.heads() * step.widest_dim() * core::bytes_of(step.k.to.element);
  for_each_row(launch.threads, step.rows(), row_bytes, [&](int64_t row) { move(step, row); });
}

}  // namespace

void rotate_and_append(const core::RotaryAppend& step, const core::Launch& launch) {
  run_step(step, launch);
}

void append_to_pages(const core::PagedAppend& step, const core::Launch& launch) {
  run_step(step, launch);
}

void step_cache(const core::CacheStep& step, const core::Launch& launch) { run_step(step, launch); }

}  // namespace rapt::cpu
