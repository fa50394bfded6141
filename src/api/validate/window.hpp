// The keys that a query sees on each side of its position.
#pragma once

#include "api/errors.hpp"
#include "api/validate/tensor.hpp"

namespace rapt::api {

// `named` is the start of a sentence that the side's value ends.
inline int64_t checked_side(int64_t side, const char* named) {
  if (side < -1) bad_value(named, side, "; it needs 0 or more, or -1 for open");
  return side;
}

// Kernels clamp an offset to 2^60, so a side that reaches back from beyond there must shrink by as
// much. That can be done for one offset, but not for a tensor of them.
struct Window {
  int64_t left = -1;  // -1 is open
  int64_t right = -1;

  // Call it once the problem has its q_offset, slopes and LSE.
  void apply_to(core::Problem& problem) const {
    problem.left = reach(left, past_clamp(problem.q_offset, 1));
    problem.right = reach(right, past_clamp(problem.q_offset, -1));
    if (reaches_back(right)) problem.least_q_offset = -farthest_offset(right);
    if (reaches_back(left)) problem.most_q_offset = farthest_offset(left);
    if (!problem.alibi_slopes.data || !problem.lse.data) return;
    // With ALiBi, the LSE holds the whole distance.
    problem.least_q_offset = -kClamp, problem.most_q_offset = kClamp;
    check_offset(problem, {"q_offset"}, problem.q_offset);
  }

  void check_offset(const core::Problem& problem, Name name, int64_t offset) const {
    if (core::lies_in(offset, problem.least_q_offset, problem.most_q_offset)) return;
    if (problem.alibi_slopes.data && problem.lse.data)
      bad_value(name, " is ", offset, "; with ALiBi and an LSE, it needs to be from -2^60 to 2^60");
    bad_value(name, " is ", offset, "; in a tensor, and with a window's side of ",
              offset < 0 ? right : left, ", it needs to be from -2^60 to 2^60");
  }

 private:
  static constexpr int64_t kClamp = core::kOpenWindow / 2;

  // Whether a side reaches the keys from a clamped offset, and if so how far an offset may lie for
  // the clamping to change nothing.
  static bool reaches_back(int64_t side) { return side > kClamp - core::kMaxTokens; }
  static int64_t farthest_offset(int64_t side) {
    return core::greater(kClamp, side - core::kMaxTokens);
  }

  static int64_t past_clamp(int64_t offset, int64_t sign) {
    return core::greater<int64_t>(sign * (offset - core::clamp(offset, -kClamp, kClamp)), 0);
  }

  static int64_t reach(int64_t side, int64_t excess) {
    return side < 0 ? core::kOpenWindow : core::clamp<int64_t>(side - excess, 0, core::kOpenWindow);
  }
};

}  // namespace rapt::api
