// Every set of routines against float64.
#include <gtest/gtest.h>

#include <array>
#include <cstdlib>
#include <string>
#include <string_view>

#include "cpu/backend.hpp"
#include "cpu/launch.hpp"
#include "cpu/schedule/remainder.hpp"
#include "cpu_reference.hpp"

namespace rapt::testing {

extern const cpu::Routines kWideFloat;
extern const cpu::Routines kWidePairs;

namespace {

using cpu::Phase;

struct Subject {
  const char* name;
  cpu::Routines routines;
  std::vector<Element> elements;
  std::string_view kernel = "cpu_portable_prefill";  // runs on the same machines
};

void PrintTo(const Subject& subject, std::ostream* stream) { *stream << subject.name; }

[[maybe_unused]] cpu::Routines as_on_zen5(cpu::Routines routines) {
  routines.reading = cpu::kZen5Reading;
  return routines;
}

std::vector<Subject> subjects() {
  const std::vector narrow{Element::f32, Element::f16, Element::bf16};
  return {
    {"PortableFloat", cpu::kPortableFloat, narrow},
        {"PortableDouble", cpu::kPortableDouble, {Element::f64}},
#if defined(__aarch64__)
        {"NeonFloat", cpu::kNeonFloat, narrow, "cpu_neon_prefill"},
        {"NeonDouble", cpu::kNeonDouble, {Element::f64}, "cpu_neon_prefill"},
#elif defined(__x86_64__)
        {"WideFloat", kWideFloat, narrow}, {"WidePairs", kWidePairs, {Element::bf16}},
        {"WideFloatAsOnZen5", as_on_zen5(kWideFloat), narrow},
        {"Avx2Float", cpu::kAvx2Float, narrow, "cpu_avx2_prefill"},
        {"Avx2Double", cpu::kAvx2Double, {Element::f64}, "cpu_avx2_prefill"},
        {"Avx512Float", cpu::kAvx512Float, narrow, "cpu_avx512_prefill"},
        {"Avx512Double", cpu::kAvx512Double, {Element::f64}, "cpu_avx512_prefill"},
        {"Avx512Pairs", cpu::kAvx512Pairs, {Element::bf16}, "cpu_avx512bf16_prefill"},
        {"Avx512FloatAsOnZen5", as_on_zen5(cpu::kAvx512Float), narrow, "cpu_avx512_prefill"},
        {"Avx512PairsAsOnZen5",
         as_on_zen5(cpu::kAvx512Pairs),
         {Element::bf16},
         "cpu_avx512bf16_prefill"},
#endif
  };
}

// A host that claims any number of threads, and runs their tasks one after another.
core::HostThreads pretend_threads(int32_t threads) {
  const auto run = [](void*, void (*task)(void*, size_t), void* argument, size_t count) {
    while (count > 0) task(argument, --count);
  };
  return {run, nullptr, threads};
}

// An emulator is too slow for them all, so RAPT_TEST_SEED_LIMIT can cap the count.
std::vector<uint32_t> seeds(uint32_t first, size_t count) {
  const char* limit = std::getenv("RAPT_TEST_SEED_LIMIT");
  std::vector<uint32_t> some(limit != nullptr ? std::min<size_t>(count, std::stoul(limit)) : count);
  std::iota(some.begin(), some.end(), first);
  return some;
}

double bound_of(Element element) {
  switch (element) {
    case Element::f64: return 1e-12;
    case Element::f32: return 1e-5;
    case Element::f16: return 1e-3;
    default: return 5e-3;
  }
}

void expect_right(const Case& test) {
  const Element element = test.problem.q.element;
  double error = 0;
  double norm = 0;
  for (int32_t index = 0; index < test.problem.batch; ++index) {
    const Result actual = test.actual(index);
    const Result expected = reference(test, index);
    for (size_t at = 0; at < expected.out.size(); ++at) {
      error += std::pow(actual.out[at] - expected.out[at], 2);
      norm += std::pow(expected.out[at], 2);
    }
    const double lse_bound = bound_of(element == Element::f64 ? element : Element::f32);
    for (size_t at = 0; at < expected.lse.size(); ++at) {
      if (expected.lse[at] == -kInfinity) {
        ASSERT_EQ(actual.lse[at], -kInfinity);
      } else {
        ASSERT_NEAR(actual.lse[at], expected.lse[at], lse_bound * (1 + std::abs(expected.lse[at])));
      }
    }
  }
  ASSERT_LE(std::sqrt(error), bound_of(element) * std::sqrt(norm));
}

class CpuRoutines : public ::testing::TestWithParam<Subject> {
 protected:
  void SetUp() override {
    for (const core::Kernel& kernel : cpu::kernels())
      if (kernel.name == GetParam().kernel && kernel.runs_on({})) return;
    GTEST_SKIP() << "this CPU cannot run " << GetParam().kernel;
  }

