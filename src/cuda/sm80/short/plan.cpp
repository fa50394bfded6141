#include "cuda/sm80/short/plan.hpp"

#include <cmath>
#include <cstdlib>

#include "cuda/runtime/quantized_out.hpp"
#include "cuda/runtime/tensor_cores.hpp"

namespace rapt::cuda::shorts {
namespace {

using core::ceil_div;
using core::clamp;
using core::greater;
using core::lesser;
using core::round_up;
using core::Support;

// token_of_row is exact below this, with the most heads.
constexpr int kMostRowsInTile = 65536 / kMostHeadsInTile - kMostWarps * kWarpRows;
constexpr int kMostPassesInItem = 16;
constexpr HeadSizeLimit kUpTo128{128, "it needs head sizes that are multiples of 8, up to 128"};

// Whether the rows of any work tile lie within 2^30 pieces of its first.
bool has_near_rows(const core::Problem& problem, const core::View& view, int piece_bytes) {
  const double span = std::abs(static_cast<double>(view.token_stride)) *
                          lesser<double>(problem.queries.capacity - 1, kMostRowsInTile) +
                      std::abs(static_cast<double>(view.head_stride)) * (problem.group() - 1);
  return span < 0x1p29 * piece_bytes;
}

RowSteps row_steps(const core::View& view, int heads, int piece_bytes) {
  const auto pieces = [&](int64_t stride) {
    return static_cast<uint32_t>(stride / (piece_bytes / 2));
  };
  return {pieces(view.head_stride), pieces(view.token_stride) - heads * pieces(view.head_stride),
          2 * view.head_stride * heads};
}

bool has_plain_sums(const core::Problem& problem) {
  const auto is_plain = [](const core::Tokens& side) {
    return side.storage == core::Storage::packed && side.offsets && side.offsets.stride == 1 &&
           !side.offsets.wide && !side.lens;
  };
  return kPrefixSums.serves(problem) && is_plain(problem.queries) && is_plain(problem.keys);
}

Support can_count(const core::Problem& problem) {
  if (problem.num_splits > 1) return Support::cannot("it does not serve num_splits above 1");
  constexpr int64_t kMost = kMostTokens - kMostRowsInTile;
  if (greater<int64_t>(problem.query_capacity(), problem.batch) * problem.q_heads > kMost ||
      problem.keys.capacity > kMost)
    return Support::cannot("it counts rows and tokens in 30 bits");
  if (problem.q_heads == 0) return {};
  if (!has_near_rows(problem, problem.q, piece_bytes_of(problem)) ||
      std::abs(problem.k.token_stride) > kMostTokens ||
      std::abs(problem.v.token_stride) > kMostTokens ||
      std::abs(problem.mask.dim_stride) > INT32_MAX)
    return Support::cannot("it counts the strides of rows in 32 bits");
  return {};
}

// The bytes that a row takes in shared memory.
struct RowBytes {
  int keys;
  int values;
  int query_tiles;  // of a warp

  [[nodiscard]] int of_tile() const { return greater(keys, values); }
};

constexpr int kWideBoxBytes = 128;

RowBytes row_bytes_of(const core::Problem& problem, int dim) {
  const auto bytes = [&](int size) {
    return dim == kWideDim ? greater(round_up(2 * size, kWideBoxBytes), 2 * kWideBoxBytes)
                           : 2 * dim;
  };
  const bool loads_ahead = dim != kWideDim && piece_bytes_of(problem) == kChunkBytes;
  return {bytes(problem.qk_dim), bytes(problem.v_dim), loads_ahead ? 2 : 1};
}

// A CTA's warps and its shared memory.
struct Cta {
  Footprint footprint;
  RowBytes row_bytes;
  int warps;
  int buffer_keys = 0;

  [[nodiscard]] int pass_rows() const { return warps * kWarpRows; }
  [[nodiscard]] int key_bytes() const { return row_bytes.keys + row_bytes.values; }
  [[nodiscard]] int warp_bytes() const {
    return row_bytes.query_tiles * kWarpRows * row_bytes.of_tile();
  }
  [[nodiscard]] int shared_bytes() const {
    return buffer_keys * key_bytes() + warps * warp_bytes();
  }

  [[nodiscard]] int most_by_registers() const {
    constexpr int kRegistersInQuarter = 16384;  // of a multiprocessor
    return greater(kRegistersInQuarter / (32 * footprint.registers) * 4 / warps, 1);
  }

