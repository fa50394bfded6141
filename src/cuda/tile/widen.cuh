// Turning tiles of 8-bit rows into 16-bit ones, exactly. Block scales are multiplied in, which only
// bfloat16 has the range for; a head's scale is left to the scores and the output.
#pragma once

#include "cuda/ptx/convert.cuh"
#include "cuda/tile/block_scales.cuh"
#include "cuda/variant.hpp"

namespace rapt::cuda {
namespace detail {

RAPT_DEVICE uint32_t scale_in_bf16(uint32_t byte) {
  return core::bits_of(core::widen_e8m0(static_cast<uint8_t>(byte))) >> 16;
}

template <core::Element E, core::Element Code>
RAPT_DEVICE uint4 widen_eight(uint32_t low, uint32_t high, uint4 factors) {
  const auto widen = [](uint32_t codes, int pair, uint32_t factor) {
    const uint32_t halves = ptx::codes_to_f16<Code>(codes, pair);
    if constexpr (E == core::Element::f16) return halves;
    return ptx::multiply_pairs<E>(ptx::truncate_to_bf16(ptx::unpack_f16(halves)), factor);
  };
  return {widen(low, 0, factors.x), widen(low, 1, factors.y), widen(high, 0, factors.z),
          widen(high, 1, factors.w)};
}

// codes(row, n) gives a row's 16-byte chunk n. factors(block, n) gives those of eight columns, the
// n-th of the thread's block number `block`.
template <core::Element E, core::Element Code, class Scales, class Tile, class Codes, class Factors>
RAPT_DEVICE void widen_blocks_of(Tile to, Codes codes, Factors factors, bool wanted) {
  constexpr int kAtOnce = E == core::Element::f16 && Scales::kBlocks % 2 == 0 ? 2 : 1;
  constexpr int kUnrolled = E == core::Element::f16 ? Scales::kBlocks : 1;  // its code is short
  const int row = Scales::row();
  const int first_block = Scales::first_block();
#pragma unroll kUnrolled
  for (int first = 0; first < Scales::kBlocks; first += kAtOnce) {
    const int first_chunk = 2 * (first_block + first);
    uint4 chunks[2 * kAtOnce];
#pragma unroll
    for (int n = 0; n < 2 * kAtOnce; ++n) chunks[n] = codes(row, first_chunk + n);
#pragma unroll
    for (int n = 0; n < 4 * kAtOnce; ++n) {
      const uint4 chunk = chunks[n / 2];
      ptx::store_shared(
          to.chunk(row, 2 * first_chunk + n),
          widen_eight<E, Code>(n % 2 == 0 ? chunk.x : chunk.z, n % 2 == 0 ? chunk.y : chunk.w,
                               factors(first + n / 4, n % 4)),
          wanted);
    }
  }
}

template <core::Element E, class Scales, class Tile, class Codes, class Factors>
RAPT_DEVICE void widen_blocks(core::Element code, Tile to, Codes codes, Factors factors,
                              bool wanted) {
  if (code == core::Element::e4m3)
    widen_blocks_of<E, core::Element::e4m3, Scales>(to, codes, factors, wanted);
  else
    widen_blocks_of<E, core::Element::e5m2, Scales>(to, codes, factors, wanted);
}

template <core::Element E, class Scales, class Tile, class Codes>
RAPT_DEVICE void widen_row(core::Element code, const Scales& scales, Tile to, Codes codes) {
  const auto bytes = E == core::Element::bf16 ? scales.packed() : 0;
  widen_blocks<E, Scales>(
      code, to, codes,
      [bytes](int block, int) {
        const uint32_t factor = scale_in_bf16(static_cast<uint32_t>(bytes >> 8 * block)) * 0x10001;
        return uint4{factor, factor, factor, factor};
      },
      true);
}

}  // namespace detail

// Shared memory in which each of four warps spreads the scales of its columns of V.
template <int Rows, int Dim>
struct alignas(16) ColumnFactors {
  uint16_t of_warp[4][Dim * Rows / 128];
};

// Widens the tiles of K or of V, for 128 threads. fetch() comes first, as early as it can.
template <core::Element E, bool IsKeys, int Rows, int Dim>
class Widener {
  using Scales = BlockScales<Rows, Dim>;

 public:
  RAPT_DEVICE void fetch(const Job& job, const core::Work& work, int tile) {
    if constexpr (E == core::Element::bf16)
      scales_.template fetch_for_tile<IsKeys>(job, work, tile);
  }

