// The decode main loop, for a work tile of few query rows. A head's dims lie in the SIMD lanes, and
// K and V are read once, from where they are stored. streams.hpp defines a column, and sources.hpp
// chooses the products.
#pragma once

#include "cpu/kernels/decode_modifiers.hpp"
#include "cpu/kernels/sources.hpp"

namespace rapt::cpu {

template <class S>
class Decode {
  using Real = typename S::Real;
  using Vec = typename S::Vec;
  using Group = RowGroup<S>;
  using Block = DecodeBlock<S>;
  static constexpr int64_t kScoreStride = Group::kScoreStride;

 public:
  // Every key is added straight to the O accumulator, so its rounding error grows faster than in
  // prefill, and the chunks of the two-level accumulation are shorter.
  static constexpr int32_t kChunkKeys = 1 << 13;

  Decode(const Tile<S>& tile, Arena& arena)
      : tile_(tile),
        problem_(tile.problem),
        k_vectors_(ceil_div(problem_.qk_dim, S::kLanes * S::kPerLane)),
        v_vectors_(ceil_div(problem_.v_dim, S::kLanes)),
        k_stride_(row_stride<Real>(k_vectors_ * S::kLanes)),
        v_stride_(row_stride<Real>(problem_.v_dim)),
        qv_vectors_(depth_of<S>(tile.qv.dims) / S::kLanes),
        qv_stride_(row_stride<Real>(qv_vectors_ * S::kLanes)),
        block_keys_(block_keys_of(tile.job)),
        qv_source_(source_of(problem_.v, problem_.v_dim, S::kLanes * S::kPerLane)),
        k_source_(source_of(problem_.k, problem_.qk_dim, S::kLanes * S::kPerLane)),
        v_source_(source_of(problem_.v, problem_.v_dim, S::kLanes)),
        in_planes_(is_planes(k_source_) || is_planes(v_source_)),
        reading_(reads_in_order() ? kReadingInOrder : tile.job.reading),
        planes_(arena),
        modifiers_(tile, reading_, arena) {
    const Job& job = tile.job;
    const auto rows =
        lesser<int64_t>(job.tile_rows, int64_t{job.decode_queries} * job.tiling.heads);
    queries_ = arena.take<Real>(rows * k_stride_);
    o_accum_ = arena.take<Real>(rows * v_stride_);
    scores_ = arena.take<Real>(rows * kScoreStride);
    qv_queries_ = arena.take<Real>(problem_.has_qv() ? rows * qv_stride_ : 0);
    qv_scores_ = arena.take<Real>(problem_.has_qv() ? rows * kScoreStride : 0);
    states_ = arena.take<RowState>(rows);
    groups_ = arena.take<Group>(rows);
    blocks_ = arena.take<Block>(2);
    const bool transposes = has_tokens_innermost(problem_.k, problem_.qk_dim) ||
                            has_tokens_innermost(problem_.v, problem_.v_dim);
    staged_ =
        arena.take<Real>((transposes ? block_keys_ : kStepColumns) * greater(k_stride_, v_stride_));
    block_scales_ =
        arena.take<Real>(BlockScaled<S>::scales_in_step(greater(problem_.qk_dim, problem_.v_dim)));
  }

  void attend(KeyWalk<S> walk) {
    start();
    find_block(walk, blocks_[0]);
    for (int current = 0; !blocks_[current].keys.empty(); current ^= 1) {
      Block& block = blocks_[current];
      Block& next = blocks_[current ^ 1];
      // Find the next KV block early, so that prefetches can run on into it.
      find_block(walk, next);
      block.k.lead_into(block.v);
      block.v.lead_into(next.k);
      // S = Q K^T, then the online softmax turns S into P, then O += P V.
      read<Product::qk>(block, k_source_);
      if (problem_.has_qv()) add_qv_scores(block);
      for (int32_t row = 0; row < tile_.rows; ++row) softmax(row, block);
      read<Product::pv>(block, v_source_);
    }
    // The epilogue. An 8-bit V was read without some factors, which are applied here.
    for (int32_t row = 0; row < tile_.rows; ++row) {
      if (v_source_ == Source::float16) {
        rescale_o(row, S::splat(float16_factor(problem_.v.element)));
        rescale_o(row, S::splat(head_scale(problem_.v, row)));
      }
      tile_.store_result(row, {states_[row].row_max[0], S::sum_of_lanes(states_[row].row_sum)},
                         o_accum_ + row * v_stride_);
    }
  }

