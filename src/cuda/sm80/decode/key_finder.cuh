// How a warp finds its rows of q, and the keys of its next step in pages of any size.
#pragma once

#include "cuda/collective/fragment.cuh"
#include "cuda/scheduler/decode_reader.cuh"
#include "cuda/sm80/decode/config.cuh"

namespace rapt::cuda::decode {

// Whether no lane has a second row, in a warp whose rows start at `first_row`.
RAPT_DEVICE bool has_few_rows(const Job& job, const core::WorkTile& work, int first_row) {
  return (work.queries.end - work.queries.begin) * job.tiling.heads <= first_row + 8;
}

// The lane's row r of q. One that sees nothing has no columns.
struct QueryPlace {
  Row row;
  int64_t offset;
  int columns;

  RAPT_DEVICE QueryPlace(const Job& job, const core::WorkTile& work, int first_row, int r)
      : row(find_row(job, work, Fragment::tile_row(first_row, r))),
        offset(job.problem.q.offset(uint32_t(work.sequence.index), uint32_t(row.head),
                                    work.sequence.first_query_row + uint32_t(row.query))),
        columns(row.exists && row.query < work.sequence.queries ? job.problem.qk_dim : 0) {}
};

// The key of a step for the lane's score number n of a row.
RAPT_DEVICE int scored_key(int n, uint32_t lane = lane_id()) {
  return lane % 4 * 2 + Fragment::column(n);
}

// A warp's steps, of 16 keys in each KV block of Keys.
template <int Keys>
struct WarpSteps {
  static constexpr int kKeyBits = std::countr_zero(uint32_t{Keys});

  uint32_t key;  // the first of the next step
  uint32_t stride;
  int left;

  // 2^row_bits warps lie side by side along the rows, and the rest divide the keys.
  RAPT_DEVICE void start(const core::WorkTile& work, uint32_t end_tile, int row_bits = 0,
                         bool has_rows = true) {
    const core::Range readable = work.sequence.keys;
    const uint32_t begin = work.key_tiles.begin * Keys + (threadIdx.x / 32 >> row_bits) * 16;
    const uint32_t end = min(end_tile * Keys, uint32_t(readable.end));
    const int stride_bits = kKeyBits - row_bits;
    const auto steps_in = [&](uint32_t keys) { return ((keys - 1) >> stride_bits) + 1; };
    stride = 1 << stride_bits;
    key = begin;
    if (static_cast<int>(begin) <= readable.begin - 16)
      key += row_bits == 0 ? Keys : steps_in(readable.begin - 15 - begin) * stride;
    const bool has_steps = has_rows && !live_queries(work).empty() && key < end;
    left = warp_uniform(has_steps ? steps_in(end - key) : 0);
  }

  // Returns the step's first key.
  RAPT_DEVICE int take() {
    key += stride, --left;
    return static_cast<int>(key - stride);
  }
};

struct FoundKey {
  uint32_t page;  // 0 if there are none
  uint32_t token;
};

// Lane i finds key i % 16.
class KeyFinder {
 public:
  RAPT_DEVICE KeyFinder(const core::Problem& problem, const core::WorkTile& work)
      : problem_(problem), sequence_(work.sequence.index), readable_(work.sequence.keys) {}

  RAPT_DEVICE bool paged() const { return problem_.keys.storage == core::Storage::paged; }

  // The row of the KV head at place 0.
  template <int ElementBytes>
  RAPT_DEVICE const char* first_row(const core::View& view, const core::WorkTile& work) const {
    const uint32_t outer = problem_.keys.storage == core::Storage::dense ? sequence_ : 0;
    return row_address<ElementBytes>(
        view, view.offset(outer, uint32_t(work.kv_head), work.sequence.first_key_row));
  }

  // A key that must not be read gives way to its nearest neighbour. Its score is then hidden.
  RAPT_DEVICE uint32_t own_key(uint32_t first_key) const {
    return core::clamp<uint32_t>(first_key + lane_id() % 16, readable_.begin, readable_.end - 1);
  }

  // Starts to read the page table for the keys from `first_key`. Nothing waits for it here.
  RAPT_DEVICE void look_up(uint32_t first_key) {
    token_ = own_key(first_key);
    if (!paged()) return;
    const core::PageTable& pages = problem_.pages;
    const uint32_t page = token_ / static_cast<uint32_t>(pages.page_size);
    token_ -= page * pages.page_size;
    const int64_t offset =
        uint32_t(hint::no_hoist(sequence_)) * pages.sequence_stride + page * pages.entries.stride;
    const auto* words =
        static_cast<const uint32_t*>(pages.entries.data) + (offset << pages.entries.wide);
    entry_.x = words[0];
    if (pages.entries.wide) entry_.y = words[1];
  }

  // The lane's key of the last look-up. A bad entry gives way to a page of the pool.
  RAPT_DEVICE FoundKey take() {
    const bool in_pool = narrowed(entry_) < static_cast<uint32_t>(problem_.pages.pool_pages);
    bad_page_ |= !in_pool;
    return {in_pool ? entry_.x : 0, token_};
  }

  // A row's state, which a bad entry makes NaN. The whole warp calls this.
  RAPT_DEVICE core::SoftmaxState<float> checked(core::SoftmaxState<float> state) const {
    if (__any_sync(kWholeWarp, bad_page_ && paged())) state.row_sum = NAN;
    return state;
  }

 private:
  const core::Problem& problem_;
  const uint32_t sequence_;
  const core::Range readable_;
  uint32_t token_;
  uint2 entry_ = {};
  bool bad_page_ = false;
};

}  // namespace rapt::cuda::decode
