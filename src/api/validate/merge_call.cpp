#include "api/validate/merge_call.hpp"

#include <vector>

#include "api/dispatch/execution.hpp"
#include "api/validate/scales.hpp"
#include "cpu/ops/merge.hpp"
#include "cuda/ops/merge.hpp"

namespace rapt::api {

void merge(const rapt_merge_args& args, const rapt_context* context) {
  const Layout& layout = layout_named(args.layout);
  if (args.parts == 0 || args.parts > kMostParts)
    bad_value("outs has ", args.parts, " parts; it needs 1 or more, and fewer than 2^31");
  if (args.outs == nullptr || args.lses == nullptr)
    bad_value("outs or lses is NULL; each needs ", args.parts, " tensors");

  const auto count = static_cast<int64_t>(args.parts);
  std::vector<Tensor> inputs;
  inputs.reserve(2 * args.parts);
  for (int64_t index = 0; index < count; ++index) {
    inputs.emplace_back(Name{"outs", index}, args.outs[index]).require_given();
    inputs.emplace_back(Name{"lses", index}, args.lses[index]).require_given();
  }
  const Tensor& first_out = inputs[0];
  const Tensor& first_lse = inputs[1];
  first_out.require_float();
  if (first_lse.dtype() != RAPT_FLOAT64) first_lse.require_type(RAPT_FLOAT32, " or float64");
  const Extents extents = layout.extents_of(first_out);

  const auto partial_of = [&](const Tensor& out, const Tensor& lse) -> core::Partial {
    out.require_given();
    lse.require_given();
    out.require_type_of(first_out);
    lse.require_type_of(first_lse);
    layout.require(out, extents);
    return {layout.view_of(out), layout.lse_view_of(lse, extents)};
  };
  std::vector<core::Partial> parts;
  std::vector<const Tensor*> read;
  for (size_t index = 0; index < inputs.size(); index += 2) {
    parts.push_back(partial_of(inputs[index], inputs[index + 1]));
    read.insert(read.end(), {&inputs[index], &inputs[index + 1]});
  }
  const Tensor out({"out"}, args.out);
  const Tensor lse({"lse"}, args.lse);
  const Scales scales({"out.scale"}, args.out_scales);
  // Beside a quantised output, the merge's own only gives the parts' type.
  const core::Merge problem{extents.outer,
                            extents.heads,
                            extents.tokens,
                            static_cast<int32_t>(extents.dim),
                            count,
                            parts.data(),
                            partial_of(scales ? first_out : out, lse)};
  const core::Operand quantized =
      scales ? scales.result(out, layout, extents, extents.outer) : core::Operand{};
  std::vector written{&out, &lse};
  (scales.blocked() ? written : read).push_back(&scales.tensor());
  const Footprint footprint{first_out, read, written};
  footprint.require_usable();

  Execution execution(context, first_out.device());
  if (problem.rows() == 0) return;
  const core::Launch& launch = execution.launch();
  if (execution.on_cpu())
    return scales ? cpu::merge_and_quantize(problem, quantized, launch)
                  : cpu::merge(problem, launch);
  execution.reserve_workspace(cuda::merge_workspace_bytes(args.parts), footprint);
  scales ? cuda::merge_and_quantize(problem, quantized, launch) : cuda::merge(problem, launch);
  execution.finish(lse.data());
}

}  // namespace rapt::api
