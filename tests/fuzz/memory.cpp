#include "memory.hpp"

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <numeric>

#include "api/validate/formats.hpp"
#include "core/formats/float8.hpp"

namespace rapt::fuzz {
namespace {

constexpr double kMostElements = 1 << 16;
constexpr double kMostBytes = 1 << 20;
constexpr double kMostWork = 1 << 24;

int64_t element_bytes(rapt_dtype dtype) { return (dtype & 0xFF) / 8; }

core::Element float_element(rapt_dtype dtype) {
  return dtype == RAPT_FLOAT64    ? core::Element::f64
         : dtype == RAPT_FLOAT16  ? core::Element::f16
         : dtype == RAPT_BFLOAT16 ? core::Element::bf16
                                  : core::Element::f32;
}

// What blocks of a type are filled from. Those of no type in particular are noise.
const std::vector<char>& samples_of(rapt_dtype dtype) {
  constexpr int64_t kCount = 1021;
  static std::map<rapt_dtype, std::vector<char>> samples;
  std::vector<char>& bytes = samples[dtype];
  if (!bytes.empty()) return bytes;
  bytes.resize(kCount * 8);
  uint32_t state = 1;
  const auto random = [&] { return (state = state * 1664525 + 1013904223) >> 16; };
  for (char& byte : bytes) {
    const uint32_t noise = random();
    const bool is_float8 = dtype == RAPT_FLOAT8_E4M3 || dtype == RAPT_FLOAT8_E5M2;
    byte = static_cast<char>(is_float8             ? noise & 0xB7
                             : dtype == RAPT_UINT8 ? 127 - noise % 8
                             : dtype == RAPT_BOOL  ? noise % 4
                                                   : noise);
  }
  if (dtype == RAPT_FLOAT64 || dtype == RAPT_FLOAT32 || dtype == RAPT_FLOAT16 ||
      dtype == RAPT_BFLOAT16) {
    for (int64_t index = 0; index < kCount * 8 / element_bytes(dtype); ++index)
      core::store_real(bytes.data(), float_element(dtype), index, random() / 32768.0 - 1);
  }
  return bytes;
}

Numbers compact_strides(const Numbers& shape) {
  Numbers strides(shape.size(), 1);
  for (size_t axis = shape.size(); axis-- > 1;)
    strides[axis - 1] = times(strides[axis], shape[axis] > 1 ? shape[axis] : 1);
  return strides;
}

// Visits an element that is broadcast twice, however often it is repeated.
template <class Visit>
void for_each_element(const rapt_tensor& tensor, const Visit& visit) {
  const Numbers shape(tensor.shape, tensor.shape + tensor.ndim);
  const Numbers compact = compact_strides(shape);
  const int64_t* strides = tensor.strides != nullptr ? tensor.strides : compact.data();
  const auto walk = [&](const auto& inner, int32_t axis, char* element) -> void {
    if (axis == tensor.ndim) return visit(element);
    const int64_t extent = tensor.shape[axis];
    const int64_t step = extent > 1 ? strides[axis] * element_bytes(tensor.dtype) : 0;
    for (int64_t index = 0; index < extent && (step != 0 || index < 2); ++index)
      inner(inner, axis + 1, element + index * step);
  };
  walk(walk, 0, static_cast<char*>(tensor.data));
}

}  // namespace

void require(bool holds, const char* promise) {
  if (holds) return;
  std::fprintf(stderr, "Broken promise: %s\nThe last error: %s\n", promise, rapt_last_error());
  std::abort();
}

void* Memory::plain(size_t bytes) { return plain_.emplace_back(bytes).data(); }

const int64_t* Memory::keep(const Numbers& numbers) {
  auto* kept = static_cast<int64_t*>(plain(numbers.size() * sizeof(int64_t)));
  std::copy(numbers.begin(), numbers.end(), kept);
  return kept;
}

Memory::Block* Memory::reusable_block(size_t bytes) {
  if (blocks_.empty() || !choices_.breaks_contract()) return nullptr;
  Block& block = blocks_[choices_.byte() % blocks_.size()];
  return block.bytes.size() >= bytes ? &block : nullptr;
}

void* Memory::place(size_t bytes) {
  if (Block* block = reusable_block(bytes)) return block->bytes.data();
  const auto shift = static_cast<size_t>(choices_.up_to(3));
  return static_cast<char*>(plain(bytes + shift)) + shift;
}

// Axes in any order, with gaps, reversed or broadcast.
Numbers Memory::choose_strides(const Numbers& shape, Use use) {
  Numbers order(shape.size());
  std::iota(order.rbegin(), order.rend(), 0);
  if (order.size() > 1)
    std::swap(order[choices_.byte() % order.size()], order[choices_.byte() % order.size()]);
  Numbers strides(shape.size());
  int64_t step = 1;
  for (const int64_t axis : order) {
    const int kind = choices_.byte() % 12;
    if (kind == 9) step = plus(step, 1);
    strides[axis] = kind == 10                                               ? times(step, -1)
                    : kind == 11 && (use == Use::values || use == Use::past) ? 0
                                                                             : step;
    if (shape[axis] <= 1 && kind == 8) strides[axis] = choices_.edge();
    if (choices_.breaks_contract())
      strides[axis] = choices_.one_in(2) ? choices_.edge() : choices_.byte();
    step = times(step, shape[axis] > 1 ? shape[axis] : 1);
  }
  return strides;
}

void Memory::give_memory(rapt_tensor& tensor, const Numbers& strides, Use use) {
  const auto size = static_cast<double>(element_bytes(tensor.dtype));
  double elements = 1;
  double below = 0;
  double bytes = size;
  bool empty = size == 0;
  for (int32_t axis = 0; axis < tensor.ndim; ++axis) {
    const auto extent = static_cast<double>(tensor.shape[axis]);
    empty = empty || extent <= 0;
    if (extent <= 1) continue;
    const double reach = static_cast<double>(strides[axis]) * (extent - 1) * size;
    elements *= extent;
    bytes += std::abs(reach);
    below -= std::min(reach, 0.0);
  }
  // An empty tensor can stand for a long call too: one over many keys of size 0.
  too_long_ = too_long_ || elements > kMostElements || choices_.work() > kMostWork;
  if (empty) return;
  if (elements > kMostElements || bytes > kMostBytes || (use == Use::output && too_long_))
    return choices_.doubt();
  if (choices_.breaks_contract()) return;

  const auto span = static_cast<size_t>(bytes);
  Block* block = reusable_block(span);
  size_t shift = choices_.breaks_contract() ? 1
                 : choices_.one_in(4)       ? element_bytes(tensor.dtype)
                                            : 0;
  if (block != nullptr) {
    shift = choices_.up_to(static_cast<int64_t>(block->bytes.size() - span));
  } else {
    block = &blocks_.emplace_back();
    block->bytes.resize(shift + span);
    const std::vector<char>& samples = samples_of(tame_ ? tensor.dtype : RAPT_ABSENT);
    for (size_t done = 0; done < shift + span; done += samples.size())
      std::memcpy(&block->bytes[done], samples.data(),
                  std::min(samples.size(), shift + span - done));
    block->before = block->bytes;
  }
  tensor.data = &block->bytes[shift + static_cast<size_t>(below)];
  placed_.push_back({tensor, block, use});
}

rapt_tensor Memory::make(rapt_dtype dtype, Numbers shape, Use use) {
  enum Fault : uint8_t { absent, type, rank, extent, null_shape, negative_rank, device, none };
  const auto fault = static_cast<Fault>(choices_.breaks_contract() ? choices_.byte() % none : none);
  if (fault == absent) return {};
  if (fault == type)
    dtype = choices_.byte() % 16 * 256 + choices_.one_of({8, 16, 32, 64, 0, 4, 24, 128});
  if (fault == rank) shape.resize(choices_.up_to(9), 1);
  if (fault == extent && !shape.empty()) {
    int64_t& changed = shape[choices_.byte() % shape.size()];
    changed = choices_.one_in(2) ? choices_.edge() : plus(changed, choices_.one_of({1, -1}));
  }

  const bool strided = choices_.one_in(2);
  const Numbers strides = strided ? choose_strides(shape, use) : compact_strides(shape);
  rapt_tensor tensor{nullptr,
                     dtype,
                     static_cast<int32_t>(shape.size()),
                     keep(shape),
                     strided ? keep(strides) : nullptr,
                     {}};
  if (fault == null_shape && !shape.empty()) {
    tensor.shape = nullptr;
  } else if (fault == negative_rank) {
    tensor.ndim = -1;
  } else if (fault == device) {
    // The host cannot read a GPU's memory.
    tensor.device = {choices_.one_of({+RAPT_CUDA, 2, -1}), static_cast<int32_t>(choices_.edge())};
    tensor.data = static_cast<char*>(plain(8)) + 8;
  } else {
    give_memory(tensor, strides, use);
  }
  return tensor;
}

rapt_tensor Memory::input(rapt_dtype dtype, const Numbers& shape) {
  return make(dtype, shape, Use::values);
}

rapt_tensor Memory::past(rapt_dtype dtype, const Numbers& shape) {
  return make(dtype, shape, Use::past);
}

rapt_tensor Memory::output(rapt_dtype dtype, const Numbers& shape) {
  return make(dtype, shape, Use::output);
}

rapt_tensor Memory::integers(const Numbers& shape, const Numbers& values) {
  const size_t placed = placed_.size();
  const rapt_tensor tensor =
      make(choices_.one_in(2) ? RAPT_INT64 : RAPT_INT32, shape, Use::integers);
  if (placed_.size() == placed || values.empty()) return tensor;
  size_t index = 0;
  for_each_element(tensor, [&](char* element) {
    const int64_t value = choices_.integer(values[index++ % values.size()]);
    std::memcpy(element, &value, std::min<size_t>(element_bytes(tensor.dtype), sizeof value));
  });
  placed_.back().block->before = placed_.back().block->bytes;
  return tensor;
}

void Memory::stretch(rapt_tensor& tensor, int32_t axis, int64_t extent) {
  Numbers shape(tensor.shape, tensor.shape + tensor.ndim);
  Numbers strides = tensor.strides != nullptr
                        ? Numbers(tensor.strides, tensor.strides + tensor.ndim)
                        : compact_strides(shape);
  shape[axis] = extent;
  strides[axis] = 0;
  tensor.shape = keep(shape);
  tensor.strides = keep(strides);
}

void Memory::require_unchanged() const {
  for (const Block& block : blocks_)
    require(block.bytes.empty() ||
                std::memcmp(block.bytes.data(), block.before.data(), block.bytes.size()) == 0,
            "only a call that runs writes, and only to its outputs' elements");
}

bool Memory::updated_in_place(const Placed& input) const {
  return input.use == Use::past &&
         std::any_of(placed_.begin(), placed_.end(), [&](const Placed& other) {
           return other.use == Use::output && other.tensor.data == input.tensor.data;
         });
}

void Memory::require_only_outputs_written() {
  for (const bool outputs : {true, false}) {
    for (const Placed& placed : placed_) {
      Block& block = *placed.block;
      if ((placed.use == Use::output) != outputs || placed.tensor.ndim > 4) continue;
      if (outputs) block.written.resize(block.bytes.size());
      if (block.written.empty() || updated_in_place(placed)) continue;
      const int64_t size = element_bytes(placed.tensor.dtype);
      for_each_element(placed.tensor, [&](const char* element) {
        const int64_t first = element - block.bytes.data();
        for (int64_t byte = first; byte < first + size; ++byte) {
          require(!block.written[byte], "an output that overlaps anything is refused");
          if (!outputs) continue;
          block.written[byte] = true;
          block.before[byte] = block.bytes[byte];
        }
      });
    }
  }
  require_unchanged();
}

void Memory::require_finite(const rapt_tensor& output) const {
  if (output.data == nullptr) return;
  for_each_element(output, [&](const char* element) {
    const double value =
        element_bytes(output.dtype) == 1
            ? core::widen_float8(static_cast<uint8_t>(*element),
                                 api::element_of(output.dtype).value_or(core::Element::e4m3))
            : core::load_real<double>(element, float_element(output.dtype), 0);
    require(std::isfinite(value), "finite inputs give a finite result");
  });
}

}  // namespace rapt::fuzz
