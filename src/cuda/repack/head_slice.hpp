// Some of a problem's heads, as a problem of their own.
#pragma once

#include "core/problem.hpp"

namespace rapt::cuda::repack {

// For `count` KV heads from `first`, and their query heads.
inline core::Problem head_slice(core::Problem problem, int32_t first, int32_t count) {
  const auto skip = []<class T>(T*& data, int64_t bytes) {
    if (data != nullptr) data = static_cast<char*>(const_cast<void*>(data)) + bytes;
  };
  const auto skip_heads = [&](auto& tensor, int64_t heads) {
    skip(tensor.data, heads * tensor.head_stride * core::bytes_of(tensor.element));
  };
  const auto skip_in_operand = [&](core::Operand& operand, int64_t heads) {
    skip_heads(operand, heads);
    skip_heads(operand.scales, heads / core::greater(operand.heads_per_scale, 1));
  };
  const int64_t first_q_head = int64_t{first} * problem.group();
  skip_in_operand(problem.q, first_q_head);
  skip_in_operand(problem.qv, first_q_head);
  skip_in_operand(problem.k, first);
  skip_in_operand(problem.v, first);
  skip_in_operand(problem.out, first_q_head);
  skip_heads(problem.lse, first_q_head);
  skip_heads(problem.mask, first_q_head);
  skip_heads(problem.alibi_slopes, first_q_head);
  skip_heads(problem.sinks, first_q_head);
  core::KeyLists& lists = problem.lists;
  skip(lists.entries.data, first * lists.head_stride * (lists.entries.wide ? 8 : 4));
  problem.q_heads = count * problem.group();
  problem.kv_heads = count;
  return problem;
}

}  // namespace rapt::cuda::repack
