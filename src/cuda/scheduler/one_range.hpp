// The schedule of decode's one-range kernel, in which a CTA has one work range and finds it in a
// few instructions. A CTA group here has a CTA for each KV head. Each unit, which is a dense
// sequence or a packed row, gets the same number of groups. In a small batch each query tile gets a
// number in proportion to its keys instead.
#pragma once

#include "core/formats/scales.hpp"
#include "cuda/scheduler/fixed_split.hpp"
#include "cuda/scheduler/sequence_splits.hpp"
#include "cuda/scheduler/small_divisor.hpp"

namespace rapt::cuda {

// Up to so many KV blocks take less time than a fix-up would save.
inline constexpr uint32_t kMostUnsplitBlocks = 2;

// For so many steps of 16 keys. A multiprocessor reads too slowly to wait for more than four, until
// the fix-up would need a second round. Past 32 splits, that takes longer than a few more KV
// blocks.
RAPT_SHARED uint32_t useful_splits(uint32_t steps, uint32_t warps) {
  const uint32_t blocks = (steps + warps - 1) / warps;
  const uint32_t few = core::lesser((steps + 3) / 4, 16U);
  const uint32_t many = core::greater(core::lesser(blocks, 32U), blocks / 4);
  return steps <= 4 * kMostUnsplitBlocks ? 1 : core::greater(few, many);
}

// With a lane for each sequence, a warp can share out the groups.
inline constexpr int32_t kMostProportionalSequences = 32;

struct OneRangeGrid {
  int32_t warps = 0;  // of a CTA; 0 where the stream-K kernel would be faster
  uint32_t groups = 0;
  SmallDivisor kv_heads;
  SmallDivisor tile_queries;
  SmallDivisor groups_per_unit;  // in the mean
  bool proportional = false;
  SequenceSplits sequence_splits;

  [[nodiscard]] int64_t ctas() const { return int64_t{groups} * kv_heads.value; }
  [[nodiscard]] bool may_split() const { return proportional || groups_per_unit.value > 1; }
  RAPT_SHARED bool splits_by_sequence() const { return sequence_splits.wanted > 0; }
};

inline core::Tiling make_one_range_tiling(const core::Problem& problem, int32_t warps) {
  const auto queries = static_cast<int32_t>(core::lesser<int64_t>(problem.queries.capacity, 16));
  return make_decode_tiling(problem, queries, 16, 16 * warps);
}

// The warps that a multiprocessor holds. Narrow rows need more, to keep as many bytes in flight,
// unless those wait in shared memory.
constexpr int one_range_warps(int32_t head_size, bool in_bytes = false) {
  return head_size <= 64 && !in_bytes ? 16 : 8;
}

inline int one_range_warps(const core::Problem& problem) {
  return one_range_warps(core::greater(problem.qk_dim, problem.v_dim),
                         core::is_quantized(problem.k));
}

// The packed rows at which a query tile may start, or the most tiles that a warp may find.
inline int64_t count_units(const core::Problem& problem, const core::Tiling& tiling, bool by_warp) {
  if (problem.queries.storage != core::Storage::packed) return problem.batch;
  const int64_t rows = problem.queries.capacity;
  const int64_t filled = core::lesser<int64_t>(problem.batch, rows);
  return by_warp
             ? core::lesser(filled + (rows - filled) / tiling.tokens,
                            filled * core::ceil_div<int64_t>(problem.served.most, tiling.tokens))
             : rows;
}

inline bool is_ragged(const core::Problem& problem) {
  return problem.keys.lens && problem.batch > 1;
}

// It has no warps where there are no rows, or a count would not fit 32 bits.
inline OneRangeGrid make_one_range_grid(const core::Problem& problem, int32_t multiprocessors,
                                        int32_t warps) {
  constexpr int64_t kMostSplits = 64;
  constexpr int64_t kMostBlocksOfOneGroup = 8;
  const core::Tiling tiling = make_one_range_tiling(problem, warps);
  const int64_t resident = multiprocessors * one_range_warps(problem) / warps / problem.kv_heads;
  const int64_t blocks = core::ceil_div<int64_t>(most_keys_in_reach(problem, tiling), tiling.keys);
  const int64_t most_splits =
      warps == 1 || blocks <= kMostUnsplitBlocks ? 1 : core::lesser(blocks, kMostSplits);
  const bool few = warps > 1 && problem.batch <= kMostProportionalSequences;
  const int64_t units = count_units(problem, tiling, few);
  if (units == 0) return {};

  // Lengths can be evened out only with spare groups, even if those have to wait for their turn.
  OneRangeGrid grid;
  grid.warps = warps;
  const int64_t least = few && is_ragged(problem) && blocks > kMostBlocksOfOneGroup ? 2 : 1;
  int64_t each = core::clamp(resident / units, least, most_splits);
  if (problem.batch_invariant) {
    grid.sequence_splits = make_sequence_splits(problem, tiling);
    each = grid.sequence_splits.most;
  }
  grid.proportional =
      few && (problem.queries.storage == core::Storage::packed || (is_ragged(problem) && each > 1));
  int64_t groups = units * each;
  if (grid.proportional && !problem.batch_invariant)
    groups = core::greater(groups, core::lesser(resident, units * most_splits));
  if (groups * problem.kv_heads * core::greater<int64_t>(problem.kv_heads, each) >= INT32_MAX ||
      (grid.proportional && units * blocks >= INT32_MAX))
    return {};
  grid.groups = static_cast<uint32_t>(groups);
  grid.kv_heads = SmallDivisor(problem.kv_heads);
  grid.tile_queries = SmallDivisor(tiling.tokens);
  grid.groups_per_unit = SmallDivisor(each);
  return grid;
}

// Forecasts of a call's time, for keys at their capacity. The unit is a warp's step of 16 keys
// while the memory is idle.
class DecodeForecast {
 public:
  DecodeForecast(const core::Problem& problem, int32_t multiprocessors)
      : problem_(problem),
        multiprocessors_(multiprocessors),
        head_size_(core::greater(problem.qk_dim, problem.v_dim)),
        all_warps_(multiprocessors * one_range_warps(problem)),
        keys_(most_keys_in_reach(problem, make_one_range_tiling(problem, 1))),
        waves_of_4_(4.0 * problem.batch * problem.kv_heads / all_warps_) {}

