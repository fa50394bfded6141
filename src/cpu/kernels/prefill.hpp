// The prefill main loop, for a work tile of many query rows. Each KV block is staged (copied to
// scratch in the products' type) at most once, and then serves every panel of rows.
#pragma once

#include "cpu/kernels/transposer.hpp"

namespace rapt::cpu {

template <class S>
class Prefill {
  using Real = typename S::Real;
  static constexpr int32_t kPanelRows = kPanelVectors * S::kLanes;

 public:
  static constexpr int32_t kChunkKeys = 1 << 16;

  Prefill(const Tile<S>& tile, Arena& arena)
      : tile_(tile),
        problem_(tile.problem),
        transposer_(tile, arena),
        vectors_(ceil_div(tile.rows, S::kLanes)),
        panel_count_(ceil_div(vectors_, kPanelVectors)),
        k_in_place_(is_adjacent(problem_.k, problem_.qk_dim) &&
                    problem_.qk_dim % S::kPerLane == 0 && !problem_.has_qv()),
        v_in_k_(finds_v_in_k()),
        v_in_place_(!S::kPairs && !v_in_k_ && is_adjacent(problem_.v, problem_.v_dim) &&
                    problem_.v_dim % kMostBroadcasts == 0) {
    const int64_t rows = round_up(tile.job.tile_rows, S::kLanes);
    block_.k_stride =
        k_in_place_ ? problem_.qk_dim / S::kPerLane : row_stride<Real>(transposer_.depth);
    block_.v_stride = v_in_place_ ? problem_.v_dim : row_stride<Real>(transposer_.dims);
    if (v_in_k_) block_.v_stride = block_.k_stride;
    block_.k_steps = tile.qv.dims > 0 ? transposer_.k_depth + ceil_div(tile.qv.dims, S::kPerLane)
                                      : ceil_div(problem_.qk_dim, S::kPerLane);
    staged_k_ = arena.take<Real>(k_in_place_ ? 0 : kTileKeys * block_.k_stride + kMostBroadcasts);
    staged_v_ = arena.take<Real>(
        v_in_place_ || v_in_k_ ? 0 : (kTileKeys / S::kPerLane + 1) * block_.v_stride);
    listed_ = arena.take<int32_t>(problem_.lists ? 2 * kTileKeys : 0);
    all_ = {{},
            arena.take<Real>(rows * transposer_.depth),
            arena.take<Real>(rows * transposer_.dims),
            arena.take<Real>(rows),
            arena.take<Real>(rows)};
    scores_ = arena.take<Real>((kTileKeys + 2 * greater(S::kLanes, kMostBroadcasts)) * kPanelRows);
    biases_ = arena.take<Real>(problem_.mask ? kTileKeys * kPanelRows : 0);
    panels_ = arena.take<PanelState<S>>(rows / S::kLanes);
    live_ = arena.take<LiveKeys>(rows / S::kLanes);
    current_ = arena.take<KeyRows>(1);
    next_ = arena.take<KeyRows>(1);
  }

  void attend(KeyWalk<S> walk) {
    // Over one block each panel ends before the next starts, so all can use the same cached
    // scratch.
    for (int32_t panel = 0; panel < panel_count_; ++panel)
      start(panel, walk.left.size() <= kTileKeys);
    next_->keys = {};
    Keys keys = walk.take(kTileKeys, listed_);
    int32_t half = 0;  // of `listed_`, where `keys` are
    do {
      half = kTileKeys - half;
      const Keys next = walk.take(kTileKeys, listed_ + (problem_.lists ? half : 0));
      attend_block(keys, next);
      keys = next;
    } while (!keys.empty());
  }

 private:
  struct KeyRows {
    Range keys;
    RowAddress k[kTileKeys];
    RowAddress v[kTileKeys];
  };

  // Whether the rows follow one another, and need no widening.
  [[nodiscard]] bool is_adjacent(const core::Operand& operand, int32_t dims) const {
    return operand.element == (S::kPairs ? Element::bf16 : S::kElement) &&
           operand.dim_stride == 1 && operand.token_stride == dims &&
           problem_.keys.storage != core::Storage::paged && !problem_.lists;
  }

  // Whether the block's rows of K hold those of V, so that a latent cache is staged once. Pairs of
  // V run across rows, and so always need a copy of their own.
  [[nodiscard]] bool finds_v_in_k() const {
    if (S::kPairs) return false;
    if (problem_.has_qv()) return true;
    return tile_.job.v_inside_k &&
           (!k_in_place_ || round_up(problem_.v_dim, kMostBroadcasts) <= problem_.qk_dim);
  }

  void start(int32_t index, bool shares_scratch) {
    const Range vectors = core::part_of({0, vectors_}, index, panel_count_);
    const int32_t first = vectors.begin * S::kLanes;
    const int64_t place = shares_scratch ? 0 : first;
    const PanelState<S>& panel =
        panels_[index] = {{first, lesser(vectors.end * S::kLanes, tile_.rows)},
                          all_.queries + place * transposer_.depth,
                          all_.o_accum + place * transposer_.dims,
                          all_.row_max + first,
                          all_.row_sum + first};
    for (int32_t row = 0; row < panel.width(); row += S::kLanes) {
      S::store(panel.row_max + row, S::splat(S::kLowest));
      S::store(panel.row_sum + row, S::splat(0));
    }
  }

