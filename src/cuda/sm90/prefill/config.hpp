// The tile sizes, pipeline depths and warp roles of each variant of the Hopper prefill.
#pragma once

#include "cuda/variant.hpp"

namespace rapt::cuda::sm90 {

inline constexpr int kConsumerRows = 64;

struct KernelTraits {
  int qk_dim;
  int v_dim;
  int keys;           // in a tile
  int consumers = 2;  // warpgroups
  int key_stages = 2;
  int value_stages = 2;
  int query_stages = 1;
  bool queries_in_registers = false;
  bool cross_tile_overlap = false;  // a work tile's first QK is issued with the last PV before it
  int mask_stages = 0;
  bool only_hides = false;  // it serves boolean masks, ranges and lists, but no other modifier
  // It plans a ragged batch itself, and has the loads that suit decodes. Beside score modifiers
  // that code slowed short work tiles by a tenth, without running.
  bool tuned_for_steps = false;
  bool stages_out = false;  // there is room for the staged epilogue
  InputPath path = InputPath::native;
  bool head_scales = false;  // it applies the inputs' per-head scales
  int early_scores = 0;      // after an FP8 QK, a lane turns so many into P before PV has ended
  int byte_stages = 0;       // for 8-bit tiles that wait to be dequantised
  int producer_registers = 40;
  int converters = 0;  // warpgroups; of two, the first has K and the second V
  int converter_registers = 0;

  RAPT_SHARED constexpr bool converts() const { return path != InputPath::native; }
  RAPT_SHARED constexpr bool fp8_qk() const { return path == InputPath::fp8_qk; }
  // Where the softmax is the bound, waiting for the other consumer only lengthens it.
  RAPT_SHARED constexpr bool ping_pong() const { return path != InputPath::fp8_qk; }
  // The type of output that the staged epilogue stores. An 8-bit q gets bfloat16 by default.
  RAPT_SHARED constexpr core::Element staged_element(core::Element of_matmuls) const {
    return fp8_qk() ? core::Element::bf16 : of_matmuls;
  }
  RAPT_SHARED constexpr int rows() const { return kConsumerRows * consumers; }
  RAPT_SHARED constexpr int warpgroups() const { return consumers + 1 + converters; }
  RAPT_SHARED constexpr int threads() const { return 128 * warpgroups(); }
  RAPT_SHARED constexpr int consumer_registers() const {
    constexpr int kRegisterFile = 65536;  // a thread gets a multiple of 8 of these
    const int all = kRegisterFile / threads() / 8 * 8 * warpgroups();
    return (all - producer_registers - converters * converter_registers) / consumers / 8 * 8;
  }
};

constexpr KernelTraits traits_for_16_bits(int qk_dim, int v_dim, bool has_modifiers) {
  const bool roomy = qk_dim <= 128;
  KernelTraits traits{.qk_dim = qk_dim, .v_dim = v_dim, .keys = 128};
  if (v_dim > 128) traits.keys = v_dim > 192 ? 80 : 96;
  if (has_modifiers) {
    traits.mask_stages = roomy ? 2 : 0;
    traits.head_scales = true;
  } else if (qk_dim <= 96) {
    // The softmax takes as long as the matmuls here, so a third warpgroup pays.
    traits.consumers = 3;
    traits.producer_registers = 32;
    traits.keys = qk_dim <= 64 ? 128 : 96;
    traits.key_stages = traits.value_stages = qk_dim <= 64 ? 4 : 2;
    traits.query_stages = 2;
    traits.cross_tile_overlap = true;
  } else {
    traits.queries_in_registers = traits.cross_tile_overlap = roomy;
  }
  traits.tuned_for_steps = !has_modifiers;
  traits.stages_out = qk_dim == 64 || qk_dim == 128;
  return traits;
}

// Hiding keys leaves the other scores as they are, so it keeps the registers and the room for
// cross-tile overlap, which the short work tiles under a mask need most. A third consumer's
// producer would spill.
constexpr KernelTraits traits_for_hiding(int dim) {
  KernelTraits traits{.qk_dim = dim, .v_dim = dim, .keys = 128};
  traits.queries_in_registers = traits.cross_tile_overlap = traits.only_hides = true;
  traits.mask_stages = 2;
  traits.stages_out = dim != 96;
  return traits;
}

constexpr KernelTraits traits_for_8_bits(int qk_dim, int v_dim, core::Element element,
                                         InputPath path) {
  KernelTraits traits{.qk_dim = qk_dim,
                      .v_dim = v_dim,
                      .keys = 128,
                      .path = path,
                      .head_scales = true,
                      .byte_stages = 2};
  traits.producer_registers = 32;
  // One converter is too slow for two inputs that become bfloat16, but the widest O accumulator
  // leaves registers for no more.
  traits.converters = element == core::Element::f16 || v_dim > 128 ? 1 : 2;
  traits.converter_registers = traits.converters == 1                          ? 48
                               : v_dim == 64 && path != InputPath::dequantized ? 40
                                                                               : 32;
  if (path == InputPath::dequantized) {
    traits.tuned_for_steps = true;
    traits.keys = qk_dim > 128 ? 64 : 128;
    traits.byte_stages = qk_dim == 128 || qk_dim == 256 ? 1 : 2;
    return traits;
  }
  traits.keys = v_dim > 128 ? 64 : 128;
  traits.key_stages = 4;
  traits.early_scores = v_dim <= 64 ? 8 : 16;
  if (v_dim <= 128) {
    traits.queries_in_registers = traits.cross_tile_overlap = true;
    traits.converter_registers = 32;
  } else {
    traits.query_stages = 2;  // Q's is kept to the end of a work tile's last step
  }
  if (v_dim <= 64) traits.value_stages = 4;
  traits.tuned_for_steps = true;
  traits.stages_out = qk_dim <= 128;
  return traits;
}

// What a kernel is instantiated with. The traits come as a type's member, since nvcc cannot name a
// kernel whose template argument is a struct value.
template <class V>
struct Config : V {
  static constexpr KernelTraits kTraits =
      V::kDequantizes ? traits_for_8_bits(V::kQkDim, V::kVDim, V::kElement, V::kInputPath)
                      : traits_for_16_bits(V::kQkDim, V::kVDim, V::kHasModifiers);
};

// For repacked FP8 inputs. Without score modifiers, their scales take registers that others need.
template <class V>
struct ScaledConfig : V {
  static constexpr KernelTraits kTraits = [] {
    KernelTraits traits = Config<V>::kTraits;
    traits.head_scales = true;
    return traits;
  }();
};

template <class V>
struct HidingConfig : V {
  static constexpr KernelTraits kTraits = traits_for_hiding(V::kQkDim);
};

}  // namespace rapt::cuda::sm90
