// To and from 8 bits, and between orders of scales.
#include "trial.hpp"

namespace rapt::fuzz {

bool try_conversion(Trial& trial) {
  Memory& memory = trial.memory;
  const bool quantizing = trial.one_in(2);
  const int64_t layout = trial.up_to(RAPT_THD);
  const int64_t batch = trial.extent(4);
  const int64_t heads = trial.extent(4);
  const int64_t tokens = trial.extent(70);
  Numbers shape = laid_out(layout, batch, heads, tokens, trial.extent(70));

  rapt_quantize_args args{};
  if (trial.one_in(2)) {
    shape.resize(1 + trial.up_to(3), 1);
    const auto axes_after_blocks = static_cast<int32_t>(trial.byte() % shape.size());
    args.scales = trial.block_scales(shape, axes_after_blocks, quantizing);
  } else {
    args.scales = trial.head_scales(batch, heads, quantizing);
    if (layout == RAPT_THD && args.scales.tensor.ndim == 2) trial.doubt();
  }
  const rapt_dtype wide = trial.float_type();
  const rapt_dtype narrow = trial.float8_type();
  args.values = quantizing ? memory.input(wide, shape) : memory.output(wide, shape);
  args.data = quantizing ? memory.output(narrow, shape) : memory.input(narrow, shape);
  args.layout = trial.small_integer(layout);
  args.rounding = trial.small_integer(trial.up_to(RAPT_ROUND_FLOOR));
  const rapt_quantize_args* given = trial.sized(args);
  const rapt_context* context = trial.context();
  return trial.run([&] { return (quantizing ? rapt_quantize : rapt_dequantize)(given, context); });
}

bool try_tiled_scales(Trial& trial) {
  const bool exporting = trial.one_in(2);
  const int64_t layout = trial.up_to(RAPT_BSHD);
  const int64_t batch = trial.extent(3);
  const int64_t heads = trial.extent(3);
  const int64_t tokens = trial.extent(200);
  const Numbers shape = laid_out(layout, batch, heads, tokens, trial.extent(200));

  rapt_tiled_scales_args args{};
  const int32_t along_tokens = layout == RAPT_BHSD ? 1 : 2;
  args.scales = trial.block_scales(shape, trial.one_of({0, along_tokens}), !exporting, true);
  args.layout = trial.integer(layout);
  size_t bytes = 0;
  size_t* answer = trial.breaks_contract() ? nullptr : &bytes;
  const rapt_tiled_scales_args* untiled = trial.sized(args);
  trial.ask([&] { return rapt_tiled_scales_bytes(untiled, answer); });

  const Numbers length{static_cast<int64_t>(bytes)};
  args.tiled =
      exporting ? trial.memory.output(RAPT_UINT8, length) : trial.memory.input(RAPT_UINT8, length);
  const rapt_tiled_scales_args* given = trial.sized(args);
  const rapt_context* context = trial.context();
  return trial.run(
      [&] { return (exporting ? rapt_export_scales : rapt_import_scales)(given, context); });
}

}  // namespace rapt::fuzz
