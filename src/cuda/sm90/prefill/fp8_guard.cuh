// The FP8 guard. Hopper's FP8 matmul keeps only 13 fraction bits in its sums, so a score's error
// grows with the partial sums, even where they cancel or are the same for the whole row. The spare
// producer warp samples those, and tells the consumers where they need exact scores. Scores that
// are large themselves are found by the softmax.
#pragma once

#include "cuda/collective/head_scales.cuh"
#include "cuda/ptx/gather.cuh"
#include "cuda/sm90/prefill/shared_storage.cuh"

namespace rapt::cuda::sm90 {

// The limit on scale * sum |q k|. The output's relative error is up to 4e-4 times that where one
// channel holds it all, and half as much where several do. Normally distributed inputs reach 10.
inline constexpr float kMostProducts = 64;

// A row of q as the caller stores it, with a float32 scale for its head or a byte for each block.
class StoredQuery {
 public:
  RAPT_DEVICE StoredQuery(const Job& job, const core::WorkTile& work, int tile_row) {
    const core::Operand& q = job.problem.q;
    const Row row = scoring_row(job, work, tile_row);
    codes_ = row_address<1>(q, core::query_offset(q, work.sequence, row.head, row.query));
    scales_ = scale_bytes(q) + core::query_scale_offset(q, work.sequence, row.head, row.query) *
                                   (q.scaling == core::Scaling::per_head ? sizeof(float) : 1);
  }

  template <class Codes>
  RAPT_DEVICE const Codes& at(int column) const {
    return *reinterpret_cast<const Codes*>(codes_ + column);
  }

  RAPT_DEVICE float scale(const core::Operand& q, int column) const {
    if (q.scaling == core::Scaling::per_head) return __ldg(reinterpret_cast<const float*>(scales_));
    const uint32_t block = static_cast<uint32_t>(column) / core::kScaleBlock;
    return core::Format<core::Element::e8m0>::widen(__ldg(scales_ + block * q.scales.dim_stride));
  }

 private:
  const char* codes_;
  const uint8_t* scales_;
};

RAPT_DEVICE float sum_of_magnitudes(const uint4& q, const uint4& k) {
  constexpr float kShrinks = 64;  // so that eight products fit float16
  __half2 sums{};
  const auto add = [&](uint32_t of_q, uint32_t of_k) {
#pragma unroll
    for (int pair = 0; pair < 2; ++pair) {
      const auto magnitudes = [pair](uint32_t codes) {
        const uint32_t halves = ptx::fp8_to_f16<core::Element::e4m3>(codes, pair);
        return __habs2(reinterpret_cast<const __half2&>(halves));
      };
      sums = __hfma2(magnitudes(of_q) * __float2half2_rn(1 / kShrinks), magnitudes(of_k), sums);
    }
  };
  add(q.x, k.x), add(q.y, k.y), add(q.z, k.z), add(q.w, k.w);
  return __half2float(sums.x + sums.y) * kShrinks;
}

// Two lanes take each of 16 pairs of a row and a key. The rows differ modulo 16, so that every head
// of a group has some, and the keys are spread evenly. The pairs follow from the work tile alone,
// so the same call gives the same bits. The fences fit this into few registers.
template <int Keys>
RAPT_DEVICE bool has_large_products(const Job& job, const core::WorkTile& work) {
  constexpr uint32_t kPairs = 16;
  constexpr uint32_t kMixer = 0x9E3779B1;
  const core::Problem& problem = job.problem;
  const core::Sequence& sequence = work.sequence;
  const uint32_t pair = hint::no_hoist_thread() % 32 / 2;
  const uint32_t random = (work.queries.begin * kPairs + pair) * kMixer;

  const int first = max(work.key_tiles.begin * Keys, sequence.keys.begin);
  const int count = min(uint32_t(work.key_tiles.end) * Keys, uint32_t(sequence.keys.end)) - first;
  const core::KeyPlace place =
      core::find_key(problem, sequence, first + __umulhi(pair << 28 | random >> 4, count));
  const char* key = row_address<1>(problem.k, core::key_offset(problem.k, place, work.kv_head));
  hint::memory_fence();
  const uint32_t rows = max(live_queries(work).size() * job.tiling.heads, 1);
  const StoredQuery query(job, work, ((random >> 29) * kPairs + pair) % rows);
  // All the cache lines are on their way at once. v's scale is for the consumers.
  ptx::prefetch_to_l1(key + problem.qk_dim - 1);
  ptx::prefetch_to_l1(&query.at<char>(problem.qk_dim - 1));
  ptx::prefetch_to_l1(static_cast<const float*>(problem.v.scales.data) +
                      problem.v.scales.offset(sequence.index, work.kv_head, 0));
  hint::memory_fence();
  const float scale = job.scale * head_scale<true>(problem.k, work, work.kv_head);

  float sum = 0;
#pragma unroll 1
  for (int column = hint::no_hoist_thread() % 2 * 16; column < problem.qk_dim; column += 32)
    sum += fabsf(query.scale(problem.q, column)) *
           sum_of_magnitudes(__ldg(&query.at<uint4>(column)),
                             __ldg(reinterpret_cast<const uint4*>(key + column)));
  sum += __shfl_xor_sync(kWholeWarp, sum, 1);
  return __any_sync(kWholeWarp, sum * fabsf(scale) > kMostProducts);
}

// Consumers need a work tile's verdict only at the end of its first step.
template <KernelTraits Traits>
RAPT_DEVICE void guard_work_tiles(const Arguments& arguments, SharedStorage<Traits>& shared) {
  uint32_t at = 0;
  shared.for_each_work_tile([&](const core::WorkTile& work, bool attends) {
    const bool coarse = attends && has_large_products<Traits.keys>(arguments.job, work);
    if (lane_id() == 0) {
      shared.work_slot(at).has_large_products = coarse;
      shared.verdicts.full(at).arrive();
    }
    __syncwarp();
    ++at;
  });
}

template <KernelTraits Traits>
RAPT_DEVICE bool has_verdict_against(SharedStorage<Traits>& shared, uint32_t work_at) {
  shared.verdicts.consumer_wait(work_at);
  return shared.work_slot(work_at).has_large_products;
}

}  // namespace rapt::cuda::sm90