  // The keys that fit when so many share a multiprocessor.
  [[nodiscard]] int room(const core::Device& device, int ctas) const {
    const int bytes = most_shared_bytes(device, ctas) - warps * warp_bytes();
    return bytes / key_bytes() / kKeyStep * kKeyStep;
  }
};

Cta choose_cta(const Shape& shape, const core::Device& device, Footprint footprint,
               RowBytes row_bytes) {
  const int64_t keys = round_up<int64_t>(shape.usual_keys, kKeyStep);
  Cta cta{footprint, row_bytes, kPackedWarps};
  if (!shape.is_packed) {
    cta.warps = static_cast<int>(lesser<int64_t>(ceil_div<int64_t>(shape.rows, kWarpRows), 4));
    // Where the keys would leave room for few CTAs, each has twice the warps.
    const Cta large{footprint, row_bytes, kMostWarps};
    const bool fills_gpu =
        shape.rows * shape.batch_heads >= int64_t{2} * large.pass_rows() * device.multiprocessors;
    const int64_t idle_rows = round_up<int64_t>(shape.rows, large.pass_rows()) - shape.rows;
    if (keys > cta.room(device, cta.most_by_registers()) && large.most_by_registers() > 1 &&
        fills_gpu && (idle_rows < cta.pass_rows() || shape.rows > 4 * large.pass_rows()))
      cta = large;
    if (shape.has_pieces) {
      // Pieces are slow to load, so all warps help, and keys are loaded once if that can be.
      if (shape.batch_heads <= int64_t{cta.most_by_registers()} * device.multiprocessors / 2)
        cta.warps = greater(cta.warps, 4);
      if (shape.rows > cta.pass_rows() && keys > cta.room(device, cta.most_by_registers()) &&
          large.room(device, 1) >= 64)
        cta = large;
    }
    cta.warps = round_up(cta.warps, footprint.team_warps);
  }
  int most = cta.most_by_registers();
  if (footprint.dim == kWideDim && !shape.is_packed && shape.rows <= cta.pass_rows() &&
      shape.keys > cta.room(device, most)) {
    // Few large CTAs stream their keys, so a last wave that is not full would leave memory idle.
    const auto each =
        ceil_div<int64_t>(greater<int64_t>(shape.batch_heads, 1), device.multiprocessors);
    most = static_cast<int>(ceil_div(each, ceil_div<int64_t>(each, most)));
  }
  const int free_keys = cta.room(device, most);
  const bool reuses_keys = shape.rows > cta.pass_rows();
  const int affordable = reuses_keys ? cta.room(device, greater(most * 3 / 4, lesser(most, 2))) : 0;
  int64_t buffer_keys = free_keys;
  if (2 * keys <= free_keys)
    buffer_keys = 2 * keys;
  else if (shape.is_packed && shape.keys <= free_keys * 3 / 4)
    buffer_keys = free_keys;
  else if (keys <= greater(free_keys, affordable))
    buffer_keys = keys;
  else if (shape.has_ragged_keys)
    buffer_keys = greater(free_keys, affordable);
  // Two stages of the longest step, if the keys stream.
  if (shape.most_keys > buffer_keys)
    buffer_keys = greater<int64_t>(buffer_keys, shape.is_packed && footprint.dim <= 64 ? 128 : 64);
  buffer_keys = lesser(buffer_keys, 2 * round_up<int64_t>(shape.most_keys, kKeyStep));
  cta.buffer_keys = static_cast<int>(lesser<int64_t>(buffer_keys, cta.room(device, 1)));
  return cta;
}

// What an item holds.
struct Item {
  int passes = 1;  // for each head group
  int head_groups = 1;
};

// Large items spare the start of each, and small ones fill the last wave of CTAs.
Item choose_item(const Shape& shape, const Cta& cta, int most_head_groups, int resident) {
  const auto passes = static_cast<float>(ceil_div<int64_t>(shape.rows, cta.pass_rows()));
  const auto head_groups = static_cast<float>(shape.head_groups);
  const float sequences = static_cast<float>(shape.batch_heads) / head_groups;
  if (passes * head_groups * sequences <= static_cast<float>(resident)) return {};

  // Times, in what a pass takes for each key.
  const auto keys = static_cast<float>(shape.keys);
  const bool streams = shape.keys > cta.buffer_keys && !shape.has_ragged_keys;
  const float pass_time = 60 + keys;
  const float load_time = streams                                   ? 0
                          : 2 * shape.usual_keys <= cta.buffer_keys ? keys / 8
                                                                    : keys / 2;
  const float start_time = shape.is_packed || shape.has_padding_mask ? 200 : 70;

  Item best;
  float least = INFINITY;
  const int most_passes = lesser(kMostRowsInTile / cta.pass_rows(),
                                 static_cast<int>(lesser<float>(passes, kMostPassesInItem)));
  for (Item item; item.passes <= most_passes; ++item.passes) {
    const float tiles = std::ceil(passes / static_cast<float>(item.passes));
    if (shape.is_packed && tiles > 1 && item.passes < most_passes && passes <= 2) continue;
    for (item.head_groups = 1; item.head_groups <= most_head_groups &&
                               item.head_groups * item.passes <= kMostPassesInItem;
         ++item.head_groups) {
      const auto run = static_cast<float>(item.head_groups);
      float waves = tiles * std::ceil(head_groups / run) * sequences / static_cast<float>(resident);
      // A last wave that is not full runs faster. Ragged items have no waves, but a long tail.
      const float whole = std::ceil(waves);
      waves = shape.is_packed || shape.has_ragged_keys
                  ? waves + 1.5F
                  : whole - (whole > 1 ? 0.45F : 0.2F) * (whole - waves);
      const float time =
          waves * (start_time + run * (load_time + static_cast<float>(item.passes) * pass_time));
      if (time < least) least = time, best = item;
    }
  }
  return best;
}

}  // namespace

Shape shape_of(const core::Problem& problem) {
  const auto is_packed = [](const core::Tokens& side) {
    return side.storage == core::Storage::packed;
  };
  const auto mean = [&](const core::Tokens& side) {
    const int64_t sequences = is_packed(side) ? greater(problem.batch, 1) : 1;
    return greater<int64_t>(ceil_div(side.capacity, sequences), 1);
  };
  Shape shape;
  shape.is_packed = is_packed(problem.queries);
  if (problem.q_heads > 0) shape.heads = core::most_heads_in(problem, kMostHeadsInTile);
  shape.has_pieces = piece_bytes_of(problem) != kChunkBytes;
  shape.head_groups = problem.q_heads / shape.heads;
  shape.batch_heads = int64_t{problem.batch} * shape.head_groups;
  shape.rows = mean(problem.queries) * shape.heads;
  shape.keys = mean(problem.keys);
  shape.most_keys = greater<int64_t>(problem.keys.capacity, 1);
  shape.usual_keys = lesser(2 * shape.keys, shape.most_keys);
  shape.has_padding_mask = problem.mask &&
                           (problem.mask.token_stride == 0 || problem.queries.capacity == 1) &&
                           (problem.mask.head_stride == 0 || shape.heads == 1);
  shape.has_ragged_keys =
      is_packed(problem.keys) || problem.keys.lens || problem.kv_starts || shape.has_padding_mask;
  return shape;
}

bool stages_out(const core::Problem& problem, int piece_bytes) {
  return core::kNormalizeOnly.serves(problem) && problem.out.element == problem.q.element &&
         has_aligned_rows(problem.out, piece_bytes) &&
         has_near_rows(problem, problem.out, piece_bytes);
}

int piece_bytes_of(const core::Problem& problem) {
  const auto fits = [&](int bytes) {
    const auto has = [&](const core::View& view) { return has_aligned_rows(view, bytes); };
    return (problem.qk_dim | problem.v_dim) % (bytes / 2) == 0 && has(problem.q) &&
           (problem.keys.capacity == 0 || (has(problem.k) && has(problem.v)));
  };
  if (fits(kChunkBytes)) return kChunkBytes;
  return fits(4) && has_aligned_rows(problem.out, 4) ? 4 : 2;
}

Support can_read_chunks(const core::Problem& problem, const core::Device& device) {
  if (const Support support = can_write_out(problem, device); !support) return support;
  if (const Support support = can_count(problem); !support) return support;
  return tensor_cores_can_implement(problem, kUpTo128);
}

Support can_read_any_rows(const core::Problem& problem, const core::Device& device) {
  if (core::is_quantized(problem.out)) return can_read_chunks(problem, device);
  if (const Support support = can_count(problem); !support) return support;
  for (const int32_t dim : {problem.qk_dim, problem.v_dim})
    if (dim < 1 || dim > kWideDim) return Support::cannot("it needs head sizes from 1 to 256");
  if (problem.query_capacity() == 0 || problem.q_heads == 0) return {};
  const auto has_rows = [](const core::View& view) { return has_aligned_rows(view, 2); };
  if (!has_rows(problem.q) ||
      (problem.keys.capacity > 0 && !(has_rows(problem.k) && has_rows(problem.v))))
    return Support::cannot("it needs contiguous rows of q, k and v");
  return {};
}

Plan make_plan(const core::Problem& problem, const core::Device& device, Footprint footprint) {
  const Shape shape = shape_of(problem);
  const Cta cta = choose_cta(shape, device, footprint, row_bytes_of(problem, footprint.dim));
  const int resident = resident_ctas(device, cta.shared_bytes(), cta.most_by_registers());
  // A run of head groups steps through KV heads, and has one row of a padding mask.
  const bool has_runs = shape.head_groups == problem.kv_heads &&
                        !(shape.has_padding_mask && problem.mask.head_stride != 0);
  const Item item = choose_item(shape, cta, has_runs ? shape.head_groups : 1, resident);
  int tokens = greater(item.passes * cta.pass_rows() / shape.heads, 1);
  int whole_tokens = tokens;
  // Where few sequences are long, their tiles are small, and they fill the end of the call.
  const bool mostly_long = shape.rows > 4 * cta.pass_rows();
  if (shape.is_packed && !mostly_long) {
    const bool fills_gpu = shape.batch_heads > resident;
    const int whole_rows = (fills_gpu ? 2 : 1) * item.passes * cta.pass_rows();
    whole_tokens = greater(lesser(whole_rows, kMostRowsInTile) / shape.heads, 1);
    tokens = greater(cta.pass_rows() / shape.heads, 1);
  }

  Plan plan;
  Arguments& arguments = plan.arguments;
  arguments.job = PreparedJob(problem, {shape.heads, tokens, 64, shape.head_groups}, nullptr).job;
  arguments.equal_lengths = core::kEqualLengths.serves(problem);
  if (arguments.equal_lengths) arguments.sequence = core::find_sequence(problem, 0, {});
  arguments.one_mask_row = shape.has_padding_mask && is_usual_mask(arguments.job);
  const int piece_bytes = arguments.piece_bytes = piece_bytes_of(problem);
  arguments.stages_out = stages_out(problem, piece_bytes);
  arguments.key_boxes = cta.row_bytes.keys / kWideBoxBytes;
  arguments.value_boxes = cta.row_bytes.values / kWideBoxBytes;
  arguments.plain_sums = has_plain_sums(problem);
  arguments.q_steps = row_steps(problem.q, shape.heads, piece_bytes);
  arguments.out_steps = row_steps(problem.out, shape.heads, piece_bytes);
  arguments.buffer_keys = cta.buffer_keys;
  const int half = cta.buffer_keys / 2;
  arguments.stage_keys = half >= 64 ? half / 64 * 64 : half >= 32 ? 32 : kKeyStep;

  const auto runs_of = [&](uint32_t most) {
    const auto count = ceil_div<uint32_t>(shape.head_groups, most);
    return Runs{ceil_div<uint32_t>(shape.head_groups, count), count};
  };
  arguments.runs = runs_of(item.head_groups);
  arguments.long_runs = runs_of(mostly_long ? item.head_groups : 1);
  if (!shape.is_packed) arguments.query_tiles = ceil_div<int64_t>(problem.queries.capacity, tokens);
  arguments.items = arguments.query_tiles * arguments.runs.count * problem.batch;
  // A CTA reads all the lengths before its own, so in a large batch it takes several items.
  constexpr int kLengthsForItem = 512;
  if (shape.is_packed || problem.keys.storage == core::Storage::packed)
    arguments.items_in_cta = clamp<int64_t>(arguments.items / (3 * resident), 1,
                                            ceil_div(problem.batch, kLengthsForItem));
  const uint32_t item_ctas = ceil_div(arguments.items, arguments.items_in_cta);
  if (shape.is_packed) {
    arguments.most_whole_queries = whole_tokens;
    const int64_t tiles =
        ceil_div<int64_t>(problem.queries.capacity, tokens) * arguments.long_runs.count;
    arguments.long_ctas = lesser<int64_t>(tiles, int64_t{mostly_long ? 4 : 1} * resident);
    arguments.first_long_cta = mostly_long ? 0 : item_ctas;
    if (problem.fills_unowned_rows())
      arguments.fill_ctas = lesser<uint32_t>(arguments.long_ctas, device.multiprocessors);
  }
  plan.grid = {int64_t{item_ctas} + arguments.long_ctas, 32 * cta.warps, cta.shared_bytes()};
  return plan;
}

}  // namespace rapt::cuda::shorts
