// Decode's products for small heads, with keys in the SIMD lanes. A plane is one dim of a run of
// keys. Reading planes swaps the products' roles: S = Q K^T sums over K's planes as P V does over
// rows, and each plane of V is multiplied with P as a row of K is with Q.
#pragma once

#include "cpu/kernels/key_walk.hpp"
#include "cpu/kernels/row_group.hpp"

namespace rapt::cpu {

inline constexpr int32_t kStagedColumns = 256;

// Stands in for the planes past a head's last.
inline constexpr std::byte kZeroPlane[kStagedColumns * sizeof(double)]{};

template <class S>
class Planes {
  using Real = typename S::Real;
  using Group = RowGroup<S>;
  static constexpr int32_t kMostPlanes = 16;
  static constexpr int64_t kStagedStride = row_stride<Real>(kStagedColumns);
  static constexpr int32_t kVectorColumns = S::kLanes * S::kPerLane;

 public:
  // A block's columns are a multiple of this.
  static constexpr int32_t kColumnStep = greater(Group::kScoredColumns, kVectorColumns);

  // Whether rows of this size would leave lanes idle, or take long to add up. Strides have no say,
  // so that they change no bit.
  static bool suit(int32_t dims, int32_t keys, int32_t group) {
    constexpr int32_t kFewestKeys = 32;
    const bool pays = dims <= S::kLanes || dims % kVectorColumns != 0 || group > 1;
    return pays && dims <= kMostPlanes && keys >= kFewestKeys;
  }

  explicit Planes(Arena& arena)
      : by_dim_(arena.take<Real>(Group::kMostRows * Group::kScoreStride)),
        staged_(arena.take<Real>(kMostPlanes * kStagedStride)) {}

  // One KV head's rows of a block, `offset` bytes from the addresses.
  struct Head {
    const core::Operand& operand;
    int32_t dims;
    const KvRows<S>& rows;
    int64_t offset;
    int32_t adjacent_keys;  // the block's keys if they follow one another, or else 0
    const Group* groups;
    const Group* groups_end;
  };

  // S = scale * Q K^T.
  [[gnu::noinline]] void multiply_qk(const Head& head) const {
    const int32_t width = head.rows.columns;
    for (const Group* group = head.groups; group < head.groups_end; ++group)
      for (int32_t row = 0; row < group->rows; ++row)
        fill<S>(group->k.scores + row * Group::kScoreStride, width, 0);
    for_each_step(head, [&](const Group& group, const Step& step) {
      const typename Group::Side& side = group.k;
      const int32_t planes = round_up(head.dims, Group::kPvKeys);
      const int32_t lanes = ceil_div(head.dims, S::kPerLane);
      for (int32_t row = 0; row < group.rows; ++row) {
        const Real* query = side.matrix + row * side.stride;
        for (int32_t lane = 0; lane < kMostPlanes / S::kPerLane; ++lane)
          by_dim_[row * Group::kScoreStride + lane] = lane < lanes ? query[lane] : 0;
      }
      side.multiply({nullptr, by_dim_, side.scores + step.columns.begin, Group::kScoreStride,
                     step.columns.size() / S::kLanes, 1},
                    step.planes, 0, {0, planes}, Upcoming{step.planes, 0, 0, false});
    });
    for (const Group* group = head.groups; group < head.groups_end; ++group)
      for (int32_t row = 0; row < group->rows; ++row) {
        Real* scores = group->k.scores + row * Group::kScoreStride;
        const Real scale = group->k.scale;
        for (int32_t column = 0; column < width; column += S::kLanes)
          S::store(scores + column, S::load(scores + column) * scale);
      }
  }

  // O += P V.
  [[gnu::noinline]] void multiply_pv(const Head& head) const {
    for_each_step(head, [&](const Group& group, const Step& step) {
      const typename Group::Side& side = group.v;
      side.multiply({nullptr, by_dim_, side.scores + step.columns.begin / S::kPerLane,
                     Group::kScoreStride, step.columns.size() / kVectorColumns, 1},
                    step.planes, 0, {0, round_up(head.dims, Group::kScoredColumns)},
                    Upcoming{step.planes, 0, 0, false});
      for (int32_t row = 0; row < group.rows; ++row) {
        Real* o_accum = side.matrix + row * side.stride;
        const Real* sums = by_dim_ + row * Group::kScoreStride;
        for (int32_t dim = 0; dim < head.dims; dim += S::kLanes)
          S::store(o_accum + dim, S::load(o_accum + dim) + S::load(sums + dim));
      }
    });
  }

 private:
  // The planes, cut to some columns.
  struct Step {
    Range columns;
    RowAddress planes[kMostPlanes];
  };

