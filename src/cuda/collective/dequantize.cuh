// Dequantising tiles of 8-bit rows to 16 bits, exactly. Block scales are multiplied in, which only
// bfloat16 has the range for. A head's scale is left to the scores and the output.
#pragma once

#include "cuda/collective/block_scales.cuh"
#include "cuda/ptx/convert.cuh"
#include "cuda/variant.hpp"

namespace rapt::cuda {

namespace detail {

template <core::Element E, core::Element Fp8>
RAPT_DEVICE uint4 dequantize_eight(uint32_t low, uint32_t high, uint4 factors) {
  const auto dequantize = [](uint32_t fp8, int pair, uint32_t factor) {
    if constexpr (E == core::Element::f16) return ptx::fp8_to_f16<Fp8>(fp8, pair);
    return ptx::multiply_pairs<E>(ptx::fp8_to_bf16<Fp8>(fp8, pair), factor);
  };
  return {dequantize(low, 0, factors.x), dequantize(low, 1, factors.y),
          dequantize(high, 0, factors.z), dequantize(high, 1, factors.w)};
}

// The same for a format that is known only at run time.
template <core::Element E>
RAPT_DEVICE uint4 dequantize_eight(core::Element element, uint2 fp8, uint4 factors) {
  return element == kCommonFp8 ? dequantize_eight<E, kCommonFp8>(fp8.x, fp8.y, factors)
                               : dequantize_eight<E, kRareFp8>(fp8.x, fp8.y, factors);
}

// Dequantises the thread's blocks of one row. load(row, first, n) gives its 16-byte chunk first +
// n.
template <core::Element E, core::Element Fp8, bool Unrolled, class Scales, class Tile,
          class LoadChunk>
RAPT_DEVICE void dequantize_row_of(typename Scales::Packed bytes, Tile to, LoadChunk load) {
  constexpr int kUnrolled = Unrolled ? Scales::kBlocks : 1;
  const int row = Scales::row();
  const int first_block = Scales::first_block();
  uint4 next = load(row, 2 * first_block, 0);
#pragma unroll kUnrolled
  for (int block = 0; block < Scales::kBlocks; ++block) {
    const auto byte = static_cast<uint8_t>(bytes >> 8 * block);
    const uint32_t factor = E == core::Element::bf16 ? ptx::scales_in_bf16(byte, byte) : 0;
#pragma unroll
    for (int n_in_block = 0; n_in_block < 2; ++n_in_block) {
      const uint4 chunk = next;
      const int index = 2 * block + n_in_block;
      if (index + 1 < 2 * Scales::kBlocks) next = load(row, 2 * first_block, index + 1);
      const auto store = [&](int n, uint32_t low, uint32_t high) {
        ptx::store_shared(to.template chunk_in_run<4 * Scales::kBlocks>(row, 4 * first_block, n),
                          dequantize_eight<E, Fp8>(low, high, {factor, factor, factor, factor}));
      };
      store(2 * index, chunk.x, chunk.y);
      store(2 * index + 1, chunk.z, chunk.w);
    }
  }
}

// Only a Hot loop over kCommonFp8 is unrolled, which spares it the address arithmetic.
template <core::Element E, class Scales, bool Hot, class Tile, class LoadChunk>
RAPT_DEVICE void dequantize_row(core::Element element, typename Scales::Packed bytes, Tile to,
                                LoadChunk load) {
  if (element == kCommonFp8)
    dequantize_row_of<E, kCommonFp8, Hot, Scales>(bytes, to, load);
  else
    dequantize_row_of<E, kRareFp8, false, Scales>(bytes, to, load);
}

}  // namespace detail

// The next two classes dequantise a work tile's key tiles with 128 threads. For each key tile,
// fetch() starts to load its scales as early as it can, await_scales() comes before any other
// fetch, and then dequantize().
//
// This one takes an input whose scales are by head, or along its rows.
template <core::Element E, bool IsKeys, int Rows, int Dim>
class RowDequantizer {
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

  RAPT_DEVICE void await_scales() {
    if constexpr (kScales) bytes_ = scales_.packed();
  }

