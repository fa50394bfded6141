#include "api/onnx/steps.hpp"

#include <algorithm>

#include "cpu/steps.hpp"
#include "cuda/steps.hpp"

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
Heads mask_elements(const Tensor& mask) {
  std::array<int64_t, kMaxRank> extents{1, 1, 1, 1};
  std::array<int64_t, kMaxRank> strides{};
  for (int32_t axis = 0; axis < mask.rank(); ++axis) {
    const int32_t place = axis + kMaxRank - mask.rank();
    strides[place] = mask.stride(axis);
    extents[place] =
        strides[place] != 0 ? mask.extent(axis) : core::lesser<int64_t>(mask.extent(axis), 1);
  }
  return {{mask.data(), strides[0], strides[1], strides[2], strides[3], mask.element()},
          {extents[0], extents[1], extents[2], extents[3]}};
}

}  // namespace

// Kernels judge addresses by their alignment, so a stand-in has that of a real workspace.
Steps::Steps(void* workspace)
    : workspace_(workspace != nullptr ? reinterpret_cast<uintptr_t>(workspace)
                                      : core::kWorkspaceAlignment) {}

void* Steps::scratch(int64_t count, int64_t element_bytes) {
  const uintptr_t address = workspace_ + scratch_bytes_;
  scratch_bytes_ += core::round_up<size_t>(count * element_bytes, core::kWorkspaceAlignment);
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
}

Heads Steps::scratch(core::Element element, const Extents& extents) {
  constexpr double kMostElements = 0x1p56;
  double count = 1;
  for (const int64_t extent : {extents.outer, extents.heads, extents.tokens, extents.dim})
    count *= static_cast<double>(core::greater<int64_t>(extent, 1));
  if (count > kMostElements)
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
  // No heads is no work. Said as no sequences, it spares every kernel a division by zero.
  const bool has_heads = q.extents.heads > 0;
  problem.batch = has_heads ? static_cast<int32_t>(q.extents.outer) : 0;
  problem.q_heads = has_heads ? static_cast<int32_t>(q.extents.heads) : 1;
  problem.kv_heads = has_heads ? static_cast<int32_t>(k.extents.heads) : 1;
  problem.qk_dim = static_cast<int32_t>(q.extents.dim);
  problem.v_dim = static_cast<int32_t>(v.extents.dim);
  problem.queries.capacity = q.extents.tokens;
  problem.keys.capacity = k.extents.tokens;
  static_cast<core::View&>(problem.q) = q.view;
  static_cast<core::View&>(problem.k) = k.view;
  static_cast<core::View&>(problem.v) = v.view;
  Extents results = q.extents;
  results.dim = v.extents.dim;
  problem.out = out ? out->view : compact_heads(scratch(0, 0), q.view.element, results).view;
}

void Steps::mask(const Tensor& mask) {
  const Heads given = mask_elements(mask);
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
  if (mask.rank() > 0 && mask.extent(mask.rank() - 1) < problem.keys.capacity)
    problem.mask.keys = static_cast<int32_t>(mask.extent(mask.rank() - 1));
}

void Steps::run(const core::Kernel& kernel, core::Launch launch) const {
  const bool on_cpu = launch.device.kind == core::DeviceKind::cpu;
  if (copies.count > 0) (on_cpu ? cpu::copy : cuda::copy)(copies, launch);
  if (!has_rows()) return;
  if (rotary_append)
    (on_cpu ? cpu::rotate_and_append : cuda::rotate_and_append)(*rotary_append, launch);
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
  bool broadcasts = mask.rank() <= kMaxRank;
  for (int32_t axis = 0; broadcasts && axis + 1 < mask.rank(); ++axis)
    broadcasts =
        mask.extent(axis) == 1 || mask.extent(axis) == whole.extents[axis + kMaxRank - mask.rank()];
  if (!broadcasts)
    bad_value(mask.has_shape(),
              "; it needs all axes but its last to broadcast to (B, Hq, Sq) = ", whole);
}

}  // namespace rapt::api::onnx
