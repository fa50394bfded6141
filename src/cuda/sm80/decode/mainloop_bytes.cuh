// Decode's byte main loop. Each warp takes its steps through a pipeline of its own with no
// barrier, and dequantises them on the way from there to its matmuls.
//
// ldmatrix gives a lane four neighbouring columns of K in each 16, where the matmul expects two and
// two. A dot product does not mind that order, since Q has it too. Of V a lane gets two
// neighbouring columns, which go to two matmuls. That leaves it the O accumulator of four columns
// in each 16.
#pragma once

#include "cuda/collective/head_scales.cuh"
#include "cuda/collective/terms.cuh"
#include "cuda/sm80/decode/byte_pipeline.cuh"
#include "cuda/sm80/decode/half_queries.cuh"
#include "cuda/sm80/decode/step_softmax.cuh"

namespace rapt::cuda::decode {

// Calls visit<Dim, BlockScaled>() for a problem with head sizes of up to Widest.
template <int Widest, class Visit>
auto with_byte_variant(const core::Problem& problem, Visit visit) {
  const auto of_size = [&]<int Dim> {
    return problem.k.scaling == core::Scaling::per_head ? visit.template operator()<Dim, false>()
                                                        : visit.template operator()<Dim, true>();
  };
  const int dim = core::greater(problem.qk_dim, problem.v_dim);
  if (dim <= 64) return of_size.template operator()<64>();
  return dim <= 128 ? of_size.template operator()<128>() : of_size.template operator()<Widest>();
}

// K becomes float16, where two elements take one instruction. Its block scales apply to the sums
// over their blocks. V becomes float16 too, unless it is BlockScaled: it is then multiplied by its
// scales, which needs bfloat16's range.
template <int Dim, bool BlockScaled, int Warps = kWarps>
class ByteMainloop {
  static constexpr int kStages = Dim <= 64 ? 4 - BlockScaled : 2;
  using Pipeline = BytePipeline<Dim, BlockScaled, kStages>;
  using Queries = HalfQueries<Dim, BlockScaled>;
  static constexpr core::Element kP = BlockScaled ? core::Element::bf16 : core::Element::f16;

 public:
  using V = Variant<core::Element::f16, true, Dim, Dim, InputPath::dequantized>;
  static constexpr int kKeys = 16 * Warps;
  static constexpr int kResidentCtas = Dim <= 64 ? 3 : 2;
  static constexpr int kSplitCost = 2;
  static constexpr int kStageBytes = Queries::kSharedBytes + Warps * Pipeline::kBytes;
  static constexpr bool kChecksPages = true;  // those that it reads
  static constexpr bool kRunsOn = false;      // the reduction takes the stages' memory

  RAPT_DEVICE ByteMainloop(const DecodeJob& decode, const core::WorkTile& work, char* memory)
      : ByteMainloop(decode.job, work, memory, Dim <= 128 ? decode.row_warp_bits : 0) {}

  // 2^row_bits warps lie side by side along the rows. They then load the same keys.
  RAPT_DEVICE ByteMainloop(const Job& job, const core::WorkTile& work, char* memory,
                           int row_bits = 0)
      : job_(job),
        work_(work),
        row_bits_(row_bits),
        finder_(job.problem, work),
        pipeline_(job.problem, work, finder_,
                  ptx::shared_address(memory) + Queries::kSharedBytes +
                      threadIdx.x / 32 * Pipeline::kBytes),
        queries_(ptx::shared_address(memory)) {}

  // Fills the pipeline.
  RAPT_DEVICE void start() {
    steps_.start(work_, work_.key_tiles.end, row_bits_,
                 first_row() == 0 || first_row() < live_queries(work_).size() * job_.tiling.heads);
#pragma unroll 1
    for (int ahead = 0; ahead < kStages; ++ahead) look_up(ahead), load(ahead);
    queries_.load(job_, work_, first_row());
  }

  RAPT_DEVICE void abandon() { ptx::cp_async_wait<0>(); }

  RAPT_DEVICE void run() { run(work_); }

