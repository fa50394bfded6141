// Telling whether another thread of this process is on a CPU, by whether its CPU clock moves.
#pragma once

#include <pthread.h>

#include <chrono>
#include <ctime>
#include <optional>

namespace rapt::python {

class WatchedThread {
 public:
  void watch_this_thread() { clock_ = clock_of_this_thread(); }

  // False where that cannot be told: none is watched, it has ended, or the clocks are too coarse.
  [[nodiscard]] bool is_idle() {
    static const bool kClocksAreFine = !stands_still(CLOCK_THREAD_CPUTIME_ID);
    if (!clock_ || !kClocksAreFine) return false;
    const auto now = std::chrono::steady_clock::now();
    if (now >= next_look_) {
      was_idle_ = stands_still(*clock_);
      next_look_ = now + kBetweenLooks;
    }
    return was_idle_;
  }

 private:
  // A look takes about a microsecond, which is much of a tiny call.
  static constexpr std::chrono::microseconds kBetweenLooks{200};

  static std::optional<clockid_t> clock_of_this_thread() {
    clockid_t clock{};
    return pthread_getcpuclockid(pthread_self(), &clock) == 0 ? std::optional(clock) : std::nullopt;
  }

  static bool stands_still(clockid_t clock) {
    timespec first{};
    timespec second{};
    return clock_gettime(clock, &first) == 0 && clock_gettime(clock, &second) == 0 &&
           first.tv_sec == second.tv_sec && first.tv_nsec == second.tv_nsec;
  }

  std::optional<clockid_t> clock_;
  std::chrono::steady_clock::time_point next_look_;
  bool was_idle_ = false;
};

}  // namespace rapt::python
