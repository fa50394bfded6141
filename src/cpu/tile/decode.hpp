// A tile of few rows. Dims lie in the lanes, and K and V stream from where they are, once.
#pragma once

#include "cpu/tile/product.hpp"
#include "cpu/tile/scores.hpp"
#include "cpu/tile/tile.hpp"

namespace rapt::cpu {

template <class S>
class Decode {
  using Real = typename S::Real;
  using Vec = typename S::Vec;
  using Wide = Simd<typename S::Isa, Real>;  // weights times values never use pairs
  static constexpr int32_t kBlockKeys = 64;
  static constexpr int kGroupRows = S::Isa::kRegisters / 4;

  // One side of a block. The last address is repeated to fill a vector of keys.
  struct Rows {
    RowAddress at[kBlockKeys];
    int32_t count = 0;
  };

  struct Block {
    Range keys;
    bool masked = false;
    Rows k, v;
  };

  // Asks for some rows' cache lines in order, a share at a time, so that memory is always busy.
  class Prefetcher {
   public:
    Prefetcher(const Rows& rows, const core::View& view, int32_t dims, int32_t shares)
        : next_(rows.at),
          end_(rows.at + (view.dim_stride == 1 ? rows.count : 0)),
          bytes_(dims * core::bytes_of(view.element)),
          share_(ceil_div(rows.count, greater(shares, 1))) {}

    RAPT_SHARED void advance() {
      for (int32_t left = share_; left > 0 && next_ < end_; --left, ++next_)
        for (int32_t offset = 0; offset < bytes_; offset += kCacheLine)
          __builtin_prefetch(*next_ + offset);
    }

   private:
    const RowAddress* next_;
    const RowAddress* end_;
    int32_t bytes_;
    int32_t share_;
  };

 public:
  Decode(const Tile<S>& tile, Arena& arena)
      : tile_(tile),
        problem_(tile.problem),
        groups_(ceil_div(tile.rows, kGroupRows)),
        k_vectors_(ceil_div(problem_.qk_dim, S::kLanes * S::kPerLane)),
        v_vectors_(ceil_div(problem_.v_dim, S::kLanes)),
        k_stride_(row_stride<Real>(k_vectors_ * S::kLanes)),
        v_stride_(row_stride<Real>(problem_.v_dim)) {
    const int64_t rows = tile.job.tile_rows;
    queries_ = arena.take<Real>(rows * k_stride_);
    values_ = arena.take<Real>(rows * v_stride_);
    scores_ = arena.take<Real>(rows * kBlockKeys);
    states_ = arena.take<RowState>(rows);
    staged_ = arena.take<Real>(kBlockKeys * greater(k_stride_, v_stride_));
  }

  void attend(Range keys) {
    RowCopy<S>{problem_.q, tile_.query_rows, tile_.rows, problem_.qk_dim, queries_, k_stride_}
        .as_operands();
    fill<S>(values_, tile_.rows * v_stride_, 0);
    for (int32_t row = 0; row < tile_.rows; ++row)
      states_[row] = {S::splat(S::kLowest), Vec{}, Vec{}};

    Block blocks[2];
    find_block(keys, blocks[0]);
    for (int turn = 0; !blocks[turn].keys.empty(); turn ^= 1) {
      Block& block = blocks[turn];
      Block& next = blocks[turn ^ 1];
      find_block(keys, next);
      score(block.k, block.v);
      for (int32_t row = 0; row < tile_.rows; ++row) softmax(row, block);
      weigh_values(block.v, next.k);
    }
    for (int32_t row = 0; row < tile_.rows; ++row)
      tile_.deliver(row, {states_[row].top[0], S::sum_of_lanes(states_[row].sum)},
                    values_ + row * v_stride_);
  }

 private:
  struct RowState {
    Vec top;  // the same in every lane
    Vec sum;  // its lanes are added up at the end
    Vec rescale;
  };

  // How many keys, or vectors of dims, share the registers with a group of rows.
  static constexpr int columns_for(int rows) {
    int columns = 8;
    while (rows * columns > kSumRegisters<S>) columns /= 2;
    return columns;
  }