  [[nodiscard]] double of_stream_k() const {
    const double steps = real(core::ceil_div<int64_t>(keys_, 64));
    const double fixup = waves_of_4_ < 1.0 / 16 ? 3.5 : 1.5;
    const double ends = is_ragged(problem_) ? kRaggedStreamKEnds : kStreamKEnds;
    // Its start counts for more where the lengths may lie far below the capacity.
    const double busy_step = is_ragged(problem_) ? 1.03 * kBusyStep : kBusyStep;
    return core::greater(
               waves_of_4_ * steps * busy_step + ends * core::greater(waves_of_4_ / 2, 1.0),
               waves_of_4_ * (steps + ends)) +
           fixup;
  }

  [[nodiscard]] double of(const OneRangeGrid& grid) const {
    constexpr int64_t kMostKeysOfOneWarp = 1024;
    const int64_t splits = grid.groups_per_unit.value;
    const int64_t blocks = core::ceil_div<int64_t>(keys_, 16 * grid.warps);
    const double steps = real(core::ceil_div(blocks, splits));
    // With 8 bits no CTA has one warp, and for narrow rows the stream-K kernel has more warps.
    constexpr double kMostNarrowSteps = 16;
    const bool needs_more_warps =
        head_size_ <= 64 && waves_of_4_ * real(keys_) / 64 > kMostNarrowSteps;
    if (core::is_quantized(problem_.k) && (grid.warps == 1 || needs_more_warps)) return INFINITY;
    if ((grid.warps == 1 && keys_ > kMostKeysOfOneWarp) || may_be_held_up(grid, steps))
      return INFINITY;

    // Only another CTA on the multiprocessor can hide a range's ends.
    const int64_t resident = all_warps_ / grid.warps;
    const int64_t ctas = grid.ctas();
    const bool hidden = resident > multiprocessors_ && ctas > resident;
    const double longest = grid.proportional && splits > 1 ? steps + steps / real(splits) : steps;
    const auto wave = [&](int64_t busy) {
      const double reading = steps * kBusyStep * real(busy) / real(resident);
      return hidden ? core::greater(reading, longest + kRangeEnds)
                    : core::greater(reading, longest) + kRangeEnds;
    };
    // Ragged ranges end at different times, so they form no waves.
    const bool flows = is_ragged(problem_) && ctas > resident && grid.warps == 4;
    double time = flows ? real(ctas) / real(resident) * wave(resident)
                        : real(ctas / resident) * wave(resident) +
                              (ctas % resident > 0 ? wave(ctas % resident) : 0);
    time += (hidden ? kRangeEnds : 0) + (grid.warps == 8 ? kWideStart : 0);
    const int64_t most_splits = is_ragged(problem_) && grid.proportional ? 2 * splits : splits;
    return splits > 1 ? time + fixup(grid.warps, core::lesser(most_splits, blocks)) : time;
  }

