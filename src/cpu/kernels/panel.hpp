// One panel of query rows against one block of keys. Rows lie in the SIMD lanes and K and V are
// broadcast, so the softmax has no step across lanes.
#pragma once

#include "cpu/kernels/prefetch.hpp"
#include "cpu/kernels/product.hpp"
#include "cpu/kernels/scores.hpp"
#include "cpu/kernels/tile.hpp"

namespace rapt::cpu {

inline constexpr int kPanelVectors = 3;

// Products run on to a multiple of at most this many keys or dims, into spare scratch.
inline constexpr int kMostBroadcasts = 8;

// A block of K and V as operands, in place or in scratch.
template <class S>
struct StagedBlock {
  using Real = typename S::Real;
  Keys keys;
  const Real* k;  // with qv, each row goes on with v's
  const Real* v;
  int64_t k_stride;
  int64_t v_stride;
  int32_t k_steps;  // of the scores' product
};

// What to fetch during each of a panel's two products.
template <class S>
struct PanelPrefetches {
  explicit PanelPrefetches(Reading reading) : first(reading), second(reading) {}

  RowsAhead<S> first, second;
};

// A panel's running state. Each array is [index][row].
template <class S>
struct PanelState {
  using Real = typename S::Real;
  Range rows;
  Real* queries;  // for each dim
  Real* o_accum;  // for each dim
  Real* row_max;
  Real* row_sum;
  bool started = false;  // until then the queries and the O accumulator hold nothing

  [[nodiscard]] RAPT_SHARED int32_t width() const { return round_up(rows.size(), S::kLanes); }
};

template <class S, int kVectors>
class Panel {
  using Real = typename S::Real;
  using Vec = typename S::Vec;
  static constexpr int64_t kWidth = int64_t{kVectors} * S::kLanes;

 public:
  static constexpr int kBroadcasts = kVectors * kMostBroadcasts <= kAccumulatorRegisters<S>
                                         ? kMostBroadcasts
                                         : kMostBroadcasts / 2;

  // `scores` and `biases` are scratch for a block's keys times the widest panel's rows.
  Panel(const Tile<S>& tile, const PanelState<S>& state, const StagedBlock<S>& block, Range keys,
        Real* scores, Real* biases)
      : tile_(tile),
        problem_(tile.problem),
        state_(state),
        block_(block),
        keys_(keys),
        scores_(scores),
        biases_(biases) {}

  void attend(bool masked, PanelPrefetches<S>& ahead) {
    // Pairs of keys are counted from the block's start, so a hidden key may complete either end.
    const int32_t skipped = keys_.begin - block_.keys.begin;
    const int32_t lead = skipped % S::kPerLane;
    const int32_t steps = ceil_div(lead + keys_.size(), S::kPerLane);
    Real* p = scores_;
    scores_ += lead * kWidth;

    // S = scale * Q K^T.
    with_ending([&](auto in_half) {
      multiply_qk<in_half>(block_.k + skipped * block_.k_stride, ahead.first);
    });
    // The score modifiers, in the order of core::RowScorer::score, and then the band.
    if (problem_.softcap != 0) cap_scores<S>(problem_, scores_, keys_.size() * kWidth);
    if (problem_.alibi_slopes) problem_.lists ? apply_listed_alibi() : apply_alibi();
    if (masked) apply_mask();
    problem_.lists || problem_.ranges ? hide_unseen() : apply_band();
    if constexpr (S::kPairs) {
      fill<S>(p, lead * kWidth, S::kHidden);
      fill<S>(scores_ + keys_.size() * kWidth, kWidth, S::kHidden);
    }
    // The online softmax turns S into P, and then O = rescale * O + P V.
    Vec rescale[kVectors];
    softmax(p, steps, rescale);
    const Real* v = block_.v + skipped / S::kPerLane * block_.v_stride;
    with_ending([&](auto in_half) { multiply_pv<in_half>(p, steps, v, rescale, ahead.second); });
  }

