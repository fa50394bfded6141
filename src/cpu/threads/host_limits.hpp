// The limits that the host sets on a process's threads.
#pragma once

#include <climits>
#include <string>

namespace rapt::cpu {

inline constexpr int kNoLimit = INT_MAX;

// The lesser of OMP_NUM_THREADS and OMP_THREAD_LIMIT.
int threads_in_openmp_variables();

// The least CPU quota of the process's cgroups and their ancestors. /proc and /sys lie in `root`.
int cpus_in_cgroups(const std::string& root = "");

}  // namespace rapt::cpu
