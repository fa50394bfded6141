// Each option of the C++ API reaches the library.
#include <gtest/gtest.h>

#include <array>
#include <cmath>

#include "rapt/rapt.hpp"

namespace {

using rapt::Tensor;

// Two queries of zero over four keys, whose values are 1 to 4.
class CppApi : public testing::Test {
 protected:
  void expect_rows(const rapt::AttentionOptions& options, double first, double second) {
    const bool packed = options.layout == rapt::Layout::thd;
    const auto tokens = [&](const float* data, int64_t count) {
      return packed ? Tensor(data, {count, 1, 1}) : Tensor(data, {1, 1, count, 1});
    };
    rapt::attention(tokens(q_.data(), 2), tokens(values_.data(), 4), tokens(values_.data(), 4),
                    tokens(out_.data(), 2), options);
    EXPECT_NEAR(out_[0], first, 1e-5);
    EXPECT_NEAR(out_[1], second, 1e-5);
  }

  static Tensor integer(int64_t value) {
    static constexpr std::array<int64_t, 5> kNumbers{0, 1, 2, 3, 4};
    return {kNumbers.data() + value, {1}};
  }

  std::array<float, 2> q_{};
  std::array<float, 4> values_{1, 2, 3, 4};
  std::array<float, 2> out_{};
};

TEST_F(CppApi, PositionsAndLengths) {
  expect_rows({}, 2.5, 2.5);
  expect_rows({.causal = true}, 2, 2.5);
  expect_rows({.window = {1, 0}}, 2.5, 3.5);
  expect_rows({.causal = true, .q_offset = 0}, 1, 1.5);
  expect_rows({.causal = true, .q_offsets = integer(1)}, 1.5, 2);
  expect_rows({.q_lens = integer(1), .kv_lens = integer(3), .kv_starts = integer(1)}, 2.5, 0);
  const std::array<int32_t, 3> q_sums{0, 1, 2};
  const std::array<int32_t, 3> kv_sums{0, 1, 4};
  expect_rows({.layout = rapt::Layout::thd,
               .cu_seqlens_q = {q_sums.data(), {3}},
               .cu_seqlens_kv = {kv_sums.data(), {3}}},
              1, 3);
}

TEST_F(CppApi, ListsRangesAndQv) {
  const std::array<int32_t, 4> numbers{0, 3, 1, 2};
  expect_rows({.indices = {numbers.data(), {2, 1}}}, 1, 4);
  expect_rows({.indices = {&numbers[2], {1}}, .index_block = {.rows = 2, .keys = 2}}, 3.5, 3.5);
  expect_rows({.key_ranges = {numbers.data(), {2, 2}}}, 2, 2);
  const std::array<float, 2> qv{100, -100};
  expect_rows({.qv = {qv.data(), {1, 1, 2, 1}}}, 4, 1);
}

TEST_F(CppApi, SharedPrefix) {
  const std::array<int32_t, 6> table{0, 1, 2, 0, 1, 3};
  const std::array<int32_t, 2> lens{3, 3};
  const Tensor q(q_.data(), {2, 1, 1, 1}), pool(values_.data(), {4, 1, 1, 1});
  const Tensor out(out_.data(), {2, 1, 1, 1});
  rapt::AttentionOptions options{.kv_lens = {lens.data(), {2}},
                                 .page_table = {table.data(), {2, 3}},
                                 .kernel = "cpu_portable_decode"};
  EXPECT_EQ(rapt::explain(q, pool, pool, out, options).prefix_kernel, "");
  for (const bool as_tensor : {false, true}) {
    options.shared_prefix = as_tensor ? 0 : 2;
    options.shared_prefix_tensor = as_tensor ? integer(2) : Tensor{};
    EXPECT_EQ(rapt::explain(q, pool, pool, out, options).prefix_kernel, options.kernel);
    out_ = {};
    rapt::attention(q, pool, pool, out, options);
    EXPECT_NEAR(out_[0], 2, 1e-5);
    EXPECT_NEAR(out_[1], 7.0 / 3, 1e-5);
  }
  options.shared_prefix = 2;
  EXPECT_THROW(rapt::attention(q, pool, pool, out, options), rapt::Error);
}

TEST_F(CppApi, Scores) {
  const std::array<bool, 4> mask{true, true, true, false};
  expect_rows({.mask = Tensor(&mask[3], {4}).with_strides({-1})}, 3, 3);
  const float steep = 50;
  expect_rows({.alibi_slopes = {&steep, {1}}}, 3, 4);
  const float sink = std::log(6.0F);
  std::array<float, 2> lse{};
  expect_rows({.sinks = {&sink, {1}}, .lse = {lse.data(), {1, 1, 2}}}, 1, 1);
  EXPECT_NEAR(lse[1], std::log(10.0), 1e-5);
  q_ = {1, -1};
  expect_rows({.scale = -100}, 1, 4);
  expect_rows({.scale = -100, .softcap = 1}, 2.5, 2.5);
}

TEST_F(CppApi, MergeWeighsPartsByTheirLses) {
  const std::array<float, 3> logs{0, -INFINITY, std::log(3.0F)};
  std::array<Tensor, 3> outs;
  std::array<Tensor, 3> lses;
  for (size_t part = 0; part < outs.size(); ++part) {
    outs[part] = {&values_[part], {1, 1, 1, 1}};
    lses[part] = {&logs[part], {1, 1, 1}};
  }
  const Tensor out(out_.data(), {1, 1, 1, 1});
  const Tensor lse(&out_[1], {1, 1, 1});
  rapt::merge(outs, lses, out, lse);
  EXPECT_NEAR(out_[0], 2.5, 1e-6);
  EXPECT_NEAR(out_[1], std::log(4.0), 1e-6);
  EXPECT_THROW(rapt::merge(outs, std::span(lses).first(2), out, lse), rapt::Error);
}

TEST_F(CppApi, AppendWritesPackedTokens) {
  const std::array<float, 2> fresh{8, 9};
  const std::array<int32_t, 2> sums{1, 2};
  std::array<float, 4> keys{};
  const Tensor tokens(fresh.data(), {2, 1, 1});
  rapt::append({keys.data(), {1, 4, 1, 1}}, {values_.data(), {1, 4, 1, 1}}, tokens, tokens,
               integer(2), {.layout = rapt::Layout::thd, .cu_seqlens = {sums.data(), {2}}});
  EXPECT_EQ(values_, (std::array<float, 4>{1, 2, 9, 4}));
}

TEST_F(CppApi, AppendWritesALatentCacheAtSlots) {
  const std::array<float, 3> fresh{7, 8, 9};
  const std::array<int64_t, 3> slots{3, -1, 0};
  std::array<float, 4> pool{};
  rapt::append({pool.data(), {2, 1, 2, 1}}, {}, {fresh.data(), {3, 1, 1}}, {}, {},
               {.slots = {slots.data(), {3}}});
  EXPECT_EQ(pool, (std::array<float, 4>{9, 0, 0, 7}));
}

TEST_F(CppApi, AppendRotatesAndGivesTheNewLengths) {
  // Position 1 is a quarter turn, and position 2 a half turn.
  const std::array<float, 6> cosines{1, 1, 0, 0, -1, -1};
  const std::array<float, 6> sines{0, 0, 1, 1, 0, 0};
  const std::array<float, 8> fresh{1, 2, 3, 4, 5, 6, 7, 8};
  const std::array<int32_t, 2> sums{0, 2};
  std::array<float, 8> keys{};
  std::array<float, 8> values{};
  std::array<float, 8> queries{};
  int32_t length = 0;
  const Tensor tokens(fresh.data(), {1, 1, 2, 4});
  rapt::append({keys.data(), {1, 1, 2, 4}}, {values.data(), {1, 1, 2, 4}}, tokens, tokens,
               integer(0),
               {.new_kv_lens = {&length, {1}},
                .rotary_cos = {cosines.data(), {3, 2}},
                .rotary_sin = {sines.data(), {3, 2}},
                .rotary_positions = integer(1),
                .q = {fresh.data(), {2, 1, 4}},
                .rotated_q = {queries.data(), {2, 1, 4}},
                .cu_seqlens_q = {sums.data(), {2}},
                .rotary_interleaved = true,
                .q_at_first_position = true});
  EXPECT_EQ(length, 2);
  EXPECT_EQ(keys, (std::array<float, 8>{-2, 1, -4, 3, -5, -6, -7, -8}));
  EXPECT_EQ(queries, (std::array<float, 8>{-2, 1, -4, 3, -6, 5, -8, 7}));
  EXPECT_EQ(values, fresh);
}

TEST_F(CppApi, ExplainFollowsAForcedKernel) {
  const Tensor q(nullptr, rapt::DType::bfloat16, {1, 1, 64, 64});
  const Tensor kv(nullptr, rapt::DType::bfloat16, {1, 1, 65536, 64});
  const std::string last(rapt::kernels().back());
  EXPECT_EQ(rapt::explain(q, kv, kv, {}, {.kernel = last.c_str()}).kernel, last);
  EXPECT_THROW(rapt::explain(q, kv, kv, {}, {.num_splits = -1}), rapt::Error);
}

TEST_F(CppApi, ErrorsCarryTheStatusAndTheMessage) {
  try {
    expect_rows({.kv_lens = {q_.data(), {1}}}, 0, 0);
    FAIL() << "float lengths were accepted";
  } catch (const rapt::Error& error) {
    EXPECT_EQ(error.status(), RAPT_ERROR_TYPE);
    EXPECT_STREQ(error.what(), "kv_lens has type float32; it needs int32 or int64");
  }
  EXPECT_THROW(Tensor(q_.data(), {1, 1, 1, 1, 2}), rapt::Error);
  EXPECT_THROW(std::ignore = Tensor(q_.data(), {2}).with_strides({1, 1}), rapt::Error);
}

}  // namespace