  void attend_block(Keys keys, Keys next) {
    // Find the keys that each panel sees, and stage those that any of them does.
    Range staged;
    for (int32_t panel = 0; panel < panel_count_; ++panel) {
      live_[panel] = tile_.live_keys(panels_[panel].rows, keys);
      staged = hull(staged, live_[panel].keys);
    }
    block_.keys = keys.part(staged);
    const bool is_last = next.empty();
    if (!staged.empty()) stage_block(next);
    // After the last block, a panel is stored at once, while it is still in the first-level cache.
    for (int32_t panel = 0; panel < panel_count_; ++panel) {
      if (!live_[panel].keys.empty()) attend_panel(panel, is_last);
      if (is_last) transposer_.store_results(panels_[panel]);
    }
  }

  void stage_block(Keys next) {
    is_cold_ = overlap(next_->keys, block_.keys).empty();
    locate(block_.keys, *current_);
    if (!tile_.job.is_cached)
      locate(next.part(tile_.live_keys({0, tile_.rows}, next).keys), *next_);
    block_.k = k_in_place_ ? reinterpret_cast<const Real*>(current_->k[0]) : staged_k_;
    block_.v = v_in_place_ ? reinterpret_cast<const Real*>(current_->v[0]) : staged_v_;
    if (!k_in_place_) stage_for_scores(problem_.k, current_->k, problem_.qk_dim, staged_k_);
    const int32_t v_column = problem_.has_qv() ? transposer_.k_depth : 0;
    if (problem_.has_qv())
      stage_for_scores(problem_.v, current_->v, problem_.v_dim, staged_k_ + v_column);
    if (v_in_k_) {
      block_.v = block_.k + v_column;
    } else if (!v_in_place_) {
      const core::Operand& v = problem_.v;
      const RowCopy<S> copy{v,         current_->v,    block_.keys.size(), problem_.v_dim,
                            staged_v_, block_.v_stride};
      core::is_quantized(v) ? dequantize(copy, v) : copy.as_operands_across_rows();
    }
  }

  void stage_for_scores(const core::Operand& operand, const RowAddress* rows, int32_t dims,
                        Real* to) const {
    const RowCopy<S> copy{operand, rows, block_.keys.size(), dims, to, block_.k_stride};
    core::is_quantized(operand) ? dequantize(copy, operand) : copy.as_operands();
  }

  void locate(Keys keys, KeyRows& rows) const {
    rows.keys = {keys.begin, keys.end};
    locate_rows<S>(problem_, tile_.work, problem_.k, keys, rows.k);
    locate_rows<S>(problem_, tile_.work, problem_.v, keys, rows.v);
  }

  [[gnu::noinline]] void dequantize(const RowCopy<S>& copy, const core::Operand& operand) const {
    int64_t scales[kTileKeys];
    locate_scales<S>(problem_, tile_.work, operand, block_.keys, scales);
    Dequantizer<S>::dequantize(copy, operand, scales);
  }

  void attend_panel(int32_t index, bool is_last) {
    PanelState<S>& panel = panels_[index];
    if (!panel.started) transposer_.load_queries(panel);
    PanelPrefetches<S> ahead(tile_.job.reading);
    if (!tile_.job.is_cached) list_prefetches(index, is_last, ahead);
    with_constant<kPanelVectors>(panel.width() / S::kLanes, [&](auto vectors) {
      Panel<S, vectors>(tile_, panel, block_, live_[index].keys, scores_, biases_)
          .attend(live_[index].masked, ahead);
    });
    panel.started = true;
    is_cold_ = false;
  }

  // What the panel needs next, the next panel's queries, and a share of the next block.
  void list_prefetches(int32_t index, bool is_last, PanelPrefetches<S>& ahead) const {
    const Range share = core::part_of({0, next_->keys.size()}, index, panel_count_);
    if (is_cold_ && k_in_place_)
      ahead.first.add(problem_.k, problem_.qk_dim, current_->k,
                      {kMostBroadcasts, block_.keys.size()});
    if (is_cold_ && v_in_place_)
      ahead.first.add(problem_.v, problem_.v_dim, current_->v, {0, block_.keys.size()});
    if (is_last && tile_.work.splits == 1)
      ahead.first.add(problem_.out, problem_.v_dim, tile_.out_rows, panels_[index].rows);
    ahead.first.add(problem_.k, problem_.qk_dim, next_->k, share);
    if (index + 1 < panel_count_ && !panels_[index + 1].started)
      ahead.second.add(problem_.q, problem_.qk_dim, tile_.q.at, panels_[index + 1].rows);
    if (!tile_.job.v_inside_k) ahead.second.add(problem_.v, problem_.v_dim, next_->v, share);
  }

  const Tile<S>& tile_;
  const core::Problem& problem_;
  Transposer<S> transposer_;
  int32_t vectors_;
  int32_t panel_count_;
  bool k_in_place_;
  bool v_in_k_;
  bool v_in_place_;
  bool is_cold_ = false;  // the block was not prefetched, and no panel has read it
  Real* staged_k_;
  Real* staged_v_;
  int32_t* listed_;  // the keys of the current block and of the next
  StagedBlock<S> block_{};
  PanelState<S> all_{};
  Real* scores_;
  Real* biases_;
  PanelState<S>* panels_;
  LiveKeys* live_;
  KeyRows* current_;
  KeyRows* next_;
};

}  // namespace rapt::cpu
