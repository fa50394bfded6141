// The routines of one instruction set and one arithmetic.
#pragma once

#include "cpu/kernels/decode.hpp"
#include "cpu/kernels/prefill.hpp"
#include "cpu/kernels/tiny.hpp"
#include "cpu/schedule/remainder.hpp"

namespace rapt::cpu {

template <class S>
size_t scratch_bytes(const Job& job) {
  const core::WorkTile none;
  Arena arena;
  if (job.is_tiny) return Tiny<S>(*job.problem, none, arena), arena.used;
  const Tile<S> tile(job, none, arena);
  return greater(tile.template scratch_bytes<Prefill<S>>(arena),
                 tile.template scratch_bytes<Decode<S>>(arena));
}

template <class S, class MainLoop>
[[gnu::noinline]] void attend_with(const Job& job, const core::WorkTile& work, std::byte* scratch) {
  Arena arena{scratch};
  Tile<S> tile(job, work, arena);
  tile.template run<MainLoop>(arena);
}

template <class S>
void attend(const Job& job, const core::WorkTile& work, std::byte* scratch) {
  if (Arena arena{scratch}; job.is_tiny)
    return Tiny<S>(*job.problem, work, arena).attend(job.tiling.heads);
  if (job.decodes(work.sequence)) return attend_with<S, Decode<S>>(job, work, scratch);
  // Prefill takes whole vectors of rows, and decode may take the remainder.
  const Range valid = overlap(work.queries, {0, work.sequence.queries});
  const int32_t remainder = remainder_queries(
      job, S::kLanes, valid.size(), work.sequence.seen_by_any(valid).size() / work.splits);
  if (remainder == 0) return attend_with<S, Prefill<S>>(job, work, scratch);
  const int32_t boundary = valid.end - remainder;
  if (boundary > valid.begin)
    attend_with<S, Prefill<S>>(job, narrowed(job, work, {valid.begin, boundary}), scratch);
  attend_with<S, Decode<S>>(job, narrowed(job, work, {boundary, work.queries.end}), scratch);
}

template <class S>
consteval Routines make_routines() {
  return {.lanes = S::kLanes,
          .panel_rows = kPanelVectors * S::kLanes,
          .reading = S::kIsWide ? kZen4Reading : kZen3Reading,
          .scratch_bytes = scratch_bytes<S>,
          .partial_bytes = Partial<S>::bytes,
          .attend = attend<S>,
          .combine = combine<S>};
}

}  // namespace rapt::cpu
