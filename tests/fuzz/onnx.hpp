// The three calls of an ONNX operator.
#pragma once

#include "trial.hpp"

namespace rapt::fuzz {

// The first output is always made.
template <class Args>
bool try_operator(Trial& trial, Args& args, std::initializer_list<rapt_tensor*> outputs,
                  rapt_status (*find_shapes)(const Args*, rapt_onnx_shapes*),
                  rapt_status (*explain)(const Args*, const rapt_context*, rapt_explanation*),
                  rapt_status (*run)(const Args*, const rapt_context*, const char**)) {
  rapt_onnx_shapes* shapes = trial.sized(rapt_onnx_shapes{});
  const Args* inputs = trial.sized(args);
  if (trial.ask([&] { return find_shapes(inputs, shapes); })) {
    const rapt_onnx_shape* next = shapes->outputs;
    for (rapt_tensor* output : outputs) {
      const rapt_onnx_shape& shape = *next++;
      if (output->dtype == RAPT_ABSENT && (output == *outputs.begin() || trial.one_in(2)))
        *output = trial.memory.output(shape.dtype, Numbers(shape.shape, shape.shape + shape.ndim));
    }
  }

  const Args* given = trial.sized(args);
  rapt_explanation explanation{};
  explanation.size = sizeof explanation;
  const bool explained = trial.ask([&] { return explain(given, nullptr, &explanation); });
  const rapt_context* context = trial.context(explanation.workspace_bytes);
  const char* kernel = nullptr;
  if (!trial.run([&] { return run(given, context, &kernel); })) return false;
  require(explained && std::strcmp(kernel, explanation.kernel) == 0, "a run is as explained");
  trial.check_attended(**outputs.begin());
  return true;
}

inline Numbers broadcast_some(Trial& trial, Numbers shape) {
  for (int64_t& extent : shape) extent = trial.one_in(2) ? 1 : extent;
  return shape;
}

// For GroupQueryAttention and PagedAttention: mostly the queries' own type.
struct OnnxCache {
  OnnxCache(Trial& trial, rapt_dtype floats, int64_t head_size)
      : dtype(trial.one_in(3) ? trial.one_of({+RAPT_INT8, +RAPT_UINT8, +RAPT_FLOAT8_E4M3})
                              : floats),
        quantized(dtype != floats),
        dim(quantized && !trial.breaks_contract() ? 8 + head_size / 8 % 5 * 8 : head_size),
        stored_dim(dtype == RAPT_UINT8 ? dim / 2 : dim) {}

  template <class Args>
  void add_scales_and_norms(Trial& trial, Args& args, int64_t kv_heads, bool latent = false) const {
    for (rapt_tensor* scale : {&args.k_scale, &args.v_scale}) {
      if (latent && scale == &args.v_scale) break;
      if (quantized || trial.breaks_contract())
        *scale = trial.memory.input(RAPT_FLOAT32, {trial.one_in(2) ? 1 : times(kv_heads, dim)});
    }
    if (!trial.one_in(3)) return;
    for (rapt_tensor* weight : {&args.q_norm_weight, &args.k_norm_weight})
      *weight = trial.memory.input(args.query.dtype, {dim});
  }

  rapt_dtype dtype;
  bool quantized;
  int64_t dim;
  int64_t stored_dim;
};

}  // namespace rapt::fuzz
