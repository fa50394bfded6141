// Tiny sequences, for which setting up a main loop would take longer than the arithmetic. A row
// sees all of its keys in one step, so there is no online softmax.
#pragma once

#include "cpu/kernels/mask.hpp"
#include "cpu/kernels/results.hpp"
#include "cpu/kernels/scores.hpp"

namespace rapt::cpu {

template <class S>
class Tiny {
  using Real = typename S::Real;
  using Vec = typename S::Vec;

 public:
  Tiny(const core::Problem& problem, const core::WorkTile& work, Arena& arena)
      : problem_(problem),
        work_(work),
        keys_{work.sequence.keys},
        k_stride_(row_stride<Real>(problem.qk_dim)),
        v_stride_(row_stride<Real>(problem.v_dim)),
        query_(arena.take<Real>(k_stride_)),
        o_accum_(arena.take<Real>(v_stride_)),
        staged_k_(arena.take<Real>(kTinyKeys * k_stride_)),
        staged_v_(arena.take<Real>(kTinyKeys * v_stride_)) {}

  // For whole groups of query heads.
  void attend(int32_t heads) const {
    const bool in_place = fills_vectors(problem_.q, problem_.qk_dim, S::kLanes) &&
                          fills_vectors(problem_.k, problem_.qk_dim, S::kLanes) &&
                          fills_vectors(problem_.v, problem_.v_dim, S::kLanes);
    with_widening_reader<S>(in_place ? problem_.k.element : S::kElement, [&](auto reader) {
      attend_heads<decltype(reader)>({work_.first_head, work_.first_head + heads}, in_place);
    });
  }

 private:
  // One KV head's rows of K or V: `offset` bytes from each address.
  struct Rows {
    const RowAddress* at;
    int64_t offset;
  };

  template <class AnyReader>
  [[gnu::noinline]] void attend_heads(Range heads, bool in_place) const {
    RowAddress k_at[kTinyKeys], v_at[kTinyKeys], k_staged[kTinyKeys], v_staged[kTinyKeys];
    locate_rows<S>(problem_, work_, problem_.k, keys_, k_at);
    locate_rows<S>(problem_, work_, problem_.v, keys_, v_at);
    const int32_t group = problem_.group();
    for (int64_t index = 0; !heads.empty(); ++index) {
      Rows k{k_at, index * problem_.k.head_stride * core::bytes_of(problem_.k.element)};
      Rows v{v_at, index * problem_.v.head_stride * core::bytes_of(problem_.v.element)};
      if (!in_place) {
        k = stage(problem_.k, problem_.qk_dim, k, keys_.size(), staged_k_, k_stride_, k_staged);
        v = stage(problem_.v, problem_.v_dim, v, keys_.size(), staged_v_, v_stride_, v_staged);
      }
      for (int32_t head = heads.begin; head < heads.begin + group; ++head)
        for (int32_t query = work_.queries.begin; query < work_.queries.end; ++query) {
          core::SoftmaxState<Real> state;
          if (const Range seen = work_.sequence.seen_by(query); !seen.empty()) {
            RowAddress q =
                address_of(problem_.q, core::query_offset(problem_.q, work_.sequence, head, query));
            if (!in_place) stage(problem_.q, problem_.qk_dim, {&q, 0}, 1, query_, 0, &q);
            state = attend_row<AnyReader>(q, k, v, seen, head, query);
          }
          write_row<S>(problem_, work_.sequence, head, query, state, o_accum_);
        }
      heads.begin += group;
    }
  }

  static Rows stage(const core::View& view, int32_t dims, Rows rows, int32_t count, Real* to,
                    int64_t stride, RowAddress* staged) {
    RowCopy<S>{view, rows.at, count, dims, to, stride, rows.offset}.widen();
    for (int32_t row = 0; row < count; ++row)
      staged[row] = reinterpret_cast<RowAddress>(to + row * stride);
    return {staged, 0};
  }

