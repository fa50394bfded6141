// Decode's direct main loop. In each step a warp loads 16 keys from global memory straight into the
// registers that its matmuls read, with no shared memory and no barrier.
//
// A lane loads pieces of 8 columns. Of K it has pieces lane % 4, lane % 4 + 4 and so on, of the
// keys lane / 4 and lane / 4 + 8. A dot product does not mind that order of columns, since Q has it
// too. Of V it has pieces lane / 4 and lane / 4 + 8 of the four keys whose P it holds. That leaves
// it the O accumulator of 16 columns in each 64.
#pragma once

#include "cuda/collective/dequantize.cuh"
#include "cuda/collective/head_scales.cuh"
#include "cuda/collective/softmax.cuh"
#include "cuda/collective/terms.cuh"
#include "cuda/sm80/decode/config.cuh"

namespace rapt::cuda::decode {

// One KV head's rows of K, V or their scales.
struct HeadRows {
  const char* first;
  int64_t page_bytes;
  uint32_t token_bytes;

  RAPT_DEVICE const char* at(uint32_t page, uint32_t token, int byte = 0) const {
    return hint::mad_wide(first + byte + page * page_bytes, token, token_bytes);
  }
};

// With BlockScaled, k and v are MXFP8 blocked along their rows. 8-bit inputs are kCommonFp8. With
// block scales they become bfloat16. Without, they become float16, which takes a third of the
// instructions, and so does q, which is then bfloat16.
template <class Variant, bool BlockScaled = false, int Warps = kWarps>
class DirectMainloop {
 public:
  using V = Variant;
  static constexpr int kKeys = 16 * Warps;
  // Narrow rows need a third CTA on the multiprocessor to keep enough bytes in flight.
  static constexpr int kResidentCtas = V::kVDim <= 64 && !V::kDequantizes ? 3 : 2;
  static constexpr int kSplitCost = 2;
  static constexpr int kStageBytes = 0;

  RAPT_DEVICE DirectMainloop(const DecodeJob& decode, const core::WorkTile& work, char*)
      : DirectMainloop(decode.job, work) {}

  RAPT_DEVICE DirectMainloop(const Job& job, const core::WorkTile& work) : job_(job), work_(work) {
    const core::Problem& problem = job_.problem;
    k_ = rows_of<kBytes>(problem.k);
    v_ = rows_of<kBytes>(problem.v);
    if constexpr (BlockScaled) {
      k_scales_ = rows_of<1>(problem.k.scales);
      v_scales_ = rows_of<1>(problem.v.scales);
    }
  }

  // Issues the first loads.
  RAPT_DEVICE void start() {
    readable_ = work_.sequence.keys;
    const uint32_t begin = work_.key_tiles.begin * kKeys + threadIdx.x / 32 * 16;
    const uint32_t end = min(uint32_t(work_.key_tiles.end) * kKeys, uint32_t(readable_.end));
    key_ = begin + (static_cast<int>(begin) <= readable_.begin - 16 ? kKeys : 0);
    left_ = !live_queries(work_).empty() && key_ < end ? (end - key_ - 1) / kKeys + 1 : 0;
    left_ = warp_uniform(left_);
    if (left_ == 0) return;
    look_up();
    const Place place = next_place();
    load_keys(place);
    load_queries();
    load_values(place);
  }

  // A very short range would otherwise wait for the memory in each step. In a long one, prefetching
  // only takes bandwidth away.
  RAPT_DEVICE void prefetch_if_short(int most_steps) const {
    if (paged() || left_ > most_steps) return;
#pragma unroll 1
    for (int step = 1; step < left_; ++step) prefetch_step(step);
  }

  RAPT_DEVICE void abandon() {}

