// A row of float32 values as a power of 2 times the sum of a high and a low float16 term.
#pragma once

#include "core/formats/scales.hpp"
#include "cuda/ptx/convert.cuh"
#include "cuda/sm80/float32/config.cuh"

namespace rapt::cuda::float32 {

// Brings a row's largest magnitude to [2^14, 2^15). Values down to 2^-17 of it then keep 22 bits.
struct RowScale {
  float to_terms;
  float to_values;

  RAPT_DEVICE explicit RowScale(float largest) {
    constexpr uint32_t kUnit = 1 << 23;  // of the exponent field
    constexpr uint32_t kLift = 14;
    constexpr uint32_t kBias = 127;
    const uint32_t exponent = max(__float_as_uint(largest) & 255 * kUnit, (kLift + 1) * kUnit);
    to_terms = __uint_as_float((2 * kBias + kLift) * kUnit - exponent);
    to_values = __uint_as_float(exponent - kLift * kUnit);
  }

  RAPT_DEVICE void split(float even, float odd, uint32_t& high, uint32_t& low) const {
    even *= to_terms, odd *= to_terms;
    high = ptx::pack<core::Element::f16>(even, odd);
    const float2 rounded = ptx::unpack_f16(high);
    low = ptx::pack<core::Element::f16>(even - rounded.x, odd - rounded.y);
  }
};

// The largest of a value over `Lanes` neighbouring lanes.
template <int Lanes>
RAPT_DEVICE float max_over(float value) {
#pragma unroll
  for (int distance = 1; distance < Lanes; distance *= 2)
    value = fmaxf(value, __shfl_xor_sync(kWholeWarp, value, distance));
  return value;
}

RAPT_DEVICE int own_lane() { return static_cast<int>(hint::no_hoist_thread() % 32); }

// The columns of an input that one slice takes.
struct Source {
  const core::Operand& operand;
  int first_column;
  int columns;  // that the input has from there, which may be more or fewer than the slice's
};

// Element offsets of a row, and of its scales if it is quantised.
struct RowPlace {
  bool exists = false;  // otherwise it is zeros
  int64_t data = 0;
  int64_t scales = 0;
};

// Takes Rows rows from global memory through a warp's registers into a TermTile. Lane i finds row
// i. Eight lanes then share a row, so each pass has four rows.
template <int Rows, int Columns>
class RowSplitter {
 public:
  // Brings contiguous float32 rows to the L2. Lanes Rows apart have the same row.
  static RAPT_DEVICE void prefetch(const Source& source, const RowPlace& own) {
    const int first = own_lane() / Rows * 32;
#pragma unroll
    for (int skipped = 0; skipped < Columns; skipped += 32 / Rows * 32)
      ptx::prefetch_to_l2(start_of(source, own, 1) + first + skipped,
                          own.exists && first + skipped < min(source.columns, Columns));
  }

  // Starts the loads of float32 rows that come in aligned vectors.
  RAPT_DEVICE void load(const Source& source, const RowPlace& own) {
    load_rows(source, own, 1, [](uint32_t* to, const float* from, int columns) {
      ptx::load_words_if<4>(columns > 0, to, from);
    });
  }

  // In place of load(), for any stride. It comes just before store(): as a branch beside load(), it
  // makes ptxas wait for the vectors at once, to move them to other registers.
  RAPT_DEVICE void load_elements(const Source& source, const RowPlace& own) {
    const int64_t stride = source.operand.dim_stride;
    load_rows(source, own, stride, [stride](uint32_t* to, const float* from, int columns) {
#pragma unroll
      for (int i = 0; i < 4; ++i, from += stride) load_word_if(i < columns, to[i], from);
    });
  }

  // The same for any type. A rolled loop cannot fill registers, so the values pass
  // through the rows of the tile that their terms will take.
  template <class Tile>
  RAPT_DEVICE void widen(const Source& source, const RowPlace& own, Tile tile) {
    const core::Operand& operand = source.operand;
    const int lane = own_lane();
    auto* floats = static_cast<float*>(__cvta_shared_to_generic(tile.address)) + lane;
    *floats = __uint_as_float(warm_cache(source, own));  // or its loads would be dropped
#pragma unroll 1
    for (int row = 0; row < Rows; ++row) {
      const int columns = __shfl_sync(kWholeWarp, own.exists ? source.columns : 0, row);
      const int64_t data = __shfl_sync(kWholeWarp, own.data, row);
      const int64_t scales = __shfl_sync(kWholeWarp, own.scales, row);
#pragma unroll 1
      for (int box = 0; box < kBoxes; ++box) {
        const int column = source.first_column + 32 * box + lane;
        float value = 0;
        if (32 * box + lane < columns)
          value = core::is_quantized(operand)
                      ? core::load_quantized(operand, data, scales, column)
                      : core::load_real<float>(operand.data, operand.element,
                                               data + column * operand.dim_stride);
        floats[(box * Tile::kBoxBytes + row * Tile::kSpan) / sizeof(float)] = value;
      }
    }
    __syncwarp();
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass)
#pragma unroll
      for (int box = 0; box < kBoxes; ++box) {
        const uint4 vec =
            ptx::load_shared(tile.address + box * Tile::kBoxBytes +
                             (lane_row(lane) + pass_row(pass)) * Tile::kSpan + lane % 8 * 16);
        uint32_t* to = words_[pass][box];
        to[0] = vec.x, to[1] = vec.y, to[2] = vec.z, to[3] = vec.w;
      }
    __syncwarp();
  }

