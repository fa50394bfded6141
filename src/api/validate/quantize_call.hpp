// Checks and runs the conversions to and from 8 bits, and between orders of scales.
#pragma once

#include "rapt/rapt.h"

namespace rapt::api {

void quantize(const rapt_quantize_args& args, const rapt_context* context);
void dequantize(const rapt_quantize_args& args, const rapt_context* context);

size_t tiled_scales_bytes(const rapt_tiled_scales_args& args);
void export_scales(const rapt_tiled_scales_args& args, const rapt_context* context);
void import_scales(const rapt_tiled_scales_args& args, const rapt_context* context);

}  // namespace rapt::api