 private:
  struct RowState {
    Vec row_max;  // the same in every lane
    Vec row_sum;  // its lanes are added up at the end
  };

  enum class Product : uint8_t { qk, qv, pv };

  // Rows that two products read must still be in the second-level cache for the later one.
  static int32_t block_keys_of(const Job& job) {
    constexpr int64_t kCachedBytes = 160 << 10;
    const core::Problem& problem = *job.problem;
    if (!job.v_inside_k && !problem.has_qv()) return kDecodeKeys;
    const int64_t row_bytes =
        int64_t{greater(problem.qk_dim, problem.v_dim)} * core::bytes_of(problem.v.element);
    int32_t keys = kDecodeKeys;
    while (keys > kTileKeys && keys * row_bytes > kCachedBytes) keys /= 2;
    return keys;
  }

  [[nodiscard]] Source source_of(const core::Operand& operand, int32_t dims,
                                 int32_t per_vector) const {
    return choose_source<S>(problem_, tile_.work.sequence, operand, dims, per_vector);
  }

  // Planes hold their keys in order, and a core's own prefetcher misses short streams.
  [[nodiscard]] bool reads_in_order() const {
    constexpr int64_t kShortBytes = 16 << 10;
    const int64_t row_bytes = int64_t{problem_.qk_dim} * core::bytes_of(problem_.k.element);
    return in_planes_ ||
           (!kAlwaysPrefetches<S> && tile_.work.sequence.keys.size() * row_bytes < kShortBytes);
  }

  [[nodiscard]] float head_scale(const core::Operand& operand, int32_t row) const {
    if (BlockScaled<S>::has_blocks(operand)) return 1;
    const int32_t head = tile_.work.kv_head + row / (tile_.rows / tile_.kv_heads);
    return core::load_scale(operand,
                            core::scale_offset(operand, tile_.work.sequence.index, 0, head, 0), 0);
  }

  void start() {
    tile_.q.stage({0, tile_.rows}, queries_, k_stride_);
    if (problem_.has_qv()) tile_.qv.stage({0, tile_.rows}, qv_queries_, qv_stride_);
    fill<S>(o_accum_, tile_.rows * v_stride_, 0);
    for (int32_t row = 0; row < tile_.rows; ++row) states_[row] = {S::splat(S::kLowest), Vec{}};

    const int32_t head_rows = tile_.rows / tile_.kv_heads;
    // Widening bfloat16 competes with the multiply-adds, so as many rows as possible share
    // it.
    const bool tall = head_rows <= 2 * Group::kMostRows ||
                      element_of<S>(problem_.v, v_source_, problem_.v_dim) == Element::bf16;
    head_groups_ = ceil_div(head_rows, tall ? Group::kMostRows : Group::kBestRows);
    Group* group = groups_;
    for (int32_t first = 0; first < tile_.rows; first += head_rows)
      for (int32_t index = 0; index < head_groups_; ++index)
        set_group(core::part_of({first, first + head_rows}, index, head_groups_), *group++);
  }