  RAPT_DEVICE void run() {
    clear(o_accum_);
    if (left_ == 0) return;
    RowScales scales{{job_.scale, job_.scale}};
    if constexpr (V::kDequantizes && !BlockScaled) {
      scales = with_head_scales<true>(job_.scale, job_, work_, 0);
#pragma unroll
      for (int r = 0; r < 2; ++r) scales.of[r] *= move_to_float16(r);
    }
    ready_queries();
    const core::Range interior = work_.sequence.seen_by_all(live_queries(work_));
#pragma unroll 1
    for (bool first = true; left_ > 0; first = false) {
      // Take this step's pieces, and find the next step's. A wait for any load is a wait for all,
      // so 8-bit pieces are set aside in a copy, which lets the next loads start before the
      // matmuls.
      const Pieces now = pieces_;
      const int first_key = static_cast<int>(key_);
      key_ += kKeys, --left_, ++since_look_up_;
      if (since_look_up_ == 32) [[unlikely]]
        look_up();
      const Place next = next_place();
      if (kSetsKeysAside && left_ > 0) load_keys(next), load_values(next);
      // One step of 8-bit keys is too few bytes in flight.
      if (V::kDequantizes && !BlockScaled && !paged() && left_ > 1) prefetch_step(1);

      // S = QK.
      float scores[8] = {};
      multiply_keys(now, scores);
      if (!kSetsKeysAside && left_ > 0) {
        load_keys(next);
        if (kSetsValuesAside) load_values(next);
      }

      // Scale, hide what is not visible, and take the online softmax.
#pragma unroll
      for (int i = 0; i < 8; ++i) scores[i] *= scales.of[Fragment::row(i)];
      const bool edge = first_key < interior.begin || first_key > interior.end - 16;
      make_scores<false>(scores, job_, work_, 0, first_key, {edge, false},
                         TileFromWork<V::kElement>{job_, work_, first_key});
      if (softmax_.template compute_p<V::kOperand, V::kOperand == core::Element::f16>(scores,
                                                                                      job_) &&
          !first) [[unlikely]]
        softmax_.rescale(o_accum_);

      // O += PV.
      multiply_values(now, scores);
      if (!kSetsValuesAside && left_ > 0) load_values(next);
    }
    if constexpr (V::kDequantizes && !BlockScaled) apply_value_scale<true>(o_accum_, job_, work_);
  }

  RAPT_DEVICE core::SoftmaxState<float> state(int r) const { return softmax_.state(r); }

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

  // The lane's pieces of 16 keys.
  struct Pieces {
    uint32_t keys[2 * kKeyPieces * kWords];
    uint32_t values[4 * kBoxes * kWords];
    uint32_t key_scales[2 * kKeyPieces];
    uint32_t value_scales[4 * kBoxes];
  };

  // Where some 16 keys are: key j is token j + shift of this page.
  struct Place {
    uint32_t page;
    int32_t shift;
    uint32_t key;
  };

  RAPT_DEVICE bool paged() const { return job_.problem.keys.storage == core::Storage::paged; }

  // For keys in no pages, `step` steps from now. Lanes 0 to 15 take K, the rest V.
  RAPT_DEVICE void prefetch_step(int step) const {
    const HeadRows rows = lane_id() < 16 ? k_ : v_;
    const int bytes = kBytes * (lane_id() < 16 ? job_.problem.qk_dim : job_.problem.v_dim);
    const char* from = rows.at(0, token_of({0, 0, key_ + step * kKeys}, lane_id() % 16));
#pragma unroll
    for (int byte = 0; byte < kBytes * V::kQkDim; byte += 128)
      ptx::prefetch_to_l2(from + byte, byte < bytes);
  }

  template <int Bytes>
  RAPT_DEVICE HeadRows rows_of(const core::View& view) const {
    const bool dense = job_.problem.keys.storage == core::Storage::dense;
    const int64_t first = view.offset(uint32_t(dense ? work_.sequence.index : 0),
                                      uint32_t(work_.kv_head), work_.sequence.first_key_row);
    return {row_address<Bytes>(view, first), view.outer_stride * Bytes,
            static_cast<uint32_t>(view.token_stride * Bytes)};
  }

  // Lane i finds the page of the keys that come i steps from now.
  RAPT_DEVICE void look_up() {
    since_look_up_ = pages_ = shifts_ = 0;
    if (!paged()) return;
    const uint32_t key = min(key_ + lane_id() * kKeys, readable_.end - 1U);
    const core::KeyPlace place = core::find_page(job_.problem.pages, work_.sequence.index, key);
    pages_ = place.outer;
    shifts_ = static_cast<int32_t>(place.token - key);
  }

  RAPT_DEVICE Place next_place() const {
    return {__shfl_sync(kWholeWarp, pages_, since_look_up_),
            __shfl_sync(kWholeWarp, shifts_, since_look_up_), key_};
  }

  // A key that must not be read gives way to its nearest neighbour. Its score is then hidden.
  RAPT_DEVICE uint32_t token_of(Place place, int row) const {
    return core::clamp<uint32_t>(place.key + row, readable_.begin, readable_.end - 1) + place.shift;
  }

