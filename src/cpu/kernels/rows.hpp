// Finding, widening and narrowing rows.
#pragma once

#include "core/schedule/tiling.hpp"
#include "cpu/routines.hpp"
#include "cpu/simd/vectors.hpp"

namespace rapt::cpu {

using RowAddress = const std::byte*;

template <class S>
inline constexpr int32_t kMostStreams = S::kIsWide ? kManyStreams : kFewStreams;

RAPT_SHARED RowAddress address_of(const core::View& view, int64_t offset) {
  return static_cast<RowAddress>(view.data) + offset * core::bytes_of(view.element);
}

RAPT_SHARED RowAddress highest_of(const RowAddress* rows, int32_t count) {
  RowAddress highest = rows[0];
  for (int32_t row = 1; row < count; ++row) highest = greater(highest, rows[row]);
  return highest;
}

// A short row is loaded as a whole vector, whose other lanes are dropped. This tells whether that
// stays inside the tensor, and inside the row's page of memory, since other keys may have none.
struct Overrun {
  int64_t loaded_bytes;
  int64_t spare_bytes;  // of those
  RowAddress highest;   // of the rows

  [[nodiscard]] RAPT_SHARED bool is_safe(RowAddress row, int64_t offset) const {
    constexpr uintptr_t kPageBytes = 4096;
    const uintptr_t last = reinterpret_cast<uintptr_t>(row + offset) + loaded_bytes - 1;
    return (highest - row >= spare_bytes) & ((last ^ (last - spare_bytes)) < kPageBytes);
  }
};

// The lanes that a row of q or k takes as operands, padded to whole vectors.
template <class S>
RAPT_SHARED int32_t depth_of(int32_t dims) {
  return round_up(ceil_div(dims, S::kPerLane), S::kLanes);
}

// Whether rows can be loaded where they lie, `per_vector` elements at a time.
RAPT_SHARED bool fills_vectors(const core::View& view, int32_t dims, int32_t per_vector) {
  return view.dim_stride == 1 && dims % per_vector == 0;
}

// Whether a vector's load gets one dim of several rows: a plane.
RAPT_SHARED bool has_tokens_innermost(const core::View& view, int32_t dims) {
  return view.token_stride == 1 && (view.dim_stride != 1 || dims == 1);
}

// Some keys of a sequence: those of the range, or with a list, those at these places of `listed`.
struct Keys : Range {
  const int32_t* listed = nullptr;

  // `some` counts as this range does.
  [[nodiscard]] RAPT_SHARED Keys part(Range some) const { return {some, listed}; }
};

// Calls body(first place, count) for each run of `keys` that is stored together.
template <class Body>
RAPT_SHARED void for_each_run(const core::Problem& problem, const core::WorkTile& work, Keys keys,
                              const Body& body) {
  if (keys.listed != nullptr) {
    for (int32_t at = keys.begin; at < keys.end; ++at)
      body(core::find_key(problem, work.sequence, keys.listed[at]), 1);
    return;
  }
  const bool paged = problem.keys.storage == core::Storage::paged;
  while (!keys.empty()) {
    const core::KeyPlace place = core::find_key(problem, work.sequence, keys.begin);
    const int32_t adjacent =
        paged ? lesser(keys.size(), problem.pages.page_size - static_cast<int32_t>(place.token))
              : keys.size();
    body(place, adjacent);
    keys.begin += adjacent;
  }
}

// The address of each key's row in `view`, which is k or v.
template <class S>
void locate_rows(const core::Problem& problem, const core::WorkTile& work, const core::View& view,
                 Keys keys, RowAddress* rows) {
  const int64_t step = view.token_stride * core::bytes_of(view.element);
  for_each_run(problem, work, keys, [&](core::KeyPlace place, int32_t adjacent) RAPT_INLINED {
    const RowAddress first = address_of(view, core::key_offset(view, place, work.kv_head));
    for (int64_t key = 0, bytes = 0; key < adjacent; ++key, bytes += step) *rows++ = first + bytes;
  });
}

// Reads adjacent elements of one type as vectors: widened, or with kAsPairs, as they are.
template <class S, Element kElement, bool kAsPairs = false>
struct Reader {
  static constexpr int kElementBytes = core::bytes_of(kElement);
  static constexpr int kPerLane = kAsPairs ? 2 : 1;
  static constexpr int kElements = S::kLanes * kPerLane;
  static constexpr int64_t kBytes = int64_t{kElements} * kElementBytes;

