#include "cpu/threads/host_limits.hpp"

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <sstream>

#include "core/portable.hpp"

namespace rapt::cpu {
namespace {

// A list, such as "4,2", starts with the outermost level. The variable is not rapt's, so a bad
// value is ignored, as OpenMP's runtimes ignore it.
int threads_in_variable(const char* name) {
  const char* text = std::getenv(name);  // NOLINT(concurrency-mt-unsafe)
  std::istringstream words(text != nullptr ? text : "");
  int count = 0;
  char next = ',';
  words >> count >> next;
  return count > 0 && next == ',' ? count : kNoLimit;
}

// Where there is no limit, the quota reads "max" (version 2) or -1 (version 1).
int cpus_in_quota(std::istream& quota_file, std::istream& period_file) {
  int64_t quota = 0;
  int64_t period = 0;
  if (!(quota_file >> quota) || !(period_file >> period) || quota <= 0 || period <= 0)
    return kNoLimit;
  return static_cast<int>(std::min<int64_t>(core::ceil_div(quota, period), kNoLimit));
}

int cpus_in_folder(const std::string& folder) {
  std::ifstream limit(folder + "/cpu.max");
  std::ifstream quota(folder + "/cpu.cfs_quota_us");
  std::ifstream period(folder + "/cpu.cfs_period_us");
  return std::min(cpus_in_quota(limit, limit), cpus_in_quota(quota, period));
}

// A container may mount only its own branch of a hierarchy, and still see whole paths in /proc.
std::string below_mount(const std::string& root, const std::string& mount, std::string group) {
  std::ifstream mounts(root + "/proc/self/mountinfo");
  for (std::string line; std::getline(mounts, line);) {
    std::string skipped;
    std::string branch;
    std::string place;
    std::istringstream(line) >> skipped >> skipped >> skipped >> branch >> place;
    if (place == mount && (group + '/').starts_with(branch + '/'))
      return group.substr(branch.size());
  }
  return group;
}

int cpus_in_hierarchy(const std::string& root, const std::string& mount, const std::string& path) {
  int cpus = kNoLimit;
  const std::string mount_point = root + mount;
  for (std::string group = below_mount(root, mount, path);; group.erase(group.rfind('/'))) {
    cpus = std::min(cpus, cpus_in_folder(mount_point + group));
    if (!group.starts_with('/')) return cpus;
  }
}

}  // namespace

int threads_in_openmp_variables() {
  return std::min(threads_in_variable("OMP_NUM_THREADS"), threads_in_variable("OMP_THREAD_LIMIT"));
}

int cpus_in_cgroups(const std::string& root) {
  const std::string base = "/sys/fs/cgroup";
  int cpus = std::min(cpus_in_folder(root + base), cpus_in_folder(root + base + "/cpu"));
  std::ifstream memberships(root + "/proc/self/cgroup");
  // A line is "number:controllers:path". Version 2 names no controllers.
  for (std::string number, controllers, path; std::getline(memberships, number, ':') &&
                                              std::getline(memberships, controllers, ':') &&
                                              std::getline(memberships, path);) {
    if (controllers.empty()) {
      cpus = std::min(cpus, cpus_in_hierarchy(root, base, path));
    } else if ((',' + controllers + ',').find(",cpu,") != std::string::npos) {
      for (const std::string& mount : {base + "/cpu", (base + '/').append(controllers)})
        cpus = std::min(cpus, cpus_in_hierarchy(root, mount, path));
    }
  }
  return cpus;
}

}  // namespace rapt::cpu
