#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <cstdlib>
#include <latch>
#include <thread>
#include <vector>

#include "cpu/backend.hpp"
#include "cpu/threads/placement.hpp"
#include "cpu/threads/pool.hpp"

namespace rapt::cpu {
namespace {

class CpuThreads : public ::testing::Test {
  void TearDown() override {
    unsetenv("RAPT_NUM_THREADS");
    set_num_threads(0);
  }
};

// Whether each index ran once, and no worker number was in use twice at a time.
bool loop_is_exact(int workers, int64_t count) {
  std::vector<int> visits(count);
  std::vector<std::atomic<int>> users(workers);
  std::atomic<bool> shared{false};
  parallel_for({}, workers, count, [&](int64_t index, int worker) {
    if (++users.at(worker) > 1) shared = true;
    ++visits[index];
    std::this_thread::yield();
    --users[worker];
  });
  return !shared && std::count(visits.begin(), visits.end(), 1) == count;
}

// Returns only once `workers` threads have been inside the loop together.
void meet(int workers) {
  std::latch everyone(workers);
  parallel_for({}, workers, workers, [&](int64_t, int) { everyone.arrive_and_wait(); });
}

TEST_F(CpuThreads, EachIndexRunsOnce) {
  for (const int workers : {1, 2, 7, 64})
    for (const int count : {0, 1, 5, 300}) EXPECT_TRUE(loop_is_exact(workers, count));
}

TEST_F(CpuThreads, SleepingHelpersAllWake) {
  for (const int workers : {2, 64, 3, 17}) {
    meet(workers);
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
    EXPECT_TRUE(loop_is_exact(workers, 100));
  }
}

TEST_F(CpuThreads, ManyCallersShareThePool) {
  std::vector<std::jthread> callers(6);
  for (std::jthread& caller : callers)
    caller = std::jthread([] {
      for (int round = 0; round < 100; ++round) EXPECT_TRUE(loop_is_exact(3, 8));
    });
}

TEST_F(CpuThreads, AForkedChildHasItsOwnHelpersAndExits) {
  meet(3);
  std::fflush(nullptr);
  const pid_t child = fork();
  if (child == 0) {
    alarm(60);
    meet(3);
    std::exit(7);
  }
  int status = 0;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_TRUE(WIFEXITED(status) && WEXITSTATUS(status) == 7) << status;
}

TEST_F(CpuThreads, TheHostsPoolReplacesOurs) {
  size_t tasks = 0;
  const auto run = [](void* pool, void (*task)(void*, size_t), void* argument, size_t count) {
    *static_cast<size_t*>(pool) = count;
    for (size_t index = 0; index < count; ++index) task(argument, index);
  };
  int64_t sum = 0;
  parallel_for({run, &tasks, 5}, 100, [&](int64_t index) { sum += index; });
  EXPECT_EQ(tasks, 5U);
  EXPECT_EQ(sum, 4950);
}

TEST_F(CpuThreads, AHostsPoolMayClaimAnyNumberOfThreads) {
  const auto run = [](void*, void (*)(void*, size_t), void*, size_t) {};
  EXPECT_EQ(available_threads({run, nullptr, INT32_MAX}), 1024);
}

TEST_F(CpuThreads, AHostWithNoPoolCanOnlyLowerTheCount) {
  set_num_threads(4);
  EXPECT_EQ(available_threads({nullptr, nullptr, 2}), 2);
  EXPECT_EQ(available_threads({nullptr, nullptr, 9}), 4);
  EXPECT_EQ(available_threads({}), 4);
}

TEST_F(CpuThreads, ALoopRoundsToNearestAndRestoresTheCallersMode) {
  volatile float one = 1;
  volatile float inside = 0;
  std::fesetround(FE_UPWARD);
  parallel_for({}, 1, 1, [&](int64_t, int) { inside = one + 1e-10F; });
  const volatile float after = one + 1e-10F;
  std::fesetround(FE_TONEAREST);
  EXPECT_EQ(inside, 1);
  EXPECT_GT(after, 1);
}

TEST_F(CpuThreads, MakingWayKeepsAThreadsAffinity) {
  cpu_set_t allowed;
  ASSERT_EQ(sched_getaffinity(0, sizeof allowed, &allowed), 0);
  const int cpu = sched_getcpu();
  const auto pin = [&] {
    cpu_set_t one{};
    CPU_SET(cpu, &one);
    sched_setaffinity(0, sizeof one, &one);
  };
  std::jthread([&] {
    pin();
    const CallersCpu callers_cpu;
    std::jthread([&] {
      callers_cpu.make_way(2);
      EXPECT_EQ(sched_getcpu(), cpu) << "a pinned thread must stay";
      sched_setaffinity(0, sizeof allowed, &allowed);
      callers_cpu.make_way(2);
      cpu_set_t after;
      sched_getaffinity(0, sizeof after, &after);
      EXPECT_TRUE(CPU_EQUAL(&allowed, &after));
    });
  });
}

TEST_F(CpuThreads, TheCountComesFromTheCallerOrElseTheEnvironment) {
  setenv("RAPT_NUM_THREADS", "11", 1);
  set_num_threads(3);
  EXPECT_EQ(num_threads(), 3);
  set_num_threads(0);
  EXPECT_EQ(num_threads(), 11);
  EXPECT_THROW(set_num_threads(-1), core::Error);

  setenv("RAPT_NUM_THREADS", "many", 1);
  set_num_threads(0);
  EXPECT_THROW(num_threads(), core::Error);
}

}  // namespace
}  // namespace rapt::cpu
