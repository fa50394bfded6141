// Keeping rapt's own threads off their caller's CPU.
#pragma once

#include <sched.h>

namespace rapt::cpu {

// Linux often wakes a thread on its waker's CPU, above all in a virtual machine, and may leave the
// two sharing it for many calls.
class CallersCpu {
#ifdef __linux__
 public:
  // Moves this thread, which rapt must have started, if it is there. Its affinity ends as it began.
  void make_way(int workers) const {
    cpu_set_t allowed;
    if (cpu_ < 0 || sched_getcpu() != cpu_ || sched_getaffinity(0, sizeof allowed, &allowed) != 0 ||
        CPU_COUNT(&allowed) < workers)
      return;
    cpu_set_t others = allowed;
    CPU_CLR(cpu_, &others);
    if (sched_setaffinity(0, sizeof others, &others) == 0)
      sched_setaffinity(0, sizeof allowed, &allowed);
  }

 private:
  int cpu_ = sched_getcpu();
#else
 public:
  void make_way(int /*workers*/) const {}
#endif
};

}  // namespace rapt::cpu