 private:
  RAPT_SHARED static Real* at(Real* array, int64_t index, int vector) {
    return array + index * kWidth + vector * S::kLanes;
  }

  [[nodiscard]] RAPT_SHARED Keys keys() const { return block_.keys.part(keys_); }

  // Calls body(a constant), true if the products need only half of the last vector.
  template <class Body>
  RAPT_SHARED void with_ending(const Body& body) const {
    if constexpr (S::kHasHalves) {
      if (state_.rows.size() <= kWidth - S::kLanes / 2) return body(std::true_type{});
    }
    body(std::false_type{});
  }

  template <bool kEndsInHalf>
  [[gnu::noinline]] void multiply_qk(const Real* k, RowsAhead<S>& ahead) const {
    // Half a register block still has enough accumulators to keep the multipliers busy.
    constexpr int kAccumulatorsInFlight = 8;
    constexpr int kFewest =
        kBroadcasts / 2 * kVectors >= kAccumulatorsInFlight ? kBroadcasts / 2 : 0;
    ahead.spread_over(ceil_div(keys_.size(), kBroadcasts) * pauses_in<S>(block_.k_steps));
    int64_t first = 0;
    for (const int64_t end = keys_.size() - kFewest; first < end; first += kBroadcasts)
      multiply_keys<kBroadcasts, kEndsInHalf>(k, first, ahead);
    if constexpr (kFewest > 0) {
      if (first < keys_.size()) multiply_keys<kFewest, kEndsInHalf>(k, first, ahead);
    }
  }

  template <int kKeys, bool kEndsInHalf>
  RAPT_SHARED void multiply_keys(const Real* k, int64_t first, RowsAhead<S>& ahead) const {
    const auto scale = static_cast<Real>(problem_.scale);
    Real* queries = state_.queries;
    Real* to = at(scores_, first, 0);
    const Real* rows[kKeys];  // spare ones repeat the last key
#pragma GCC unroll 8
    for (int key = 0; key < kKeys; ++key)
      rows[key] = k + lesser<int64_t>(first + key, keys_.size() - 1) * block_.k_stride;
    multiply<S, kKeys, kVectors, kEndsInHalf>(
        block_.k_steps,
        [&](int64_t dim, int key) RAPT_INLINED { return S::splat(read<Real>(rows[key] + dim)); },
        [=](int64_t dim, int vector) RAPT_INLINED { return S::load(at(queries, dim, vector)); },
        [=](int key, int vector, Vec sum)
            RAPT_INLINED { S::store(at(to, key, vector), sum * scale); },
        [&]() RAPT_INLINED { ahead.prefetch_some(); });
  }

  // A value for each of a vector's rows. Spare lanes repeat the last row.
  template <class Value>
  RAPT_SHARED Vec for_rows(int vector, const Value& value) const {
    Real lanes[S::kLanes];
    for (int lane = 0; lane < S::kLanes; ++lane)
      lanes[lane] =
          value(lesser(state_.rows.begin + vector * S::kLanes + lane, state_.rows.end - 1));
    return S::load(lanes);
  }

  // Replaces a vector's scores for `some` keys with change(score, the key's place in keys_).
  template <class Change>
  RAPT_SHARED void change_scores(int vector, Range some, const Change& change) const {
    Real* scores = scores_;
    const int32_t first = some.begin - keys_.begin;
    Vec place = S::splat(static_cast<Real>(first));
    for (int32_t key = first, end = first + some.size(); key < end; ++key, place += 1)
      S::store(at(scores, key, vector), change(S::load(at(scores, key, vector)), place));
  }

  void apply_alibi() const {
    for (int vector = 0; vector < kVectors; ++vector) {
      const Vec slope = for_rows(vector, [&](int32_t row) { return tile_.scorers[row].slope; });
      const Vec anchor = for_rows(vector, [&](int32_t row) {
        return static_cast<Real>(int64_t{tile_.scorers[row].anchor} - keys_.begin);
      });
      change_scores(vector, keys_,
                    [=](Vec score, Vec key) { return add_alibi<S>(score, slope, anchor - key); });
    }
  }

