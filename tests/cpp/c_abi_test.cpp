// What only a C caller can do: its own descriptors, struct sizes and threads.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <string>
#include <thread>
#include <vector>

#include "rapt/rapt.h"

namespace {

// Q is zero and V's row j holds j + 1, so that every output is (kKeys + 1) / 2.
class CAbi : public testing::Test {
 protected:
  static constexpr int64_t kHeads = 8;
  static constexpr int64_t kKeys = 2047;
  static constexpr int64_t kDim = 64;

  CAbi() {
    for (size_t index = 0; index < v_.size(); ++index) {
      const size_t key = index / kDim % kKeys;
      v_[index] = static_cast<float>(key + 1);
    }
    context_.size = sizeof context_;
    args_.size = sizeof args_;
    args_.q = {q_.data(), RAPT_FLOAT32, 4, q_shape_.data(), nullptr, {}};
    args_.k = args_.v = {v_.data(), RAPT_FLOAT32, 4, kv_shape_.data(), nullptr, {}};
    args_.out = {out_.data(), RAPT_FLOAT32, 4, q_shape_.data(), nullptr, {}};
    args_.num_splits = 4;
  }

  void expect_right(const rapt_attention_args* args) {
    std::fill(out_.begin(), out_.end(), -1.0F);
    ASSERT_EQ(rapt_attention(args, &context_), RAPT_OK) << rapt_last_error();
    for (const float value : out_) ASSERT_NEAR(value, (kKeys + 1) / 2.0, 1e-2);
  }

  void expect_refused(const rapt_attention_args* args, rapt_status status, const char* words) {
    std::fill(out_.begin(), out_.end(), -1.0F);
    EXPECT_EQ(rapt_attention(args, &context_), status) << words;
    EXPECT_PRED_FORMAT2(testing::IsSubstring, words, rapt_last_error());
    EXPECT_EQ(std::count(out_.begin(), out_.end(), -1.0F), kHeads * kDim);
  }

