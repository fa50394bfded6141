// The ragged calls that reach cuDNN on SM100, and what is launched round it.
#include <algorithm>
#include <functional>

#include "api/dispatch/kernel_table.hpp"
#include "chips.hpp"
#include "cuda/cudnn/plans_built.hpp"
#include "stand_ins.hpp"

namespace rapt::chips {
namespace {

using core::Problem;

const int32_t kValue = 0;
const core::Integers kGiven{&kValue, 1};

Problem prompts(int32_t batch, int64_t tokens, bool prefix_sums = true, bool lens = false) {
  Problem problem = Call{.queries = tokens, .keys = tokens, .batch = batch}.problem();
  problem.queries = problem.keys = {core::Storage::packed, tokens, lens ? kGiven : core::Integers{},
                                    prefix_sums ? kGiven : core::Integers{}};
  return problem;
}

Problem step(int32_t batch, int64_t tokens) {
  return Call{.queries = tokens, .keys = 32768, .paged = true, .batch = batch, .packed = true}
      .problem();
}

Problem changed(Problem problem, const std::function<void(Problem&)>& change) {
  change(problem);
  return problem;
}

class Cudnn : public OnEachChip {
 protected:
  void SetUp() override {
    OnEachChip::SetUp();
    cudnn() = {nullptr, 91900, ""};
  }

  static const core::Kernel& chosen(const Problem& problem, const char* forced = nullptr) {
    return api::choose_kernel(problem, GetParam().device(), forced);
  }

  static void launch(const Problem& problem) {
    launches().clear();
    chosen(problem, "cudnn").launch(problem, {GetParam().device(), nullptr, nullptr, {}});
  }
};

TEST_P(Cudnn, TakesRaggedCallsByDefaultOnSm100Alone) {
  const auto with_window = [](Problem& p) { p.left = 1023; };
  const auto with_sinks = [](Problem& p) { p.sinks.data = &kValue; };
  const std::vector<std::pair<const char*, Problem>> calls{
      {"prefix sums", prompts(8, 16384)},
      {"lengths", prompts(8, 16384, false, true)},
      {"prefix sums and lengths", prompts(8, 16384, true, true)},
      {"no mask", changed(prompts(8, 16384), [](Problem& p) { p.right = core::kOpenWindow; })},
      {"filled rows", changed(prompts(8, 16384), [](Problem& p) { p.fills_out = true; })},
      {"a window", changed(prompts(8, 16384), with_window)},
      {"two sides", changed(prompts(8, 16384), [](Problem& p) { p.left = p.right = 512; })},
      {"sinks", changed(prompts(8, 16384), with_sinks)},
      {"a step over pages", step(64, 4096)},
      {"that with a window and sinks", changed(changed(step(64, 4096), with_window), with_sinks)},
      {"a short chunk over pages", step(1, 128)},
      {"that beside decodes", step(200, 327)},
      {"a short chunk over a dense cache", Call{.queries = 64, .keys = 32768}.problem()},
      {"over packed keys",
       changed(prompts(1, 32768), [](Problem& p) { p.queries.capacity = 128; })},
      {"dense with sinks", changed(Call{}.problem(), with_sinks)},
      {"dense with a window", changed(Call{}.problem(), with_window)},
      {"left padding", changed(Call{}.problem(), [](Problem& p) { p.kv_starts = kGiven; })},
  };
  for (const auto& [kind, problem] : calls)
    EXPECT_EQ(chosen(problem).name == std::string("cudnn"), GetParam().architecture == 100) << kind;
}

TEST_P(Cudnn, ANewBatchBuildsNoPlan) {
  if (GetParam().architecture != 100) return;
  launch(prompts(3, 1000));
  launch(step(1, 128));
  const size_t built = cuda::cudnn::plans_built;
  for (const int32_t batch : {1, 5, 200}) {
    for (const int64_t tokens : {256, 777, 6000}) {
      launch(prompts(batch, tokens));
      launch(step(batch, tokens));
    }
  }
  EXPECT_EQ(cuda::cudnn::plans_built.load(), built);
}

TEST_P(Cudnn, AStepsDecodesAndWhatIsLeftOverGoToOurKernels) {
  if (GetParam().architecture != 100) return;
  launch(step(64, 4096));
  auto next = launches().begin();
  for (const char* name : {"set_up", "copy_pages", "finish_rows", "prefill", "decode"}) {
    next = std::find_if(next, launches().end(), [name](const RecordedLaunch& each) {
      return each.kernel.find(name) != std::string::npos;
    });
    ASSERT_NE(next, launches().end()) << name;
  }
}

INSTANTIATE_TEST_SUITE_P(Chips, Cudnn, testing::ValuesIn(kChips), OnEachChip::name);

}  // namespace
}  // namespace rapt::chips
