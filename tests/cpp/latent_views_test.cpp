// Whether a validated call shows the kernels that v lies inside k.
#include <gtest/gtest.h>

#include <vector>

#include "api/validate/attention_call.hpp"

namespace rapt::api {
namespace {

// For a compact k of (batch, tokens, heads, 576), and a v of 512 columns from `first_column` on.
bool finds_v_inside_k(int64_t batch, int64_t tokens, int64_t heads, int64_t first_column) {
  std::vector<float> memory(batch * tokens * heads * 576);
  const std::array<int64_t, 4> k_shape{batch, tokens, heads, 576};
  const std::array<int64_t, 4> v_shape{batch, tokens, heads, 512};
  const std::array<int64_t, 4> strides{tokens * heads * 576, heads * 576, 576, 1};
  rapt_attention_args args{};
  args.size = sizeof args;
  args.layout = RAPT_BSHD;
  args.q = args.k = {memory.data(), RAPT_FLOAT32, 4, k_shape.data(), strides.data(), {}};
  args.v = {memory.data() + first_column, RAPT_FLOAT32, 4, v_shape.data(), strides.data(), {}};
  return core::has_v_inside_k(AttentionCall(args).problem());
}

TEST(LatentViews, AreFoundWhicheverAxesHaveOneElement) {
  for (const int64_t batch : {1, 2})
    for (const int64_t tokens : {1, 3})
      for (const int64_t heads : {1, 2}) {
        EXPECT_TRUE(finds_v_inside_k(batch, tokens, heads, 0)) << batch << tokens << heads;
        EXPECT_FALSE(finds_v_inside_k(batch, tokens, heads, 64)) << batch << tokens << heads;
      }
}

}  // namespace
}  // namespace rapt::api