  void set_group(Range rows, Group& group) const {
    Real* scores = scores_ + rows.begin * kScoreStride;
    group.rows = rows.size();
    group.k = {nullptr,   scores,     queries_ + rows.begin * k_stride_,
               k_stride_, k_vectors_, score_factor(problem_.k, k_source_, rows.begin)};
    group.v = {nullptr, scores, o_accum_ + rows.begin * v_stride_, v_stride_, v_vectors_, 1};
    if (problem_.has_qv())
      group.qv = {nullptr,
                  qv_scores_ + rows.begin * kScoreStride,
                  qv_queries_ + rows.begin * qv_stride_,
                  qv_stride_,
                  qv_vectors_,
                  score_factor(problem_.v, qv_source_, rows.begin)};
    with_constant<Group::kMostRows>(rows.size(), [&](auto count) {
      const auto choose = [&](auto& side, const core::Operand& operand, Source source,
                              bool makes_scores) {
        const int32_t dims = &side == &group.k ? problem_.qk_dim : problem_.v_dim;
        side.multiply = product_for<S, decltype(count)::value>(operand, source, dims, makes_scores);
        side.block_scales = block_scales_;
      };
      choose(group.k, problem_.k, k_source_, true);
      choose(group.v, problem_.v, v_source_, false);
      if (problem_.has_qv()) choose(group.qv, problem_.v, qv_source_, true);
    });
  }

  // What turns a row's products with `operand` into scores.
  [[nodiscard]] Real score_factor(const core::Operand& operand, Source source, int32_t row) const {
    if (source != Source::float16) return static_cast<Real>(problem_.scale);
    return static_cast<Real>(problem_.scale * float16_factor(operand.element) *
                             head_scale(operand, row));
  }

  [[gnu::noinline]] void add_qv_scores(const Block& block) const {
    read<Product::qv>(block, qv_source_);
    for (int32_t row = 0; row < tile_.rows; ++row) {
      const Real* more = qv_scores_ + row * kScoreStride;
      DecodeModifiers<S>::change_scores(
          scores_ + row * kScoreStride, block.v.columns,
          [=](Vec score, int32_t column) { return score + S::load(more + column); });
    }
  }

  // Takes the next KV block off `walk`, and skips those that are wholly hidden.
  void find_block(KeyWalk<S>& walk, Block& block) const {
    LiveKeys live;
    Keys keys;
    while (live.keys.empty() && !walk.left.empty()) {
      keys = walk.take(block_keys_, block.listed);
      live = tile_.live_keys({0, tile_.rows}, keys);
    }
    block.keys = keys.part(live.keys);
    block.masked = live.masked;
    const auto locate = [&](const core::Operand& operand, Source source, KvRows<S>& rows) {
      rows.columns = in_planes_ ? round_up(live.keys.size(), Planes<S>::kColumnStep)
                                : round_up(live.keys.size(), Group::kScoredColumns);
      rows.locate(problem_, reading_, tile_.work, operand, block.keys);
      if (core::is_quantized(operand) &&
          (source == Source::operands || BlockScaled<S>::has_blocks(operand)))
        rows.find_scales(problem_, reading_, tile_.work, operand, block.keys);
    };
    locate(problem_.k, k_source_, block.k);
    locate(problem_.v, v_source_, block.v);
  }

  // A Zen 3's own prefetcher follows sequential streams best when left alone, unless other work
  // spaces out the reads. It cannot foresee a jump: to a new page, over other heads, to a listed
  // key, or between K and V.
  [[nodiscard]] bool needs_prefetch(const core::Operand& operand, int32_t dims) const {
    constexpr int32_t kLongPage = kDecodeKeys / kFewStreams;
    constexpr int32_t kManyProductsForALine = 32;
    const int32_t line_vectors = kCacheLine / core::bytes_of(operand.element) / S::kLanes;
    return kAlwaysPrefetches<S> || operand.token_stride != dims || core::is_quantized(operand) ||
           problem_.lists || tile_.rows * line_vectors >= kManyProductsForALine ||
           (problem_.keys.storage == core::Storage::paged && problem_.pages.page_size < kLongPage);
  }

  [[nodiscard]] int32_t first_column_to_prefetch(const core::Operand& operand, int32_t dims,
                                                 int32_t columns, bool was_read) const {
    if (tile_.job.is_cached) return columns;
    return !was_read && needs_prefetch(operand, dims) ? 0 : columns - kMostLeadColumns<S>;
  }

  // Runs every group's product with the block's K, or with its V.
  template <Product kProduct>
  RAPT_SHARED void read(const Block& block, Source source) const {
    if (source == Source::transposed) return read_transposed(kProduct, block);
    if (is_planes(source)) return read_planes(kProduct, block);
    stream<kProduct>(kProduct == Product::qk ? block.k : block.v);
  }

