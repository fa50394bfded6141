// The scales of an MXFP8 input as cuDNN reads them. Plain C++, so that it is tested with no GPU.
#pragma once

#include <utility>

#include "core/formats/float8.hpp"
#include "core/formats/scale_tiles.hpp"
#include "cuda/cudnn/plan_key.hpp"

namespace rapt::cuda::cudnn {

// The export of the scales of an operand with these axes. It lacks only its destination.
inline core::ScaleTiles scale_export(const core::Operand& operand, const Axes& axes) {
  auto [batch, heads, rows, blocked] = axes.extents;
  core::View scales = operand.scales;
  const bool along_tokens = operand.scaling == core::Scaling::blocks_of_tokens;
  if (along_tokens) {
    std::swap(rows, blocked);
    std::swap(scales.token_stride, scales.dim_stride);
  }
  return {.scales = scales,
          .tiled_stride = 1,
          .batch = batch,
          .heads = heads,
          .rows = rows,
          .blocks = core::ceil_div<int64_t>(blocked, core::kScaleBlock),
          .rows_outermost = along_tokens,
          .exporting = true};
}

// How the exported scales are declared to cuDNN: padded to whole tiles, as if they were compact.
inline Axes tiled_scale_axes(const Axes& axes, bool along_tokens) {
  const auto [batch, heads, tokens, dim] = axes.extents;
  const auto rows = [](int64_t count) { return core::round_up(count, core::ScaleTiles::kRows); };
  const auto blocks = [](int64_t count) {
    return core::round_up(core::ceil_div<int64_t>(count, core::kScaleBlock),
                          core::ScaleTiles::kBlocks);
  };
  return Axes::compact(along_tokens ? std::array{batch, heads, blocks(tokens), rows(dim)}
                                    : std::array{batch, heads, rows(tokens), blocks(dim)});
}

}  // namespace rapt::cuda::cudnn