  // Takes the next block that is not all hidden off `keys`.
  void find_block(Range& keys, Block& block) const {
    LiveKeys live;
    while (live.keys.empty() && !keys.empty())
      live = tile_.live_keys({0, tile_.rows}, take_block(keys, kBlockKeys));
    block.keys = live.keys;
    block.masked = live.masked;
    locate(problem_.k, block.keys, block.k);
    locate(problem_.v, block.keys, block.v);
  }

  void locate(const core::View& view, Range keys, Rows& rows) const {
    locate_rows<S>(problem_, tile_.work, view, keys, rows.at);
    rows.count = keys.size();
    for (int32_t key = rows.count; key % S::kLanes != 0; ++key) rows.at[key] = rows.at[key - 1];
  }

  void point_at_staged(Rows& rows, int64_t stride) const {
    for (int32_t key = 0; key < round_up(rows.count, S::kLanes); ++key)
      rows.at[key] = reinterpret_cast<RowAddress>(staged_ + lesser(key, rows.count - 1) * stride);
  }

  template <class Body>
  RAPT_SHARED void for_groups(const Body& body) const {
    for (int32_t group = 0; group < groups_; ++group) {
      const Range rows = core::part_of({0, tile_.rows}, group, groups_);
      with_constant<kGroupRows>(rows.size(), [&](auto count) { body(rows.begin, count); });
    }
  }

  void score(Rows& k, const Rows& upcoming) const {
    Element element = problem_.k.element;
    if (problem_.k.dim_stride != 1 || problem_.qk_dim % (S::kLanes * S::kPerLane) != 0) {
      RowCopy<S>{problem_.k, k.at, k.count, problem_.qk_dim, staged_, k_stride_}.as_operands();
      point_at_staged(k, k_stride_);
      element = S::kElement;
    }
    Prefetcher prefetcher(upcoming, problem_.v, problem_.v_dim,
                          groups_ * k.count / columns_for(ceil_div(tile_.rows, groups_)));
    with_operand_reader<S>(element, [&](auto reader) {
      for_groups([&](int32_t first, auto rows) {
        score_group<decltype(reader), rows>(first, k, prefetcher);
      });
    });
  }

  template <class AnyReader, int kRows>
  [[gnu::noinline]] void score_group(int32_t first_row, const Rows& k,
                                     Prefetcher& prefetcher) const {
    constexpr int kKeys = lesser(columns_for(kRows), S::kLanes);
    const int64_t stride = k_stride_;
    const Real* queries = queries_ + first_row * stride;
    const auto scale = static_cast<Real>(problem_.scale);
    for (int32_t first = 0; first < k.count; first += S::kLanes) {
      Vec products[kRows][S::kLanes];
#pragma GCC unroll 1
      for (int32_t done = 0; done < S::kLanes; done += kKeys) {
        prefetcher.advance();
        const RowAddress* keys = k.at + first + done;
        multiply<S, kRows, kKeys>(
            k_vectors_,
            [=](int64_t step, int row)
                RAPT_INLINE_LAMBDA { return S::load(queries + row * stride + step * S::kLanes); },
            [=](int64_t step, int key) RAPT_INLINE_LAMBDA {
              return AnyReader::load(keys[key] + step * AnyReader::kBytes);
            },
            [&](int row, int key, Vec sum) RAPT_INLINE_LAMBDA { products[row][done + key] = sum; });
      }
#pragma GCC unroll 1
      for (int row = 0; row < kRows; ++row)
        S::store(scores_ + (first_row + row) * kBlockKeys + first,
                 S::sum_each(products[row]) * scale);
    }
  }

