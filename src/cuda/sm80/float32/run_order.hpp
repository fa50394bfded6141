// Finding a work tile of the host's schedule with no division. A short call would otherwise spend
// much of its time in core::place_work, whose order this keeps.
#pragma once

#include <bit>

#include "core/schedule/schedule.hpp"

namespace rapt::cuda::float32 {

// Exact for numerators below 2^31.
class Divisor {
 public:
  Divisor() = default;
  explicit Divisor(int64_t by)
      : by_(static_cast<uint32_t>(core::greater<int64_t>(by, 1))),
        shift_(std::bit_width(by_ - 1)),
        reciprocal_(static_cast<uint32_t>((((uint64_t{1} << shift_) - by_) << 32) / by_ + 1)) {}

  // Leaves the quotient in `value`.
  RAPT_SHARED int32_t take_remainder(uint32_t& value) const {
    const uint32_t whole = value;
    value = (static_cast<uint32_t>(uint64_t{whole} * reciprocal_ >> 32) + whole) >> shift_;
    return static_cast<int32_t>(whole - value * by_);
  }

 private:
  uint32_t by_ = 1;
  uint32_t shift_ = 0;
  uint32_t reciprocal_ = 1;
};

// What tells a work tile from the others.
struct Position {
  int32_t sequence = -1;  // if there is none
  int32_t head_group = 0;
  int32_t query_tile = 0;
  int32_t split = 0;
  int32_t splits = 1;
  int64_t first_partial = 0;  // of the split's first query
  core::TokensBefore before{};
};

class RunOrder {
 public:
  RunOrder() = default;
  RunOrder(const core::Run& run, const core::Tiling& tiling)
      : query_tiles_(tiling.query_tiles(run.sequence)),
        whole_groups_(static_cast<uint32_t>(run.batch_heads(tiling) / run.swizzle_group)),
        by_group_(int64_t{run.swizzle_group} * query_tiles_ * run.splits),
        by_width_(run.swizzle_group),
        by_last_width_(run.batch_heads(tiling) % run.swizzle_group),
        by_splits_(run.splits),
        by_head_groups_(tiling.head_groups) {}

  RAPT_SHARED Position find(const core::Run& run, const core::Tiling& tiling,
                            uint32_t index) const {
    uint32_t group = index - static_cast<uint32_t>(run.before.work_tiles);
    uint32_t rest = by_group_.take_remainder(group);
    const uint32_t batch_head =
        group * run.swizzle_group +
        (group < whole_groups_ ? by_width_ : by_last_width_).take_remainder(rest);
    const int32_t split = by_splits_.take_remainder(rest);
    uint32_t sequence = run.first_batch_head + batch_head;
    const int32_t head_group = by_head_groups_.take_remainder(sequence);
    return {static_cast<int32_t>(sequence),
            head_group,
            query_tiles_ - 1 - static_cast<int32_t>(rest),
            split,
            run.splits,
            run.first_partial(tiling, batch_head, split)};
  }

 private:
  int32_t query_tiles_ = 0;
  uint32_t whole_groups_ = 0;
  Divisor by_group_;
  Divisor by_width_;
  Divisor by_last_width_;
  Divisor by_splits_;
  Divisor by_head_groups_;
};

}  // namespace rapt::cuda::float32
