// The host's limits on threads, read from variables and from made-up cgroup trees.
#include "cpu/threads/host_limits.hpp"

#include <gtest/gtest.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>

#include "cpu/backend.hpp"

namespace rapt::cpu {
namespace {

class HostLimits : public testing::Test {
 protected:
  void SetUp() override { TearDown(); }
  void TearDown() override {
    std::filesystem::remove_all(root_);
    for (const char* name : {"OMP_NUM_THREADS", "OMP_THREAD_LIMIT", "RAPT_NUM_THREADS"})
      unsetenv(name);
    set_num_threads(0);
  }

  void write(const std::string& path, const std::string& text) const {
    const std::filesystem::path file = root_ + path;
    std::filesystem::create_directories(file.parent_path());
    std::ofstream(file) << text << '\n';
  }

  void limit_v1(const std::string& group, int quota) const {
    write("/sys/fs/cgroup/" + group + "/cpu.cfs_quota_us", std::to_string(quota));
    write("/sys/fs/cgroup/" + group + "/cpu.cfs_period_us", "100000");
  }

  std::string root_ = testing::TempDir() + "rapt_limits_" + std::to_string(getpid());
};

TEST_F(HostLimits, OpenMpVariablesAreReadAsPeopleWriteThem) {
  for (const char* text : {"4", " 4 ", "4,2", "4 , 2", "+4", "04\n"}) {
    setenv("OMP_NUM_THREADS", text, 1);
    EXPECT_EQ(threads_in_openmp_variables(), 4) << text;
  }
  setenv("OMP_THREAD_LIMIT", "3", 1);
  EXPECT_EQ(threads_in_openmp_variables(), 3);
  unsetenv("OMP_THREAD_LIMIT");
  for (const char* text : {"", "0", "-1", "many", "4x", "99999999999"}) {
    setenv("OMP_NUM_THREADS", text, 1);
    EXPECT_EQ(threads_in_openmp_variables(), kNoLimit) << text;
  }
}

TEST_F(HostLimits, RaptsOwnSettingComesFirst) {
  setenv("OMP_NUM_THREADS", "1", 1);
  EXPECT_EQ(num_threads(), 1);
  set_num_threads(5);
  EXPECT_EQ(num_threads(), 5);
  setenv("RAPT_NUM_THREADS", " 3 ", 1);
  set_num_threads(0);
  EXPECT_EQ(num_threads(), 3);
}

TEST_F(HostLimits, AVersion1QuotaCountsAtAnyLevel) {
  EXPECT_EQ(cpus_in_cgroups(root_), kNoLimit);
  write("/proc/self/cgroup", "5:cpuset:/other\n4:cpu,cpuacct:/jobs/a:b/step\n0::/");
  limit_v1("cpu,cpuacct", -1);
  limit_v1("cpu,cpuacct/other", 100000);
  limit_v1("cpu,cpuacct/jobs/a:b/step", 800000);
  EXPECT_EQ(cpus_in_cgroups(root_), 8);
  limit_v1("cpu,cpuacct/jobs", 250000);
  EXPECT_EQ(cpus_in_cgroups(root_), 3);
}

TEST_F(HostLimits, AVersion2QuotaCountsAtAnyLevel) {
  write("/proc/self/cgroup", "0::/jobs/step");
  write("/sys/fs/cgroup/jobs/step/cpu.max", "max 100000");
  EXPECT_EQ(cpus_in_cgroups(root_), kNoLimit);
  write("/sys/fs/cgroup/jobs/cpu.max", "50000 100000");
  EXPECT_EQ(cpus_in_cgroups(root_), 1);
}

TEST_F(HostLimits, AContainerMayMountOnlyItsBranch) {
  write("/proc/self/cgroup", "4:cpu:/docker/abc/step");
  write("/proc/self/mountinfo", "30 25 0:26 /docker/abc /sys/fs/cgroup/cpu rw - cgroup cgroup cpu");
  limit_v1("cpu", 600000);
  limit_v1("cpu/step", 200000);
  EXPECT_EQ(cpus_in_cgroups(root_), 2);
}

}  // namespace
}  // namespace rapt::cpu
