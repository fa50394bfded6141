// A tile of few rows. Dims lie in the lanes, and K and V stream from where they are, once.
#pragma once

#include "cpu/tile/row_group.hpp"
#include "cpu/tile/scores.hpp"
#include "cpu/tile/tile.hpp"

namespace rapt::cpu {

template <class S>
class Decode {
  using Real = typename S::Real;
  using Vec = typename S::Vec;
  using Group = RowGroup<S>;
  using Wide = typename Group::Wide;
  static constexpr int64_t kScoreStride = Group::kScoreStride;
  static constexpr int32_t kStepSlots =
      16;  // what the groups share while it is in the first-level cache
  static constexpr int32_t kLeadSlots = 16;  // how far prefetches run ahead

 public:
  // Every key is added straight to the running sums, so they are set aside more often than in
  // prefill.
  static constexpr int32_t kSegmentKeys = 1 << 13;

  Decode(const Tile<S>& tile, Arena& arena)
      : tile_(tile),
        problem_(tile.problem),
        k_vectors_(ceil_div(problem_.qk_dim, S::kLanes * S::kPerLane)),
        v_vectors_(ceil_div(problem_.v_dim, S::kLanes)),
        k_stride_(row_stride<Real>(k_vectors_ * S::kLanes)),
        v_stride_(row_stride<Real>(problem_.v_dim)),
        k_in_place_(reads_in_place(problem_.k, problem_.qk_dim, S::kLanes * S::kPerLane)),
        v_in_place_(reads_in_place(problem_.v, problem_.v_dim, S::kLanes)) {
    const int64_t rows = tile.job.tile_rows;
    queries_ = arena.take<Real>(rows * k_stride_);
    values_ = arena.take<Real>(rows * v_stride_);
    scores_ = arena.take<Real>(rows * kScoreStride);
    places_ = arena.take<Real>(kDecodeKeys);
    states_ = arena.take<RowState>(rows);
    groups_ = arena.take<Group>(rows);
    staged_ = arena.take<Real>(kStepSlots * greater(k_stride_, v_stride_));
  }

  void attend(Range keys) {
    start();
    Block blocks[2];
    find_block(keys, blocks[0]);
    for (int turn = 0; !blocks[turn].keys.empty(); turn ^= 1) {
      const Block& block = blocks[turn];
      Block& next = blocks[turn ^ 1];
      find_block(keys, next);
      stream<true>(block.k, block.v);
      for (int32_t row = 0; row < tile_.rows; ++row) softmax(row, block);
      stream<false>(block.v, next.k);
    }
    for (int32_t row = 0; row < tile_.rows; ++row)
      tile_.deliver(row, {states_[row].top[0], S::sum_of_lanes(states_[row].sum)},
                    values_ + row * v_stride_);
  }

 private:
  struct RowState {
    Vec top;  // the same in every lane
    Vec sum;  // its lanes are added up at the end
  };

  struct Rows {
    int32_t slots = 0;
    RowAddress at[kDecodeKeys];
    int64_t scales[kDecodeKeys];  // only of quantised rows
  };

  // Spare slots repeat the last key, and are hidden by a place past the end of `keys`.
  struct Block {
    Range keys;
    bool masked = false;
    Rows k, v;
  };

  static bool reads_in_place(const core::Operand& operand, int32_t dims, int32_t per_vector) {
    return !core::is_quantized(operand) && operand.dim_stride == 1 && dims % per_vector == 0;
  }

  void start() {
    tile_.stage_queries(0, tile_.rows, queries_, k_stride_);
    fill<S>(values_, tile_.rows * v_stride_, 0);
    for (int32_t row = 0; row < tile_.rows; ++row) states_[row] = {S::splat(S::kLowest), Vec{}};

    const int32_t head_rows = tile_.rows / tile_.kv_heads;
    head_groups_ = ceil_div(head_rows, Group::kMostRows);
    Group* group = groups_;
    for (int32_t first = 0; first < tile_.rows; first += head_rows)
      for (int32_t index = 0; index < head_groups_; ++index)
        *group++ = make_group(core::part_of({first, first + head_rows}, index, head_groups_));
  }

  [[nodiscard]] Group make_group(Range rows) const {
    Real* scores = scores_ + rows.begin * kScoreStride;
    Group group{{nullptr, scores, queries_ + rows.begin * k_stride_, k_stride_, k_vectors_,
                 static_cast<Real>(problem_.scale)},
                {nullptr, scores, values_ + rows.begin * v_stride_, v_stride_, v_vectors_, 1}};
    with_constant<Group::kMostRows>(rows.size(), [&](auto count) {
      with_operand_reader<S>(k_in_place_ ? problem_.k.element : S::kElement, [&](auto reader) {
        group.k.multiply = Group::template score<decltype(reader), decltype(count)::value>;
      });
      with_widening_reader<Wide>(v_in_place_ ? problem_.v.element : S::kElement, [&](auto reader) {
        group.v.multiply = Group::template weigh<decltype(reader), decltype(count)::value>;
      });
    });
    return group;
  }

