// The Hopper prefill's launch.
#pragma once

#include "cuda/runtime/tensor_cores.hpp"
#include "cuda/sm90/prefill/kernel.cuh"

namespace rapt::cuda::sm90 {

template <class Choice>
Arguments arguments_for(const Job& job) {
  using Memory = Shared<Choice::kTraits>;
  constexpr Spans kByteSpans{Memory::Queries::Tile::kSpan, Memory::KeyBytes::Tile::kSpan,
                             Memory::ValueBytes::Tile::kSpan};
  Arguments arguments =
      make_arguments(job, Choice::kTraits.converts() ? kByteSpans : Spans{128, 128, 128});
  if (Choice::kTraits.mask_stages > 0) map_mask(arguments);
  return arguments;
}

template <class Choice>
void launch_choice(int64_t blocks, const Arguments& arguments, const core::Launch& launch) {
  launch_kernel<sm90_prefill<Choice>>(
      {blocks, Choice::kTraits.threads(), sizeof(Shared<Choice::kTraits>)}, arguments, launch);
}

// A Choice is a Variant with its kDesign. One with FP8 scores also names the Exact choice behind
// it.
template <class Choice>
struct Call {
  static constexpr KernelTraits kTraits = Choice::kTraits;
  static constexpr bool kMayFail = kTraits.fp8_scores();
  static constexpr int kFailureWords = kTraits.feed == Feed::levelled ? 2 : 1;  // for each block
  PreparedJob prepared;
  uint32_t* failed_blocks = nullptr;
  KeyNorms key_norms;

  Call(const core::Problem& problem, const core::Device& device, void* workspace)
      : prepared(problem, core::make_tiling(problem, kTraits.rows(), kTraits.keys), workspace) {
    prepared.schedule(device, device.multiprocessors);
    if (kMayFail) {
      failed_blocks = prepared.arena.take<uint32_t>(kFailureWords * device.multiprocessors);
      key_norms.slices = key_norm_slices(problem, device);
      key_norms.words = prepared.arena.take<uint32_t>(int64_t{problem.batch} * problem.kv_heads *
                                                      key_norms.slices);
    }
    if (!core::kEqualLengths.serves(problem) || prepared.most_items() > device.multiprocessors)
      prepared.reserve_counters(1 + kMayFail);
  }

  void run(const core::Launch& launch) const {
    const auto blocks = core::lesser<int64_t>(prepared.most_items(), launch.device.multiprocessors);
    Arguments arguments = arguments_for<Choice>(prepared.job);
    arguments.failed_blocks = failed_blocks;
    arguments.key_norms = key_norms;
    prepared.run(launch, [&] {
      if (kMayFail) launch_key_norms(prepared.job, key_norms, launch);
      launch_choice<Choice>(blocks, arguments, launch);
      if constexpr (kMayFail) redo_if_failed<typename Choice::Exact>(blocks, launch);
    });
  }

  // The schedule holds for any number of keys in a tile.
  template <class Exact>
  void redo_if_failed(int64_t blocks, const core::Launch& launch) const {
    static_assert(Exact::kTraits.rows() == kTraits.rows());
    Job job = prepared.job;
    job.tiling.keys = Exact::kTraits.keys;
    if (job.counters.words != nullptr) ++job.counters.words;
    Arguments arguments = arguments_for<Exact>(job);
    arguments.failed_blocks = failed_blocks;
    arguments.redoes = static_cast<int32_t>(kFailureWords * blocks);
    launch_choice<Exact>(blocks, arguments, launch);
  }
};

extern const Launcher for_8_bit_inputs;

}  // namespace rapt::cuda::sm90