  static Element element_for(uint32_t seed) {
    return GetParam().elements[seed % GetParam().elements.size()];
  }

  static void run(const Case& test, Phase phase, const core::HostThreads& host = {}) {
    if (test.problem.queries.capacity > 0)
      cpu::launch(test.problem, GetParam().routines, phase, host);
  }

  // As dispatch would.
  static Phase phase_for(const Case& test) {
    return cpu::suits_decode(test.problem, GetParam().routines) ? Phase::decode : Phase::prefill;
  }
};

TEST_P(CpuRoutines, RandomCrossesAgreeWithFloat64) {
  for (const uint32_t seed : seeds(0, 500)) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    const Case test(random_shape(seed, element_for(seed)));
    run(test, seed % 2 == 0 ? Phase::prefill : Phase::decode,
        seed % 5 < 2 ? pretend_threads(64) : core::HostThreads{});
    ASSERT_NO_FATAL_FAILURE(expect_right(test));
  }
}

TEST_P(CpuRoutines, LatentAndSparseCrossesAgreeWithFloat64) {
  for (const uint32_t seed : seeds(6000, 200)) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    const Case test(random_sparse_shape(seed, element_for(seed)));
    run(test, seed % 2 == 0 ? Phase::prefill : Phase::decode,
        seed % 5 < 2 ? pretend_threads(64) : core::HostThreads{});
    ASSERT_NO_FATAL_FAILURE(expect_right(test));
  }
}

TEST_P(CpuRoutines, EightBitCachesAgreeWithFloat64) {
  if (GetParam().elements[0] != Element::f32) GTEST_SKIP() << "it has no vector code for them";
  for (const uint32_t seed : seeds(2000, 144)) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    Shape shape = random_shape(seed, element_for(seed / 48));
    const Element element = seed / 24 % 2 == 0 ? Element::e4m3 : Element::e5m2;
    shape.k_coding = {element, static_cast<Scaling>(seed / 2 % 3)};
    shape.v_coding = {element, static_cast<Scaling>(seed / 6 % 4)};
    const Case test(shape);
    run(test, seed % 2 == 0 ? Phase::prefill : Phase::decode);
    ASSERT_NO_FATAL_FAILURE(expect_right(test));
  }
}

TEST_P(CpuRoutines, DecodeOfFewRowsOverBlockScalesAgreesWithFloat64) {
  if (GetParam().elements[0] != Element::f32) GTEST_SKIP() << "it has no vector code for them";
  for (const uint32_t seed : seeds(9000, 84)) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    Shape shape = random_sparse_shape(seed, element_for(seed / 6));
    shape.group = static_cast<int32_t>(1 + seed % 6);
    shape.qk_dim = static_cast<int32_t>(32 * (1 + seed % 7));
    shape.v_dim = shape.v_inside_k ? 32 : static_cast<int32_t>(32 * (1 + seed % 5));
    shape.scale = 0.05;
    shape.dim_stride = 1;
    shape.sequences = {{1, static_cast<int32_t>(1 + seed * 397 % 1200), 0, seed}, {2, 45, 3, 1}};
    shape.k_coding =
        shape.v_coding = {seed % 4 == 0 ? Element::e5m2 : Element::e4m3, Scaling::blocks_of_dims};
    const Case test(shape);
    run(test, Phase::decode);
    ASSERT_NO_FATAL_FAILURE(expect_right(test));
  }
}

