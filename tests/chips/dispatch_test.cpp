// Which kernel each kind of call gets on each chip.
#include "../cpp/made_up_feature.hpp"
#include "api/dispatch/kernel_table.hpp"
#include "chips.hpp"
#include "stand_ins.hpp"

namespace rapt::chips {
namespace {

struct Expected {
  const char* kind;
  Call call;
  const char* on_hopper;
  const char* elsewhere;
  bool cudnn_on_sm100 = false;
};

constexpr const char* kDecode = "sm80_decode";
constexpr const char* kHopper = "sm90_prefill";
constexpr const char* kLatent = "sm90_latent";
constexpr const char* kMmaLatent = "sm80_latent";
constexpr const char* kPrefill = "sm80_prefill";
constexpr const char* kFloat32 = "sm80_float32";
constexpr const char* kGeneral = "cuda_general";
constexpr const char* kRepackedHopper = "repack+sm90_prefill";
constexpr const char* kRepackedPrefill = "repack+sm80_prefill";
constexpr const char* kHopperShort = "sm90_short";
constexpr const char* kShort = "sm80_short";
constexpr const char* kStep = "mixed_step";
constexpr bool kCudnn = true;

constexpr Call kMxPrefill{.q = kMx, .v = kMxTokens, .dim = 192};

const std::vector<Expected> kExpected{
    {"long prefill", {}, kHopper, kPrefill, kCudnn},
    {"long prefill, 192/128", {.dim = 192}, kHopper, kPrefill, kCudnn},
    {"long prefill, float16, 256", {.q = kF16, .dim = 256}, kHopper, kPrefill, kCudnn},
    {"short prefill", {.queries = 512, .keys = 512}, kHopper, kPrefill},
    {"short sequences", {.queries = 50, .keys = 50, .dim = 64, .batch = 99}, kHopperShort, kShort},
    {"short, head size 100", {.queries = 50, .keys = 50, .dim = 100, .batch = 99}, kShort, kShort},
    {"short, head size 256", {.queries = 30, .keys = 30, .dim = 256, .batch = 99}, kShort, kShort},
    {"one step of keys", {.queries = 128, .keys = 128, .batch = 99}, kHopperShort, kPrefill},
    {"few rows over few keys",
     {.queries = 2, .keys = 50, .softcap = 30, .batch = 99},
     kShort,
     kShort},
    {"a small decode over few keys", {.queries = 1, .keys = 50, .softcap = 30}, kDecode, kDecode},
    {"invariant short sequences",
     {.queries = 50, .keys = 50, .batch_invariant = true},
     kHopper,
     kPrefill},
    {"softcap", {.softcap = 30}, kHopper, kPrefill},
    {"paged prefill", {.paged = true}, kRepackedHopper, kPrefill, kCudnn},
    {"split chunk", {.queries = 128, .num_splits = 8}, kHopper, kPrefill},
    {"decode", {.queries = 1}, kDecode, kDecode},
    {"decode, 192/128", {.queries = 1, .dim = 192}, kDecode, kDecode},
    {"paged decode", {.queries = 1, .paged = true}, kDecode, kDecode},
    {"split decode", {.queries = 1, .num_splits = 8}, kDecode, kDecode},
    {"four queries", {.queries = 4}, kDecode, kDecode},
    {"invariant decode", {.queries = 1, .batch_invariant = true}, kDecode, kDecode},
    {"invariant chunk", {.queries = 5, .batch_invariant = true}, kHopper, kPrefill},
    {"decode, head size 100", {.queries = 1, .dim = 100}, kDecode, kDecode},
    {"FP8 prefill", {.q = kFp8}, kHopper, kPrefill},
    {"FP8 prefill, 192/128", {.q = kFp8, .dim = 192}, kHopper, kPrefill},
    {"FP8 prefill, e5m2", {.q = kFp8E5m2}, kRepackedHopper, kPrefill},
    {"FP8 paged prefill", {.q = kFp8, .paged = true}, kRepackedHopper, kPrefill},
    {"MXFP8 prefill, 192/128", kMxPrefill, kRepackedHopper, kRepackedPrefill},
    {"MXFP8 prefill, v along Dv", {.q = kMx, .dim = 192}, kRepackedHopper, kRepackedPrefill},
    {"MXFP8 split chunk", {.queries = 128, .q = kMx, .num_splits = 8}, kHopper, kPrefill},
    {"prefill over an FP8 cache", {.k = kFp8}, kRepackedHopper, kPrefill},
    {"FP8 decode", {.queries = 1, .q = kFp8}, kDecode, kDecode},
    {"MXFP8 decode, 192/128",
     {.queries = 1, .q = kMx, .v = kMxTokens, .dim = 192},
     kDecode,
     kDecode},
    {"decode over an FP8 cache", {.queries = 1, .k = kFp8}, kDecode, kDecode},
    {"decode over MXFP8 pages", {.queries = 1, .k = kMx, .paged = true}, kDecode, kDecode},
    {"decode with a scale for each row", {.queries = 1, .k = kFp8Blocks}, kDecode, kDecode},
    {"float32 over an FP8 cache",
     {.q = kF32, .k = kFp8},
     "repack+sm90_float32",
     "repack+sm80_float32"},
    {"float32", {.q = kF32}, "sm90_float32", kFloat32},
    {"float32 decode", {.queries = 1, .q = kF32}, kFloat32, kFloat32},
    {"float32, head size 576", {.q = kF32, .dim = 576}, kFloat32, kFloat32},
    {"float64", {.q = kF64}, kGeneral, kGeneral},
    {"head size 512", {.dim = 512}, kLatent, kMmaLatent},
    {"paged decode, head size 576", {.queries = 1, .dim = 576, .paged = true}, kLatent, kMmaLatent},
    {"qv", {.queries = 1, .dim = 64, .v_dim = 512, .qv = true}, kLatent, kMmaLatent},
    {"FP8 records",
     {.queries = 1, .v = kFp8Blocks, .dim = 64, .v_dim = 512, .qv = true},
     kLatent,
     "repack+sm80_float32"},
    {"lists of keys", {.index_block = 1}, kLatent, kMmaLatent},
    {"lists of blocks", {.index_block = 128}, kHopper, kMmaLatent},
    {"lists of small blocks", {.index_block = 64}, kLatent, kMmaLatent},
    {"key ranges", {.key_ranges = true}, kHopper, kPrefill},
    {"decode with key ranges", {.queries = 1, .key_ranges = true}, kHopper, kPrefill},
    {"head size 100", {.dim = 100}, kRepackedHopper, kRepackedPrefill},
    {"packed decodes", {.queries = 256, .paged = true, .batch = 256, .packed = true}, kStep, kStep},
    {"a few packed decodes",
     {.queries = 8, .paged = true, .batch = 8, .packed = true},
     kDecode,
     kDecode},
    {"a chunk beside decodes",
     {.queries = 256, .paged = true, .batch = 64, .packed = true},
     kHopper,
     kStep,
     kCudnn},
    {"an FP8 chunk beside decodes",
     {.queries = 256, .q = kFp8, .paged = true, .batch = 64, .packed = true},
     kHopper,
     kStep},
    {"a step over a large FP8 cache",
     {.queries = 256, .k = kFp8, .paged = true, .batch = 64, .packed = true},
     kStep,
     kStep},
    {"a step over a small FP8 cache",
     {.queries = 256, .keys = 1024, .k = kFp8, .paged = true, .batch = 64, .packed = true},
     kHopper,
     kStep},
    {"an invariant step",
     {.queries = 256, .paged = true, .batch_invariant = true, .batch = 64, .packed = true},
     kStep,
     kStep},
    {"head size 648", {.dim = 648}, kGeneral, kGeneral},
};

class Dispatch : public OnEachChip {
 protected:
  void SetUp() override {
    OnEachChip::SetUp();
    cudnn() = {nullptr, 92600, ""};
  }

