// The parts of a consumer's step that differ after an FP8 QK.
#pragma once

#include "cuda/sm90/prefill/exact_scores.cuh"
#include "cuda/sm90/prefill/mainloop.cuh"

namespace rapt::cuda::sm90 {

// Between a step's two matmuls a warp has time to spare. Anywhere else a scalar instruction would
// lengthen the softmax, which is the bound.
template <core::Element E, bool HasModifiers, KernelTraits Traits>
template <bool First>
RAPT_DEVICE void Consumer<E, HasModifiers, Traits>::while_fp8_qk_runs(bool ends_last_step) {
  if constexpr (First) {
    take_head_scales();
    if (arguments_.key_scales != nullptr) take_row_scales(scales_, shared_, work(), first_row_);
    // What lies in the rows past a sequence's queries must not ask for exact scores.
    const int live = live_queries(work()).size() * job_.tiling.heads;
#pragma unroll
    for (int r = 0; r < 2; ++r)
      if (Fragment::tile_row(hint::no_hoist(first_row_), r) >= live) scales_.of[r] = 0x1p-50F;
  } else {
    shared_.keys.empty(key_at_ - 1).arrive_if(ends_last_step & lane_id() == 0);
    softmax_.commit_row_sum();
  }
}

// As prepare_scores(), but it also starts on P, while the last PV runs.
template <core::Element E, bool HasModifiers, KernelTraits Traits>
template <bool First>
RAPT_DEVICE bool Consumer<E, HasModifiers, Traits>::prepare_fp8_scores() {
  hint::fence_operand(scores_);
  if (Traits.queries_in_registers) release_queries<First>();
  ++key_at_;
  bool needs_rescale = false;
  if (First || !softmax_.has_row_max() | flags_.extras() != 0) [[unlikely]] {
    hide_unseen_keys();
    needs_rescale = First || !softmax_.has_row_max() | flags_.flush().any();
    if (needs_rescale) softmax_.find_row_max(scores_, scales_, work().sequence);
  }
  softmax_.template begin_p<Traits.early_scores>(scores_, scales_);
  hint::fence_operand(scores_);
  // After the last tile this waits for that one again. Without such a loop in between, ptxas would
  // wait for PV before those exponentials.
  shared_.keys.consumer_wait(key_at_ - flags_.last());
  hint::fence_operand(scores_);
  return needs_rescale;
}

// K's stage is kept until here, since P may show that the warp needs exact scores.
template <core::Element E, bool HasModifiers, KernelTraits Traits>
template <bool First>
RAPT_DEVICE void Consumer<E, HasModifiers, Traits>::end_fp8_step(bool needs_rescale) {
  const bool is_coarse =
      First && softmax_.needs_exact_scores() | has_verdict_against(shared_, work_at_) |
                   !core::folds_into_exp2(scales_.of[0]) | !core::folds_into_exp2(scales_.of[1]);
  const bool overflowed = softmax_.overflowed_or(is_coarse);
  if ((!First && needs_rescale) | overflowed) [[unlikely]] {
    if (First)
      softmax_ = {}, softmax_.ask_for_exact_scores();
    else if (overflowed)
      softmax_.lower_p(scores_, work().sequence);
    if (softmax_.needs_exact_scores()) {
      const auto get_queries = [&](int step, uint32_t(&to)[4]) {
        if constexpr (Traits.queries_in_registers) {
#pragma unroll
          for (int n = 0; n < 4; ++n) to[n] = hint::no_hoist(queries_[4 * step + n]);
        } else {
          ptx::load_matrices(to, shared_.queries.tile(query_at_).fragment(first_row_, step));
        }
      };
      compute_exact_scores(scores_, get_queries, shared_.keys.tile(key_at_ - 1), scales_);
      hide_unseen_keys();
      softmax_.take_exact_scores(scores_, work().sequence);
    }
    softmax_.pack(p_, scores_);
    if (!First) rescale_and_flush();
  }
  shared_.keys.consumer_release(key_at_ - 1);
  if (!Traits.queries_in_registers) release_queries<First>();
}

template <core::Element E, bool HasModifiers, KernelTraits Traits>
RAPT_DEVICE void Consumer<E, HasModifiers, Traits>::hide_unseen_keys() {
  make_scores<false>(scores_, job_, work(), first_row_, flags_.tile() * Traits.keys, flags_.needs(),
                     PreparedTile{*this, work(), key_at_ - 1}, {});
}

}  // namespace rapt::cuda::sm90
