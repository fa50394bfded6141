// What the host does round a kernel that runs over the model.
#pragma once

#include <cuda_runtime.h>

#include <vector>

#include "tcgen05/device/lock.cuh"

namespace tcgen05_model {
namespace detail {

static __global__ void start_blocks(Block* all, Settings settings, uint32_t warps) {
  all_blocks = all;
  start(all[blockIdx.x].model, settings, blockIdx.x, warps);
}

struct Memory {
  Block* blocks = nullptr;
  int64_t capacity = 0, in_use = 0;
};
inline Memory memory;

}  // namespace detail

// One launch at a time, of a one-dimensional grid.
inline void before_launch(int64_t ctas, int threads, cudaStream_t stream) {
  using detail::Block, detail::memory;
  if (ctas > memory.capacity) {
    cudaFree(memory.blocks);
    memory = {};
    if (cudaMalloc(&memory.blocks, ctas * sizeof(Block)) != cudaSuccess) throw std::bad_alloc();
    memory.capacity = ctas;
  }
  memory.in_use = ctas;
  cudaMemset2DAsync(memory.blocks, sizeof(Block), 0,
                    sizeof(Block) - sizeof(Model) + sizeof(Control), ctas, stream);
  detail::start_blocks<<<ctas, 1, 0, stream>>>(memory.blocks, settings_from_environment(),
                                               threads / 32);
  // The kernel may start before the last one ends, and call the model before it waits for that.
  cudaStreamSynchronize(stream);
}

// Waits for the kernel. The result is the first block's fault, or empty.
inline std::string after_launch(cudaStream_t stream) {
  using detail::Block, detail::memory;
  struct Outcome {
    Fault fault;
    uint32_t live;
  };
  std::vector<Outcome> outcomes(memory.in_use);
  cudaMemcpy2DAsync(outcomes.data(), sizeof(Outcome), &memory.blocks->model.fault, sizeof(Block),
                    sizeof(Outcome), outcomes.size(), cudaMemcpyDeviceToHost, stream);
  if (const cudaError_t status = cudaStreamSynchronize(stream); status != cudaSuccess)
    return cudaGetErrorString(status);
  for (size_t block = 0; block < outcomes.size(); ++block) {
    const auto& [fault, live] = outcomes[block];
    if (fault.raised != 0 || live != 0)
      return "block " + std::to_string(block) + ", " +
             (fault.raised != 0 ? fault.text : "a thread did not call finish");
  }
  return {};
}

}  // namespace tcgen05_model
