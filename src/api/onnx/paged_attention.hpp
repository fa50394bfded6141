// The meaning of com.microsoft's PagedAttention.
#pragma once

#include "api/onnx/qk_norm.hpp"
#include "api/onnx/scaled_cache.hpp"
#include "api/validate/footprint.hpp"
#include "api/validate/options.hpp"
#include "api/validate/window.hpp"

namespace rapt::api::onnx {

// Has the members of Attention, with their meanings.
class PagedAttention {
 public:
  explicit PagedAttention(const rapt_paged_attention_args& args);
  PagedAttention(const PagedAttention&) = delete;
  PagedAttention& operator=(const PagedAttention&) = delete;

  [[nodiscard]] rapt_device device() const { return query_.device(); }
  [[nodiscard]] Footprint footprint() const { return {query_, inputs_, results_}; }
  [[nodiscard]] static bool lengths_have_memory() { return false; }
  [[nodiscard]] rapt_onnx_shapes shapes() const;
  void plan(Steps& steps) const;
  void check_memory(const core::Launch& launch) const;

 private:
  void read_operands();
  void read_caches();
  void read_places();
  void read_scores();
  void check_values(const core::Launch& launch) const;
  [[nodiscard]] bool latent() const { return args_.latent != 0; }
  [[nodiscard]] QkNorm norm() const;
  [[nodiscard]] Heads pool_of(const Tensor& cache) const;
  void plan_append(Steps& steps, core::PagedAppend append) const;

  const rapt_paged_attention_args& args_;
  Tensor query_, key_, value_, key_cache_, value_cache_, offsets_, past_seqlens_, block_table_;
  Tensor cos_cache_, sin_cache_, slot_mapping_, head_sink_, q_norm_weight_, k_norm_weight_;
  Tensor k_scale_, v_scale_, output_;
  std::array<const Tensor*, 14> inputs_{
      &query_,         &key_,           &value_,     &offsets_,      &past_seqlens_,
      &block_table_,   &cos_cache_,     &sin_cache_, &slot_mapping_, &head_sink_,
      &q_norm_weight_, &k_norm_weight_, &k_scale_,   &v_scale_};
  std::array<const Tensor*, 3> results_{&output_, &key_cache_, &value_cache_};
  ScoreFactors factors_;
  Window window_;
  CacheFormats formats_;
  Heads queries_, keys_, values_;
  int64_t v_dim_ = 0;
  core::PagedAppend step_;  // all but what it moves
};

}  // namespace rapt::api::onnx
