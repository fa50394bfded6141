// The exported functions. Exceptions end here, as a status and a message.
#include <cxxabi.h>

#include <array>
#include <cstdio>

#include "api/dispatch/call_log.hpp"
#include "api/dispatch/execution.hpp"
#include "api/dispatch/kernel_call.hpp"
#include "api/dispatch/kernel_table.hpp"
#include "api/dispatch/shared_prefix.hpp"
#include "api/onnx/attention.hpp"
#include "api/onnx/calls.hpp"
#include "api/onnx/group_query_attention.hpp"
#include "api/onnx/multi_head_attention.hpp"
#include "api/onnx/paged_attention.hpp"
#include "api/sized.hpp"
#include "api/validate/append_call.hpp"
#include "api/validate/attention_call.hpp"
#include "api/validate/merge_call.hpp"
#include "api/validate/quantize_call.hpp"
#include "api/validate/sizes.hpp"
#include "cpu/backend.hpp"
#include "cuda/cudnn/plans_built.hpp"
#include "cuda/ops/merge.hpp"

namespace rapt::api {
namespace {

// Of a fixed size, so that reporting a lack of memory needs none.
thread_local std::array<char, 1024> last_error{};

rapt_status report(rapt_status status, const char* message) noexcept {
  std::snprintf(last_error.data(), last_error.size(), "%s", message);
  return status;
}

rapt_status status_of(core::Fault fault) {
  switch (fault) {
    case core::Fault::value: return RAPT_ERROR_VALUE;
    case core::Fault::type: return RAPT_ERROR_TYPE;
    case core::Fault::unsupported: return RAPT_ERROR_UNSUPPORTED;
    case core::Fault::out_of_memory: return RAPT_ERROR_MEMORY;
    case core::Fault::device: return RAPT_ERROR_DEVICE;
  }
  return RAPT_ERROR_INTERNAL;
}

template <class Body>
rapt_status guarded(const Body& body) {
  try {
    body();
    return RAPT_OK;
  } catch (const core::Error& error) {
    return report(status_of(error.fault()), error.what());
  } catch (const std::bad_alloc&) {
    return report(RAPT_ERROR_MEMORY, "out of host memory");
  } catch (const std::exception& error) {
    return report(RAPT_ERROR_INTERNAL, error.what());
  } catch (const abi::__forced_unwind&) {
    throw;  // the thread is being ended from inside a callback; stopping that would abort
  } catch (...) {
    return report(RAPT_ERROR_INTERNAL, "a callback threw an exception");
  }
}

// With no sequence, the packed rows to fill are restated as one sequence that has no keys.
core::Problem as_one_empty_sequence(const core::Problem& problem) {
  core::Problem empty;
  empty.batch = empty.kv_heads = empty.num_splits = 1;
  empty.q_heads = problem.q_heads;
  empty.v_dim = problem.fills_out ? problem.v_dim : 0;
  empty.queries.capacity = problem.queries.capacity;
  empty.q.element = empty.k.element = empty.v.element =
      problem.q.element == core::Element::f64 ? core::Element::f64 : core::Element::f32;
  empty.out = problem.out;
  if (problem.fills_lse) empty.lse = problem.lse;
  return empty;
}

void attend(const rapt_attention_args& args, const rapt_context* context) {
  const AttentionCall call(args);
  Execution execution(context, call.device());
  const core::Launch& launch = execution.launch();
  call.check_memory(launch);
  if (call.shared_prefix() && shares_prefix(call, launch.device, args.kernel)) {
    const SharedPrefixCall sharing(call, execution, args.kernel);
    log_call(call.problem(), sharing.own_kernel());
    execution.reserve_workspace(sharing.workspace_bytes(), call.footprint());
    sharing.run(launch);
    return execution.finish(call.problem().out.data);
  }
  const auto run = [&](const core::Problem& problem, const char* forced) {
    const KernelCall chosen(problem, execution, /*lengths_have_memory=*/true, forced);
    if (&problem == &call.problem()) log_call(problem, chosen.kernel());
    if (!has_rows(problem) || call.footprint().writes_nothing()) return;
    execution.reserve_workspace(chosen.workspace_bytes(launch.device), call.footprint());
    chosen.run(launch);
    execution.finish(call.problem().out.data);
  };
  const core::Problem& problem = call.problem();
  run(problem, args.kernel);
  if (problem.batch > 0 || !problem.fills_unowned_rows() || call.footprint().writes_nothing())
    return;
  if (!core::is_quantized(problem.out)) return run(as_one_empty_sequence(problem), nullptr);
  quantize_results({problem, {}}, launch);
  run(as_one_empty_sequence(with_float32_out(problem)), nullptr);
}

rapt_explanation explain(const rapt_attention_args& args, const rapt_context* context) {
  const AttentionCall call(args);
  call.footprint().require_one_device();
  const Execution execution(context, call.device());
  const core::Device& device = execution.launch().device;
  const core::Problem& problem = call.problem();
  std::string& declined = fresh_declined();
  if (call.shared_prefix()) {
    const core::Support shares = shares_prefix(call, device, args.kernel);
    if (shares) {
      const SharedPrefixCall sharing(call, execution, args.kernel, &declined);
      return {sizeof(rapt_explanation), sharing.own_kernel().name,
              padded_workspace(sharing.workspace_bytes()), declined.c_str(),
              sharing.prefix_kernel().name};
    }
    declined.append("shared_prefix: ").append(shares.refusal).append("\n");
  }
  const KernelCall chosen(problem, execution, call.lengths_have_memory(), args.kernel, &declined);
  const size_t bytes = has_rows(problem) ? chosen.workspace_bytes(device) : 0;
  return {sizeof(rapt_explanation), chosen.kernel().name, padded_workspace(bytes), declined.c_str(),
          nullptr};
}

}  // namespace
}  // namespace rapt::api