  // `edges` is the work tile, or a copy that is cheaper to hold, for the steps that need its edges.
  RAPT_DEVICE void run(const core::WorkTile& edges) {
    const core::Problem& problem = job_.problem;
    RowScales scales{{job_.scale, job_.scale}};
    float value_scale = 1;
    if constexpr (!BlockScaled) {
      scales = with_head_scales<true>(job_.scale, job_, work_, first_row());
      value_scale = head_scale<true>(problem.v, work_, work_.kv_head);
    }
    queries_.convert(job_, work_, first_row());
    if constexpr (!BlockScaled) {
#pragma unroll
      for (int r = 0; r < 2; ++r) scales.of[r] *= queries_.row_factor(r);
    }
    clear(o_accum_);
    const bool two_terms = BlockScaled && problem.q.element == core::Element::f16;
    const bool few_rows = BlockScaled && warp_uniform(has_few_rows(job_, work_, first_row()));
    const bool usual = problem.k.element == kCommonFp8 && problem.v.element == kCommonFp8 &&
                       job_.softcap == 0 && !problem.alibi_slopes && !pipeline_.has_row_scales();
    if (!usual || (two_terms && !few_rows))
      take_steps<false, 2>(edges, scales, two_terms);
    else if (!few_rows)
      take_steps<true, 2>(edges, scales, false);
    else if (two_terms)
      take_steps<true, 1>(edges, scales, true);
    else
      take_steps<true, 1>(edges, scales, false);
    if constexpr (!BlockScaled) {
#pragma unroll
      for (float& value : o_accum_) value *= value_scale;
    }
    __syncthreads();
  }

  RAPT_DEVICE core::SoftmaxState<float> state(int r) const {
    return finder_.checked(softmax_.state(r));
  }

  RAPT_DEVICE void write_o_accum(int r, float* row) const {
#pragma unroll
    for (int step = 0; step < Dim / 16; ++step) {
      const float* from = o_accum_ + 8 * step + 2 * r;
      reinterpret_cast<float4*>(row)[4 * step + lane_id() % 4] = {from[0], from[4], from[1],
                                                                  from[5]};
    }
  }

 private:
  RAPT_DEVICE int first_row() const { return (threadIdx.x / 32 & ((1 << row_bits_) - 1)) * 16; }

  // The Usual calls have loops of their own, since each jump over the others' code would wait for
  // the instruction cache. Only the lane's first OwnRows rows get scores.
  template <bool Usual, int OwnRows>
  RAPT_DEVICE void take_steps(const core::WorkTile& edges, RowScales scales, bool two_terms) {
    const core::Problem& problem = job_.problem;
    const bool row_scales = !Usual && pipeline_.has_row_scales();
    const core::Range interior = work_.sequence.seen_by_all(live_queries(work_));
#pragma unroll 1
    for (bool first = true; steps_.left > 0; first = false) {
      pipeline_.wait(row_scales);
      const int first_key = steps_.take();

      // S = QK, and the online softmax.
      float scores[8] = {};
      if (!Usual && problem.k.element == kRareFp8)
        multiply_keys<kRareFp8, OwnRows>(scores);
      else
        multiply_keys<kCommonFp8, OwnRows>(scores);
#pragma unroll
      for (int i = 0; Usual && i < 8; ++i) scores[i] *= scales.of[Fragment::row(i)];
      const bool edge = first_key < interior.begin || first_key > interior.end - 16;
      make_scores<!Usual>(scores, job_, edges, first_row(), first_key, {edge, false},
                          TileFromWork<kP>{job_, edges, first_key}, scales);
      take_softmax<kP, OwnRows>(softmax_, scores, o_accum_, first);

      // O += PV, which hides the wait for the page table. After it the stage is free.
      look_up(kStages - 1);
      if (row_scales) pipeline_.weigh(scores);
      const bool rare = !Usual && problem.v.element == kRareFp8;
      if (two_terms)
        multiply_values<InputPath::two_terms>(scores, rare);
      else
        multiply_values<InputPath::dequantized>(scores, rare);
      __syncwarp();
      load(kStages - 1);
    }
  }

  // These two are for the step that lies so many ahead, if there is one.
  RAPT_DEVICE void look_up(int ahead) {
    if (ahead < steps_.left) finder_.look_up(steps_.key + ahead * steps_.stride);
  }

  RAPT_DEVICE void load(int ahead) {
    if (ahead < steps_.left) pipeline_.load(finder_.take());
    pipeline_.advance();
  }

  // The widest variant serves many head sizes, so it stops after 128 or 192 columns if it can.
  static RAPT_DEVICE bool ends_before(int block, int dim) {
    return block >= 4 && block % 2 == 0 && dim <= 32 * block;
  }

