// One call of the cudnn kernel: its plans, its workspace and its launches.
#pragma once

#include "core/formats/scale_tiles.hpp"
#include "cuda/cudnn/passes.hpp"
#include "cuda/runtime/prepared_job.hpp"

namespace rapt::cuda::cudnn {

class Call {
 public:
  // Compiles the plans that are not yet kept. Throws what Plan does.
  Call(const core::Problem& problem, const Batching& batching, const core::Device& device,
       void* workspace);

  // cuDNN's reason, or empty if the call can run.
  [[nodiscard]] const std::string& refusal() const;
  [[nodiscard]] size_t workspace_bytes() const { return arena_.used(); }
  void run(const core::Launch& launch) const;

 private:
  // A launch of one of our own kernels, over some of the batch's sequences.
  struct OwnLaunch {
    const core::Implementation* kernel = nullptr;
    core::Problem problem;
    void* workspace = nullptr;

    void run(core::Launch launch) const;
  };

  struct PlanLaunch {
    std::shared_ptr<const Plan> plan;
    Buffers buffers;
  };

  core::View take_token_major(core::Element element, int64_t tokens, int64_t dim);
  core::View take_like_queries(core::Element element, int64_t dim);
  PlanLaunch prepare_plan(const Batching& batching, const core::View& out, Slots& slots);
  OwnLaunch prepare_own(const core::Implementation& kernel, const core::Problem& problem);
  void prepare_decodes();
  void prepare_left_over();

  core::Device device_;
  Arena arena_;
  Pass pass_;
  std::array<core::ScaleTiles, 3> exports_;
  OwnLaunch decodes_;
  PlanLaunch splits_;
  PlanLaunch pieces_;
  OwnLaunch left_over_;
};

}  // namespace rapt::cuda::cudnn
