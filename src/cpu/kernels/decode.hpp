// A tile of few rows. Dims lie in the lanes, and K and V stream from where they are, once.
#pragma once

#include "cpu/kernels/row_group.hpp"
#include "cpu/kernels/scores.hpp"
#include "cpu/kernels/tile.hpp"

namespace rapt::cpu {

template <class S>
class Decode {
  using Real = typename S::Real;
  using Vec = typename S::Vec;
  using Group = RowGroup<S>;
  static constexpr int64_t kScoreStride = Group::kScoreStride;
  // What the groups share while it is in the first-level cache.
  static constexpr int32_t kStepSlots = 16;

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
        k_source_(source_of(problem_.k, problem_.qk_dim, S::kLanes * S::kPerLane)),
        v_source_(source_of(problem_.v, problem_.v_dim, S::kLanes)) {
    const Job& job = tile.job;
    const auto rows =
        lesser<int64_t>(job.tile_rows, int64_t{job.decode_queries} * job.tiling.heads);
    queries_ = arena.take<Real>(rows * k_stride_);
    values_ = arena.take<Real>(rows * v_stride_);
    scores_ = arena.take<Real>(rows * kScoreStride);
    places_ = arena.take<Real>(kDecodeKeys);
    states_ = arena.take<RowState>(rows);
    groups_ = arena.take<Group>(rows);
    blocks_ = arena.take<Block>(2);
    staged_ = arena.take<Real>(kStepSlots * greater(k_stride_, v_stride_));
  }

  void attend(Range keys) {
    start();
    find_block(keys, blocks_[0]);
    for (int turn = 0; !blocks_[turn].keys.empty(); turn ^= 1) {
      Block& block = blocks_[turn];
      Block& next = blocks_[turn ^ 1];
      find_block(keys, next);
      block.k.lead_into(block.v);
      block.v.lead_into(next.k);
      stream<true>(block.k);
      for (int32_t row = 0; row < tile_.rows; ++row) softmax(row, block);
      stream<false>(block.v);
    }
    for (int32_t row = 0; row < tile_.rows; ++row) {
      if (v_source_ == Source::float16) {
        scale_values(row, S::splat(float16_factor(problem_.v.element)));
        scale_values(row, S::splat(head_scale(problem_.v, row)));
      }
      tile_.deliver(row, {states_[row].row_max[0], S::sum_of_lanes(states_[row].row_sum)},
                    values_ + row * v_stride_);
    }
  }

 private:
  struct RowState {
    Vec row_max;  // the same in every lane
    Vec row_sum;  // its lanes are added up at the end
  };

  // Spare slots are hidden by a place past the end of `keys`.
  struct Block {
    Range keys;
    bool masked;
    SlotRows<S> k, v;
  };

  // Rows are read in place, or from a copy as float16 with no scale, or from a copy as operands.
  enum class Source : uint8_t { in_place, float16, operands };

  static Source source_of(const core::Operand& operand, int32_t dims, int32_t per_vector) {
    if (core::is_quantized(operand))
      return Dequantizer<S>::suits_float16(operand, dims) ? Source::float16 : Source::operands;
    return fills_vectors(operand, dims, per_vector) ? Source::in_place : Source::operands;
  }

  static Element element_of(const core::Operand& operand, Source source) {
    if (source == Source::in_place) return operand.element;
    return source == Source::float16 ? Element::f16 : S::kElement;
  }

  [[nodiscard]] float head_scale(const core::Operand& operand, int32_t row) const {
    const int32_t head = tile_.work.kv_head + row / (tile_.rows / tile_.kv_heads);
    return core::load_scale(operand,
                            core::scale_offset(operand, tile_.work.sequence.index, 0, head, 0), 0);
  }

  void start() {
    tile_.stage_queries(0, tile_.rows, queries_, k_stride_);
    fill<S>(values_, tile_.rows * v_stride_, 0);
    for (int32_t row = 0; row < tile_.rows; ++row) states_[row] = {S::splat(S::kLowest), Vec{}};

    const int32_t head_rows = tile_.rows / tile_.kv_heads;
    // Widening bfloat16 takes turns from the multiply-adds, so it is shared as widely as it can be.
    const bool tall =
        head_rows <= 2 * Group::kMostRows || element_of(problem_.v, v_source_) == Element::bf16;
    head_groups_ = ceil_div(head_rows, tall ? Group::kMostRows : Group::kBestRows);
    Group* group = groups_;
    for (int32_t first = 0; first < tile_.rows; first += head_rows)
      for (int32_t index = 0; index < head_groups_; ++index)
        *group++ = make_group(core::part_of({first, first + head_rows}, index, head_groups_));
  }

