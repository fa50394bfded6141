// From the arguments of an attention call to a core::Problem.
#pragma once

#include "api/scales.hpp"
#include "core/kernel.hpp"

namespace rapt::api {

class AttentionCall {
 public:
  // Checks shapes, types and scalars. `args` must outlive this.
  explicit AttentionCall(const rapt_attention_args& args);

  [[nodiscard]] const core::Problem& problem() const { return problem_; }
  [[nodiscard]] rapt_device device() const { return q_.device(); }
  [[nodiscard]] bool has_rows() const { return problem_.batch > 0 && query_extents_.tokens > 0; }

  void check_devices() const;
  // That, and all else that running needs: real memory, no overlap, and the values of lengths and
  // page numbers where the host can read them.
  void check_memory(const core::Launch& launch) const;

 private:
  void read_queries();
  void read_keys();
  void read_results();
  void read_positions();
  void read_scores();
  void read_mask();
  void check_values(const core::Launch& launch) const;
  [[nodiscard]] auto inputs() const;
  // The type that a result has by default, and that a mask may have.
  [[nodiscard]] rapt_dtype query_type() const { return q_scales_ ? RAPT_BFLOAT16 : q_.dtype(); }

  const rapt_attention_args& args_;
  const Layout& layout_;
  Tensor q_, k_, v_, out_, lse_, mask_, alibi_slopes_, sinks_;
  Tensor q_lens_, kv_lens_, kv_starts_, cu_seqlens_q_, cu_seqlens_kv_, page_table_, q_offsets_;
  Scales q_scales_, k_scales_, v_scales_;
  Extents query_extents_;
  core::Problem problem_;
};

}  // namespace rapt::api
