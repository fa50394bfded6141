// What an operator comes down to: one attention problem, and the small steps around it.
#pragma once

#include <optional>
#include <vector>

#include "api/onnx/operands.hpp"
#include "core/kernel.hpp"
#include "core/ops/copy.hpp"
#include "core/ops/item_step.hpp"
#include "core/ops/score_matrix.hpp"

namespace rapt::api::onnx {

// The members run in their order. Their scratch memory comes from the front of the workspace.
class Steps {
 public:
  // Without a workspace, the steps are good for choosing a kernel and for counting bytes.
  explicit Steps(void* workspace = nullptr);

  core::Copies copies;
  std::vector<core::ItemStep> before_append;
  std::optional<core::RotaryAppend> rotary_append;
  std::vector<core::PagedAppend> paged_appends;
  std::vector<core::ItemStep> after_append;
  core::Problem problem;
  std::optional<core::ScoreMatrix> scores;

  [[nodiscard]] size_t scratch_bytes() const { return scratch_bytes_; }
  void* scratch(int64_t count, int64_t element_bytes);
  Heads scratch(core::Element element, const Extents& extents);

  // Leaves out a copy of nothing.
  void copy(const core::Copy& copy);
  void copy(const Heads& from, const Heads& to, const core::Integers& lens = {});
  void zero(const Heads& to);

  // States the problem's sizes and operands. Without `out`, which only explaining allows, it is
  // taken to be compact.
  void attend(const Heads& q, const Heads& k, const Heads& v, const std::optional<Heads>& out);
  // Gives the problem a mask, which hides the keys past its last extent.
  void mask(const Tensor& mask);

  void run(const core::Kernel& kernel, core::Launch launch) const;

 private:
  uintptr_t workspace_;
  size_t scratch_bytes_ = 0;
};

// Checks that a mask's type is one of ONNX's, and that all its axes but the last broadcast.
void check_mask(const Tensor& mask, const Extents& queries);

}  // namespace rapt::api::onnx