  // Distances count from the vector's first anchor, near which the others lie.
  [[gnu::noinline]] void apply_listed_alibi() const {
    const int32_t* listed = block_.keys.listed + keys_.begin;
    for (int vector = 0; vector < kVectors; ++vector) {
      const int64_t origin = tile_.scorers[state_.rows.begin + vector * S::kLanes].anchor;
      const Vec slope = for_rows(vector, [&](int32_t row) { return tile_.scorers[row].slope; });
      const Vec anchor = for_rows(vector, [&](int32_t row) {
        return static_cast<Real>(tile_.scorers[row].anchor - origin);
      });
      for (int32_t key = 0; key < keys_.size(); ++key) {
        Real* score = at(scores_, key, vector);
        const Vec distance = anchor - static_cast<Real>(listed[key] - origin);
        S::store(score, add_alibi<S>(S::load(score), slope, distance));
      }
    }
  }

  // As apply_band, for keys in any order and rows with any ranges.
  [[gnu::noinline]] void hide_unseen() const {
    int32_t begins[kWidth];
    int32_t ends[kWidth];
    Range common{0, core::kMaxTokens};
    for (int32_t lane = 0; lane < kWidth; ++lane) {
      const Range seen = tile_.scorers[lesser(state_.rows.begin + lane, state_.rows.end - 1)].seen;
      begins[lane] = seen.begin;
      ends[lane] = seen.end;
      common = overlap(common, seen);
    }
    const int32_t* listed = block_.keys.listed;
    if (listed == nullptr && overlap(common, keys_).size() == keys_.size()) return;
    Real* scores = scores_;
    for (int32_t place = keys_.begin, end = keys_.end; place < end; ++place, scores += kWidth) {
      const int32_t key = listed != nullptr ? listed[place] : place;
      if (common.contains(key)) continue;
#pragma GCC unroll 1
      for (int32_t lane = 0; lane < kWidth; ++lane)
        scores[lane] = ((key >= begins[lane]) & (key < ends[lane])) ? scores[lane] : S::kHidden;
    }
  }

  void apply_band() const {
    const core::Sequence& sequence = tile_.work.sequence;
    const Range queries = tile_.queries_of(state_.rows);
    const Range common = overlap(keys_, sequence.seen_by_all(queries));
    if (common.size() == keys_.size()) return;
    const Range band = sequence.corner(queries.begin, keys_.begin).band;
    for (int vector = 0; vector < kVectors; ++vector) {
      const Vec query = for_rows(vector, [&](int32_t row) {
        return static_cast<Real>(tile_.query_of(row) - queries.begin);
      });
      const Vec begin = query + static_cast<Real>(band.begin);
      const Vec end = query + static_cast<Real>(band.end);
      const auto hide = [=](Vec score, Vec key) { return hide_outside<S>(score, key, begin, end); };
      change_scores(vector, {keys_.begin, common.empty() ? keys_.end : common.begin}, hide);
      if (!common.empty()) change_scores(vector, {common.end, keys_.end}, hide);
    }
  }