  template <class Multiply>
  RAPT_SHARED void for_each_step(const Head& head, const Multiply& multiply) const {
    const bool stored = has_tokens_innermost(head.operand, head.dims);
    const int64_t plane_bytes = head.operand.dim_stride * core::bytes_of(head.operand.element);
    const RowAddress last_row = stored ? nullptr : highest_row(head);
    Step step;
    for (Range left{0, head.rows.columns}; !left.empty();) {
      step.columns = take_block(left, kStagedColumns);
      const bool in_place = stored && step.columns.end <= head.adjacent_keys;
      if (!in_place)
        stored ? gather(head, step.columns) : transpose_rows(head, step.columns, last_row);
      const RowAddress first = head.rows.at[step.columns.begin] + head.offset;
      for (int32_t dim = 0; dim < kMostPlanes; ++dim)
        step.planes[dim] = dim >= head.dims ? kZeroPlane
                           : in_place       ? first + dim * plane_bytes
                                            : staged_plane(dim);
      for (const Group* group = head.groups; group < head.groups_end; ++group)
        multiply(*group, step);
    }
  }

  [[nodiscard]] RAPT_SHARED std::byte* staged_plane(int32_t plane) const {
    return reinterpret_cast<std::byte*>(staged_ + plane * kStagedStride);
  }

  RAPT_SHARED static bool rows_rise(const Head& head) {
    return head.adjacent_keys > 0 && head.operand.token_stride > 0;
  }

  RAPT_SHARED static RowAddress highest_row(const Head& head) {
    const int32_t columns = head.rows.columns;
    return rows_rise(head) ? head.rows.at[columns - 1] : highest_of(head.rows.at, columns);
  }

  // Copies stored planes whose keys are scattered, or end in padding. The type stays.
  [[gnu::noinline]] void gather(const Head& head, Range columns) const {
    with_operand_reader<S>(head.operand.element, [&](auto reader) {
      constexpr int64_t kBytes = reader.kElementBytes;
      const RowAddress* __restrict rows = head.rows.at + columns.begin;
      const int32_t count = columns.size();
      for (int32_t plane = 0; plane < head.dims; ++plane) {
        const int64_t at = head.offset + plane * head.operand.dim_stride * kBytes;
        std::byte* __restrict to = staged_plane(plane);
        for (int32_t key = 0; key < count; ++key)
          __builtin_memcpy(to + key * kBytes, rows[key] + at, kBytes);
      }
    });
  }

  // Makes planes of operands from rows.
  [[gnu::noinline]] void transpose_rows(const Head& head, Range columns,
                                        RowAddress last_row) const {
    with_widening_reader<S>(head.operand.element, [&](auto reader) {
      for (Range dims{0, head.dims}; !dims.empty();) {
        const Range some = take_block(dims, S::kLanes);
        // With fewer planes to store, fewer shuffles are compiled.
        if (some.size() <= S::kLanes / 2) {
          transpose_dims<decltype(reader), S::kLanes / 2>(head, columns, some, last_row);
        } else {
          transpose_dims<decltype(reader), S::kLanes>(head, columns, some, last_row);
        }
      }
    });
  }

  template <class AnyReader, int kPlanes>
  RAPT_SHARED void transpose_dims(const Head& head, Range columns, Range dims,
                                  RowAddress last_row) const {
    const int64_t offset =
        head.offset + dims.begin * head.operand.dim_stride * AnyReader::kElementBytes;
    const Overrun overrun{AnyReader::kBytes,
                          int64_t{S::kLanes - dims.size()} * AnyReader::kElementBytes, last_row};
    const bool rising = rows_rise(head);
    const RowAddress* rows = head.rows.at + columns.begin;
    Real* to = staged_ + dims.begin * kStagedStride;
    for (int32_t key = 0; key < columns.size(); key += S::kLanes, rows += S::kLanes) {
      const auto store = [=](int plane, typename S::Vec value) RAPT_INLINED {
        if (plane >= kPlanes) return;
        Real* place = to + plane * kStagedStride + key / S::kPerLane;
        if constexpr (S::kPairs) {
          S::store_bf16(place, value);
        } else {
          S::store(place, value);
        }
      };
      // Where rows rise, a vector's last is its highest, and only valid keys lie between them.
      bool safe = head.operand.dim_stride == 1;
      for (int row = rising ? S::kLanes - 1 : 0; row < S::kLanes; ++row)
        safe &= overrun.is_safe(rows[row], offset);
      if (safe) {
        transpose<S>([=](int row) RAPT_INLINED { return AnyReader::load(rows[row] + offset); },
                     store);
        continue;
      }
      Real square[S::kLanes * S::kLanes];
      RowCopy<S>{head.operand, rows, S::kLanes, dims.size(), square, S::kLanes, offset}.widen();
      transpose<S>([&](int row) RAPT_INLINED { return S::load(square + row * S::kLanes); }, store);
    }
  }

  Real* by_dim_;  // [row][dim]: a group's queries, or its sums, for one step
  Real* staged_;  // [plane][column]
};

}  // namespace rapt::cpu
