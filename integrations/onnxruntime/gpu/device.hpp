// What an ONNX Runtime without a CUDA provider needs in order to use a GPU.
#pragma once

#include "onnxruntime/api.hpp"

namespace rapt::ort::gpu {

// The PCI vendor number, by which ONNX Runtime knows CUDA memory.
inline constexpr uint32_t kNvidia = 0x10de;

// `memory` must outlast the allocator.
OrtAllocator* make_allocator(const OrtMemoryInfo* memory);
void release_allocator(OrtAllocator* allocator);

// ONNX Runtime releases these two itself.
OrtDataTransferImpl* make_transfer();
OrtSyncStreamImpl* make_stream(const OrtMemoryDevice* device);

}  // namespace rapt::ort::gpu
