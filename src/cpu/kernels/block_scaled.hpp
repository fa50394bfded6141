// Decode's products over 8-bit rows with block scales. Staging is bound by its stores, so the rows
// become only float16, and the scales are applied to each block's sums, or to P.
#pragma once

#include "cpu/kernels/row_group.hpp"

namespace rapt::cpu {

template <class S>
class BlockScaled {
  using Real = typename S::Real;
  using Vec = typename S::Vec;
  using Group = RowGroup<S>;
  using Side = typename Group::Side;
  using Float16 = Reader<S, Element::f16>;
  static constexpr int32_t kBlockDims = core::kScaleBlock;  // a longer block repeats its scale
  static constexpr int32_t kBlockVectors = kBlockDims / S::kLanes;
  static constexpr int kHeld = kAccumulatorRegisters<S> * 2 / 3;  // vectors that a loop keeps

 public:
  static bool has_blocks(const core::Operand& operand) {
    return operand.scaling == core::Scaling::blocks_of_dims ||
           operand.scaling == core::Scaling::fp8_blocks;
  }

  // `rows` are those of a KV head. Several row groups do better to share copies in float32.
  static bool suits(const core::Operand& operand, int32_t dims, int64_t rows) {
    const bool has_odd_blocks = operand.scaling == core::Scaling::fp8_blocks &&
                                operand.block % kBlockDims != 0 && operand.block < dims;
    return has_blocks(operand) && !has_odd_blocks && dims > 0 && dims % kBlockDims == 0 &&
           rows <= Group::kMostRows;
  }

  static int64_t scales_in_step(int32_t dims) { return int64_t{dims} / kBlockDims * kStepColumns; }

  // Widens the scales of some columns, to [block][column]. They lie `shift` past their rows'.
  [[gnu::noinline]] static void stage_scales(const core::Operand& operand, int32_t dims,
                                             const KvRows<S>& block, Range columns, int64_t shift,
                                             Real* to) {
    constexpr int32_t kLeadColumns = 64;
    const core::View scales = operand.scales;  // Stores cannot alias a copy.
    const RowAddress first = address_of(scales, shift);
    const int64_t* rows = block.scales + columns.begin;
    const int32_t count = columns.size();
    if (columns.end + kLeadColumns <= block.columns) {
      const int64_t bytes = core::bytes_of(scales.element);
#pragma GCC unroll 8
      for (int32_t column = 0; column < count; ++column)
        __builtin_prefetch(first + rows[column + kLeadColumns] * bytes);
    }
    const int32_t blocks = dims / kBlockDims;
    const bool is_mx = operand.scaling == core::Scaling::blocks_of_dims;
    int32_t done = 0;
    const auto widen = [&]<class Word>(Word /*unused*/) RAPT_INLINED {
      for (; done + int32_t{sizeof(Word)} <= blocks; done += sizeof(Word))
        widen_e8m0<Word>(first + done, rows, count, to + int64_t{done} * kStepColumns);
    };
    if constexpr (S::kElement == Element::f32) {
      if (is_mx && scales.dim_stride == 1) widen(uint32_t{}), widen(uint16_t{}), widen(uint8_t{});
    }
    for (; done < blocks; ++done) {
      const int64_t at =
          shift + (is_mx ? done : done * kBlockDims / operand.block) * scales.dim_stride;
      Real* own = to + int64_t{done} * kStepColumns;
      if (scales.element == Element::f32) {
        const float* floats = static_cast<const float*>(scales.data) + at;
        for (int32_t column = 0; column < count; ++column) own[column] = floats[rows[column]];
      } else {
        for (int32_t column = 0; column < count; ++column)
          own[column] = core::load_scale(operand, at + rows[column], 0);
      }
    }
  }

  // These two are as RowGroup's, for the columns of one step.
  template <int kRows>
  static void multiply_qk(const Side& side, const RowAddress* rows, int64_t offset, Range columns,
                          const Upcoming& upcoming) {
    constexpr int kHeldRows = lesser(kRows, kHeld / kBlockVectors);
    constexpr int kWholeRows = kRows / kHeldRows * kHeldRows;
    Block block{side, rows, offset, columns, upcoming};
    Vec products[kRows][kStepColumns];
    const auto multiply_block = [&](auto adds) RAPT_INLINED {
#pragma GCC unroll 1
      for (int row = 0; row < kWholeRows; row += kHeldRows)
        block.template multiply_keys<kHeldRows, adds>(row, products + row);
      if constexpr (kWholeRows < kRows)
        block.template multiply_keys<kRows - kWholeRows, adds>(kWholeRows, products + kWholeRows);
    };
    block.for_each([&]() RAPT_INLINED {
      block.index == 0 ? multiply_block(std::false_type{}) : multiply_block(std::true_type{});
    });
    for (int row = 0; row < kRows; ++row)
      for (int32_t key = 0; key < columns.size(); key += S::kLanes)
        S::store(side.scores + row * Group::kScoreStride + columns.begin + key,
                 S::template fold<1, S::kLanes>(products[row] + key) * side.scale);
  }

