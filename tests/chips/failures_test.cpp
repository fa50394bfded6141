// A launch or a plan that fails is an error, and leaves nothing behind for the next call.
#include "api/dispatch/kernel_table.hpp"
#include "chips.hpp"
#include "cuda/cudnn/plans_built.hpp"
#include "stand_ins.hpp"

namespace rapt::chips {
namespace {

class Failures : public OnEachChip {
 protected:
  void SetUp() override {
    OnEachChip::SetUp();
    cudnn() = {nullptr, 92600, ""};
  }
  void TearDown() override { faults() = {}; }

  // The GPU kernels that a call launches, or else its error.
  static std::string outcome(const Call& call, const char* forced) {
    launches().clear();
    const core::Device device = GetParam().device();
    try {
      api::choose_kernel(call.problem(), device, forced)
          .launch(call.problem(), {device, nullptr, nullptr, {}});
    } catch (const core::Error& error) {
      return error.what();
    }
    std::string names;
    for (const RecordedLaunch& launch : launches()) names += launch.kernel + " ";
    return names;
  }

  static std::string preferred(const Call& call) {
    return api::choose_kernel(call.problem(), GetParam().device(), nullptr, nullptr,
                              {{&api::kernel_named("cudnn")}})
        .name;
  }
};

TEST_P(Failures, EachLaunchOfACallMayFail) {
  const Call split{.queries = 300, .num_splits = 4};
  for (const auto& [kernel, call] :
       {std::pair{"sm80_prefill", split}, {"cuda_general", split}, {"cudnn", {.queries = 300}}}) {
    const std::string whole = outcome(call, kernel);
    const size_t count = launches().size();
    ASSERT_GE(count, 2U) << whole;
    for (size_t failing = 0; failing < count; ++failing) {
      faults().launch = failing;
      EXPECT_PRED_FORMAT2(testing::IsSubstring, "launching a kernel failed", outcome(call, kernel));
      EXPECT_EQ(launches().size(), failing) << "what follows would read what was never written";
      faults() = {};
      EXPECT_EQ(outcome(call, kernel), whole);
    }
  }
}

TEST_P(Failures, APlanThatFailedToRunRunsAgain) {
  const Call call{.queries = 301};
  const std::string whole = outcome(call, "cudnn");
  faults().plan_run = true;
  EXPECT_EQ(outcome(call, "cudnn"), "the plan failed");
  faults() = {};
  EXPECT_EQ(outcome(call, "cudnn"), whole);
}

TEST_P(Failures, APlanThatLackedMemoryIsBuiltByTheNextCall) {
  const Call call{.queries = 1000 + GetParam().architecture, .kv_lens = false};
  faults().plan_memory = true;
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "no memory for the plan", outcome(call, "cudnn"));
  EXPECT_NE(preferred(call), "cudnn");
  faults() = {};
  EXPECT_EQ(preferred(call), "cudnn");
  const size_t built = cuda::cudnn::plans_built;
  EXPECT_EQ(preferred(call), "cudnn");
  EXPECT_EQ(cuda::cudnn::plans_built.load(), built);
}

INSTANTIATE_TEST_SUITE_P(Chips, Failures, testing::ValuesIn(kChips), OnEachChip::name);

}  // namespace
}  // namespace rapt::chips
