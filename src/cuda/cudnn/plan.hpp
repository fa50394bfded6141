// Attention of one shape, compiled by cuDNN.
#pragma once

#include <memory>
#include <string>

#include "cuda/cudnn/plan_key.hpp"

namespace rapt::cuda::cudnn {

// What cuDNN reads and writes in our workspace.
struct Scratch {
  int32_t* q_lens = nullptr;
  int32_t* kv_lens = nullptr;
  float* lse = nullptr;  // compact, (B, Hq, Sq)
  void* workspace = nullptr;
};

class Plan {
 public:
  // Needs a usable library(). Whatever goes wrong becomes the plan's refusal.
  explicit Plan(const PlanKey& key);

  // Why there is nothing to run, on one line and in cuDNN's words. Empty if there is.
  [[nodiscard]] const std::string& refusal() const { return refusal_; }
  [[nodiscard]] size_t workspace_bytes() const { return workspace_bytes_; }

  // The key's device must be current.
  void run(const core::Problem& problem, const Scratch& scratch, void* stream) const;

 private:
  struct Compiled;

  std::shared_ptr<Compiled> compiled_;
  std::string refusal_;
  size_t workspace_bytes_ = 0;
};

}  // namespace rapt::cuda::cudnn