using rapt::api::guarded;
using rapt::api::read_sized;
namespace onnx = rapt::api::onnx;

rapt_status rapt_attention(const rapt_attention_args* args, const rapt_context* context) {
  return guarded([&] { rapt::api::attend(read_sized(args, "args"), context); });
}

rapt_status rapt_explain(const rapt_attention_args* args, rapt_explanation* explanation) {
  return rapt_explain_in(args, nullptr, explanation);
}

rapt_status rapt_explain_in(const rapt_attention_args* args, const rapt_context* context,
                            rapt_explanation* explanation) {
  return guarded([&] {
    rapt::api::require_sized(explanation, "explanation");
    rapt::api::write_sized(explanation, rapt::api::explain(read_sized(args, "args"), context));
  });
}

rapt_status rapt_merge(const rapt_merge_args* args, const rapt_context* context) {
  return guarded([&] { rapt::api::merge(read_sized(args, "args"), context); });
}

size_t rapt_merge_workspace_bytes(size_t parts) {
  if (parts > rapt::api::kMostParts) return SIZE_MAX;
  return rapt::api::padded_workspace(rapt::cuda::merge_workspace_bytes(parts));
}

rapt_status rapt_append(const rapt_append_args* args, const rapt_context* context) {
  return guarded([&] { rapt::api::append(read_sized(args, "args"), context); });
}

rapt_status rapt_quantize(const rapt_quantize_args* args, const rapt_context* context) {
  return guarded([&] { rapt::api::quantize(read_sized(args, "args"), context); });
}

rapt_status rapt_dequantize(const rapt_quantize_args* args, const rapt_context* context) {
  return guarded([&] { rapt::api::dequantize(read_sized(args, "args"), context); });
}

rapt_status rapt_export_scales(const rapt_tiled_scales_args* args, const rapt_context* context) {
  return guarded([&] { rapt::api::export_scales(read_sized(args, "args"), context); });
}

rapt_status rapt_import_scales(const rapt_tiled_scales_args* args, const rapt_context* context) {
  return guarded([&] { rapt::api::import_scales(read_sized(args, "args"), context); });
}

rapt_status rapt_tiled_scales_bytes(const rapt_tiled_scales_args* args, size_t* bytes) {
  return guarded([&] {
    if (bytes == nullptr) rapt::api::bad_value("bytes is NULL; it needs a place for the answer");
    *bytes = rapt::api::tiled_scales_bytes(read_sized(args, "args"));
  });
}

#define RAPT_DEFINE_OPERATOR(name, Operator)                                                       \
  rapt_status name##_shapes(const name##_args* args, rapt_onnx_shapes* shapes) {                   \
    return guarded([&] {                                                                           \
      rapt::api::require_sized(shapes, "shapes");                                                  \
      rapt::api::write_sized(shapes, onnx::Operator(read_sized(args, "args")).shapes());           \
    });                                                                                            \
  }                                                                                                \
  rapt_status name##_explain(const name##_args* args, const rapt_context* context,                 \
                             rapt_explanation* explanation) {                                      \
    return guarded([&] {                                                                           \
      rapt::api::require_sized(explanation, "explanation");                                        \
      rapt::api::write_sized(explanation,                                                          \
                             onnx::explain<onnx::Operator>(read_sized(args, "args"), context));    \
    });                                                                                            \
  }                                                                                                \
  rapt_status name(const name##_args* args, const rapt_context* context, const char** kernel) {    \
    return guarded([&] { onnx::run<onnx::Operator>(read_sized(args, "args"), context, kernel); }); \
  }

RAPT_DEFINE_OPERATOR(rapt_onnx_attention, Attention)
RAPT_DEFINE_OPERATOR(rapt_group_query_attention, GroupQueryAttention)
RAPT_DEFINE_OPERATOR(rapt_multi_head_attention, MultiHeadAttention)
RAPT_DEFINE_OPERATOR(rapt_paged_attention, PagedAttention)

const char* rapt_kernel_name(size_t index) {
  const char* name = nullptr;
  guarded([&] {
    size_t found = 0;
    for (const rapt::core::Kernel& kernel : rapt::api::kernel_table()) {
      if (rapt::api::runs_here(kernel) && found++ == index) name = kernel.name;
    }
  });
  return name;
}

void rapt_set_observer(rapt_observer observer) { rapt::api::set_observer(observer); }

size_t rapt_cudnn_plans_built() { return rapt::cuda::cudnn::plans_built; }

rapt_status rapt_set_num_threads(int32_t threads) {
  return guarded([&] { rapt::cpu::set_num_threads(threads); });
}

int32_t rapt_num_threads() {
  int32_t threads = 0;
  guarded([&] { threads = rapt::cpu::num_threads(); });
  return threads;
}

const char* rapt_last_error() { return rapt::api::last_error.data(); }

const char* rapt_version() { return RAPT_VERSION; }
