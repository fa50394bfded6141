// 8-bit tensors through the C++ API, and so through the C ABI.
#include <gtest/gtest.h>

#include <array>
#include <cstddef>

#include "rapt/rapt.hpp"

namespace {

using rapt::DType;
using rapt::Format;
using rapt::Tensor;

static_assert(sizeof(rapt_scales) == 48, "it lies inside other structs, so it cannot grow");
static_assert(offsetof(rapt_attention_args, q_scales) == 688);
static_assert(offsetof(rapt_append_args, k_scales) == 296);

// Two tokens of two values each.
class QuantizeApi : public testing::Test {
 protected:
  [[nodiscard]] Tensor blocked(int32_t axis) const {
    const rapt::Extents shape = axis == 2 ? rapt::Extents{1, 1, 1, 2} : rapt::Extents{1, 1, 2, 1};
    return Tensor(codes_.data(), DType::e4m3, {1, 1, 2, 2})
        .with_scales({scales_.data(), DType::uint8, shape}, Format::mxfp8, axis);
  }
  static Tensor floats(const std::array<float, 4>& values) { return {values.data(), {1, 1, 2, 2}}; }

  std::array<float, 4> values_{448, 1, -896, 3};
  std::array<float, 4> out_{};
  std::array<uint8_t, 4> codes_{};
  std::array<uint8_t, 2> scales_{};
};

TEST_F(QuantizeApi, RoundTripsAndAttends) {
  rapt::quantize(floats(values_), blocked(2));
  EXPECT_EQ(scales_, (std::array<uint8_t, 2>{128, 120}));
  rapt::dequantize(blocked(2), floats(out_));
  EXPECT_EQ(out_, values_);
  const std::array<float, 4> zeros{};
  rapt::attention(floats(zeros), floats(zeros), blocked(2), floats(out_));
  EXPECT_EQ(out_, (std::array<float, 4>{-224, 2, -224, 2}));
}

TEST_F(QuantizeApi, AppendsAndTilesScales) {
  const int32_t held = 0;
  rapt::append(floats(out_), blocked(-1), floats(values_), floats(values_), {&held, {1}});
  EXPECT_EQ(codes_, (std::array<uint8_t, 4>{0x7E, 0x38, 0xFE, 0x3C}));

  std::array<uint8_t, 512> bytes{};
  ASSERT_EQ(rapt::tiled_scales_bytes(blocked(-1)), bytes.size());
  const Tensor tiled(bytes.data(), DType::uint8, {512});
  rapt::export_scales(blocked(-1), tiled);
  EXPECT_EQ(bytes[16], 128);
  scales_ = {};
  rapt::import_scales(tiled, blocked(-1));
  EXPECT_EQ(scales_, (std::array<uint8_t, 2>{127, 128}));
}

TEST_F(QuantizeApi, GivesEachBlockOfARowAFloatScale) {
  std::array<float, 2> scales{};
  const auto in_blocks_of = [&](int32_t block) {
    return Tensor(codes_.data(), DType::e4m3, {1, 1, 2, 2})
        .with_scales({scales.data(), {1, 1, 2, 1}}, rapt::fp8_blocks(block));
  };
  values_ = {1344, 3, -7, 0.5};
  rapt::quantize(floats(values_), in_blocks_of(2));
  EXPECT_EQ(scales, (std::array<float, 2>{3, 0x1p-6}));
  const std::array<float, 4> zeros{};
  rapt::attention(floats(zeros), floats(zeros), in_blocks_of(2), floats(out_));
  EXPECT_EQ(out_, (std::array<float, 4>{668.5, 1.75, 668.5, 1.75}));
  for (const int32_t block : {0, 1, RAPT_MAX_HEAD_SIZE + 1})
    EXPECT_THROW(rapt::quantize(floats(values_), in_blocks_of(block)), rapt::Error);
}

TEST_F(QuantizeApi, AttentionAndMergeWriteAQuantizedOut) {
  const float scale = 4;
  const Tensor codes(codes_.data(), DType::e4m3, {1, 1, 2, 2});
  const std::array<float, 4> zeros{};
  values_ = {6, 4000, 2, 4000};
  rapt::attention(floats(zeros), floats(zeros), floats(values_),
                  codes.with_scales({&scale, {}}, rapt::Format::fp8));
  EXPECT_EQ(codes_, (std::array<uint8_t, 4>{0x38, 0x7E, 0x38, 0x7E}));  // 1, and 448 at most

  std::array<float, 2> lse{};
  const std::array outs{floats(values_)};
  const std::array lses{Tensor(zeros.data(), {1, 1, 2})};
  const Tensor blocks =
      codes.with_scales({scales_.data(), DType::uint8, {1, 1, 2, 1}}, rapt::Format::mxfp8);
  rapt::merge(outs, lses, blocks, {lse.data(), {1, 1, 2}});
  rapt::dequantize(blocks, floats(out_));
  EXPECT_EQ(out_, (std::array<float, 4>{6, 4096, 2, 4096}));
}

TEST_F(QuantizeApi, AnEarlierCallersStructHasNoScales) {
  const Tensor values = floats(values_);
  const Tensor out = floats(out_);
  rapt_attention_args args{};
  args.q = args.k = args.v = values.descriptor();
  args.out = out.descriptor();
  args.q_scales.format = RAPT_MXFP8;
  args.size = offsetof(rapt_attention_args, q_scales);
  EXPECT_EQ(rapt_attention(&args, nullptr), RAPT_OK);
  EXPECT_EQ(out_, values_);
  args.size = sizeof args;
  EXPECT_EQ(rapt_attention(&args, nullptr), RAPT_ERROR_VALUE);
}

}  // namespace
