// What a tensor-core kernel is compiled for.
#pragma once

#include "core/formats/float8.hpp"

namespace rapt::cuda {

// The quantised formats that the tensor-core kernels read; their features decline any other. Loops
// are unrolled for the common one. Code that needs one format's own instruction names that format.
inline constexpr core::Element kCommonFp8 = core::Element::e4m3;
inline constexpr core::Element kRareFp8 = core::Element::e5m2;

template <class Format>
inline constexpr bool kFitsByteTiles =
    Format::kBits == 8 &&
    Format::kBlock == core::kScaleBlock&& Format::Scale::kElement == core::Element::e8m0;
static_assert(kFitsByteTiles<core::Format<kCommonFp8>> && kFitsByteTiles<core::Format<kRareFp8>>);

// How stored inputs reach the matmuls. The host chooses it from the inputs' formats, which say only
// how the tensors are stored.
enum class InputPath : uint8_t {
  // q, k and v are all of the variant's 16-bit type.
  native,
  // 8-bit k and v, and perhaps q, are dequantised to that type.
  dequantized,
  // The same for a float16 q over block scales. The scales need bfloat16's range, and q needs more
  // than its precision, so q and P each become the sum of two bfloat16 terms.
  two_terms,
  // Q and K go to FP8 matmuls as they are stored. V is dequantised.
  fp8_qk,
};

// HasModifiers compiles in the score modifiers: softcap, ALiBi, masks and any scale. Smaller head
// sizes are padded with zeros as they are loaded.
template <core::Element E, bool HasModifiers, int QkDim, int VDim, InputPath I = InputPath::native>
struct Variant {
  static constexpr core::Element kElement = E;
  static constexpr core::Element kOperand = I == InputPath::two_terms ? core::Element::bf16 : E;
  static constexpr bool kHasModifiers = HasModifiers;
  static constexpr int kQkDim = QkDim;
  static constexpr int kVDim = VDim;
  static constexpr InputPath kInputPath = I;
  static constexpr bool kDequantizes = I != InputPath::native;
};

}  // namespace rapt::cuda