  static std::string chosen(const Call& call, const char* forced = nullptr,
                            const api::Preference& preference = {}) {
    try {
      return api::choose_kernel(call.problem(), GetParam().device(), forced, nullptr, preference)
          .name;
    } catch (const core::Error& error) {
      return error.what();
    }
  }

  static int32_t chip() { return GetParam().architecture; }
  static const char* own(const Expected& each) {
    return chip() == 90 ? each.on_hopper : each.elsewhere;
  }
};

TEST_P(Dispatch, EachCallGetsItsKernel) {
  for (const Expected& each : kExpected)
    EXPECT_EQ(chosen(each.call), chip() == 100 && each.cudnn_on_sm100 ? "cudnn" : own(each))
        << each.kind;
}

TEST_P(Dispatch, WithoutCudnnEachCallGetsOurOwn) {
  for (const Expected& each : kExpected)
    EXPECT_EQ(chosen(each.call, nullptr, {.forbidden = &api::kernel_named("cudnn")}), own(each))
        << each.kind;
  cudnn().fault = "not installed";
  for (const Expected& each : kExpected) EXPECT_EQ(chosen(each.call), own(each)) << each.kind;
}

TEST_P(Dispatch, CudnnLeadsOnSm100AndOtherwiseComesJustBeforeTheGeneralKernel) {
  const auto order = api::dispatch_order(GetParam().device());
  EXPECT_STREQ((chip() == 100 ? order.front() : order.end()[-2])->name, "cudnn");
}

TEST_P(Dispatch, APreferredCudnnTakes8BitPrefillsOnSm100) {
  if (chip() != 100) return;
  for (const Call& call : {Call{.q = kFp8}, kMxPrefill})
    EXPECT_EQ(chosen(call, nullptr, {{&api::kernel_named("cudnn")}}), "cudnn");
}

TEST_P(Dispatch, APreferredKernelTakesWhatItCanImplement) {
  const api::Preference preference{
      {&api::kernel_named("sm120_prefill"), &api::kernel_named("sm80_prefill")}};
  EXPECT_EQ(chosen(kMxPrefill, nullptr, preference),
            chip() == 120 || chip() == 90 ? "sm120_prefill" : kPrefill);
  EXPECT_EQ(chosen({.queries = 1}, nullptr, preference), kPrefill);
  EXPECT_EQ(chosen({.q = kF64}, nullptr, preference), kGeneral);
}

TEST_P(Dispatch, ScalesOfQvWithANegativeStrideAreRepacked) {
  core::Problem problem = Call{.q = kMx, .dim = 64, .v_dim = 512, .qv = true}.problem();
  const auto kernel = [&] {
    return api::choose_kernel(problem, GetParam().device(), nullptr, nullptr, {}).name;
  };
  problem.qv.scales.dim_stride = -1;
  EXPECT_EQ(kernel(), std::string("repack+") + (chip() == 90 ? kLatent : kMmaLatent));
}

TEST_P(Dispatch, DecodeAndTheHopperPrefillWriteAnFp8Out) {
  const auto writes = [&](const Call& call) {
    core::Problem problem = call.problem();
    const core::Kernel& kernel = api::choose_kernel(problem, GetParam().device(), nullptr);
    problem.out.element = core::Element::e4m3;
    problem.out.scaling = core::Scaling::per_head;
    return bool{kernel.supports(problem, GetParam().device())};
  };
  EXPECT_EQ(writes({.queries = 1, .paged = true}), GetParam().code() >= 89);
  EXPECT_EQ(writes({.queries = 256, .paged = true, .batch = 256, .packed = true}), chip() == 90);
  EXPECT_EQ(writes({.softcap = 30}), chip() == 90);
  EXPECT_EQ(writes({.k = kFp8}), chip() == 90);
  EXPECT_FALSE(writes({.dim = 100}));
}

TEST_P(Dispatch, EveryKernelAndFastPathDeclinesAMadeUpFeature) {
  for (const Expected& each : kExpected)
    expect_made_up_feature_declined(each.call.problem(), GetParam().device());
}

TEST_P(Dispatch, TheBlockScaledKernelRunsOnlyWhenAskedFor) {
  EXPECT_NE(chosen(kMxPrefill), "sm120_prefill");
  const std::string forced = chosen(kMxPrefill, "sm120_prefill");
  if (chip() == 120 || chip() == 90) {
    EXPECT_EQ(forced, "sm120_prefill");
    EXPECT_PRED_FORMAT2(testing::IsSubstring, "does not serve FP8",
                        chosen({.q = kFp8}, "sm120_prefill"));
  } else {
    EXPECT_PRED_FORMAT2(testing::IsSubstring, "no code of it for this GPU", forced);
  }
}

TEST_P(Dispatch, TheBlockScaledKernelRunsOnAllOfItsFamily) {
  if (chip() != 120) return;
  const core::Device sm121 = Chip{121, 48, 100}.device();
  EXPECT_STREQ(api::choose_kernel(kMxPrefill.problem(), sm121, "sm120_prefill").name,
               "sm120_prefill");
}

TEST_P(Dispatch, CudnnTakes8BitsOnlyWhereItRunsThem) {
  EXPECT_EQ(chosen({.q = kFp8}, "cudnn") == "cudnn", chip() == 90 || chip() == 100);
  EXPECT_EQ(chosen(kMxPrefill, "cudnn") == "cudnn", chip() == 100);
  cudnn().version = 91900;
  EXPECT_NE(chosen(kMxPrefill), "cudnn");
}

INSTANTIATE_TEST_SUITE_P(Chips, Dispatch, testing::ValuesIn(kChips), OnEachChip::name);

}  // namespace
}  // namespace rapt::chips