  template <Product kProduct>
  void stream(const KvRows<S>& block) const {
    constexpr bool kOfK = kProduct == Product::qk;
    constexpr bool kOfQv = kProduct == Product::qv;
    const core::Operand& operand = kOfK ? problem_.k : problem_.v;
    const int32_t dims = kOfK ? problem_.qk_dim : problem_.v_dim;
    const Source source = kOfK ? k_source_ : kOfQv ? qv_source_ : v_source_;
    const int64_t stride = kOfK ? k_stride_ : v_stride_;
    const int64_t head_bytes = operand.head_stride * core::bytes_of(operand.element);
    const int64_t row_bytes = operand.dim_stride == 1 ? dims * core::bytes_of(operand.element) : 0;
    const int64_t group_bytes =
        round_up<int64_t>(ceil_div<int64_t>(row_bytes, head_groups_), kCacheLine);
    const bool was_read = !kOfK && (tile_.job.v_inside_k || (!kOfQv && problem_.has_qv()));
    const int32_t first_prefetched =
        first_column_to_prefetch(operand, dims, block.columns, was_read);
    const Reading reading = tile_.job.reading;
    const int32_t lead = lead_columns<S>(row_bytes);
    RowAddress staged_rows[kStepColumns];
    for (int32_t row = 0; row < kStepColumns; ++row)
      staged_rows[row] = reinterpret_cast<RowAddress>(staged_ + row * stride);

    // The heads alternate as often as they can, to follow one another through a token's memory.
    const int32_t step = tile_.kv_heads == 1 ? kStepColumns : Group::kScoredColumns;
    for (Range left{0, block.columns}; !left.empty();) {
      const Range columns = take_block(left, step);
      const Group* group = groups_;
      RowsInOrder<S> in_order{reading, block.at + columns.end, tile_.kv_heads, head_bytes};
      for (int32_t head = 0; head < tile_.kv_heads; ++head) {
        const RowAddress* rows = block.at + columns.begin;
        int64_t offset = head * head_bytes;
        RowAddress later_rows[Group::kScoredColumns];
        Upcoming ahead{tile_.kv_heads == 1 ? rows + lead : in_order.take(later_rows), 0, 0,
                       reading.fills_first_level};
        const int64_t prefetched_bytes = columns.begin >= first_prefetched ? row_bytes : 0;
        if (source != Source::in_place) {
          const RowCopy<S> copy{operand, rows, columns.size(), dims, staged_, stride, offset};
          if (source == Source::float16) {
            if (BlockScaled<S>::has_blocks(operand))
              BlockScaled<S>::stage_scales(operand, dims, block, columns,
                                           head * operand.scales.head_stride, block_scales_);
            Dequantizer<S>::as_float16(copy);
          } else if (core::is_quantized(operand)) {
            Dequantizer<S>::dequantize(copy, operand, block.scales + columns.begin,
                                       head * operand.scales.head_stride);
          } else {
            copy.as_operands();
          }
          rows = staged_rows;
          offset = 0;
        }
        for (const Group* end = group + head_groups_; group < end; ++group) {
          ahead.begin = ahead.end;
          ahead.end = lesser(ahead.end + group_bytes, prefetched_bytes);
          const auto& side = kOfK ? group->k : kOfQv ? group->qv : group->v;
          side.multiply(side, rows, offset, columns, ahead);
        }
      }
    }
  }

