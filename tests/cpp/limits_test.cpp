// Sizes and scalars at the ends of their ranges, and memory that a call must not touch.
#include <gtest/gtest.h>

#include <cfloat>
#include <cmath>
#include <functional>

#include "rapt/onnx.hpp"

namespace rapt {
namespace {

void expect_refused(const std::function<void()>& call, const char* words) {
  try {
    call();
    ADD_FAILURE() << "not refused: " << words;
  } catch (const Error& error) {
    EXPECT_EQ(error.status(), RAPT_ERROR_VALUE);
    EXPECT_PRED_FORMAT2(testing::IsSubstring, words, error.what());
  }
}

Tensor unowned(Extents shape, DType dtype = DType::float32) { return {nullptr, dtype, shape}; }

// One query whose products with the four keys are 0, 1, 2 and -1. V's rows are 1, 2, 3 and 4.
template <class Real>
struct OneRow {
  std::array<Real, 1> q{1};
  std::array<Real, 4> k{0, 1, 2, -1};
  std::array<Real, 4> v{1, 2, 3, 4};

  Real attend(const AttentionOptions& options) const {
    Real out = NAN;
    attention({q.data(), {1, 1, 1, 1}}, {k.data(), {1, 1, 4, 1}}, {v.data(), {1, 1, 4, 1}},
              {&out, {1, 1, 1, 1}}, options);
    return out;
  }

