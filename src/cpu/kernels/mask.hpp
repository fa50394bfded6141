// Reading a mask: which keys of a block it leaves, and what it adds to their scores.
#pragma once

#include "core/scores.hpp"
#include "cpu/kernels/rows.hpp"

namespace rapt::cpu {

RAPT_SHARED Range overlap(Range a, Range b) {
  return {greater(a.begin, b.begin), lesser(a.end, b.end)};
}

// The least range that holds both.
RAPT_SHARED Range hull(Range a, Range b) {
  if (a.empty() || b.empty()) return a.empty() ? b : a;
  return {lesser(a.begin, b.begin), greater(a.end, b.end)};
}

// The keys that some rows must score.
struct LiveKeys {
  Range keys;
  bool masked = false;  // whether the mask changes any of their scores
};

// Works on stored bits, so that a hidden block costs one pass of integer comparisons.
template <class S, class Stored>
LiveKeys scan_mask_bits(const core::Mask& mask, const core::RowScorer<typename S::Real>* rows,
                        int32_t count, Range keys, Stored hidden) {
  constexpr bool kBoolean = sizeof(Stored) == 1;
  const int64_t stride = mask.dim_stride;
  LiveKeys live;
  for (int32_t row = 0; row < count; ++row) {
    if (row > 0 && rows[row].mask_row == rows[row - 1].mask_row) continue;
    const Stored* stored = static_cast<const Stored*>(mask.data) + rows[row].mask_row;
    Stored shows = 0;
    Stored changes = 0;
    const auto scan = [&](int64_t step) RAPT_INLINED {
      for (int64_t key = keys.begin; key < keys.end; ++key) {
        const auto value = read<Stored>(stored + key * step);
        shows |= value ^ hidden;
        changes |= kBoolean ? static_cast<Stored>(value == 0) : value;
      }
    };
    stride == 1 ? scan(1) : scan(stride);
    live.masked |= changes != 0;
    if (shows == 0) continue;
    // Only what lies outside the keys found so far can add to them.
    const auto hides = [&](int32_t key) RAPT_INLINED {
      return !live.keys.contains(key) && read<Stored>(stored + key * stride) == hidden;
    };
    Range shown = keys;
    while (hides(shown.begin)) ++shown.begin;
    while (hides(shown.end - 1)) --shown.end;
    live.keys = hull(live.keys, shown);
    if (live.masked && live.keys.size() == keys.size()) break;
  }
  return live;
}

// Trims `keys` of those at either end that the mask hides from all of `rows`.
template <class S>
LiveKeys scan_mask(const core::Mask& mask, const core::RowScorer<typename S::Real>* rows,
                   int32_t count, Range keys) {
  if (!mask || keys.empty()) return {keys, false};
  // The last argument is what hides a key: false, or the bits of -inf.
  switch (mask.element) {
    case Element::boolean: return scan_mask_bits<S, uint8_t>(mask, rows, count, keys, 0);
    case Element::f64: return scan_mask_bits<S>(mask, rows, count, keys, uint64_t{0xFFF} << 52);
    case Element::f32: return scan_mask_bits<S, uint32_t>(mask, rows, count, keys, 0xFF800000);
    case Element::f16: return scan_mask_bits<S, uint16_t>(mask, rows, count, keys, 0xFC00);
    default: return scan_mask_bits<S, uint16_t>(mask, rows, count, keys, 0xFF80);
  }
}

// One row's biases for `keys`. May write up to the end of the last vector.
template <class S>
void load_biases(const core::Mask& mask, int64_t row, Keys keys, typename S::Real* __restrict to) {
  using Real = typename S::Real;
  if (keys.listed != nullptr) {
    for (int32_t at = keys.begin; at < keys.end; ++at)
      *to++ = core::mask_bias<Real>(mask, row + keys.listed[at] * mask.dim_stride);
    return;
  }
  const int64_t first = row + keys.begin * mask.dim_stride;
  const RowAddress stored = address_of(mask, first);
  const int32_t count = keys.size();
  if (mask.element == Element::boolean && mask.dim_stride == 1) {
    for (int32_t key = 0; key < count; ++key)
      to[key] = stored[key] != std::byte{0} ? 0 : S::kHidden;
  } else if (mask.element != Element::boolean &&
             (mask.element == Element::f64) == (S::kElement == Element::f64)) {
    RowCopy<S>{mask, &stored, 1, count, to, 0}.widen();
  } else {
    for (int32_t key = 0; key < count; ++key)
      to[key] = core::mask_bias<Real>(mask, first + key * mask.dim_stride);
  }
}

}  // namespace rapt::cpu
