#include "api/validate/sparse.hpp"

#include "api/errors.hpp"

namespace rapt::api {
namespace {

bool is_packed(const core::Problem& problem) {
  return problem.queries.storage == core::Storage::packed;
}

// The last axis of `whole` does not broadcast.
void require_integers_for(const Tensor& tensor, const Shape& whole, const char* axes) {
  if (tensor.dtype() != RAPT_INT32 && tensor.dtype() != RAPT_INT64)
    bad_type(tensor.name(), " has type ", TypeName{tensor.dtype()},
             "; it needs int32 or int64, and to broadcast to ", axes, " = ", whole);
  bool fits = tensor.rank() >= 1 && tensor.rank() <= whole.rank;
  for (int32_t back = 1; fits && back <= tensor.rank(); ++back) {
    const int64_t extent = tensor.extent(tensor.rank() - back);
    fits = extent == whole.extents[whole.rank - back] || (extent == 1 && back > 1);
  }
  if (!fits) bad_value(tensor.has_shape(), "; it needs to broadcast to ", axes, " = ", whole);
}

// Of the axis that `after` axes follow, which the tensor may leave out.
int64_t stride_before(const Tensor& tensor, int32_t after) {
  return after < tensor.rank() ? tensor.stride(tensor.rank() - 1 - after) : 0;
}

// A block that holds every key names no more by being wider, but would take longer to walk. It
// shrinks by a multiple of every key tile, so that the capacity has no say in the choice of kernel.
int32_t useful_width(int64_t keys, const core::Problem& problem) {
  constexpr int64_t kStep = int64_t{1024} * 3 * 5;
  const int64_t spare =
      core::greater<int64_t>(keys - core::greater<int64_t>(problem.keys.capacity, 1), 0);
  return static_cast<int32_t>(
      core::lesser<int64_t>(keys - spare / kStep * kStep, core::kMaxTokens));
}

}  // namespace

core::KeyLists key_lists(const Tensor& indices, int64_t rows, int64_t keys,
                         const core::Problem& problem) {
  if (rows < 0 || keys < 0)
    bad_value("index_block is (", rows, ", ", keys, "); it needs numbers of 1 or more");
  rows = core::greater<int64_t>(rows, 1);
  keys = core::greater<int64_t>(keys, 1);
  if (!indices) {
    if (rows > 1 || keys > 1)
      bad_value("index_block is (", rows, ", ", keys, "); it needs indices, or to be left out");
    return {};
  }

  core::KeyLists lists;
  lists.rows = static_cast<int32_t>(core::lesser<int64_t>(rows, core::kMaxTokens));
  lists.keys = useful_width(keys, problem);
  const int64_t length = indices.rank() > 0 ? indices.extent(indices.rank() - 1) : 1;
  const int64_t count = core::ceil_div<int64_t>(problem.queries.capacity, lists.rows);
  if (!is_packed(problem)) {
    require_integers_for(indices, {4, {problem.batch, problem.kv_heads, count, length}},
                         rows > 1 ? "(B, Hkv, ceil(Sq / rows), n)" : "(B, Hkv, Sq, n)");
  } else if (rows == 1) {
    require_integers_for(indices, {3, {problem.kv_heads, count, length}}, "(Hkv, T, n)");
  } else {
    bad_value("index_block is (", rows, ", ", keys, "); for layout \"thd\" it needs rows of 1");
  }
  if (length > core::kMostListedKeys / lists.keys)
    bad_value(indices.has_shape(), ", with ", lists.keys,
              " keys for each entry; a list needs to name at most 2^30 keys");

  lists.entries = indices.integers();
  lists.sequence_stride = stride_before(indices, 3);
  lists.head_stride = stride_before(indices, 2);
  lists.list_stride = stride_before(indices, 1);
  lists.length = static_cast<int32_t>(length);
  return lists;
}

core::KeyRanges key_ranges(const Tensor& ranges, const core::Problem& problem) {
  if (!ranges) return {};
  if (is_packed(problem)) {
    require_integers_for(ranges, {2, {problem.queries.capacity, 2}}, "(T, 2)");
  } else {
    require_integers_for(ranges, {3, {problem.batch, problem.queries.capacity, 2}}, "(B, Sq, 2)");
  }
  return {ranges.integers(), stride_before(ranges, 2), stride_before(ranges, 1)};
}

}  // namespace rapt::api
