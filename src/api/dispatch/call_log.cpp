#include "api/dispatch/call_log.hpp"

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <sstream>
#include <string>
#include <string_view>
#include <unordered_set>

#include "core/features.hpp"

namespace rapt::api {
namespace {

std::atomic<rapt_observer> current_observer = nullptr;

// Read once, as the library loads, so that calls do not pay for it.
const bool kPrints = []() noexcept {
  const char* setting = std::getenv("RAPT_LOG");
  return setting != nullptr && std::string_view(setting) == "1";
}();

std::string feature_names(const core::Problem& problem) {
  const core::Features features = core::features_of(problem);
  std::string names;
  for (size_t index = 0; index < core::kFeatureNames.size(); ++index) {
    if (features.has(static_cast<core::Feature>(index)))
      names.append(names.empty() ? "" : "; ").append(core::kFeatureNames[index]);
  }
  return names;
}

void print_once(const rapt_call& call) {
  std::ostringstream line;
  line << "rapt: " << call.kernel << " for batch " << call.batch << ", heads " << call.q_heads
       << '/' << call.kv_heads << ", queries " << call.queries << ", keys " << call.keys
       << ", head size " << call.head_size << '/' << call.v_head_size << " (" << call.features
       << ")\n";
  struct Printed {
    std::mutex mutex;
    std::unordered_set<std::string> lines;
  };
  static Printed& printed = *new Printed;  // never freed: another thread may call during exit
  const std::scoped_lock lock(printed.mutex);
  if (printed.lines.insert(line.str()).second) std::fputs(line.str().c_str(), stderr);
}

}  // namespace

void set_observer(rapt_observer observer) { current_observer = observer; }

void log_call(const core::Problem& problem, const core::Kernel& kernel) {
  const rapt_observer observer = current_observer;
  if (observer == nullptr && !kPrints) return;
  const std::string features = feature_names(problem);
  const rapt_call call{.size = sizeof(rapt_call),
                       .kernel = kernel.name,
                       .features = features.c_str(),
                       .batch = problem.batch,
                       .q_heads = problem.q_heads,
                       .kv_heads = problem.kv_heads,
                       .queries = problem.queries.capacity,
                       .keys = problem.keys.capacity,
                       .head_size = problem.qk_dim,
                       .v_head_size = problem.v_dim};
  if (kPrints) print_once(call);
  if (observer != nullptr) observer(&call);
}

}  // namespace rapt::api