  [[nodiscard]] double reference(double scale, double softcap) const {
    double sum = 0;
    double o_accum = 0;
    for (size_t key = 0; key < k.size(); ++key) {
      const double probability = std::exp(softcap * std::tanh(scale * k[key] / softcap));
      sum += probability;
      o_accum += probability * v[key];
    }
    return o_accum / sum;
  }
};

TEST(Limits, AScalePastFloat32NeedsFloat64) {
  for (const std::string_view kernel : kernels()) {
    if (!kernel.starts_with("cpu_") || kernel.find("bf16") != std::string::npos) continue;
    const char* name = kernel.data();
    expect_refused([&] { OneRow<float>().attend({.scale = 1e39, .kernel = name}); }, "fit float32");
    EXPECT_EQ(OneRow<double>().attend({.scale = 1e300, .kernel = name}), 3) << name;
    EXPECT_EQ(OneRow<double>().attend({.scale = -1e300, .kernel = name}), 4) << name;
    for (const double scale : {1.0, double{FLT_MAX}, -1e30}) {
      for (const double softcap : {1e-300, 1e-40, 1e-9, 0.5, 5.0}) {
        const AttentionOptions options{.scale = scale, .softcap = softcap, .kernel = name};
        const double wanted = OneRow<double>().reference(scale, softcap);
        EXPECT_NEAR(OneRow<float>().attend(options), wanted, 1e-5 * wanted) << name;
        EXPECT_NEAR(OneRow<double>().attend(options), wanted, 1e-12 * wanted) << name;
      }
    }
    // The cap makes keys 1 and 2 tie.
    EXPECT_EQ(OneRow<double>().attend({.scale = 1e300, .softcap = 1e200, .kernel = name}), 2.5);
  }
}

TEST(Limits, ASoftcapThatFloat32RoundsToZeroStillCapsOnnxScores) {
  const OneRow<float> row;
  std::array<float, 4> probabilities{};
  float y = 0;
  onnx::Attention node{.q = {row.q.data(), {1, 1, 1, 1}},
                       .k = {row.k.data(), {1, 1, 4, 1}},
                       .v = {row.v.data(), {1, 1, 4, 1}}};
  node.y = {&y, {1, 1, 1, 1}};
  node.qk_matmul_output = {probabilities.data(), {1, 1, 1, 4}};
  node.qk_matmul_output_mode = 3;
  node.softcap = 1e-300;
  onnx::run(node);
  for (const float probability : probabilities) EXPECT_FLOAT_EQ(probability, 0.25F);
}

TEST(Limits, AWindowReachesBackFromAnyOffset) {
  const OneRow<float> row;
  const auto mean = [&](int64_t offset, Window window) {
    return row.attend({.scale = 0, .window = window, .q_offset = offset});
  };
  for (const int64_t far :
       {int64_t{1} << 60, (int64_t{1} << 60) + 1, int64_t{1} << 62, INT64_MAX}) {
    EXPECT_EQ(mean(far, {far - 2, 0}), 3.5) << far;
    EXPECT_EQ(mean(far, {far / 2, 0}), 0) << far;
    EXPECT_EQ(mean(far, {-1, INT64_MAX}), 2.5) << far;
    EXPECT_EQ(mean(1 - far, {0, far}), 1.5) << far;
    EXPECT_EQ(mean(-far - 1, {INT64_MAX, far}), 0) << far;
  }

  const int64_t offset = int64_t{1} << 62;
  const auto mean_by_tensor = [&](Window window) {
    return row.attend({.scale = 0, .window = window, .q_offsets = {&offset, {1}}});
  };
  EXPECT_EQ(mean_by_tensor({INT64_MAX, 0}), 2.5);
  EXPECT_EQ(mean_by_tensor({100, 0}), 0);
  expect_refused([&] { mean_by_tensor({offset - 2, 0}); }, "q_offset[0] is");
}

TEST(Limits, SizesThatWouldWrapAreRefused) {
  const Tensor q = unowned({1 << 20, 1 << 10, (1 << 10) + 1, 1});
  const Tensor k = unowned({1 << 20, 1, 1, 1});
  expect_refused([&] { explain(q, k, k); }, "at most 2^40 rows");
  expect_refused([&] { onnx::output_shapes(onnx::Attention{.q = q, .k = k, .v = k}); },
                 "at most 2^40 rows");
  EXPECT_NO_THROW(explain(unowned({1 << 20, 1 << 10, 1 << 10, 1}), k, k));
  const Tensor longest = unowned({1, 1, INT32_MAX, 1});
  expect_refused([&] { explain(unowned({1, 2, INT32_MAX, 1}), longest, longest); }, "2^62 pairs");
  EXPECT_NO_THROW(explain(longest, longest, longest));

  const Tensor scales = unowned({1 << 28, 1 << 28, 1, 1}, DType::uint8);
  expect_refused([&] { tiled_scales_bytes(scales.with_scales(scales, Format::mxfp8)); }, "2^47");
  EXPECT_EQ(merge_workspace_bytes(size_t{1} << 60), SIZE_MAX);
}

// Each would take hours to walk through its rows.
TEST(Limits, VastCallsThatWriteNothingSucceed) {
  const Tensor rows = unowned({1, 1 << 20, 1 << 20, 0});
  EXPECT_NO_THROW(attention(rows, rows, rows, rows));
  onnx::Attention node{.q = rows, .k = rows, .v = rows};
  node.y = rows;
  EXPECT_NO_THROW(onnx::run(node));
  const Tensor cache = unowned({1, 1 << 24, 1 << 30, 0});
  const int32_t held = 0;
  EXPECT_NO_THROW(append(cache, cache, cache, cache, {&held, {1}}));
}

TEST(Limits, AnOutputWithNoColumnsMayHaveVastBackwardStrides) {
  constexpr int64_t kQueries = 40;
  const std::array<float, kQueries> zeros{};
  std::array<float, kQueries> lse{};
  const Tensor out = unowned({1, 1, kQueries, 0}).with_strides({0, 0, -(int64_t{1} << 46), 1});
  attention({zeros.data(), {1, 1, kQueries, 1}}, {zeros.data(), {1, 1, 4, 1}},
            unowned({1, 1, 4, 0}), out, {.lse = {lse.data(), {1, 1, kQueries}}});
  for (const float each : lse) EXPECT_FLOAT_EQ(each, std::log(4.F));
}

TEST(Limits, ExplainingTakesLengthsWithoutMemoryAsFull) {
  const Tensor q = unowned({4096, 1, 100, 64});
  const Tensor lens = unowned({4096}, DType::int64);
  const std::string full = explain(q, q, q).kernel;
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "_prefill", full);
  EXPECT_EQ(explain(q, q, q, {}, {.q_lens = lens, .kv_lens = lens}).kernel, full);
  onnx::Attention node{.q = q, .k = q, .v = q, .nonpad_kv_seqlen = lens};
  EXPECT_EQ(onnx::explain(node).kernel, full);
  node.nonpad_kv_seqlen = {&q, DType::int64, {4096}, cuda_device()};
  expect_refused([&] { onnx::explain(node); }, "nonpad_kv_seqlen is on cuda:0");
}

TEST(Footprint, TheWorkspaceMayAdjoinATensorButNotOverlapIt) {
  std::vector<float> arena(1024, 1);
  const Tensor input(&arena[1000], {1, 1, 2, 2});
  onnx::Attention node{.q = input, .k = input, .v = input};
  node.y = {&arena[1010], {1, 1, 2, 2}};
  node.softmax_precision = 11;
  const size_t floats = onnx::explain(node).workspace_bytes / sizeof(float);
  Context context;
  context.workspace = &arena[1000 - floats + 1];
  context.workspace_bytes = (floats + 20) * sizeof(float);
  expect_refused([&] { onnx::run(node, context); }, "context.workspace overlaps Q");
  context.workspace = &arena[1000 - floats];
  arena[1010] = 0;
  onnx::run(node, context);
  EXPECT_EQ(arena[1010], 1);
}

TEST(Footprint, EachEntryNamesAnOverlapOrAnotherDevice) {
  std::array<std::array<float, 4>, 5> memory{};
  const auto rows = [&](size_t index, Device device = cpu_device) {
    return Tensor(memory[index].data(), {1, 1, 2, 2}, device);
  };
  const auto lse = [&](size_t index) { return Tensor(memory[index].data(), {1, 1, 2}); };
  const auto bytes = [&](size_t data, size_t scale, Device device = cpu_device) {
    return Tensor(memory[data].data(), DType::e4m3, {1, 1, 2, 2})
        .with_scales({memory[scale].data(), DType::uint8, {1, 1, 2, 1}, device}, Format::mxfp8);
  };
  const auto merge_into = [&](const Tensor& out, const Tensor& sums) {
    merge(std::array{rows(0)}, std::array{lse(1)}, out, sums);
  };
  const Tensor held(memory[4].data(), DType::int32, {1});
  const Tensor folded = rows(2).with_strides({0, 0, 1, 1});
  const Tensor on_gpu = rows(2, cuda_device());
  const std::vector<std::pair<std::function<void()>, const char*>> calls{
      {[&] { attention(rows(0), rows(0), rows(1), rows(2), {.lse = lse(1)}); }, "lse overlaps v"},
      {[&] { attention(rows(0), rows(0), rows(1), folded); }, "out overlaps itself"},
      {[&] { merge_into(rows(0), lse(3)); }, "out overlaps outs[0]"},
      {[&] { merge_into(rows(2), lse(1)); }, "lse overlaps lses[0]"},
      {[&] { merge_into(on_gpu, lse(3)); }, "out is on cuda:0"},
      {[&] { append(rows(0), rows(0), rows(1), rows(1), held); }, "v_cache overlaps k_cache"},
      {[&] { append(rows(0), bytes(2, 1), rows(1), rows(1), held); }, "v_cache.scale overlaps k"},
      {[&] { append(rows(0), rows(2), rows(1), rows(1), held, {.new_kv_lens = held}); },
       "new_kv_lens overlaps kv_lens"},
      {[&] { append(rows(0), on_gpu, rows(1), rows(1), held); }, "v_cache is on cuda:0"},
      {[&] { quantize(rows(0), bytes(0, 1)); }, "data overlaps x"},
      {[&] { quantize(rows(0), bytes(1, 1)); }, "scale overlaps data"},
      {[&] { quantize(rows(0), bytes(1, 2, cuda_device())); }, "scale is on cuda:0"},
      {[&] { dequantize(bytes(0, 1), folded); }, "values overlaps itself"},
  };
  for (const auto& [call, words] : calls) expect_refused(call, words);
}

}  // namespace
}  // namespace rapt
