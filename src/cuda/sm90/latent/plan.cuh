// The host's side of the latent kernel: its tiles, clusters, schedule and workspace.
#pragma once

#include "cuda/runtime/tensor_cores.hpp"
#include "cuda/sm90/latent/config.cuh"

namespace rapt::cuda::sm90::latent {

// What the plan needs to know of a Config.
struct Sizes {
  int qk_boxes, v_boxes, stages, deferred_boxes;
};

// The type in which the matmuls run. 8-bit inputs are dequantised to it.
core::Element matmul_element(const core::Problem& problem);

// The most ScaleBoxes that a problem allows, or 0 if it has no float scales.
int scale_boxes_for(const core::Problem& problem);

// One CTA reads K faster than the L2 can serve all of them, so where a KV head's rows fill two
// CTAs, those form a cluster and share each load.
int cluster_bits_for(const core::Problem& problem);

class Plan {
 public:
  // `clusters` can run at once.
  Plan(const core::Problem& problem, const core::Device& device, void* workspace, int clusters);

  [[nodiscard]] int64_t clusters() const { return clusters_; }
  [[nodiscard]] Arguments arguments(const Sizes& sizes) const;

  PreparedJob prepared;

 private:
  void use_stream_k();

  int64_t clusters_;
  CtaGroups groups_;
  WorkRange* fixup_list_ = nullptr;
};

void launch_fixup(const Arguments& arguments, const core::Launch& launch);

// Each is compiled in a file of its own.
extern const Launcher for_float16;
extern const Launcher for_bfloat16;

}  // namespace rapt::cuda::sm90::latent