  RAPT_SHARED static typename S::Vec load(const void* from) {
    if constexpr (kAsPairs || kElement == S::kElement) {
      return S::load(from);
    } else if constexpr (kElement == Element::f16) {
      return S::Isa::load_f16(from);
    } else {
      return S::Isa::load_bf16(from);
    }
  }

  // Copies a row of any stride, and fills its last vector with zeros.
  RAPT_SHARED static void stage(RowAddress row, int64_t stride, int32_t count,
                                typename S::Real* to) {
    const int32_t whole = stride == 1 ? count / kElements : 0;
#pragma GCC unroll 4
    for (int64_t vector = 0; vector < whole; ++vector)
      S::store(to + vector * S::kLanes, load(row + vector * kBytes));
    const int32_t rest = count - whole * kElements;
    if (rest == 0) return;
    if (whole == 0 || rest % kPerLane != 0)
      return gather(row + whole * kBytes, stride, rest, to + whole * S::kLanes);
    // A vector that ends with the row copies some elements again.
    const int64_t first = count - kElements;
    S::store(to + whole * S::kLanes, S::splat(0));
    S::store(to + first / kPerLane, load(row + first * kElementBytes));
  }

 private:
  [[gnu::noinline]] static void gather(RowAddress row, int64_t stride, int32_t count,
                                       typename S::Real* to) {
    for (int32_t first = 0; first < count; first += kElements, to += S::kLanes) {
      std::byte adjacent[kBytes] = {};
      for (int64_t index = 0; index < lesser(kElements, count - first); ++index)
        __builtin_memcpy(adjacent + index * kElementBytes,
                         row + (first + index) * stride * kElementBytes, kElementBytes);
      S::store(to, load(adjacent));
    }
  }
};

// Calls body(reader), with the Reader that widens `element`.
template <class S, class Body>
RAPT_SHARED void with_widening_reader(Element element, const Body& body) {
  if constexpr (S::kElement == Element::f32) {
    if (element == Element::f16) return body(Reader<S, Element::f16>{});
    if (element == Element::bf16) return body(Reader<S, Element::bf16>{});
  }
  body(Reader<S, S::kElement>{});
}

// Calls body(reader), with the Reader that makes operands of q.k from `element`.
template <class S, class Body>
RAPT_SHARED void with_operand_reader(Element element, const Body& body) {
  if constexpr (S::kPairs) {
    body(Reader<S, Element::bf16, true>{});
  } else {
    with_widening_reader<S>(element, body);
  }
}

// Some rows of one tensor, to be copied to scratch rows `to_stride` apart.
template <class S>
struct RowCopy {
  using Real = typename S::Real;
  const core::View& view;
  const RowAddress* rows;
  int32_t count;
  int32_t dims;
  Real* to;
  int64_t to_stride;
  int64_t offset = 0;  // bytes from each address to its row

  void widen() const {
    with_widening_reader<S>(view.element, [&](auto reader) { copy_with(reader); });
  }

  // For q and k, whose pairs lie along a row.
  void as_operands() const {
    with_operand_reader<S>(view.element, [&](auto reader) { copy_with(reader); });
  }

  // For v, whose pairs are two rows' elements. Needs room for one row more than it makes.
  void as_operands_across_rows() const {
    if constexpr (!S::kPairs) {
      widen();
    } else {
      using Bf16Reader = Reader<S, Element::bf16>;
      for (int32_t row = 0; row < count; row += 2) {
        constexpr int32_t kSquareRows = 2 * S::kLanes;
        const int32_t run = view.token_stride == 1 ? adjacent_rows(row) : 0;
        if (run >= kSquareRows) {
          from_planes<1, 2>(row, run / kSquareRows,
                            [](RowAddress plane, int32_t /*dim*/)
                                RAPT_INLINED { return S::load(plane); });
          row += run / kSquareRows * kSquareRows - 2;
          continue;
        }
        Real* low = to + row / 2 * to_stride;
        Real* high = low + to_stride;
        const bool whole = row + 1 < count;
        const RowAddress first = rows[row] + offset;
        const RowAddress second = whole ? rows[row + 1] + offset : nullptr;
        if (whole && fills_vectors(view, dims, S::kLanes)) {
          for (int64_t dim = 0; dim < dims; dim += S::kLanes)
            S::store(low + dim, S::Isa::load_pairs(first + dim * 2, second + dim * 2));
          continue;
        }
        Bf16Reader::stage(first, view.dim_stride, dims, low);
        if (whole) Bf16Reader::stage(second, view.dim_stride, dims, high);
        for (int32_t dim = 0; dim < dims; dim += S::kLanes)
          S::store(low + dim, join(S::load(low + dim), whole ? S::load(high + dim) : S::splat(0)));
      }
    }
  }

