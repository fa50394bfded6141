// The online softmax of one half. A thread has a whole row, so nothing is shuffled. The row max is
// lazy, as in collective/softmax.cuh, and moves so seldom that these warps rescale O themselves.
#pragma once

#include "cuda/collective/head_scales.cuh"
#include "cuda/collective/two_level_accumulator.cuh"
#include "cuda/ptx/convert.cuh"
#include "cuda/sm100/prefill/exponentials.cuh"
#include "cuda/sm100/prefill/shared_storage.cuh"

namespace rapt::cuda::sm100 {

// The second level of a long sum. It must be a variable of its own, as TwoLevelAccumulator must.
struct OuterAccumulator {
  float columns[kMostVDim + 1];  // the last is the row max to which they refer
};

template <class Config>
class RowSoftmax {
 public:
  RAPT_DEVICE RowSoftmax(const Arguments& arguments, SharedStorage<Config>& shared,
                         OuterAccumulator& outer, int half)
      : arguments_(arguments),
        shared_(shared),
        handover_(shared.handovers[half]),
        outer_(outer),
        half_(half),
        lanes_(shared.own_lanes()) {}

  RAPT_DEVICE void run() {
    uint32_t step_parity = 0;
    uint32_t work_parity = 0;
    shared_.for_each_work_slot([&](const WorkSlot& slot) {
      if (half_ >= warp_uniform(slot.halves)) return;
      begin_row(slot.work);
      const int steps = warp_uniform(slot.work.key_tiles.size());
      const int last_tile = warp_uniform(slot.work.key_tiles.end) - 1;
#pragma unroll 1
      for (int step = 0; step < steps; ++step, step_parity ^= 1) {
        handover_.scores_full.wait(step_parity);
        tcgen05::fence_after_sync();
        attend((last_tile - step) * kKeys, step, step == steps - 1);
      }
      handover_.o_read.wait(work_parity ^ 1);
      work_parity ^= 1;
      handover_.states[row_index()] = {row_max_ * kLn2, row_sum_};
      handover_.o_full.arrive();
    });
  }

 private:
  static constexpr bool kScaled = Config::kScaled;
  static constexpr int kBlocks = kKeys / kBlockKeys;
  static constexpr float kNoMax = -FLT_MAX;

  // A row's scores for one key tile. P = exp2(score * scale - offset).
  struct Scores {
    float of[kKeys];
    float block_max[kBlocks];
    float scale;
    float offset;
  };

  static RAPT_DEVICE uint32_t row_index() { return threadIdx.x % kRows; }
  RAPT_DEVICE bool is_float16() const {
    return !kScaled && arguments_.job.problem.q.element == core::Element::f16;
  }

  RAPT_DEVICE void begin_row(const core::WorkTile& work) {
    const core::Problem& problem = arguments_.job.problem;
    const Row row = find_half_row(arguments_, work, half_, row_index());
    live_ = is_live(work, row);
    seen_ = live_ ? work.sequence.seen_by(row.query) : core::Range{0, core::kMaxTokens};
    scale_ =
        arguments_.job.scale_log2 * head_scale<false>(problem.k, work, work.kv_head) *
        head_scale<false>(problem.q, work, problem.q.heads_per_scale > 1 ? work.kv_head : row.head);
    row_max_ = kNoMax;
    row_sum_ = 0;
  }

  RAPT_DEVICE void attend(int first_key, int step, bool last) {
    Scores scores;
    tcgen05::load(scores.of, lanes_ + scores_column(half_));
    if constexpr (kScaled) {
      tcgen05::fence_before_sync();
      handover_.scores_read.arrive();
    }
    make_scale_positive(scores);
    hide_unseen(scores, {seen_.begin - first_key, seen_.end - first_key});
    const float rescale = raise_row_max(scores);
    const AccumFlush due = AccumFlush::at<kKeys>(step, last);
    // The scores came after the last PV, so O is at rest.
    if (step > 0 && (__any_sync(kWholeWarp, rescale != 1) || due.any())) [[unlikely]]
      adjust_o(rescale, due);
    subtract_huge_row_max(scores);

    if constexpr (kScaled)
      store_p<core::Element::e4m3>(scores);
    else if (is_float16())
      store_p<core::Element::f16>(scores);
    else
      store_p<core::Element::bf16>(scores);
  }

  // The largest dot product must give the largest score, but a head's scale may be anything.
  RAPT_DEVICE void make_scale_positive(Scores& scores) const {
    const bool folds = core::folds_into_exp2(scale_);
    scores.scale = folds ? scale_ : 1;
    if (__all_sync(kWholeWarp, folds)) [[likely]]
      return;
    const float factor = folds ? 1 : scale_;
#pragma unroll
    for (float& score : scores.of) score *= factor;
  }

  static RAPT_DEVICE void hide_unseen(Scores& scores, core::Range seen) {
    if (__all_sync(kWholeWarp, seen.begin <= 0 && seen.end >= kKeys)) [[likely]]
      return;
    const auto bits_from = [](int key) { return __funnelshift_lc(0, ~0U, max(key, 0)); };
#pragma unroll
    for (int first = 0; first < kKeys; first += 32) {
      const uint32_t shown = bits_from(seen.begin - first) & ~bits_from(seen.end - first);
#pragma unroll
      for (int i = 0; i < 32; ++i)
        if ((shown & 1U << i) == 0) scores.of[first + i] = -INFINITY;
    }
  }

