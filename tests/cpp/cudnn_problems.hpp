// Problems to put to the cudnn kernel's rules. Nothing reads their tensors.
#pragma once

#include "core/kernel.hpp"

namespace rapt::cuda::cudnn {

using core::Problem;

inline constexpr int32_t kSomeLength = 1;
inline constexpr core::Integers kSomeLengths{&kSomeLength, 0, false};

inline core::Device gpu(int32_t architecture) {
  return {core::DeviceKind::cuda, 0, architecture, 148};
}

inline Problem dense(int64_t queries, int64_t keys) {
  Problem problem;
  problem.batch = 2;
  problem.q_heads = 32;
  problem.kv_heads = 8;
  problem.qk_dim = problem.v_dim = 128;
  problem.queries.capacity = queries;
  problem.keys.capacity = keys;
  const auto compact = [](int64_t heads, int64_t tokens) {
    return core::View{nullptr, heads * tokens * 128, tokens * 128, 128, 1, core::Element::f16};
  };
  problem.out = problem.q = {compact(32, queries), {}};
  static_cast<core::View&>(problem.k) = static_cast<core::View&>(problem.v) = compact(8, keys);
  return problem;
}

inline Problem decode() {
  Problem problem = dense(1, 4096);
  problem.keys.lens = kSomeLengths;
  return problem;
}

// Causal, with prefix sums on both sides.
inline Problem packed(int32_t batch, int64_t queries, int64_t keys) {
  Problem problem = dense(queries, keys);
  problem.batch = batch;
  problem.right = 0;
  problem.queries = {core::Storage::packed, queries, {}, kSomeLengths};
  problem.keys = {core::Storage::packed, keys, {}, kSomeLengths};
  const auto rows = [](int64_t heads) {
    return core::View{nullptr, 0, 128, heads * 128, 1, core::Element::f16};
  };
  static_cast<core::View&>(problem.out) = static_cast<core::View&>(problem.q) = rows(32);
  static_cast<core::View&>(problem.k) = static_cast<core::View&>(problem.v) = rows(8);
  return problem;
}

inline Problem paged(Problem problem, int32_t page_size) {
  problem.keys = {core::Storage::paged, problem.keys.capacity, kSomeLengths, {}};
  problem.pages = {.entries = kSomeLengths, .page_size = page_size, .pool_pages = 1 << 20};
  for (core::View* pool : {&problem.k, &problem.v})
    *pool = {nullptr, page_size * int64_t{1024}, 128, 1024, 1, core::Element::f16};
  return problem;
}

}  // namespace rapt::cuda::cudnn
