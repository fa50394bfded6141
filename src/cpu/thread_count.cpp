// How many threads the library's own pool may use.
#include <algorithm>
#include <atomic>
#include <charconv>
#include <cstdlib>
#include <fstream>
#include <string>
#include <string_view>
#include <thread>

#ifdef __linux__
#include <sched.h>
#endif

#include "cpu/backend.hpp"

namespace rapt::cpu {
namespace {

constexpr int kMaxThreads = 1024;

std::atomic<int> chosen_count{0};

int cpus_in_affinity() {
#ifdef __linux__
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) return CPU_COUNT(&allowed);
#endif
  return static_cast<int>(std::thread::hardware_concurrency());
}

// Where there is no limit, the quota reads "max" (version 2) or -1 (version 1).
int cpus_in_quota(std::istream& quota_file, std::istream& period_file) {
  int64_t quota = 0;
  int64_t period = 0;
  if (!(quota_file >> quota) || !(period_file >> period) || quota <= 0 || period <= 0)
    return kMaxThreads;
  return static_cast<int>(std::min<int64_t>(core::ceil_div(quota, period), kMaxThreads));
}

int cpus_in_cgroup() {
  std::ifstream quota("/sys/fs/cgroup/cpu/cpu.cfs_quota_us");
  std::ifstream period("/sys/fs/cgroup/cpu/cpu.cfs_period_us");
  int cpus = cpus_in_quota(quota, period);

  std::string group;
  std::ifstream memberships("/proc/self/cgroup");
  for (std::string line; std::getline(memberships, line);)
    if (line.starts_with("0::/")) group = line.substr(3);
  // Every ancestor's limit applies too.
  for (;; group.erase(group.rfind('/'))) {
    std::ifstream limit("/sys/fs/cgroup" + group + "/cpu.max");
    cpus = std::min(cpus, cpus_in_quota(limit, limit));
    if (group.empty()) return cpus;
  }
}

int default_count() {
  const char* variable = std::getenv("RAPT_NUM_THREADS");  // NOLINT(concurrency-mt-unsafe)
  const std::string_view text = variable != nullptr ? variable : "";
  int count = 0;
  const char* last = text.data() + text.size();
  const auto [end, error] = std::from_chars(text.data(), last, count);
  if (!text.empty() && (error != std::errc{} || end != last || count < 0))
    throw core::Error(core::Fault::value, "RAPT_NUM_THREADS is \"" + std::string(text) +
                                              "\", but must be a count of threads, or 0 for all");
  return count > 0 ? count : std::min(cpus_in_affinity(), cpus_in_cgroup());
}

}  // namespace

int num_threads() {
  int count = chosen_count.load(std::memory_order_relaxed);
  if (count > 0) return count;
  const int found = std::clamp(default_count(), 1, kMaxThreads);
  return chosen_count.compare_exchange_strong(count, found) ? found : count;
}

void set_num_threads(int count) {
  if (count < 0)
    throw core::Error(core::Fault::value, "the number of threads is " + std::to_string(count) +
                                              ", but must be positive, or 0 for the default");
  chosen_count = std::min(count, kMaxThreads);
}

}  // namespace rapt::cpu
