// How evenly a plan shares its work, by counting. No tensor is needed for that.
#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <queue>

#include "cpu/schedule/plan.hpp"

namespace rapt::cpu {
namespace {

struct Batch {
  const char* name;
  int32_t q_heads;
  int32_t kv_heads;
  std::vector<int32_t> queries;
  std::vector<int32_t> keys;
  bool token_major = false;

  [[nodiscard]] core::Problem causal_problem() const {
    core::Problem problem;
    problem.batch = static_cast<int32_t>(queries.size());
    problem.q_heads = q_heads;
    problem.kv_heads = kv_heads;
    problem.qk_dim = problem.v_dim = 128;
    problem.queries = {core::Storage::packed, 1 << 30, {queries.data(), 1}, {}};
    problem.keys = {core::Storage::packed, 1 << 30, {keys.data(), 1}, {}};
    problem.k.head_stride = token_major ? 128 : 1 << 30;
    problem.k.token_stride = token_major ? 128 * kv_heads : 128;
    problem.right = 0;
    return problem;
  }
};

// Only its blocking matters here, and this is AVX2's.
Routines blocking() {
  Routines routines{};
  routines.lanes = 8;
  routines.panel_rows = 24;
  return routines;
}

Plan plan_for(const core::Problem& problem, int threads) {
  return make_plan(problem, blocking(),
                   suits_decode(problem, blocking()) ? Phase::decode : Phase::prefill, threads);
}

// Visible pairs, and a few rows' worth for each key that is read.
int64_t cost_of(const Plan& plan, const core::WorkTile& work) {
  const auto in_part = [&](core::Range keys) -> int64_t {
    return core::Range{std::max(keys.begin, work.key_tiles.begin * kTileKeys),
                       std::min(keys.end, work.key_tiles.end * kTileKeys)}
        .size();
  };
  const int32_t heads = plan.job.tiling.heads;
  int64_t cost = 4 * in_part(work.sequence.seen_by_any(work.queries)) *
                 core::ceil_div(heads, plan.job.problem->group());
  for (int32_t query = work.queries.begin; query < work.queries.end; ++query)
    cost += heads * in_part(work.sequence.seen_by(query));
  return cost;
}

// The share of the threads' time that is spent working, when each takes the next task as it frees.
double efficiency(const Plan& plan, int threads) {
  std::priority_queue<int64_t, std::vector<int64_t>, std::greater<>> free_at;
  for (int worker = 0; worker < plan.workers; ++worker) free_at.push(0);
  int64_t total = 0;
  int64_t end = 0;
  for (int64_t task = 0; task < plan.tasks(); ++task) {
    const int64_t cost = cost_of(plan, plan.work(task));
    const int64_t done = free_at.top() + cost;
    free_at.pop();
    free_at.push(done);
    total += cost;
    end = std::max(end, done);
  }
  return static_cast<double>(total) / static_cast<double>(end * threads);
}

TEST(CpuPlan, KeepsEveryThreadBusy) {
  const std::vector<int32_t> ragged{70, 9000, 300, 31000, 2000, 64, 5000, 800};
  const std::vector<Batch> batches{
      {"a prompt", 32, 8, {1024}, {1024}},
      {"one head", 1, 1, {8192}, {8192}},
      {"three heads", 3, 3, {1500}, {1500}},
      {"a chunk over a long cache", 8, 1, {16}, {65536}},
      {"decode of one KV head", 8, 1, {1}, {65536}},
      {"decode of three KV heads", 9, 3, {1}, {30000}},
      {"decode of seven heads to a KV head", 28, 4, {1}, {30000}},
      {"a prompt with seven heads to a KV head", 14, 2, {1024}, {1024}},
      {"token-major decode", 32, 8, {1}, {16384}, true},
      {"ragged prompts", 8, 2, {33, 4000, 700, 90, 1200}, {33, 4000, 700, 90, 1200}},
      {"ragged decode", 32, 8, std::vector(8, 1), ragged},
      {"ragged token-major decode", 32, 8, std::vector(8, 1), ragged, true},
      {"a chunk among decodes", 8, 2, {1, 200, 1, 1, 1, 1, 1, 1}, ragged},
  };
  for (const Batch& batch : batches) {
    const core::Problem problem = batch.causal_problem();
    for (const int threads : {2, 3, 8, 24, 64})
      EXPECT_GT(efficiency(plan_for(problem, threads), threads), 0.8)
          << batch.name << " on " << threads << " threads";
  }
}

TEST(CpuPlan, WideVectorsTakeASecondThreadAtTheSameBytesOfAnyType) {
  Routines wide = blocking();
  wide.lanes = 16;
  const auto bytes_for_two_threads = [&](core::Element element) {
    for (int32_t keys = 1;; ++keys) {
      const Batch batch{"decode", 4, 4, {1}, {keys}};
      core::Problem problem = batch.causal_problem();
      problem.k.element = element;
      if (make_plan(problem, wide, Phase::decode, 2).workers == 2)
        return static_cast<double>(keys * core::bytes_of(element));
    }
  };
  EXPECT_NEAR(bytes_for_two_threads(core::Element::f32) / bytes_for_two_threads(core::Element::f16),
              1, 0.25);
}

TEST(CpuPlan, AFewQueriesReadEachKvHeadOnce) {
  for (int32_t group = 1; group <= 96; ++group) {
    for (const int32_t queries : {1, std::max(24 / group, 1)}) {
      const Batch batch{"short", 2 * group, 2, {queries}, {4096}};
      const core::Problem problem = batch.causal_problem();
      for (const int threads : {1, 2, 64}) {
        const core::Tiling tiling = plan_for(problem, threads).job.tiling;
        EXPECT_EQ(tiling.heads, group) << threads << " threads";
        EXPECT_GE(tiling.tokens, queries) << group << " heads, " << threads << " threads";
      }
    }
  }
}

TEST(CpuPlan, TwoThreadsShareATokenMajorCacheByItsKeys) {
  for (const int32_t keys : {256, 500, 1000}) {
    const Batch batch{"token-major", 32, 8, {1}, {keys}, true};
    const core::Problem problem = batch.causal_problem();
    const Plan plan = plan_for(problem, 2);
    EXPECT_EQ(plan.job.tiling.heads, 32) << keys << " keys";
    EXPECT_GT(efficiency(plan, 2), 0.8) << keys << " keys";
  }
}

TEST(CpuPlan, TilesWithAWorkerEachAreEquallyTall) {
  const Batch batch{"six heads", 6, 1, {54}, {170}};
  const core::Problem problem = batch.causal_problem();
  Routines wide{};
  wide.lanes = 16;
  wide.panel_rows = 48;
  const Plan plan = make_plan(problem, wide, Phase::prefill, 2);
  EXPECT_EQ(plan.tasks(), 2);
  EXPECT_LE(plan.job.tile_rows, core::round_up(6 * 54 / 2, wide.lanes));
}

TEST(CpuPlan, AnOddCountOfTilesIsSharedByRowsAndNotByKeys) {
  for (const int32_t queries : {60, 90, 220}) {
    for (const int32_t keys : {queries, 900}) {
      const Batch batch{"three heads", 3, 3, {queries}, {keys}};
      const core::Problem problem = batch.causal_problem();
      const Plan plan = plan_for(problem, 2);
      EXPECT_EQ(plan.totals.partials, 0) << queries << " x " << keys;
      EXPECT_GT(efficiency(plan, 2), 0.85) << queries << " x " << keys;
    }
  }
}

TEST(CpuPlan, AShortPromptSuitsPrefillUnlessItsBitsMustNotDependOnTheBatch) {
  const auto decodes = [](const std::vector<int32_t>& queries, const std::vector<int32_t>& keys,
                          bool batch_invariant) {
    const Batch batch{"few rows", 2, 2, queries, keys};
    core::Problem problem = batch.causal_problem();
    problem.batch_invariant = batch_invariant;
    return suits_decode(problem, blocking());
  };
  EXPECT_FALSE(decodes({16}, {16}, false));
  EXPECT_TRUE(decodes({16}, {16}, true));
  EXPECT_TRUE(decodes({16}, {4096}, false));
  EXPECT_TRUE(decodes({16, 1}, {16, 4096}, false));
}

TEST(CpuPlan, ATinyCallWakesNobody) {
  const Batch batch{"tiny", 8, 2, {1}, {64}};
  const core::Problem problem = batch.causal_problem();
  EXPECT_EQ(plan_for(problem, 64).workers, 1);
}

TEST(CpuPlan, MemoryStaysSmallAndDoesNotOutgrowTheSequence) {
  const auto bytes = [](int32_t heads, int32_t tokens, int threads) {
    const Batch batch{"prompt", heads, heads, {tokens}, {tokens}};
    const core::Problem problem = batch.causal_problem();
    const Plan plan = plan_for(problem, threads);
    return kPortableFloat.scratch_bytes(plan.job) * plan.workers +
           kPortableFloat.partial_bytes(problem) * plan.totals.partials;
  };
  for (const int threads : {2, 16, 64}) {
    for (const int32_t heads : {1, 32}) {
      EXPECT_LT(bytes(heads, 16384, threads), 64'000'000) << heads << " heads, " << threads;
      EXPECT_LE(bytes(heads, 65536, threads), 4 * bytes(heads, 16384, threads));
    }
  }
}

TEST(CpuPlan, ALongPromptKeepsNoPartialResults) {
  const Batch batch{"long", 32, 8, {16384}, {16384}};
  const core::Problem problem = batch.causal_problem();
  EXPECT_EQ(plan_for(problem, 64).totals.partials, 0);
}

}  // namespace
}  // namespace rapt::cpu