 private:
  static constexpr double kBusyStep = 1.5;         // with every warp of the GPU reading
  static constexpr double kRangeEnds = 1.5;        // starting and finishing a work range
  static constexpr double kStreamKEnds = 3;        // the same in the stream-K kernel
  static constexpr double kRaggedStreamKEnds = 8;  // where a CTA must count, and has several ranges
  static constexpr double kWideStart = 0.3;        // two warps share each scheduler

  static double real(int64_t count) { return static_cast<double>(count); }

  // Whether the lengths could give one CTA far more to do than the others.
  [[nodiscard]] bool may_be_held_up(const OneRangeGrid& grid, double steps) const {
    constexpr int64_t kEnoughToShareOut = 6;
    constexpr double kMostSteps = 16;
    constexpr double kMostWideSteps =
        3;  // one multiprocessor reads no faster for having more warps
    if (!is_ragged(problem_)) return false;
    const int64_t splits = grid.groups_per_unit.value;
    if (grid.warps == 1) return steps > core::greater(6.0, waves_of_4_ * kStreamKEnds);
    const bool one_wave = grid.ctas() * grid.warps <= all_warps_;
    if (grid.warps == 8 && steps > kMostWideSteps && (!one_wave || splits < 3)) return true;
    if (grid.proportional && splits > 1 && one_wave)
      return splits < kEnoughToShareOut && steps > 2 * kMostSteps * real(splits - 1);
    return steps > core::greater(kMostSteps, waves_of_4_ * kStreamKEnds);
  }

  // A round merges 16 splits of a vector for each thread.
  [[nodiscard]] double fixup(int32_t warps, int64_t splits) const {
    constexpr double kRound = 0.5;
    const bool packed = problem_.queries.storage == core::Storage::packed;
    const int64_t vecs =
        (packed ? 1 : problem_.queries.capacity) * problem_.group() * (head_size_ <= 64 ? 16 : 32);
    return kRound * real(1 + core::ceil_div<int64_t>(splits, 16) *
                                 core::ceil_div<int64_t>(vecs, 32 * warps));
  }

  const core::Problem& problem_;
  int32_t multiprocessors_;
  int32_t head_size_;
  int32_t all_warps_;
  int64_t keys_;
  double waves_of_4_;  // of CTAs with four warps
};

inline OneRangeGrid choose_one_range_grid(const core::Problem& problem, int32_t multiprocessors) {
  constexpr int64_t kMostPackedRows = 1024;  // each CTA reads all the prefix sums
  if (problem.queries.storage == core::Storage::packed &&
      core::greater<int64_t>(problem.batch, problem.queries.capacity) > kMostPackedRows)
    return {};
  // The bits must be those of the stream-K kernel, whose loads run on from one split to the next.
  if (problem.batch_invariant) {
    constexpr int64_t kMostWaves = 4;
    const OneRangeGrid grid = make_one_range_grid(problem, multiprocessors, 4);
    return grid.ctas() * 4 <= kMostWaves * multiprocessors * one_range_warps(problem)
               ? grid
               : OneRangeGrid{};
  }
  const DecodeForecast forecast(problem, multiprocessors);
  double soonest = forecast.of_stream_k();
  OneRangeGrid best;
  for (const int32_t warps : {8, 4, 1}) {
    const OneRangeGrid grid = make_one_range_grid(problem, multiprocessors, warps);
    if (grid.warps > 0 && forecast.of(grid) < soonest) soonest = forecast.of(grid), best = grid;
  }
  return best;
}

}  // namespace rapt::cuda
