// Scalar options that every front end has.
#pragma once

#include <cmath>

#include "api/errors.hpp"

namespace rapt::api {

inline double default_scale(int32_t qk_dim) { return 1 / std::sqrt(core::greater(qk_dim, 1)); }

inline double checked_scale(double scale) {
  if (!std::isfinite(scale)) bad_value("scale is ", scale, "; it needs a finite number");
  return scale;
}

inline double checked_softcap(double softcap) {
  if (!std::isfinite(softcap) || softcap < 0)
    bad_value("softcap is ", softcap, "; it needs a finite number above 0, or 0 for none");
  // So high a cap changes no score, and dividing by it would underflow float32.
  return softcap > 0x1p100 ? 0 : softcap;
}

// A window's side as a Problem has it, where -1 means open.
inline int64_t window_reach(int64_t side) {
  return side < 0 ? core::kOpenWindow : core::lesser(side, core::kOpenWindow);
}

}  // namespace rapt::api
