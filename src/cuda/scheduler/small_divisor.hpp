// Dividing by a number that the host knows.
#pragma once

#include "core/portable.hpp"

namespace rapt::cuda {

// Divides by multiplying. It is exact while the dividend times the divisor is below 2^31.
struct SmallDivisor {
  uint32_t value = 1;
  uint32_t reciprocal = 0;

  SmallDivisor() = default;
  explicit SmallDivisor(uint32_t divisor) : value(divisor), reciprocal((1U << 31) / divisor + 1) {}

  RAPT_SHARED uint32_t quotient(uint32_t dividend) const {
    return static_cast<uint32_t>(uint64_t{dividend} * reciprocal >> 31);
  }
};

}  // namespace rapt::cuda
