// The quantised caches of ONNX Runtime's operators, whose scales are fixed. Both steps here are
// item steps: see item_step.hpp.
#pragma once

#include <cfloat>

#include "core/ops/projections.hpp"

namespace rapt::core {

// Two int4 share a byte, the first in its low bits, and each is stored with 8 added.
enum class CacheFormat : uint8_t { e4m3, int8, int4 };

// Keys or values: as they are stored, and as floats, which have contiguous rows.
struct ScaledCache {
  static constexpr int32_t kRun = 8;  // the head size is a multiple of this

  View stored;  // its strides count bytes
  View floats;
  View scales;  // float32, along its heads and dims
  int32_t dim = 0;
  CacheFormat format = CacheFormat::int8;
  bool in_runs =
      false;  // the scales and bytes of a run lie side by side, and the bytes are aligned

  template <int kCount>
  struct alignas(kCount) Bytes {
    uint8_t each[kCount];  // NOLINT(modernize-avoid-c-arrays): device code indexes it
  };

  RAPT_SHARED uint8_t* row_of(KeyPlace place, int32_t head) const {
    return static_cast<uint8_t*>(stored.data) + key_offset(stored, place, head);
  }

  RAPT_SHARED const float* scales_of(int32_t head) const {
    return static_cast<const float*>(scales.data) + head * scales.head_stride;
  }

  // Ties go to even, and values saturate. NaN, which no integer can hold, gives the lowest.
  RAPT_SHARED uint8_t encode(float value, float scale) const {
    const float scaled = value * (scale == 0 ? 0 : 1 / scale);
    if (format == CacheFormat::e4m3)
      return round_to_float8(std::isinf(scaled) ? std::copysign(FLT_MAX, scaled) : scaled,
                             Element::e4m3);
    const float half_range = format == CacheFormat::int8 ? 128 : 8;
    const float whole = std::fmin(std::fmax(std::rint(scaled), -half_range), half_range - 1);
    return static_cast<uint8_t>(static_cast<int32_t>(whole) +
                                (format == CacheFormat::int4 ? 8 : 0));
  }

  template <CacheFormat kFormat>
  RAPT_SHARED static float decode(uint8_t byte, int column) {
    if constexpr (kFormat == CacheFormat::e4m3) return Format<Element::e4m3>::widen(byte);
    if constexpr (kFormat == CacheFormat::int8) return static_cast<std::int8_t>(byte);
    return static_cast<float>((byte >> column % 2 * 4 & 15) - 8);
  }

  // This takes the kWidth elements from `column` on.
  template <Element kElement, int kWidth>
  RAPT_SHARED void quantize(KeyPlace from, KeyPlace to, int32_t head, int32_t column) const {
    const auto run =
        Neighbours<kElement, kWidth>::load(floats, key_offset(floats, from, head), column);
    const auto code = [&](int index) RAPT_INLINED {
      return encode(static_cast<float>(run.get(index)),
                    scales_of(head)[(column + index) * scales.dim_stride]);
    };
    uint8_t* row = row_of(to, head);
    for (int index = 0; index < kWidth; index += 2) {
      const uint8_t first = code(index);
      const uint8_t second = code(index + 1);
      if (format == CacheFormat::int4) {
        row[(column + index) / 2 * stored.dim_stride] = static_cast<uint8_t>(first | second << 4);
      } else {
        row[(column + index) * stored.dim_stride] = first;
        row[(column + index + 1) * stored.dim_stride] = second;
      }
    }
  }

