// Whether each kernel, as it is compiled and launched, fits each chip.
#include <set>

#include "api/dispatch/kernel_table.hpp"
#include "chips.hpp"
#include "compiled_code.hpp"
#include "stand_ins.hpp"

namespace rapt::chips {
namespace {

std::vector<Call> calls_of_every_variant() {
  const std::vector<std::array<Format, 3>> formats{{kBf16, kBf16, kBf16},
                                                   {kF16, kF16, kF16},
                                                   {kF32, kF32, kF32},
                                                   {kF64, kF64, kF64},
                                                   {kBf16, kFp8, kFp8},
                                                   {kF16, kFp8, kFp8},
                                                   {kFp8, kFp8, kFp8},
                                                   {kF64, kFp8, kFp8},
                                                   {kBf16, kMx, kMx},
                                                   {kF16, kMx, kMx},
                                                   {kMx, kMx, kMxTokens},
                                                   {kMx, kMx, kMx},
                                                   {kFp8E5m2, kFp8E5m2, kFp8E5m2}};
  std::vector<Call> calls;
  for (const auto& [q, k, v] : formats)
    for (const int32_t dim : {32, 36, 64, 96, 100, 128, 192, 256, 512, 1024})
      for (const int64_t queries : {1, 16, 300})
        for (const double softcap : {0, 30})
          for (const int32_t splits : {0, 4})
            calls.push_back({.queries = queries,
                             .q = q,
                             .k = k,
                             .v = v,
                             .dim = dim,
                             .softcap = softcap,
                             .num_splits = splits});
  // Decode's one-range kernel has a CTA size for few sequences, for some, and for very many. Its
  // plain kernel takes no pages, and has a variant for more than 8 rows.
  for (const Format type : {kBf16, kF16, kFp8, kMx})
    for (const int32_t dim : {64, 128})
      for (int32_t batch = 1; batch < 4096; batch *= 2)
        for (const int64_t keys : {16, 250, 1000, 8000, 100000})
          for (const auto& [queries, paged] : {std::pair{1, true}, {1, false}, {4, false}})
            calls.push_back({.queries = queries,
                             .keys = keys,
                             .q = type,
                             .dim = dim,
                             .paged = paged,
                             .batch = batch});
  // Keys that lie too far apart for the byte main loop.
  for (const int32_t dim : {64, 128})
    calls.push_back({.queries = 1, .keys = 1 << 28, .q = kFp8, .dim = dim});
  // float32's direct main loop has variants for 8 rows, and for short prompts.
  for (const int32_t dim : {32, 64, 128, 256}) {
    calls.push_back({.queries = 2, .q = kF32, .dim = dim, .batch = 64});
    calls.push_back({.queries = 8, .keys = 8, .q = kF32, .dim = dim});
  }
  return calls;
}

// Hopper's own kernel is left to the tests that run it, and cuDNN's to cuDNN.
std::vector<RecordedLaunch> launch_everything(const core::Device& device) {
  launches().clear();
  for (const core::Kernel& kernel : api::kernel_table()) {
    const std::string name = kernel.name;
    if (kernel.device != device.kind || name.starts_with("sm90_") || name == "cudnn" ||
        !kernel.runs_on(device))
      continue;
    for (const Call& call : calls_of_every_variant()) {
      const core::Problem problem = call.problem();
      if (kernel.supports(problem, device)) kernel.launch(problem, {device, nullptr, nullptr, {}});
    }
  }
  return launches();
}

bool is_tuned(const Resources& kernel) {
  if (kernel.source.find("/float32/") != std::string::npos) return false;
  return kernel.source.find("/sm80/") != std::string::npos ||
         kernel.source.find("/sm100/prefill/") != std::string::npos ||
         kernel.source.find("/sm120/") != std::string::npos;
}

bool may_spill(const Resources& kernel) {
  return !is_tuned(kernel) && kernel.source.find("/float32/direct") == std::string::npos;
}

using Limits = OnEachChip;

TEST_P(Limits, EveryLaunchFits) {
  const Chip& chip = GetParam();
  const auto compiled = resources_on(chip.code());
  std::set<std::string> launched;
  for (const RecordedLaunch& launch : launch_everything(chip.device())) {
    if (!launched.insert(launch.kernel).second) continue;
    SCOPED_TRACE(launch.kernel);
    ASSERT_TRUE(compiled.contains(launch.kernel));
    const Resources& kernel = compiled.at(launch.kernel);
    EXPECT_LE(kernel.static_shared_bytes + launch.shared_bytes, chip.block_shared_bytes());
    EXPECT_GT(kernel.registers, 0);
    EXPECT_LE(core::round_up(kernel.registers, 8) * launch.threads, kRegistersPerBlock);
    EXPECT_EQ(may_spill(kernel) ? 0 : kernel.spilled_bytes, 0);
  }
  EXPECT_GT(launched.size(), 40U);
  for (const auto& [name, kernel] : compiled)
    EXPECT_TRUE(launched.contains(name) || !is_tuned(kernel)) << "no call reaches " << name;
}

INSTANTIATE_TEST_SUITE_P(Chips, Limits, testing::ValuesIn(kChips), OnEachChip::name);

TEST(BlockScaled, EveryKernelOfTheSm120BuildHasTheInstructionAndNoEmulation) {
  if (kChips.back().code() != 120) GTEST_SKIP() << "this build is for " RAPT_ARCHITECTURES;
  std::string object;
  for (const std::filesystem::path& path : kernel_objects())
    if (path.string().ends_with("sm120/prefill/entry.cu.o")) object = read_file(path);
  const std::vector<std::string> modules = pieces_after(object, ".target sm_120");
  ASSERT_EQ(modules.size(), 1U);
  const std::string ptx = modules[0].substr(0, modules[0].find('\0'));
  const std::vector<std::string> kernels = pieces_after(ptx, ".entry ");
  EXPECT_EQ(kernels.size(), 8U);
  EXPECT_EQ(ptx.find("block_scaled_product"), std::string::npos);
  for (const std::string& kernel : kernels) {
    const std::vector<std::string> products = pieces_after(kernel, "m16n8k32.row.col.");
    EXPECT_FALSE(products.empty());
    for (const std::string& product : products)
      ASSERT_TRUE(product.starts_with("kind::mxf8f6f4.block_scale.scale_vec::1X.f32."));
  }
}

}  // namespace
}  // namespace rapt::chips
