#pragma once

#include "rapt/rapt.h"

namespace rapt::api {

// Validates the arguments of rapt_append, and runs it.
void append(const rapt_append_args& args, const rapt_context* context);

}  // namespace rapt::api
