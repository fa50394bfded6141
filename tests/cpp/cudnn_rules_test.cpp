#include <gtest/gtest.h>

#include <functional>

#include "cuda/cudnn/rules.hpp"
#include "cuda/cudnn/tiled_scales.hpp"
#include "cuda/cudnn/versions.hpp"
#include "cudnn_problems.hpp"

namespace rapt::cuda::cudnn {
namespace {

core::Support support_of(const Problem& problem) {
  const core::Support declared{kFeatures.refusal_of(core::features_of(problem))};
  for (const core::Support support : {declared, can_implement_sizes(problem)}) {
    if (!support) return support;
  }
  return can_implement_options(problem, choose_batching(problem, gpu(100)));
}

bool is_served(const Problem& problem, int32_t chip, size_t version) {
  return bool{version_serves(problem, choose_batching(problem, gpu(chip)), gpu(chip), version)};
}

PlanKey key_of(const Problem& problem, int32_t device = 0) {
  return plan_key(problem, choose_batching(problem, gpu(100)), device);
}

TEST(CudnnRules, Versions) {
  for (const size_t version : {8907, 90201, 91000, 91001}) EXPECT_FALSE(is_sound_version(version));
  for (const size_t version : {90300, 90900, 91002, 91900}) EXPECT_TRUE(is_sound_version(version));
  for (const size_t version : {91900, 92400, 92500}) {
    EXPECT_FALSE(is_served(decode(), 100, version));
    EXPECT_TRUE(is_served(decode(), 90, version) && is_served(decode(), 120, version));
  }
  for (const size_t version : {91801, 92401, 92501}) EXPECT_TRUE(is_served(decode(), 100, version));

  const Problem prompts = packed(4, 4096, 4096);
  EXPECT_TRUE(is_served(prompts, 100, 91002) && is_served(prompts, 120, 92600));
  EXPECT_FALSE(is_served(prompts, 100, 90900) || is_served(prompts, 120, 92501));
  Problem wide_v = prompts;
  wide_v.v_dim = 256;
  EXPECT_TRUE(is_served(wide_v, 100, 92300) && is_served(wide_v, 100, 92900));
  EXPECT_FALSE(is_served(wide_v, 100, 92301) || is_served(wide_v, 103, 92801));
  Problem paged_decode = paged(decode(), 16);
  EXPECT_TRUE(is_served(paged_decode, 100, 92801));
  paged_decode.kv_heads = 1;
  EXPECT_FALSE(is_served(paged_decode, 100, 92801));
}

TEST(CudnnRules, EachRefusalGivesItsReason) {
  static const float kValue = 0;
  const std::vector<std::pair<std::function<void(Problem&)>, const char*>> changes{
      {[](Problem& p) { p = paged(p, 24); }, "a power of 2"},
      {[](Problem& p) { p.scale = 0; }, "a scale outside"},
      {[](Problem& p) { p.softcap = 30; }, "softcap"},
      {[](Problem& p) { p.mask.data = &p; }, "mask"},
      {[](Problem& p) { p.alibi_slopes.data = &kValue; }, "alibi_slopes"},
      {[](Problem& p) { p.batch_invariant = true; }, "batch_invariant"},
      {[](Problem& p) { p.num_splits = 1; }, "num_splits"},
      {[](Problem& p) { p.batch = 0; }, "a query"},
      {[](Problem& p) { p.keys.capacity = 1; }, "two keys"},
      {[](Problem& p) { p.batch = 65536; }, "65535"},
      {[](Problem& p) { p.keys.capacity = INT32_MAX; }, "2^30"},
      {[](Problem& p) { p.out.element = core::Element::f32; }, "type of q"},
      {[](Problem& p) { p.k.outer_stride = 0; }, "broadcast"},
      {[](Problem& p) { p.v.token_stride = -128; }, "forward strides"},
      {[](Problem& p) { p.v.outer_stride = int64_t{1} << 31; }, "2^31"},
      {[](Problem& p) { p = dense(2, 800000), p.kv_heads = 1; }, "float16's bound"},
  };
  EXPECT_TRUE(support_of(decode()));
  for (const auto& [change, words] : changes) {
    Problem problem = decode();
    change(problem);
    EXPECT_FALSE(support_of(problem)) << words;
    EXPECT_PRED_FORMAT2(testing::IsSubstring, words, support_of(problem).refusal);
  }
}

TEST(CudnnRules, UnaskedItCompilesOnlyForALastingPlanOrALongCall) {
  const auto is_default = [](const Problem& problem) {
    return bool{is_default_for(problem, gpu(100))};
  };
  EXPECT_TRUE(is_default(dense(8192, 8192)));
  EXPECT_FALSE(is_default(decode()) || is_default(dense(512, 512)));
  Problem chunk = dense(128, 32768);
  EXPECT_FALSE(is_default(chunk)) << "its strides grow with its keys";
  chunk.keys.lens = kSomeLengths;
  EXPECT_TRUE(is_default(chunk));
  Problem padded = dense(2048, 2048);
  padded.keys.lens = kSomeLengths;
  EXPECT_FALSE(is_default(padded)) << "the next batch is padded to another length";
  EXPECT_TRUE(is_default(packed(2, 4096, 4096)));
  EXPECT_FALSE(is_default(packed(400, 40000, 40000)) || is_default(packed(2, 512, 512)));
  EXPECT_TRUE(is_default(paged(packed(200, 300, 32768), 16)));
  EXPECT_FALSE(is_default(paged(packed(200, 300, 32768), 2)));
  EXPECT_FALSE(is_default(paged(packed(200, 210, 32768), 16)));
}

TEST(CudnnRules, PackedBatchesOfManySizesShareOnePlan) {
  for (const int32_t batch : {1, 7, 50, 300}) {
    for (const int64_t tokens : {300, 1000, 4096, 6400}) {
      EXPECT_EQ(key_of(packed(batch, tokens, tokens)), key_of(packed(2, 512, 60000)));
      EXPECT_EQ(key_of(paged(packed(batch, tokens, 4 * tokens), 16)),
                key_of(paged(packed(2, 512, 512), 16)));
    }
  }
}

TEST(CudnnRules, AKeyHoldsAllThatAPlanDependsOnAndNoLength) {
  const PlanKey key = key_of(decode());
  const int64_t other_length = 99;
  Problem same = decode();
  same.keys.lens = {&other_length, 0, true};
  same.right = 0;
  same.q.token_stride = 0;
  same.lse.data = &same;
  EXPECT_EQ(key_of(same), key);

  EXPECT_NE(key_of(decode(), 1), key);
  const std::vector<std::function<void(Problem&)>> changes{
      [](Problem& p) { p.q.element = core::Element::bf16; },
      [](Problem& p) { p.keys.lens = {}; },
      [](Problem& p) { p.keys.capacity = 4000; },
      [](Problem& p) { p.scale = 2; },
      [](Problem& p) { p.q.outer_stride *= 2; },
      [](Problem& p) { p.k.outer_stride *= 2; },
      [](Problem& p) { p.v.outer_stride *= 2; },
      [](Problem& p) { p.out.outer_stride *= 2; },
  };
  for (const auto& change : changes) {
    Problem problem = decode();
    change(problem);
    EXPECT_NE(key_of(problem), key);
  }
}

Problem in_8_bits(Problem problem, bool blocks) {
  for (core::Operand* operand : {&problem.q, &problem.k, &problem.v}) {
    operand->element = core::Element::e4m3;
    operand->scaling = blocks ? core::Scaling::blocks_of_dims : core::Scaling::per_head;
  }
  if (blocks) problem.v.scaling = core::Scaling::blocks_of_tokens;
  return problem;
}

TEST(CudnnRules, Each8BitRefusalGivesItsReason) {
  using core::Scaling;
  const std::vector<std::tuple<bool, std::function<void(Problem&)>, const char*>> changes{
      {false, [](Problem& p) { p.v.element = core::Element::e5m2; }, "e5m2"},
      {false, [](Problem& p) { p.q = dense(300, 300).q; }, "all e4m3"},
      {false, [](Problem& p) { p.k.scales.head_stride = 1; }, "one scale"},
      {false, [](Problem& p) { p.q.scales.outer_stride = 1; }, "one scale"},
      {false, [](Problem& p) { p.out.element = core::Element::f32; }, "float16 or bfloat16"},
      {false, [](Problem& p) { p.left = 7, p.right = 0; }, "no window"},
      {true, [](Problem& p) { p.v.scaling = Scaling::blocks_of_dims; }, "along tokens"},
      {true, [](Problem& p) { p.q.scaling = Scaling::per_head; }, "along tokens"},
      {true, [](Problem& p) { p.qk_dim = 80; }, "multiples of 32"},
      {true, [](Problem& p) { p.kv_starts = kSomeLengths; }, "to be dense"},
  };
  for (const auto& [blocks, change, words] : changes) {
    Problem problem = in_8_bits(dense(300, 300), blocks);
    EXPECT_TRUE(support_of(problem));
    change(problem);
    EXPECT_FALSE(support_of(problem)) << words;
    EXPECT_PRED_FORMAT2(testing::IsSubstring, words, support_of(problem).refusal);
  }
}

TEST(CudnnRules, TheVersionsThatSplit8BitKeysWronglyAreDeclined) {
  for (const bool blocks : {false, true}) {
    const Problem exposed = in_8_bits(dense(2, 4096), blocks);
    Problem causal = exposed;
    causal.right = 0;
    for (const int32_t chip : {100, 103}) {
      for (const size_t version : {92400, 92401, 92501}) {
        EXPECT_FALSE(is_served(exposed, chip, version));
        EXPECT_TRUE(is_served(causal, chip, version));
        EXPECT_TRUE(is_served(in_8_bits(dense(2, 4095), blocks), chip, version));
      }
      EXPECT_TRUE(is_served(exposed, chip, 92399) && is_served(exposed, chip, 92600));
    }
    EXPECT_EQ(is_served(exposed, 90, 92400), !blocks);
  }
}

TEST(CudnnRules, TheVersionsThatGiveNanForMxfp8AreDeclined) {
  for (const size_t version : {92200, 92300, 92301, 92302}) {
    EXPECT_EQ(is_served(in_8_bits(dense(64, 64), true), 100, version),
              version == 92200 || version == 92302);
    EXPECT_TRUE(is_served(in_8_bits(dense(64, 64), false), 100, version));
  }
}

TEST(CudnnRules, ItTakes8BitInputsOnlyWhenAsked) {
  for (const bool blocks : {false, true}) {
    const Problem problem = in_8_bits(dense(8192, 8192), blocks);
    EXPECT_TRUE(support_of(problem));
    EXPECT_FALSE(is_default_for(problem, gpu(100)));
  }
}

TEST(CudnnRules, Wide8BitHeadsAreDeclinedOnSm100) {
  Problem problem = in_8_bits(dense(64, 64), false);
  problem.qk_dim = 192;
  EXPECT_TRUE(is_served(problem, 100, 92500));
  problem.qk_dim = problem.v_dim = 256;
  EXPECT_FALSE(is_served(problem, 100, 92500));
  EXPECT_TRUE(is_served(problem, 90, 92500));
}

TEST(CudnnRules, Each8BitFormatNeedsItsChipAndVersion) {
  const auto served = [](bool blocks, int32_t chip, size_t version) {
    return is_served(in_8_bits(dense(64, 64), blocks), chip, version);
  };
  for (const int32_t chip : {80, 89, 90, 100, 103, 120}) {
    EXPECT_EQ(served(false, chip, 91900), chip == 90 || chip == 100 || chip == 103);
    EXPECT_EQ(served(true, chip, 92100), chip == 100 || chip == 103);
    EXPECT_FALSE(served(false, chip, 91200) || served(true, chip, 92000));
  }
  const Problem prompts = in_8_bits(packed(4, 4096, 4096), false);
  EXPECT_FALSE(support_of(prompts));
  const Problem one_query = in_8_bits(decode(), true);
  EXPECT_TRUE(is_served(one_query, 100, 92900) && !is_served(one_query, 100, 92801));
  EXPECT_EQ(result_element(prompts, gpu(90)), core::Element::e4m3);
  EXPECT_EQ(result_element(prompts, gpu(100)), core::Element::f16);
  EXPECT_NE(key_of(in_8_bits(decode(), false)), key_of(one_query));
}

// Token-major scales, against the offsets that cuDNN's frontend describes for F8_128x4.
TEST(CudnnRules, Mxfp8ScalesLieWhereCudnnReadsThem) {
  constexpr int64_t kBatch = 2, kHeads = 3, kTokens = 300, kTokenTiles = 3;
  for (const bool along_tokens : {false, true}) {
    const int64_t dim = along_tokens ? 128 : 192;
    const int64_t tokens = along_tokens ? 10 : kTokens;
    const int64_t columns = along_tokens ? 128 : 6;
    std::vector<uint8_t> plain(kBatch * tokens * kHeads * columns);
    for (size_t i = 0; i < plain.size(); ++i) plain[i] = 1 + i % 251;
    core::Operand operand;
    operand.scales = {plain.data(), tokens * kHeads * columns, columns, kHeads * columns, 1};
    operand.scaling =
        along_tokens ? core::Scaling::blocks_of_tokens : core::Scaling::blocks_of_dims;
    const Axes axes = Axes::compact({kBatch, kHeads, kTokens, dim});

    core::ScaleTiles tiles = scale_export(operand, axes);
    const Axes declared = tiled_scale_axes(axes, along_tokens);
    ASSERT_EQ(tiles.bytes(), kBatch * declared.strides[0]);
    std::vector<uint8_t> tiled(tiles.bytes());
    tiles.tiled = tiled.data();
    for (int64_t byte = 0; byte < tiles.bytes(); ++byte) core::MoveTiledScale::run(tiles, byte);

    for (int64_t i = 0; i < std::ssize(plain); ++i) {
      const int64_t column = i % columns;
      const int64_t token = i / columns / kHeads % tokens;
      const int64_t matrix = i / columns / kHeads / tokens * kHeads + i / columns % kHeads;
      const int64_t row = along_tokens ? column : token;
      const int64_t block = along_tokens ? token : column;
      const int64_t tile = along_tokens ? matrix * kTokenTiles + block / 4
                                        : (matrix * kTokenTiles + row / 128) * 2 + block / 4;
      ASSERT_EQ(tiled[tile * 512 + row % 32 * 16 + row % 128 / 32 * 4 + block % 4], plain[i]);
    }
  }
}

}  // namespace
}  // namespace rapt::cuda::cudnn
