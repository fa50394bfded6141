// The Hopper prefill's launch.
#pragma once

#include "cuda/runtime/tensor_cores.hpp"
#include "cuda/sm90/prefill/kernel.cuh"
#include "cuda/sm90/prefill/small_launch.hpp"

namespace rapt::cuda::sm90 {

template <class Config>
Arguments arguments_for(const Job& job, const PlanSettings* own_plan) {
  using Storage = SharedStorage<Config::kTraits>;
  constexpr Spans kByteSpans{Storage::Queries::Tile::kSpan, Storage::KeyBytes::Tile::kSpan,
                             Storage::ValueBytes::Tile::kSpan};
  Arguments arguments =
      make_arguments(job, Config::kTraits.converts() ? kByteSpans : Spans{128, 128, 128});
  if (Config::kTraits.mask_stages > 0) map_mask(arguments);
  const bool masks_leave_room = !Storage::kOutInMasks || !arguments.stages_mask ||
                                job.problem.mask.element == core::Element::boolean;
  if (Config::kTraits.stages_out && masks_leave_room)
    map_out(arguments, Config::kTraits.staged_element(Config::kElement), Config::kVDim);
  arguments.plans = own_plan != nullptr;
  if (arguments.plans) {
    arguments.plan = *own_plan;
    arguments.job.schedule.uniform.full_waves = {
        .sequence = {.rows = 1, .keys = {}}, .before = {}, .splits = 2};  // to rehearse
  }
  arguments.checks_pages = arguments.plans && job.problem.keys.storage == core::Storage::paged;
  arguments.follows_decodes = job.problem.served.least > 0;
  return arguments;
}

template <class Config>
struct Call {
  static constexpr KernelTraits kTraits = Config::kTraits;
  PreparedJob prepared;
  core::Run* own_runs = nullptr;

  Call(const core::Problem& problem, const core::Device& device, void* workspace)
      : Call(problem, device, workspace, shape_for(problem, device)) {}

  static LaunchShape shape_for(const core::Problem& problem, const core::Device& device) {
    return SmallLaunch(problem, kTraits.rows(), kTraits.keys, device.multiprocessors).choose();
  }

  Call(const core::Problem& problem, const core::Device& device, void* workspace, LaunchShape shape)
      : prepared(problem, core::make_tiling(problem, shape.rows, kTraits.keys), workspace) {
    prepared.job.problem.num_splits = shape.num_splits;
    // Reading a tile of 16-bit keys and values takes about as long as two steps' matmuls.
    OwnPlanning own{PlanScratch::kThreads, bytes_of(problem.k.element)};
    if (!kTraits.tuned_for_steps) own = {};
    prepared.schedule(device, device.multiprocessors, own);
    if (prepared.own_plan() != nullptr)
      own_runs = prepared.arena.take<core::Run>(int64_t{problem.batch} * device.multiprocessors);
    if (!core::kEqualLengths.serves(problem) || prepared.most_work_tiles() > device.multiprocessors)
      prepared.reserve_counters(1);
  }

  void run(const core::Launch& launch, float* key_scales = nullptr) const {
    const auto ctas =
        core::lesser<int64_t>(prepared.most_work_tiles(), launch.device.multiprocessors);
    Arguments arguments = arguments_for<Config>(prepared.job, prepared.own_plan());
    arguments.own_runs = own_runs;
    arguments.key_scales = key_scales;
    prepared.run(launch, [&] {
      launch_kernel<sm90_prefill<Config>>({ctas, kTraits.threads(), sizeof(SharedStorage<kTraits>)},
                                          arguments, launch);
    });
  }
};

extern const Launcher for_8_bit_inputs;
extern const Launcher for_head_scales;
extern const Launcher for_hidden_keys;

}  // namespace rapt::cuda::sm90