  // Stores the terms, and each row's RowScale::to_values.
  template <class Tile>
  RAPT_DEVICE void store(Tile tile, float* scales) const {
    const int lane = own_lane();
    const uint32_t first = tile.chunk(lane_row(lane), lane % 8 / 2) + lane % 2 * 8;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const auto value = [&](int box, int i) { return __uint_as_float(words_[pass][box][i]); };
      float largest = 0;
#pragma unroll
      for (int box = 0; box < kBoxes; ++box) {
        const float own = fmaxf(fmaxf(fabsf(value(box, 0)), fabsf(value(box, 1))),
                                fmaxf(fabsf(value(box, 2)), fabsf(value(box, 3))));
        largest = box == 0 ? own : fmaxf(largest, own);
      }
      largest = max_over<8>(largest);
      const RowScale scale(largest);
      // An infinity leaves its row's other values no bits, so the whole row becomes NaN.
      const float to_values = fmaf(largest, 0, scale.to_values);
      if (lane % 8 == 0) scales[lane_row(lane) + pass_row(pass)] = to_values;
      const auto put = [&](int column, uint2 terms) {
        store_shared(
            (Tile::below(first, pass_row(pass)) ^ column % 64 * 2) + column / 64 * Tile::kBoxBytes,
            terms);
      };
#pragma unroll
      for (int box = 0; box < kBoxes; ++box) {
        uint2 high, low;
        scale.split(value(box, 0), value(box, 1), high.x, low.x);
        scale.split(value(box, 2), value(box, 3), high.y, low.y);
        put(32 * box, high);
        put(32 * box + Columns, low);
      }
    }
  }

 private:
  static constexpr int kPasses = Rows / 4;
  static constexpr int kBoxes = Columns / 32;

  static RAPT_DEVICE const float* start_of(const Source& source, const RowPlace& row,
                                           int64_t stride) {
    return static_cast<const float*>(source.operand.data) + row.data + source.first_column * stride;
  }

  // The two rows of a half-warp are 4 apart, so that the swizzle puts them in different banks.
  static RAPT_DEVICE int lane_row(int lane) { return lane / 8 % 2 * 4 + lane / 16; }
  static RAPT_DEVICE constexpr int pass_row(int pass) { return pass / 2 * 8 + pass % 2 * 2; }

  static RAPT_DEVICE void store_shared(uint32_t address, uint2 words) {
    asm volatile("st.shared.v2.b32 [%0], {%1,%2};" ::"r"(address), "r"(words.x), "r"(words.y)
                 : "memory");
  }

  // Reads a byte of every 16 columns at once, so that widen() waits only for the L1.
  static RAPT_DEVICE uint32_t warm_cache(const Source& source, const RowPlace& own) {
    const core::Operand& operand = source.operand;
    const int first = own_lane() / Rows * 16;
    uint32_t bytes = 0;
#pragma unroll
    for (int skipped = 0; skipped < Columns; skipped += 32 / Rows * 16) {
      const int64_t at = own.data + (source.first_column + first + skipped) * operand.dim_stride;
      bytes += ptx::load_byte_if(
          own.exists && first + skipped < min(source.columns, Columns),
          static_cast<const char*>(operand.data) + at * core::bytes_of(operand.element));
    }
    return bytes;
  }

  static RAPT_DEVICE void load_word_if(bool wanted, uint32_t& to, const float* from) {
    asm volatile("{.reg .pred p; setp.ne.b32 p, %1, 0; @p ld.global.b32 %0, [%2];}"
                 : "+r"(to)
                 : "r"(int{wanted}), "l"(from));
  }

  // Calls load_four(four registers of zeros, their first element, the columns left from there).
  template <class LoadFour>
  RAPT_DEVICE void load_rows(const Source& source, const RowPlace& own, int64_t stride,
                             LoadFour load_four) {
    const uintptr_t address =
        own.exists ? reinterpret_cast<uintptr_t>(start_of(source, own, stride)) : 0;
    const int lane = own_lane();
    const int first = lane % 8 * 4;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const auto* row = reinterpret_cast<const float*>(
          __shfl_sync(kWholeWarp, address, lane_row(lane) + pass_row(pass)));
      const int columns = row != nullptr ? source.columns - first : 0;
      row += first * stride;
#pragma unroll
      for (int box = 0; box < kBoxes; ++box, row += 32 * stride) {
        uint32_t* to = words_[pass][box];
        to[0] = to[1] = to[2] = to[3] = 0;
        load_four(to, row, columns - 32 * box);
      }
    }
  }

  uint32_t words_[kPasses][kBoxes][4];
};

}  // namespace rapt::cuda::float32
