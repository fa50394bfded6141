#include "cpu/rows.hpp"
#include "cpu/steps.hpp"

namespace rapt::cpu {
namespace {

using core::Element;

constexpr int kRunWidth = 8;

template <Element kElement, int kWidth>
void move_token(const core::RotaryAppend& step, int64_t row) {
  const core::NewToken token = core::find_new_token(step, row);
  if (!token.valid) return;
  for (int64_t head = 0; head < step.heads(); ++head) {
    const core::HeadMove move = core::find_head(step, token, head);
    for (int32_t column = 0; column < step.k.dim; column += kWidth)
      core::move_run<kElement, kWidth>(step.rotary, token.position, move, column);
  }
}

template <int kWidth>
auto token_mover(Element element) {
  switch (element) {
    case Element::f64: return move_token<Element::f64, kWidth>;
    case Element::f32: return move_token<Element::f32, kWidth>;
    case Element::f16: return move_token<Element::f16, kWidth>;
    default: return move_token<Element::bf16, kWidth>;
  }
}

bool in_runs(const core::RotaryAppend& step) {
  const core::Rotary& rotary = step.rotary;
  bool contiguous = rotary.pairs == 0 || (rotary.cos.dim_stride == 1 && rotary.sin.dim_stride == 1);
  for (const core::Transfer* transfer : {&step.q, &step.k, &step.v})
    contiguous = contiguous && transfer->from.dim_stride == 1 && transfer->to.dim_stride == 1;
  return contiguous && step.k.dim % kRunWidth == 0 && rotary.pairs % kRunWidth == 0;
}

}  // namespace

void rotate_and_append(const core::RotaryAppend& step, const core::Launch& launch) {
  for (int32_t index = 0; index < core::greater(step.batch, step.sink_count); ++index)
    core::state_lengths_and_sinks(step, index);
  const Element element = step.k.to.element;
  const auto move = in_runs(step) ? token_mover<kRunWidth>(element) : token_mover<1>(element);
  for_each_row(launch.threads, step.rows(), step.heads() * step.k.dim * core::bytes_of(element),
               [&](int64_t row) { move(step, row); });
}

}  // namespace rapt::cpu
