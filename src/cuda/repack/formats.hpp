// Which inputs are copied, and into what.
#pragma once

#include <array>
#include <optional>

#include "core/kernel.hpp"

namespace rapt::cuda::repack {

// What becomes of the types of the inputs.
enum class Conversion : uint8_t {
  least,        // 8-bit inputs stay so, unless they have block scales and must be copied
  requantized,  // MXFP8 k and v become FP8 with a scale for each head, and q stays MXFP8
  to_16_bits,   // block scales are multiplied in, and a head's scale is left to the kernel
  to_32_bits,   // all scales are multiplied in
};

struct Input {
  core::Operand core::Problem::*operand;
  int32_t core::Problem::*dim;
  bool of_keys;
};

inline constexpr std::array<Input, 4> kInputs{{{&core::Problem::k, &core::Problem::qk_dim, true},
                                               {&core::Problem::v, &core::Problem::v_dim, true},
                                               {&core::Problem::q, &core::Problem::qk_dim, false},
                                               {&core::Problem::qv, &core::Problem::v_dim, false}}};

// What one input becomes.
struct Target {
  core::Element element = core::Element::f32;
  int32_t dim = 0;         // padded; 0 for a qv that the problem lacks
  bool is_needed = false;  // otherwise it can stay where it is
  bool may_round = false;  // float16 holds only some of its values

  [[nodiscard]] int64_t row_bytes() const;
};

// In the order of kInputs.
struct Formats : std::array<Target, kInputs.size()> {
  bool requantizes = false;

  [[nodiscard]] const Target& k() const { return (*this)[0]; }
  [[nodiscard]] const Target& v() const { return (*this)[1]; }
  [[nodiscard]] bool copies_keys() const { return k().is_needed || v().is_needed; }
  [[nodiscard]] bool may_round() const { return k().may_round || v().may_round; }
};

// None if the inputs cannot be converted so. With `gathers`, k and v are copied whatever they are.
std::optional<Formats> formats_for(const core::Problem& problem, const core::Device& device,
                                   Conversion conversion, bool gathers);

// Whether the copy of k serves as v's too.
bool shares_copy(const core::Problem& problem);

// Whether a kernel can load the view's rows as they are.
bool has_loadable_rows(const core::View& view, const core::Device& device);

}  // namespace rapt::cuda::repack
