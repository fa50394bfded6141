// Where a kernel's workspace comes from.
#include "api/dispatch/execution.hpp"

#include <gtest/gtest.h>

#include <vector>

#include "rapt/rapt.hpp"

namespace rapt::api {
namespace {

constexpr size_t kBytes = 1000;
constexpr rapt_tensor kAbsent{};
const Tensor kFirst({"q"}, kAbsent);
const Footprint kNoTensors{kFirst, {}, {}};

bool aligned(const void* address) {
  return reinterpret_cast<uintptr_t>(address) % core::kWorkspaceAlignment == 0;
}

void expect_workspace_inside(const Context& context, const auto& find_block) {
  Execution execution(&context, cpu_device);
  execution.reserve_workspace(kBytes, kNoTensors);
  const auto* workspace = static_cast<char*>(execution.launch().workspace);
  const char* block = find_block();
  EXPECT_TRUE(aligned(workspace));
  EXPECT_TRUE(block <= workspace && workspace + kBytes <= block + padded_workspace(kBytes));
}

TEST(Workspace, TheCallersMayHaveAnyAlignment) {
  std::vector<char> memory(2 * kBytes);
  Context context;
  context.workspace_bytes = padded_workspace(kBytes);
  for (size_t shift = 0; shift <= core::kWorkspaceAlignment; ++shift) {
    context.workspace = &memory[shift];
    expect_workspace_inside(context, [&] { return &memory[shift]; });
  }
}

TEST(Workspace, TheAllocatorIsAskedOnceIfItIsTooSmall) {
  std::vector<std::vector<char>> blocks;
  std::vector<char> small(kBytes);
  Context context;
  context.workspace = small.data();
  context.workspace_bytes = small.size();
  context.allocator = &blocks;
  context.allocate = [](void* list, size_t bytes) -> void* {
    return static_cast<decltype(blocks)*>(list)->emplace_back(bytes).data();
  };
  expect_workspace_inside(context, [&] { return blocks.at(0).data(); });
  Execution(&context, cpu_device).reserve_workspace(0, kNoTensors);
  EXPECT_EQ(blocks.size(), 1U);
}

TEST(Workspace, AFailedAllocationIsAnError) {
  Context context;
  context.allocate = [](void*, size_t) -> void* { return nullptr; };
  EXPECT_THROW(Execution(&context, cpu_device).reserve_workspace(kBytes, kNoTensors), core::Error);
}

TEST(Workspace, TheCpuFallsBackOnTheHeap) {
  Execution execution(nullptr, cpu_device);
  execution.reserve_workspace(kBytes, kNoTensors);
  ASSERT_NE(execution.launch().workspace, nullptr);
  EXPECT_TRUE(aligned(execution.launch().workspace));
}

}  // namespace
}  // namespace rapt::api
