// The arguments that choose each query's keys: `indices` with `index_block`, and `key_ranges`.
#pragma once

#include "api/validate/tensor.hpp"

namespace rapt::api {

// Both are for a problem whose queries and keys have been read. They give nothing for an absent
// tensor. A `rows` or `keys` of 0 stands for 1.
core::KeyLists key_lists(const Tensor& indices, int64_t rows, int64_t keys,
                         const core::Problem& problem);
core::KeyRanges key_ranges(const Tensor& ranges, const core::Problem& problem);

}  // namespace rapt::api