TEST_P(CpuRoutines, EveryEightBitPatternIsDequantizedExactly) {
  if (GetParam().elements[0] != Element::f32) GTEST_SKIP() << "it has no vector code for them";
  for (const Element element : {Element::e4m3, Element::e5m2}) {
    for (const Phase phase : {Phase::prefill, Phase::decode}) {
      const Case test(
          {.v_dim = 256, .sequences = {{1, 1}}, .v_coding = {element, Scaling::per_head}});
      std::iota(static_cast<uint8_t*>(test.problem.v.data),
                static_cast<uint8_t*>(test.problem.v.data) + 256, 0);
      *static_cast<float*>(test.problem.v.scales.data) = 0.5;
      run(test, phase);
      const std::vector<double> out = test.actual(0).out;
      for (int bits = 0; bits < 256; ++bits) {
        const double value = float8_value(bits, element) / 2;
        ASSERT_TRUE(std::isfinite(value) ? out[bits] == value : !std::isfinite(out[bits])) << bits;
      }
    }
  }
}

TEST_P(CpuRoutines, SeveralBlocksOfEveryLayoutAgreeWithFloat64) {
  for (const uint32_t seed : seeds(3000, 24)) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    Shape shape = random_shape(seed, element_for(seed));
    shape.group = std::min(shape.group, 7);
    shape.qk_dim = shape.v_dim = 32;
    shape.sequences = {{2, 1000 + static_cast<int32_t>(seed * 397 % 2300), 0, seed}};
    shape.bottom_right = true;
    const Case test(shape);
    run(test, Phase::decode, pretend_threads(static_cast<int32_t>(1 + seed % 2)));
    ASSERT_NO_FATAL_FAILURE(expect_right(test));
  }
}

TEST_P(CpuRoutines, DecodeOfEverySmallHeadAgreesWithFloat64) {
  for (const uint32_t seed : seeds(7000, 108)) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    Shape shape = random_shape(seed, element_for(seed / 18));
    shape.group = std::min(shape.group, 5);
    shape.qk_dim = static_cast<int32_t>(1 + seed % 18);
    shape.v_dim = static_cast<int32_t>(1 + seed * 7 / 3 % 18);
    shape.scale = 0.4;
    shape.sequences = {{2, 30 + static_cast<int32_t>(seed * 397 % 1200), 0, seed}, {1, 45, 3, 1}};
    const Case test(shape);
    run(test, Phase::decode);
    ASSERT_NO_FATAL_FAILURE(expect_right(test));
  }
}

TEST_P(CpuRoutines, BatchesOfTinySequencesAgreeWithFloat64) {
  for (const uint32_t seed : seeds(8000, 120)) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    Shape shape = random_shape(seed, element_for(seed / 4));
    shape.group = static_cast<int32_t>(1 + seed % 3);
    shape.softcap = shape.num_splits = 0;
    shape.alibi = shape.batch_invariant = false;
    const uint32_t queries = 1 + seed % 2;
    const uint32_t keys = cpu::kTinyKeys / queries / shape.group;
    std::mt19937 random(seed);
    shape.sequences = {{static_cast<int32_t>(queries), static_cast<int32_t>(keys), 0, seed}};
    // Enough that a thread takes several at once, in the storage that the test builds quickest.
    const bool many = seed % 40 == 0;
    if (many) shape.masking = Masking::none;
    if (many) shape.queries = shape.keys = Storage::dense;
    for (uint32_t count = many ? 300 : 4; count > 0; --count)
      shape.sequences.push_back({static_cast<int32_t>(random() % (queries + 1)),
                                 static_cast<int32_t>(random() % (keys + 1)), 0, count});
    const Case test(shape);
    ASSERT_TRUE(cpu::make_plan(test.problem, GetParam().routines, Phase::decode, 2).job.is_tiny);
    run(test, Phase::decode, pretend_threads(static_cast<int32_t>(1 + seed % 5)));
    ASSERT_NO_FATAL_FAILURE(expect_right(test));
  }
}

