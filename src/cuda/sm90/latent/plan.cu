#include "cuda/sm90/latent/plan.cuh"

namespace rapt::cuda::sm90::latent {
namespace {

using core::ceil_div;
using core::Problem;

// Under batch_invariant the tiles may not follow the lengths.
int32_t queries_to_tile_for(const Problem& problem) {
  return problem.batch_invariant ? 2 * kBoxSize : likely_queries(problem);
}

int64_t tiles_of(const Problem& problem, const core::Tiling& tiling) {
  return int64_t{ceil_div(queries_to_tile_for(problem), tiling.tokens)} * tiling.head_groups;
}

// The tiling with the fewest tiles. Among equals, one that has all of a decode's queries lets its
// head groups read the same keys at the same time.
core::Tiling tiling_for(const Problem& problem, int rows) {
  const int32_t queries = queries_to_tile_for(problem);
  const auto tiles = [&](const core::Tiling& tiling) { return tiles_of(problem, tiling); };
  core::Tiling best = core::make_tiling(problem, rows, kBoxSize);
  for (const int most_heads : {rows, core::greater(rows / queries, 1)}) {
    const core::Tiling other = make_decode_tiling(problem, queries, rows, kBoxSize, most_heads);
    if (tiles(other) < tiles(best) || (tiles(other) == tiles(best) && other.tokens == queries))
      best = other;
  }
  return best;
}

int64_t most_tile_blocks(const Problem& problem, const core::Tiling& tiling) {
  return ceil_div<int64_t>(problem.lists ? tiling.listed_keys : problem.keys.capacity, kBoxSize);
}

// Stream-K gives each cluster other keys, which suits a decode. In a prefill, clusters should read
// the same keys at about the same time. Lists that the host can plan start sooner on its schedule,
// which also evens out their padding.
bool suits_stream_k(const Problem& problem, const core::Tiling& tiling) {
  constexpr int kMostQueries = 16;
  if (problem.lists && core::kEqualLengths.serves(problem)) return false;
  const double most_blocks = static_cast<double>(problem.query_capacity()) * tiling.head_groups *
                             static_cast<double>(most_tile_blocks(problem, tiling) + 4);
  return core::splits_follow_batch(problem) && likely_queries(problem) <= kMostQueries &&
         most_blocks < INT32_MAX;
}

bool fills_boxes(const Problem& problem, int qk_boxes) {
  return !problem.has_qv() && core::has_v_inside_k(problem) && !core::is_quantized(problem.k) &&
         problem.qk_dim == qk_boxes * kBoxSize;
}

// A 16-bit k of one box, beside an e4m3 v of eight with a float32 scale for each two.
bool has_records(const Problem& problem) {
  const core::Operand& v = problem.v;
  return problem.has_qv() && !core::is_quantized(problem.k) && problem.qk_dim == kBoxSize &&
         problem.v_dim == 8 * kBoxSize && v.element == kCommonFp8 &&
         v.scaling == core::Scaling::fp8_blocks && v.block == 2 * kBoxSize &&
         v.scales.element == core::Element::f32 && v.scales.dim_stride == 1;
}

}  // namespace

int scale_boxes_for(const Problem& problem) {
  if (!has_float_scales(problem.q) && !has_float_scales(problem.qv) &&
      !has_float_scales(problem.k) && !has_float_scales(problem.v))
    return 0;
  const core::Operand& v = problem.v;
  const bool is_latent =
      problem.has_qv() ? problem.qk_dim <= kBoxSize : core::has_v_inside_k(problem);
  const bool has_odd_blocks = has_float_scales(v) && v.scaling == core::Scaling::fp8_blocks &&
                              v.block % (2 * kBoxSize) != 0 &&
                              v.block < core::greater(problem.qk_dim, problem.v_dim);
  return is_latent && !has_odd_blocks ? 2 : 1;
}

core::Element matmul_element(const Problem& problem) {
  return core::features_of(problem).has(core::Feature::float16) ? core::Element::f16
                                                                : core::Element::bf16;
}

int cluster_bits_for(const Problem& problem) {
  // Sharing the loads is worth about a sixteenth of the time.
  const int64_t alone = tiles_of(problem, tiling_for(problem, kBoxSize));
  return 2 * tiles_of(problem, tiling_for(problem, 2 * kBoxSize)) <= alone + alone / 16 ? 1 : 0;
}

Plan::Plan(const Problem& problem, const core::Device& device, void* workspace, int clusters)
    : prepared(problem, tiling_for(problem, kBoxSize << cluster_bits_for(problem)), workspace),
      clusters_(clusters) {
  Job& job = prepared.job;
  job.aligned_mask &= problem.mask.element == core::Element::boolean ||
                      problem.mask.element == matmul_element(problem);
  if (suits_stream_k(problem, job.tiling)) {
    use_stream_k();
    return;
  }
  prepared.schedule(device, clusters);
  prepared.reserve_counters(1);
  clusters_ = core::lesser(prepared.most_work_tiles(), clusters_);
}

void Plan::use_stream_k() {
  const Problem& problem = prepared.job.problem;
  const core::Tiling& tiling = prepared.job.tiling;
  const uint32_t bits = member_bits_for(tiling, clusters_);
  const int64_t tiles = int64_t{problem.batch} * ceil_div(likely_queries(problem), tiling.tokens) *
                        (tiling.head_groups >> bits);
  const int64_t most_blocks = tiles * (most_tile_blocks(problem, tiling) + 1);
  groups_ = {.count = static_cast<uint32_t>(core::lesser(clusters_ >> bits, most_blocks)),
             .member_bits = bits,
             .output_tiles = static_cast<uint32_t>(tiles)};
  clusters_ = groups_.workers();
  if (core::kEqualLengths.serves(problem)) {
    const KvBlocks each = Cursor::blocks_of(core::find_sequence(problem, 0, {}), tiling, groups_);
    Cursor cursor;
    cursor.start(each.count * problem.batch, groups_, 0);
    if (cursor.blocks_per_group % each.per_tile == 0) return;
  }
  prepared.reserve_partials(partial_slots(tiling, groups_));
  fixup_list_ = prepared.arena.take<WorkRange>(2 * clusters_);
}

Arguments Plan::arguments(const Sizes& sizes) const {
  const Job& job = prepared.job;
  const Problem& problem = job.problem;
  Arguments arguments{.job = job,
                      .layout = lay_out_boxes(problem, sizes.qk_boxes, sizes.v_boxes),
                      .cluster_bits = cluster_bits_for(problem),
                      .groups = groups_,
                      .fixup_list = fixup_list_};
  arguments.defers = sizes.deferred_boxes > 0 && sizes.deferred_boxes + arguments.layout.key_boxes +
                                                         sizes.v_boxes + sizes.qk_boxes <=
                                                     sizes.stages;
  arguments.is_usual_cache =
      scale_boxes_for(problem) > 0 ? has_records(problem) : fills_boxes(problem, sizes.qk_boxes);
  arguments.scales_queries = has_float_scales(problem.q) || has_float_scales(problem.qv);
  arguments.reads_once = groups_.count > 0;
  if (job.scattered || scale_boxes_for(problem) > 0 || core::is_quantized(problem.k) ||
      core::is_quantized(problem.v))
    return arguments;
  arguments.box_keys = keys_in_box(problem, kBoxSize);
  if (arguments.box_keys == 0) return arguments;
  const auto map_of = [&](const Source& source) {
    return make_key_map(problem, problem.*source.operand, source.dim, arguments.box_keys);
  };
  arguments.maps[0] = map_of(arguments.layout.keys.of_key_boxes);
  arguments.maps[1] = map_of(arguments.layout.keys.of_value_boxes);
  return arguments;
}

}  // namespace rapt::cuda::sm90::latent
