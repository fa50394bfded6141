// Looking for entries of the page table that name no page of the pool.
#pragma once

#include "core/schedule/tiling.hpp"
#include "cuda/ptx/warp.cuh"

namespace rapt::cuda {

// Whether this thread finds one. `Threads` threads check a sequence's entries for `pages`.
template <int Threads, int InFlight>
RAPT_DEVICE bool finds_bad_page(const core::PageTable& table, int32_t sequence, core::Range pages) {
  const uint32_t end = pages.end;
  bool bad = false;
#pragma unroll 1
  for (uint32_t first = pages.begin + threadIdx.x % Threads; first < end;
       first += InFlight * Threads) {
    int64_t entries[InFlight];
#pragma unroll
    for (int i = 0; i < InFlight; ++i)
      entries[i] = core::page_entry(table, sequence, min(first + i * Threads, end - 1));
#pragma unroll
    for (const int64_t entry : entries) bad |= !core::is_in_pool(table, entry);
  }
  return bad;
}

// The same for one of `parts` parts of all the entries that the sequence reaches.
template <int Threads, int InFlight>
RAPT_DEVICE bool finds_bad_page(const core::PageTable& table, const core::Sequence& sequence,
                                int32_t part, int32_t parts) {
  return finds_bad_page<Threads, InFlight>(
      table, sequence.index, core::part_of(core::pages_holding(table, sequence.keys), part, parts));
}

}  // namespace rapt::cuda
