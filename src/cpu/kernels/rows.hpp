// Finding, widening and narrowing rows.
#pragma once

#include "core/schedule/tiling.hpp"
#include "cpu/kernels/reading.hpp"
#include "cpu/simd/vectors.hpp"

namespace rapt::cpu {

using RowAddress = const std::byte*;

template <class S>
inline constexpr int32_t kMostStreams = S::kIsWide ? kManyStreams : kFewStreams;

RAPT_SHARED RowAddress address_of(const core::View& view, int64_t offset) {
  return static_cast<RowAddress>(view.data) + offset * core::bytes_of(view.element);
}

// The lanes that a row of q or k takes as operands, padded to whole vectors.
template <class S>
RAPT_SHARED int32_t depth_of(int32_t dims) {
  return round_up(ceil_div(dims, S::kPerLane), S::kLanes);
}

// Whether rows can be loaded where they lie, `per_vector` elements at a time.
RAPT_SHARED bool fills_vectors(const core::View& view, int32_t dims, int32_t per_vector) {
  return view.dim_stride == 1 && dims % per_vector == 0;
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
    for (int32_t key = 0; key < adjacent; ++key) *rows++ = first + key * step;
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
    const RowCopy local = *this;  // Stores cannot alias a copy.
    const int64_t stride = view.dim_stride;
    for (int32_t row = 0; row < local.count; ++row)
      AnyReader::stage(local.rows[row] + local.offset, stride, local.dims,
                       local.to + row * local.to_stride);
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
