// What a tensor-core kernel is compiled for.
#pragma once

#include "core/formats/elements.hpp"

namespace rapt::cuda {

enum class Inputs : uint8_t {
  halves,   // q, k and v are all of the variant's element type
  widened,  // 8-bit k and v, and perhaps q, become that type on the way to the matmuls
  // Block scales need bfloat16's range, and a float16 q needs more than its precision. So q and the
  // weights each become the sum of two bfloat16 terms.
  two_terms,
};

// Smaller head sizes are padded with zeros on their way in.
template <core::Element E, bool General, int QkDim, int VDim, Inputs I = Inputs::halves>
struct Variant {
  static constexpr core::Element kElement = E;
  static constexpr core::Element kOperand = I == Inputs::two_terms ? core::Element::bf16 : E;
  static constexpr bool kGeneral = General;
  static constexpr int kQkDim = QkDim;
  static constexpr int kVDim = VDim;
  static constexpr Inputs kInputs = I;
  static constexpr bool kWidens = I != Inputs::halves;
};

}  // namespace rapt::cuda
