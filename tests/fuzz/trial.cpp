#include "trial.hpp"

#include <string>
#include <string_view>
#include <utility>

namespace rapt::fuzz {
namespace {

constexpr size_t kMostWorkspace = 4 << 20;

void run_in_turn(void* /*pool*/, void (*task)(void*, size_t), void* argument, size_t count) {
  while (count > 0) task(argument, --count);
}

}  // namespace

Numbers laid_out(int64_t layout, int64_t outer, int64_t heads, int64_t tokens, int64_t dim) {
  if (layout == RAPT_THD) return {tokens, heads, dim};
  return layout == RAPT_BHSD ? Numbers{outer, heads, tokens, dim}
                             : Numbers{outer, tokens, heads, dim};
}

Numbers each_sequence(int64_t batch, const std::function<int64_t(int64_t)>& value) {
  Numbers values;
  for (int64_t index = 0; index < batch && index < 8; ++index) values.push_back(value(index));
  return values;
}

Numbers prefix_sums(const Numbers& lengths) {
  Numbers sums{0};
  for (const int64_t length : lengths) sums.push_back(plus(sums.back(), length));
  return sums;
}

rapt_dtype Trial::float_type() {
  return one_of({+RAPT_FLOAT32, +RAPT_FLOAT16, +RAPT_BFLOAT16, +RAPT_FLOAT64});
}

rapt_dtype Trial::float8_type() { return one_of({+RAPT_FLOAT8_E4M3, +RAPT_FLOAT8_E5M2}); }

double Trial::scale() { return real(one_of({0.5, 0.0, -1.0, 30.0, 1e-40, 1e-300, 1e30, -1e30})); }

double Trial::softcap() { return real(one_of({0.0, 0.0, 0.0, 5.0, 1e-300, 1e-40, 1e29, 1e300})); }

const char* Trial::kernel() {
  static const std::string too_long(2000, 'x');
  if (breaks_contract())
    return one_of({"", "cudnn", "sm80_decode", "cpu_neon_decode", too_long.c_str()});
  const char* name = one_in(2) ? rapt_kernel_name(up_to(7)) : nullptr;
  if (name != nullptr && std::strstr(name, "bf16") != nullptr) doubt();
  return name;
}

rapt_scales Trial::head_scales(int64_t batch, int64_t heads, bool written) {
  const Numbers shape = one_of({Numbers{}, Numbers{heads}, Numbers{batch, heads}});
  return {written ? memory.output(RAPT_FLOAT32, shape) : memory.input(float_type(), shape),
          small_integer(RAPT_FP8), small_integer(0)};
}

rapt_scales Trial::block_scales(Numbers shape, int32_t axes_after_blocks, bool written,
                                bool only_mxfp8) {
  const bool mxfp8 = only_mxfp8 || axes_after_blocks != 0 || one_in(2);
  const int32_t block = mxfp8 ? 32 : one_of({16, 1, 5, 24, 64, RAPT_MAX_HEAD_SIZE});
  int64_t& blocked = shape[shape.size() - 1 - axes_after_blocks];
  blocked = blocked / block + (blocked % block > 0 ? 1 : 0);
  rapt_dtype type = RAPT_UINT8;
  if (!mxfp8 && !one_in(4)) type = written ? RAPT_FLOAT32 : float_type();
  return {written ? memory.output(type, shape) : memory.input(type, shape),
          small_integer(mxfp8 ? RAPT_MXFP8 : RAPT_FP8_BLOCKS(block)),
          small_integer(axes_after_blocks)};
}

void* Trial::sized_copy(const void* value, size_t bytes) {
  const auto size = static_cast<size_t>(integer(static_cast<int64_t>(bytes)));
  if (size == 0 && one_in(2)) return nullptr;
  const size_t owned = size < sizeof size || size > 1 << 16 ? sizeof size : size;
  auto* copy = static_cast<char*>(memory.plain(owned));
  std::memcpy(copy, value, std::min(owned, bytes));
  cut_short_ = cut_short_ || owned < bytes;
  if (owned > bytes) copy[owned - 1] = static_cast<char>(byte() % 2);
  std::memcpy(copy, &size, sizeof size);
  return copy;
}

const rapt_context* Trial::context(size_t workspace_bytes) {
  const bool affordable = workspace_bytes <= kMostWorkspace;
  if (!affordable) doubt();
  if (affordable && one_in(8)) return nullptr;
  rapt_context context{};
  if (affordable && workspace_bytes > 0 && one_in(2)) {
    context.workspace_bytes = workspace_bytes - (breaks_contract() ? 1 : 0);
    context.workspace = memory.place(context.workspace_bytes);
  }
  context.allocator = this;
  context.allocate = [](void* allocator, size_t bytes) -> void* {
    auto& trial = *static_cast<Trial*>(allocator);
    require(!std::exchange(trial.allocated_, true), "the allocator is called once");
    return bytes <= kMostWorkspace && !trial.breaks_contract() ? trial.memory.plain(bytes)
                                                               : nullptr;
  };
  if (one_in(2)) {
    context.parallel_for = run_in_turn;
    context.threads = small_integer(one_of({1, 2, 7, 64, INT32_MAX}));
  }
  context.synchronize = byte() % 2;
  context.cudnn = integer(up_to(RAPT_CUDNN_FORBID));
  return sized(context);
}

bool Trial::ask(const std::function<rapt_status()>& call) {
  // The message is the library's own buffer. Emptied, it shows whether this call wrote one.
  *const_cast<char*>(rapt_last_error()) = '\0';
  const rapt_status status = call();
  if (status == RAPT_OK) return true;
  require(!legal(), "nothing legal is refused");
  require(status >= RAPT_ERROR_VALUE && status <= RAPT_ERROR_MEMORY, "an error has a known cause");
  require(std::string_view(rapt_last_error()).size() >= 16, "an error has a message");
  require(status == RAPT_ERROR_MEMORY || !allocated_, "a refusal comes before any allocation");
  memory.require_unchanged();
  return false;
}

bool Trial::run(const std::function<rapt_status()>& call) {
  memory.require_unchanged();
  if (!ask(call)) return false;
  if (!cut_short_) memory.require_only_outputs_written();
  return true;
}

rapt_tensor Trial::result(rapt_dtype dtype, const Numbers& shape, int64_t batch, int64_t heads,
                          rapt_scales& scales) {
  if (!one_in(5)) return memory.output(dtype, shape);
  scales = one_in(2) ? head_scales(batch, heads) : block_scales(shape, 0, true);
  return memory.output(float8_type(), shape);
}

void Trial::check_attended(const rapt_tensor& out) const {
  if (legal() && memory.tame()) memory.require_finite(out);
}

}  // namespace rapt::fuzz
