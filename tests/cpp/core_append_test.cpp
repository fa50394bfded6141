// What a GPU does with the bad values of an append, run on the host.
#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <vector>

#include "core/ops/cache_step.hpp"

namespace rapt::core {
namespace {

using Values = std::vector<int64_t>;
constexpr int32_t kThreads = 3;

Integers integers(const Values& values) { return {values.data(), 1, true}; }

template <class Check>
bool on_every_thread(const Check& check) {
  bool all = true;
  for (int32_t thread = 0; thread < kThreads; ++thread) all &= check(ThreadSlice{thread, kThreads});
  return all;
}

// The sequence that takes each row, or -1.
Values owners(const Values& sums, int64_t rows) {
  const Tokens tokens{Storage::packed, rows, {}, integers(sums)};
  const auto batch = static_cast<int32_t>(sums.size() - 1);
  const bool sorted =
      on_every_thread([&](ThreadSlice thread) { return sums_are_sound(tokens, batch, thread); });
  Values found;
  for (int64_t row = 0; row < rows; ++row) {
    const FreshToken token = find_fresh(tokens, batch, row, sorted);
    found.push_back(token.valid ? token.sequence : -1);
  }
  return found;
}

TEST(Append, ABadPrefixSumCostsNoOtherSequenceItsRows) {
  EXPECT_EQ(owners({1, 2, 2, 5}, 6), (Values{-1, 0, 2, 2, 2, -1}));
  EXPECT_EQ(owners({0, 2, 99, 4, 6}, 6), (Values{0, 0, -1, -1, 3, 3}));
  EXPECT_EQ(owners({0, 2, -1, 4, 6}, 6), (Values{0, 0, -1, -1, 3, 3}));
  EXPECT_EQ(owners({0, 2, 4, 0, 0, 0, 0}, 6), (Values{0, 0, 1, 1, -1, -1}));
  EXPECT_EQ(owners({0, 4, 1, 6}, 6), (Values{0, 0, 0, 0, -1, -1}));
}

// Two sequences with three pages of two keys each, which get three tokens each.
struct PagedStep {
  Values held{1, 2};
  Values sums{0, 3, 6};
  Values table{0, 1, 2, 3, 4, 5};
  int64_t positions = 5;
  std::array<float, 12> keys{};

  std::array<int32_t, 2> new_lens() {
    std::array<int32_t, 2> lens{};
    CacheStep step;
    step.new_lens = lens.data();
    step.new_lens_stride = 1;
    step.rotary.pairs = 1;
    step.rotary.positions = positions;
    Append& append = step.append;
    append.batch = 2;
    append.heads = append.k.dim = 1;
    static_cast<View&>(append.k.to) = {keys.data(), 2, 0, 1, 1, Element::f32};
    append.fresh = {Storage::packed, 6, {}, integers(sums)};
    append.held = {Storage::paged, 6, integers(held), {}};
    append.pages = {integers(table), 3, 2, 6};
    const bool sorted =
        on_every_thread([&](ThreadSlice thread) { return sums_are_sound(step, thread); });
    for (int32_t index = 0; index < 2; ++index)
      state(step, index, sorted, on_every_thread([&](ThreadSlice thread) {
              return is_legal(step, index, sorted, thread);
            }));
    return lens;
  }
};

TEST(Append, ABadValueGivesItsSequenceABadLength) {
  EXPECT_EQ(PagedStep{}.new_lens(), (std::array{4, 5}));
  for (PagedStep step : std::vector<PagedStep>{{.held = {1, 4}, .positions = 99},
                                               {.held = {1, -1}},
                                               {.held = {1, INT64_MAX}},
                                               {.held = {1, INT64_MIN}},
                                               {.sums = {0, 3, 2}},
                                               {.sums = {0, 3, 7}},
                                               {.table = {0, 1, 2, 3, -1, 5}},
                                               {.table = {0, 1, 2, 3, 4, 6}},
                                               {.positions = 4}})
    EXPECT_EQ(step.new_lens(), (std::array{4, kBadLength}));
}

TEST(Append, LostTokensLeaveNanInTheirFirstPlace) {
  for (auto [step, place] :
       {std::pair{PagedStep{.held = {1, -1}}, 6}, std::pair{PagedStep{.sums = {0, 3, 2}}, 8}}) {
    step.new_lens();
    for (int index = 0; index < 12; ++index)
      EXPECT_EQ(std::isnan(step.keys[index]), index == place);
  }
}

}  // namespace
}  // namespace rapt::core
