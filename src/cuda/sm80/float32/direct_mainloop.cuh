// The direct main loop: a few rows on the ordinary cores, with K and V straight from registers.
#pragma once

#include "cuda/collective/combine.cuh"
#include "cuda/collective/softmax.cuh"
#include "cuda/ptx/streaming.cuh"
#include "cuda/sm80/float32/arguments.hpp"

namespace rapt::cuda::float32 {

// The warps divide each key tile. In a warp, a team of neighbouring lanes shares eight keys, and
// each lane has some columns of them. For the softmax a lane instead has whole scores, all of one
// row.
template <int Columns, int Rows, int Warps>
class DirectMainloop {
 public:
  static constexpr int kWarps = Warps;
  static constexpr int kTeamLanes = core::lesser(Columns / 4, 32);
  static constexpr int kTeamKeys = 8;
  static constexpr int kWarpKeys = kTeamKeys * 32 / kTeamLanes;
  static constexpr int kKeys = kWarps * kWarpKeys;

  RAPT_DEVICE DirectMainloop(const Arguments& arguments, const core::WorkTile& work,
                             const Reach& reach)
      : arguments_(arguments), job_(arguments.job), work_(work), reach_(reach) {}

  RAPT_DEVICE void run() {
    const core::Problem& problem = job_.problem;
    const KeyWalk<true> walk(job_, work_, reach_.key_tiles.begin);
    int tile = walk.below(job_, reach_.key_tiles.end);
    if (warp_uniform(walk.holds(tile))) {
      Block keys, values;
      const core::KeyPlace first = find_key(tile);
      load(keys, problem.k, problem.qk_dim, first, true);
      const Row row = find_row(job_, work_, lane_id() % Rows);
      load_queries(row);
      load(values, problem.v, problem.v_dim, first, true);
      const core::RowScorer<float> scorer(problem, work_.sequence, row.head, row.query);

      for (bool more = true; more;) {
        const int first_key = tile * kKeys + warp() * kWarpKeys + lane_id() / Rows * kScores;
        uint32_t mask_words[kScores];
        if (problem.mask) load_mask(mask_words, scorer, first_key);
        const int next = walk.below(job_, tile);
        more = warp_uniform(walk.holds(next));
        tile = more ? next : tile;
        const core::KeyPlace place = find_key(tile);

        float scores[kTeamKeys];
        multiply_keys(scores, keys);
        load(keys, problem.k, problem.qk_dim, place, more);
        modify_scores(scores, mask_words, scorer, first_key);
        share_p(scores);
        multiply_values(values);
        load(values, problem.v, problem.v_dim, place, more);
      }
    }
    share_results();
    __syncthreads();
    merge_warps();
  }

 private:
  static constexpr int kLaneColumns = Columns / kTeamLanes;
  static constexpr int kScores = kTeamKeys * Rows / kTeamLanes;  // of a lane
  static_assert(Rows <= kTeamLanes && kScores >= 1);

  using Block = uint32_t[kTeamKeys][kLaneColumns];

  struct WarpMemory {
    alignas(16) float p[Rows][kWarpKeys + 4];  // padded against bank conflicts
    alignas(16) float rescale_factors[Rows];
    float2 states[Rows];
    Vec4<float> o_accum[Rows][Columns / 4];
  };
  struct Memory {
    WarpMemory warps[kWarps];
  };

  static RAPT_DEVICE int warp() { return Warps == 1 ? 0 : static_cast<int>(threadIdx.x / 32); }
  static RAPT_DEVICE WarpMemory& own_memory() { return in_shared_memory<Memory>().warps[warp()]; }
  static RAPT_DEVICE int first_key_of_team() { return lane_id() / kTeamLanes * kTeamKeys; }
  // Where the lane's columns from i on lie in a row. They come in fours.
  static RAPT_DEVICE int column_of(int i) { return lane_id() % kTeamLanes * 4 + i * kTeamLanes; }

  // The lane's key among the warp's. One out of reach gives way to the nearest in reach, and a
  // column past the head to its last, so that no load needs a condition of its own.
  RAPT_DEVICE core::KeyPlace find_key(int tile) const {
    const uint32_t key = uint32_t(tile) * kKeys + warp() * kWarpKeys + lane_id() % kWarpKeys;
    return core::find_key(job_.problem, work_.sequence,
                          core::clamp<uint32_t>(key, reach_.by_any.begin, reach_.by_any.end - 1));
  }

