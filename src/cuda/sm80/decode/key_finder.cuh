// How a warp of the direct main loop finds the rows of a step's 16 keys, in pages of any size.
// Lane i finds key i % 16: in k if it is one of the first 16 lanes, and in v otherwise.
#pragma once

#include "cuda/collective/fragment.cuh"
#include "cuda/scheduler/decode_reader.cuh"
#include "cuda/sm80/decode/config.cuh"

namespace rapt::cuda::decode {

// The lane that finds the lane's row r of K, and its key number `key` of V.
RAPT_DEVICE int finder_of_key(int r, uint32_t lane = lane_id()) { return lane / 4 + 8 * r; }
RAPT_DEVICE int finder_of_value(int key, uint32_t lane = lane_id()) {
  return 16 + lane % 4 * 2 + Fragment::column(key);
}

template <int Count>
struct RowAddresses {
  const char* of[Count];
};

template <int ElementBytes, bool BlockScaled>
class KeyFinder {
 public:
  struct Place {
    const char* row;
    const char* scales;

    // Keeps the wait for the page table from moving into a branch, where it would not count.
    RAPT_DEVICE void compute_now() { asm volatile("" : "+l"(row)); }

    // The whole warp calls these two. No load may come between them in the same branch: ptxas
    // would copy its result, and so wait for it.
    RAPT_DEVICE RowAddresses<2> key_rows() const { return shuffled<2>(finder_of_key); }
    RAPT_DEVICE RowAddresses<4> value_rows() const { return shuffled<4>(finder_of_value); }

   private:
    template <int Count>
    RAPT_DEVICE RowAddresses<Count> shuffled(int (*finder_of)(int, uint32_t)) const {
      const uint32_t lane = hint::no_hoist_thread() % 32;
      RowAddresses<Count> rows;
#pragma unroll
      for (int i = 0; i < Count; ++i)
        rows.of[i] = reinterpret_cast<const char*>(
            __shfl_sync(kWholeWarp, reinterpret_cast<uintptr_t>(row), finder_of(i, lane)));
      return rows;
    }
  };

  RAPT_DEVICE KeyFinder(const core::Problem& problem, const core::WorkTile& work)
      : problem_(problem), sequence_(work.sequence.index), readable_(work.sequence.keys) {
    rows_ = first_row<ElementBytes>(problem.k, problem.v, work);
    if constexpr (BlockScaled) scales_ = first_row<1>(problem.k.scales, problem.v.scales, work);
  }

  RAPT_DEVICE int own_dim() const { return lane_id() < 16 ? problem_.qk_dim : problem_.v_dim; }
  RAPT_DEVICE bool paged() const { return problem_.keys.storage == core::Storage::paged; }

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
  RAPT_DEVICE Place take() {
    const bool in_pool = narrowed(entry_) < static_cast<uint32_t>(problem_.pages.pool_pages);
    const uint32_t page = in_pool ? entry_.x : 0;
    bad_page_ |= !in_pool;
    return {row_at<ElementBytes>(rows_, problem_.k, problem_.v, page, token_),
            BlockScaled ? row_at<1>(scales_, problem_.k.scales, problem_.v.scales, page, token_)
                        : nullptr};
  }

  RAPT_DEVICE const char* unpaged_row(uint32_t first_key) const {
    return row_at<ElementBytes>(rows_, problem_.k, problem_.v, 0, own_key(first_key));
  }

  // The whole warp calls this.
  RAPT_DEVICE bool saw_bad_page() const { return __any_sync(kWholeWarp, bad_page_ && paged()); }

 private:
  // A key that must not be read gives way to its nearest neighbour. Its score is then hidden.
  RAPT_DEVICE uint32_t own_key(uint32_t first_key) const {
    return core::clamp<uint32_t>(first_key + lane_id() % 16, readable_.begin, readable_.end - 1);
  }

  // The strides are chosen again in each step, to hold no registers.
  template <int Bytes>
  static RAPT_DEVICE const char* row_at(const char* first, const core::View& k, const core::View& v,
                                        uint32_t outer, uint32_t token) {
    const bool in_k = hint::no_hoist_thread() % 32 < 16;
    const auto token_stride = static_cast<uint32_t>(in_k ? k.token_stride : v.token_stride);
    return hint::mad_wide(first + outer * ((in_k ? k.outer_stride : v.outer_stride) * Bytes), token,
                          token_stride * Bytes);
  }

  // Of the KV head, in the sequence or in page 0.
  template <int Bytes>
  RAPT_DEVICE const char* first_row(const core::View& k, const core::View& v,
                                    const core::WorkTile& work) const {
    const uint32_t outer = problem_.keys.storage == core::Storage::dense ? sequence_ : 0;
    const auto in = [&](const core::View& view) {
      return row_address<Bytes>(
          view, view.offset(outer, uint32_t(work.kv_head), work.sequence.first_key_row));
    };
    return lane_id() < 16 ? in(k) : in(v);
  }

  const core::Problem& problem_;
  const uint32_t sequence_;
  const core::Range readable_;
  const char* rows_;
  const char* scales_;
  uint32_t token_;
  uint2 entry_ = {};
  bool bad_page_ = false;
};

}  // namespace rapt::cuda::decode