TEST_P(CpuRoutines, RowsPastTheLastWholeVectorAgreeWithFloat64) {
  const int32_t lanes = GetParam().routines.lanes;
  int with_remainder = 0;
  for (const uint32_t seed : seeds(4000, 72)) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    Shape shape = random_shape(seed, element_for(seed / 3));
    shape.group = static_cast<int32_t>(1 + seed % 3);
    const auto queries = static_cast<int32_t>(lanes * (3 + seed / 6 % 2) + 1 + seed / 12 % 3);
    shape.sequences = {{queries, 290, 0, seed}, {queries - 2 * lanes, 70, 3, seed + 1}};
    const Case test(shape);
    const cpu::Plan plan = cpu::make_plan(test.problem, GetParam().routines, Phase::prefill, 1);
    with_remainder += cpu::remainder_queries(plan.job, lanes, queries, 290) > 0 ? 1 : 0;
    run(test, Phase::prefill, pretend_threads(static_cast<int32_t>(1 + seed % 2 * 4)));
    ASSERT_NO_FATAL_FAILURE(expect_right(test));
  }
  EXPECT_TRUE(with_remainder > 0 || lanes < 4);  // narrower vectors waste too little
}

// Forced on so few rows, prefill hands none to the decode code.
TEST_P(CpuRoutines, EveryFillOfALastVectorAgreesWithFloat64) {
  const int32_t lanes = GetParam().routines.lanes;
  for (int32_t rows = 1; rows <= 3 * lanes; ++rows) {
    SCOPED_TRACE(std::to_string(rows) + " rows");
    const auto seed = static_cast<uint32_t>(4500 + rows);
    Shape shape = random_shape(seed, element_for(seed));
    shape.group = rows;
    shape.sequences = {{1, 141, 0, seed}};
    const Case test(shape);
    run(test, Phase::prefill, pretend_threads(1));
    ASSERT_NO_FATAL_FAILURE(expect_right(test));
  }
}

TEST_P(CpuRoutines, WorkTilesCutIntoPiecesAgreeWithFloat64) {
  int with_cuts = 0;
  for (const uint32_t seed : seeds(5000, 12)) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    Shape shape = random_shape(seed, element_for(seed));
    shape.kv_heads = 3;
    shape.group = static_cast<int32_t>(1 + seed % 2);
    shape.qk_dim = shape.v_dim = 32;
    shape.batch_invariant = false;
    shape.sequences = {{static_cast<int32_t>(290 + seed % 47) / shape.group, 260, 0, seed}};
    const Case test(shape);
    const cpu::Plan plan = cpu::make_plan(test.problem, GetParam().routines, Phase::prefill, 2);
    with_cuts += plan.tasks() > plan.totals.work_tiles ? 1 : 0;
    run(test, Phase::prefill, pretend_threads(2));
    ASSERT_NO_FATAL_FAILURE(expect_right(test));
  }
  EXPECT_GT(with_cuts, 0);
}

TEST_P(CpuRoutines, ANanReachesOnlyTheRowsThatSeeIt) {
  for (const Phase phase : {Phase::prefill, Phase::decode}) {
    const Case test(
        {.element = element_for(0), .out = element_for(0), .sequences = {{3, 200}}, .right = 0});
    const core::View& k = test.problem.k;
    core::store_real(k.data, k.element, k.offset(0, 0, 199), std::nan(""));
    run(test, phase);
    const std::vector<double> out = test.actual(0).out;
    for (size_t at = 0; at < out.size(); ++at) ASSERT_EQ(std::isnan(out[at]), at >= 128) << at;
  }
}

// Memory full of NaN, with a guard after it.
class Poisoned {
 public:
  explicit Poisoned(size_t bytes) : lines_(bytes / sizeof(Line) + kGuardLines) { refill(); }
  void refill() { std::memset(lines_.data(), 0xFF, lines_.size() * sizeof(Line)); }
  std::byte* data() { return reinterpret_cast<std::byte*>(lines_.data()); }
  [[nodiscard]] bool guard_is_whole() const {
    return std::all_of(lines_.end() - kGuardLines, lines_.end(), [](const Line& line) {
      return std::ranges::count(line.bytes, 0xFF) == cpu::kCacheLine;
    });
  }

 private:
  static constexpr int kGuardLines = 64;
  struct alignas(cpu::kCacheLine) Line {
    std::array<uint8_t, cpu::kCacheLine> bytes;
  };
  std::vector<Line> lines_;
};