  RAPT_DEVICE void load(Block& block, const core::View& input, int columns, core::KeyPlace place,
                        bool wanted) const {
    const auto own = reinterpret_cast<uintptr_t>(static_cast<const float*>(input.data) +
                                                 core::key_offset(input, place, work_.kv_head));
#pragma unroll
    for (int key = 0; key < kTeamKeys; ++key) {
      const auto* row =
          reinterpret_cast<const float*>(__shfl_sync(kWholeWarp, own, first_key_of_team() + key));
#pragma unroll
      for (int i = 0; i < kLaneColumns; i += 4)
        ptx::stream_words_if<4>(wanted, block[key] + i,
                                row + static_cast<uint32_t>(min(column_of(i), columns - 4)));
    }
  }

  // queries_[r] is the row r ^ (the lane's own), which spares multiply_keys its selects.
  RAPT_DEVICE void load_queries(const Row& own_row) {
    const core::View& q = job_.problem.q;
    const int64_t own = core::query_offset(q, work_.sequence, own_row.head, own_row.query);
#pragma unroll
    for (int r = 0; r < Rows; ++r) {
      const float* row = static_cast<const float*>(q.data) + __shfl_xor_sync(kWholeWarp, own, r);
#pragma unroll
      for (int i = 0; i < kLaneColumns; i += 4)
        ptx::load_words_if<4>(column_of(i) < job_.problem.qk_dim, queries_[r] + i,
                              row + column_of(i));
    }
  }

  RAPT_DEVICE void load_mask(uint32_t (&words)[kScores], const core::RowScorer<float>& scorer,
                             int first_key) const {
    const core::Mask& mask = job_.problem.mask;
    const bool is_boolean = mask.element == core::Element::boolean;
#pragma unroll
    for (int i = 0; i < kScores; ++i) {
      const int64_t at = scorer.mask_row + (int64_t{first_key} + i) * mask.dim_stride;
      words[i] = 0;
      if (!scorer.seen.contains(int64_t{first_key} + i)) continue;
      words[i] = is_boolean ? static_cast<const uint8_t*>(mask.data)[at]
                            : static_cast<const uint32_t*>(mask.data)[at];
    }
  }

  // Leaves the lane's dot products in the first kScores. Each exchange halves what a lane holds,
  // first of the rows and then of the keys.
  RAPT_DEVICE void multiply_keys(float (&dots)[kTeamKeys], const Block& keys) const {
#pragma unroll
    for (int key = 0; key < kTeamKeys; ++key) {
      float parts[Rows] = {};
#pragma unroll
      for (int i = 0; i < kLaneColumns; ++i)
#pragma unroll
        for (int r = 0; r < Rows; ++r)
          parts[r] = fmaf(__uint_as_float(queries_[r][i]), __uint_as_float(keys[key][i]), parts[r]);
#pragma unroll
      for (int half = Rows / 2; half > 0; half /= 2)
#pragma unroll
        for (int r = 0; r < Rows / 2; ++r)
          if (r < half) parts[r] += __shfl_xor_sync(kWholeWarp, parts[r + half], half);
      dots[key] = parts[0];
    }
#pragma unroll
    for (int half = kTeamKeys / 2; half >= kScores; half /= 2) {
      const int distance = half / kScores * Rows;
      const bool upper = (lane_id() & distance) != 0;
#pragma unroll
      for (int i = 0; i < kTeamKeys / 2; ++i)
        if (i < half)
          dots[i] = (upper ? dots[i + half] : dots[i]) +
                    __shfl_xor_sync(kWholeWarp, upper ? dots[i] : dots[i + half], distance);
    }
  }

  RAPT_DEVICE void modify_scores(float* scores, const uint32_t (&mask_words)[kScores],
                                 const core::RowScorer<float>& scorer, int first_key) const {
    const core::Mask& mask = job_.problem.mask;
#pragma unroll
    for (int i = 0; i < kScores; ++i) scores[i] = __fmul_rn(scores[i], job_.scale);
    if (arguments_.softcap != 0) [[unlikely]] {
#pragma unroll
      for (int i = 0; i < kScores; ++i) scores[i] = arguments_.capped(scores[i]);
    }
#pragma unroll
    for (int i = 0; i < kScores; ++i) {
      const int64_t key = int64_t{first_key} + i;
      float& score = scores[i];
      score = fmaf(-scorer.slope, fabsf(static_cast<float>(scorer.anchor - first_key - i)), score);
      if (mask)
        score = mask.element == core::Element::boolean
                    ? detail::with_mask<core::Element::boolean>(score, mask_words[i])
                    : ptx::add_bias(score, __uint_as_float(mask_words[i]));
      if (!scorer.seen.contains(key)) score = -INFINITY;
    }
  }

