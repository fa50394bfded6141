// Decode's direct main loop. In each step a warp loads 16 keys from global memory straight into the
// registers that its matmuls read, with no shared memory and no barrier.
//
// A lane loads pieces of 8 columns. Of K it has pieces lane % 4, lane % 4 + 4 and so on, of the
// keys lane / 4 and lane / 4 + 8. A dot product does not mind that order of columns, since Q has it
// too. Of V it has pieces lane / 4 and lane / 4 + 8 of the four keys whose P it holds. That leaves
// it the O accumulator of 16 columns in each 64.
#pragma once

#include <cuda/std/utility>

#include "cuda/collective/dequantize.cuh"
#include "cuda/collective/head_scales.cuh"
#include "cuda/collective/softmax.cuh"
#include "cuda/collective/terms.cuh"
#include "cuda/sm80/decode/key_finder.cuh"

namespace rapt::cuda::decode {

// With BlockScaled, k and v are MXFP8 blocked along their rows. 8-bit inputs are kCommonFp8. With
// block scales they become bfloat16. Without, they become float16, which takes a third of the
// instructions, and so does q, whatever its type.
template <class Variant, bool BlockScaled = false, int Warps = kWarps>
class DirectMainloop {
 public:
  using V = Variant;
  static constexpr int kKeys = 16 * Warps;
  // Narrow rows need a third CTA on the multiprocessor to keep enough bytes in flight.
  static constexpr int kResidentCtas = V::kVDim <= 64 && !V::kDequantizes ? 3 : 2;
  static constexpr int kSplitCost = 2;
  static constexpr int kStageBytes = 0;
  static constexpr bool kChecksPages = true;  // those that it reads
  // Its loads can run on into the CTA's next split while one is reduced, if the registers allow.
  static constexpr bool kRunsOn = !V::kDequantizes && Warps == kWarps;

  RAPT_DEVICE DirectMainloop(const DecodeJob& decode, const core::WorkTile& work, char*)
      : DirectMainloop(decode.job, work) {}

  RAPT_DEVICE DirectMainloop(const Job& job, const core::WorkTile& work)
      : job_(job), work_(work), finder_(job.problem, work) {}

  RAPT_DEVICE void start() { start(work_.key_tiles.end); }

  // Issues the first loads. Each run() then takes the key tiles that `work` has, up to `end_tile`.
  RAPT_DEVICE void start(uint32_t end_tile) {
    const core::Range readable = work_.sequence.keys;
    const uint32_t begin = work_.key_tiles.begin * kKeys + threadIdx.x / 32 * 16;
    const uint32_t end = min(end_tile * kKeys, uint32_t(readable.end));
    key_ = begin + (static_cast<int>(begin) <= readable.begin - 16 ? kKeys : 0);
    left_ = !live_queries(work_).empty() && key_ < end ? (end - key_ - 1) / kKeys + 1 : 0;
    left_ = warp_uniform(left_);
    if (left_ == 0) return;
    finder_.look_up(key_);
    load_both(finder_.take());
    finder_.look_up(key_ + kKeys);
    load_queries();
  }

  // A very short range would otherwise wait for the memory in each step. In a long one, prefetching
  // only takes bandwidth away.
  RAPT_DEVICE void prefetch_if_short(int most_steps) const {
    if (finder_.paged() || left_ > most_steps) return;
#pragma unroll 1
    for (int step = 1; step < left_; ++step) prefetch(finder_.unpaged_row(key_ + step * kKeys));
  }

  RAPT_DEVICE void abandon() {}

  RAPT_DEVICE void run() { run(work_); }

