// Which problems decode takes, and its 16-bit kernels.
#include "cuda/backend.hpp"
#include "cuda/kernels/sm80_decode_call.cuh"

namespace rapt::cuda {
namespace {

constexpr int kMostQueries = 16;

double most_cells(const core::Problem& problem) {
  constexpr int kFewestKeys = 32;
  const core::Tiling tiling = core::make_decode_tiling(problem, 1, decode::kMostRows, kFewestKeys);
  return static_cast<double>(problem.query_capacity()) * tiling.head_groups *
         static_cast<double>(problem.keys.capacity / kFewestKeys + 2);
}

core::Verdict judge(const core::Problem& problem, const core::Device& device) {
  const core::Verdict verdict = judge_for_tensor_cores(problem);
  if (verdict.fit == core::Verdict::Fit::cannot) return verdict;
  if (problem.batch_invariant)
    return core::Verdict::cannot(
        "its shares of the keys follow the whole batch, against batch_invariant");
  if (problem.q_heads > 0 && most_cells(problem) > INT32_MAX)
    return core::Verdict::cannot("it counts the batch's key tiles in 32 bits");
  const int64_t queries = decode::likely_queries(problem);
  if (queries > kMostQueries) return core::Verdict::defers("a sequence may have over 16 queries");
  if (device.architecture == 90 && queries > 1 &&
      queries * problem.q_heads > int64_t{decode::kMostRows} * problem.kv_heads)
    return core::Verdict::defers("a KV head has over 64 query rows, which wgmma serves faster");
  return verdict;
}

}  // namespace

const core::Kernel sm80_decode = tensor_core_kernel<decode::Call, decode::for_8_bit_inputs>(
    "sm80_decode", is_sm80_or_later, judge);

}  // namespace rapt::cuda