  template <int kRows>
  static void multiply_pv(const Side& side, const RowAddress* rows, int64_t offset, Range columns,
                          const Upcoming& upcoming) {
    constexpr int kVectors = lesser(kRows * 4 <= kHeld ? 4 : 2, kBlockVectors);
    Block block{side, rows, offset, columns, upcoming};
    block.for_each([&]() RAPT_INLINED {
      Real p[kRows][kStepColumns];
      const Real* unscaled = block.side.scores + columns.begin;
      for (int64_t key = 0; key < columns.size(); key += S::kLanes)
        for (int row = 0; row < kRows; ++row)
          S::store(p[row] + key, S::load(unscaled + row * Group::kScoreStride + key) *
                                     S::load(block.scales() + key));
#pragma GCC unroll 1
      for (int vector = 0; vector < kBlockVectors; vector += kVectors)
        block.template add_values<kRows, kVectors>(p, vector);
    });
  }

 private:
  // The adjacent scales that a Word holds, for each of the rows.
  template <class Word>
  RAPT_SHARED static void widen_e8m0(RowAddress first, const int64_t* rows, int32_t count,
                                     Real* to) {
    for (int32_t column = 0; column < count; column += S::kLanes) {
      typename S::Bits words{};
#pragma GCC unroll 16
      for (int lane = 0; lane < S::kLanes; ++lane)
        words[lane] = read<Word>(first + rows[column + lane]);
      for (int64_t byte = 0; byte < int64_t{sizeof(Word)}; ++byte, words >>= 8)
        S::store(to + byte * kStepColumns + column, Dequantizer<S>::widen_e8m0(words & 0xFF));
    }
  }

  // One block of dims of a step's rows.
  struct Block {
    Side side;  // Stores cannot alias a copy.
    const RowAddress* rows;
    int64_t offset;
    Range columns;
    Upcoming ahead;
    int64_t index = 0;

    // Calls body() at each index, with a few of the prefetches before each.
    template <class Body>
    RAPT_SHARED void for_each(const Body& body) {
      constexpr int kFetched = 4;
      int32_t left = columns.size();
      for (; index < side.vectors / kBlockVectors; ++index) {
        if (left > 0) ahead.fetch<S, kFetched>(), left -= kFetched;
        body();
      }
      for (; left > 0; left -= kFetched) ahead.fetch<S, kFetched>();
    }

    [[nodiscard]] RAPT_SHARED const Real* scales() const {
      return side.block_scales + index * kStepColumns;
    }
    [[nodiscard]] RAPT_SHARED Vec load(int64_t key, int vector) const {
      return Float16::load(rows[key] + offset + (index * kBlockVectors + vector) * Float16::kBytes);
    }
    [[nodiscard]] RAPT_SHARED Real* in_matrix(int row, int vector) const {
      return side.matrix + row * side.stride + index * kBlockDims + int64_t{vector} * S::kLanes;
    }

    // The queries stay in registers.
    template <int kRows, bool kAdds>
    RAPT_SHARED void multiply_keys(int first_row, Vec (*products)[kStepColumns]) const {
      Vec queries[kRows][kBlockVectors];
      for (int row = 0; row < kRows; ++row)
        for (int vector = 0; vector < kBlockVectors; ++vector)
          queries[row][vector] = S::load(in_matrix(first_row + row, vector));
      const int64_t count = columns.size();
#pragma GCC unroll 2
      for (int64_t key = 0; key < count; ++key) {
        Vec sums[kRows];
#pragma GCC unroll 8
        for (int vector = 0; vector < kBlockVectors; ++vector) {
          const Vec keys = load(key, vector);
          for (int row = 0; row < kRows; ++row)
            sums[row] = vector == 0 ? queries[row][0] * keys
                                    : S::mul_add(queries[row][vector], keys, sums[row]);
        }
        const Vec scale = S::splat(scales()[key]);
        for (int row = 0; row < kRows; ++row)
          products[row][key] =
              kAdds ? S::mul_add(sums[row], scale, products[row][key]) : sums[row] * scale;
      }
    }

    // The sums go on from the O accumulator, so that the length of a step changes no bit.
    template <int kRows, int kVectors>
    RAPT_SHARED void add_values(const Real (&p)[kRows][kStepColumns], int first_vector) const {
      Vec sums[kRows][kVectors];
      const auto for_each_sum = [&](const auto& visit) RAPT_INLINED {
#pragma GCC unroll 32
        for (int at = 0; at < kRows * kVectors; ++at)
          visit(sums[at / kVectors][at % kVectors],
                in_matrix(at / kVectors, first_vector + at % kVectors));
      };
      for_each_sum([](Vec& sum, const Real* from) RAPT_INLINED { sum = S::load(from); });
      const int64_t count = columns.size();
#pragma GCC unroll 4
      for (int64_t key = 0; key < count; ++key) {
        Vec values[kVectors];
        for (int each = 0; each < kVectors; ++each) values[each] = load(key, first_vector + each);
#pragma GCC unroll 8
        for (int row = 0; row < kRows; ++row)
          for (int each = 0; each < kVectors; ++each)
            sums[row][each] = S::mul_add(S::splat(p[row][key]), values[each], sums[row][each]);
      }
      for_each_sum([](const Vec& sum, Real* to) RAPT_INLINED { S::store(to, sum); });
    }
  };
};

}  // namespace rapt::cpu