TEST_P(CpuRoutines, ScratchMayHoldAnythingAndIsNotOverrun) {
  const cpu::Routines& routines = GetParam().routines;
  for (const uint32_t seed : seeds(1000, 140)) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    const Case test((seed % 7 < 2 ? random_sparse_shape : random_shape)(seed, element_for(seed)));
    cpu::Plan plan =
        cpu::make_plan(test.problem, routines, seed % 2 == 0 ? Phase::prefill : Phase::decode, 8);
    Poisoned scratch(routines.scratch_bytes(plan.job));
    Poisoned partials(routines.partial_bytes(test.problem) * plan.totals.partials);
    plan.job.partials = partials.data();
    for (int64_t task = 0; task < plan.tasks(); ++task) {
      scratch.refill();
      routines.attend(plan.job, plan.work(task), scratch.data());
      ASSERT_TRUE(scratch.guard_is_whole());
    }
    for (int64_t row = 0; row < plan.totals.split_rows; ++row)
      routines.combine(plan.job, plan.split_row(row));
    ASSERT_TRUE(partials.guard_is_whole());
    ASSERT_NO_FATAL_FAILURE(expect_right(test));
  }
}

TEST_P(CpuRoutines, LargestHeadsAgreeWithFloat64) {
  for (const Phase phase : {Phase::prefill, Phase::decode}) {
    const Case test({.element = element_for(0),
                     .out = element_for(0),
                     .group = 3,
                     .qk_dim = 1024,
                     .v_dim = 1024,
                     .sequences = {{40, 150}},
                     .right = 0,
                     .scale = 0.03});
    run(test, phase);
    expect_right(test);
  }
}

TEST_P(CpuRoutines, LongUnsplitKeysKeepTheirAccuracy) {
  for (const Phase phase : {Phase::prefill, Phase::decode}) {
    const Case test({.element = element_for(0),
                     .out = element_for(0),
                     .qk_dim = 2,
                     .v_dim = 4,
                     .sequences = {{2, 1'000'003}},
                     .scale = 0.7,
                     .num_splits = 1});
    run(test, phase);
    expect_right(test);
  }
}

TEST_P(CpuRoutines, InvariantBitsIgnoreBatchLayoutAndThreads) {
  for (const uint32_t seed : seeds(0, 60)) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    Shape crowded = random_shape(seed, element_for(seed));
    crowded.batch_invariant = true;
    if (seed % 4 == 0)
      crowded.sequences.back() = {1 + static_cast<int32_t>(seed % 7), 2500, 0, seed};
    Shape alone = crowded;
    alone.sequences = {crowded.sequences.back()};
    alone.queries = alone.keys =
        crowded.queries == Storage::dense ? Storage::packed : Storage::dense;
    alone.spare = 5 - crowded.spare;
    alone.dim_stride = 3 - crowded.dim_stride;
    alone.k_tokens_innermost = !crowded.k_tokens_innermost;
    crowded.sequences.insert(crowded.sequences.begin(), {40, 50});

    const Case one(alone);
    const Case many(crowded);
    run(one, phase_for(one), pretend_threads(64));
    run(many, phase_for(many), pretend_threads(1));
    const Result first = one.actual(0, false);
    const Result second = many.actual(many.problem.batch - 1, false);
    ASSERT_EQ(first.out, second.out);
    ASSERT_EQ(first.lse, second.lse);
  }
}

TEST(CpuLaunch, NoMemoryIsAnErrorBeforeAnyTensorIsTouched) {
  core::Problem problem;  // whose tensors are all null
  problem.batch = problem.kv_heads = problem.qk_dim = problem.v_dim = 1;
  problem.queries.capacity = problem.keys.capacity = problem.q_heads = 1 << 25;
  problem.num_splits = 256;
  try {
    cpu::launch(problem, cpu::kPortableFloat, Phase::prefill, {});
    FAIL() << "nothing was thrown";
  } catch (const core::Error& error) {
    EXPECT_EQ(error.fault(), core::Fault::out_of_memory);
  }
}

INSTANTIATE_TEST_SUITE_P(, CpuRoutines, ::testing::ValuesIn(subjects()),
                         ::testing::PrintToStringParamName());

}  // namespace
}  // namespace rapt::testing
