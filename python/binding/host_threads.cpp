#include "host_threads.hpp"

#include <dlfcn.h>
#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <fstream>
#include <optional>
#include <sstream>
#include <string>
#include <thread>

namespace rapt::python {
namespace {

// The kernel's record of a fork with no exec, which is the only one of a fork from before rapt was
// loaded. It is the ninth field in proc_pid_stat(5). True if it cannot be read.
bool started_as_fork() {
  constexpr unsigned kForkedWithoutExec = 0x40;  // PF_FORKNOEXEC
  std::string line;
  std::getline(std::ifstream("/proc/self/stat"), line);
  std::istringstream fields(line.substr(line.rfind(')') + 1));  // which ends the second field
  for (int field = 3; field < 9; ++field) fields >> line;
  unsigned flags = 0;
  return !(fields >> flags) || (flags & kForkedWithoutExec) != 0;
}

// Both are guarded by the GIL.
std::optional<bool> has_own_setting;
// In a forked child, GCC's runtime waits for ever for its parent's threads.
bool forked = started_as_fork();

const int fork_handler_error = pthread_atfork(nullptr, nullptr, [] { forked = true; });

bool environment_sets_threads() {
  const char* text = std::getenv("RAPT_NUM_THREADS");  // NOLINT(concurrency-mt-unsafe)
  return text != nullptr && std::strtol(text, nullptr, 10) > 0;
}

template <class Function>
Function* find_loaded(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_DEFAULT, name));
}

// GCC's, LLVM's and Intel's OpenMP runtimes all export these.
struct OpenMp {
  using Parallel = void(void (*body)(void*), void* argument, unsigned threads, unsigned flags);
  Parallel* parallel = find_loaded<Parallel>("GOMP_parallel");
  int (*team_size)() = find_loaded<int()>("omp_get_max_threads");
  int (*thread_number)() = find_loaded<int()>("omp_get_thread_num");
  int (*threads_running)() = find_loaded<int()>("omp_get_num_threads");
  int (*in_parallel)() = find_loaded<int()>("omp_in_parallel");

  // A larger team would all wake and spin, since asking for fewer ends the other threads.
  [[nodiscard]] bool has_team_of(int count) const {
    return !forked && fork_handler_error == 0 && parallel != nullptr && team_size != nullptr &&
           thread_number != nullptr && threads_running != nullptr && in_parallel != nullptr &&
           in_parallel() == 0 && team_size() == count;
  }
};

// A teammate on its caller's CPU spins there for a whole time slice at the team's barrier, and rapt
// may not move it. So this many of that caller's next calls run on rapt's own pool.
constexpr int kCallsAfterSharedCpu = 256;
thread_local int calls_without_team = 0;

struct Tasks {
  const OpenMp& openmp;
  void (*task)(void*, size_t);
  void* argument;
  size_t count;
  int callers_cpu = sched_getcpu();
  std::atomic<bool> shared_cpu{false};
  std::atomic<size_t> arrived{0};
};

void run_on_team(void* openmp, void (*task)(void*, size_t), void* argument, size_t count) {
  const auto take_tasks = [](void* shared) {
    auto& tasks = *static_cast<Tasks*>(shared);
    ++tasks.arrived;
    if (tasks.openmp.thread_number() > 0 && sched_getcpu() == tasks.callers_cpu)
      tasks.shared_cpu = true;
    const size_t step = tasks.openmp.threads_running();
    for (size_t index = tasks.openmp.thread_number(); index < tasks.count; index += step)
      tasks.task(tasks.argument, index);
    // OpenMP would spin here, even on the CPU that a late thread is waiting for.
    while (tasks.arrived < step) std::this_thread::yield();
  };
  Tasks tasks{*static_cast<OpenMp*>(openmp), task, argument, count};
  tasks.openmp.parallel(take_tasks, &tasks, 0, 0);
  if (tasks.shared_cpu) calls_without_team = kCallsAfterSharedCpu;
}

}  // namespace

void set_num_threads(int32_t count) {
  check(rapt_set_num_threads(count));
  has_own_setting = count > 0 ? std::optional(true) : std::nullopt;
}

void follow_host_threads(rapt_context& context, const Kind& kind) {
  if (!kind.num_threads) return;
  if (!has_own_setting) has_own_setting = environment_sets_threads();
  context.threads = rapt_num_threads();
  // Asked in any case, since PyTorch sizes a new thread's team only when it is first asked.
  const auto limit = static_cast<int32_t>(as_size((*kind.num_threads)()));
  if (!*has_own_setting) context.threads = std::min(context.threads, limit);

  static OpenMp openmp;
  if (context.threads < 2 || !openmp.has_team_of(context.threads)) return;
  if (calls_without_team > 0) {
    --calls_without_team;
    return;
  }
  context.parallel_for = run_on_team;
  context.pool = &openmp;
}

}  // namespace rapt::python