  // This takes runs of kWidth elements, `step` apart.
  template <Element kElement, int kWidth, CacheFormat kFormat>
  RAPT_SHARED void dequantize(KeyPlace place, int32_t head, int32_t first, int32_t step) const {
    constexpr int kInByte = kFormat == CacheFormat::int4 ? 2 : 1;
    using Codes = Bytes<kWidth / kInByte>;
    const uint8_t* from = row_of(place, head);
    const float* own = scales_of(head);
    const View to = floats;
    const int64_t row = key_offset(to, place, head);
    const auto convert = [&](const auto& codes_at, const auto& scale_at) RAPT_INLINED {
      for (int32_t column = first, end = dim; column < end; column += step) {
        const Codes codes = codes_at(column / kInByte);
        Neighbours<kElement, kWidth> run;
        for (int index = 0; index < kWidth; ++index)
          run.set(index,
                  decode<kFormat>(codes.each[index / kInByte], index) * scale_at(column + index));
        run.store(to, row, column);
      }
    };
    const auto gathered = [&](int32_t byte) RAPT_INLINED {
      Codes codes;
      for (uint8_t& code : codes.each) code = from[byte++ * stored.dim_stride];
      return codes;
    };
    const auto convert_whole = [&](const auto& scale_at) RAPT_INLINED {
#ifdef __CUDA_ARCH__
      convert([from](int32_t byte)
                  RAPT_INLINED { return *reinterpret_cast<const Codes*>(from + byte); },
              scale_at);
#else
      // One thread has the whole row, and compilers vectorise only so plain a loop.
      auto* __restrict values = Neighbours<kElement, kWidth>::address(to, row, 0);
      for (int32_t byte = 0, bytes = dim / kInByte; byte < bytes; ++byte) {
        const uint8_t code = from[byte];
        for (int index = 0; index < kInByte; ++index) {
          const int32_t column = byte * kInByte + index;
          store_real(values, kElement, column, decode<kFormat>(code, index) * scale_at(column));
        }
      }
#endif
    };
    if (!in_runs) {
      convert(gathered,
              [&](int32_t column) RAPT_INLINED { return own[column * scales.dim_stride]; });
    } else if (scales.dim_stride == 0) {
      convert_whole([one = *own](int32_t) RAPT_INLINED { return one; });
    } else {
      convert_whole([own](int32_t column) RAPT_INLINED { return own[column]; });
    }
  }
};

// What both steps have. `v` has a head size of 0 where the values lie inside the keys.
struct ScaledCaches {
  static constexpr bool kNeedsRuns = true;
  ScaledCache k, v;
  int32_t heads = 0;

  [[nodiscard]] Element element() const { return k.floats.element; }
};

// Stores the new tokens that an append has staged. An item is one head of one token.
template <class AppendStep>
struct Quantization : ScaledCaches {
  AppendStep append;

  RAPT_SHARED int64_t items() const { return append.rows() * heads; }
  [[nodiscard]] int64_t item_elements() const { return k.dim + v.dim; }

  template <Element kElement, int kWidth>
  RAPT_SHARED void run(int64_t item, ThreadSlice thread) const {
    const bool sorted = sum_over_slice(sums_are_sound(append, thread) ? 0 : 1) == 0;
    const Move move = find_move(append, item / heads, sorted);
    const auto head = static_cast<int32_t>(item % heads);
    for (int32_t column = thread.index * kWidth; move.valid && column < k.dim + v.dim;
         column += thread.count * kWidth) {
      (column < k.dim ? k : v)
          .template quantize<kElement, kWidth>(move.from, move.to, head,
                                               column < k.dim ? column : column - k.dim);
    }
  }
};

// Makes floats of the keys that a problem will read. An item is some keys of one head.
struct Dequantization : ScaledCaches {
  static constexpr int32_t kKeys = 32;
  Problem problem;

  RAPT_SHARED int64_t items_of_head() const {
    return ceil_div<int64_t>(problem.keys.capacity, kKeys);
  }
  RAPT_SHARED int64_t items() const { return items_of_head() * heads * problem.batch; }
  [[nodiscard]] int64_t item_elements() const { return int64_t{kKeys} * (k.dim + v.dim); }

  template <Element kElement, int kWidth>
  RAPT_SHARED void run(int64_t item, ThreadSlice thread) const {
    switch (k.format) {
      case CacheFormat::e4m3: return run_as<kElement, kWidth, CacheFormat::e4m3>(item, thread);
      case CacheFormat::int8: return run_as<kElement, kWidth, CacheFormat::int8>(item, thread);
      default: return run_as<kElement, kWidth, CacheFormat::int4>(item, thread);
    }
  }

  template <Element kElement, int kWidth, CacheFormat kFormat>
  RAPT_SHARED void run_as(int64_t item, ThreadSlice thread) const {
    const int64_t batch_head = item / items_of_head();
    const auto head = static_cast<int32_t>(batch_head % heads);
    const Sequence sequence = find_sequence(problem, static_cast<int32_t>(batch_head / heads), {});
    const int64_t first = item % items_of_head() * kKeys;
    const auto end = static_cast<int32_t>(lesser<int64_t>(first + kKeys, sequence.keys.end));
    const auto begin = static_cast<int32_t>(greater<int64_t>(first, sequence.keys.begin));
    // As many threads as a row has runs take it together.
    const int32_t team = clamp(k.dim / kWidth, 1, thread.count);
    const int32_t teams = thread.count / team;
    if (thread.index >= teams * team) return;
    for (int32_t index = thread.index / team; index < end - begin; index += teams) {
      const KeyPlace place = find_key(problem, sequence, begin + index);
      const int32_t column = thread.index % team * kWidth;
      k.dequantize<kElement, kWidth, kFormat>(place, head, column, team * kWidth);
      if (v.dim > 0) v.dequantize<kElement, kWidth, kFormat>(place, head, column, team * kWidth);
    }
  }
};

}  // namespace rapt::core
