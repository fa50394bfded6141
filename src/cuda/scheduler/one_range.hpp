// The schedule of decode's one-range kernel, in which a CTA has one work range and finds it in a
// few instructions. A CTA group here has a CTA for each KV head. Each sequence gets the same number
// of groups, or in a small batch a number in proportion to its keys.
#pragma once

#include "cuda/scheduler/fixed_split.hpp"

namespace rapt::cuda {

// Divides by multiplying. It is exact while the dividend times the divisor is below 2^31.
struct SmallDivisor {
  uint32_t value = 1;
  uint32_t reciprocal = 0;

  SmallDivisor() = default;
  explicit SmallDivisor(uint32_t divisor) : value(divisor), reciprocal((1U << 31) / divisor + 1) {}

  RAPT_SHARED uint32_t quotient(uint32_t dividend) const {
    return static_cast<uint32_t>(uint64_t{dividend} * reciprocal >> 31);
  }
};

// Up to so many KV blocks take less time than a fix-up would save.
inline constexpr uint32_t kMostUnsplitBlocks = 2;

// With a lane for each sequence, a warp can share out the groups.
inline constexpr int32_t kMostProportionalSequences = 32;

struct OneRangeGrid {
  int32_t warps = 0;  // of a CTA; 0 where the stream-K kernel would be faster
  SmallDivisor kv_heads;
  SmallDivisor groups_per_sequence;  // in the mean
  bool proportional = false;

  [[nodiscard]] int64_t ctas(const core::Problem& problem) const {
    return int64_t{problem.batch} * kv_heads.value * groups_per_sequence.value;
  }
};

// The warps that a multiprocessor holds. Narrow rows need more, to keep as many bytes in flight.
constexpr int one_range_warps(int32_t head_size) { return head_size <= 64 ? 16 : 8; }

// Forecasts each CTA size, and the stream-K kernel, for keys at their capacity. The unit of time is
// a warp's step of 16 keys while the memory is idle.
inline OneRangeGrid choose_one_range_grid(const core::Problem& problem, int32_t multiprocessors) {
  constexpr double kBusyStep = 1.5;    // with every warp of the GPU reading
  constexpr double kRangeEnds = 1.5;   // starting and finishing a work range
  constexpr double kStreamKEnds = 3;   // the same in the stream-K kernel
  constexpr double kFixupRound = 0.5;  // merging 16 splits of a vector for each thread
  constexpr int64_t kMostSplits = 64;
  constexpr int64_t kMostKeysOfOneWarp = 1024;
  constexpr double kMostUnbalancedSteps = 6;
  const int32_t head_size = core::greater(problem.qk_dim, problem.v_dim);
  const int64_t all_warps = int64_t{multiprocessors} * one_range_warps(head_size);
  const int64_t tiles = int64_t{problem.batch} * problem.kv_heads;
  const int64_t vecs = problem.queries.capacity * problem.group() * (head_size <= 64 ? 16 : 32);
  const auto real = [](int64_t count) { return static_cast<double>(count); };
  const double waves_of_4 = real(4 * tiles) / real(all_warps);
  const double steps_of_4 = real(core::ceil_div<int64_t>(problem.keys.capacity, 64));
  const double stream_k_fixup = waves_of_4 < 1.0 / 16 ? 3.5 : 1.5;
  double soonest = core::greater(waves_of_4 * steps_of_4 * kBusyStep + kStreamKEnds,
                                 waves_of_4 * (steps_of_4 + kStreamKEnds)) +
                   stream_k_fixup;
  OneRangeGrid best;
  for (const int32_t warps : {8, 4, 1}) {
    if (warps == 1 && problem.keys.capacity > kMostKeysOfOneWarp) continue;
    const int64_t resident = all_warps / warps;
    const int64_t blocks = core::ceil_div<int64_t>(problem.keys.capacity, 16 * warps);
    const int64_t splits =
        warps == 1 || blocks <= kMostUnsplitBlocks
            ? 1
            : core::clamp<int64_t>(resident / tiles, 1, core::lesser(blocks, kMostSplits));
    const int64_t ctas = tiles * splits;
    if (ctas * core::greater<int64_t>(problem.kv_heads, splits) >= INT32_MAX) continue;

    // Unequal lengths must be shared out, or be too short to hold the call up.
    const double steps = real(core::ceil_div(blocks, splits));
    const bool ragged = problem.keys.lens && problem.batch > 1;
    const bool proportional = ragged && splits > 1 && problem.batch <= kMostProportionalSequences;
    if (ragged && !proportional &&
        steps > core::greater(kMostUnbalancedSteps, waves_of_4 * kStreamKEnds))
      continue;

    const double longest = proportional ? steps * real(splits) / real(splits - 1) : steps;
    // Only another CTA on the multiprocessor can hide a range's ends.
    const auto wave = [&](int64_t busy) {
      const double reading = steps * kBusyStep * real(busy) / real(resident);
      return resident > multiprocessors && ctas > resident
                 ? core::greater(reading, longest + kRangeEnds)
                 : core::greater(reading, longest) + kRangeEnds;
    };
    double time = real(ctas / resident) * wave(resident) +
                  (ctas % resident > 0 ? wave(ctas % resident) : 0) +
                  (resident > multiprocessors && ctas > resident ? kRangeEnds : 0);
    if (splits > 1)
      time += kFixupRound * real(1 + core::ceil_div<int64_t>(splits, 16) *
                                         core::ceil_div<int64_t>(vecs, 32 * warps));
    if (time >= soonest) continue;
    soonest = time;
    best = {warps, SmallDivisor(problem.kv_heads), SmallDivisor(splits), proportional};
  }
  return best;
}

}  // namespace rapt::cuda