  // One step of the online softmax. The whole warp then reads P and the rescale factors.
  RAPT_DEVICE void share_p(const float* scores) {
    float row_max = state_.row_max;
#pragma unroll
    for (int i = 0; i < kScores; ++i) row_max = fmaxf(row_max, scores[i]);
#pragma unroll
    for (int distance = Rows; distance < 32; distance *= 2)
      row_max = fmaxf(row_max, __shfl_xor_sync(kWholeWarp, row_max, distance));
    const float factor = ptx::exp2((state_.row_max - row_max) * kLog2E);
    WarpMemory& memory = own_memory();
    __syncwarp();
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kScores; ++i)
      sum += memory.p[lane_id() % Rows][lane_id() / Rows * kScores + i] =
          ptx::exp2((scores[i] - row_max) * kLog2E);
    if (lane_id() < Rows) memory.rescale_factors[lane_id()] = factor;
    __syncwarp();
    state_ = {row_max, fmaf(state_.row_sum, factor, sum)};
  }

  // The team's keys are summed by themselves first, so that a long sum is rounded less often.
  RAPT_DEVICE void multiply_values(const Block& values) {
    const WarpMemory& memory = own_memory();
#pragma unroll
    for (int r = 0; r < Rows; ++r) {
      const auto* p = reinterpret_cast<const Vec4<float>*>(memory.p[r] + first_key_of_team());
      const Vec4<float> weights[2] = {p[0], p[1]};
#pragma unroll
      for (int i = 0; i < kLaneColumns; ++i) {
        float product = 0;
#pragma unroll
        for (int key = 0; key < kTeamKeys; ++key)
          product =
              fmaf(weights[key / 4].values[key % 4], __uint_as_float(values[key][i]), product);
        o_accum_[r][i] = fmaf(o_accum_[r][i], memory.rescale_factors[r], product);
      }
    }
  }

  RAPT_DEVICE void share_results() {
    WarpMemory& memory = own_memory();
#pragma unroll
    for (int distance = Rows; distance < 32; distance *= 2)
      state_.row_sum += __shfl_xor_sync(kWholeWarp, state_.row_sum, distance);
    if (lane_id() < Rows) memory.states[lane_id()] = {state_.row_max, state_.row_sum};
#pragma unroll
    for (int r = 0; r < Rows; ++r) {
      float* own = o_accum_[r];
#pragma unroll
      for (int distance = kTeamLanes; distance < 32; distance *= 2)
#pragma unroll
        for (int i = 0; i < kLaneColumns; ++i)
          own[i] += __shfl_xor_sync(kWholeWarp, own[i], distance);
#pragma unroll
      for (int i = 0; i < kLaneColumns; i += 4)
        if (lane_id() < kTeamLanes)
          memory.o_accum[r][column_of(i) / 4] = {{own[i], own[i + 1], own[i + 2], own[i + 3]}};
    }
  }

  // A thread merges a vector of four columns, and stores it.
  RAPT_DEVICE void merge_warps() const {
    constexpr int kVecs = Columns / 4;
    const core::Problem& problem = job_.problem;
#pragma unroll 1
    for (int index = threadIdx.x; index < Rows * kVecs; index += 32 * kWarps) {
      const int tile_row = index / kVecs;
      const int vec = index % kVecs;
      const Row row = find_row(job_, work_, tile_row);
      if (!row.exists || vec >= vecs_in_row(job_)) continue;
      Partial<float> partials[kWarps];
#pragma unroll
      for (int warp = 0; warp < kWarps; ++warp) {
        const WarpMemory& memory = in_shared_memory<Memory>().warps[warp];
        partials[warp].load(memory.states[tile_row], memory.o_accum[tile_row][vec], true);
      }
      Partial<float> total = Warps == 1 ? partials[0] : Partial<float>::merge(partials);
      if (total.state.empty()) total = {};
      total.state.row_sum += work_.sequence.poison;
      if (arguments_.is_partial(work_, row.query))
        store_partial(job_, work_.first_partial + tile_row, vec, total);
      else if (arguments_.out_in_pairs && job_.normalize_only && problem.lse.data == nullptr)
        store_plainly(row, vec, total);
      else
        store_finished(job_, work_.sequence, row.head, row.query, vec, total);
    }
  }

  // store_finished for the usual call, in a small part of its instructions.
  RAPT_DEVICE void store_plainly(const Row& row, int vec, const Partial<float>& total) const {
    const core::View& out = job_.problem.out;
    const float factor = total.state.empty() ? 0 : core::normalize(total.state).factor;
    const float* from = total.values;
    reinterpret_cast<float4*>(static_cast<float*>(out.data) +
                              core::query_offset(out, work_.sequence, row.head, row.query))[vec] = {
        from[0] * factor, from[1] * factor, from[2] * factor, from[3] * factor};
  }

  const Arguments& arguments_;
  const Job& job_;
  const core::WorkTile& work_;
  const Reach& reach_;
  uint32_t queries_[Rows][kLaneColumns] = {};
  float o_accum_[Rows][kLaneColumns] = {};
  core::SoftmaxState<float> state_{-FLT_MAX, 0};  // its row sum is over the lane's own scores
};

}  // namespace rapt::cuda::float32