  // `edges` is the work tile, or a copy that is cheaper to hold, for the steps that need its edges.
  RAPT_DEVICE void run(const core::WorkTile& edges) {
    clear(o_accum_);
    softmax_ = {};
    if (left_ == 0) return;
    const int later =
        kRunsOn
            ? warp_uniform(max(left_ - (work_.key_tiles.end - static_cast<int>(key_ / kKeys)), 0))
            : 0;
    RowScales scales{{job_.scale, job_.scale}};
    if constexpr (V::kDequantizes && !BlockScaled) {
      scales = with_head_scales<true>(job_.scale, job_, work_, 0);
      if (job_.problem.q.element == core::Element::bf16) {
#pragma unroll
        for (int r = 0; r < 2; ++r) scales.of[r] *= move_to_float16(r);
      }
    }
    ready_queries();
    Place prefetched;
    if constexpr (kPrefetches) {
      prefetched = finder_.take();
      finder_.look_up(key_ + 2 * kKeys);
    }
    const core::Range interior = work_.sequence.seen_by_all(live_queries(work_));
#pragma unroll 1
    for (bool first = true; left_ > later; first = false) {
      // Take this step's pieces, and find the next step's. A wait for any load is a wait for all,
      // so 8-bit pieces are set aside in a copy, which lets the next loads start before the
      // matmuls.
      const Pieces now = pieces_;
      const int first_key = static_cast<int>(key_);
      key_ += kKeys, --left_;
      Place next = finder_.take();
      next.compute_now();
      if constexpr (kPrefetches) ::cuda::std::swap(next, prefetched);
      if (kSetsKeysAside && left_ > 0) load_both(next);
      if (kPrefetches && left_ > 1) {
        prefetch(prefetched.row);
        if (BlockScaled) ptx::prefetch_to_l2(prefetched.scales);
      }

      // S = QK.
      float scores[8] = {};
      multiply_keys(now, scores);
      if (!kSetsKeysAside && left_ > 0) kSetsValuesAside ? load_both(next) : load_keys(next);
      finder_.look_up(key_ + (kPrefetches ? 2 : 1) * kKeys);

      // Scale, hide what is not visible, and take the online softmax.
#pragma unroll
      for (int i = 0; i < 8; ++i) scores[i] *= scales.of[Fragment::row(i)];
      const bool edge = first_key < interior.begin || first_key > interior.end - 16;
      make_scores<false>(scores, job_, edges, 0, first_key, {edge, false},
                         TileFromWork<V::kElement>{job_, edges, first_key});
      if (softmax_.template compute_p<V::kOperand, V::kOperand == core::Element::f16>(scores,
                                                                                      job_) &&
          !first) [[unlikely]]
        softmax_.rescale(o_accum_);

      // O += PV.
      multiply_values(now, scores);
      if (!kSetsValuesAside && left_ > 0) load_values(next.value_rows());
    }
    if constexpr (V::kDequantizes && !BlockScaled) apply_value_scale<true>(o_accum_, job_, work_);
  }

  RAPT_DEVICE core::SoftmaxState<float> state(int r) const {
    core::SoftmaxState<float> state = softmax_.state(r);
    if (finder_.saw_bad_page()) state.row_sum = NAN;
    return state;
  }

  // Writes row r to shared memory, with its columns back in order.
  RAPT_DEVICE void write_o_accum(int r, float* row) const {
#pragma unroll
    for (int vec = 0; vec < V::kVDim / 16; ++vec) {
      const float* from = o_accum_ + vec / 4 * 32 + vec % 2 * 16 + 2 * r + vec / 2 % 2;
      reinterpret_cast<float4*>(row)[vec / 4 * 16 + lane_id() % 4 * 4 + vec % 4] = {
          from[0], from[4], from[8], from[12]};
    }
  }

 private:
  static constexpr int kBytes = V::kDequantizes ? 1 : 2;
  static constexpr int kWords = 2 * kBytes;  // in a piece
  static constexpr int kKeyPieces = V::kQkDim / 32;
  static_assert(!BlockScaled || core::kScaleBlock == 32, "a quad's pieces must be one block");
  static constexpr int kBoxes = V::kVDim / 64;

  // As far as the registers allow. Before sm_89 the conversion itself needs more of them.
  static constexpr bool kSetsKeysAside = V::kInputPath == InputPath::dequantized;
#if __CUDA_ARCH__ >= 890
  static constexpr bool kSetsValuesAside = V::kDequantizes;
#else
  static constexpr bool kSetsValuesAside = kSetsKeysAside;
#endif
  // One step of 8-bit keys is too few bytes in flight, so the next is fetched to the L2.
  static constexpr bool kPrefetches = kSetsKeysAside;

  // The lane's pieces of 16 keys.
  struct Pieces {
    uint32_t keys[2 * kKeyPieces * kWords];
    uint32_t values[4 * kBoxes * kWords];
    uint32_t scales[kKeyPieces];  // of the row that it has found

    // All those of a lane, in one word.
    RAPT_DEVICE uint32_t scales_of_lane(int lane) const {
      uint32_t word = 0;
#pragma unroll
      for (int block = 0; block < kKeyPieces; ++block) word += scales[block] << 8 * block;
      return BlockScaled ? __shfl_sync(kWholeWarp, word, lane) : 0;
    }
  };

  using Finder = KeyFinder<kBytes, BlockScaled>;
  using Place = typename Finder::Place;

  RAPT_DEVICE void prefetch(const char* from) const {
    const int bytes = kBytes * finder_.own_dim();
#pragma unroll
    for (int byte = 0; byte < kBytes * V::kQkDim; byte += 128)
      ptx::prefetch_to_l2(from + byte, byte < bytes);
  }

