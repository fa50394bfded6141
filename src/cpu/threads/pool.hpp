// Running a loop on several threads.
#pragma once

#include "core/kernel.hpp"

namespace rapt::cpu {

// Also of a host's pool, which may claim any number: each thread is given scratch memory.
inline constexpr int kMaxThreads = 1024;

// The most threads that a loop can run on: those of the host's pool, or else num_threads()
// within any limit of the host's.
int available_threads(const core::HostThreads& host);

using LoopBody = void (*)(const void* context, int64_t index, int worker);

void run_loop(const core::HostThreads& host, int workers, int64_t count, LoopBody body,
              const void* context);

// Calls body(index, worker) once for each index below `count`, and returns when all have ended.
// At most `workers` threads take indices from the front. `worker` is below that number and never in
// use by two threads at once, so it can name scratch memory. The body must not throw.
template <class Body>
void parallel_for(const core::HostThreads& host, int workers, int64_t count, const Body& body) {
  const LoopBody call = [](const void* context, int64_t index, int worker) {
    (*static_cast<const Body*>(context))(index, worker);
  };
  run_loop(host, workers, count, call, &body);
}

// Calls body(index), on all the available threads.
template <class Body>
void parallel_for(const core::HostThreads& host, int64_t count, const Body& body) {
  parallel_for(host, available_threads(host), count, [&](int64_t index, int) { body(index); });
}

}  // namespace rapt::cpu
