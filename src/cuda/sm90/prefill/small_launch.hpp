// The rows of a tile and the splits, for a call that is too small to fill the GPU for long. Tiles
// for fewer consumers spread it over more multiprocessors, as splits do, but need no combine.
#pragma once

#include <array>

#include "core/features.hpp"
#include "cuda/scheduler/wave_quantization.hpp"
#include "cuda/sm90/prefill/config.hpp"

namespace rapt::cuda::sm90 {

struct LaunchShape {
  int32_t rows;
  int32_t num_splits;  // as in a problem, 0 leaves them to the planner
};

class SmallLaunch {
 public:
  SmallLaunch(const core::Problem& problem, int32_t full_rows, int32_t keys, int32_t workers)
      : problem_(problem), full_{full_rows, problem.num_splits}, keys_(keys), workers_(workers) {}

  [[nodiscard]] LaunchShape choose() const {
    if (!core::splits_follow_batch(problem_) || problem_.lists) return full_;
    return core::kEqualLengths.serves(problem_) ? by_forecast() : by_capacities();
  }

 private:
  [[nodiscard]] core::Tiling tiling(int32_t rows) const {
    return core::make_tiling(problem_, rows, keys_);
  }

  [[nodiscard]] core::Load load(const core::Sequence& sequence, int32_t rows) const {
    core::Load load = core::load_of(sequence, tiling(rows));
    load.tiles *= problem_.batch;
    return load;
  }

  // In steps of a full tile. The constants were fitted on an H200.
  [[nodiscard]] float forecast(const core::Load& load, LaunchShape shape) const {
    constexpr float kWorkTileSteps = 1.5F;
    constexpr float kUnevenEnd = 0.15F;    // of a work tile
    constexpr float kSerialShare = 0.55F;  // of a step, which fewer consumers do not shorten
    constexpr float kCombineSteps = 2.5F;  // and for writing and reading each partial value:
    constexpr float kValueSteps = 1.6e-6F;
    const auto real = [](int64_t value) { return static_cast<float>(value); };
    const int64_t work_tiles = load.tiles * shape.num_splits;
    const float each = real(load.mean_steps) / real(shape.num_splits) + kWorkTileSteps;
    const float waves = core::is_even(load) ? real(core::ceil_div<int64_t>(work_tiles, workers_))
                                            : real(work_tiles) / real(workers_) + kUnevenEnd;
    const float longest = real(core::ceil_div(load.most_steps, shape.num_splits)) + kWorkTileSteps;
    const float step = kSerialShare + (1 - kSerialShare) * real(shape.rows) / real(full_.rows);
    const int64_t values =
        problem_.query_capacity() * problem_.q_heads * shape.num_splits * problem_.v_dim;
    return core::greater(longest, waves * each) * step +
           (shape.num_splits > 1 ? kCombineSteps + kValueSteps * real(values) : 0);
  }

  [[nodiscard]] LaunchShape by_forecast() const {
    constexpr int64_t kMostSteps = 32;  // for each worker
    const core::Sequence sequence = core::find_sequence(problem_, 0, {});
    const core::Load whole = load(sequence, full_.rows);
    if (whole.steps() == 0 || whole.steps() > kMostSteps * workers_ ||
        whole.tiles > (core::is_even(whole) ? 1 : 2) * int64_t{workers_})
      return full_;
    LaunchShape best{full_.rows, 1};
    float soonest = forecast(whole, best);
    for (int32_t rows = full_.rows; rows > 0; rows -= kConsumerRows) {
      const core::Load each = rows == full_.rows ? whole : load(sequence, rows);
      const int32_t most = core::clamp(each.mean_steps / 2, 1, core::kMaxSplits);
      const auto filling = static_cast<int32_t>(workers_ / each.tiles);
      for (const int32_t splits : std::array{1, 2, 3, 4, filling / 2, filling, filling * 3 / 2}) {
        const LaunchShape shape{rows, core::clamp(splits, 1, most)};
        if (const float time = forecast(each, shape); time < soonest) best = shape, soonest = time;
      }
    }
    return best;
  }

  // The lengths are in device memory, so only what holds for the longest possible keys counts.
  [[nodiscard]] LaunchShape by_capacities() const {
    constexpr int64_t kMostUnsplit =
        6;  // key tiles; halving so few saves less than a combine costs
    constexpr int64_t kMostNarrow = 16;  // over more, full tiles with more splits are quicker
    const int64_t band = core::lesser(problem_.left, problem_.keys.capacity) +
                         core::lesser(problem_.right, problem_.keys.capacity) + full_.rows + keys_;
    const auto key_tiles =
        core::ceil_div<int64_t>(core::lesser(problem_.keys.capacity, band), keys_);
    LaunchShape shape{key_tiles <= kMostNarrow ? kConsumerRows : full_.rows,
                      key_tiles <= kMostUnsplit ? 1 : 0};
    while (shape.rows < full_.rows && core::most_tiles(problem_, tiling(shape.rows)) > workers_)
      shape.rows += kConsumerRows;
    return shape;
  }

  const core::Problem& problem_;
  LaunchShape full_;
  int32_t keys_;
  int32_t workers_;
};

}  // namespace rapt::cuda::sm90
