// Telling of each attention call and its kernel: to the observer, and under RAPT_LOG=1 to stderr.
#pragma once

#include "core/kernel.hpp"
#include "rapt/rapt.h"

namespace rapt::api {

void set_observer(rapt_observer observer);

void log_call(const core::Problem& problem, const core::Kernel& kernel);

}  // namespace rapt::api
