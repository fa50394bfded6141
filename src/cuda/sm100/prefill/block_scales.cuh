// A warp gathers a tile's block scales into the order that tcgen05 copies. Their rows are too short
// for TMA. Lane l has the words of rows l, l + 32, l + 64 and l + 96. An FP8 input gets scales
// of 1. A scale that must not be read becomes 2^-127, which is finite.
#pragma once

#include "core/formats/scales.hpp"
#include "cuda/ptx/convert.cuh"
#include "cuda/sm100/prefill/shared_storage.cuh"

namespace rapt::cuda::sm100 {
namespace detail {

inline constexpr int kLaneRows = kRows / 32;

RAPT_DEVICE const uint8_t* scales_at(const core::Operand& operand, const core::WorkTile& work,
                                     core::KeyPlace place, int head) {
  return static_cast<const uint8_t*>(operand.scales.data) +
         core::scale_offset(operand, work.sequence.index, place.outer, head, place.token);
}

// find(i, step) gives the address of the lane's ith row's scale for a step, or null.
template <class Unit, class Find>
RAPT_DEVICE void gather(ScaleTile& tile, Find find) {
  uint32_t words[kLaneRows] = {};
#pragma unroll
  for (int i = 0; i < kLaneRows; ++i) {
#pragma unroll
    for (int step = 0; step < tcgen05::kScaleTileSteps; step += sizeof(Unit)) {
      const auto* from = reinterpret_cast<const Unit*>(find(i, step));
      words[i] |= (from != nullptr ? uint32_t{__ldg(from)} : 0) << 8 * step;
    }
  }
  reinterpret_cast<uint4*>(tile.words)[lane_id()] = {words[0], words[1], words[2], words[3]};
}

RAPT_DEVICE void fill_with_ones(ScaleTile& tile) {
  constexpr uint32_t kOnes = ptx::kUnitScale * 0x01010101;
  reinterpret_cast<uint4*>(tile.words)[lane_id()] = {kOnes, kOnes, kOnes, kOnes};
}

// For q or k. find_row(index) gives the address of a row's scales, or null.
template <class FindRow>
RAPT_DEVICE void gather_by_row(ScaleTile (&tiles)[kQkScaleTiles], const Arguments& arguments,
                               const core::Operand& operand, FindRow find_row) {
  if (operand.scaling == core::Scaling::per_head) {
    for (ScaleTile& tile : tiles) fill_with_ones(tile);
    return;
  }
  const uint8_t* rows[kLaneRows];
#pragma unroll
  for (int i = 0; i < kLaneRows; ++i) rows[i] = find_row(lane_id() + 32 * i);
#pragma unroll 1
  for (int first = 0; first < arguments.qk_steps; first += tcgen05::kScaleTileSteps) {
    const auto find = [&](int i, int step) {
      const bool reads = rows[i] != nullptr && first + step < arguments.qk_steps;
      return reads ? rows[i] + (first + step) * operand.scales.dim_stride : nullptr;
    };
    ScaleTile& tile = tiles[first / tcgen05::kScaleTileSteps];
    if (arguments.paired_scales)
      gather<uint16_t>(tile, find);
    else
      gather<uint8_t>(tile, find);
  }
}

}  // namespace detail

RAPT_DEVICE void gather_query_scales(ScaleTile (&tiles)[kQkScaleTiles], const Arguments& arguments,
                                     const core::WorkTile& work, int half) {
  const core::Operand& q = arguments.job.problem.q;
  detail::gather_by_row(tiles, arguments, q, [&](int index) -> const uint8_t* {
    const Row row = find_half_row(arguments, work, half, index);
    if (!is_live(work, row)) return nullptr;
    return detail::scales_at(
        q, work, {work.sequence.index, work.sequence.first_query_row + row.query}, row.head);
  });
}

RAPT_DEVICE void gather_key_scales(ScaleTile (&tiles)[kQkScaleTiles], const Arguments& arguments,
                                   const core::WorkTile& work, int first_key) {
  const core::Problem& problem = arguments.job.problem;
  const core::Range readable = work.sequence.keys;
  // A key out of reach borrows the scales of one in reach, so that no branch lies between the
  // reads of the page table.
  detail::gather_by_row(tiles, arguments, problem.k, [&](int index) {
    const int key = core::clamp(first_key + index, readable.begin, readable.end - 1);
    return detail::scales_at(problem.k, work, core::find_key(problem, work.sequence, key),
                             work.kv_head);
  });
}

// The rows are V's columns, and each step is one stored block of keys.
RAPT_DEVICE void gather_value_scales(ScaleTile& tile, const core::Problem& problem,
                                     const core::WorkTile& work, int first_key) {
  if (problem.v.scaling == core::Scaling::per_head) return detail::fill_with_ones(tile);
  const core::Range readable = work.sequence.keys;
  const uint8_t* blocks[tcgen05::kScaleTileSteps];
#pragma unroll
  for (int step = 0; step < tcgen05::kScaleTileSteps; ++step) {
    const int key =
        core::clamp(first_key + core::kScaleBlock * step, readable.begin, readable.end - 1);
    blocks[step] = detail::scales_at(problem.v, work, core::find_key(problem, work.sequence, key),
                                     work.kv_head);
  }
  detail::gather<uint8_t>(tile, [&](int i, int step) {
    const int column = lane_id() + 32 * i;
    return column < problem.v_dim ? blocks[step] + column : nullptr;
  });
}

}  // namespace rapt::cuda::sm100
