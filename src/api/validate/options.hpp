// Scalar options that every front end has.
#pragma once

#include <cfloat>
#include <cmath>

#include "api/errors.hpp"

namespace rapt::api {

inline double default_scale(int64_t qk_dim) {
  return 1 / std::sqrt(static_cast<double>(core::greater<int64_t>(qk_dim, 1)));
}

// The scale and the softcap, in a range where kernels can divide one by the other.
struct ScoreFactors {
  ScoreFactors() = default;
  ScoreFactors(double given_scale, double given_softcap, core::Element of_q)
      : scale(given_scale), softcap(given_softcap) {
    const bool wide = of_q == core::Element::f64;
    if (!std::isfinite(scale)) bad_value("scale is ", scale, "; it needs a finite number");
    if (!wide && std::abs(scale) > FLT_MAX)
      bad_value("scale is ", scale, "; unless the inputs are float64, it needs to fit float32");
    if (!std::isfinite(softcap) || softcap < 0)
      bad_value("softcap is ", softcap, "; it needs a finite number above 0, or 0 for none");

    // So high a cap changes no score, and dividing by it would underflow.
    if (softcap > (wide ? 0x1p900 : 0x1p100)) softcap = 0;
    if (wide || softcap == 0) return;
    // Under a lower cap the probabilities are as equal, and at a higher scale the scores as
    // saturated.
    softcap = core::greater(softcap, 0x1p-60);
    scale = core::clamp(scale, -0x1p126 * softcap, 0x1p126 * softcap);
  }

  void apply_to(core::Problem& problem) const {
    problem.scale = scale;
    problem.softcap = softcap;
  }

  double scale = 1;
  double softcap = 0;
};

}  // namespace rapt::api