  // Returns the rescale factor. e4m3 is exact only for the key that sets the row max, so there a
  // key that outweighs all earlier ones together does that too.
  RAPT_DEVICE float raise_row_max(Scores& scores) {
    float tile_max = -INFINITY;
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      float& largest = scores.block_max[block] = scores.of[block * kBlockKeys];
#pragma unroll
      for (int i = 1; i < kBlockKeys; ++i)
        largest = fmaxf(largest, scores.of[block * kBlockKeys + i]);
      tile_max = fmaxf(tile_max, largest);
    }
    tile_max = __fmul_rn(tile_max, scores.scale);
    PRange range = is_float16() ? PRange{10, 15} : PRange{0, 7};
    if constexpr (kScaled) range.limit = fminf(range.limit, __log2f(row_sum_));
    if (!(live_ && tile_max - row_max_ > range.limit)) return 1;
    const float old = row_max_;
    row_max_ = is_huge(tile_max) ? tile_max : tile_max - range.lift;
    const float rescale = ptx::exp2(old - row_max_);
    row_sum_ *= rescale;
    return rescale;
  }

  // Past this size a multiply-add would expose the rounding of the row max, or of its sum with a
  // block's exponent.
  static RAPT_DEVICE bool is_huge(float row_max) {
    return fabsf(row_max) > (kScaled ? 0x1p12F : 0x1p20F) && row_max != kNoMax;
  }

  RAPT_DEVICE void subtract_huge_row_max(Scores& scores) const {
    const bool huge = is_huge(row_max_);
    scores.offset = huge ? 0 : row_max_;
    if (!__any_sync(kWholeWarp, huge)) [[likely]]
      return;
    const float factor = huge ? scores.scale : 1;
    const float subtracted = huge ? row_max_ : 0;
#pragma unroll
    for (float& score : scores.of) score = __fmul_rn(score, factor) - subtracted;
#pragma unroll
    for (float& score : scores.block_max) score = __fmul_rn(score, factor) - subtracted;
    if (huge) scores.scale = 1;
  }

  RAPT_DEVICE void adjust_o(float rescale, AccumFlush due) {
    constexpr int kAtOnce = 16;
    float& outer_max = outer_.columns[kMostVDim];
    const float outer_rescale = due.adds_outer ? ptx::exp2(outer_max - row_max_) : 0;
    if (due.flushes) outer_max = row_max_;
#pragma unroll 1
    for (int first = 0; first < arguments_.job.problem.v_dim; first += kAtOnce) {
      float o[kAtOnce];
      uint32_t words[kAtOnce];
      tcgen05::load(o, lanes_ + o_column(half_) + first);
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        float& outer = outer_.columns[first + i];
        o[i] *= rescale;
        if (due.adds_outer) o[i] += outer * outer_rescale;
        if (due.flushes) outer = o[i], o[i] = 0;
        words[i] = __float_as_uint(o[i]);
      }
      tcgen05::store(lanes_ + o_column(half_) + first, words);
    }
  }

  // Each 32 values of an e4m3 P get a block scale, so that faint keys are not lost. It puts the
  // block's largest in (2^7, 2^8], and costs no multiplication, since it joins the offset.
  RAPT_DEVICE void choose_p_scales(const Scores& scores, float (&exponents)[kBlocks]) const {
    uint32_t word = 0;
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      const float largest = fmaf(scores.block_max[block], scores.scale, -scores.offset);
      exponents[block] = fminf(fmaxf(ceilf(largest) - 8, -126), 0);
      word |= (static_cast<int>(exponents[block]) + ptx::kUnitScale) << 8 * block;
    }
    shared_.scales.p[half_].words[tcgen05::scale_word_offset(row_index()) / 4] = word;
    chip::fence_proxy_async();
  }

  // `value`, through a loop that never runs. Without it ptxas computes all the exponentials
  // first, and the early part of P is no earlier.
  static RAPT_DEVICE float from_here_on(float value) {
#pragma unroll 1
    for (uint32_t i = hint::hidden_zero(); i != 0; --i) value *= value;
    return value;
  }

  template <core::Element E>
  RAPT_DEVICE void store_p(const Scores& scores) {
    constexpr int kBlockColumns = kBlockKeys * Config::kElementBytes / 4;
    float exponents[kBlocks] = {};
    if constexpr (kScaled) choose_p_scales(scores, exponents);
    float2 sum{};
    float offset = scores.offset;
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      const float2 own = store_p_block<E>(lanes_ + scores_column(half_) + block * kBlockColumns,
                                          scores.of + block * kBlockKeys, scores.scale,
                                          kScaled ? offset + exponents[block] : offset);
      sum = chip::fma(own, twice(kScaled ? ptx::exp2(exponents[block]) : 1), sum);
      const int keys = (block + 1) * kBlockKeys;
      if (keys == kEarlyKeys || keys == kKeys) {
        tcgen05::wait_for_stores();
        tcgen05::fence_before_sync();
        (keys == kKeys ? handover_.p_full : handover_.early_p_full).arrive();
      }
      if (keys == kEarlyKeys) offset = from_here_on(offset);
    }
    row_sum_ += sum.x + sum.y;
  }

  const Arguments& arguments_;
  SharedStorage<Config>& shared_;
  Handover& handover_;
  OuterAccumulator& outer_;
  const int half_;
  const uint32_t lanes_;

  bool live_ = false;
  core::Range seen_;
  float scale_ = 0;
  float row_max_ = kNoMax;  // in exp2's units
  float row_sum_ = 0;
};

}  // namespace rapt::cuda::sm100
