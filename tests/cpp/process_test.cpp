// Calls beside other threads, across a fork, and while a thread or the process ends.
#include <gtest/gtest.h>
#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <thread>

#include "ramp_calls.hpp"

namespace rapt::testing {
namespace {

constexpr int kPassed = 7;

// The body of each death test runs in a new process, which has no pool yet.
class Process : public ::testing::Test {
  void SetUp() override {
    GTEST_FLAG_SET(death_test_style, "threadsafe");
    set_num_threads(3);
  }
  void TearDown() override { set_num_threads(0); }
};

TEST_F(Process, ManyThreadsCallAtOnceWhileThePoolIsResized) {
  std::vector<std::jthread> callers(4);
  for (std::jthread& caller : callers)
    caller = std::jthread([] {
      RampCalls calls;
      for (const int threads : {2, 0, 5}) {
        set_num_threads(threads);
        EXPECT_TRUE(calls.all_work()) << rapt_last_error();
      }
    });
}

TEST_F(Process, AChildForkedDuringAnotherThreadsCallWorks) {
  // The call is held inside the library, with the pool at work beside it.
  std::atomic<int> stage{0};
  std::jthread held([&] {
    const std::vector<float> ones(1 << 16, 1);
    std::vector<float> out(ones.size());
    const Tensor input(ones.data(), {1, 16, 64, 64});
    Context context;
    context.threads = 2;
    context.pool = &stage;
    context.parallel_for = [](void* pool, void (*task)(void*, size_t), void* argument, size_t) {
      auto& reached = *static_cast<std::atomic<int>*>(pool);
      if (reached == 0) reached = 1;
      while (reached != 2) std::this_thread::yield();
      task(argument, 0);
    };
    attention(input, input, input, {out.data(), {1, 16, 64, 64}}, {}, context);
    EXPECT_FLOAT_EQ(out.back(), 1);
  });
  std::atomic<int> rounds{0};
  std::jthread busy([&] {
    for (RampCalls calls; stage != 2; ++rounds) EXPECT_TRUE(calls.works(&RampCalls::attention));
  });
  while (stage == 0 || rounds == 0) std::this_thread::yield();

  RampCalls calls;
  for (int round = 0; round < 4; ++round) {
    const pid_t child = fork();
    if (child == 0) {
      alarm(60);
      _exit(calls.all_work() ? kPassed : 1);
    }
    int status = 0;
    EXPECT_EQ(waitpid(child, &status, 0), child);
    EXPECT_TRUE(WIFEXITED(status) && WEXITSTATUS(status) == kPassed) << status;
  }
  stage = 2;
}

void exit_during_calls() {
  static std::atomic<int> rounds{0};
  for (int caller = 0; caller < 2; ++caller)
    std::thread([] {
      for (RampCalls calls;; ++rounds) {
        if (!calls.all_work()) _exit(1);
      }
    }).detach();
  // It keeps the exit waiting until more calls have ended.
  std::atexit([] {
    for (const int start = rounds; rounds < start + 2;) std::this_thread::yield();
  });
  while (rounds == 0) std::this_thread::yield();
  std::exit(kPassed);
}

TEST_F(Process, ExitsWhileOtherThreadsCall) {
  EXPECT_EXIT(exit_during_calls(), ::testing::ExitedWithCode(kPassed), "");
}

void call_before_and_during_exit() {
  std::atexit([] { _exit(RampCalls().all_work() ? kPassed : 1); });
  if (RampCalls().all_work()) std::exit(2);
}

TEST_F(Process, AnExitHandlerMayCall) {
  EXPECT_EXIT(call_before_and_during_exit(), ::testing::ExitedWithCode(kPassed), "");
}

TEST_F(Process, AThreadLocalsDestructorMayCall) {
  struct CallsLast {
    ~CallsLast() { EXPECT_TRUE(calls.all_work()); }
    RampCalls calls;
  };
  std::jthread([] {
    thread_local CallsLast last;
    EXPECT_TRUE(last.calls.all_work());
  });
}

void call_with_and_without_threads() {
  const auto set_stack_bytes = [](size_t bytes) {
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, bytes);
    pthread_setattr_default_np(&attributes);
  };
  RampCalls calls;
  set_stack_bytes(size_t{1} << 60);
  pthread_t thread{};
  const bool starved = pthread_create(
                           &thread, nullptr, [](void* same) { return same; }, nullptr) != 0;
  const bool worked_alone = calls.all_work();
  set_stack_bytes(8 << 20);
  _exit(starved && worked_alone && calls.all_work() ? kPassed : 1);
}

TEST_F(Process, CallsWorkWhenNoThreadCanStart) {
  EXPECT_EXIT(call_with_and_without_threads(), ::testing::ExitedWithCode(kPassed), "");
}

}  // namespace
}  // namespace rapt::testing
