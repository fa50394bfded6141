// Hopper's way out of the registers: stmatrix to shared memory, and TMA from there.
#pragma once

#include <cuda.h>

#include "cuda/ptx/warp.cuh"

namespace rapt::cuda::ptx {

// The reverse of load_matrices.
RAPT_DEVICE void store_matrices(uint32_t row, const uint32_t (&from)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(row),
               "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3])
               : "memory");
}

// What lies outside the tensor is left out.
RAPT_DEVICE void store_box(const CUtensorMap& map, uint32_t from, int column, int head, int token,
                           int outer) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%2, %3, %4, %5}], [%1];" ::"l"(
          &map),
      "r"(from), "r"(column), "r"(head), "r"(token), "r"(outer)
      : "memory");
}

RAPT_DEVICE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Until this thread's stores have read their shared memory.
RAPT_DEVICE void wait_for_stores() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

}  // namespace rapt::cuda::ptx
