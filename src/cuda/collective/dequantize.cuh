// Turning tiles of 8-bit rows into 16-bit ones, exactly. Block scales are multiplied in, which only
// bfloat16 has the range for; a head's scale is left to the scores and the output.
#pragma once

#include "cuda/collective/block_scales.cuh"
#include "cuda/ptx/convert.cuh"
#include "cuda/variant.hpp"

namespace rapt::cuda {
namespace detail {

template <core::Element E, core::Element Code>
RAPT_DEVICE uint4 widen_eight(uint32_t low, uint32_t high, uint4 factors) {
  const auto widen = [](uint32_t codes, int pair, uint32_t factor) {
    if constexpr (E == core::Element::f16) return ptx::codes_to_f16<Code>(codes, pair);
    return ptx::multiply_pairs<E>(ptx::codes_to_bf16<Code>(codes, pair), factor);
  };
  return {widen(low, 0, factors.x), widen(low, 1, factors.y), widen(high, 0, factors.z),
          widen(high, 1, factors.w)};
}

// The thread's blocks of one row. codes(row, first, n) gives a row's 16-byte chunk first + n.
template <core::Element E, core::Element Code, bool Unrolled, class Scales, class Tile, class Codes>
RAPT_DEVICE void widen_row_of(typename Scales::Packed bytes, Tile to, Codes codes) {
  constexpr int kUnrolled = Unrolled ? Scales::kBlocks : 1;
  const int row = Scales::row();
  const int first_block = Scales::first_block();
  uint4 next = codes(row, 2 * first_block, 0);
#pragma unroll kUnrolled
  for (int block = 0; block < Scales::kBlocks; ++block) {
    const auto byte = static_cast<uint8_t>(bytes >> 8 * block);
    const uint32_t factor = E == core::Element::bf16 ? ptx::scales_in_bf16(byte, byte) : 0;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint4 chunk = next;
      const int index = 2 * block + half;
      if (index + 1 < 2 * Scales::kBlocks) next = codes(row, 2 * first_block, index + 1);
      const auto store = [&](int n, uint32_t low, uint32_t high) {
        ptx::store_shared(to.template chunk_in_run<4 * Scales::kBlocks>(row, 4 * first_block, n),
                          widen_eight<E, Code>(low, high, {factor, factor, factor, factor}));
      };
      store(2 * index, chunk.x, chunk.y);
      store(2 * index + 1, chunk.z, chunk.w);
    }
  }
}

// Only what is Hot, and of the usual element, is unrolled, which spares it the address arithmetic.
template <core::Element E, class Scales, bool Hot, class Tile, class Codes>
RAPT_DEVICE void widen_row(core::Element code, typename Scales::Packed bytes, Tile to,
                           Codes codes) {
  if (code == core::Element::e4m3)
    widen_row_of<E, core::Element::e4m3, Hot, Scales>(bytes, to, codes);
  else
    widen_row_of<E, core::Element::e5m2, false, Scales>(bytes, to, codes);
}

}  // namespace detail

// These two widen a work's tiles for 128 threads. For each tile fetch() comes as early as it can,
// then settle() before any other fetch, then widen().
//
// This one takes an input whose scales are by head, or along its rows.
template <core::Element E, bool IsKeys, int Rows, int Dim>
class RowWidener {
  using Scales = BlockScales<Rows, Dim>;
  static constexpr bool kScales = E == core::Element::bf16;

 public:
  RAPT_DEVICE void begin(const core::Problem& problem, const core::WorkTile& work) {
    if constexpr (kScales) rows_.begin(problem, operand(problem), work, false);
  }

  RAPT_DEVICE void fetch(const core::Problem& problem, const core::WorkTile& work, int tile) {
    const core::Operand& own = operand(problem);
    if (!kScales || own.scaling != core::Scaling::blocks_of_dims) return scales_.set_to_one();
    const uint32_t key = uint32_t(tile) * Rows + Scales::row();
    scales_.fetch_along_row(rows_.near(problem, own, work, key, false), own,
                            IsKeys ? problem.qk_dim : problem.v_dim);
  }

  RAPT_DEVICE void settle() {
    if constexpr (kScales) bytes_ = scales_.packed();
  }

  RAPT_DEVICE void widen(const core::Problem& problem, const core::WorkTile&, int,
                         SharedTile<Rows, Dim, 1> from, SharedTile<Rows, Dim> to) const {
    detail::widen_row<E, Scales, true>(
        operand(problem).element, bytes_, to, [from](int row, int first, int n) {
          return ptx::load_shared(from.template chunk_in_run<2 * Scales::kBlocks>(row, first, n));
        });
  }