  template <core::Element Fp8, int OwnRows>
  RAPT_DEVICE void multiply_keys(float (&scores)[8]) const {
    float factors[4][4], of_queries[OwnRows][4];
#pragma unroll
    for (int block = 0; block < Dim / 32; ++block) {
      if (ends_before(block, job_.problem.qk_dim)) break;
      if (BlockScaled && block % 4 == 0) {
        pipeline_.load_factors(factors, 0, block);
#pragma unroll
        for (int r = 0; r < OwnRows; ++r) queries_.get_factors(of_queries[r], r, block);
      }
      uint32_t words[4];
      ptx::load_matrices(words, pipeline_.keys().fragment(0, block));
      uint32_t a[4];
      float of_block[8] = {};
#pragma unroll
      for (int n = 0; n < 4; ++n) {
        if (n % 2 == 0) queries_.get(a, 2 * block + n / 2);
        const uint32_t b[2] = {ptx::fp8_to_f16<Fp8>(words[n], 0),
                               ptx::fp8_to_f16<Fp8>(words[n], 1)};
        ptx::mma<core::Element::f16>((BlockScaled ? of_block : scores) + n % 2 * 4, a, b);
      }
#pragma unroll
      for (int at = 0; BlockScaled && at < 4 * OwnRows; ++at) {
        const int i = Fragment::index(at / 4, at % 4);
        const float factor =
            exact_product(factors[at % 4][block % 4], of_queries[at / 4][block % 4]);
        scores[i] = fmaf(of_block[i], factor, scores[i]);
      }
    }
  }

  // Column 0 or 1 of a word that has two columns of two keys.
  template <core::Element Fp8>
  static RAPT_DEVICE uint32_t column_in_f16(uint32_t word, int column) {
    if (Fp8 == core::Element::e5m2) return __byte_perm(word, 0, column == 0 ? 0x2404 : 0x3414);
    return ptx::fp8_to_f16<Fp8>(__byte_perm(word, 0, 0x3120), column);
  }

  template <core::Element Fp8>
  static RAPT_DEVICE uint32_t column_in_bf16(uint32_t word, int column) {
    const auto of_key = [&](int key) {
      const float2 both = ptx::unpack_f16(ptx::fp8_to_f16<Fp8>(word, key));
      return column == 0 ? both.x : both.y;
    };
    return ptx::truncate_to_bf16({of_key(0), of_key(1)});
  }

  template <InputPath Path>
  RAPT_DEVICE void multiply_values(const float (&p)[8], bool rare) {
    Terms<Variant<kP, true, Dim, Dim, Path>> a;
#pragma unroll
    for (int i = 0; i < 4; ++i) a.set(i, {p[2 * i], p[2 * i + 1]});
    rare ? multiply_values<kRareFp8>(a) : multiply_values<kCommonFp8>(a);
  }

  template <core::Element Fp8, class P>
  RAPT_DEVICE void multiply_values(const P& p) {
    float factors[4][4];
#pragma unroll
    for (int block = 0; block < Dim / 32; ++block) {
      if (ends_before(block, job_.problem.v_dim)) break;
      if (BlockScaled && block % 4 == 0) pipeline_.load_factors(factors, 16, block);
      uint32_t words[4];
      ptx::load_matrices_transposed(words, pipeline_.values().fragment(0, block));
#pragma unroll
      for (int tile = 0; tile < 4; ++tile) {
        const auto pair = [&](int n) {
          const uint32_t word = words[tile / 2 * 2 + n / 2];
          if constexpr (!BlockScaled) return column_in_f16<Fp8>(word, tile % 2);
          return ptx::multiply_pairs<kP>(
              column_in_bf16<Fp8>(word, tile % 2),
              ptx::truncate_to_bf16({factors[n][block % 4], factors[n + 1][block % 4]}));
        };
        const uint32_t b[2] = {pair(0), pair(2)};
        p.multiply(o_accum_ + 16 * block + 4 * tile, b);
      }
    }
  }

  const Job& job_;
  const core::WorkTile& work_;
  const int row_bits_;
  KeyFinder finder_;
  Pipeline pipeline_;
  Queries queries_;
  WarpSteps<kKeys> steps_;
  Softmax<true> softmax_;
  float o_accum_[Dim / 2];
};

}  // namespace rapt::cuda::decode