  template <class Factors>
  RAPT_DEVICE void widen(const Job& job, SharedTile<Rows, Dim, 1> from, SharedTile<Rows, Dim> to,
                         Factors& factors) {
    const core::Operand& operand = IsKeys ? job.problem.k : job.problem.v;
    const auto codes = [from](int row, int n) { return ptx::load_shared(from.chunk(row, n)); };
    if constexpr (!IsKeys && E == core::Element::bf16) {
      if (operand.scaling == core::Scaling::blocks_of_tokens)
        return widen_by_columns(job.problem, to, codes,
                                factors.of_warp[ptx::unhoisted_thread() / 32 % 4]);
    }
    detail::widen_row<E>(operand.element, scales_, to, codes);
  }

 private:
  // One round for each block of tokens among the warp's rows. Rows of zeros go with the first.
  template <class Codes>
  RAPT_DEVICE void widen_by_columns(const core::Problem& problem, SharedTile<Rows, Dim> to,
                                    Codes codes, uint16_t* factors) {
    const uint32_t lane = ptx::unhoisted_thread() % 32;
    uint32_t waiting = scales_.lanes_with_rows();
    for (uint32_t lanes = ~waiting;; lanes = 0) {
#pragma unroll
      for (int block = 0; block < Scales::kBlocks; ++block)
        factors[core::kScaleBlock * block + lane] = detail::scale_in_bf16(scales_[block]);
      lanes |= scales_.lanes_like_first(waiting);
      __syncwarp();
      detail::widen_blocks<E, Scales>(
          problem.v.element, to, codes,
          [&](int block, int n) { return reinterpret_cast<const uint4*>(factors)[4 * block + n]; },
          (lanes >> lane & 1) != 0);
      __syncwarp();
      waiting &= ~lanes;
      if (__all_sync(kWholeWarp, waiting == 0)) return;
      scales_.fetch_for_columns(problem, waiting);
      __syncwarp();
    }
  }

  Scales scales_;
};

// `Threads` threads widen `Rows` rows of an 8-bit q from `first_row` on, to the start of `to`.
template <core::Element E, int Rows, int Threads, class Tile>
RAPT_DEVICE void widen_queries(const Job& job, const core::Work& work, int first_row, Tile to) {
  using Scales = BlockScales<Rows, Tile::kDim, Threads>;
  Scales scales;
  if constexpr (E == core::Element::bf16) scales.fetch_for_queries(job, work, first_row);
  const auto* row =
      reinterpret_cast<const uint4*>(query_row<1>(job, work, first_row + Scales::row()));
  const int chunks = row != nullptr ? job.problem.qk_dim / 16 : 0;
  detail::widen_row<E>(job.problem.q.element, scales, to,
                       [&](int, int n) { return n < chunks ? row[n] : uint4{}; });
}

// The same by one warp for a q of any type, from a variant that may widen. It lands with the warp's
// next group of copies.
template <class V, int Rows, class Tile>
RAPT_DEVICE void load_warp_queries(const Job& job, const core::Work& work, int first_row, Tile to) {
  if constexpr (V::kInputs == Inputs::widened) {
    if (core::is_quantized(job.problem.q))
      return widen_queries<V::kElement, Rows, 32>(job, work, first_row, to);
  }
  to.template copy_rows<Rows>(0, query_row(job, work, first_row + lane_id() % Rows),
                              job.problem.qk_dim);
}

// Lets a block of four warps fill a stage of 16-bit K and V from one of 8-bit K and V. In a variant
// that does not widen, it does nothing.
template <class V, class Stage, bool = V::kWidens>
struct StageWidener {
  RAPT_DEVICE void fetch(const Job&, const core::Work&, int) {}
  RAPT_DEVICE void widen(const Job&, const Stage&, const Stage&) {}
};

template <class V, class Stage>
class StageWidener<V, Stage, true> {
 public:
  RAPT_DEVICE void fetch(const Job& job, const core::Work& work, int tile) {
    keys_.fetch(job, work, tile);
    values_.fetch(job, work, tile);
  }

  // Afterwards `to` is ready and `from` is free, for the whole block.
  template <class ByteStage>
  RAPT_DEVICE void widen(const Job& job, const ByteStage& from, const Stage& to) {
    auto& factors = in_shared_memory<ColumnFactors<kKeys, V::kVDim>>();
    keys_.widen(job, from.keys, to.keys, factors);
    values_.widen(job, from.values, to.values, factors);
    __syncthreads();
  }

 private:
  static constexpr int kKeys = Stage::KeyTile::kRows;

  Widener<V::kOperand, true, kKeys, V::kQkDim> keys_;
  Widener<V::kOperand, false, kKeys, V::kVDim> values_;
};

}  // namespace rapt::cuda