  // From the order of keys to the order of slots.
  template <class T>
  RAPT_SHARED static void deal(const T* __restrict by_key, T* __restrict by_slot, int32_t slots) {
    const int64_t run = slots / kStreams;
    for (int64_t step = 0; step < run; ++step)
      for (int64_t stream = 0; stream < kStreams; ++stream)
        by_slot[step * kStreams + stream] = by_key[stream * run + step];
  }

  // The place of each slot's key in a block.
  const Real* places_for(int32_t slots) {
    if (slots != placed_slots_) {
      Real by_key[kDecodeKeys];
      for (int32_t key = 0; key < slots; ++key) by_key[key] = static_cast<Real>(key);
      deal(by_key, places_, slots);
      placed_slots_ = slots;
    }
    return places_;
  }

  // Takes the next block that is not all hidden off `keys`.
  void find_block(Range& keys, Block& block) const {
    LiveKeys live;
    while (live.keys.empty() && !keys.empty())
      live = tile_.live_keys({0, tile_.rows}, take_block(keys, kDecodeKeys));
    block.keys = live.keys;
    block.masked = live.masked;
    const int32_t count = live.keys.size();
    const int32_t slots = round_up(count, Group::kScoredSlots);
    const auto locate = [&](const core::Operand& view, Rows& rows) {
      RowAddress by_key[kDecodeKeys];
      locate_rows<S>(problem_, tile_.work, view, block.keys, by_key);
      for (int32_t key = count; key < slots; ++key) by_key[key] = by_key[count - 1];
      deal(by_key, rows.at, slots);
      rows.slots = slots;
      if (core::is_quantized(view)) find_scales(view, block.keys, rows);
    };
    locate(problem_.k, block.k);
    locate(problem_.v, block.v);
  }

  [[gnu::noinline]] void find_scales(const core::Operand& operand, Range keys, Rows& rows) const {
    int64_t by_key[kDecodeKeys];
    locate_scales<S>(problem_, tile_.work, operand, keys, by_key);
    for (int32_t key = keys.size(); key < rows.slots; ++key) by_key[key] = by_key[keys.size() - 1];
    deal(by_key, rows.scales, rows.slots);
  }

  // Runs every group's product with the block's K, or with its V.
  template <bool kOfK>
  void stream(const Rows& current, const Rows& upcoming) const {
    const core::Operand& view = kOfK ? problem_.k : problem_.v;
    const int32_t dims = kOfK ? problem_.qk_dim : problem_.v_dim;
    const int64_t stride = kOfK ? k_stride_ : v_stride_;
    const int64_t element_bytes = core::bytes_of(view.element);
    // Heads take turns as often as they can, to follow one another through a token's memory.
    const int32_t step = tile_.kv_heads == 1 ? kStepSlots : kOfK ? Group::kScoredSlots : kStreams;
    const bool sequential = problem_.keys.storage != core::Storage::paged &&
                            view.token_stride == int64_t{dims} * tile_.kv_heads;
    for (Range left{0, current.slots}; !left.empty();) {
      const Range slots = take_block(left, step);
      if (view.dim_stride == 1 && (!sequential || left.size() < kLeadSlots))
        prefetch_jumps(current, upcoming, slots, dims * element_bytes);
      const Group* group = groups_;
      for (int32_t head = 0; head < tile_.kv_heads; ++head) {
        const RowAddress* rows = current.at + slots.begin;
        int64_t offset = head * view.head_stride * element_bytes;
        RowAddress staged_rows[kStepSlots];
        if (!(kOfK ? k_in_place_ : v_in_place_)) {
          const RowCopy<S> copy{view, rows, slots.size(), dims, staged_, stride, offset};
          if (core::is_quantized(view)) {
            Dequantizer<S>::widen(copy, view, current.scales + slots.begin,
                                  head * view.scales.head_stride);
          } else {
            kOfK ? copy.as_operands() : copy.widen();
          }
          for (int32_t row = 0; row < kStepSlots; ++row)
            staged_rows[row] = reinterpret_cast<RowAddress>(staged_ + row * stride);
          rows = staged_rows;
          offset = 0;
        }
        for (const Group* end = group + head_groups_; group < end; ++group) {
          const auto& side = kOfK ? group->k : group->v;
          side.multiply(side, rows, offset, slots);
        }
      }
    }
  }

