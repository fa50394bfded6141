// Which calls are repacked on each chip, and what that takes.
#include <algorithm>
#include <random>

#include "api/dispatch/kernel_table.hpp"
#include "chips.hpp"
#include "cuda/repack/plan.hpp"
#include "stand_ins.hpp"

namespace rapt::chips {
namespace {

class Repacking : public OnEachChip {
 protected:
  void SetUp() override {
    OnEachChip::SetUp();
    cudnn().fault = "not installed";
  }

  static const core::Kernel& chosen(const core::Problem& problem) {
    return api::choose_kernel(problem, GetParam().device(), nullptr);
  }
};

core::Problem random_prefill(std::mt19937& random) {
  const auto any = [&]<class T>(std::initializer_list<T> choices) {
    return choices.begin()[random() % choices.size()];
  };
  const auto one_in = [&](uint32_t count) { return random() % count == 0; };
  const Format floats = any({kBf16, kF16, kF32});
  const auto format = [&] {
    return any({floats, floats, floats, kFp8, kFp8E5m2, kMx, kFp8Blocks});
  };
  const auto size = [&] { return any({3, 36, 64, 72, 100, 128, 250, 512, 570, 576}); };
  Call call{.queries = any({17, 300, 8192}),
            .keys = any({1, 8192, 1 << 22}),
            .q = format(),
            .k = format(),
            .v = one_in(8) ? kMxTokens : format(),
            .dim = size(),
            .v_dim = size(),
            .kv_lens = one_in(2),
            .paged = one_in(2),
            .softcap = any({0., 30.}),
            .batch_invariant = one_in(4),
            .key_ranges = one_in(4),
            .index_block = any({0, 0, 0, 1, 128})};
  call.qv = call.dim <= 64 && call.v_dim <= 512 && one_in(2);
  core::Problem problem = call.problem();
  if (call.paged) problem.pages.page_size = any({1, 3, 16, 256});
  for (core::Operand* input : {&problem.q, &problem.k, &problem.v}) {
    if (one_in(8)) input->dim_stride = any({0, -1, 2, 8192});
    if (one_in(8)) input->token_stride = any({0, 1, -1024});
    if (input->scaling == core::Scaling::fp8_blocks && one_in(2))
      input->scales.element = core::Element::e8m0;
  }
  return problem;
}

TEST_P(Repacking, NoPrefillUpToHeadSize576IsLeftToTheGeneralKernelButInFloat64) {
  std::mt19937 random;  // NOLINT(cert-msc51-cpp): the same calls each time
  for (int call = 0; call < 3000; ++call)
    ASSERT_STRNE(chosen(random_prefill(random)).name, "cuda_general") << "call " << call;
  EXPECT_STREQ(chosen(Call{.q = kF64, .dim = 100}.problem()).name, "cuda_general");
}

TEST_P(Repacking, TheWorkspaceFollowsNeitherThePoolNorTheTable) {
  const auto workspace = [](int64_t keys, int32_t batch, bool batch_invariant) {
    core::Problem problem =
        Call{.queries = 32, .keys = keys, .dim = 100, .paged = true, .num_splits = 1}.problem();
    problem.batch = batch;
    problem.batch_invariant = batch_invariant;
    problem.pages.pool_pages = static_cast<int32_t>(keys);
    const core::Kernel& kernel = chosen(problem);
    EXPECT_TRUE(std::string_view(kernel.name).starts_with("repack+")) << kernel.name;
    const int64_t q_and_out = 2 * problem.query_capacity() * problem.q_heads * 256;
    return std::pair{kernel.workspace_bytes(problem, GetParam().device()), q_and_out};
  };
  for (const int64_t keys : {1 << 10, 1 << 17, 1 << 30})
    for (const int32_t batch : {1, 256})
      for (const bool batch_invariant : {false, true}) {
        const auto [bytes, q_and_out] = workspace(keys, batch, batch_invariant);
        EXPECT_LE(bytes, cuda::repack::kKeyBudget + q_and_out + (1 << 20)) << keys << " " << batch;
      }
}

TEST_P(Repacking, ItsLaunchesSurroundTheKernels) {
  const core::Device device = GetParam().device();
  const core::Problem problem = Call{.queries = 300, .dim = 100, .paged = true}.problem();
  launches().clear();
  api::choose_kernel(problem, device, "repack+sm80_prefill")
      .launch(problem, {device, nullptr, nullptr, {}});
  const auto place_of = [](const char* name) {
    return std::ranges::find_if(
               launches(),
               [&](auto& each) { return each.kernel.find(name) != std::string::npos; }) -
           launches().begin();
  };
  EXPECT_EQ(place_of("select_sequences"), 0);
  EXPECT_EQ(place_of("repack_rowsILb1"), 1);
  EXPECT_EQ(place_of("repack_rowsILb0"), std::ssize(launches()) - 1);
  EXPECT_LT(place_of("sm80_prefill"), std::ssize(launches()));
  EXPECT_EQ(place_of("cuda_general"), std::ssize(launches()));
}

TEST_P(Repacking, ALargeStepOverAWideTableIsNotTakenForShortSequences) {
  for (const int32_t dim : {36, 100})
    for (const int64_t queries : {4096, 1 << 16}) {
      const Call step{.queries = queries,
                      .keys = 1 << 17,
                      .dim = dim,
                      .paged = true,
                      .batch = 1024,
                      .packed = true};
      EXPECT_TRUE(std::string_view(chosen(step.problem()).name).ends_with("_prefill"))
          << chosen(step.problem()).name;
    }
}

TEST_P(Repacking, HopperRequantizesWideMxfp8Heads) {
  const core::Device device = GetParam().device();
  for (const int32_t dim : {64, 96, 128, 192, 256}) {
    const core::Problem problem = Call{.q = kMx, .v = kMxTokens, .dim = dim}.problem();
    const core::Kernel& kernel = chosen(problem);
    const auto bytes_in_8_bits = static_cast<size_t>(problem.batch * problem.keys.capacity *
                                                     problem.kv_heads * (dim + problem.v_dim));
    EXPECT_TRUE(device.architecture != 90 || std::string_view(kernel.name).starts_with("repack+"));
    if (std::string_view(kernel.name).starts_with("repack+")) {
      EXPECT_EQ(kernel.workspace_bytes(problem, device) < 2 * bytes_in_8_bits,
                device.architecture == 90 && dim > 96)
          << dim;
    }
  }
}

TEST_P(Repacking, RequantizingLaunchesWithRoomForNoKey) {
  const core::Device device = GetParam().device();
  if (device.architecture != 90) GTEST_SKIP() << "only Hopper requantises";
  const core::Problem problem = Call{.queries = 300, .keys = 0, .q = kMx}.problem();
  const core::Kernel& kernel = api::choose_kernel(problem, device, "repack+sm90_prefill");
  launches().clear();
  // The attention itself needs the driver's tensor maps, so only the passes are launched.
  cuda::repack::Goal goal{
      *cuda::repack::formats_for(problem, device, cuda::repack::Conversion::requantized, false),
      {}};
  cuda::repack::Plan(problem, goal, nullptr).pack(0, {device, nullptr, nullptr, {}});
  EXPECT_EQ(launches().size(), 2U);
  EXPECT_GT(kernel.workspace_bytes(problem, device), 0U);
}

TEST_P(Repacking, APreferredKernelReadsInPlace) {
  const api::Preference preference{{&api::kernel_named("cuda_general")}};
  const core::Problem problem = Call{.dim = 100}.problem();
  EXPECT_STREQ(api::choose_kernel(problem, GetParam().device(), nullptr, nullptr, preference).name,
               "cuda_general");
}

INSTANTIATE_TEST_SUITE_P(Chips, Repacking, testing::ValuesIn(kChips), OnEachChip::name);

}  // namespace
}  // namespace rapt::chips
