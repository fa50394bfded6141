// How many threads the library's own pool may use.
#include <algorithm>
#include <atomic>
#include <charconv>
#include <cstdlib>
#include <string>
#include <string_view>
#include <thread>

#ifdef __linux__
#include <sched.h>
#endif

#include "cpu/backend.hpp"
#include "cpu/threads/host_limits.hpp"
#include "cpu/threads/pool.hpp"

namespace rapt::cpu {
namespace {

std::atomic<int> chosen_count{0};

int cpus_in_affinity() {
#ifdef __linux__
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) return CPU_COUNT(&allowed);
#endif
  return static_cast<int>(std::thread::hardware_concurrency());
}

int default_count() {
  const char* variable = std::getenv("RAPT_NUM_THREADS");  // NOLINT(concurrency-mt-unsafe)
  std::string_view text = variable != nullptr ? variable : "";
  text.remove_prefix(std::min(text.find_first_not_of(" \t"), text.size()));
  text = text.substr(0, text.find_last_not_of(" \t\r\n") + 1);
  int count = 0;
  const char* last = text.data() + text.size();
  const auto [end, error] = std::from_chars(text.data(), last, count);
  if (!text.empty() && (error != std::errc{} || end != last || count < 0))
    throw core::Error(core::Fault::value, "RAPT_NUM_THREADS is \"" + std::string(text) +
                                              "\", but must be a count of threads, or 0 for all");
  return count > 0
             ? count
             : std::min({cpus_in_affinity(), cpus_in_cgroups(), threads_in_openmp_variables()});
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