 private:
  static RAPT_DEVICE const core::Operand& operand(const core::Problem& problem) {
    return IsKeys ? problem.k : problem.v;
  }

  ScaleRows rows_;
  Scales scales_;
  typename Scales::Packed bytes_ = 0;
};

// This one takes a V that is blocked along its tokens. A thread has 8 columns of several of its
// warp's 32 rows, so their scales stay in its registers.
template <int Rows, int Dim, bool Usual = false>
class ColumnWidener {
  static constexpr core::Element kBf16 = core::Element::bf16;
  static constexpr int kWarpEights = Dim * Rows / (8 * 128);
  static constexpr int kRowsAtOnce = 32 / kWarpEights;

 public:
  // Whether the Usual form, which has no branch, may be used.
  static RAPT_DEVICE bool is_usual(const core::Problem& problem, const core::WorkTile& work) {
    return problem.v.element == core::Element::e4m3 &&
           problem.keys.storage != core::Storage::paged &&
           __all_sync(kWholeWarp, (work.sequence.first_key_row & (core::kScaleBlock - 1)) == 0);
  }

  RAPT_DEVICE void begin(const core::Problem& problem, const core::WorkTile& work) {
    rows_.begin(problem, problem.v, work, true);
  }

  RAPT_DEVICE void fetch(const core::Problem& problem, const core::WorkTile& work, int tile) {
    fetch_row(bytes_, problem, work, uint32_t(tile) * Rows + first_row());
  }

  RAPT_DEVICE void settle() {
    factors_ = factors_of(bytes_);
    asm volatile("" : "+r"(factors_.x), "+r"(factors_.y), "+r"(factors_.z), "+r"(factors_.w));
  }

  RAPT_DEVICE void widen(const core::Problem& problem, const core::WorkTile& work, int tile,
                         SharedTile<Rows, Dim, 1> from, SharedTile<Rows, Dim> to) {
    const int own_row = ptx::unhoisted_thread() % 32 / kWarpEights;
    const int column = eight();
    const uint32_t codes = from.chunk(first_row() + own_row, column / 2) + column % 2 * 8;
    const uint32_t halves = to.chunk(first_row() + own_row, column);
    const int second_block = Usual ? 32 : warp_uniform(rows_.second_block(problem));
    if (Usual || (problem.v.element == core::Element::e4m3 && second_block == 32)) {
      uint2 next = ptx::load_shared_64(codes);
#pragma unroll
      for (int rows = 0; rows < 32; rows += kRowsAtOnce) {
        const uint2 now = next;
        if (rows + kRowsAtOnce < 32)
          next = ptx::load_shared_64(from.below(codes, rows + kRowsAtOnce));
        ptx::store_shared(to.below(halves, rows),
                          detail::widen_eight<kBf16, core::Element::e4m3>(now.x, now.y, factors_));
      }
      return;
    }
    uint32_t later[2];
    fetch_row(later, problem, work, uint32_t(tile) * Rows + first_row() + 31);
#pragma unroll 1
    for (int rows = 0; rows < 32; rows += kRowsAtOnce) {
      const uint2 now = ptx::load_shared_64(from.below(codes, rows));
      if (own_row + rows >= second_block) factors_ = factors_of(later);
      ptx::store_shared(
          to.below(halves, rows),
          problem.v.element == core::Element::e4m3
              ? detail::widen_eight<kBf16, core::Element::e4m3>(now.x, now.y, factors_)
              : detail::widen_eight<kBf16, core::Element::e5m2>(now.x, now.y, factors_));
    }
    __syncwarp();
  }

 private:
  static RAPT_DEVICE int first_row() { return ptx::unhoisted_thread() % Rows / 32 * 32; }
  static RAPT_DEVICE int eight() {
    const uint32_t thread = ptx::unhoisted_thread();
    return thread % 128 / Rows * kWarpEights + thread % kWarpEights;
  }

  RAPT_DEVICE void fetch_row(uint32_t (&to)[2], const core::Problem& problem,
                             const core::WorkTile& work, uint32_t key) const {
    const int column = min(8 * eight(), problem.v_dim - 8);
    asm volatile("ld.global.v2.b32 {%0,%1}, [%2];"
                 : "=r"(to[0]), "=r"(to[1])
                 : "l"(rows_.near(problem, problem.v, work, key, true, !Usual) + column));
  }

