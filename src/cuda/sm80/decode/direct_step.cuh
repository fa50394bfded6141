// A warp's step of 16 keys, whose 16-bit rows go from global memory straight into the registers
// that its matmuls read.
//
// A lane loads pieces of 8 columns. Of K it has pieces lane % 4, lane % 4 + 4 and so on, of the
// keys lane / 4 and lane / 4 + 8. A dot product does not mind that order of columns, since Q has it
// too. Of V it has pieces lane / 4 and lane / 4 + 8 of the four keys whose P it holds. That leaves
// it the O accumulator of 16 columns in each 64.
#pragma once

#include "cuda/collective/softmax.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/sm80/decode/key_finder.cuh"

namespace rapt::cuda::decode {

struct DirectVariants {
  template <class Visit>
  static auto with(const core::Problem& problem, Visit visit) {
    const auto of_type = [&]<core::Element E> {
      return core::greater(problem.qk_dim, problem.v_dim) <= 64
                 ? visit(Variant<E, true, 64, 64>{})
                 : visit(Variant<E, true, 128, 128>{});
    };
    return problem.q.element == core::Element::bf16
               ? of_type.template operator()<core::Element::bf16>()
               : of_type.template operator()<core::Element::f16>();
  }
};

template <class V>
class DirectStep {
 public:
  // The columns of the lane's first pieces.
  static RAPT_DEVICE int key_column() { return lane_id() % 4 * 8; }
  static RAPT_DEVICE int value_column() { return lane_id() / 4 * 8; }

  // These three take the address of the lane's first piece, and the columns from there to the end
  // of the row. The rest stay zeros.
  //
  // Pair by pair: from wider loads they would be put in the matmul's order again in every step.
  RAPT_DEVICE void load_query(int r, const char* from, int columns) {
#pragma unroll
    for (int i = r; i < 8 * kKeyPieces; i += 2)
      queries_[i] = ptx::load_bits_if(
          i / 8 * 32 < columns, reinterpret_cast<const uint32_t*>(from) + i / 8 * 16 + i / 2 % 4);
  }

  RAPT_DEVICE void load_key(int r, const char* from, int columns) {
#pragma unroll
    for (int piece = 0; piece < kKeyPieces; ++piece)
      ptx::stream_words_if<4>(32 * piece < columns, keys_[r][piece], from + 64 * piece);
  }

  RAPT_DEVICE void load_value(int key, const char* from, int columns) {
#pragma unroll
    for (int box = 0; box < kBoxes; ++box)
      ptx::stream_words_if<4>(64 * box < columns, values_[box][key], from + 128 * box);
  }

  // S += QK.
  RAPT_DEVICE void multiply_keys(float (&scores)[8]) const {
#pragma unroll
    for (int piece = 0; piece < kKeyPieces; ++piece) {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        ptx::mma<V::kElement>(scores + 4 * r, queries_ + 8 * piece, keys_[r][piece]);
        ptx::mma<V::kElement>(scores + 4 * r, queries_ + 8 * piece + 4, keys_[r][piece] + 2);
      }
    }
  }

  // O += PV.
  RAPT_DEVICE void multiply_values(const float (&p)[8]) {
    uint32_t a[4];
    pack_p<V::kElement>(a, p);
#pragma unroll
    for (int tile = 0; tile < 8 * kBoxes; ++tile) {
      // One column of the pieces of two neighbouring keys.
      const auto pair = [&](int key) {
        const auto& pieces = values_[tile / 8];
        return __byte_perm(pieces[key][tile % 8 / 2], pieces[key + 1][tile % 8 / 2],
                           tile % 2 == 0 ? 0x5410 : 0x7632);
      };
      const uint32_t b[2] = {pair(0), pair(2)};
      ptx::mma<V::kElement>(o_accum + 4 * tile, a, b);
    }
  }

  // Writes row r to shared memory, with its columns back in order.
  RAPT_DEVICE void write_o_accum(int r, float* row) const {
#pragma unroll
    for (int vec = 0; vec < V::kVDim / 16; ++vec) {
      const float* from = o_accum + vec / 4 * 32 + vec % 2 * 16 + 2 * r + vec / 2 % 2;
      reinterpret_cast<float4*>(row)[vec / 4 * 16 + lane_id() % 4 * 4 + vec % 4] = {
          from[0], from[4], from[8], from[12]};
    }
  }

  float o_accum[V::kVDim / 2];

 private:
  static constexpr int kKeyPieces = V::kQkDim / 32;
  static constexpr int kBoxes = V::kVDim / 64;

  uint32_t queries_[8 * kKeyPieces] = {};
  uint32_t keys_[2][kKeyPieces][4] = {};
  uint32_t values_[kBoxes][4][4] = {};
};

}  // namespace rapt::cuda::decode
