#include <gtest/gtest.h>

#include <atomic>
#include <future>
#include <thread>
#include <vector>

#include "cuda/cudnn/recent_cache.hpp"

namespace rapt::cuda::cudnn {
namespace {

class CudnnCache : public testing::Test {
 protected:
  std::shared_ptr<const int> get(int key) {
    return cache_.get(key, [&] {
      ++made_;
      return 10 * key;
    });
  }

  template <class Body>
  static void on_threads(const Body& body) {
    std::vector<std::jthread> threads(8);
    for (size_t index = 0; index < threads.size(); ++index)
      threads[index] = std::jthread(body, static_cast<int>(index));
  }

  RecentCache<int, int> cache_{[] { return size_t{3}; }};
  std::atomic<int> made_{0};
};

TEST_F(CudnnCache, EvictsWhatWasUsedLongestAgo) {
  for (const int key : {1, 2, 3, 1, 4, 1, 3, 4}) EXPECT_EQ(*get(key), 10 * key);
  EXPECT_EQ(made_, 4);
  get(2);
  EXPECT_EQ(made_, 5);
}

TEST_F(CudnnCache, AnEvictedValueLivesOnlyWhileItIsHeld) {
  const std::shared_ptr<const int> held = get(1);
  const std::weak_ptr<const int> dropped = get(2);
  for (const int key : {3, 4, 5}) get(key);
  EXPECT_EQ(*held, 10);
  EXPECT_TRUE(dropped.expired());
}

TEST_F(CudnnCache, ThreadsMakeEachValueOnce) {
  on_threads([this](int thread) {
    for (int round = 0; round < 1000; ++round) get((thread + round) % 3);
  });
  EXPECT_EQ(made_, 3);
}

TEST_F(CudnnCache, ThreadsGetTheirOwnValuesAmidEvictions) {
  on_threads([this](int thread) {
    for (int round = 0; round < 1000; ++round) {
      const int key = (thread + round) % 7;
      EXPECT_EQ(*get(key), 10 * key);
    }
  });
}

TEST_F(CudnnCache, ASlowValueHoldsUpNoOtherKey) {
  const auto value = cache_.get(
      1, [this] { return std::async(std::launch::async, [this] { return *get(2); }).get(); });
  EXPECT_EQ(*value, 20);
}

}  // namespace
}  // namespace rapt::cuda::cudnn
