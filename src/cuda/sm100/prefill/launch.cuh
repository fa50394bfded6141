// The SM100 prefill's launch.
#pragma once

#include "cuda/runtime/tensor_cores.hpp"
#include "cuda/sm100/prefill/kernel.cuh"

namespace rapt::cuda::sm100 {

// Q takes what it needs, and K and V share the rest. K gets the odd stage.
template <class Config>
void divide_shared_memory(Arguments& arguments) {
  const core::Problem& problem = arguments.job.problem;
  const int qk_boxes = core::ceil_div(problem.qk_dim * Config::kElementBytes, Config::kQkSpan);
  const int v_boxes = core::ceil_div(problem.v_dim * Config::kElementBytes, Config::kVSpan);
  const int qk_bytes = qk_boxes * Config::kQkBoxBytes;
  const int v_bytes = v_boxes * Config::kVBoxBytes;
  const int key_offset = kHalves * qk_bytes;
  const int key_stages = core::lesser(
      (Config::kTileMemory - key_offset + v_bytes) / (qk_bytes + v_bytes), kMostStages);
  const int value_offset = key_offset + key_stages * qk_bytes;
  const int value_stages =
      core::lesser((Config::kTileMemory - value_offset) / v_bytes, kMostStages);
  arguments.queries = {0, kHalves, qk_boxes};
  arguments.keys = {key_offset, key_stages, qk_boxes};
  arguments.values = {value_offset, value_stages, v_boxes};
}

template <class Config>
void describe_products(Arguments& arguments) {
  using ptx::tcgen05::instruction_descriptor;
  using ptx::tcgen05::Major;
  const core::Problem& problem = arguments.job.problem;
  arguments.qk_steps =
      core::ceil_div(problem.qk_dim * Config::kElementBytes, ptx::tcgen05::kStepBytes);
  arguments.qk_instruction =
      instruction_descriptor(problem.q.element, problem.k.element, Major::k, kKeys);
  arguments.pv_instruction = instruction_descriptor(
      Config::kScaled ? core::Element::e4m3 : problem.v.element, problem.v.element, Major::mn,
      arguments.values.boxes * Config::kVSpan / Config::kElementBytes);
  const auto has_pairs = [](const core::Operand& operand) {
    return operand.scaling != core::Scaling::blocks_of_dims || has_aligned_rows(operand.scales, 2);
  };
  arguments.paired_scales =
      arguments.qk_steps % 2 == 0 && has_pairs(problem.q) && has_pairs(problem.k);
}

template <class Config>
Arguments make_arguments(const Job& job) {
  const core::Problem& problem = job.problem;
  Arguments arguments{.job = job,
                      .half_tokens = job.tiling.tokens / kHalves,
                      .box_keys = keys_in_box(problem, kKeys)};
  // The kernel finds the head scales of a repacked input as it finds those of FP8.
  core::Problem& own = arguments.job.problem;
  for (core::Operand* input : {&own.q, &own.k, &own.v})
    if (!Config::kScaled && input->scales.data != nullptr) input->scaling = core::Scaling::per_head;
  divide_shared_memory<Config>(arguments);
  describe_products<Config>(arguments);
  arguments.k = arguments.v = arguments.q =
      make_tensor_map(problem.q,
                      {problem.qk_dim, problem.q_heads, problem.queries.capacity,
                       outer_extent(problem, problem.queries)},
                      job.tiling.heads, arguments.half_tokens, Config::kQkSpan);
  if (problem.keys.capacity == 0) return arguments;
  arguments.k =
      make_key_map(problem, problem.k, problem.qk_dim, arguments.box_keys, Config::kQkSpan);
  arguments.v = make_key_map(problem, problem.v, problem.v_dim, arguments.box_keys, Config::kVSpan);
  return arguments;
}

template <class Config>
struct Call {
  PreparedJob prepared;

  Call(const core::Problem& problem, const core::Device& device, void* workspace)
      : prepared(problem, tiling_for(problem), workspace) {
    prepared.schedule(device, device.multiprocessors);
    if (!core::kEqualLengths.serves(problem) || prepared.most_work_tiles() > device.multiprocessors)
      prepared.reserve_counters(1);
  }

  static core::Tiling tiling_for(const core::Problem& problem) {
    core::Tiling tiling = core::make_tiling(problem, kRows, kKeys);
    tiling.tokens *= kHalves;
    return tiling;
  }

  void run(const core::Launch& launch) const {
    const Grid grid{
        core::lesser<int64_t>(prepared.most_work_tiles(), launch.device.multiprocessors), kThreads,
        sizeof(SharedStorage<Config>)};
    const Arguments arguments = make_arguments<Config>(prepared.job);
    prepared.run(launch,
                 [&] { chip::launch_kernel<sm100_prefill<Config>>(grid, arguments, launch); });
  }
};

}  // namespace rapt::cuda::sm100