 private:
  template <class AnyReader>
  RAPT_SHARED void copy_with(AnyReader /*unused*/) const {
    const int64_t stride = view.dim_stride;
    if (has_tokens_innermost(view, dims)) return copy_planes<AnyReader>();
    if (dims == 0) return;  // An empty tensor's strides point at no memory.
    if (stride == 1 && dims < AnyReader::kElements) return copy_short_rows<AnyReader>();
    const RowCopy local = *this;  // Stores cannot alias a copy.
    for (int32_t row = 0; row < local.count; ++row)
      AnyReader::stage(local.rows[row] + local.offset, stride, local.dims,
                       local.to + row * local.to_stride);
  }

  template <class AnyReader>
  [[gnu::noinline]] void copy_short_rows() const {
    const RowCopy local = *this;
    const Overrun overrun{AnyReader::kBytes,
                          AnyReader::kBytes - int64_t{dims} * AnyReader::kElementBytes,
                          count > 0 ? highest_of(rows, count) : nullptr};
    const auto kept =
        S::first_bytes(dims * static_cast<int32_t>(sizeof(Real)) / AnyReader::kPerLane);
    for (int32_t row = 0; row < local.count; ++row) {
      const RowAddress from = local.rows[row] + local.offset;
      Real* place = local.to + row * local.to_stride;
      if (overrun.is_safe(local.rows[row], local.offset)) {
        S::store(place, S::from_bits(S::bits(AnyReader::load(from)) & kept));
      } else if (row > 0 && local.rows[row] == local.rows[row - 1]) {  // as padding is
        S::store(place, S::load(place - local.to_stride));
      } else {
        AnyReader::stage(from, 1, local.dims, place);
      }
    }
  }

  // How many rows from `first` on are one element apart.
  [[nodiscard]] RAPT_SHARED int32_t adjacent_rows(int32_t first) const {
    const int64_t bytes = core::bytes_of(view.element);
    int32_t run = 1;
    while (run < count - first && rows[first + run] - rows[first] == run * bytes) ++run;
    return run;
  }

  template <class AnyReader>
  [[gnu::noinline]] void copy_planes() const {
    const int64_t plane_bytes = view.dim_stride * AnyReader::kElementBytes;
    const auto load = [&](RowAddress plane, int32_t dim) RAPT_INLINED {
      if constexpr (AnyReader::kPerLane == 1) {
        return AnyReader::load(plane);
      } else {
        return dim + 1 < dims ? S::Isa::load_pairs(plane, plane + plane_bytes)
                              : join(S::Isa::load_bf16(plane), S::splat(0));
      }
    };
    for (int32_t row = 0, run = 0; row < count; row += run) {
      run = adjacent_rows(row);
      from_planes<AnyReader::kPerLane, 1>(row, run / S::kLanes, load);
      for (int32_t each = row + run / S::kLanes * S::kLanes; each < row + run; ++each)
        AnyReader::stage(rows[each] + offset, view.dim_stride, dims, to + each * to_stride);
    }
  }

