// How a call is put to cuDNN, from its shapes alone: its batching, and the keys of its plans.
#pragma once

#include <bit>
#include <optional>

#include "core/formats/scales.hpp"
#include "core/kernel.hpp"
#include "cuda/cudnn/pieces.hpp"

namespace rapt::cuda::cudnn {

inline constexpr int64_t kMostTokens = 1 << 30;

// The data-centre Blackwell chips, whose full speed needs instructions that cuDNN uses.
inline bool is_sm100(const core::Device& device) { return device.architecture / 10 == 10; }

inline bool is_mxfp8(const core::Problem& problem) {
  return problem.q.scaling == core::Scaling::blocks_of_dims &&
         problem.k.scaling == core::Scaling::blocks_of_dims &&
         problem.v.scaling == core::Scaling::blocks_of_tokens;
}

inline bool has_lengths(const core::Problem& problem) {
  return problem.queries.lens || problem.keys.lens || problem.kv_starts ||
         problem.queries.storage != core::Storage::dense ||
         problem.keys.storage != core::Storage::dense;
}

// A server's step, which may hold decodes beside its chunks.
inline bool is_step(const core::Problem& problem) {
  return problem.queries.storage == core::Storage::packed &&
         problem.keys.storage != core::Storage::packed && problem.batch > 1;
}

// The most queries that a sequence has, unless others are empty.
inline int64_t longest_likely(const core::Problem& problem) {
  const bool packed = problem.queries.storage == core::Storage::packed;
  return core::greater<int64_t>(problem.queries.capacity - (packed ? problem.batch - 1 : 0), 1);
}

// An axis of extent 1 may have any stride. It gets the one that it has in a compact tensor.
inline Axes axes_of(const core::View& view, int64_t batch, int64_t heads, int64_t tokens,
                    int64_t dim) {
  int64_t token = view.token_stride;
  if (tokens == 1) token = heads > 1 ? heads * view.head_stride : dim;
  const int64_t head = heads > 1 ? view.head_stride : tokens * token;
  const int64_t outer = batch > 1 ? view.outer_stride : core::greater(heads * head, tokens * token);
  return {{batch, heads, tokens, dim}, {outer, head, token, view.dim_stride}};
}

// Those of q, k, v and out.
inline std::array<Axes, 4> stored_axes(const core::Problem& problem) {
  const auto axes = [&](const core::View& view, const core::Tokens& side, int64_t heads,
                        int64_t dim) {
    if (side.storage == core::Storage::paged)
      return axes_of(view, problem.pages.pool_pages, heads, problem.pages.page_size, dim);
    return axes_of(view, side.storage == core::Storage::packed ? 1 : problem.batch, heads,
                   side.capacity, dim);
  };
  return {axes(problem.q, problem.queries, problem.q_heads, problem.qk_dim),
          axes(problem.k, problem.keys, problem.kv_heads, problem.qk_dim),
          axes(problem.v, problem.keys, problem.kv_heads, problem.v_dim),
          axes(problem.out, problem.queries, problem.q_heads, problem.v_dim)};
}

// The strides of such a tensor do not change with its number of tokens.
inline bool is_token_major(const Axes& axes) {
  return axes.extents[1] == 1 || axes.strides[2] >= axes.extents[1] * axes.strides[1];
}

// Whether the next call is likely to have k's and v's strides. A cache keeps its capacity.
inline bool has_lasting_key_strides(const core::Problem& problem) {
  const auto [q, k, v, out] = stored_axes(problem);
  return problem.keys.storage == core::Storage::paged || (is_token_major(k) && is_token_major(v)) ||
         (problem.keys.lens && problem.queries.capacity < problem.keys.capacity);
}

// The problem's own band, drawn from each piece's last query and key. A side that reaches past
// every key is left open. The GPU leaves over any sequence for which that is not so.
inline Band find_band(const core::Problem& problem) {
  const auto side = [](int64_t reach, int64_t most) {
    return reach < core::lesser(most, kMostTokens) ? static_cast<int32_t>(reach) : Band::kOpen;
  };
  const bool from_end = problem.bottom_right;
  const int32_t left = side(problem.left, from_end ? problem.keys.capacity : kMostTokens);
  const int32_t right = side(problem.right, from_end ? problem.queries.capacity : kMostTokens);
  if (left == Band::kOpen && right == Band::kOpen) return {};
  return {Diagonal::bottom_right, left, right};
}

// The band that serves uncut sequences of a dense batch, if cuDNN has one.
inline std::optional<Band> find_uncut_band(const core::Problem& problem) {
  const int64_t queries = problem.queries.capacity;
  const int64_t keys = problem.keys.capacity;
  if (problem.queries.storage != core::Storage::dense || problem.kv_starts ||
      (problem.keys.storage != core::Storage::dense && queries > 1))
    return std::nullopt;
  Band band = find_band(problem);
  const bool open = problem.left == core::kOpenWindow && problem.right == core::kOpenWindow;
  if (open || (band == Band{} && problem.bottom_right)) return Band{};
  if (problem.q_offsets) return std::nullopt;

  const bool from_end =
      problem.bottom_right || (!has_lengths(problem) && problem.q_offset == keys - queries);
  if (from_end && band.left >= keys) band.left = Band::kOpen;
  const bool windowed = band.left != Band::kOpen;
  if (queries == 1) return from_end && !windowed ? std::optional(Band{}) : std::nullopt;
  if (band.right != 0) return std::nullopt;
  if (from_end ? queries > keys : problem.q_offset != 0 || windowed) return std::nullopt;
  // The two diagonals of a square are one, and cuDNN serves the first in more versions.
  if (!from_end || (!has_lengths(problem) && queries == keys)) band.diagonal = Diagonal::top_left;
  return band;
}

// Sizes in a plan's key are rounded up to a power of 2, so that one plan serves many batches.
inline int32_t size_class(int64_t size, int64_t least) {
  return static_cast<int32_t>(
      std::bit_ceil(static_cast<uint64_t>(core::clamp(size, least, kMostTokens))));
}

inline int32_t key_class(const core::Problem& problem) {
  return size_class(problem.keys.capacity, 1 << 16);
}

// Elsewhere than on SM100, cuDNN gives 8-bit inputs only an 8-bit result.
inline core::Element result_element(const core::Problem& problem, const core::Device& device) {
  return core::is_quantized(problem.q) && !is_sm100(device) ? core::Element::e4m3
                                                            : problem.out.element;
}

// cuDNN gives each tile of queries of each head to one CTA, so a short chunk over a long cache
// would leave most of the GPU idle. Splits then make two waves.
inline int32_t split_tiles_for(const core::Problem& problem, const core::Device& device) {
  constexpr int64_t kLeastKeys = 4 * kLeastSplitKeys;
  const Band band = find_band(problem);
  const bool packed = problem.queries.storage == core::Storage::packed;
  const int64_t queries = is_step(problem) ? longest_likely(problem) : problem.queries.capacity;
  const int64_t tiles =
      core::ceil_div<int64_t>(queries, kTileQueries) * (packed ? 1 : problem.batch);
  if (band.left != Band::kOpen || band.right > 0 || problem.queries.capacity == 1 ||
      problem.keys.capacity < queries + kLeastKeys ||
      tiles >= core::ceil_div<int64_t>(device.multiprocessors * 3 / 4, problem.q_heads))
    return 0;
  return core::lesser(2 * device.multiprocessors / problem.q_heads, kMostSplitTiles);
}

// cuDNN sizes its grid by the slots and by the longest piece, and a packed batch does not say how
// long its sequences are. Pieces bound that, and leave few tiles empty.
inline Batching cut_batching(const core::Problem& problem, const core::Device& device) {
  constexpr int32_t kPieceQueries = 512;
  constexpr int32_t kLeastPackedSlots = 64;
  constexpr int32_t kLeastChunk = 32;  // below this, our prefill gains more by grouping heads
  const int64_t queries = problem.queries.capacity;
  const bool packed = problem.queries.storage == core::Storage::packed;
  Batching batching{.band = find_band(problem), .cuts = true};
  const Band& band = batching.band;
  // A query that sees beyond its diagonal needs keys past the corner of any piece but the last.
  if (band.diagonal != Diagonal::none && band.right != 0) {
    const int64_t longest = packed ? core::lesser(queries, 4 * queries / problem.batch) : queries;
    batching.piece_queries = size_class(longest, packed ? kPieceQueries : kLongSequence);
  } else {
    batching.piece_queries =
        packed ? kPieceQueries : core::lesser(size_class(queries, kLongSequence), kPieceQueries);
  }
  if (packed) {
    const int64_t sequences = core::lesser<int64_t>(problem.batch, queries / kLongSequence);
    batching.slots = size_class(queries / batching.piece_queries + sequences, kLeastPackedSlots);
  } else {
    batching.slots =
        size_class(problem.batch * core::ceil_div<int64_t>(queries, batching.piece_queries), 1);
  }
  if (is_step(problem)) batching.least_queries = kLeastChunk;
  batching.split_tiles = split_tiles_for(problem, device);
  if (batching.split_tiles > 0) batching.split_slots = size_class(batching.split_tiles, 1);
  return batching;
}

inline Batching choose_batching(const core::Problem& problem, const core::Device& device) {
  const std::optional<Band> band = find_uncut_band(problem);
  const bool gains_by_cutting =
      problem.queries.capacity > 1 && (split_tiles_for(problem, device) > 0 ||
                                       (has_lengths(problem) && has_lasting_key_strides(problem)));
  Batching batching;
  if (band && (!gains_by_cutting || core::has_quantized_input(problem))) {
    batching = {.band = *band,
                .slots = problem.batch,
                .piece_queries = static_cast<int32_t>(problem.queries.capacity)};
  } else {
    batching = cut_batching(problem, device);
  }
  if (problem.keys.storage == core::Storage::paged) {
    const int64_t keys = batching.cuts ? key_class(problem) : problem.keys.capacity;
    batching.table_pages =
        static_cast<int32_t>(core::ceil_div<int64_t>(keys, core::greater(key_step(problem), 1)));
  }
  return batching;
}

// How a tensor is declared where offsets find the pieces, so that its outer stride is not used.
inline Axes axes_of_pieces(const Axes& stored, int64_t slots, int64_t most_tokens) {
  const auto [outer, heads, capacity, dim] = stored.extents;
  const int64_t tokens = is_token_major(stored) ? most_tokens : capacity;
  const int64_t token = stored.strides[2];
  const int64_t head = heads > 1 ? stored.strides[1] : token;
  return {{slots, heads, tokens, dim},
          {core::greater(tokens * token, heads * head), head, token, 1}};
}

// `told` is the problem as cuDNN reads and writes it: its q and out may lie in the workspace.
inline PlanKey plan_key(const core::Problem& told, const Batching& batching, int32_t device) {
  auto [q, k, v, out] = stored_axes(told);
  if (batching.cuts) {
    for (Axes* axes : {&q, &out})
      *axes = axes_of_pieces(*axes, batching.slots, batching.piece_queries);
    if (batching.table_pages == 0) {
      const bool both = is_token_major(k) && is_token_major(v);
      for (Axes* axes : {&k, &v})
        *axes = axes_of_pieces(*axes, batching.slots, both ? key_class(told) : told.keys.capacity);
    }
  }
  return {.device = device,
          .element = told.q.element,
          .scaling = told.q.scaling,
          .out_element = told.out.element,
          .has_lengths = has_lengths(told) || batching.cuts,
          .has_offsets = batching.cuts,
          .table_pages = batching.table_pages,
          .band = batching.band,
          .scale = static_cast<float>(told.scale),
          .q = q,
          .k = k,
          .v = v,
          .out = out};
}

inline int64_t most_partial_rows(const core::Problem& problem, const Batching& batching) {
  return batching.split_tiles * core::lesser<int64_t>(kTileQueries, problem.queries.capacity);
}

// The batching of the second plan.
inline Batching batching_of_splits(Batching batching) {
  batching.band = {};
  batching.slots = batching.split_slots;
  return batching;
}

}  // namespace rapt::cuda::cudnn
