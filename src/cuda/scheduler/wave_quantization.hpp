// Cuts the last lanes of a uniform problem finely, where whole items would leave most workers idle
// through a last wave.
#pragma once

#include <initializer_list>

#include "core/schedule/schedule.hpp"

namespace rapt::core {

namespace detail {

struct Items {
  int64_t count = 0;
  float steps = 0;  // of each
};

inline Items items_of(const Load& lane, int64_t lanes, int32_t splits) {
  return {lanes * lane.tiles * splits, forecast_of(lane, splits).longest};
}

// When the last item ends, if each worker takes the next as it becomes free.
inline float end_of(Items head, Items tail, int32_t workers) {
  const int64_t late = head.count % workers;
  const int64_t waves = head.count / workers;
  float early_end = static_cast<float>(waves) * head.steps;
  float late_end = late > 0 ? early_end + head.steps : 0;
  for (int64_t left = tail.count; left > 0;) {
    const bool early = late == 0 || early_end <= late_end;
    (early ? early_end : late_end) += tail.steps;
    left -= early ? workers - late : late;
  }
  return greater(early_end, late_end);
}

}  // namespace detail

inline UniformRuns plan_with_tail(const Problem& problem, const Tiling& tiling,
                                  const Machine& machine) {
  constexpr int32_t kFewestSteps = 12;  // shorter items gain less than a combine costs
  constexpr int32_t kMostWaves = 16;    // after more, the last one hardly counts
  const Run whole = plan_uniform(problem, tiling, machine);
  UniformRuns best{whole, {{}, whole.counts(tiling), 0}};

  Load lane = load_of(whole.sequence, tiling);
  lane.tiles /= tiling.head_groups;
  const int64_t lanes = whole.batch_heads(tiling);
  const int64_t tiles = lanes * lane.tiles;
  const bool even = lane.most_steps - lane.mean_steps <= lane.mean_steps / 4;
  if (!splits_follow_batch(problem) || !even || lane.mean_steps < kFewestSteps || tiles == 0 ||
      tiles > int64_t{kMostWaves} * machine.workers)
    return best;

  float soonest = detail::end_of(detail::items_of(lane, lanes, whole.splits), {}, machine.workers) +
                  (whole.splits > 1 ? machine.combine_steps : 0);
  soonest *= kWorthwhile;
  const auto consider = [&](int32_t head_splits, int32_t tail_splits) {
    const int64_t in_whole_waves = tiles * head_splits / machine.workers * machine.workers;
    const int64_t head_lanes = in_whole_waves / (lane.tiles * head_splits);
    if (head_lanes == 0 || head_lanes == lanes || lane.mean_steps < 2 * tail_splits) return;
    const detail::Items tail = detail::items_of(lane, lanes - head_lanes, tail_splits);
    if (tail.count > int64_t{kMaxWaves} * machine.workers) return;
    const float end =
        detail::end_of(detail::items_of(lane, head_lanes, head_splits), tail, machine.workers) +
        machine.combine_steps;
    if (end >= soonest) return;
    soonest = end;
    best = {whole.slice(tiling, 0, head_lanes, head_splits),
            whole.slice(tiling, head_lanes, lanes, tail_splits)};
    best.last_wave.before = best.full_waves.counts(tiling);
  };
  // Under a wave of tiles, the head is split as well, into just enough parts to fill one.
  const auto head_splits = static_cast<int32_t>(ceil_div<int64_t>(machine.workers, tiles));
  for (const int32_t finer : {2, 3, 4, 6, 8, 12, 16})
    if (head_splits * finer <= kMaxSplits) consider(head_splits, head_splits * finer);
  return best;
}

}  // namespace rapt::core
