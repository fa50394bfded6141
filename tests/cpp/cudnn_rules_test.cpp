#include <gtest/gtest.h>

#include <algorithm>
#include <functional>

#include "cuda/cudnn/lengths.hpp"
#include "cuda/cudnn/rules.hpp"
#include "cuda/cudnn/tiled_scales.hpp"

namespace rapt::cuda::cudnn {
namespace {

using core::Problem;

constexpr int64_t kOpen = core::kOpenWindow;
constexpr int32_t kSomeLength = 1;
constexpr core::Integers kSomeLengths{&kSomeLength, 0, false};

core::Device gpu(int32_t architecture) { return {core::DeviceKind::cuda, 0, architecture}; }

Problem dense(int64_t queries, int64_t keys) {
  Problem problem;
  problem.batch = 2;
  problem.q_heads = 32;
  problem.kv_heads = 8;
  problem.qk_dim = problem.v_dim = 128;
  problem.queries.capacity = queries;
  problem.keys.capacity = keys;
  const auto compact = [](int64_t heads, int64_t tokens) {
    return core::View{nullptr, heads * tokens * 128, tokens * 128, 128, 1, core::Element::f16};
  };
  problem.out = problem.q = {compact(32, queries), {}};
  static_cast<core::View&>(problem.k) = static_cast<core::View&>(problem.v) = compact(8, keys);
  return problem;
}

Problem decode() {
  Problem problem = dense(1, 4096);
  problem.keys.lens = kSomeLengths;
  return problem;
}

core::Support support_of(const Problem& problem) {
  const core::Support declared{kFeatures.refusal_of(core::features_of(problem))};
  return declared ? can_implement_options(problem) : declared;
}

TEST(CudnnRules, Versions) {
  for (const size_t version : {8907, 90201, 91000, 91001}) EXPECT_FALSE(is_sound_version(version));
  for (const size_t version : {90300, 90900, 91002, 91900}) EXPECT_TRUE(is_sound_version(version));
  for (const size_t version : {91900, 92400, 92500}) {
    EXPECT_TRUE(has_faulty_decode(version, gpu(100)));
    EXPECT_FALSE(has_faulty_decode(version, gpu(90)));
    EXPECT_FALSE(has_faulty_decode(version, gpu(120)));
  }
  for (const size_t version : {91801, 92401, 92501})
    EXPECT_FALSE(has_faulty_decode(version, gpu(100)));
}

TEST(CudnnRules, EachRefusalGivesItsReason) {
  static const float kValue = 0;
  const std::vector<std::pair<std::function<void(Problem&)>, const char*>> changes{
      {[](Problem& p) { p.keys.storage = core::Storage::paged; }, "page_table"},
      {[](Problem& p) { p.queries.storage = core::Storage::packed; }, "packed"},
      {[](Problem& p) { p.kv_starts = kSomeLengths; }, "kv_starts"},
      {[](Problem& p) { p.scale = 0; }, "a scale outside"},
      {[](Problem& p) { p.softcap = 30; }, "softcap"},
      {[](Problem& p) { p.mask.data = &p; }, "mask"},
      {[](Problem& p) { p.alibi_slopes.data = &kValue; }, "alibi_slopes"},
      {[](Problem& p) { p.sinks.data = &kValue; }, "sinks"},
      {[](Problem& p) { p.batch_invariant = true; }, "batch_invariant"},
      {[](Problem& p) { p.num_splits = 1; }, "num_splits"},
      {[](Problem& p) { p.batch = 0; }, "a query"},
      {[](Problem& p) { p.keys.capacity = 1; }, "two keys"},
      {[](Problem& p) { p.batch = 65536; }, "65535"},
      {[](Problem& p) { p.left = 7; }, "window"},
      {[](Problem& p) { p.out.element = core::Element::f32; }, "type of q"},
      {[](Problem& p) { p.k.outer_stride = 0; }, "broadcast"},
      {[](Problem& p) { p.v.token_stride = -128; }, "forward strides"},
      {[](Problem& p) { p.v.outer_stride = int64_t{1} << 31; }, "2^31"},
      {[](Problem& p) { p = dense(2, 800000); }, "float16's bound"},
  };
  EXPECT_TRUE(support_of(decode()));
  for (const auto& [change, words] : changes) {
    Problem problem = decode();
    change(problem);
    EXPECT_FALSE(support_of(problem)) << words;
    EXPECT_PRED_FORMAT2(testing::IsSubstring, words, support_of(problem).refusal);
  }
}

TEST(CudnnRules, UnaskedItCompilesOnlyForACacheOrALongCall) {
  EXPECT_TRUE(is_worth_a_plan(decode()));
  EXPECT_FALSE(is_worth_a_plan(dense(1, 4096)));
  EXPECT_FALSE(is_worth_a_plan(dense(512, 512)));
  Problem prefill = dense(8192, 8192);
  EXPECT_TRUE(is_worth_a_plan(prefill));
  prefill.keys.lens = kSomeLengths;
  EXPECT_FALSE(is_worth_a_plan(prefill));
}

TEST(CudnnRules, AKeyHoldsAllThatAPlanDependsOnAndNoLength) {
  const PlanKey key = plan_key(decode(), gpu(90));
  const int64_t other_length = 99;
  Problem same = decode();
  same.keys.lens = {&other_length, 0, true};
  same.right = 0;
  same.q.token_stride = 0;
  same.lse.data = &same;
  EXPECT_EQ(plan_key(same, gpu(90)), key);

  EXPECT_NE(plan_key(decode(), {core::DeviceKind::cuda, 1, 90}), key);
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
    EXPECT_NE(plan_key(problem, gpu(90)), key);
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
  };
  for (const auto& [blocks, change, words] : changes) {
    Problem problem = in_8_bits(dense(300, 300), blocks);
    EXPECT_TRUE(support_of(problem));
    change(problem);
    EXPECT_FALSE(support_of(problem)) << words;
    EXPECT_PRED_FORMAT2(testing::IsSubstring, words, support_of(problem).refusal);
  }
}

TEST(CudnnRules, TheVersionThatSplits8BitKeysWronglyIsDeclined) {
  for (const bool blocks : {false, true}) {
    const auto prefill = [&](int64_t queries, int64_t keys) {
      Problem problem = in_8_bits(dense(queries, keys), blocks);
      problem.out.element = core::Element::bf16;
      return problem;
    };
    const auto served = [](const Problem& problem, int32_t chip, size_t version) {
      return bool{library_can_implement_8_bit(problem, gpu(chip), version)};
    };
    const Problem exposed = prefill(2, 4096);
    Problem causal = exposed;
    causal.right = 0;
    Problem half = exposed;
    half.out.element = core::Element::f16;
    for (const int32_t chip : {100, 103}) {
      for (const size_t version : {92400, 92401, 92499}) {
        EXPECT_FALSE(served(exposed, chip, version));
        for (const Problem& safe : {causal, half, prefill(2, 4095), prefill(1, 4096)})
          EXPECT_TRUE(served(safe, chip, version));
      }
      EXPECT_TRUE(served(exposed, chip, 92399) && served(exposed, chip, 92500));
    }
    EXPECT_EQ(served(exposed, 90, 92400), !blocks);
  }
}

TEST(CudnnRules, Wide8BitHeadsAreDeclinedOnSm100) {
  Problem problem = in_8_bits(dense(64, 64), false);
  problem.qk_dim = 192;
  EXPECT_TRUE(library_can_implement_8_bit(problem, gpu(100), 92500));
  problem.qk_dim = problem.v_dim = 256;
  EXPECT_FALSE(library_can_implement_8_bit(problem, gpu(100), 92500));
  EXPECT_TRUE(library_can_implement_8_bit(problem, gpu(90), 92500));
}

TEST(CudnnRules, Each8BitFormatNeedsItsChipAndVersion) {
  const auto served = [](bool blocks, int32_t chip, size_t version) {
    return bool{library_can_implement_8_bit(in_8_bits(decode(), blocks), gpu(chip), version)};
  };
  for (const int32_t chip : {80, 89, 90, 100, 103, 120}) {
    EXPECT_EQ(served(false, chip, 91900), chip == 90 || chip == 100 || chip == 103);
    EXPECT_EQ(served(true, chip, 92100), chip == 100 || chip == 103);
    EXPECT_FALSE(served(false, chip, 91200) || served(true, chip, 92000));
  }
  EXPECT_EQ(plan_key(in_8_bits(decode(), false), gpu(90)).out_element, core::Element::e4m3);
  EXPECT_EQ(plan_key(in_8_bits(decode(), false), gpu(100)).out_element, core::Element::f16);
  EXPECT_NE(plan_key(in_8_bits(decode(), false), gpu(100)),
            plan_key(in_8_bits(decode(), true), gpu(100)));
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

// The keys that cuDNN shows a query, by its documentation.
core::Range seen_in_cudnn(const Band& band, const ToldLengths& told, int32_t query) {
  if (band.diagonal == Diagonal::none) return {0, told.keys};
  const int32_t end =
      query + 1 + (band.diagonal == Diagonal::bottom_right ? told.keys - told.queries : 0);
  const int32_t begin = band.width > 0 ? end - static_cast<int32_t>(band.width) : 0;
  return {std::max(begin, 0), std::min(end, told.keys)};
}

void expect_same_keys(const Problem& problem, const Band& band) {
  const ToldLengths told = told_lengths(problem, band.diagonal, 0);
  ASSERT_TRUE(told.queries >= 1 && told.queries <= problem.queries.capacity);
  ASSERT_TRUE(told.keys >= 1 && told.keys <= problem.keys.capacity);
  const core::Sequence sequence = core::find_sequence(problem, 0, {});
  for (int32_t query = 0; query < told.queries; ++query) {
    const core::Range theirs = seen_in_cudnn(band, told, query);
    const core::Range ours = sequence.seen_by(query);
    ASSERT_FALSE(theirs.empty());
    ASSERT_TRUE(!told.truthful || (theirs.begin == ours.begin && theirs.end == ours.end));
  }
}

void expect_same_keys_at_any_length(Problem problem, int& accepted) {
  constexpr int64_t kNotGiven = -2;
  for (int64_t queries = kNotGiven; queries <= problem.queries.capacity + 1; ++queries) {
    for (int64_t keys = kNotGiven; keys <= problem.keys.capacity + 1; ++keys) {
      problem.queries.lens = {queries != kNotGiven ? &queries : nullptr, 0, true};
      problem.keys.lens = {keys != kNotGiven ? &keys : nullptr, 0, true};
      if (const auto band = find_band(problem)) {
        ++accepted;
        expect_same_keys(problem, *band);
      }
    }
  }
}

TEST(CudnnRules, CudnnSeesOurKeysOrItsRowsAreMarkedForRepair) {
  int accepted = 0;
  for (int shape = 0; shape < 16; ++shape) {
    Problem problem = dense(1 + shape / 4, 2 + shape % 4);
    for (const int64_t left : {int64_t{0}, int64_t{1}, int64_t{3}, int64_t{5}, kOpen}) {
      for (const int64_t right : {int64_t{0}, int64_t{1}, kOpen}) {
        for (int64_t offset = -3; offset <= 5; ++offset) {
          problem.left = left;
          problem.right = right;
          problem.bottom_right = offset == -3;
          problem.q_offset = offset;
          expect_same_keys_at_any_length(problem, accepted);
        }
      }
    }
  }
  EXPECT_GT(accepted, 10000);
}

}  // namespace
}  // namespace rapt::cuda::cudnn