  [[gnu::noinline]] void read_transposed(Product product, const Block& block) const {
    const bool of_k = product == Product::qk;
    const core::Operand& operand = of_k ? problem_.k : problem_.v;
    const int64_t stride = of_k ? k_stride_ : v_stride_;
    const int32_t keys = block.keys.size();
    RowAddress by_key[kDecodeKeys], staged_rows[kDecodeKeys];
    for (int32_t key = 0; key < keys; ++key)
      by_key[key] = reinterpret_cast<RowAddress>(staged_ + key * stride);
    interleave<S>(reading_, by_key, keys, staged_rows, block.k.columns);
    locate_rows<S>(problem_, tile_.work, operand, block.keys, by_key);
    for (int32_t head = 0; head < tile_.kv_heads; ++head) {
      RowCopy<S>{operand,
                 by_key,
                 keys,
                 of_k ? problem_.qk_dim : problem_.v_dim,
                 staged_,
                 stride,
                 head * operand.head_stride * core::bytes_of(operand.element)}
          .as_operands();
      for (Range left{0, block.k.columns}; !left.empty();) {
        const Range columns = take_block(left, kStepColumns);
        for (int32_t index = head * head_groups_; index < (head + 1) * head_groups_; ++index) {
          const Group& group = groups_[index];
          const auto& side = of_k ? group.k : product == Product::qv ? group.qv : group.v;
          side.multiply(side, staged_rows + columns.begin, 0, columns, {staged_rows, 0, 0, false});
        }
      }
    }
  }

  [[gnu::noinline]] void read_planes(Product product, const Block& block) const {
    const bool of_k = product == Product::qk;
    const core::Operand& operand = of_k ? problem_.k : problem_.v;
    const bool scattered = problem_.lists || problem_.keys.storage == core::Storage::paged;
    for (int32_t index = 0; index < tile_.kv_heads; ++index) {
      const Group* groups = groups_ + index * head_groups_;
      const typename Planes<S>::Head head{
          operand,
          of_k ? problem_.qk_dim : problem_.v_dim,
          of_k ? block.k : block.v,
          index * operand.head_stride * core::bytes_of(operand.element),
          scattered ? 0 : block.keys.size(),
          groups,
          groups + head_groups_};
      of_k ? planes_.multiply_qk(head) : planes_.multiply_pv(head);
    }
  }

  // One step of the online softmax: turns a row's scores into P, and rescales its row sum and its
  // O accumulator to the new row max.
  void softmax(int32_t row, const Block& block) {
    const int32_t columns = block.k.columns;
    Real* scores = scores_ + row * kScoreStride;
    modifiers_.modify_scores(row, block, scores);
    const RowState before = states_[row];
    Vec row_max = before.row_max;
#pragma GCC unroll 4
    for (int64_t column = 0; column < columns; column += S::kLanes)
      row_max = S::max(S::load(scores + column), row_max);
    row_max = S::max_of_lanes(row_max);
    const Vec sum = to_probabilities<S>(scores, columns / S::kLanes, S::kLanes, row_max);
    if constexpr (S::kPairs) {
      for (int64_t column = 0; column < columns; column += S::kLanes)
        S::store_bf16(scores + column / 2, S::load(scores + column));
    }
    const Vec rescale = exp_of<S>(before.row_max - row_max);
    states_[row] = {row_max, S::mul_add(before.row_sum, rescale, sum)};
    rescale_o(row, rescale);
  }

  RAPT_SHARED void rescale_o(int32_t row, Vec factor) const {
    Real* o_accum = o_accum_ + row * v_stride_;
    for (Real* end = o_accum + v_vectors_ * S::kLanes; o_accum < end; o_accum += S::kLanes)
      S::store(o_accum, S::load(o_accum) * factor);
  }

  const Tile<S>& tile_;
  const core::Problem& problem_;
  int32_t k_vectors_;
  int32_t v_vectors_;
  int64_t k_stride_;
  int64_t v_stride_;
  int32_t qv_vectors_;
  int64_t qv_stride_;
  int32_t block_keys_;
  Source qv_source_;  // of V, for the scores
  Source k_source_;
  Source v_source_;
  bool in_planes_;  // either of them
  Reading reading_;
  Planes<S> planes_;
  DecodeModifiers<S> modifiers_;
  Block* blocks_;  // the current one and the next
  Real* queries_;
  Real* o_accum_;
  Real* scores_;  // [row][column]
  Real* qv_queries_;
  Real* qv_scores_;
  RowState* states_;
  Group* groups_;
  int32_t head_groups_ = 0;  // for each KV head
  Real* block_scales_;
  Real* staged_;  // for rows that cannot be read in place
};

}  // namespace rapt::cpu
