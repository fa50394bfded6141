// From the arguments of an attention call to a core::Problem.
#pragma once

#include "api/validate/footprint.hpp"
#include "api/validate/scales.hpp"
#include "api/validate/shared_prefix.hpp"
#include "api/validate/window.hpp"
#include "core/kernel.hpp"

namespace rapt::api {

class AttentionCall {
 public:
  // Checks shapes, types and scalars. `args` must outlive this.
  explicit AttentionCall(const rapt_attention_args& args);
  AttentionCall(const AttentionCall&) = delete;
  AttentionCall& operator=(const AttentionCall&) = delete;

  [[nodiscard]] const core::Problem& problem() const { return problem_; }
  [[nodiscard]] const SharedPrefix& shared_prefix() const { return shared_prefix_; }
  [[nodiscard]] rapt_device device() const { return q_.device(); }
  [[nodiscard]] Footprint footprint() const {
    // The scales of `out` end both lists. Those of blocks are written, and the others read.
    const size_t written = out_scales_.blocked() ? 1 : 0;
    return {q_, std::span(inputs_).first(inputs_.size() - written),
            std::span(results_).first(results_.size() - 1 + written)};
  }
  // Only a call that is explained may lack it.
  [[nodiscard]] bool lengths_have_memory() const;

  // All else that running needs: usable tensors, and the values of lengths and page numbers where
  // the host can read them.
  void check_memory(const core::Launch& launch) const;

 private:
  void read_queries();
  void read_keys();
  void read_qv();
  void read_results();
  void read_positions();
  void read_scores();
  void read_mask();
  void check_values(const core::Launch& launch) const;
  // The type that a result has by default.
  [[nodiscard]] rapt_dtype query_type() const { return q_scales_ ? RAPT_BFLOAT16 : q_.dtype(); }

  const rapt_attention_args& args_;
  const Layout& layout_;
  Tensor q_, k_, v_, out_, lse_, mask_, alibi_slopes_, sinks_;
  Tensor q_lens_, kv_lens_, kv_starts_, cu_seqlens_q_, cu_seqlens_kv_, page_table_, q_offsets_;
  Tensor qv_, indices_, key_ranges_, shared_prefix_tensor_;
  Scales q_scales_, k_scales_, v_scales_, qv_scales_, out_scales_;
  std::array<const Tensor*, 22> inputs_{&q_,
                                        &k_,
                                        &v_,
                                        &mask_,
                                        &alibi_slopes_,
                                        &sinks_,
                                        &q_lens_,
                                        &kv_lens_,
                                        &kv_starts_,
                                        &cu_seqlens_q_,
                                        &cu_seqlens_kv_,
                                        &page_table_,
                                        &q_offsets_,
                                        &qv_,
                                        &indices_,
                                        &key_ranges_,
                                        &shared_prefix_tensor_,
                                        &q_scales_.tensor(),
                                        &k_scales_.tensor(),
                                        &v_scales_.tensor(),
                                        &qv_scales_.tensor(),
                                        &out_scales_.tensor()};
  std::array<const Tensor*, 3> results_{&out_, &lse_, &out_scales_.tensor()};
  Extents query_extents_;
  Window window_;
  SharedPrefix shared_prefix_;
  core::Problem problem_;
};

}  // namespace rapt::api