  static RAPT_DEVICE uint4 factors_of(const uint32_t (&bytes)[2]) {
    const auto pair = [&](int n) {
      return ptx::scales_in_bf16(__byte_perm(bytes[n / 2], 0, n % 2 == 0 ? 0x4140 : 0x4342), 0);
    };
    return {pair(0), pair(1), pair(2), pair(3)};
  }

  ScaleRows rows_;
  uint32_t bytes_[2];
  uint4 factors_;
};

// Whichever of those V needs.
template <core::Element E, int Rows, int Dim>
class ValueWidener {
 public:
  RAPT_DEVICE void begin(const core::Problem& problem, const core::WorkTile& work) {
    along_tokens_ =
        E == core::Element::bf16 && problem.v.scaling == core::Scaling::blocks_of_tokens;
    along_tokens_ ? columns_.begin(problem, work) : rows_.begin(problem, work);
  }
  RAPT_DEVICE void fetch(const core::Problem& problem, const core::WorkTile& work, int tile) {
    along_tokens_ ? columns_.fetch(problem, work, tile) : rows_.fetch(problem, work, tile);
  }
  RAPT_DEVICE void settle() { along_tokens_ ? columns_.settle() : rows_.settle(); }
  RAPT_DEVICE void widen(const core::Problem& problem, const core::WorkTile& work, int tile,
                         SharedTile<Rows, Dim, 1> from, SharedTile<Rows, Dim> to) {
    along_tokens_ ? columns_.widen(problem, work, tile, from, to)
                  : rows_.widen(problem, work, tile, from, to);
  }

 private:
  bool along_tokens_;
  RowWidener<E, false, Rows, Dim> rows_;
  ColumnWidener<Rows, Dim> columns_;
};

// `Threads` threads widen `Rows` rows of an 8-bit q from `first_row` on, to the start of `to`.
template <core::Element E, int Rows, int Threads, class Tile>
RAPT_DEVICE void widen_queries(const Job& job, const core::WorkTile& work, int first_row, Tile to) {
  using Scales = BlockScales<Rows, Tile::kDim, Threads>;
  Scales scales;
  E == core::Element::bf16 ? scales.fetch_for_queries(job, work, first_row) : scales.set_to_one();
  const auto* row =
      reinterpret_cast<const uint4*>(query_row<1>(job, work, first_row + Scales::row()));
  const int chunks = row != nullptr ? job.problem.qk_dim / 16 : 0;
  detail::widen_row<E, Scales, false>(
      job.problem.q.element, scales.packed(), to,
      [&](int, int first, int n) { return first + n < chunks ? row[first + n] : uint4{}; });
}

// The same by one warp for a q of any type, from a variant that may widen. It lands with the warp's
// next group of copies.
template <class V, int Rows, class Tile>
RAPT_DEVICE void load_warp_queries(const Job& job, const core::WorkTile& work, int first_row,
                                   Tile to) {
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
  RAPT_DEVICE StageWidener(const Job&, const core::WorkTile&) {}
  RAPT_DEVICE void fetch(const Job&, const core::WorkTile&, int) {}
  RAPT_DEVICE void widen(const Job&, const core::WorkTile&, int, const Stage&, const Stage&) {}
};

template <class V, class Stage>
class StageWidener<V, Stage, true> {
 public:
  RAPT_DEVICE StageWidener(const Job& job, const core::WorkTile& work) {
    keys_.begin(job.problem, work);
    values_.begin(job.problem, work);
  }

  RAPT_DEVICE void fetch(const Job& job, const core::WorkTile& work, int tile) {
    keys_.fetch(job.problem, work, tile);
    values_.fetch(job.problem, work, tile);
  }

  // Afterwards `to` is ready and `from` is free, for the whole block.
  template <class ByteStage>
  RAPT_DEVICE void widen(const Job& job, const core::WorkTile& work, int tile,
                         const ByteStage& from, const Stage& to) {
    keys_.settle();
    values_.settle();
    keys_.widen(job.problem, work, tile, from.keys, to.keys);
    values_.widen(job.problem, work, tile, from.values, to.values);
    __syncthreads();
  }

 private:
  static constexpr int kKeys = Stage::KeyTile::kRows;

  RowWidener<V::kOperand, true, kKeys, V::kQkDim> keys_;
  ValueWidener<V::kOperand, kKeys, V::kVDim> values_;
};

}  // namespace rapt::cuda
