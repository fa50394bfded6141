// A tile of many rows: each block of K and V is staged once, and then serves every panel.
#pragma once

#include "cpu/tile/panel.hpp"

namespace rapt::cpu {

template <class S>
class Prefill {
  using Real = typename S::Real;
  using Vec = typename S::Vec;
  static constexpr int32_t kPanelRows = kPanelVectors * S::kLanes;
  static constexpr int32_t kOverrun = greater(S::kLanes, kMostBroadcasts);

 public:
  static constexpr int32_t kSegmentKeys = 1 << 16;

  Prefill(const Tile<S>& tile, Arena& arena)
      : tile_(tile),
        problem_(tile.problem),
        vectors_(ceil_div(tile.rows, S::kLanes)),
        panel_count_(ceil_div(vectors_, kPanelVectors)),
        depth_(round_up(ceil_div(problem_.qk_dim, S::kPerLane), S::kLanes)),
        dims_(round_up(problem_.v_dim, kOverrun)),
        k_stride_(row_stride<Real>(depth_)) {
    const int64_t rows = round_up(tile.job.tile_rows, S::kLanes);
    block_.ahead = &ahead_;
    block_.v_stride = row_stride<Real>(dims_);
    staged_k_ = arena.take<Real>((kTileKeys + kOverrun) * k_stride_);
    staged_q_ = arena.take<Real>(S::kLanes * k_stride_);
    block_.v = arena.take<Real>((kTileKeys / S::kPerLane + 1) * block_.v_stride);
    all_ = {{},
            arena.take<Real>(rows * depth_),
            arena.take<Real>(rows * dims_),
            arena.take<Real>(rows),
            arena.take<Real>(rows)};
    scores_ = arena.take<Real>((kTileKeys + 2 * kOverrun) * kPanelRows);
    biases_ = arena.take<Real>(problem_.mask ? kTileKeys * kPanelRows : 0);
    panels_ = arena.take<PanelState<S>>(rows / S::kLanes);
    live_ = arena.take<LiveKeys>(rows / S::kLanes);
  }

  void attend(Range keys) {
    for (int32_t panel = 0; panel < panel_count_; ++panel) start(panel);
    while (!keys.empty()) {
      const Range block = take_block(keys, kTileKeys);
      attend_block(block, keys);
    }
    for (int32_t panel = 0; panel < panel_count_; ++panel) finish(panels_[panel]);
  }

 private:
  static int32_t width_of(const PanelState<S>& panel) {
    return round_up(panel.rows.size(), S::kLanes);
  }

  void start(int32_t index) {
    const Range vectors = core::part_of({0, vectors_}, index, panel_count_);
    const int32_t first = vectors.begin * S::kLanes;
    const PanelState<S>& panel =
        panels_[index] = {{first, lesser(vectors.end * S::kLanes, tile_.rows)},
                          all_.queries + int64_t{first} * depth_,
                          all_.values + int64_t{first} * dims_,
                          all_.top + first,
                          all_.sum + first};
    const int64_t width = width_of(panel);
    fill<S>(panel.values, width * dims_, 0);
    fill<S>(panel.top, width, S::kLowest);
    fill<S>(panel.sum, width, 0);
  }

  // Put off until the panel's first product, so that earlier panels can prefetch its rows.
  [[gnu::noinline]] void load_queries(const PanelState<S>& panel) const {
    const int64_t width = width_of(panel);
    for (int32_t row = 0; row < width; row += S::kLanes) {
      const int32_t count = lesser(S::kLanes, panel.rows.size() - row);
      tile_.stage_queries(panel.rows.begin + row, count, staged_q_, k_stride_);
      fill<S>(staged_q_ + count * k_stride_, (S::kLanes - count) * k_stride_, 0);
      transpose_all(staged_q_, k_stride_, S::kLanes, panel.queries + row, width, S::kLanes * width,
                    depth_);
    }
  }

  // Queries not yet loaded; then the next block unless the mask hides it, or else the outputs.
  void look_ahead(Range later_keys) {
    ahead_.clear();
    for (int32_t row = loaded_panels_ + 1 < panel_count_ ? panels_[loaded_panels_ + 1].rows.begin
                                                         : tile_.rows;
         row < tile_.rows; ++row)
      *ahead_.add(problem_.q, problem_.qk_dim, 1) = tile_.query_row(row);
    if (later_keys.empty() && tile_.work.parts == 1) {
      for (int32_t row = 0; row < tile_.rows; ++row)
        *ahead_.add(problem_.out, problem_.v_dim, 1) = tile_.out_row(row);
    }
    const Range next = tile_.live_keys({0, tile_.rows}, take_block(later_keys, kTileKeys)).keys;
    locate_rows<S>(problem_, tile_.work, problem_.k, next,
                   ahead_.add(problem_.k, problem_.qk_dim, next.size()));
    locate_rows<S>(problem_, tile_.work, problem_.v, next,
                   ahead_.add(problem_.v, problem_.v_dim, next.size()));
    ahead_.spread_over(panel_count_ * (block_.keys.size() + problem_.v_dim) /
                       Panel<S, kPanelVectors>::kBroadcasts);
  }

