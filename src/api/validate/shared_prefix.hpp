// The argument `shared_prefix`, which is a number or a tensor that holds one.
#pragma once

#include "api/errors.hpp"
#include "api/validate/tensor.hpp"

namespace rapt::api {

struct SharedPrefix {
  int64_t keys = 0;
  core::Integers on_device;  // in place of `keys`, where the host cannot read the value

  explicit operator bool() const { return keys > 0 || on_device; }
};

inline int64_t checked_prefix(int64_t keys) {
  if (keys < 0) bad_value("shared_prefix is ", keys, "; it needs 0 or more");
  return keys;
}

inline SharedPrefix read_shared_prefix(int64_t keys, const Tensor& tensor,
                                       const Tensor& page_table) {
  if (checked_prefix(keys) > 0 || tensor) page_table.require_given(" with shared_prefix");
  if (keys > 0) tensor.require_absent("as a tensor when it is given as a number");
  if (!tensor) return {keys, {}};
  tensor.require_integer();
  if (tensor.rank() > kMaxRank || !tensor.is_shaped({tensor.rank(), {1, 1, 1, 1}}))
    bad_value(tensor.has_shape(), "; it needs one element");
  const bool is_readable = tensor.device().kind == RAPT_CPU && tensor.has_memory();
  if (is_readable) return {checked_prefix(tensor.integers()[0]), {}};
  return {0, tensor.integers()};
}

}  // namespace rapt::api
