// A row scored key by key, split and finished, against softmax written out.
#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <limits>

#include "core/scores.hpp"
#include "core_problems.hpp"

namespace rapt::core::test {
namespace {

constexpr int32_t kKeys = 12;

void expect_softmax(const Problem& problem, const Sequence& sequence, int32_t query,
                    const std::array<double, kKeys>& biases, Random& random) {
  const RowScorer<double> scorer(problem, sequence, 0, query);
  const double slope = problem.alibi_slopes ? problem.alibi_slopes.at(0, 0) : 0;
  const double sink = problem.sinks ? std::exp(double{problem.sinks.at(0, 0)}) : 0;
  double sum = 0;
  std::array<SoftmaxState<double>, 3> splits{};
  for (int32_t key = 0; key < kKeys; ++key) {
    const double dot = random.between(-30, 30) / 7.0;
    double want = dot * problem.scale;
    if (problem.softcap != 0) want = problem.softcap * std::tanh(want / problem.softcap);
    want += biases.at(key) - slope * static_cast<double>(std::abs(query + sequence.q_offset - key));
    const bool visible = sees(problem, sequence.index, query, key) && biases.at(key) != -INFINITY;
    sum += visible ? std::exp(want) : 0;

    const double score = scorer.score(problem, visible ? dot : NAN, key);
    ASSERT_EQ(score == -INFINITY, !visible);
    SoftmaxState<double>& split = splits.at(random.between(0, 2));
    if (visible) split = split + SoftmaxState<double>{score, 1};
  }
  const SoftmaxState<double> whole = splits[0] + splits[1] + splits[2];
  const RowResult<double> result = finish_row(problem, sequence, 0, query, whole);
  ASSERT_NEAR(result.factor * whole.row_sum, sum == 0 ? 0 : sum / (sum + sink), 1e-13);
  ASSERT_NEAR(std::exp(result.lse), sum + sink, 1e-13 * (sum + sink));
}

TEST(Scores, EveryOptionGivesTheSoftmaxOfTheContract) {
  const float slope = 0.375F;
  const float sink = 0.5F;
  for (int seed = 0; seed < 5000; ++seed) {
    Random random(seed);
    Problem problem = random_problem(random, 5, kKeys);
    problem.scale = random.pick({0.0, -1.0, 0.3});
    problem.softcap = random.pick({0.0, 1.5});
    if (random.chance(50)) problem.alibi_slopes.data = &slope;
    if (random.chance(50)) problem.sinks.data = &sink;
    std::array<double, kKeys> biases{};
    if (random.chance(50)) {
      for (double& bias : biases) bias = random.pick<double>({-INFINITY, -2, 0, 0.75});
      static_cast<View&>(problem.mask) = {biases.data(), 0, 0, 0, 1, Element::f64};
    }
    for (const Sequence& sequence : sequences_of(problem))
      for (int32_t query = 0; query < sequence.rows; ++query)
        ASSERT_NO_FATAL_FAILURE(expect_softmax(problem, sequence, query, biases, random)) << seed;
  }
}

TEST(Scores, SplitsBesideTheLowestBiasKeepTheirRowSums) {
  const SoftmaxState<float> split{std::numeric_limits<float>::lowest(), 3};
  const SoftmaxState<float> empty{NAN, 0};
  EXPECT_EQ((empty + split + empty + split).row_sum, 6);
}

}  // namespace
}  // namespace rapt::core::test