  void softmax(int32_t row, const Block& block) const {
    Real* scores = scores_ + row * kBlockKeys;
    const int32_t count = round_up(block.keys.size(), S::kLanes);
    const auto change_scores = [=](auto change) RAPT_INLINE_LAMBDA {
      Vec place = S::lane_numbers();
      for (int32_t key = 0; key < count; key += S::kLanes, place += Real{S::kLanes})
        S::store(scores + key, change(S::load(scores + key), key, place));
    };
    const core::RowScorer<Real>& scorer = tile_.scorers[row];
    if (problem_.softcap != 0) cap_scores<S>(problem_, scores, count);
    if (problem_.alibi_slopes) {
      const Vec slope = S::splat(scorer.slope);
      const auto anchor = static_cast<Real>(int64_t{scorer.anchor} - block.keys.begin);
      change_scores([=](Vec score, int32_t, Vec place) {
        return add_alibi<S>(score, slope, anchor - place);
      });
    }
    if (block.masked) {
      Real biases[kBlockKeys] = {};
      load_biases<S>(problem_.mask, scorer.mask_row, block.keys, biases);
      change_scores(
          [&](Vec score, int32_t key, Vec) { return add_bias<S>(score, S::load(biases + key)); });
    }
    if (overlap(scorer.seen, block.keys).size() < count) {
      const Vec begin = S::splat(place_in<S>(block.keys, scorer.seen.begin));
      const Vec end = S::splat(place_in<S>(block.keys, scorer.seen.end));
      change_scores(
          [=](Vec score, int32_t, Vec place) { return hide_outside<S>(score, place, begin, end); });
    }

    const RowState before = states_[row];
    Vec top = before.top;
    for (int32_t key = 0; key < count; key += S::kLanes) top = S::max(S::load(scores + key), top);
    top = S::max_of_lanes(top);
    Vec sum{};
    for (int32_t key = 0; key < count; key += S::kLanes) {
      const Vec weight = exp_of<S>(S::load(scores + key) - top);
      sum += weight;
      S::store(scores + key, weight);
    }
    const Vec rescale = exp_of<S>(before.top - top);
    states_[row] = {top, S::mul_add(before.sum, rescale, sum), rescale};
  }

  void weigh_values(Rows& v, const Rows& upcoming) const {
    Element element = problem_.v.element;
    if (problem_.v.dim_stride != 1 || problem_.v_dim % S::kLanes != 0) {
      RowCopy<Wide>{problem_.v, v.at, v.count, problem_.v_dim, staged_, v_stride_}.widen();
      point_at_staged(v, v_stride_);
      element = S::kElement;
    }
    Prefetcher prefetcher(upcoming, problem_.k, problem_.qk_dim,
                          groups_ * v_vectors_ / columns_for(ceil_div(tile_.rows, groups_)));
    with_widening_reader<Wide>(element, [&](auto reader) {
      for_groups([&](int32_t first, auto rows) {
        weigh_group<decltype(reader), rows, columns_for(rows)>(first, 0, v, prefetcher);
      });
    });
  }

  // From vector `first` of the dims on, kVectors at a time and then fewer.
  template <class AnyReader, int kRows, int kVectors>
  [[gnu::noinline]] void weigh_group(int32_t first_row, int64_t first, const Rows& v,
                                     Prefetcher& prefetcher) const {
    const int64_t stride = v_stride_;
    const Real* weights = scores_ + first_row * kBlockKeys;
    const RowState* states = states_ + first_row;
    const RowAddress* keys = v.at;
    for (; first + kVectors <= v_vectors_; first += kVectors) {
      prefetcher.advance();
      Real* values = values_ + first_row * stride + first * S::kLanes;
      multiply<Wide, kRows, kVectors>(
          v.count,
          [=](int64_t key, int row)
              RAPT_INLINE_LAMBDA { return S::splat(weights[row * kBlockKeys + key]); },
          [=](int64_t key, int vector) RAPT_INLINE_LAMBDA {
            return AnyReader::load(keys[key] + (first + vector) * AnyReader::kBytes);
          },
          [=](int row, int vector, Vec sum) RAPT_INLINE_LAMBDA {
            Real* total = values + row * stride + vector * S::kLanes;
            S::store(total, S::mul_add(S::load(total), states[row].rescale, sum));
          });
    }
    if constexpr (kVectors > 1) {
      if (first < v_vectors_)
        weigh_group<AnyReader, kRows, kVectors / 2>(first_row, first, v, prefetcher);
    }
  }

  const Tile<S>& tile_;
  const core::Problem& problem_;
  int32_t groups_;
  int32_t k_vectors_;
  int32_t v_vectors_;
  int64_t k_stride_;
  int64_t v_stride_;
  Real* queries_;
  Real* values_;
  Real* scores_;  // [row][key]
  RowState* states_;
  Real* staged_;  // for rows that cannot be read in place
};

}  // namespace rapt::cpu
