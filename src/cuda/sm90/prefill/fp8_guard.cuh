// The FP8 guard. Hopper's FP8 matmul keeps only 13 fraction bits in its sums, so a score's error
// grows with the partial sums, even where they cancel or are the same for the whole row. If either
// check here fails, a second launch does the call again with 16-bit matmuls.
//
// Reading all of q and k once more would cost 3 to 10% of a call. So offsets that many rows share
// are found from samples, and a few large rows by the scores that they give.
#pragma once

#include "cuda/collective/softmax.cuh"
#include "cuda/sm90/prefill/requantized.cuh"

namespace rapt::cuda::sm90 {

// Limits on scale * sum |q k|, and on a row's largest score. The output's relative error is up to
// 4e-4 times the first where one channel holds it all, and half that where several do. Normally
// distributed inputs reach about 10 and 6.
inline constexpr float kMostProducts = 64;
inline constexpr float kMostScore = 96;

RAPT_DEVICE uint32_t& failure_flag(const Arguments& arguments, Failure kind) {
  return arguments.failure_flags[static_cast<uint32_t>(kind) * gridDim.x + blockIdx.x];
}

RAPT_DEVICE void fail(const Arguments& arguments, const core::WorkTile& work, Failure kind) {
  if (arguments.key_scales != nullptr)
    key_scale(arguments, work) = INFINITY;
  else
    failure_flag(arguments, kind) = 1;
}

RAPT_DEVICE float sum_of_magnitudes(const uint4& q, const uint4& k) {
  float sum = 0;
  const auto add = [&](uint32_t of_q, uint32_t of_k) {
#pragma unroll
    for (int pair = 0; pair < 2; ++pair) {
      const float2 a = ptx::unpack_f16(ptx::fp8_to_f16<core::Element::e4m3>(of_q, pair));
      const float2 b = ptx::unpack_f16(ptx::fp8_to_f16<core::Element::e4m3>(of_k, pair));
      sum = fmaf(fabsf(a.y), fabsf(b.y), fmaf(fabsf(a.x), fabsf(b.x), sum));
    }
  };
  add(q.x, k.x), add(q.y, k.y), add(q.z, k.z), add(q.w, k.w);
  return sum;
}

// Sixteen elements of a row.
struct Sample {
  uint4 codes;
  float scale;
};

RAPT_DEVICE Sample sample_query(const Job& job, const core::WorkTile& work, uint32_t random,
                                int column) {
  const core::Operand& q = job.problem.q;
  const Row row =
      find_row(job, work, __umulhi(random, live_queries(work).size() * job.tiling.heads));
  const float scale =
      core::load_scale(q, core::query_scale_offset(q, work.sequence, row.head, row.query), column);
  const char* codes = row_address<1>(q, core::query_offset(q, work.sequence, row.head, row.query));
  return {*reinterpret_cast<const uint4*>(codes + column), scale};
}

template <int Keys>
RAPT_DEVICE Sample sample_key(const Job& job, const core::WorkTile& work, uint32_t random,
                              int column) {
  const core::Operand& k = job.problem.k;
  const core::Sequence& sequence = work.sequence;
  const int first = max(work.key_tiles.begin * Keys, sequence.keys.begin);
  const int count = min(work.key_tiles.end * Keys, sequence.keys.end) - first;
  const core::KeyPlace place =
      core::find_key(job.problem, sequence, first + __umulhi(random, count));
  const float scale = core::load_scale(
      k, core::scale_offset(k, sequence.index, place.outer, work.kv_head, place.token), column);
  const char* codes = row_address<1>(k, core::key_offset(k, place, work.kv_head));
  return {*reinterpret_cast<const uint4*>(codes + column), scale};
}

inline constexpr int kSampleLanes = 8;

// It follows from the tile alone, so the same call gives the same bits.
RAPT_DEVICE uint32_t random_for(const core::WorkTile& work, int salt) {
  constexpr uint32_t kMixer = 0x9E3779B1;
  uint32_t random = hint::no_hoist_thread() / kSampleLanes;
  for (const uint32_t word :
       {work.sequence.index, work.first_head, work.queries.begin, work.key_tiles.begin + salt})
    random = (random + word) * kMixer, random ^= random >> 15;
  return random;
}

// Samples four of the work tile's pairs of a row and a key. The fences fit it into few registers.
template <int Keys>
RAPT_DEVICE bool has_large_products(const Job& job, const core::WorkTile& work) {
  float sum = 0;
#pragma unroll 1
  for (int column = hint::no_hoist_thread() % kSampleLanes * 16; column < job.problem.qk_dim;
       column += kSampleLanes * 16) {
    hint::memory_fence();
    const Sample k = sample_key<Keys>(job, work, random_for(work, 0), column);
    hint::memory_fence();
    const Sample q = sample_query(job, work, random_for(work, 1), column);
    sum += fabsf(q.scale * k.scale) * sum_of_magnitudes(q.codes, k.codes);
  }
#pragma unroll
  for (int distance = 1; distance < kSampleLanes; distance *= 2)
    sum += __shfl_xor_sync(kWholeWarp, sum, distance);
  return __any_sync(kWholeWarp, sum * job.scale > kMostProducts);
}

// Sampling a work tile costs its CTA about 2 us. A head's rows share their offsets, so one query
// tile in eight will do, starting with the first.
template <int Rows>
RAPT_DEVICE bool is_sampled(const Job& job, const core::WorkTile& work) {
  return static_cast<uint32_t>(work.queries.begin) * job.tiling.heads % (8 * Rows) < Rows;
}

// The job of the spare producer warp.
template <KernelTraits Traits>
RAPT_DEVICE void sample_products(const Arguments& arguments, SharedStorage<Traits>& shared) {
  failure_flag(arguments, Failure::large_products) = 0;
  shared.for_each_work_tile([&](const core::WorkTile& work, bool attends) {
    if (attends && is_sampled<Traits.rows()>(arguments.job, work) &&
        has_large_products<Traits.keys>(arguments.job, work))
      fail(arguments, work, Failure::large_products);
    hint::reconverge();
  });
}

// By a consumer, at the end of a work tile. K's loader has cleared the flag before its first tile.
RAPT_DEVICE void check_row_max(const Arguments& arguments, const core::WorkTile& work,
                               const Softmax<false>& softmax) {
  const auto is_large = [&](int r) {
    return fabsf(softmax.row_max(r)) > kMostScore * kLog2E & softmax.row_max(r) != -FLT_MAX;
  };
  if (__any_sync(kWholeWarp, is_large(0) | is_large(1))) [[unlikely]]
    fail(arguments, work, Failure::large_scores);
}

}  // namespace rapt::cuda::sm90
