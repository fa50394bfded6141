// Attention over keys that make one step: TMA, wgmma, and a softmax that rescales nothing.
#include "cuda/collective/quantized_epilogue.cuh"
#include "cuda/collective/shared_tile.cuh"
#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/bulk_store.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/runtime/launch.hpp"
#include "cuda/runtime/tensor_cores.hpp"
#include "cuda/runtime/tensor_map.hpp"
#include "cuda/sm80/short/plan.hpp"
#include "cuda/sm90/short/one_step.hpp"

namespace rapt::cuda::shorts {
namespace {

constexpr int kSize = kOneStepSize;
constexpr int kThreads = 256;
constexpr int kCtasInMultiprocessor = 2;

using Tile = SharedTile<kSize, kSize>;
using Descriptor = ptx::Descriptor<Tile::kSpan>;

struct OneStep {
  CUtensorMap q, k, v, out;
  uint32_t tiles;
  uint32_t query_tiles;
  uint32_t group;
  bool has_edges;           // whether some row does not see all of a step's keys
  core::Sequence sequence;  // each of them
  Job job;
};

struct Landed {
  ptx::Barrier keys;  // with the queries
  ptx::Barrier values;
};

// Neighbouring tiles have the same keys, or those of the next head.
RAPT_DEVICE core::WorkTile find_tile(const OneStep& call, uint32_t index) {
  const core::Tiling& tiling = call.job.tiling;
  const uint32_t batch_head = index / call.query_tiles;
  const uint32_t sequence = batch_head / tiling.head_groups;
  const int32_t query = (index - batch_head * call.query_tiles) * tiling.tokens;
  core::WorkTile work{call.sequence, {query, min(query + tiling.tokens, call.sequence.rows)}};
  work.sequence.index = sequence;
  work.first_head = (batch_head - sequence * tiling.head_groups) * tiling.heads;
  work.kv_head = work.first_head / call.group;
  return work;
}

RAPT_DEVICE void load_tile(Tile to, const CUtensorMap& map, ptx::Barrier& landed, int head,
                           int token, int sequence) {
#pragma unroll
  for (int box = 0; box < Tile::kBoxes; ++box)
    ptx::load_box(to.address + box * Tile::kBoxBytes, map, landed, box * Tile::kBoxColumns, head,
                  token, sequence);
}

template <int N>
RAPT_DEVICE void finish(float (&product)[N]) {
  ptx::wgmma_commit();
  ptx::wgmma_wait<0>();
  hint::fence_operand(product);
}

// Normalises a warp's rows into the tile, and stores their LSE.
template <core::Element E>
RAPT_DEVICE void stage_rows(float (&o_accum)[kSize / 2], const Softmax<false>& softmax,
                            const Job& job, const core::WorkTile& work, int first_row, Tile tile) {
  float factors[2];
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const core::SoftmaxState<float> state = softmax.state(r);
    auto result = core::normalize(state);
    if (state.empty()) [[unlikely]] {
      result = {0, -INFINITY};
#pragma unroll
      for (int n = 0; n < kSize / 4; ++n) o_accum[Fragment::index(r, n)] = 0;
    }
    factors[r] = cuda::detail::factor_for(E, result.factor, o_accum, r);
    if (job.problem.lse.data == nullptr) continue;
    const Row row = find_row(job, work, Fragment::tile_row(first_row, r));
    if (row.exists && lane_id() % 4 == 0)
      core::store_lse(job.problem, work.sequence, row.head, row.query, result.lse);
  }
  tile.address = hint::no_hoist(tile.address);
#pragma unroll
  for (int step = 0; step < Tile::kSteps; ++step) {
    uint32_t pairs[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float* pair = o_accum + 8 * step + 2 * i;
      pairs[i] = ptx::pack<E>(pair[0] * factors[i % 2], pair[1] * factors[i % 2]);
    }
    ptx::store_matrices(tile.fragment(first_row, step), pairs);
  }
}

template <core::Element E>
__global__ __launch_bounds__(kThreads, kCtasInMultiprocessor) void short_attention_in_one_step(
    const __grid_constant__ OneStep call) {
  extern __shared__ __align__(1024) char memory[];
  Landed& landed = *reinterpret_cast<Landed*>(memory + 3 * Tile::kBytes);
  const Job& job = call.job;
  const Tile queries{ptx::shared_address(memory)};
  const Tile keys{queries.address + Tile::kBytes};
  const Tile values{keys.address + Tile::kBytes};
  const int first_row = warp_uniform(threadIdx.x / 32) * 16;
  const bool leads = threadIdx.x == 0;

  const auto load_keys = [&](const core::WorkTile& work) {
    landed.keys.arrive_expecting((job.tiling.heads * job.tiling.tokens + kSize) * 2 * kSize);
    load_tile(queries, call.q, landed.keys, work.first_head, work.queries.begin,
              work.sequence.index);
    load_tile(keys, call.k, landed.keys, work.kv_head, 0, work.sequence.index);
  };
  const auto load_values = [&](const core::WorkTile& work) {
    landed.values.arrive_expecting(Tile::kBytes);
    load_tile(values, call.v, landed.values, work.kv_head, 0, work.sequence.index);
  };

  ptx::pdl_trigger();
  if (threadIdx.x / 32 == 1) ptx::prefetch_map((&call.q)[threadIdx.x % 4]);
  core::WorkTile work = find_tile(call, blockIdx.x);
  if (leads) {
    landed.keys.init(1);
    landed.values.init(1);
    ptx::fence_proxy_async();
  }
  __syncthreads();
  ptx::pdl_wait();
  if (leads) load_keys(work), load_values(work);
  hint::reconverge();

  uint32_t parity = 0;
#pragma unroll 1
  for (uint32_t next = blockIdx.x + gridDim.x;; next += gridDim.x, parity ^= 1) {
    const bool is_last = next >= call.tiles;
    // QK, after which the next tile's Q and K may come.
    float scores[kSize / 2] = {};
    const Descriptor q(queries.from_row(first_row & -64).address, 0);
    const Descriptor k(keys.address, 0);
    landed.keys.wait(parity);
    hint::fence_operand(scores);
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < Tile::kSteps; ++step)
      ptx::wgmma<E>(scores, q.at(Tile::step_offset(step)), k.at(Tile::step_offset(step)), step > 0);
    finish(scores);
    __syncthreads();
    const core::WorkTile coming = find_tile(call, next);
    if (leads && !is_last) load_keys(coming);
    hint::reconverge();

    if (call.has_edges) {
      const core::Corner corner = work.sequence.corner(work.queries.begin, 0);
#pragma unroll
      for (int r = 0; r < 2; ++r)
        cuda::detail::hide_outside(
            scores, r, corner.seen_by(token_of_row(job, Fragment::tile_row(first_row, r))));
    }
    Softmax<false> softmax;
    softmax.compute_p<E>(scores, job);
    uint32_t p[kSize / 4];
    pack_p<E>(p, scores);
    hint::fence_operand(p);

    float o_accum[kSize / 2] = {};
    const Descriptor v(values.address, Tile::kBoxBytes);
    landed.values.wait(parity);
    hint::fence_operand(o_accum);
    ptx::wgmma_fence();
#pragma unroll
    for (int key = 0; key < kSize; key += 16)
      ptx::wgmma<E, true>(o_accum, p + key / 4, v.at(key * Tile::kSpan), key > 0);
    finish(o_accum);
    __syncthreads();

    if (is_e4m3(job.problem.out)) [[unlikely]] {
      if (leads && !is_last) load_values(coming);
      hint::reconverge();
      store_e4m3_rows<false>(o_accum, softmax, job, work, first_row);
    } else {
      // The output leaves through V's tile.
      stage_rows<E>(o_accum, softmax, job, work, first_row, values);
      ptx::fence_proxy_async();
      __syncthreads();
      if (leads) {
#pragma unroll
        for (int box = 0; box < Tile::kBoxes; ++box)
          ptx::store_box(call.out, values.address + box * Tile::kBoxBytes, box * Tile::kBoxColumns,
                         work.first_head, work.queries.begin, work.sequence.index);
        ptx::commit_stores();
        ptx::wait_for_stores();
        if (!is_last) load_values(coming);
      }
      hint::reconverge();
    }
    if (is_last) return;
    work = coming;
  }
}

}  // namespace

