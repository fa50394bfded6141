// Which calls reach the SM100 prefill, and what its machine code holds.
#include <cstdio>
#include <memory>

#include "api/dispatch/kernel_table.hpp"
#include "chips.hpp"
#include "compiled_code.hpp"

namespace rapt::chips {
namespace {

constexpr const char* kName = "sm100_prefill";

using Sm100Prefill = OnEachChip;

TEST_P(Sm100Prefill, RunsOnlyWhenAskedForAndOnlyOnItsFamily) {
  const core::Device device = GetParam().device();
  const api::Preference preference{{&api::kernel_named(kName)}};
  for (const Call& call :
       {Call{}, Call{.q = kF16, .dim = 64, .paged = true}, Call{.q = kFp8, .num_splits = 4},
        Call{.queries = 128, .packed = true}, Call{.q = kMx, .v = kMxTokens, .dim = 192}}) {
    const auto reaches = [&](const api::Preference& asked) {
      return api::choose_kernel(call.problem(), device, nullptr, nullptr, asked).name ==
             std::string(kName);
    };
    EXPECT_FALSE(reaches({}));
    EXPECT_EQ(reaches(preference), device.architecture == 100);
  }
}

INSTANTIATE_TEST_SUITE_P(Chips, Sm100Prefill, testing::ValuesIn(kChips), OnEachChip::name);

std::string disassemble(const std::filesystem::path& object) {
  const std::string command = "'" RAPT_CUOBJDUMP "' -sass '" + object.string() + "'";
  const std::unique_ptr<FILE, int (*)(FILE*)> pipe(popen(command.c_str(), "r"), pclose);
  std::string text;
  for (int letter = 0; pipe && (letter = fgetc(pipe.get())) != EOF;)
    text.push_back(static_cast<char>(letter));
  return text;
}

TEST(Sm100Code, HoldsTheTensorMemoryInstructions) {
  if (Chip{100, 148, 228}.code() != 100) GTEST_SKIP() << "this build is for " RAPT_ARCHITECTURES;
  EXPECT_TRUE(api::kernel_named(kName).runs_on(Chip{103, 148, 228}.device()));
  std::string sass;
  for (const std::filesystem::path& path : kernel_objects())
    if (path.string().ends_with("sm100/prefill/entry.cu.o")) sass = disassemble(path);
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "code for sm_100", sass.substr(0, 1000));
  const std::vector<std::string> kernels = pieces_after(sass, "Function : ");
  ASSERT_EQ(kernels.size(), 2U);
  for (const std::string& kernel : kernels) {
    const auto has = [&](const char* text) { return kernel.find(text) != std::string::npos; };
    const bool is_scaled = has("ConfigILi1E");
    // tcgen05's ld, st and commit, and TMA.
    for (const char* instruction : {" LDTM.", " STTM.", " UTCBAR ", " UTMALDG."})
      EXPECT_TRUE(has(instruction)) << instruction;
    // QK has its A in shared memory, and PV in tensor memory.
    EXPECT_TRUE(has(is_scaled ? " UTCQMMA gdesc" : " UTCHMMA gdesc"));
    EXPECT_TRUE(has(is_scaled ? " UTCQMMA tmem" : " UTCHMMA tmem"));
    EXPECT_EQ(has(" UTCCP."), is_scaled);
    EXPECT_FALSE(has(" HMMA."));
  }
}

}  // namespace
}  // namespace rapt::chips
