#include "cpu/threads/pool.hpp"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <csignal>
#include <mutex>
#include <thread>

#include "cpu/backend.hpp"
#include "cpu/simd/float_mode.hpp"
#include "cpu/threads/placement.hpp"

namespace rapt::cpu {
namespace {

struct Loop {
  LoopBody body;
  const void* context;
  int64_t count;
  int workers;
  CallersCpu callers_cpu{};
  alignas(64) std::atomic<int64_t> next{0};

  void work(int worker) {
    const DefaultFloatMode mode;
    for (int64_t index = 0; (index = next.fetch_add(1, std::memory_order_relaxed)) < count;)
      body(context, index, worker);
  }
};

// Long enough to bridge back-to-back loops, and too short to slow the host's next operator.
constexpr std::chrono::microseconds kSpinTime{50};

// Waking a thread can take many spins, above all in a virtual machine, so one that has run out of
// work stays awake this much longer while the others finish theirs.
constexpr int kMostSpinsInLoop = 5;

// Whether the condition became true within kSpinTime.
template <class Ready>
bool spin_until(Ready ready) {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  while (std::chrono::steady_clock::now() < deadline) {
    if (ready()) return true;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }
  return false;
}

// A condition that threads wait for: spinning at first, then asleep.
class Signal {
 public:
  template <class Ready>
  void wait(Ready ready, const std::atomic<bool>& in_loop) {
    for (int spins = 0; spins < kMostSpinsInLoop && in_loop; ++spins) {
      if (spin_until(ready)) return;
      std::this_thread::yield();  // The awaited thread may need this CPU.
    }
    if (spin_until(ready)) return;
    std::unique_lock lock(mutex_);
    ++sleepers_;
    changed_.wait(lock, ready);
    --sleepers_;
  }

  // Call after making the condition true.
  void wake_one() {
    if (sleepers_ == 0) return;
    { const std::lock_guard past_any_check(mutex_); }
    changed_.notify_one();
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::atomic<int> sleepers_{0};
};

// The caller is worker 0, and offers the other worker numbers to the pool's threads until the loop
// runs dry. It never waits for a thread that has not claimed one, so a slow wake-up costs nothing.
class Pool {
 public:
  // False if the pool is serving another caller.
  bool try_run(Loop& loop) {
    if (in_use_.exchange(true, std::memory_order_acquire)) return false;
    start_threads(loop.workers - 1);
    const int offered = std::min(loop.workers - 1, threads_);
    loop_ = &loop;
    finished_ = 0;
    unclaimed_ = offered;
    work_offered_.wake_one();
    loop.work(0);
    const int taken = offered - unclaimed_.exchange(0);
    worker_finished_.wait([&] { return finished_ == taken; }, in_use_);
    in_use_.store(false, std::memory_order_release);
    return true;
  }

 private:
  void start_threads(int wanted) {
    if (threads_ >= wanted) return;
    // They inherit a full mask, so that the host's signals go to the host's threads.
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    try {
      for (; threads_ < wanted; ++threads_) std::thread([this] { serve(); }).detach();
    } catch (const std::exception&) {  // Fewer threads give the same result.
    }
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
  }

  [[noreturn]] void serve() {
    for (;;) {
      work_offered_.wait([&] { return unclaimed_ > 0; }, in_use_);
      int worker = unclaimed_;
      if (worker == 0 || !unclaimed_.compare_exchange_strong(worker, worker - 1)) continue;
      // Each thread wakes two more, so that no one thread pays for every wake-up.
      for (int woken = 0; woken < std::min(worker - 1, 2); ++woken) work_offered_.wake_one();
      loop_->callers_cpu.make_way(loop_->workers);
      loop_->work(worker);
      ++finished_;
      worker_finished_.wake_one();
    }
  }

  std::atomic<bool> in_use_{false};
  int threads_ = 0;
  Loop* loop_ = nullptr;
  alignas(64) std::atomic<int> unclaimed_{0};
  alignas(64) std::atomic<int> finished_{0};
  Signal work_offered_;
  Signal worker_finished_;
};

// Never destroyed, so that exit waits for nothing. A forked child has none of the pool's threads,
// and starts a pool of its own.
std::atomic<Pool*> current_pool{nullptr};
const int fork_handler_error = pthread_atfork(nullptr, nullptr, [] { current_pool = nullptr; });

Pool* find_pool() {
  Pool* pool = current_pool;
  if (pool != nullptr || fork_handler_error != 0) return pool;
  auto* fresh = new (std::nothrow) Pool;
  if (current_pool.compare_exchange_strong(pool, fresh)) return fresh;
  delete fresh;
  return pool;
}

}  // namespace

int available_threads(const core::HostThreads& host) {
  if (host.run != nullptr) return std::clamp(host.threads, 1, kMaxThreads);
  return host.threads > 0 ? std::min(host.threads, num_threads()) : num_threads();
}

void run_loop(const core::HostThreads& host, int workers, int64_t count, LoopBody body,
              const void* context) {
  workers = static_cast<int>(std::min<int64_t>(workers, count));
  Loop loop{body, context, count, workers};
  if (workers > 1 && host.run != nullptr) {
    const auto task = [](void* shared, size_t worker) {
      static_cast<Loop*>(shared)->work(static_cast<int>(worker));
    };
    host.run(host.pool, task, &loop, static_cast<size_t>(workers));
    return;
  }
  Pool* pool = workers > 1 ? find_pool() : nullptr;
  if (pool == nullptr || !pool->try_run(loop)) loop.work(0);
}

}  // namespace rapt::cpu