  // Transposes `squares` of vectors from load(plane, its dim), for the adjacent rows from `row` on.
  // A lane holds kDims dims of kRows rows. Few planes are read at once, each from start to end.
  template <int kDims, int kRows, class Load>
  RAPT_SHARED void from_planes(int32_t row, int32_t squares, const Load& load) const {
    constexpr int32_t kSquareDims = kDims * S::kLanes;
    const int64_t bytes = core::bytes_of(view.element);
    const int64_t plane_bytes = view.dim_stride * bytes;
    const int64_t stride = to_stride;
    const int64_t square_bytes = bytes * kRows * S::kLanes;
    // Planes a multiple of 4 KiB apart share a cache's sets, where prefetches would evict them.
    constexpr int64_t kLeadBytes = 512;
    const int64_t run_bytes = squares * square_bytes;
    const bool prefetches = plane_bytes % 4096 != 0 && run_bytes >= kLeadBytes;
    for (int32_t dim = 0; dim < dims && squares > 0; dim += kSquareDims) {
      const int32_t left = dims - dim;
      RowAddress from = rows[row] + offset + dim * plane_bytes;
      Real* place = to + row / kRows * stride + dim / kDims;
      for (int64_t along = 0; along < run_bytes; along += square_bytes) {
        if (prefetches && along % kCacheLine == 0) {
          const bool wraps = along + kLeadBytes >= run_bytes;  // into the next planes
          const int64_t ahead = kLeadBytes + (wraps ? kSquareDims * plane_bytes - run_bytes : 0);
          for (int32_t plane = 0; plane < lesser(kSquareDims, left - wraps * kSquareDims); ++plane)
            __builtin_prefetch(from + (ahead + plane * plane_bytes), 0, 2);
        }
        transpose<S>(
            [&](int lane) RAPT_INLINED {
              const int32_t own = lane * kDims;
              return own < left ? load(from + own * plane_bytes, dim + own) : S::splat(0);
            },
            [=](int lane, typename S::Vec value)
                RAPT_INLINED { S::store(place + lane * stride, value); });
        from += square_bytes;
        place += stride * S::kLanes;
      }
    }
  }

  RAPT_SHARED static typename S::Vec join(typename S::Vec low, typename S::Vec high) {
    return S::from_bits(S::bits(low) >> 16 | S::bits(high));
  }
};

// Writes vectors as adjacent elements of one type.
template <class S, Element kElement>
struct Writer {
  static constexpr int64_t kBytes = int64_t{S::kLanes} * core::bytes_of(kElement);

  RAPT_SHARED static void store(void* to, typename S::Vec value) {
    if constexpr (kElement == S::kElement) {
      S::store(to, value);
    } else if constexpr (kElement == Element::f16) {
      S::Isa::store_f16(to, value);
    } else {
      // As core::round_to_bf16: to the nearest even, and a NaN stays one.
      const auto bits = S::bits(value);
      const auto rounded = value != value ? bits | 0x400000 : bits + 0x7FFF + (bits >> 16 & 1);
      write(to, __builtin_convertvector(rounded >> 16, Vector<uint16_t, S::kLanes>));
    }
  }
};

// Calls body(writer), with the Writer for rows of `out`. False if there is none.
template <class S, class Body>
RAPT_SHARED bool with_writer(const core::View& out, const Body& body) {
  if (out.dim_stride != 1) return false;
  if (out.element == S::kElement) return body(Writer<S, S::kElement>{}), true;
  if constexpr (S::kElement == Element::f32) {
    if (out.element == Element::f16) return body(Writer<S, Element::f16>{}), true;
    if (out.element == Element::bf16) return body(Writer<S, Element::bf16>{}), true;
  }
  return false;
}

// Writes values * factor to the row at `offset` of `out`.
template <class S>
void store_row(const core::View& out, int64_t offset, int32_t dims, const typename S::Real* values,
               typename S::Real factor) {
  int32_t dim = 0;
  with_writer<S>(out, [&](auto writer) RAPT_INLINED {
    std::byte* to = static_cast<std::byte*>(out.data) + offset * core::bytes_of(out.element);
    for (; dim + S::kLanes <= dims; dim += S::kLanes, to += writer.kBytes)
      writer.store(to, S::load(values + dim) * factor);
  });
  for (; dim < dims; ++dim)
    core::store_real(out.data, out.element, offset + dim * out.dim_stride, values[dim] * factor);
}

template <class S>
RAPT_SHARED void fill(typename S::Real* to, int64_t count, typename S::Real value) {
  for (int64_t index = 0; index < count; ++index) to[index] = value;
}

}  // namespace rapt::cpu
