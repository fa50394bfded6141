// A call to each entry of the C ABI that runs, whose result is known: Q is zero and row j of V
// holds j + 1, so that attention gives (kKeys + 1) / 2. None allocates outside the library.
#pragma once

#include <algorithm>
#include <cmath>

#include "rapt/onnx.h"
#include "rapt/rapt.hpp"

namespace rapt::testing {

class RampCalls {
 public:
  struct Outcome {
    rapt_status status;
    bool right;
  };
  using Call = Outcome (RampCalls::*)();

  RampCalls() {
    for (size_t index = 0; index < values_.size(); ++index) {
      const size_t key = index / kDim % kKeys;
      values_[index] = static_cast<float>(key + 1);
    }
  }

  Outcome attention() {
    const rapt_attention_args args = attention_args();
    return gives(kMean, [&] { return rapt_attention(&args, nullptr); });
  }

  Outcome explain() {
    const rapt_attention_args args = attention_args();
    rapt_explanation answer{sizeof answer, "", 0, "", nullptr};
    const rapt_status status = rapt_explain(&args, &answer);
    return {status, std::string_view(answer.kernel).ends_with("_prefill") &&
                        std::string_view(answer.declined).find("_decode: ") != std::string::npos};
  }

  Outcome refusal() {
    rapt_attention_args args = attention_args();
    args.out = args.q;
    const rapt_status status = rapt_attention(&args, nullptr);
    return {status == RAPT_ERROR_VALUE ? RAPT_OK : status,
            rapt_last_error() == std::string_view("out overlaps q; it needs memory of its own")};
  }

  // A softmax in float64 needs copies in a workspace.
  Outcome onnx_attention() {
    rapt_onnx_attention_args args{};
    args.size = sizeof args;
    args.q = view(zeros_, kQueryShape);
    args.k = args.v = view(values_, kKeyShape);
    args.y = view(out_, kQueryShape);
    args.softmax_precision = 11;
    return gives(kMean, [&] { return rapt_onnx_attention(&args, nullptr, nullptr); });
  }

  Outcome group_query_attention() {
    static constexpr std::array<int64_t, 3> kHidden{1, kQueries, kHeads * kDim};
    static constexpr std::array<int64_t, 3> kNoKeys{1, 0, kHeads * kDim};
    rapt_group_query_attention_args args{};
    args.size = sizeof args;
    args.query = view(zeros_, kHidden);
    args.key = args.value = view(zeros_, kNoKeys);
    args.past_key = args.past_value = view(values_, kKeyShape);
    int32_t last_key = kKeys - 1;
    args.seqlens_k = {&last_key, RAPT_INT32, 1, kOne.data(), nullptr, {}};
    args.output = view(out_, kHidden);
    args.total_sequence_length = kKeys;
    args.num_heads = args.kv_num_heads = kHeads;
    args.bidirectional = 1;
    return gives(kMean, [&] { return rapt_group_query_attention(&args, nullptr, nullptr); });
  }

  Outcome merge() {
    static constexpr std::array<int64_t, 3> kRows{1, kHeads, kQueries};
    const std::array outs{view(zeros_, kQueryShape), view(threes_, kQueryShape)};
    const std::array lses{view(zeros_, kRows), view(zeros_, kRows)};
    const rapt_merge_args args{
        sizeof args,         2,         outs.data(), lses.data(), view(out_, kQueryShape),
        view(spare_, kRows), RAPT_BHSD, {}};
    return gives(1.5F, [&] { return rapt_merge(&args, nullptr); });
  }

  Outcome append() {
    rapt_append_args args{};
    args.size = sizeof args;
    args.k_cache = view(spare_, kQueryShape);
    args.v_cache = view(out_, kQueryShape);
    args.k = args.v = view(threes_, kQueryShape);
    int32_t held = 0;
    args.kv_lens = {&held, RAPT_INT32, 1, kOne.data(), nullptr, {}};
    return gives(3, [&] { return rapt_append(&args, nullptr); });
  }

  // Long enough for several threads to raise the one scale.
  Outcome quantize_and_back() {
    rapt_quantize_args args{};
    args.size = sizeof args;
    args.values = view(threes_, kKeyShape);
    args.data = view(spare_, kKeyShape);
    args.data.dtype = RAPT_FLOAT8_E4M3;
    float scale = 0;
    args.scales = {{&scale, RAPT_FLOAT32, 0, nullptr, nullptr, {}}, RAPT_FP8, 0};
    if (const rapt_status status = rapt_quantize(&args, nullptr); status != RAPT_OK)
      return {status, false};
    args.values = view(out_, kQueryShape);
    args.data.shape = kQueryShape.data();
    return gives(3, [&] { return rapt_dequantize(&args, nullptr); });
  }

  static constexpr std::array<Call, 8> kAll{&RampCalls::attention,
                                            &RampCalls::explain,
                                            &RampCalls::refusal,
                                            &RampCalls::onnx_attention,
                                            &RampCalls::group_query_attention,
                                            &RampCalls::merge,
                                            &RampCalls::append,
                                            &RampCalls::quantize_and_back};

  bool works(Call call) {
    const Outcome outcome = (this->*call)();
    return outcome.status == RAPT_OK && outcome.right;
  }
  bool all_work() {
    return std::all_of(kAll.begin(), kAll.end(), [&](Call call) { return works(call); });
  }

 private:
  static constexpr int64_t kHeads = 2;
  static constexpr int64_t kQueries = 40;
  static constexpr int64_t kKeys = 511;
  static constexpr int64_t kDim = 48;
  static constexpr float kMean = (kKeys + 1) / 2.0F;
  static constexpr std::array<int64_t, 1> kOne{1};
  static constexpr std::array<int64_t, 4> kQueryShape{1, kHeads, kQueries, kDim};
  static constexpr std::array<int64_t, 4> kKeyShape{1, kHeads, kKeys, kDim};

  static rapt_tensor view(std::vector<float>& values, std::span<const int64_t> shape) {
    return {values.data(), RAPT_FLOAT32, static_cast<int32_t>(shape.size()),
            shape.data(),  nullptr,      {}};
  }

  template <class Run>
  Outcome gives(float wanted, const Run& run) {
    std::fill(out_.begin(), out_.end(), NAN);
    const rapt_status status = run();
    return {status, std::all_of(out_.begin(), out_.end(), [&](float value) {
              return std::abs(value - wanted) <= 1e-5F * wanted;
            })};
  }

  rapt_attention_args attention_args() {
    rapt_attention_args args{};
    args.size = sizeof args;
    args.q = view(zeros_, kQueryShape);
    args.k = args.v = view(values_, kKeyShape);
    args.out = view(out_, kQueryShape);
    args.num_splits = 3;
    return args;
  }

  std::vector<float> zeros_ = std::vector<float>(kHeads * kQueries * kDim);
  std::vector<float> out_ = zeros_;
  std::vector<float> values_ = std::vector<float>(kHeads * kKeys * kDim);
  std::vector<float> spare_ = values_;
  std::vector<float> threes_ = std::vector<float>(values_.size(), 3);
};

}  // namespace rapt::testing