  // Leaves the row's O accumulator in `o_accum_`.
  template <class AnyReader>
  RAPT_SHARED core::SoftmaxState<Real> attend_row(RowAddress q, Rows k, Rows v, Range seen,
                                                  int32_t head, int32_t query) const {
    Real biases[kTinyKeys];
    const bool masked{problem_.mask};
    if (masked) {
      const int64_t mask_row = problem_.mask.offset(work_.sequence.index, head, query);
      S::store(biases + (seen.size() - 1) / S::kLanes * S::kLanes, Vec{});
      load_biases<S>(problem_.mask, mask_row, {seen}, biases);
    }
    const int32_t count = seen.size();
    k.at += seen.begin - keys_.begin;
    v.at += seen.begin - keys_.begin;

    Real p[kTinyKeys];
    Vec row_max = S::splat(S::kLowest);
    for (int32_t first = 0; first < count; first += S::kLanes) {
      const int32_t some = lesser(count - first, S::kLanes);
      const Vec dots = multiply_qk<AnyReader>(q, {k.at + first, k.offset}, some);
      Vec scores = dots * static_cast<Real>(problem_.scale);
      if (masked) scores = add_bias<S>(scores, S::load(biases + first));
      scores = S::first_bytes(some * int32_t{sizeof(Real)}) != 0 ? scores : S::splat(S::kHidden);
      S::store(p + first, scores);
      row_max = S::max(scores, row_max);
    }
    row_max = S::max_of_lanes(row_max);
    const Vec sum = to_probabilities<S, 1>(p, ceil_div(count, S::kLanes), S::kLanes, row_max);

    // A hidden key's value may be anything.
    const auto hidden = [&](int32_t key)
                            RAPT_INLINED { return masked && biases[key] == S::kHidden; };
    Range live{0, count};
    while (!live.empty() && hidden(live.begin)) ++live.begin;
    while (!live.empty() && hidden(live.end - 1)) --live.end;
    const int32_t vectors = ceil_div(problem_.v_dim, S::kLanes);
    int32_t vector = 0;
    for (; vector + 4 <= vectors; vector += 4) multiply_pv<AnyReader, 4>(p, v, live, vector);
    for (; vector < vectors; ++vector) multiply_pv<AnyReader, 1>(p, v, live, vector);
    return {row_max[0], S::sum_of_lanes(sum)};
  }

  // The dot products of q with `count` keys, one in each lane.
  template <class AnyReader>
  RAPT_SHARED Vec multiply_qk(RowAddress q, Rows k, int32_t count) const {
    const int64_t bytes = ceil_div(problem_.qk_dim, S::kLanes) * AnyReader::kBytes;
    Vec sums[S::kLanes];
#pragma GCC unroll 16
    for (int key = 0; key < S::kLanes; key += 2) {
      sums[key] = sums[key + 1] = Vec{};
      if (key >= count) continue;
      const RowAddress even = k.at[key] + k.offset;
      const RowAddress odd = k.at[lesser(key + 1, count - 1)] + k.offset;
#pragma GCC unroll 1
      for (int64_t at = 0; at < bytes; at += AnyReader::kBytes) {
        const Vec query = AnyReader::load(q + at);
        sums[key] = S::mul_add(query, AnyReader::load(even + at), sums[key]);
        sums[key + 1] = S::mul_add(query, AnyReader::load(odd + at), sums[key + 1]);
      }
    }
    return S::template fold<1, S::kLanes>(sums);
  }

  template <class AnyReader, int kVectors>
  RAPT_SHARED void multiply_pv(const Real* p, Rows v, Range keys, int32_t first) const {
    Vec sums[kVectors]{};
#pragma GCC unroll 1
    for (int32_t key = keys.begin; key < keys.end; ++key) {
      const RowAddress row = v.at[key] + v.offset + first * AnyReader::kBytes;
#pragma GCC unroll 4
      for (int vector = 0; vector < kVectors; ++vector)
        sums[vector] = S::mul_add(S::splat(p[key]),
                                  AnyReader::load(row + vector * AnyReader::kBytes), sums[vector]);
    }
#pragma GCC unroll 4
    for (int vector = 0; vector < kVectors; ++vector)
      S::store(o_accum_ + int64_t{first + vector} * S::kLanes, sums[vector]);
  }

  const core::Problem& problem_;
  const core::WorkTile& work_;
  Keys keys_;
  int64_t k_stride_;
  int64_t v_stride_;
  Real* query_;
  Real* o_accum_;
  Real* staged_k_;
  Real* staged_v_;
};

}  // namespace rapt::cpu
