#include "openmp.hpp"

#include <dlfcn.h>
#include <pthread.h>

#include <atomic>
#include <fstream>
#include <sstream>
#include <string>
#include <thread>

#include "watched_thread.hpp"

namespace rapt::python {
namespace {

// Whether this process was forked before rapt could see it happen. True if the kernel will not say.
bool started_as_fork() {
  constexpr unsigned kForkedWithoutExec = 0x40;
  constexpr int kFieldsBeforeFlags = 6;
  std::string line;
  std::getline(std::ifstream("/proc/self/stat"), line);
  std::istringstream fields(line.substr(line.rfind(')') + 1));
  for (int field = 0; field < kFieldsBeforeFlags; ++field) fields >> line;
  unsigned flags = 0;
  return !(fields >> flags) || (flags & kForkedWithoutExec) != 0;
}

template <class Function>
Function* find_loaded(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_DEFAULT, name));
}

// GCC's, LLVM's and Intel's runtimes all export these.
struct Runtime {
  using Parallel = void(void (*body)(void*), void* argument, unsigned threads, unsigned flags);
  Parallel* parallel = find_loaded<Parallel>("GOMP_parallel");
  int (*team_size)() = find_loaded<int()>("omp_get_max_threads");
  int (*thread_number)() = find_loaded<int()>("omp_get_thread_num");
  int (*threads_running)() = find_loaded<int()>("omp_get_num_threads");
  int (*in_parallel)() = find_loaded<int()>("omp_in_parallel");

  // In a forked child, GCC's runtime waits for ever for its parent's threads.
  static inline bool forked = false;
  bool safe = !started_as_fork() && pthread_atfork(nullptr, nullptr, [] { forked = true; }) == 0;

  // A larger team would all wake and spin, since asking for fewer ends the other threads.
  [[nodiscard]] bool has_threads(int count) const {
    return safe && !forked && parallel != nullptr && team_size != nullptr &&
           thread_number != nullptr && threads_running != nullptr && in_parallel != nullptr &&
           in_parallel() == 0 && team_size() == count;
  }
};

// Each calling thread has a team of its own. This member stands for all of it.
thread_local WatchedThread teammate;

struct Tasks {
  const Runtime& runtime;
  void (*task)(void*, size_t);
  void* argument;
  size_t count;
  WatchedThread& callers_teammate;
  std::atomic<size_t> arrived{0};
};

void run_on_team(void* runtime, void (*task)(void*, size_t), void* argument, size_t count) {
  const auto take_tasks = [](void* shared) {
    auto& tasks = *static_cast<Tasks*>(shared);
    ++tasks.arrived;
    if (tasks.runtime.thread_number() == 1) tasks.callers_teammate.watch_this_thread();
    const size_t step = tasks.runtime.threads_running();
    for (size_t index = tasks.runtime.thread_number(); index < tasks.count; index += step)
      tasks.task(tasks.argument, index);
    // OpenMP would spin here, even on the CPU that a late thread is waiting for.
    while (tasks.arrived < step) std::this_thread::yield();
  };
  Tasks tasks{*static_cast<Runtime*>(runtime), task, argument, count, teammate};
  tasks.runtime.parallel(take_tasks, &tasks, 0, 0);
}

}  // namespace

void lend_openmp_threads(rapt_context& context) {
  static Runtime runtime;
  const int32_t threads = rapt_num_threads();
  if (threads < 2 || !runtime.has_threads(threads) || teammate.is_idle()) return;
  context.parallel_for = run_on_team;
  context.pool = &runtime;
  context.threads = threads;
}

}  // namespace rapt::python
