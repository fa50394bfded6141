// The routines of one instruction set and one arithmetic.
#pragma once

#include "cpu/tile/decode.hpp"
#include "cpu/tile/prefill.hpp"

namespace rapt::cpu {

template <class S>
size_t scratch_bytes(const Job& job) {
  const core::Work none;
  Arena arena;
  const Tile<S> tile(job, none, arena);
  return greater(tile.template scratch_bytes<Prefill<S>>(arena),
                 tile.template scratch_bytes<Decode<S>>(arena));
}

template <class S>
void attend(const Job& job, const core::Work& work, std::byte* scratch) {
  Arena arena{scratch};
  Tile<S> tile(job, work, arena);
  if (work.sequence.queries <= job.decode_queries) {
    tile.template run<Decode<S>>(arena);
  } else {
    tile.template run<Prefill<S>>(arena);
  }
}

template <class S>
consteval Routines make_routines() {
  return {.lanes = S::kLanes,
          .panel_rows = kPanelVectors * S::kLanes,
          .decode_rows = lesser(3 * S::kLanes, 32),
          .scratch_bytes = scratch_bytes<S>,
          .partial_bytes = Partial<S>::bytes,
          .attend = attend<S>,
          .combine = combine<S>};
}

}  // namespace rapt::cpu