  void attend_block(Range keys, Range later_keys) {
    block_.keys = {};
    for (int32_t panel = 0; panel < panel_count_; ++panel) {
      live_[panel] = tile_.live_keys(panels_[panel].rows, keys);
      block_.keys = hull(block_.keys, live_[panel].keys);
    }
    if (block_.keys.empty()) return;
    look_ahead(later_keys);

    stage_keys();
    stage_values();
    for (int32_t panel = 0; panel < panel_count_; ++panel) {
      if (panel == loaded_panels_) load_queries(panels_[loaded_panels_++]);
      const LiveKeys live = live_[panel];
      if (live.keys.empty()) continue;
      with_constant<kPanelVectors>(width_of(panels_[panel]) / S::kLanes, [&](auto vectors) {
        Panel<S, vectors>(tile_, panels_[panel], block_, live.keys, scores_, biases_)
            .attend(live.masked);
      });
    }
  }

  // Adjacent rows that need no widening are read in place, if the products' overrun is valid too.
  void stage_keys() {
    const core::Operand& k = problem_.k;
    RowAddress rows[kTileKeys];
    locate_rows<S>(problem_, tile_.work, k, block_.keys, rows);
    if (k.element == S::kElement && k.dim_stride == 1 && k.token_stride == problem_.qk_dim &&
        problem_.keys.storage != core::Storage::paged &&
        tile_.work.sequence.keys.end - block_.keys.end >= kMostBroadcasts) {
      block_.k = reinterpret_cast<const Real*>(rows[0]);
      block_.k_stride = k.token_stride;
      return;
    }
    const RowCopy<S> copy{k, rows, block_.keys.size(), problem_.qk_dim, staged_k_, k_stride_};
    core::is_quantized(k) ? dequantize(copy, k) : copy.as_operands();
    block_.k = staged_k_;
    block_.k_stride = k_stride_;
  }

  void stage_values() const {
    const core::Operand& v = problem_.v;
    RowAddress rows[kTileKeys];
    locate_rows<S>(problem_, tile_.work, v, block_.keys, rows);
    const RowCopy<S> copy{v, rows, block_.keys.size(), problem_.v_dim, block_.v, block_.v_stride};
    core::is_quantized(v) ? dequantize(copy, v) : copy.as_operands_across_rows();
  }

  [[gnu::noinline]] void dequantize(const RowCopy<S>& copy, const core::Operand& operand) const {
    int64_t scales[kTileKeys];
    locate_scales<S>(problem_, tile_.work, operand, block_.keys, scales);
    Dequantizer<S>::widen(copy, operand, scales);
  }

  void finish(const PanelState<S>& panel) const {
    const int64_t width = width_of(panel);
    for (int32_t first = 0; first < width; first += S::kLanes) {
      transpose_all(panel.values + first, width, S::kLanes * width, block_.v, block_.v_stride,
                    S::kLanes, dims_);
      for (int32_t row = first; row < lesser(first + S::kLanes, panel.rows.size()); ++row)
        tile_.deliver(panel.rows.begin + row, {panel.top[row], panel.sum[row]},
                      block_.v + (row - first) * block_.v_stride);
    }
  }

  // Transposes a strip of squares, `length` elements long. Strides part a square's rows, and steps
  // part the squares.
  [[gnu::noinline]] static void transpose_all(const Real* from, int64_t from_stride,
                                              int64_t from_step, Real* to, int64_t to_stride,
                                              int64_t to_step, int32_t length) {
    for (int32_t done = 0; done < length; done += S::kLanes, from += from_step, to += to_step)
      transpose<S>([=](int row) RAPT_INLINE_LAMBDA { return S::load(from + row * from_stride); },
                   [=](int row, Vec value)
                       RAPT_INLINE_LAMBDA { S::store(to + row * to_stride, value); });
  }

  const Tile<S>& tile_;
  const core::Problem& problem_;
  int32_t vectors_;
  int32_t panel_count_;
  int32_t depth_;  // lanes in a row of q or k, padded
  int32_t dims_;   // of v, padded
  int64_t k_stride_;
  Real* staged_k_;
  Real* staged_q_;
  int32_t loaded_panels_ = 0;  // those whose queries are in place
  StagedBlock<S> block_{};
  RowsAhead ahead_;
  PanelState<S> all_{};
  Real* scores_;
  Real* biases_;
  PanelState<S>* panels_;
  LiveKeys* live_;
};

}  // namespace rapt::cpu