void launch_one_step(const core::Problem& problem, const core::Launch& launch) {
  const DeviceGuard guard(launch.device.index);
  const int heads = core::most_heads_in(problem, kMostHeadsInTile);
  const int tokens = kSize / heads;
  OneStep call;
  call.job = PreparedJob(problem, {heads, tokens, kSize, problem.q_heads / heads}, nullptr).job;
  call.sequence = core::find_sequence(problem, 0, {});
  call.has_edges = call.sequence.seen_by_all({0, call.sequence.rows}).size() != kSize;
  call.query_tiles = core::ceil_div(call.sequence.rows, tokens);
  call.tiles = call.query_tiles * call.job.tiling.head_groups * problem.batch;
  call.group = problem.group();
  const auto map_of = [&](const core::View& view, int32_t dim) {
    return make_tensor_map(view, {dim, problem.q_heads, problem.queries.capacity, problem.batch},
                           heads, tokens);
  };
  call.q = map_of(problem.q, problem.qk_dim);
  call.out = map_of(problem.out, problem.v_dim);
  call.k = make_key_map(problem, problem.k, problem.qk_dim, kSize);
  call.v = make_key_map(problem, problem.v, problem.v_dim, kSize);
  // Over few waves, CTAs that start as others end spread the work better than a loop does.
  const uint32_t resident = kCtasInMultiprocessor * launch.device.multiprocessors;
  const Grid grid{call.tiles > 2 * resident ? resident : call.tiles, kThreads,
                  3 * Tile::kBytes + int{sizeof(Landed)}};
  if (problem.q.element == core::Element::bf16)
    launch_kernel<short_attention_in_one_step<core::Element::bf16>>(grid, call, launch);
  else
    launch_kernel<short_attention_in_one_step<core::Element::f16>>(grid, call, launch);
}

}  // namespace rapt::cuda::shorts