  [[nodiscard]] Group make_group(Range rows) const {
    Real* scores = scores_ + rows.begin * kScoreStride;
    double scale = problem_.scale;
    if (k_source_ == Source::float16)
      scale = scale * float16_factor(problem_.k.element) * head_scale(problem_.k, rows.begin);
    Group group{{nullptr, scores, queries_ + rows.begin * k_stride_, k_stride_, k_vectors_,
                 static_cast<Real>(scale)},
                {nullptr, scores, values_ + rows.begin * v_stride_, v_stride_, v_vectors_, 1}};
    with_constant<Group::kMostRows>(rows.size(), [&](auto count) {
      with_operand_reader<S>(element_of(problem_.k, k_source_), [&](auto reader) {
        group.k.multiply = Group::template score<decltype(reader), decltype(count)::value>;
      });
      with_operand_reader<S>(element_of(problem_.v, v_source_), [&](auto reader) {
        group.v.multiply = Group::template weigh<decltype(reader), decltype(count)::value>;
      });
    });
    return group;
  }

  // The place of each slot's key in a block.
  const Real* places_for(int32_t slots) {
    if (slots != placed_slots_) {
      Real by_key[kDecodeKeys];
      for (int32_t key = 0; key < slots; ++key) by_key[key] = static_cast<Real>(key);
      deal<S>(tile_.job.reading, by_key, slots, places_, slots);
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
    const auto locate = [&](const core::Operand& operand, Source source, SlotRows<S>& rows) {
      rows.slots = round_up(live.keys.size(), Group::kScoredSlots);
      rows.locate(tile_.job, tile_.work, operand, live.keys);
      if (core::is_quantized(operand) && source == Source::operands)
        rows.find_scales(tile_.job, tile_.work, operand, live.keys);
    };
    locate(problem_.k, k_source_, block.k);
    locate(problem_.v, v_source_, block.v);
  }

  // Older hardware follows sequential streams best when left alone, unless other work spaces out
  // the reads. It cannot foresee a jump: to a new page, over other heads, or between K and V.
  [[nodiscard]] bool needs_prefetch(const core::Operand& operand, int32_t dims) const {
    constexpr int32_t kLongPage = kDecodeKeys / kFewStreams;
    constexpr int32_t kManyProductsForALine = 32;
    const int32_t line_vectors = kCacheLine / core::bytes_of(operand.element) / S::kLanes;
    return kAlwaysPrefetches<S> || operand.token_stride != dims || core::is_quantized(operand) ||
           tile_.rows * line_vectors >= kManyProductsForALine ||
           (problem_.keys.storage == core::Storage::paged && problem_.pages.page_size < kLongPage);
  }

  [[nodiscard]] int32_t first_slot_to_prefetch(const core::Operand& operand, int32_t dims,
                                               int32_t slots) const {
    if (tile_.job.is_cached) return slots;
    return needs_prefetch(operand, dims) ? 0 : slots - kMostLeadSlots<S>;
  }

  // Runs every group's product with the block's K, or with its V.
  template <bool kOfK>
  void stream(const SlotRows<S>& block) const {
    const core::Operand& operand = kOfK ? problem_.k : problem_.v;
    const int32_t dims = kOfK ? problem_.qk_dim : problem_.v_dim;
    const Source source = kOfK ? k_source_ : v_source_;
    const int64_t stride = kOfK ? k_stride_ : v_stride_;
    const int64_t head_bytes = operand.head_stride * core::bytes_of(operand.element);
    const int64_t row_bytes = operand.dim_stride == 1 ? dims * core::bytes_of(operand.element) : 0;
    const int64_t share = round_up<int64_t>(ceil_div<int64_t>(row_bytes, head_groups_), kCacheLine);
    const int32_t first_asking = first_slot_to_prefetch(operand, dims, block.slots);
    const Reading reading = tile_.job.reading;
    const int32_t lead = lead_slots<S>(row_bytes);
    RowAddress staged_rows[kStepSlots];
    for (int32_t row = 0; row < kStepSlots; ++row)
      staged_rows[row] = reinterpret_cast<RowAddress>(staged_ + row * stride);

    // Heads take turns as often as they can, to follow one another through a token's memory.
    const int32_t step = tile_.kv_heads == 1 ? kStepSlots : Group::kScoredSlots;
    for (Range left{0, block.slots}; !left.empty();) {
      const Range slots = take_block(left, step);
      const Group* group = groups_;
      RowsInOrder<S> in_order{reading, block.at + slots.end, tile_.kv_heads, head_bytes};
      for (int32_t head = 0; head < tile_.kv_heads; ++head) {
        const RowAddress* rows = block.at + slots.begin;
        int64_t offset = head * head_bytes;
        RowAddress later_rows[Group::kScoredSlots];
        Upcoming ahead{tile_.kv_heads == 1 ? rows + lead : in_order.take(later_rows), 0, 0,
                       reading.fills_first_level};
        const int64_t last_asked = slots.begin >= first_asking ? row_bytes : 0;
        if (source != Source::in_place) {
          const RowCopy<S> copy{operand, rows, slots.size(), dims, staged_, stride, offset};
          if (source == Source::float16) {
            Dequantizer<S>::as_float16(copy);
          } else if (core::is_quantized(operand)) {
            Dequantizer<S>::widen(copy, operand, block.scales + slots.begin,
                                  head * operand.scales.head_stride);
          } else {
            copy.as_operands();
          }
          rows = staged_rows;
          offset = 0;
        }
        for (const Group* end = group + head_groups_; group < end; ++group) {
          ahead.begin = ahead.end;
          ahead.end = lesser(ahead.end + share, last_asked);
          const auto& side = kOfK ? group->k : group->v;
          side.multiply(side, rows, offset, slots, ahead);
        }
      }
    }
  }

  // Replaces each vector of a row's scores with change(scores, their first slot).
  template <class Change>
  RAPT_SHARED void change_scores(Real* scores, int32_t slots, const Change& change) const {
    for (int32_t slot = 0; slot < slots; slot += S::kLanes)
      S::store(scores + slot, change(S::load(scores + slot), slot));
  }

  void finish_scores(int32_t row, const Block& block, Real* scores) {
    const core::RowScorer<Real>& scorer = tile_.scorers[row];
    const Range seen = tile_.work.sequence.seen_by(tile_.query_of(row));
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
      deal<S>(tile_.job.reading, by_key, keys.size(), by_slot, slots);
      change_scores(scores, slots, [&](Vec score, int32_t slot) {
        return add_bias<S>(score, S::load(by_slot + slot));
      });
    }
    if (overlap(seen, keys).size() < slots) {
      const Real* places = places_for(slots);
      const Vec begin = S::splat(place_in<S>(keys, seen.begin));
      const Vec end = S::splat(place_in<S>(keys, seen.end));
      change_scores(scores, slots, [=](Vec score, int32_t slot) {
        return hide_outside<S>(score, S::load(places + slot), begin, end);
      });
    }
  }

