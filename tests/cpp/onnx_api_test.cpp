// The ONNX operators through their C++ API. The Python tests hold their meaning to float64.
#include <gtest/gtest.h>

#include "rapt/onnx.hpp"

namespace rapt::onnx {
namespace {

std::vector<int64_t> values_of(const Extents& extents) {
  return {extents.data(), extents.data() + extents.size()};
}

TEST(OnnxApi, AttentionStandsAtTheEndOfAnExternalCache) {
  const std::vector<float> zeros(4);
  const std::vector<float> values{1, 2, 3, 1000};
  const int64_t length = 3;
  std::vector<float> y(2);
  Attention node{.q = {zeros.data(), {1, 2, 1}},
                 .k = {zeros.data(), {1, 4, 1}},
                 .v = {values.data(), {1, 4, 1}},
                 .nonpad_kv_seqlen = {&length, {1}},
                 .is_causal = true,
                 .q_num_heads = 1,
                 .kv_num_heads = 1};
  const std::vector<Extents> shapes = output_shapes(node);
  ASSERT_EQ(shapes.size(), 4U);
  EXPECT_EQ(values_of(shapes[3]), (std::vector<int64_t>{1, 1, 2, 4}));
  EXPECT_THROW(run(node), Error) << "Y is missing";

  const Explanation explanation = explain(node);
  node.y = {y.data(), shapes[0]};
  EXPECT_EQ(run(node), explanation.kernel);
  EXPECT_FLOAT_EQ(y[0], 1.5F);
  EXPECT_FLOAT_EQ(y[1], 2);
}

TEST(OnnxApi, GroupQueryAttentionRotatesAndAppendsInPlace) {
  const std::vector<float> packed{0, 0, 1, 2, 5, 7};
  const std::vector<float> cos{1, 0, -1};
  const std::vector<float> sin{0, 1, 0};
  const int32_t last_key = 1;
  std::vector<float> keys(6, 9);
  std::vector<float> values(6, 1);
  std::vector<float> output(2);
  const Tensor key_cache(keys.data(), {1, 1, 3, 2});
  const Tensor value_cache(values.data(), {1, 1, 3, 2});
  const GroupQueryAttention node{.query = {packed.data(), {1, 1, 6}},
                                 .past_key = key_cache,
                                 .past_value = value_cache,
                                 .seqlens_k = {&last_key, {1}},
                                 .cos_cache = {cos.data(), {3, 1}},
                                 .sin_cache = {sin.data(), {3, 1}},
                                 .output = {output.data(), {1, 1, 2}},
                                 .present_key = key_cache,
                                 .present_value = value_cache,
                                 .total_sequence_length = 2,
                                 .num_heads = 1,
                                 .kv_num_heads = 1,
                                 .do_rotary = true};
  EXPECT_EQ(output_shapes(node).size(), 3U);
  EXPECT_TRUE(run(node).ends_with("_decode"));
  EXPECT_EQ(keys, (std::vector<float>{9, 9, -2, 1, 9, 9}));
  EXPECT_EQ(values, (std::vector<float>{1, 1, 5, 7, 1, 1}));
  EXPECT_EQ(output, (std::vector<float>{3, 4}));
}

TEST(OnnxApi, MultiHeadAttentionAddsItsBiasAndHidesPadding) {
  const std::vector<float> zeros(3);
  const std::vector<float> values{1, 3, 100};
  const std::vector<float> bias{0, 7, 10};
  const std::vector<int32_t> flags{1, 1, 0};
  std::vector<float> keys(3);
  float output = 0;
  const MultiHeadAttention node{.query = {zeros.data(), {1, 1, 1}},
                                .key = {zeros.data(), {1, 3, 1}},
                                .value = {values.data(), {1, 3, 1}},
                                .bias = {bias.data(), {3}},
                                .key_padding_mask = {flags.data(), {1, 3}},
                                .output = {&output, {1, 1, 1}},
                                .present_key = {keys.data(), {1, 1, 3, 1}},
                                .num_heads = 1};
  EXPECT_EQ(values_of(output_shapes(node)[2]), (std::vector<int64_t>{1, 1, 3, 1}));
  EXPECT_EQ(run(node), explain(node).kernel);
  EXPECT_EQ(keys, (std::vector<float>{7, 7, 7}));
  EXPECT_EQ(output, 12);
}

TEST(OnnxApi, PagedAttentionQuantisesIntoThePageThatTheTableNames) {
  std::vector<float> packed(24);
  std::fill(packed.begin() + 16, packed.end(), 100.0F);  // the value, which saturates
  std::vector<uint8_t> keys(16, 0x88);                   // pairs of int4 zeros
  std::vector<uint8_t> values(16, 0x99);
  const std::vector<int32_t> sums{0, 1};
  const int32_t one = 1;
  const float scale = 0.5;
  std::vector<float> output(8);
  const PagedAttention node{.query = {packed.data(), {1, 24}},
                            .key_cache = {keys.data(), DType::uint8, {2, 2, 1, 4}},
                            .value_cache = {values.data(), DType::uint8, {2, 2, 1, 4}},
                            .cumulative_sequence_length = {sums.data(), {2}},
                            .past_seqlens = {&one, {1}},
                            .block_table = {&one, {1, 1}},
                            .k_scale = {&scale, {1}},
                            .v_scale = {&scale, {1}},
                            .output = {output.data(), {1, 8}},
                            .num_heads = 1,
                            .kv_num_heads = 1};
  EXPECT_EQ(output_shapes(node).size(), 1U);
  EXPECT_TRUE(run(node).ends_with("_decode"));
  std::vector<uint8_t> written(16, 0x99);
  std::fill(written.begin() + 12, written.end(), 0xFF);
  EXPECT_EQ(values, written);
  EXPECT_EQ(output, std::vector<float>(8, 2));  // the mean of 1 and 7, times the scale
}

}  // namespace
}  // namespace rapt::onnx
