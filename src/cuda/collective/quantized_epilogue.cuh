// The epilogue for an e4m3 output. A lane finds and stores just one of its quad's two rows, which
// halves the work on addresses: lanes 0 and 1 have the first, and 2 and 3 the second.
#pragma once

#include "cuda/collective/epilogue.cuh"
#include "cuda/collective/quantize.cuh"

namespace rapt::cuda {
namespace detail {

// ptxas would share any other form of lane_id() with the main loop, and then spill it.
RAPT_DEVICE uint32_t fresh_lane() {
  uint32_t lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  return lane;
}

// A lane's elements of one block of 32 columns, for both rows.
inline constexpr int kInBlock = core::kScaleBlock / 2;

// Chooses one block's scales for both rows, and divides the rows' factors by them.
RAPT_DEVICE ScalePair scale_block(const float (&block)[kInBlock], float (&factors)[2]) {
  const auto larger = [](float a, float b) { return fmaxf(fabsf(a), fabsf(b)); };
  ScalePair pair(factors[0] * reduce_row(block, 0, larger),
                 factors[1] * reduce_row(block, 1, larger));
  pair.join(kWholeWarp, 1);
  pair.join(kWholeWarp, 2);
  factors[0] *= pair.reciprocal(0);
  factors[1] *= pair.reciprocal(1);
  return pair;
}

// Rounds one block of both rows. A lane gets 16 neighbouring bytes of its own row.
RAPT_DEVICE void pack_block(uint32_t (&to)[4], const float (&block)[kInBlock],
                            const float (&factors)[2], uint32_t lane) {
  const bool odd = (lane & 1) != 0;
  const bool second = (lane & 2) != 0;
  // Of the four runs of 8 columns, even lanes take the first two and odd lanes the others.
  uint32_t runs[2][2];
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const auto scaled = [&](int n) { return block[Fragment::index(r, n)] * factors[r]; };
    const uint32_t low = ptx::pack_e4m3(scaled(0), scaled(1), scaled(2), scaled(3));
    const uint32_t high = ptx::pack_e4m3(scaled(4), scaled(5), scaled(6), scaled(7));
    const uint32_t kept = odd ? high : low;
    const uint32_t got = __shfl_xor_sync(kWholeWarp, odd ? low : high, 1);
    runs[r][0] = __byte_perm(kept, got, odd ? 0x1054 : 0x5410);
    runs[r][1] = __byte_perm(kept, got, odd ? 0x3276 : 0x7632);
  }
#pragma unroll
  for (int run = 0; run < 2; ++run) {
    const uint32_t got = __shfl_xor_sync(kWholeWarp, second ? runs[0][run] : runs[1][run], 2);
    to[2 * run] = second ? got : runs[0][run];
    to[2 * run + 1] = second ? runs[1][run] : got;
  }
}

}  // namespace detail

// Whether a work tile has a row that is no partial. If not, store_rows serves any output.
RAPT_DEVICE bool finishes_rows(const core::WorkTile& work) {
  return warp_uniform(!core::is_partial(work, work.queries.end - 1));
}

// store_rows for an output that is_e4m3.
template <bool MaySplit = true, bool HasModifiers, int N>
RAPT_DEVICE void store_e4m3_rows(const float (&o_accum)[N], const Softmax<HasModifiers>& softmax,
                                 const Job& job, const core::WorkTile& work, int first_row) {
  const core::Problem& problem = job.problem;
  const core::Operand& out = problem.out;
  const core::Sequence& sequence = work.sequence;
  const uint32_t lane = detail::fresh_lane();
  const int own = lane / 2 % 2;
  const int tile_row = hint::no_hoist(first_row) + lane / 4 + 8 * own;
  const Row row = find_row(job, work, tile_row);
  const bool has_head_scales = out.scaling == core::Scaling::per_head;
  const float head_scale = has_head_scales ? *head_scale_of(out, sequence.index, row.head) : 1;
  const auto of_row = [](auto value, int r) { return __shfl_sync(kWholeWarp, value, 2 * r, 4); };

  const core::SoftmaxState<float> first = softmax.state(0), second = softmax.state(1);
  core::SoftmaxState<float> state = own == 0 ? first : second;
  if (row.query >= sequence.queries) state.row_sum = 0;
  state.row_sum += sequence.poison;

  const bool partial = MaySplit && core::is_partial(work, row.query);
  if (MaySplit && warp_uniform(work.splits > 1)) {
    const int64_t slot = work.first_partial + tile_row;
    float* to = detail::begin_partial<0>(job, slot, state, row.exists & partial & (lane % 2 == 0));
#pragma unroll
    for (int r = 0; r < 2; ++r)
      detail::store_floats(to + 8 * (r - own) * problem.v_dim, o_accum, r,
                           detail::RowScale{1, of_row(state.row_sum, r) == 0},
                           of_row(row.exists & partial ? problem.v_dim : 0, r));
  }

  const bool stores = row.exists & !partial;
  float factor = state.empty() ? 0 : core::normalize(state).factor;
  if (!job.normalize_only | (problem.lse.data != nullptr)) [[unlikely]] {
    const auto result = core::finish_row(problem, sequence, row.head, row.query, state);
    if (stores & (lane % 2 == 0))
      core::store_lse(problem, sequence, row.head, row.query, result.lse);
    factor = result.factor;
  }
  factor = divide_by_scale(factor, head_scale);

  const int columns = stores ? problem.v_dim - 16 * static_cast<int>(lane % 2) : 0;
  const float row_factors[2] = {of_row(factor, 0), of_row(factor, 1)};
  uint8_t* to = static_cast<uint8_t*>(out.data) + 16 * (lane % 2) +
                core::query_offset(out, sequence, row.head, row.query);
  uint8_t* scales = static_cast<uint8_t*>(out.scales.data);
  if (!has_head_scales) scales += core::query_offset(out.scales, sequence, row.head, row.query);
#pragma unroll
  for (int index = 0; index < N / detail::kInBlock; ++index) {
    const bool exists = core::kScaleBlock * index < columns;
    float block[detail::kInBlock];
#pragma unroll
    for (int i = 0; i < detail::kInBlock; ++i)
      block[i] = finite_or_nan(o_accum[detail::kInBlock * index + i]);
    float factors[2] = {row_factors[0], row_factors[1]};
    if (!has_head_scales) {
      const ScalePair pair = detail::scale_block(block, factors);
      if (exists & (lane % 2 == 0)) scales[index] = pair.byte(own);
    }
    uint32_t words[4];
    detail::pack_block(words, block, factors, lane);
    // An empty row's O accumulator may be NaN, so a factor of 0 is not enough for it.
#pragma unroll
    for (uint32_t& word : words) word = state.empty() ? 0 : word;
    ptx::store_if(exists, to + core::kScaleBlock * index, words);
  }
}

}  // namespace rapt::cuda
