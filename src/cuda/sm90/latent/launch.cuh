// The latent kernel's variants, and its launch.
#pragma once

#include "cuda/sm90/latent/kernel.cuh"
#include "cuda/sm90/latent/plan.cuh"

namespace rapt::cuda::sm90::latent {

template <core::Element E>
struct Configs {
  template <class Visit>
  static auto with(const core::Problem& problem, Visit visit) {
    const auto fits = [&](int qk_boxes, int v_boxes) {
      return boxes_in(problem.v_dim) <= v_boxes && least_qk_boxes(problem, v_boxes) <= qk_boxes;
    };
    if constexpr (E == core::Element::bf16) {
      if (const int scale_boxes = scale_boxes_for(problem); scale_boxes > 0) {
        if (fits(2, 2)) return visit(Config<E, true, 2, 2, 1>{});
        if (fits(5, 4)) return visit(Config<E, true, 5, 4, 1>{});
        return scale_boxes == 2 && has_unmodified_scores(problem, kBoxSize)
                   ? visit(Config<E, false, 9, 8, 2>{})
                   : visit(Config<E, true, 9, 8, 1>{});
      }
    }
    if (has_unmodified_scores(problem, kBoxSize)) {
      if (fits(2, 2)) return visit(Config<E, false, 2, 2>{});
      if (fits(5, 4)) return visit(Config<E, false, 5, 4>{});
      if (fits(6, 6)) return visit(Config<E, false, 6, 6>{});
      if (fits(8, 8)) return visit(Config<E, false, 8, 8>{});
      if (fits(9, 8)) return visit(Config<E, false, 9, 8>{});
    }
    if (fits(2, 2)) return visit(Config<E, true, 2, 2>{});
    if (fits(5, 4)) return visit(Config<E, true, 5, 4>{});
    if (fits(8, 8)) return visit(Config<E, true, 8, 8>{});
    return visit(Config<E, true, 9, 9>{});
  }
};

template <class C>
struct Call : Plan {
  Call(const core::Problem& problem, const core::Device& device, void* workspace)
      : Plan(problem, device, workspace,
             cluster_bits_for(problem) == 0
                 ? device.multiprocessors
                 : core::greater(resident_clusters<sm90_latent<C>>(grid(1, 1), device), 1)) {}

  static Grid grid(int64_t clusters, int bits) {
    return {clusters << bits, kThreads, sizeof(SharedStorage<C>), bits};
  }

  void run(const core::Launch& launch) const {
    const Arguments own = arguments({C::kQkBoxes, C::kVBoxes, C::kStages, C::kDeferredBoxes});
    prepared.run(launch, [&] {
      launch_kernel<sm90_latent<C>>(grid(clusters(), own.cluster_bits), own, launch);
    });
    if (own.fixup_list != nullptr) launch_fixup(own, launch);
  }
};

}  // namespace rapt::cuda::sm90::latent
