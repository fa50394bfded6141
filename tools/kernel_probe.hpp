// Finds out what a kernel takes, by putting calls to its table entry. Nothing runs and no memory is
// read.
#pragma once

#include <array>
#include <rapt/rapt.hpp>

#include "api/validate/attention_call.hpp"

namespace rapt::tools {

struct Probe {
  DType q = DType::bfloat16;
  DType kv = DType::bfloat16;
  Format format = Format::fp8;  // of those that are 8-bit
  int64_t dim = 128;
  int64_t v_dim = 128;
  bool v_blocked_along_tokens = false;
  bool unaligned = false;
  AttentionOptions options{};
};

inline constexpr int64_t kHeads = 2;
inline constexpr int64_t kTokens = 64;

// Stands for every tensor's memory.
alignas(256) inline constexpr std::array<char, 256> kMemory{};

inline Tensor blank(DType dtype, Extents shape) { return {kMemory.data(), dtype, shape}; }

inline Tensor input(const Probe& probe, DType dtype, int64_t dim, bool blocked_along_tokens) {
  const auto extents = [&](int64_t tokens, int64_t last) {
    return probe.options.layout == Layout::thd ? Extents{tokens, kHeads, last}
                                               : Extents{1, tokens, kHeads, last};
  };
  const Tensor data(kMemory.data() + (probe.unaligned ? 8 : 0), dtype, extents(kTokens, dim));
  if (dtype != DType::e4m3 && dtype != DType::e5m2) return data;
  if (probe.format == Format::fp8) return data.with_scales(blank(DType::float32, {}), Format::fp8);
  if (blocked_along_tokens)
    return data.with_scales(blank(DType::uint8, extents(kTokens / 32, dim)), Format::mxfp8, -3);
  return data.with_scales(blank(DType::uint8, extents(kTokens, (dim + 31) / 32)), Format::mxfp8);
}

inline core::Problem problem_of(Probe probe) {
  if (probe.options.layout != Layout::thd) probe.options.layout = Layout::bshd;
  const Tensor q = input(probe, probe.q, probe.dim, false);
  const Tensor k = input(probe, probe.kv, probe.dim, false);
  const Tensor v = input(probe, probe.kv, probe.v_dim, probe.v_blocked_along_tokens);
  const Tensor no_out;
  const rapt_attention_args args = detail::attention_args(q, k, v, no_out, probe.options);
  return api::AttentionCall(args).problem();
}

}  // namespace rapt::tools