  RAPT_DEVICE void dequantize(const core::Problem& problem, const core::WorkTile&, int,
                              SharedTile<Rows, Dim, 1> from, SharedTile<Rows, Dim> to) const {
    detail::dequantize_row<E, Scales, true>(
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
template <int Rows, int Dim, bool Branchless = false>
class ColumnDequantizer {
  static constexpr core::Element kBf16 = core::Element::bf16;
  static constexpr int kWarpEights = Dim * Rows / (8 * 128);
  static constexpr int kRowsAtOnce = 32 / kWarpEights;
  static_assert(core::kScaleBlock == 32, "a warp's rows must lie in two blocks at most");

 public:
  // The Branchless form needs kCommonFp8, no pages, and keys that start on a block.
  static RAPT_DEVICE bool can_be_branchless(const core::Problem& problem,
                                            const core::WorkTile& work) {
    return problem.v.element == kCommonFp8 && problem.keys.storage != core::Storage::paged &&
           __all_sync(kWholeWarp, (work.sequence.first_key_row & (core::kScaleBlock - 1)) == 0);
  }

  RAPT_DEVICE void begin(const core::Problem& problem, const core::WorkTile& work) {
    rows_.begin(problem, problem.v, work, true);
  }

  RAPT_DEVICE void fetch(const core::Problem& problem, const core::WorkTile& work, int tile) {
    fetch_row(bytes_, problem, work, uint32_t(tile) * Rows + first_row());
  }

  RAPT_DEVICE void await_scales() {
    factors_ = factors_of(bytes_);
    hint::compute_now(factors_);
  }

  RAPT_DEVICE void dequantize(const core::Problem& problem, const core::WorkTile& work, int tile,
                              SharedTile<Rows, Dim, 1> from, SharedTile<Rows, Dim> to) {
    const int own_row = hint::no_hoist_thread() % 32 / kWarpEights;
    const int column = eight();
    const uint32_t fp8 = from.chunk(first_row() + own_row, column / 2) + column % 2 * 8;
    const uint32_t target = to.chunk(first_row() + own_row, column);
    const int second_block =
        Branchless ? core::kScaleBlock : warp_uniform(rows_.second_block(problem));
    if (Branchless || (problem.v.element == kCommonFp8 && second_block == core::kScaleBlock)) {
      uint2 next = ptx::load_shared_64(fp8);
#pragma unroll
      for (int rows = 0; rows < 32; rows += kRowsAtOnce) {
        const uint2 now = next;
        if (rows + kRowsAtOnce < 32)
          next = ptx::load_shared_64(from.below(fp8, rows + kRowsAtOnce));
        ptx::store_shared(to.below(target, rows),
                          detail::dequantize_eight<kBf16, kCommonFp8>(now.x, now.y, factors_));
      }
      return;
    }
    uint32_t later[2];
    fetch_row(later, problem, work, uint32_t(tile) * Rows + first_row() + 31);
#pragma unroll 1
    for (int rows = 0; rows < 32; rows += kRowsAtOnce) {
      const uint2 now = ptx::load_shared_64(from.below(fp8, rows));
      if (own_row + rows >= second_block) factors_ = factors_of(later);
      ptx::store_shared(to.below(target, rows),
                        detail::dequantize_eight<kBf16>(problem.v.element, now, factors_));
    }
    __syncwarp();
  }

 private:
  static RAPT_DEVICE int first_row() { return hint::no_hoist_thread() % Rows / 32 * 32; }
  static RAPT_DEVICE int eight() {
    const uint32_t thread = hint::no_hoist_thread();
    return thread % 128 / Rows * kWarpEights + thread % kWarpEights;
  }

  RAPT_DEVICE void fetch_row(uint32_t (&to)[2], const core::Problem& problem,
                             const core::WorkTile& work, uint32_t key) const {
    const int column = min(8 * eight(), problem.v_dim - 8);
    ptx::load_words(to, rows_.near(problem, problem.v, work, key, true, !Branchless) + column);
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
class ValueDequantizer {
 public:
  RAPT_DEVICE void begin(const core::Problem& problem, const core::WorkTile& work) {
    along_tokens_ =
        E == core::Element::bf16 && problem.v.scaling == core::Scaling::blocks_of_tokens;
    along_tokens_ ? columns_.begin(problem, work) : rows_.begin(problem, work);
  }
  RAPT_DEVICE void fetch(const core::Problem& problem, const core::WorkTile& work, int tile) {
    along_tokens_ ? columns_.fetch(problem, work, tile) : rows_.fetch(problem, work, tile);
  }
  RAPT_DEVICE void await_scales() {
    along_tokens_ ? columns_.await_scales() : rows_.await_scales();
  }
  RAPT_DEVICE void dequantize(const core::Problem& problem, const core::WorkTile& work, int tile,
                              SharedTile<Rows, Dim, 1> from, SharedTile<Rows, Dim> to) {
    along_tokens_ ? columns_.dequantize(problem, work, tile, from, to)
                  : rows_.dequantize(problem, work, tile, from, to);
  }

 private:
  bool along_tokens_;
  RowDequantizer<E, false, Rows, Dim> rows_;
  ColumnDequantizer<Rows, Dim> columns_;
};

// `Threads` threads dequantise `Rows` rows of an 8-bit q from `first_row` on, to the start of `to`.
template <core::Element E, int Rows, int Threads, class Tile>
RAPT_DEVICE void dequantize_queries(const Job& job, const core::WorkTile& work, int first_row,
                                    Tile to) {
  using Scales = BlockScales<Rows, Tile::kDim, Threads>;
  Scales scales;
  E == core::Element::bf16 ? scales.fetch_for_queries(job, work, first_row) : scales.set_to_one();
  const auto* row =
      reinterpret_cast<const uint4*>(query_row<1>(job, work, first_row + Scales::row()));
  const int chunks = row != nullptr ? job.problem.qk_dim / 16 : 0;
  detail::dequantize_row<E, Scales, false>(
      job.problem.q.element, scales.packed(), to,
      [&](int, int first, int n) { return first + n < chunks ? row[first + n] : uint4{}; });
}

// One warp loads its rows of a q of any type. They land with the warp's next cp.async group.
template <class V, int Rows, class Tile>
RAPT_DEVICE void load_warp_queries(const Job& job, const core::WorkTile& work, int first_row,
                                   Tile to) {
  if constexpr (V::kInputPath == InputPath::dequantized) {
    if (core::is_quantized(job.problem.q))
      return dequantize_queries<V::kElement, Rows, 32>(job, work, first_row, to);
  }
  to.template copy_rows<Rows>(0, query_row(job, work, first_row + lane_id() % Rows),
                              job.problem.qk_dim);
}

// Lets a CTA of four warps fill a stage of 16-bit K and V from one of 8-bit K and V. With 16-bit
// inputs it does nothing.
template <class V, class Stage, bool = V::kDequantizes>
struct StageDequantizer {
  RAPT_DEVICE StageDequantizer(const Job&, const core::WorkTile&) {}
  RAPT_DEVICE void fetch(const Job&, const core::WorkTile&, int) {}
  RAPT_DEVICE void dequantize(const Job&, const core::WorkTile&, int, const Stage&, const Stage&) {}
};

template <class V, class Stage>
class StageDequantizer<V, Stage, true> {
 public:
  RAPT_DEVICE StageDequantizer(const Job& job, const core::WorkTile& work) {
    keys_.begin(job.problem, work);
    values_.begin(job.problem, work);
  }

  RAPT_DEVICE void fetch(const Job& job, const core::WorkTile& work, int tile) {
    keys_.fetch(job.problem, work, tile);
    values_.fetch(job.problem, work, tile);
  }

  // Afterwards `to` is ready and `from` is free, for the whole CTA.
  template <class ByteStage>
  RAPT_DEVICE void dequantize(const Job& job, const core::WorkTile& work, int tile,
                              const ByteStage& from, const Stage& to) {
    keys_.await_scales();
    values_.await_scales();
    keys_.dequantize(job.problem, work, tile, from.keys, to.keys);
    values_.dequantize(job.problem, work, tile, from.values, to.values);
    __syncthreads();
  }

 private:
  static constexpr int kKeys = Stage::KeyTile::kRows;

  RowDequantizer<V::kOperand, true, kKeys, V::kQkDim> keys_;
  ValueDequantizer<V::kOperand, kKeys, V::kVDim> values_;
};

}  // namespace rapt::cuda
