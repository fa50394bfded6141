// Fetching the block scales that go with a tile of 8-bit rows.
#pragma once

#include "core/formats/scales.hpp"
#include "cuda/collective/shared_tile.cuh"
#include "cuda/ptx/convert.cuh"

namespace rapt::cuda {

RAPT_DEVICE const uint8_t* scale_bytes(const core::Operand& operand) {
  return static_cast<const uint8_t*>(operand.scales.data);
}

// Where the scales of one work tile's K or V are. Little is left to work out for each key tile,
// since a lone warp takes several cycles for each instruction of address arithmetic.
class ScaleRows {
 public:
  RAPT_DEVICE void begin(const core::Problem& problem, const core::Operand& operand,
                         const core::WorkTile& work, bool along_tokens) {
    const core::Storage storage = problem.keys.storage;
    const auto first = static_cast<uint64_t>(work.sequence.first_key_row);
    phase_ = along_tokens ? first % core::kScaleBlock : 0;
    first_ = scale_bytes(operand) +
             operand.scales.offset(storage == core::Storage::dense ? work.sequence.index : 0,
                                   work.kv_head, along_tokens ? first / core::kScaleBlock : first);
  }

  // The row of the readable key that is nearest to `key`.
  RAPT_DEVICE const uint8_t* near(const core::Problem& problem, const core::Operand& operand,
                                  const core::WorkTile& work, uint32_t key, bool along_tokens,
                                  bool may_be_paged = true) const {
    const core::Range readable = work.sequence.keys;
    const uint8_t* from = first_;
    uint32_t token = core::clamp<uint32_t>(key, readable.begin, readable.end - 1) + phase_;
    if (may_be_paged && problem.keys.storage == core::Storage::paged) [[unlikely]] {
      const core::KeyPlace place = core::find_page(problem.pages, work.sequence.index, token);
      from += place.outer * operand.scales.outer_stride;
      token = place.token;
    }
    if (along_tokens) token /= core::kScaleBlock;
    return from + uint64_t{token} * static_cast<uint32_t>(operand.scales.token_stride);
  }

  // Of 32 keys from a multiple of 32, those from this one on may be in a second block of tokens.
  RAPT_DEVICE uint32_t second_block(const core::Problem& problem) const {
    const bool pages_of_16 = problem.keys.storage == core::Storage::paged &&
                             problem.pages.page_size % core::kScaleBlock != 0;
    return pages_of_16 ? core::kScaleBlock / 2 : core::kScaleBlock - phase_;
  }

 private:
  const uint8_t* first_;
  uint32_t phase_;
};

// One thread's scales. It has kBlocks neighbouring blocks of one row, and neighbouring lanes have
// neighbouring rows, which the swizzle spreads over the banks. Scales are fetched well before they
// are used, so each stays in a register of its own until then.
template <int Rows, int Dim, int Threads = 128>
class BlockScales {
 public:
  static constexpr int kBlocks = Dim / core::kScaleBlock / (Threads / Rows);
  static_assert(kBlocks * core::kScaleBlock * (Threads / Rows) == Dim);
  using Packed = std::conditional_t<kBlocks <= 4, uint32_t, uint64_t>;

  static RAPT_DEVICE int row() { return hint::no_hoist_thread() % Rows; }
  static RAPT_DEVICE int first_block() {
    return hint::no_hoist_thread() % Threads / Rows * kBlocks;
  }

  // For an input without block scales.
  RAPT_DEVICE void set_to_one() {
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) bytes_[block] = ptx::kUnitScale;
  }

  RAPT_DEVICE void fetch_for_queries(const Job& job, const core::WorkTile& work, int first_row) {
    const core::Operand& q = job.problem.q;
    if (q.scaling == core::Scaling::per_head) return set_to_one();
    const Row at = find_row(job, work, first_row + row());
    const bool live = at.exists & (at.query < work.sequence.queries);
    fetch_along_row(scale_bytes(q) + core::query_offset(q.scales, work.sequence, at.head, at.query),
                    q, live ? job.problem.qk_dim : 0);
  }

  RAPT_DEVICE void fetch_along_row(const uint8_t* from, const core::Operand& operand, int dim) {
    const uint64_t apart = static_cast<uint32_t>(hint::no_hoist(operand.scales.dim_stride));
    const int first = first_block();
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      const uint32_t index = first + block;
      bytes_[block] = ptx::load_byte_if(static_cast<int>(index) * core::kScaleBlock < dim,
                                        from + index * apart);
    }
  }

  // A block that does not exist has byte 0.
  RAPT_DEVICE uint32_t largest() const {
    uint32_t largest = 0;
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) largest = max(largest, bytes_[block]);
    return largest;
  }

  // Waits for the bytes here. Waiting later would also wait for whatever has been fetched since.
  RAPT_DEVICE Packed packed() const {
    uint32_t words[2] = {};
#pragma unroll
    for (int block = 0; block < kBlocks; ++block)
      words[block / 4] += bytes_[block] << block % 4 * 8;
    if constexpr (kBlocks <= 4) return static_cast<uint32_t>(hint::no_hoist(words[0]));
    return static_cast<uint32_t>(hint::no_hoist(words[0])) | uint64_t(hint::no_hoist(words[1]))
                                                                 << 32;
  }

 private:
  uint32_t bytes_[kBlocks];
};

}  // namespace rapt::cuda