  RAPT_DEVICE void load_keys(Place place) {
    const core::Problem& problem = job_.problem;
    const int column = lane_id() % 4 * 8;
    const auto rows = place.key_rows();
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      // With predicates that both rows share, ptxas would mix their loads.
      const int columns = problem.qk_dim - hint::no_hoist_thread() % 4 * 8;
      const char* from = rows.of[r] + kBytes * column;
#pragma unroll
      for (int piece = 0; piece < kKeyPieces; ++piece) {
        const int at = r * kKeyPieces + piece;
        const bool exists = 32 * piece < columns;
        ptx::stream_words_if<kWords>(exists, pieces_.keys + kWords * at,
                                     from + 32 * kBytes * piece);
      }
    }
#pragma unroll
    for (int block = 0; BlockScaled && block < kKeyPieces; ++block)
      pieces_.scales[block] =
          ptx::load_byte_if(32 * block < finder_.own_dim(), place.scales + block);
  }

  RAPT_DEVICE void load_both(Place place) {
    const auto values = place.value_rows();
    load_keys(place);
    load_values(values);
  }

  RAPT_DEVICE void load_values(RowAddresses<4> rows) {
    const core::Problem& problem = job_.problem;
    const int column = lane_id() / 4 * 8;
#pragma unroll
    for (int key = 0; key < 4; ++key) {
      const char* from = rows.of[key] + kBytes * column;
#pragma unroll
      for (int box = 0; box < kBoxes; ++box) {
        const int at = box * 4 + key;
        const bool exists = column + 64 * box < problem.v_dim;
        ptx::stream_words_if<kWords>(exists, pieces_.values + kWords * at,
                                     from + 64 * kBytes * box);
      }
    }
  }

  RAPT_DEVICE bool dequantizes_queries() const {
    return V::kInputPath == InputPath::dequantized && core::is_quantized(job_.problem.q);
  }