  RAPT_DEVICE void load_keys(Place place) {
    const core::Problem& problem = job_.problem;
    const int column = lane_id() % 4 * 8;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const uint32_t token = token_of(place, Fragment::tile_row(0, r));
      const char* from = k_.at(place.page, token, kBytes * column);
#pragma unroll
      for (int piece = 0; piece < kKeyPieces; ++piece) {
        const int at = r * kKeyPieces + piece;
        const bool exists = column + 32 * piece < problem.qk_dim;
        ptx::stream_words_if<kWords>(exists, pieces_.keys + kWords * at,
                                     from + 32 * kBytes * piece);
        if constexpr (BlockScaled)
          pieces_.key_scales[at] =
              ptx::load_byte_if(exists, k_scales_.at(place.page, token) + piece);
      }
    }
  }

  RAPT_DEVICE void load_values(Place place) {
    const core::Problem& problem = job_.problem;
    const int column = lane_id() / 4 * 8;
#pragma unroll
    for (int key = 0; key < 4; ++key) {
      const uint32_t token = token_of(place, Fragment::first_column() + Fragment::column(key));
      const char* from = v_.at(place.page, token, kBytes * column);
#pragma unroll
      for (int box = 0; box < kBoxes; ++box) {
        const int at = box * 4 + key;
        const bool exists = column + 64 * box < problem.v_dim;
        ptx::stream_words_if<kWords>(exists, pieces_.values + kWords * at,
                                     from + 64 * kBytes * box);
        if constexpr (BlockScaled)
          pieces_.value_scales[at] =
              ptx::load_byte_if(exists, v_scales_.at(place.page, token, column / 32) + 2 * box);
      }
    }
  }

  RAPT_DEVICE bool dequantizes_queries() const {
    return BlockScaled && V::kInputPath == InputPath::dequantized &&
           core::is_quantized(job_.problem.q);
  }

  // Pair by pair: from wider loads they would be put in the matmul's order again in every step.
  template <class Pair>
  RAPT_DEVICE void load_query_pairs() {
    const core::View& q = job_.problem.q;
    const int column = lane_id() % 4 * 8;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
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
        const uint32_t byte = ptx::load_byte_if(32 * piece < q_columns_[r], scales + piece);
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

  static RAPT_DEVICE uint32_t scaled(uint32_t pair, uint32_t factor) {
    return ptx::multiply_pairs<core::Element::bf16>(pair, factor);
  }

  RAPT_DEVICE void multiply_keys(const Pieces& now, float (&scores)[8]) const {
#pragma unroll
    for (int piece = 0; piece < kKeyPieces; ++piece) {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const int at = r * kKeyPieces + piece;
        const uint32_t factor =
            BlockScaled ? ptx::scales_in_bf16(now.key_scales[at], now.key_scales[at]) : 0;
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
  static RAPT_DEVICE uint32_t value_pair(const Pieces& now, int at, int column) {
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
    return scaled(ptx::truncate_to_bf16({value(first), value(second)}),
                  ptx::scales_in_bf16(now.value_scales[at], now.value_scales[at + 1]));
  }

  RAPT_DEVICE void multiply_values(const Pieces& now, const float (&p)[8]) {
    Terms<V> a;
#pragma unroll
    for (int i = 0; i < 4; ++i) a.set(i, {p[2 * i], p[2 * i + 1]});
#pragma unroll
    for (int tile = 0; tile < 8 * kBoxes; ++tile) {
      const uint32_t b[2] = {value_pair(now, tile / 8 * 4, tile % 8),
                             value_pair(now, tile / 8 * 4 + 2, tile % 8)};
      a.multiply(o_accum_ + 4 * tile, b);
    }
  }

  const Job& job_;
  const core::WorkTile& work_;
  core::Range readable_;
  uint32_t key_;  // the first of the next step
  int left_;      // steps
  int since_look_up_;
  uint32_t pages_;
  int32_t shifts_;
  HeadRows k_, v_, k_scales_, v_scales_;
  int q_columns_[2];
  Terms<V> queries_[2 * kKeyPieces];
  Pieces pieces_ = {};
  Softmax<true> softmax_;
  float o_accum_[V::kVDim / 2];
};

}  // namespace rapt::cuda::decode
