// Keeping a loop's threads off each other's CPU.
#pragma once

#include <sched.h>

#include <thread>

namespace rapt::cpu {

// Linux often wakes a thread on its waker's CPU, above all in a virtual machine, and may leave the
// two sharing it for many calls.
class CallersCpu {
#ifdef __linux__
 public:
  // Moves any other thread that finds itself there. Its affinity ends as it began.
  void make_way(int workers) const {
    cpu_set_t allowed;
    if (std::this_thread::get_id() == caller_ || cpu_ < 0 || sched_getcpu() != cpu_ ||
        sched_getaffinity(0, sizeof allowed, &allowed) != 0 || CPU_COUNT(&allowed) < workers)
      return;
    cpu_set_t others = allowed;
    CPU_CLR(cpu_, &others);
    if (sched_setaffinity(0, sizeof others, &others) == 0)
      sched_setaffinity(0, sizeof allowed, &allowed);
  }

 private:
  std::thread::id caller_ = std::this_thread::get_id();
  int cpu_ = sched_getcpu();
#else
 public:
  void make_way(int /*workers*/) const {}
#endif
};

}  // namespace rapt::cpu