  std::array<int64_t, 4> q_shape_{1, kHeads, 1, kDim};
  std::array<int64_t, 4> kv_shape_{1, kHeads, kKeys, kDim};
  std::vector<float> q_ = std::vector<float>(kHeads * kDim);
  std::vector<float> v_ = std::vector<float>(kHeads * kKeys * kDim);
  std::vector<float> out_ = q_;
  rapt_attention_args args_{};
  rapt_context context_{};
};

TEST_F(CAbi, ExplainReadsNoListOrRange) {
  const std::array<int64_t, 1> shape{2};
  const std::array<int64_t, 1> far{int64_t{1} << 40};
  args_.indices = args_.key_ranges = {nullptr, RAPT_INT64, 1, shape.data(), far.data(), {}};
  rapt_explanation explanation{};
  explanation.size = sizeof explanation;
  EXPECT_EQ(rapt_explain(&args_, &explanation), RAPT_OK);
  expect_refused(&args_, RAPT_ERROR_VALUE, "indices has NULL data");
}

TEST_F(CAbi, NullStructsAreErrors) {
  expect_refused(nullptr, RAPT_ERROR_VALUE, "args is NULL");
  EXPECT_EQ(rapt_explain(&args_, nullptr), RAPT_ERROR_VALUE);
  EXPECT_EQ(rapt_merge(nullptr, nullptr), RAPT_ERROR_VALUE);
  EXPECT_EQ(rapt_append(nullptr, nullptr), RAPT_ERROR_VALUE);
  EXPECT_EQ(rapt_attention(&args_, nullptr), RAPT_OK);
}

TEST_F(CAbi, ALaterReleasesStructWorksUntilItUsesANewField) {
  struct {
    rapt_attention_args known;
    int64_t added;
  } later{args_, 0};
  later.known.size = sizeof later;
  expect_right(&later.known);
  later.added = 1;
  expect_refused(&later.known, RAPT_ERROR_UNSUPPORTED, "a later release");
}

TEST_F(CAbi, BadDescriptorsAreNamed) {
  const std::array<int64_t, 4> negative{1, -2, 1, kDim};
  const std::array<int64_t, 4> vast{INT32_MAX, INT32_MAX, INT32_MAX, kDim};
  const std::array<int64_t, 4> far_apart{0, INT64_MIN, 0, INT64_MAX};
  using Args = rapt_attention_args;
  const std::vector<std::pair<std::function<void(Args&)>, const char*>> changes{
      {[](Args& args) { args.size = 0; }, "args.size is 0"},
      {[](Args& args) { args.size = SIZE_MAX; }, "args.size is"},
      {[](Args& args) { args.k = {}; }, "k is missing"},
      {[](Args& args) { args.out = {}; }, "out is missing"},
      {[](Args& args) { args.v.data = nullptr; }, "v has NULL data"},
      {[](Args& args) { args.v.shape = nullptr; }, "v has a NULL shape"},
      {[](Args& args) { args.q.ndim = -1; }, "q has ndim -1"},
      {[](Args& args) { args.q.ndim = INT32_MAX; }, "q has 2147483647 axes"},
      {[](Args& args) { args.q.device.kind = 7; }, "q has device kind 7"},
      {[](Args& args) {
         args.k.device = {RAPT_CUDA, 1};
       },
       "k is on cuda:1"},
      {[](Args& args) { args.q.data = static_cast<char*>(args.q.data) + 1; }, "a multiple of 4"},
      {[](Args& args) { args.layout = 3; }, "layout is 3"},
      {[](Args& args) { args.num_splits = -1; }, "num_splits is -1"},
      {[&](Args& args) { args.q.shape = negative.data(); }, "extents of 0 or more"},
      {[&](Args& args) { args.k.shape = vast.data(); }, "under 2^56"},
      {[&](Args& args) { args.k.strides = far_apart.data(); }, "under 2^56"},
      {[](Args& args) { (args.lse = args.out).ndim = 3; }, "lse overlaps out"},
  };
  for (const auto& [change, words] : changes) {
    Args args = args_;
    change(args);
    expect_refused(&args, RAPT_ERROR_VALUE, words);
  }
  expect_right(&args_);
  args_.k.dtype = RAPT_ABSENT;
  expect_refused(&args_, RAPT_ERROR_TYPE, "k has data but no dtype");
}

TEST_F(CAbi, ExplainNeedsNoMemory) {
  rapt_explanation with{};
  with.size = sizeof with;
  rapt_explanation without = with;
  ASSERT_EQ(rapt_explain(&args_, &with), RAPT_OK);
  args_.q.data = args_.k.data = args_.v.data = nullptr;
  args_.out = {};
  ASSERT_EQ(rapt_explain(&args_, &without), RAPT_OK);
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "_decode", with.kernel);
  EXPECT_STREQ(without.kernel, with.kernel);
}

TEST_F(CAbi, TheHostsThreadsDoTheWork) {
  size_t tasks = 0;
  context_.pool = &tasks;
  context_.parallel_for = [](void* pool, void (*task)(void*, size_t), void* argument,
                             size_t count) {
    *static_cast<size_t*>(pool) += count;
    std::vector<std::jthread> threads(count);
    for (size_t index = 0; index < count; ++index)
      threads[index] = std::jthread(task, argument, index);
  };
  expect_refused(&args_, RAPT_ERROR_VALUE, "context.threads is 0");
  context_.threads = 3;
  expect_right(&args_);
  EXPECT_GT(tasks, 1U);
}

TEST_F(CAbi, EachThreadHasItsOwnMessage) {
  expect_refused(nullptr, RAPT_ERROR_VALUE, "args is NULL");
  std::thread([] {
    EXPECT_STREQ(rapt_last_error(), "");
    EXPECT_EQ(rapt_set_num_threads(-1), RAPT_ERROR_VALUE);
  }).join();
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "args is NULL", rapt_last_error());
}

TEST_F(CAbi, AMissingGpuIsAnError) {
  args_.q.device = args_.k.device = args_.v.device = args_.out.device = {RAPT_CUDA, 999};
  EXPECT_NE(rapt_attention(&args_, nullptr), RAPT_OK);
  EXPECT_STRNE(rapt_last_error(), "");
}

}  // namespace
