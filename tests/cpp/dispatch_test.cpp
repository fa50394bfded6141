// The declarations of features, and the caller's preferences.
#include <cstdlib>
#include <functional>

#include "made_up_feature.hpp"
#include "rapt/rapt.h"

namespace rapt::api {
namespace {

constexpr core::Device kCpu{};
constexpr core::Device kGpu{core::DeviceKind::cuda, 0, 90};

core::Problem one_query(core::Element element = core::Element::f32) {
  core::Problem problem;
  problem.batch = problem.q_heads = problem.kv_heads = 1;
  problem.qk_dim = problem.v_dim = 64;
  problem.queries.capacity = 1;
  problem.keys.capacity = 64;
  problem.q.element = problem.k.element = problem.v.element = element;
  return problem;
}

std::string error_of(const std::function<void()>& call) {
  try {
    call();
  } catch (const core::Error& error) {
    return error.what();
  }
  return "";
}

class Dispatch : public testing::Test {
  void TearDown() override {
    unsetenv("RAPT_PREFER");
    unsetenv("RAPT_CUDNN");
  }
};

TEST_F(Dispatch, EveryCpuKernelAndFastPathDeclinesAMadeUpFeature) {
  for (const auto element : {core::Element::f32, core::Element::bf16})
    expect_made_up_feature_declined(one_query(element), kCpu);
}

TEST_F(Dispatch, TheLastKernelOfEachDeviceDeclaresEveryRealFeature) {
  for (const core::Device& device : {kCpu, kGpu}) {
    const core::Kernel& last = *dispatch_order(device).back();
    for (size_t index = 0; last.absence == nullptr && index < core::kFeatureNames.size(); ++index) {
      const auto feature = static_cast<core::Feature>(index);
      if (feature == core::Feature::quantized_out) continue;  // dispatch serves it for any kernel
      EXPECT_EQ(last.features.has(feature), !core::kInternalFeatures.has(feature))
          << last.name << ": " << core::kFeatureNames[index];
    }
  }
}

TEST_F(Dispatch, PreferredKernelsComeFirstAndPassOnWhatTheyCannotServe) {
  setenv("RAPT_PREFER", " sm80_decode, cpu_avx512bf16_decode,cpu_portable_prefill ,", 1);
  std::string declined;
  const Preference preference = read_preference(RAPT_CUDNN_DEFAULT, kCpu);
  EXPECT_STREQ(choose_kernel(one_query(), kCpu, nullptr, &declined, preference).name,
               "cpu_portable_prefill");
  EXPECT_TRUE(declined.starts_with("cpu_avx512bf16_decode: ")) << declined;
  EXPECT_STREQ(choose_kernel(one_query(), kCpu, "cpu_portable_decode", nullptr, preference).name,
               "cpu_portable_decode");
  setenv("RAPT_PREFER", "cpu_portable_prefill,quick", 1);
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "RAPT_PREFER holds \"quick\"",
                      error_of([] { read_preference(RAPT_CUDNN_DEFAULT, kCpu); }));
}

TEST_F(Dispatch, AForbiddenKernelCannotBeForced) {
  const Preference preference = read_preference(RAPT_CUDNN_FORBID, kGpu);
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "forbid", error_of([&] {
                        choose_kernel(one_query(), kGpu, "cudnn", nullptr, preference);
                      }));
}

TEST_F(Dispatch, TheContextOverridesRaptCudnn) {
  const auto place = [](const char* variable, int64_t field) -> std::string {
    setenv("RAPT_CUDNN", variable, 1);
    const Preference preference = read_preference(field, kGpu);
    const core::Kernel* cudnn = &kernel_named("cudnn");
    if (preference.forbidden == cudnn) return "never";
    return dispatch_order(kGpu, preference).front() == cudnn ? "first" : "later";
  };
  EXPECT_EQ(place("prefer", RAPT_CUDNN_DEFAULT), "first");
  EXPECT_EQ(place("forbid", RAPT_CUDNN_DEFAULT), "never");
  EXPECT_EQ(place("forbid", RAPT_CUDNN_PREFER), "first");
  EXPECT_EQ(place("prefer", RAPT_CUDNN_FORBID), "never");
  EXPECT_EQ(place("", RAPT_CUDNN_DEFAULT), "later");
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "RAPT_CUDNN is \"yes\"",
                      error_of([&] { place("yes", RAPT_CUDNN_DEFAULT); }));
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "context.cudnn is 3", error_of([&] { place("", 3); }));
}

}  // namespace
}  // namespace rapt::api