  // The hardware follows a sequential stream best when left alone, but cannot foresee a jump: to a
  // new page, over other heads, or between K and V. This asks for the first rows after each.
  RAPT_SHARED void prefetch_jumps(const Rows& current, const Rows& upcoming, Range slots,
                                  int64_t row_bytes) const {
    const int64_t if_sequential = row_bytes * tile_.kv_heads * (kLeadSlots / kStreams);
    const int32_t end = lesser(slots.end, current.slots + upcoming.slots - kLeadSlots);
    for (int32_t slot = slots.begin; slot < end; ++slot) {
      const int32_t ahead = slot + kLeadSlots;
      const RowAddress row =
          ahead < current.slots ? current.at[ahead] : upcoming.at[ahead - current.slots];
      if (reinterpret_cast<intptr_t>(row) - reinterpret_cast<intptr_t>(current.at[slot]) ==
          if_sequential)
        continue;
      for (int64_t line = 0; line < row_bytes; line += kCacheLine) __builtin_prefetch(row + line);
    }
  }

  // Replaces each vector of a row's scores with change(scores, their first slot).
  template <class Change>
  RAPT_SHARED void change_scores(Real* scores, int32_t slots, const Change& change) const {
    for (int32_t slot = 0; slot < slots; slot += S::kLanes)
      S::store(scores + slot, change(S::load(scores + slot), slot));
  }

  void finish_scores(const core::RowScorer<Real>& scorer, const Block& block, Real* scores) {
    const Range keys = block.keys;
    const int32_t slots = block.k.slots;
    if (problem_.softcap != 0) cap_scores<S>(problem_, scores, slots);
    if (problem_.alibi_slopes) {
      const Real* places = places_for(slots);
      const Vec slope = S::splat(scorer.slope);
      const auto anchor = static_cast<Real>(int64_t{scorer.anchor} - keys.begin);
      change_scores(scores, slots, [=](Vec score, int32_t slot) {
        return add_alibi<S>(score, slope, anchor - S::load(places + slot));
      });
    }
    if (block.masked) {
      Real by_key[kDecodeKeys];
      Real by_slot[kDecodeKeys];
      load_biases<S>(problem_.mask, scorer.mask_row, keys, by_key);
      fill<S>(by_key + keys.size(), slots - keys.size(), 0);
      deal(by_key, by_slot, slots);
      change_scores(scores, slots, [&](Vec score, int32_t slot) {
        return add_bias<S>(score, S::load(by_slot + slot));
      });
    }
    if (overlap(scorer.seen, keys).size() < slots) {
      const Real* places = places_for(slots);
      const Vec begin = S::splat(place_in<S>(keys, scorer.seen.begin));
      const Vec end = S::splat(place_in<S>(keys, scorer.seen.end));
      change_scores(scores, slots, [=](Vec score, int32_t slot) {
        return hide_outside<S>(score, S::load(places + slot), begin, end);
      });
    }
  }

  // Turns a row's scores into weights, and refers its sums to the new top.
  void softmax(int32_t row, const Block& block) {
    const int32_t slots = block.k.slots;
    Real* scores = scores_ + row * kScoreStride;
    finish_scores(tile_.scorers[row], block, scores);
    const RowState before = states_[row];
    Vec top = before.top;
    for (int32_t slot = 0; slot < slots; slot += S::kLanes)
      top = S::max(S::load(scores + slot), top);
    top = S::max_of_lanes(top);
    Vec sum{};
    change_scores(scores, slots, [&](Vec score, int32_t) RAPT_INLINE_LAMBDA {
      const Vec weight = exp_of<S>(score - top);
      sum += weight;
      return weight;
    });
    const Vec rescale = exp_of<S>(before.top - top);
    states_[row] = {top, S::mul_add(before.sum, rescale, sum)};
    Real* values = values_ + row * v_stride_;
    for (Real* end = values + v_vectors_ * S::kLanes; values < end; values += S::kLanes)
      S::store(values, S::load(values) * rescale);
  }

  const Tile<S>& tile_;
  const core::Problem& problem_;
  int32_t k_vectors_;
  int32_t v_vectors_;
  int64_t k_stride_;
  int64_t v_stride_;
  bool k_in_place_;
  bool v_in_place_;
  Real* places_;
  int32_t placed_slots_ = 0;
  Real* queries_;
  Real* values_;
  Real* scores_;  // [row][slot]
  RowState* states_;
  Group* groups_;
  int32_t head_groups_ = 0;  // for each KV head
  Real* staged_;             // for rows that cannot be read in place
};

}  // namespace rapt::cpu
