// The kernel that copies a mask, with a thread for each piece.
#include "cuda/ptx/grid.cuh"
#include "cuda/repack/mask.hpp"
#include "cuda/repack/passes.hpp"
#include "cuda/repack/pieces.cuh"
#include "cuda/runtime/launch.hpp"

namespace rapt::cuda::repack {
namespace {

constexpr int kThreads = 256;

// The copy's size is bounded, so its counts fit 32 bits.
struct Arguments {
  core::View mask;
  Piece<kPieceBytes>* copy;
  uint32_t pieces;
  uint32_t pieces_in_row;
  uint32_t queries;
  uint32_t heads;
  int32_t keys;
};

template <int Width>
__global__ __launch_bounds__(kThreads) void repack_mask(
    const __grid_constant__ Arguments arguments) {
  const core::View& mask = arguments.mask;
  const uint32_t piece = blockIdx.x * kThreads + threadIdx.x;
  const uint32_t row = piece / arguments.pieces_in_row;
  const uint32_t batch_head = row / arguments.queries;
  const auto key = static_cast<int32_t>(piece % arguments.pieces_in_row * (kPieceBytes / Width));
  const int64_t first = mask.offset(batch_head / arguments.heads, batch_head % arguments.heads,
                                    row % arguments.queries) +
                        key * mask.dim_stride;
  ptx::pdl_trigger_and_wait();
  if (piece < arguments.pieces)
    arguments.copy[piece] =
        load_piece<Width, kPieceBytes>(static_cast<const char*>(mask.data) + first * Width,
                                       mask.dim_stride * Width, arguments.keys - key);
}

}  // namespace

void launch_mask_copy(const core::Problem& problem, void* memory, const core::Launch& launch) {
  const MaskShape shape(problem);
  const Arguments arguments{problem.mask,
                            static_cast<Piece<kPieceBytes>*>(memory),
                            static_cast<uint32_t>(shape.bytes() / kPieceBytes),
                            static_cast<uint32_t>(shape.row_bytes / kPieceBytes),
                            static_cast<uint32_t>(shape.queries),
                            static_cast<uint32_t>(shape.heads),
                            static_cast<int32_t>(shape.keys)};
  const Grid grid{core::ceil_div<int64_t>(arguments.pieces, kThreads), kThreads};
  if (problem.mask.element == core::Element::boolean)
    launch_kernel<repack_mask<1>>(grid, arguments, launch);
  else
    launch_kernel<repack_mask<2>>(grid, arguments, launch);
}

}  // namespace rapt::cuda::repack