  // Turns a row's scores into weights, and refers its sums to the new top.
  void softmax(int32_t row, const Block& block) {
    const int32_t slots = block.k.slots;
    Real* scores = scores_ + row * kScoreStride;
    finish_scores(row, block, scores);
    const RowState before = states_[row];
    Vec top = before.row_max;
#pragma GCC unroll 4
    for (int64_t slot = 0; slot < slots; slot += S::kLanes)
      top = S::max(S::load(scores + slot), top);
    top = S::max_of_lanes(top);
    const Vec sum = to_weights<S>(scores, slots / S::kLanes, S::kLanes, top);
    if constexpr (S::kPairs) {
      for (int64_t slot = 0; slot < slots; slot += S::kLanes)
        S::store_halves(scores + slot / 2, S::load(scores + slot));
    }
    const Vec rescale = exp_of<S>(before.row_max - top);
    states_[row] = {top, S::mul_add(before.row_sum, rescale, sum)};
    scale_values(row, rescale);
  }

  RAPT_SHARED void scale_values(int32_t row, Vec factor) const {
    Real* values = values_ + row * v_stride_;
    for (Real* end = values + v_vectors_ * S::kLanes; values < end; values += S::kLanes)
      S::store(values, S::load(values) * factor);
  }

  const Tile<S>& tile_;
  const core::Problem& problem_;
  int32_t k_vectors_;
  int32_t v_vectors_;
  int64_t k_stride_;
  int64_t v_stride_;
  Source k_source_;
  Source v_source_;
  Block* blocks_;  // the current one and the next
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
