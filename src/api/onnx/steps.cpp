#include "api/onnx/steps.hpp"

#include <algorithm>

#include "api/validate/mask_axes.hpp"
#include "api/validate/sizes.hpp"
#include "cpu/ops/steps.hpp"
#include "cuda/ops/steps.hpp"

namespace rapt::api::onnx {
namespace {

using Source = core::Copy::Source;

constexpr std::array kSignedTypes{+RAPT_INT8, +RAPT_INT16, +RAPT_INT32, +RAPT_INT64};
constexpr std::array kUnsignedTypes{+RAPT_UINT8, +RAPT_UINT16, +RAPT_UINT32, +RAPT_UINT64};
constexpr std::array kOtherMaskTypes{+RAPT_BOOL, +RAPT_FLOAT16, +RAPT_BFLOAT16, +RAPT_FLOAT32,
                                     +RAPT_FLOAT64};

bool among(rapt_dtype dtype, std::span<const int> types) {
  return std::ranges::find(types, dtype) != types.end();
}

core::Copy copy_of(const Heads& from, const Heads& to) {
  const Extents& extents = to.extents;
  return {from.view, to.view, extents.outer, extents.heads, extents.tokens, extents.dim, {}};
}

// The mask's own elements, with one of each axis that it is broadcast along.
Heads mask_elements(const MaskAxes& axes) {
  const auto extent = [&](int axis, int64_t stride) {
    return stride != 0 ? axes.extents[axis] : core::lesser<int64_t>(axes.extents[axis], 1);
  };
  const core::View& view = axes.view;
  return {view,
          {extent(0, view.outer_stride), extent(1, view.head_stride), extent(2, view.token_stride),
           extent(3, view.dim_stride)}};
}

}  // namespace

// Kernels check the alignment of addresses, so a stand-in has that of a real workspace.
Steps::Steps(void* workspace)
    : workspace_(workspace != nullptr ? reinterpret_cast<uintptr_t>(workspace)
                                      : core::kWorkspaceAlignment) {}

void* Steps::scratch(int64_t count, int64_t element_bytes) {
  const uintptr_t address = workspace_ + scratch_bytes_;
  scratch_bytes_ += core::round_up<size_t>(count * element_bytes, core::kWorkspaceAlignment);
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
}

Heads Steps::scratch(core::Element element, const Extents& extents) {
  if (nominal_count({extents.outer, extents.heads, extents.tokens, extents.dim}) > 0x1p56)
    fail(core::Fault::out_of_memory, "no memory for a scratch tensor of shape ",
         kBhsd.shape_of(extents));
  const int64_t elements = extents.outer * extents.heads * extents.tokens * extents.dim;
  return compact_heads(scratch(elements, core::bytes_of(element)), element, extents);
}

void Steps::copy(const core::Copy& copy) {
  if (copy.rows() == 0 || copy.dim == 0) return;
  if (copies.count == core::Copies::kMost)
    throw std::logic_error("an operator has too many copies");
  copies.each[copies.count++] = copy;
}

void Steps::copy(const Heads& from, const Heads& to, const core::Integers& lens) {
  core::Copy limited = copy_of(from, to);
  limited.lens = lens;
  copy(limited);
}

void Steps::zero(const Heads& to) {
  core::Copy zeros = copy_of(to, to);
  zeros.source = Source::zeros;
  copy(zeros);
}

void Steps::attend(const Heads& q, const Heads& k, const Heads& v,
                   const std::optional<Heads>& out) {
  problem.batch = static_cast<int32_t>(q.extents.outer);
  problem.q_heads = static_cast<int32_t>(q.extents.heads);
  problem.kv_heads = static_cast<int32_t>(k.extents.heads);
  restate_if_headless(problem);
  problem.qk_dim = static_cast<int32_t>(q.extents.dim);
  problem.v_dim = static_cast<int32_t>(v.extents.dim);
  problem.queries.capacity = q.extents.tokens;
  problem.keys.capacity = k.extents.tokens;
  check_pairs(problem);
  static_cast<core::View&>(problem.q) = q.view;
  static_cast<core::View&>(problem.k) = k.view;
  static_cast<core::View&>(problem.v) = v.view;
  Extents results = q.extents;
  results.dim = v.extents.dim;
  problem.out = {out ? out->view : compact_heads(scratch(0, 0), q.view.element, results).view, {}};
}

void Steps::mask(const Tensor& mask) {
  const MaskAxes axes(mask);
  const Heads given = mask_elements(axes);
  const Source source = among(mask.dtype(), kSignedTypes)     ? Source::signed_integers
                        : among(mask.dtype(), kUnsignedTypes) ? Source::unsigned_integers
                                                              : Source::floats;
  const core::Element element = given.view.element;
  core::View view = given.view;
  if (source != Source::floats || (element != core::Element::boolean &&
                                   element != core::Element::f32 && element != problem.q.element)) {
    const bool wide = problem.q.element == core::Element::f64;
    const Heads biases = scratch(wide ? core::Element::f64 : core::Element::f32, given.extents);
    core::Copy conversion = copy_of(given, biases);
    conversion.source = source;
    conversion.integer_bytes = static_cast<int32_t>(mask.element_bytes());
    copy(conversion);
    view = biases.view;
    for (const auto stride : {&core::View::outer_stride, &core::View::head_stride,
                              &core::View::token_stride, &core::View::dim_stride}) {
      if (given.view.*stride == 0) view.*stride = 0;
    }
  }
  problem.mask = {view};
  problem.mask.hides_beyond = true;
  if (mask.rank() > 0 && axes.keys() < problem.keys.capacity)
    problem.mask.keys = static_cast<int32_t>(axes.keys());
}

void Steps::run(const core::Kernel& kernel, core::Launch launch) const {
  const bool on_cpu = launch.device.kind == core::DeviceKind::cpu;
  if (copies.count > 0) (on_cpu ? cpu::copy : cuda::copy)(copies, launch);
  const auto run_items = on_cpu ? cpu::run_items : cuda::run_items;
  for (const core::ItemStep& step : before_append) run_items(step, launch);
  if (!has_rows(problem)) return;
  if (rotary_append)
    (on_cpu ? cpu::rotate_and_append : cuda::rotate_and_append)(*rotary_append, launch);
  for (const core::PagedAppend& step : paged_appends)
    (on_cpu ? cpu::append_to_pages : cuda::append_to_pages)(step, launch);
  for (const core::ItemStep& step : after_append) run_items(step, launch);
  launch.workspace = static_cast<char*>(launch.workspace) + scratch_bytes_;
  kernel.launch(problem, launch);
  if (scores) (on_cpu ? cpu::store_scores : cuda::store_scores)(*scores, launch);
}

void check_mask(const Tensor& mask, const Extents& queries) {
  if (!among(mask.dtype(), kOtherMaskTypes) && !among(mask.dtype(), kSignedTypes) &&
      !among(mask.dtype(), kUnsignedTypes))
    bad_type(mask.name(), " has type ", TypeName{mask.dtype()},
             "; it needs bool, an integer type, float64, float32, float16 or bfloat16");
  const Shape whole{3, {queries.outer, queries.heads, queries.tokens}};
  if (mask.rank() > kMaxRank || !MaskAxes(mask).broadcasts_to(whole))
    bad_value(mask.has_shape(),
              "; it needs all axes but its last to broadcast to (B, Hq, Sq) = ", whole);
}

}  // namespace rapt::api::onnx
