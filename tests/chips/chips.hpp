// Made-up GPUs, and calls to put to them.
#pragma once

#include <gtest/gtest.h>

#include <array>
#include <sstream>

#include "core/kernel.hpp"
#include "this_build.hpp"

namespace rapt::chips {

struct Chip {
  int32_t architecture;
  int32_t multiprocessors;
  int32_t shared_kb;  // of a multiprocessor; one block can have all but 1 KB

  [[nodiscard]] int32_t block_shared_bytes() const { return (shared_kb - 1) * 1024; }
  [[nodiscard]] core::Device device() const {
    return {core::DeviceKind::cuda, 0, architecture, multiprocessors, shared_kb * 1024, 40 << 20};
  }

  // The architecture whose machine code it runs in this build, or 0 for none.
  [[nodiscard]] int32_t code() const {
    int32_t best = 0;
    std::istringstream names(RAPT_ARCHITECTURES);
    for (std::string name; names >> name;) {
      const int32_t built = std::stoi(name);
      if (built / 10 == architecture / 10 && built <= architecture) best = std::max(best, built);
    }
    return best;
  }
};

inline constexpr int32_t kRegistersPerBlock = 65536;
inline constexpr std::array<Chip, 6> kChips{{{80, 108, 164},
                                             {86, 84, 100},
                                             {89, 128, 100},
                                             {90, 132, 228},
                                             {100, 148, 228},
                                             {120, 170, 100}}};

class OnEachChip : public testing::TestWithParam<Chip> {
 public:
  static std::string name(const testing::TestParamInfo<Chip>& info) {
    return "sm_" + std::to_string(info.param.architecture);
  }

 protected:
  void SetUp() override {
    if (GetParam().code() == 0) GTEST_SKIP() << "this build is for " RAPT_ARCHITECTURES;
  }
};

struct Format {
  core::Element element = core::Element::bf16;
  core::Scaling scaling = core::Scaling::none;
};

inline constexpr Format kBf16;
inline constexpr Format kF16{core::Element::f16};
inline constexpr Format kF32{core::Element::f32};
inline constexpr Format kF64{core::Element::f64};
inline constexpr Format kFp8{core::Element::e4m3, core::Scaling::per_head};
inline constexpr Format kFp8E5m2{core::Element::e5m2, core::Scaling::per_head};
inline constexpr Format kFp8Blocks{core::Element::e4m3, core::Scaling::fp8_blocks};
inline constexpr Format kMx{core::Element::e4m3, core::Scaling::blocks_of_dims};
inline constexpr Format kMxTokens{core::Element::e4m3, core::Scaling::blocks_of_tokens};

// Causal, with 32 query heads and 8 KV heads. Nothing reads its memory.
struct Call {
  int64_t queries = 8192;
  int64_t keys = 8192;
  Format q = kBf16;
  Format k = q;
  Format v = k;
  int32_t dim = 128;
  int32_t v_dim = dim == 192 ? 128 : dim;
  bool kv_lens = queries < keys;
  bool paged = false;
  double softcap = 0;
  int32_t num_splits = 0;
  bool batch_invariant = false;
  bool qv = false;
  bool key_ranges = false;
  int32_t index_block = 0;  // rows and keys; 0 for no lists
  int32_t batch = 2;
  bool packed = false;  // the batch then shares the queries

  [[nodiscard]] core::Problem problem() const {
    alignas(256) static std::array<char, 256> memory;
    const auto operand = [](Format format, int64_t heads, int64_t tokens, int64_t size) {
      const core::View view{memory.data(), tokens * heads * size, size, heads * size, 1,
                            format.element};
      if (format.scaling == core::Scaling::none) return core::Operand{view, {}};
      const bool has_floats =
          format.scaling == core::Scaling::per_head || format.scaling == core::Scaling::fp8_blocks;
      const core::View scales{.data = memory.data(),
                              .dim_stride = 1,
                              .element = has_floats ? core::Element::f32 : core::Element::e8m0};
      return core::Operand{view, scales, format.scaling, 128};
    };
    core::Problem problem;
    problem.batch = batch;
    problem.q_heads = 32;
    problem.kv_heads = 8;
    problem.qk_dim = dim;
    problem.v_dim = v_dim;
    problem.q = operand(q, problem.q_heads, queries, dim);
    problem.k = operand(k, problem.kv_heads, keys, dim);
    problem.v = operand(v, problem.kv_heads, keys, v_dim);
    problem.out =
        operand(q.scaling == core::Scaling::none ? q : kBf16, problem.q_heads, queries, v_dim);
    problem.queries.capacity = queries;
    if (packed) problem.queries = {core::Storage::packed, queries, {}, {memory.data(), 1}};
    problem.keys.capacity = keys;
    if (kv_lens || paged) problem.keys.lens.data = memory.data();
    if (paged) {
      problem.keys.storage = core::Storage::paged;
      problem.pages = {.entries = {memory.data()}, .page_size = 16, .pool_pages = 1024};
    }
    problem.right = 0;
    problem.softcap = softcap;
    problem.num_splits = num_splits;
    problem.batch_invariant = batch_invariant;
    if (qv) problem.qv = operand(q, problem.q_heads, queries, v_dim);
    if (key_ranges) problem.ranges.bounds.data = memory.data();
    if (index_block > 0)
      problem.lists = {.entries = {memory.data(), 1},
                       .list_stride = 16,
                       .length = 16,
                       .rows = index_block,
                       .keys = index_block};
    return problem;
  }
};

}  // namespace rapt::chips
