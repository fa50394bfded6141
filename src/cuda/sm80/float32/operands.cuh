// The left operands of the two matmuls, Q and P, as terms in a warp's registers.
#pragma once

#include "cuda/collective/fragment.cuh"
#include "cuda/sm80/float32/terms.cuh"

namespace rapt::cuda::float32 {

// An A operand of 16 x 16, or two B operands of 16 x 8.
struct Terms {
  uint32_t high[4];
  uint32_t low[4];
};

// Calls visit(i, the scale of register i's key) for a fragment whose columns are keys.
template <int N, class Visit>
RAPT_DEVICE void with_key_scales(const float* scales, Visit visit) {
#pragma unroll
  for (int i = 0; i < N; i += 4) {
    const auto pair = *reinterpret_cast<const float2*>(scales + 2 * i + Fragment::first_column());
    visit(i, pair.x), visit(i + 1, pair.y), visit(i + 2, pair.x), visit(i + 3, pair.y);
  }
}

template <class Config>
class Queries {
 public:
  static constexpr int kSteps = Config::kColumns / 16;
  using Tile = TermTile<16, Config::kColumns>;

  RAPT_DEVICE explicit Queries(uint4* low_terms) : low_terms_(low_terms + lane_id()) {}

  // `factor` multiplies the dot products.
  RAPT_DEVICE void take(Tile tile, const float* scales, float factor) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      uint32_t(&low)[4] = terms_[step].low;
      ptx::load_matrices(terms_[step].high, tile.fragment(0, step));
      ptx::load_matrices(low, tile.fragment(0, kSteps + step));
      if (Config::kStoresLowQueries) low_terms_[32 * step] = {low[0], low[1], low[2], low[3]};
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) scales_.of[r] = scales[Fragment::tile_row(0, r)] * factor;
  }

  RAPT_DEVICE Terms terms(int step) const {
    Terms terms = terms_[step];
    if constexpr (Config::kStoresLowQueries) {
      const uint4 low = low_terms_[32 * step];
      terms.low[0] = low.x, terms.low[1] = low.y, terms.low[2] = low.z, terms.low[3] = low.w;
    }
    return terms;
  }

  // Turns products of terms into products of values.
  template <int N>
  RAPT_DEVICE void apply_scales(float (&dots)[N], const float* key_scales) const {
    with_key_scales<N>(key_scales, [&](int i, float scale) {
      dots[i] = __fmul_rn(dots[i], scales_.of[Fragment::row(i)] * scale);
    });
  }

 private:
  uint4* low_terms_;
  Terms terms_[kSteps];
  RowScales scales_;
};

// One tile's P. The scales of V's rows move into it, and it then gets a scale for each of its own
// rows. So a key that a row does not see costs the row no precision, however large its value is.
template <int Keys>
struct Weights {
  Terms terms[Keys / 16];
  RowScales scales;

  RAPT_DEVICE void take(float (&p)[Keys / 2], const float* value_scales) {
    with_key_scales<Keys / 2>(value_scales, [&](int i, float scale) { p[i] *= scale; });
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const RowScale scale(
          max_over<4>(reduce_row(p, r, [](float a, float b) { return fmaxf(a, b); })));
      scales.of[r] = scale.to_values;
#pragma unroll
      for (int i = 2 * r; i < Keys / 2; i += 4)
        scale.split(p[i], p[i + 1], terms[i / 8].high[i / 2 % 4], terms[i / 8].low[i / 2 % 4]);
    }
  }

  // The tensor cores round each addition toward zero, so they sum one tile only. This adds N
  // registers of their product to the O accumulator.
  template <int N>
  RAPT_DEVICE void accumulate(float* o_accum, const float* product) const {
#pragma unroll
    for (int i = 0; i < N; ++i)
      o_accum[i] = fmaf(product[i], scales.of[Fragment::row(i)], o_accum[i]);
  }
};

}  // namespace rapt::cuda::float32
