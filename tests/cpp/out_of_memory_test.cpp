// Running out of memory. It has a program of its own, in which the linker wraps the allocator.
#include <gtest/gtest.h>
#include <sys/resource.h>
#include <unistd.h>

#include <cstdlib>
#include <fstream>
#include <thread>

#include "ramp_calls.hpp"

namespace {

// Of this thread's allocations, those numbered from `first_failure` to `last_failure` fail.
thread_local int64_t allocations = 0;
thread_local int64_t first_failure = INT64_MAX;
thread_local int64_t last_failure = INT64_MAX;

bool next_fails() {
  const int64_t number = allocations++;
  return first_failure <= number && number <= last_failure;
}

void* or_throw(void* memory) { return memory != nullptr ? memory : throw std::bad_alloc(); }

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier): the linker's --wrap sets these names
extern "C" {
void* __real_malloc(size_t bytes);
void* __real_aligned_alloc(size_t alignment, size_t bytes);

void* __wrap_malloc(size_t bytes) { return next_fails() ? nullptr : __real_malloc(bytes); }
void* __wrap_aligned_alloc(size_t alignment, size_t bytes) {
  return next_fails() ? nullptr : __real_aligned_alloc(alignment, bytes);
}
}
// NOLINTEND(bugprone-reserved-identifier)

// The standard library's own allocations come through these.
void* operator new(size_t bytes) { return or_throw(__wrap_malloc(bytes)); }
void* operator new(size_t bytes, std::align_val_t alignment, const std::nothrow_t&) noexcept {
  return __wrap_aligned_alloc(static_cast<size_t>(alignment), bytes);
}
[[gnu::noinline]] void operator delete(void* memory) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete(void* memory, size_t) noexcept { std::free(memory); }

namespace rapt::testing {
namespace {

// Whether the call got as far as allocation number `first`. A new thread has kept no memory.
bool survives(RampCalls& calls, RampCalls::Call call, int64_t first, int64_t last) {
  bool reached = false;
  std::thread([&] {
    allocations = 0;
    first_failure = first;
    last_failure = last;
    const RampCalls::Outcome outcome = (calls.*call)();
    first_failure = INT64_MAX;
    reached = allocations > first;
    SCOPED_TRACE("allocations " + std::to_string(first) + " to " + std::to_string(last));
    if (outcome.status == RAPT_OK) {
      EXPECT_TRUE(outcome.right) << rapt_last_error();
    } else {
      EXPECT_EQ(outcome.status, RAPT_ERROR_MEMORY);
      EXPECT_PRED_FORMAT2(::testing::IsSubstring, "memory", rapt_last_error());
    }
    EXPECT_TRUE(calls.works(call)) << rapt_last_error();
  }).join();
  return reached;
}

TEST(OutOfMemory, EachAllocationOfEachCallMayFail) {
  RampCalls calls;
  int64_t failures = 0;
  for (const RampCalls::Call call : RampCalls::kAll) {
    for (const bool for_good : {false, true}) {
      for (int64_t first = 0;; ++first, ++failures) {
        // The default count is found anew, or the pool may have to grow.
        set_num_threads(for_good ? 0 : 2 + static_cast<int32_t>(first));
        if (!survives(calls, call, first, for_good ? INT64_MAX : first)) break;
      }
    }
  }
  EXPECT_GT(failures, 50);
}

TEST(OutOfMemory, ACallPastTheAddressSpaceLimitFailsAndOthersWork) {
  constexpr int64_t kRows = 512;
  constexpr int64_t kKeys = 8192;
  constexpr int64_t kDim = 1024;
  const float one = 1;
  const auto ones = [&](int64_t tokens, int64_t dim) {
    return Tensor(&one, {1, 1, tokens, dim}).with_strides({0, 0, 0, 0});
  };
  std::vector<float> out(kRows * kDim, -1);
  // It has 128 MB of partial results.
  const auto attend = [&] {
    attention(ones(kRows, 1), ones(kKeys, 1), ones(kKeys, kDim), {out.data(), {1, 1, kRows, kDim}},
              {.num_splits = 64});
  };
  rlimit before{};
  ASSERT_EQ(getrlimit(RLIMIT_AS, &before), 0);
  rlim_t pages = 0;
  std::ifstream("/proc/self/statm") >> pages;
  const rlimit tight{pages * getpagesize() + (32 << 20), before.rlim_max};
  ASSERT_EQ(setrlimit(RLIMIT_AS, &tight), 0);
  EXPECT_THROW(attend(), Error);
  EXPECT_PRED_FORMAT2(::testing::IsSubstring, "a lower num_splits", rapt_last_error());
  EXPECT_EQ(std::count(out.begin(), out.end(), -1.0F), kRows * kDim);
  EXPECT_TRUE(RampCalls().works(&RampCalls::attention));
  ASSERT_EQ(setrlimit(RLIMIT_AS, &before), 0);
  EXPECT_TRUE(RampCalls().all_work());
}

}  // namespace
}  // namespace rapt::testing
