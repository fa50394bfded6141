// All that the plugin asks of CUDA. The tests put a mock in host memory in its place.
#pragma once

#include <cstddef>

#include "onnxruntime/scatter.hpp"

namespace rapt::ort::gpu {

struct Stream {
  int device = 0;
  void* handle = nullptr;
};

// Throws, with the reason, where there is no GPU.
int count();

// A device has one stream, for all its sessions. So memory that is freed while work on it is still
// queued can be handed out again at once.
Stream stream_of(int device);
void synchronize(const Stream& stream);

// Null if the device is full.
void* allocate(int device, size_t bytes);
// Waits for the work that may use the memory.
void release(int device, void* memory) noexcept;

// Both only queue their work. Either side of a copy may be host memory.
void copy(const Stream& stream, void* to, const void* from, size_t bytes);
void scatter(const Stream& stream, const Scatter& scatter);

}  // namespace rapt::ort::gpu
