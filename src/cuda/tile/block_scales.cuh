// Some threads' shares of a tile of 8-bit rows, with the block scales that go with them.
#pragma once

#include "core/scales.hpp"
#include "cuda/tile/shared_tile.cuh"

namespace rapt::cuda {

// A thread has kBlocks neighbouring blocks of one row, and neighbouring lanes have neighbouring
// rows, which the swizzle spreads over the banks. Scales are fetched well before they are used, so
// each stays in a register of its own until then.
template <int Rows, int Dim, int Threads = 128>
class BlockScales {
 public:
  static constexpr int kBlocks = Dim / core::kScaleBlock / (Threads / Rows);
  static_assert(kBlocks * core::kScaleBlock * (Threads / Rows) == Dim);
  using Packed = std::conditional_t<kBlocks <= 4, uint32_t, uint64_t>;

  static RAPT_DEVICE int row() { return thread() % Rows; }
  static RAPT_DEVICE int first_block() { return thread() % Threads / Rows * kBlocks; }

  RAPT_DEVICE void fetch_for_queries(const Job& job, const core::Work& work, int first_row) {
    const core::Operand& q = job.problem.q;
    if (!expect(q)) return;
    const Row at = find_row(job, work, first_row + row());
    const uint8_t* from =
        bytes_of(q) + core::query_offset(q.scales, work.sequence, at.head, at.query);
    row_ = at.exists & (at.query < work.sequence.queries) ? from : nullptr;
    fetch_along_row(q, job.problem.qk_dim);
  }

  template <bool IsKeys>
  RAPT_DEVICE void fetch_for_tile(const Job& job, const core::Work& work, int tile) {
    const core::Problem& problem = job.problem;
    const core::Operand& operand = IsKeys ? problem.k : problem.v;
    if (!expect(operand)) return;
    const bool along_tokens = !IsKeys && operand.scaling == core::Scaling::blocks_of_tokens;
    const core::Range readable = work.sequence.keys;
    const uint32_t key = uint32_t(tile) * Rows + row();
    const uint32_t near = core::clamp<uint32_t>(key, readable.begin, readable.end - 1);
    core::KeyPlace place = core::find_key(problem, work.sequence, static_cast<int32_t>(near));
    if (along_tokens) place.token = static_cast<uint64_t>(place.token) / core::kScaleBlock;
    const uint8_t* from = bytes_of(operand) + core::key_offset(operand.scales, place, work.kv_head);
    row_ = key == near ? from : nullptr;
    if (along_tokens)
      fetch_for_columns(problem, lanes_with_rows());
    else
      fetch_along_row(operand, IsKeys ? problem.qk_dim : problem.v_dim);
  }

  // Under blocks of tokens, the lanes hold one row of scales between them: byte n is that of the
  // warp's column 32 n + lane. It is the row of the first of `lanes`.
  RAPT_DEVICE void fetch_for_columns(const core::Problem& problem, uint32_t lanes) {
    const uint8_t* from = row_of_first(lanes);
    const int column = first_block() * core::kScaleBlock + thread() % 32;
    fetch(from, problem.v.scales.dim_stride, column, core::kScaleBlock, problem.v_dim);
  }

  RAPT_DEVICE uint32_t lanes_with_rows() const {
    return __ballot_sync(kWholeWarp, row_ != nullptr);
  }

  // The lanes whose tokens share a block with the first of `lanes`.
  RAPT_DEVICE uint32_t lanes_like_first(uint32_t lanes) const {
    return __ballot_sync(kWholeWarp, row_ == row_of_first(lanes));
  }

  // It is 0 for a row or a block that does not exist.
  RAPT_DEVICE uint32_t operator[](int block) const { return bytes_[block]; }

  RAPT_DEVICE Packed packed() const {
    Packed all = 0;
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) all |= Packed{bytes_[block]} << 8 * block;
    return all;
  }

 private:
  static RAPT_DEVICE uint32_t thread() { return ptx::unhoisted_thread(); }

  static RAPT_DEVICE const uint8_t* bytes_of(const core::Operand& operand) {
    return static_cast<const uint8_t*>(operand.scales.data);
  }

  // Returns whether there are scales to fetch.
  RAPT_DEVICE bool expect(const core::Operand& operand) {
    constexpr uint32_t kOne = 127;
    row_ = nullptr;
#pragma unroll
    for (uint32_t block = 0; block < kBlocks; ++block) bytes_[block] = kOne;
    return operand.scaling != core::Scaling::per_head;
  }

  RAPT_DEVICE const uint8_t* row_of_first(uint32_t lanes) const {
    return reinterpret_cast<const uint8_t*>(__shfl_sync(
        kWholeWarp, reinterpret_cast<uintptr_t>(row_), __ffs(static_cast<int>(lanes)) - 1));
  }

  RAPT_DEVICE void fetch_along_row(const core::Operand& operand, int dim) {
    const int blocks = (dim + core::kScaleBlock - 1) / core::kScaleBlock;
    fetch(row_, operand.scales.dim_stride, first_block(), 1, blocks);
  }

  RAPT_DEVICE void fetch(const uint8_t* from, int64_t stride, int first, int step, int end) {
    const int count = from != nullptr ? end - first : 0;
    const int64_t apart = unhoisted(static_cast<int32_t>(stride));
#pragma unroll
    for (int block = 0; block < kBlocks; ++block)
      bytes_[block] =
          ptx::load_byte_if(block * step < count, from + (first + block * step) * apart);
  }

  const uint8_t* row_;
  uint32_t bytes_[kBlocks];
};

}  // namespace rapt::cuda
