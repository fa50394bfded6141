// The Hopper prefill's choice of tile rows and splits.
#include "cuda/sm90/prefill/small_launch.hpp"

#include <gtest/gtest.h>

#include <utility>

namespace rapt::cuda::sm90 {
namespace {

core::Problem causal(int32_t heads, int32_t queries, int32_t keys) {
  core::Problem problem;
  problem.batch = 1;
  problem.q_heads = problem.kv_heads = heads;
  problem.qk_dim = problem.v_dim = 128;
  problem.queries.capacity = queries;
  problem.keys.capacity = keys;
  problem.right = 0;
  return problem;
}

core::Problem ragged(core::Problem problem) {
  static constexpr int32_t kLength = 1;
  problem.keys.lens = {&kLength};
  return problem;
}

std::pair<int32_t, int32_t> shape_of(const core::Problem& problem) {
  const LaunchShape shape = SmallLaunch(problem, 128, 128, 132).choose();
  return {shape.rows, shape.num_splits};
}

TEST(SmallLaunch, NarrowsTilesBeforeItSplitsThem) {
  EXPECT_EQ(shape_of(causal(8, 1024, 1024)), std::pair(64, 1));
  EXPECT_EQ(shape_of(causal(32, 512, 512)), std::pair(128, 1));
  EXPECT_EQ(shape_of(causal(8, 128, 16384)), std::pair(128, 16));
}

TEST(SmallLaunch, LeavesALargeCallToThePlanner) {
  EXPECT_EQ(shape_of(causal(32, 8192, 8192)), std::pair(128, 0));
  EXPECT_EQ(shape_of(ragged(causal(8, 100, 100000))), std::pair(128, 0));
}

TEST(SmallLaunch, NeedsNoCombineWhereTheCapacityOrAWindowBoundsTheKeys) {
  EXPECT_EQ(shape_of(ragged(causal(8, 100, 600))), std::pair(64, 1));
  core::Problem windowed = ragged(causal(64, 1000, 100000));
  windowed.left = 200;
  EXPECT_EQ(shape_of(windowed), std::pair(128, 1));
}

TEST(SmallLaunch, ChangesNothingThatTheCallerHasFixed) {
  core::Problem problem = causal(8, 1024, 1024);
  problem.num_splits = 3;
  EXPECT_EQ(shape_of(problem), std::pair(128, 3));
  problem.num_splits = 0;
  problem.batch_invariant = true;
  EXPECT_EQ(shape_of(problem), std::pair(128, 0));
}

}  // namespace
}  // namespace rapt::cuda::sm90
