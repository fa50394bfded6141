// Seeded random problems for the tests of src/core. They have lengths, but no q, k or v.
#pragma once

#include <deque>
#include <initializer_list>
#include <random>
#include <vector>

#include "core/sequence.hpp"

namespace rapt::core::test {

class Random {
 public:
  explicit Random(uint64_t seed) : engine_(seed) {}

  int32_t between(int32_t low, int32_t high) {
    return low + static_cast<int32_t>(engine_() % (int64_t{high} - low + 1));
  }
  bool chance(int32_t percent) { return between(0, 99) < percent; }
  template <class T>
  T pick(std::initializer_list<T> values) {
    return values.begin()[engine_() % values.size()];
  }

  // `count` values from `draw`, which live as long as this object.
  template <class Draw>
  Integers integers(int32_t count, const Draw& draw) {
    std::vector<int64_t>& values = kept_.emplace_back(count);
    for (int64_t& value : values) value = draw();
    return {values.data(), 1, true};
  }

 private:
  std::mt19937_64 engine_;
  std::deque<std::vector<int64_t>> kept_;
};

inline Tokens random_tokens(Random& random, int32_t batch, int32_t longest, bool uniform) {
  const auto length = [&] { return random.between(0, random.pick({1, longest, longest})); };
  if (uniform) return {Storage::dense, length(), {}, {}};
  const Integers lens = random.integers(batch, length);
  if (random.chance(50)) return {Storage::dense, longest, lens, {}};
  return {Storage::packed, int64_t{batch} * longest, lens, {}};
}

inline Problem random_problem(Random& random, int32_t most_queries, int32_t most_keys) {
  Problem problem;
  problem.batch = random.between(1, 5);
  problem.kv_heads = random.between(1, 3);
  problem.q_heads = problem.kv_heads * random.pick({1, 1, 2, 3, 4, 7});
  problem.qk_dim = problem.v_dim = 8;
  const bool uniform = random.chance(30);
  problem.queries = random_tokens(random, problem.batch, most_queries, uniform);
  problem.keys = random_tokens(random, problem.batch, most_keys, uniform);

  const auto key = [&] { return random.between(0, most_keys); };
  const auto offset = [&] { return random.between(-most_queries - 2, most_keys + 2); };
  if (random.chance(40)) problem.left = key();
  if (random.chance(60)) problem.right = random.chance(60) ? 0 : key();
  if (!uniform && random.chance(25)) problem.kv_starts = random.integers(problem.batch, key);
  problem.bottom_right = random.chance(60);
  if (!problem.bottom_right) problem.q_offset = offset();
  if (!problem.bottom_right && !uniform && random.chance(50))
    problem.q_offsets = random.integers(problem.batch, offset);
  if (random.chance(10)) problem.mask.queries = random.between(0, most_queries);
  if (random.chance(10)) problem.mask.keys = key();
  problem.mask.hides_beyond = true;
  return problem;
}

inline std::vector<Sequence> sequences_of(const Problem& problem) {
  std::vector<Sequence> sequences;
  TokensBefore before;
  for (int32_t index = 0; index < problem.batch; ++index) {
    sequences.push_back(find_sequence(problem, index, before));
    before = step_past(problem, index, before);
  }
  return sequences;
}

// The contract's definition, for valid lengths.
inline bool sees(const Problem& problem, int32_t index, int64_t query, int64_t key) {
  const auto length = [&](const Tokens& side) {
    return side.lens ? side.lens[index] : side.capacity;
  };
  const int64_t queries = length(problem.queries);
  const int64_t keys = length(problem.keys);
  const int64_t given = problem.q_offsets ? problem.q_offsets[index] : problem.q_offset;
  const int64_t position = query + (problem.bottom_right ? keys - queries : given);
  const int64_t start = problem.kv_starts ? problem.kv_starts[index] : 0;
  return query < queries && query < problem.mask.queries && start <= key && key < keys &&
         key < problem.mask.keys && position - problem.left <= key &&
         key <= position + problem.right;
}

}  // namespace rapt::core::test
