// The score modifiers and the band in decode, where a row's scores lie in the order of its columns.
#pragma once

#include "cpu/kernels/scores.hpp"
#include "cpu/kernels/streams.hpp"
#include "cpu/kernels/tile.hpp"

namespace rapt::cpu {

// A KV block. Its padding columns are hidden, since their keys lie past the end of `keys`.
template <class S>
struct DecodeBlock {
  Keys keys;
  bool masked;
  KvRows<S> k, v;
  int32_t listed[kDecodeKeys];
};

template <class S>
class DecodeModifiers {
  using Real = typename S::Real;
  using Vec = typename S::Vec;
  using Block = DecodeBlock<S>;

 public:
  DecodeModifiers(const Tile<S>& tile, Reading reading, Arena& arena)
      : tile_(tile),
        problem_(tile.problem),
        reading_(reading),
        key_indices_(arena.take<Real>(kDecodeKeys)) {}

  // Replaces each vector of a row's scores with change(scores, their first column).
  template <class Change>
  RAPT_SHARED static void change_scores(Real* scores, int32_t columns, const Change& change) {
    for (int32_t column = 0; column < columns; column += S::kLanes)
      S::store(scores + column, change(S::load(scores + column), column));
  }

  // The score modifiers, in the order of core::RowScorer::score, and then the causal or window
  // band.
  void modify_scores(int32_t row, const Block& block, Real* scores) {
    const core::RowScorer<Real>& scorer = tile_.scorers[row];
    const Keys keys = block.keys;
    const int32_t columns = block.k.columns;
    if (problem_.softcap != 0) cap_scores<S>(problem_, scores, columns);
    if (keys.listed != nullptr) return modify_listed_scores(scorer, block, scores);
    if (problem_.alibi_slopes) {
      const Real* key_indices = key_indices_for(columns);
      const Vec slope = S::splat(scorer.slope);
      const auto anchor = static_cast<Real>(int64_t{scorer.anchor} - keys.begin);
      change_scores(scores, columns, [=](Vec score, int32_t column) {
        return add_alibi<S>(score, slope, anchor - S::load(key_indices + column));
      });
    }
    if (block.masked) {
      Real by_key[kDecodeKeys];
      load_biases<S>(problem_.mask, scorer.mask_row, keys, by_key);
      add_biases(block, by_key, scores);
    }
    hide_all_but(problem_.ranges ? scorer.seen : tile_.work.sequence.seen_by(tile_.query_of(row)),
                 block, scores);
  }

 private:
  // For each column, the index of its key within the KV block.
  const Real* key_indices_for(int32_t columns) {
    if (columns != indexed_columns_) {
      Real by_key[kDecodeKeys];
      for (int32_t key = 0; key < columns; ++key) by_key[key] = static_cast<Real>(key);
      interleave<S>(reading_, by_key, columns, key_indices_, columns);
      indexed_columns_ = columns;
    }
    return key_indices_;
  }

  // For listed keys, ALiBi, the mask and the band become one bias for each key.
  [[gnu::noinline]] void modify_listed_scores(const core::RowScorer<Real>& scorer,
                                              const Block& block, Real* scores) {
    // The walk has left out the keys that a tile's one query does not see.
    if (problem_.mask || problem_.alibi_slopes || tile_.queries_of({0, tile_.rows}).size() > 1) {
      const int32_t* listed = block.listed + block.keys.begin;
      const int32_t count = block.keys.size();
      Real by_key[kDecodeKeys];
      problem_.mask ? load_biases<S>(problem_.mask, scorer.mask_row, block.keys, by_key)
                    : fill<S>(by_key, count, 0);
      for (int32_t at = 0; at < count && problem_.alibi_slopes; ++at)
        by_key[at] -=
            scorer.slope * static_cast<Real>(__builtin_llabs(int64_t{scorer.anchor} - listed[at]));
      const Range seen = scorer.seen;
      for (int32_t at = 0; at < count; ++at)
        by_key[at] =
            ((listed[at] >= seen.begin) & (listed[at] < seen.end)) ? by_key[at] : S::kHidden;
      add_biases(block, by_key, scores);
    }
    hide_all_but({block.keys.begin, block.keys.end}, block, scores);
  }

  RAPT_SHARED void add_biases(const Block& block, Real* by_key, Real* scores) const {
    Real by_column[kDecodeKeys];
    interleave<S>(reading_, by_key, block.keys.size(), by_column, block.k.columns);
    change_scores(scores, block.k.columns, [&](Vec score, int32_t column) {
      return add_bias<S>(score, S::load(by_column + column));
    });
  }

  // Also hides the padding columns.
  RAPT_SHARED void hide_all_but(Range seen, const Block& block, Real* scores) {
    const int32_t columns = block.k.columns;
    if (overlap(seen, block.keys).size() == columns) return;
    const Real* key_indices = key_indices_for(columns);
    const Vec begin = S::splat(place_in<S>(block.keys, seen.begin));
    const Vec end = S::splat(place_in<S>(block.keys, seen.end));
    change_scores(scores, columns, [=](Vec score, int32_t column) {
      return hide_outside<S>(score, S::load(key_indices + column), begin, end);
    });
  }

  const Tile<S>& tile_;
  const core::Problem& problem_;
  Reading reading_;
  Real* key_indices_;
  int32_t indexed_columns_ = 0;
};

}  // namespace rapt::cpu