  // Pair by pair: from wider loads they would be put in the matmul's order again in every step.
  template <class Pair>
  RAPT_DEVICE void load_query_pairs() {
    const core::View& q = job_.problem.q;
    const int column = lane_id() % 4 * 8;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      if (r == 1 && (work_.queries.end - work_.queries.begin) * job_.tiling.heads <= 8) break;
      const Row row = find_row(job_, work_, Fragment::tile_row(0, r));
      q_columns_[r] = row.exists && row.query < work_.sequence.queries ? job_.problem.qk_dim : 0;
      const auto* first = reinterpret_cast<const Pair*>(row_address<sizeof(Pair) / 2>(
          q, q.offset(uint32_t(work_.sequence.index), uint32_t(row.head),
                      work_.sequence.first_query_row + uint32_t(row.query)) +
                 column));
#pragma unroll
      for (int i = r; i < 8 * kKeyPieces; i += 2)
        queries_[i / 4].high[i % 4] =
            ptx::load_bits_if(column + i / 8 * 32 < q_columns_[r], first + i / 8 * 16 + i / 2 % 4);
    }
  }

  RAPT_DEVICE void load_queries() {
    dequantizes_queries() ? load_query_pairs<uint16_t>() : load_query_pairs<uint32_t>();
  }

  RAPT_DEVICE void ready_queries() {
    const core::Operand& q = job_.problem.q;
#pragma unroll
    for (int step = 0; step < 2 * kKeyPieces; ++step) queries_[step].make_terms();
    if (!dequantizes_queries()) return;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const Row row = find_row(job_, work_, Fragment::tile_row(0, r));
      const uint8_t* scales =
          scale_bytes(q) + core::query_offset(q.scales, work_.sequence, row.head, row.query);
#pragma unroll
      for (int piece = 0; piece < kKeyPieces; ++piece) {
        const uint32_t byte =
            BlockScaled ? ptx::load_byte_if(32 * piece < q_columns_[r], scales + piece) : 0;
#pragma unroll
        for (int i = 8 * piece + r; i < 8 * piece + 8; i += 2) {
          uint32_t& pair = queries_[i / 4].high[i % 4];
          pair = dequantize(&pair, 0, ptx::scales_in_bf16(byte, byte));
        }
      }
    }
  }

  // Turns a bfloat16 row of q into float16, times the power of 2 that brings its largest element
  // near the top of that range. Elements down to 2^-31 of it stay exact. Returns the inverse.
  RAPT_DEVICE float move_to_float16(int r) {
    constexpr uint32_t kTopExponent = 14;
    constexpr uint32_t kExponents = 0x7F807F80;
    uint32_t largest = 0;
#pragma unroll
    for (int i = r; i < 8 * kKeyPieces; i += 2)
      largest = __vmaxu2(largest, queries_[i / 4].high[i % 4] & kExponents);
    largest = max(largest >> 16, largest & 0xFFFF) >> 7;
    largest = max(largest, __shfl_xor_sync(kWholeWarp, largest, 1));
    largest = max(largest, __shfl_xor_sync(kWholeWarp, largest, 2));
    const uint32_t inverse = (max(largest, kTopExponent + 1) - kTopExponent)
                             << core::kFloatMantissaBits;
    const float factor =
        __uint_as_float((2 * core::kFloatBias << core::kFloatMantissaBits) - inverse);
#pragma unroll
    for (int i = r; i < 8 * kKeyPieces; i += 2) {
      uint32_t& pair = queries_[i / 4].high[i % 4];
      pair = ptx::pack<core::Element::f16>(__uint_as_float(pair << 16) * factor,
                                           __uint_as_float(pair & 0xFFFF0000) * factor);
    }
    return __uint_as_float(inverse);
  }

  // Pair number `pair` of an FP8 piece.
  static RAPT_DEVICE uint32_t dequantize(const uint32_t* piece, int pair, uint32_t factor) {
    if constexpr (!BlockScaled) return ptx::fp8_to_f16<kCommonFp8>(piece[pair / 2], pair % 2);
    return scaled(ptx::fp8_to_bf16<kCommonFp8>(piece[pair / 2], pair % 2), factor);
  }

  static RAPT_DEVICE uint32_t byte_of(uint32_t word, int byte) { return word >> 8 * byte & 0xFF; }

  static RAPT_DEVICE uint32_t scaled(uint32_t pair, uint32_t factor) {
    return ptx::multiply_pairs<core::Element::bf16>(pair, factor);
  }

  RAPT_DEVICE void multiply_keys(const Pieces& now, float (&scores)[8]) const {
    const uint32_t scales[2] = {now.scales_of_lane(finder_of_key(0)),
                                now.scales_of_lane(finder_of_key(1))};
#pragma unroll
    for (int piece = 0; piece < kKeyPieces; ++piece) {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const int at = r * kKeyPieces + piece;
        const uint32_t scale = byte_of(scales[r], piece);
        const uint32_t factor = BlockScaled ? ptx::scales_in_bf16(scale, scale) : 0;
        uint32_t b[4];
#pragma unroll
        for (int pair = 0; pair < 4; ++pair)
          b[pair] = V::kDequantizes ? dequantize(now.keys + kWords * at, pair, factor)
                                    : now.keys[kWords * at + pair];
        queries_[2 * piece].multiply(scores + 4 * r, b);
        queries_[2 * piece + 1].multiply(scores + 4 * r, b + 2);
      }
    }
  }

  // One column of the pieces of two neighbouring keys.
  static RAPT_DEVICE uint32_t value_pair(const Pieces& now, int at, int column, uint32_t factors) {
    const uint32_t* first = now.values + kWords * at;
    const uint32_t* second = first + kWords;
    if constexpr (!V::kDequantizes)
      return __byte_perm(first[column / 2], second[column / 2], column % 2 == 0 ? 0x5410 : 0x7632);
    if constexpr (!BlockScaled)
      return ptx::fp8_to_f16<kCommonFp8>(
          __byte_perm(first[column / 4], second[column / 4], column / 2 % 2 == 0 ? 0x5140 : 0x7362),
          column % 2);
    const auto value = [column](const uint32_t* piece) {
      const float2 pair =
          ptx::unpack_f16(ptx::fp8_to_f16<kCommonFp8>(piece[column / 4], column / 2 % 2));
      return column % 2 == 0 ? pair.x : pair.y;
    };
    return scaled(ptx::truncate_to_bf16({value(first), value(second)}), factors);
  }

  RAPT_DEVICE void multiply_values(const Pieces& now, const float (&p)[8]) {
    Terms<V> a;
#pragma unroll
    for (int i = 0; i < 4; ++i) a.set(i, {p[2 * i], p[2 * i + 1]});
    uint32_t scales[4];  // from the block of the lane's first piece
#pragma unroll
    for (int key = 0; key < 4; ++key)
      scales[key] = now.scales_of_lane(finder_of_value(key)) >> lane_id() / 16 * 8;
#pragma unroll
    for (int tile = 0; tile < 8 * kBoxes; ++tile) {
      const int box = tile / 8;
      const auto pair = [&](int key) {
        const uint32_t factors =
            ptx::scales_in_bf16(byte_of(scales[key], 2 * box), byte_of(scales[key + 1], 2 * box));
        return value_pair(now, 4 * box + key, tile % 8, factors);
      };
      const uint32_t b[2] = {pair(0), pair(2)};
      a.multiply(o_accum_ + 4 * tile, b);
    }
  }

  const Job& job_;
  const core::WorkTile& work_;
  Finder finder_;
  uint32_t key_;  // the first of the next step
  int left_;      // steps
  int q_columns_[2] = {};
  Terms<V> queries_[2 * kKeyPieces] = {};
  Pieces pieces_ = {};
  Softmax<true> softmax_;
  float o_accum_[V::kVDim / 2];
};

}  // namespace rapt::cuda::decode