  void apply_mask() const {
    const core::RowScorer<Real>* scorers = tile_.scorers + state_.rows.begin;
    const Real* bias_rows[kWidth];
    Real* spare = biases_;
    for (int32_t row = 0; row < kWidth; ++row) {
      if (row == 0 ||
          (row < state_.rows.size() && scorers[row].mask_row != scorers[row - 1].mask_row)) {
        load_biases<S>(problem_.mask, scorers[row].mask_row, keys(), spare);
        spare += kTileKeys;
      }
      bias_rows[row] = spare - kTileKeys;
    }
    Real* scores = scores_;
    const int32_t count = keys_.size();
    for (int vector = 0; vector < kVectors; ++vector) {
      const Real* const* rows = bias_rows + vector * S::kLanes;
      const auto add = [=](int32_t key, Vec bias) RAPT_INLINED {
        S::store(at(scores, key, vector), add_bias<S>(S::load(at(scores, key, vector)), bias));
      };
      if (rows[0] == rows[S::kLanes - 1]) {
        for (int32_t key = 0; key < count; ++key) add(key, S::splat(rows[0][key]));
        continue;
      }
      for (int32_t key = 0; key < count; key += S::kLanes)
        transpose<S>([=](int row) RAPT_INLINED { return S::load(rows[row] + key); },
                     [=](int column, Vec bias) RAPT_INLINED { add(key + column, bias); });
    }
  }

  // One step of the online softmax. It turns the scores into P in place, updates the row max and
  // the row sum, and leaves the rescale factor of the O accumulator in `rescale`.
  [[gnu::noinline]] void softmax(Real* scores, int32_t steps, Vec* rescale) const {
    Vec row_max[kVectors];
    for (int vector = 0; vector < kVectors; ++vector)
      row_max[vector] = S::load(at(state_.row_max, 0, vector));
#pragma GCC unroll 4
    for (int64_t key = 0; key < int64_t{steps} * S::kPerLane; ++key) {
#pragma GCC unroll 4
      for (int vector = 0; vector < kVectors; ++vector)
        row_max[vector] = S::max(S::load(at(scores, key, vector)), row_max[vector]);
    }
    for (int vector = 0; vector < kVectors; ++vector) {
      const Vec new_max = row_max[vector];
      const Vec sum =
          to_probabilities<S>(at(scores, 0, vector), int64_t{steps} * S::kPerLane, kWidth, new_max);
      if constexpr (S::kPairs) {
        for (int64_t step = 0; step < steps; ++step)
          S::store(at(scores, step, vector), S::pair(S::load(at(scores, step * 2, vector)),
                                                     S::load(at(scores, step * 2 + 1, vector))));
      }
      rescale[vector] = exp_of<S>(S::load(at(state_.row_max, 0, vector)) - new_max);
      S::store(at(state_.row_max, 0, vector), new_max);
      Real* row_sum = at(state_.row_sum, 0, vector);
      S::store(row_sum, S::mul_add(S::load(row_sum), rescale[vector], sum));
    }
  }

  template <bool kEndsInHalf>
  [[gnu::noinline]] void multiply_pv(Real* p, int64_t steps, const Real* v, const Vec* rescale,
                                     RowsAhead<S>& ahead) const {
    const int64_t stride = block_.v_stride;
    const bool started = state_.started;
    Real* const end = at(state_.o_accum, problem_.v_dim, 0);
    ahead.spread_over(ceil_div(problem_.v_dim, kBroadcasts) * pauses_in<S>(steps));
    for (Real* to = state_.o_accum; to < end; to += kBroadcasts * kWidth, v += kBroadcasts) {
      multiply<S, kBroadcasts, kVectors, kEndsInHalf>(
          steps, [=](int64_t key, int dim) RAPT_INLINED { return S::splat(v[key * stride + dim]); },
          [=](int64_t key, int vector) RAPT_INLINED { return S::load(at(p, key, vector)); },
          [=](int dim, int vector, Vec sum) RAPT_INLINED {
            if (started) sum = S::mul_add(S::load(at(to, dim, vector)), rescale[vector], sum);
            S::store(at(to, dim, vector), sum);
          },
          [&]() RAPT_INLINED { ahead.prefetch_some(); });
    }
  }

  const Tile<S>& tile_;
  const core::Problem& problem_;
  const PanelState<S>& state_;
  const StagedBlock<S>& block_;
  Range keys_;
  Real* scores_;  // [key][row]
  Real* biases_;
};

}  // namespace rapt::cpu
