// Which problems the short kernels take unasked. docs/kernels/short.md has the measurements.
#include <cmath>

#include "cuda/runtime/alignment.hpp"
#include "cuda/runtime/quantized_out.hpp"
#include "cuda/runtime/tensor_map.hpp"
#include "cuda/sm80/short/plan.hpp"

namespace rapt::cuda::shorts {
namespace {

using core::Support;

constexpr int kMostKeys = 512;

// A kernel's time on Hopper, in microseconds.
struct Speed {
  float rows;      // of a tile
  float keys;      // of a step
  float per_tile;  // on one multiprocessor
  float per_step;
};

// For head sizes up to 32, 64, 96 and 128. A short kernel's tile is one pass of a warpgroup.
constexpr std::array<Speed, 4> kOwnSpeeds{{{64, 16, 0.30F, 0.069F},
                                           {64, 16, 0.41F, 0.110F},
                                           {64, 16, 0.50F, 0.2F},
                                           {64, 16, 0.64F, 0.238F}}};
constexpr std::array<Speed, 4> kPrefillSpeeds{{{192, 128, 1.7F, 1.12F},
                                               {192, 128, 1.7F, 1.12F},
                                               {192, 96, 1.87F, 1.38F},
                                               {128, 128, 2.46F, 1.09F}}};
constexpr float kOwnLeastTiles = 1.5F;  // a CTA that is alone on a multiprocessor is slower
// What packed lengths add to each: to its whole time, and to a tile's.
constexpr float kOwnPackedFactor = 1.6F;
constexpr float kPrefillPackedTile = 1.95F;
constexpr float kOwnPackedDelay = 1.4F;

int widest_head(const core::Problem& problem) {
  return core::greater(problem.qk_dim, problem.v_dim);
}

int size_of(const core::Problem& problem) {
  return core::clamp((widest_head(problem) - 1) / 32, 0, 3);
}

// One step's tiles are the quicker, unless a full GPU needs two where the prefill needs one.
bool has_too_many_one_step_tiles(const core::Problem& problem, const Shape& shape,
                                 const core::Device& device) {
  const Speed& prefill = kPrefillSpeeds[size_of(problem)];
  return shape.batch_heads > int64_t{3} * device.multiprocessors && shape.rows > kOneStepSize &&
         static_cast<float>(shape.rows) <= prefill.rows &&
         static_cast<float>(shape.keys) <= prefill.keys;
}

bool beats_hopper_prefill(const core::Problem& problem, const Shape& shape,
                          const core::Device& device) {
  const auto rows = static_cast<float>(shape.rows);
  const auto count = [&](float some, float size) {
    return shape.is_packed ? core::greater(some / size + 0.5F, 1.0F) : std::ceil(some / size);
  };
  const auto tiles = [&](const Speed& speed) {
    return static_cast<float>(shape.batch_heads) * count(rows, speed.rows) /
           static_cast<float>(device.multiprocessors);
  };
  const bool is_full = tiles(kOwnSpeeds[0]) > 2;
  const auto tile_time = [&](const Speed& speed) {
    // Under a band, a tile's keys are those of its mean row, and some for its other rows.
    const auto all = static_cast<float>(shape.keys);
    const float queries = rows / static_cast<float>(shape.heads);
    const float tile_queries = core::lesser(speed.rows / static_cast<float>(shape.heads), queries);
    float keys = core::lesser(
        all, static_cast<float>(problem.left) + static_cast<float>(problem.right) + tile_queries);
    // In a GPU that is not full, the longest tile sets the time.
    if (problem.right == 0 && is_full)
      keys = core::lesser(keys, core::greater(all - (queries - tile_queries) / 2, all / 2));
    return speed.per_tile + speed.per_step * count(keys, speed.keys);
  };
  const int size = size_of(problem);
  const Speed& own = kOwnSpeeds[size];
  const Speed& prefill = kPrefillSpeeds[size];
  float own_time = core::greater(tiles(own), kOwnLeastTiles) * tile_time(own);
  if (shape.is_packed) own_time = own_time * kOwnPackedFactor + kOwnPackedDelay;
  return own_time < std::ceil(tiles(prefill)) *
                        (tile_time(prefill) + (shape.is_packed ? kPrefillPackedTile : 0));
}

// Whether a CTA of one or two warps has all of a batch-head's rows, and the GPU is full of those.
bool has_few_rows(const Shape& shape, const core::Device& device) {
  const bool fits = shape.rows <= kWarpRows || (shape.rows <= 2 * kWarpRows && shape.keys <= 64);
  return fits && !shape.is_packed && shape.batch_heads > int64_t{3} * device.multiprocessors;
}

// Against a prefill with score modifiers, or against the one on mma.sync.
int most_keys_for(const core::Problem& problem, const Shape& shape) {
  if (shape.has_padding_mask) return kMostKeys;
  // The prefills are slow to read such a mask, but most often skip some tiles of a boolean one.
  if (problem.mask && !has_aligned_rows(problem.mask, 16))
    return problem.mask.element == core::Element::boolean ? kMostKeys / 2 : kMostKeys;
  constexpr int kMostWideKeys = 96;
  return widest_head(problem) <= 64 || shape.rows <= 64 ? kMostKeys / 2 : kMostWideKeys;
}

// Against repacking. A long sequence among packed ones would load its keys again for each tile.
int most_keys_in_pieces(const Shape& shape) { return shape.is_packed ? 128 : 320; }

// The wide variant's matmuls are slow, so it needs few keys. With few rows it is bound by memory,
// if enough CTAs fit a multiprocessor.
int most_wide_keys(const core::Problem& problem, const Shape& shape, const core::Device& device) {
  if (shape.is_packed) return 64;
  const bool streams_well = problem.qk_dim + problem.v_dim <= 320 && shape.rows <= 2 * kWarpRows &&
                            shape.batch_heads > device.multiprocessors;
  return streams_well ? kMostKeys / 2 : 40;
}

bool beats_prefill(const core::Problem& problem, const Shape& shape, const core::Device& device) {
  if (shape.has_pieces) return shape.keys <= most_keys_in_pieces(shape);
  if (widest_head(problem) > 128) return shape.keys <= most_wide_keys(problem, shape, device);
  return device.architecture == 90 && core::kUnmodifiedScores.serves(problem)
             ? beats_hopper_prefill(problem, shape, device)
             : shape.keys <= most_keys_for(problem, shape);
}

// Decode divides a row's keys between its warps, which pays where the GPU has room for them.
bool is_better_decoded(const core::Problem& problem, const Shape& shape,
                       const core::Device& device) {
  constexpr int kMostDecodeQueries = 16;
  if (shape.rows / shape.heads > kMostDecodeQueries || problem.mask) return false;
  // These have few keys for each query, and perhaps too many queries for decode.
  if (problem.keys.storage == core::Storage::packed &&
      problem.queries.capacity > kMostDecodeQueries)
    return false;
  if (shape.has_pieces && shape.keys <= 128) return false;
  return shape.batch_heads <= int64_t{3} * device.multiprocessors &&
         (shape.rows <= kWarpRows || shape.keys > 128);
}

Support suits_either(const core::Problem& problem, const Shape& shape, const core::Device& device) {
  if (shape.keys > kMostKeys) return Support::cannot("the sequences may have over 512 keys");
  const int64_t queries = shape.rows / shape.heads;
  // It never splits keys, so one such sequence could keep the whole call waiting.
  if (problem.keys.storage == core::Storage::packed && shape.keys > 4 * queries)
    return Support::cannot("a sequence may have few queries over very many keys");
  if (shape.has_pieces && widest_head(problem) > 128 && shape.rows <= kWarpRows && shape.keys > 64)
    return Support::cannot("one warp would be slow to load so many wide, odd rows");
  if (has_few_rows(shape, device)) return {};
  if (is_better_decoded(problem, shape, device))
    return Support::cannot("decode divides so few rows' keys between its warps");
  return beats_prefill(problem, shape, device)
             ? Support{}
             : Support::cannot("the prefill's larger tiles are faster here");
}

}  // namespace

// Its tile takes the same time however little it holds.
bool takes_one_step(const core::Problem& problem) {
  const int64_t keys = problem.keys.capacity;
  if (keys <= kOneStepSize / 2 || keys > kOneStepSize || widest_head(problem) <= kOneStepSize / 2)
    return false;
  const Shape shape = shape_of(problem);
  if (shape.batch_heads == 0 || shape.rows <= (keys > 96 ? 32 : 64)) return false;
  const bool writes_out = core::is_quantized(problem.out)
                              ? has_common_form(problem.out, problem.v_dim)
                              : stages_out(problem, kChunkBytes);
  if (!core::kEqualLengths.serves(problem) || !core::kUnmodifiedScores.serves(problem) ||
      !writes_out)
    return false;
  // TMA reads all the keys, so each must be one that some query sees.
  return has_mappable_strides(problem.q) && has_mappable_strides(problem.out) &&
         keys_in_box(problem, kOneStepSize) > 0 &&
         core::find_sequence(problem, 0, {}).keys.size() == keys;
}

Support suits_warps(const core::Problem& problem, const core::Device& device) {
  return suits_either(problem, shape_of(problem), device);
}

Support suits_warpgroups(const core::Problem& problem, const core::Device& device) {
  const Shape shape = shape_of(problem);
  if (takes_one_step(problem))
    return has_too_many_one_step_tiles(problem, shape, device)
               ? Support::cannot("the prefill needs half as many tiles")
               : Support{};
  if (const Support support = suits_either(problem, shape, device); !support) return support;
  return has_few_rows(shape, device) ? Support::cannot("so few rows would leave most warps idle")
                                     : Support{};
}

}  // namespace rapt::cuda::shorts
