// The main loop of decode's plain kernel, for up to Rows rows. It takes the steps of
// direct_step.cuh, but each lane finds its own keys. Its bits are those of the direct main loop.
#pragma once

#include "cuda/scheduler/plain_scheduler.cuh"
#include "cuda/sm80/decode/direct_step.cuh"
#include "cuda/sm80/decode/step_softmax.cuh"

namespace rapt::cuda::decode {

template <class V, int Warps, int Rows>
class PlainMainloop {
  using Step = DirectStep<V>;
  static constexpr uint32_t kKeys = 16 * Warps;
  static constexpr int kOwnRows = Rows / 8;

 public:
  // Issues the first loads of the steps from `begin` to `end`, with no branch before them.
  RAPT_DEVICE PlainMainloop(const PlainJob& job, const PlainPlace& place, const PlainKeys& keys,
                            uint32_t begin, uint32_t end)
      : job_(job),
        keys_(job.k.at(place.sequence, place.kv_head) + 2 * Step::key_column()),
        values_(job.v.at(place.sequence, place.kv_head) + 2 * Step::value_column()),
        key_(16 * (begin + (threadIdx.x / 32 - begin) % Warps)),
        end_(min(16 * end, keys.end)),
        first_(keys.begin),
        last_(keys.end - 1),
        key_columns_(key_ < end_ ? job.qk_dim - Step::key_column() : 0),
        value_columns_(key_ < end_ ? job.v_dim - Step::value_column() : 0) {
    load_keys();
    load_values();
  }

  RAPT_DEVICE void start(const PlainPlace& place) {
#pragma unroll
    for (int r = 0; r < kOwnRows; ++r) {
      const uint32_t row = min(Fragment::tile_row(0, r), job_.rows() - 1);
      step_.load_query(r, place.row_in(job_.q, job_, row) + 2 * Step::key_column(),
                       job_.qk_dim - Step::key_column());
    }
    // A range of two steps would otherwise wait for the memory in both.
    if ((key_ + kKeys < end_) & (key_ + 2 * kKeys >= end_)) {
      const int column = lane_id() / 16 * 64;
      const uint32_t ahead = kKeys + lane_id() % 16;
      ptx::prefetch_to_l2(row(keys_, job_.k, ahead) + 2 * column, column < job_.qk_dim);
      ptx::prefetch_to_l2(row(values_, job_.v, ahead) + 2 * column, column < job_.v_dim);
    }
  }

  // A warp with no keys takes one step over zeros.
  RAPT_DEVICE void run() {
    clear(step_.o_accum);
    const float scale = warp_uniform(job_.scale);
    uint32_t first_seen[kOwnRows], seen[kOwnRows];
#pragma unroll
    for (int r = 0; r < kOwnRows; ++r) {
      const int32_t position = last_ + 1 - job_.queries + job_.query_of(Fragment::tile_row(0, r));
      const int32_t begin = position - job_.left;
      seen[r] = max(min(position + job_.right + 1, static_cast<int32_t>(end_)) - begin, 0);
      first_seen[r] = begin - Fragment::first_column();
    }
#pragma unroll 1
    for (bool first = true;; first = false) {
      float scores[8] = {};
      step_.multiply_keys(scores);
#pragma unroll
      for (int at = 0; at < 4 * kOwnRows; ++at) {
        const int r = at / 4;
        float& score = scores[Fragment::index(r, at % 4)];
        score = __fmul_rn(score, scale);
        asm("" : "+f"(score));  // under the condition below, each would load the scale again
        if (key_ + Fragment::column(at % 4) - first_seen[r] >= seen[r]) score = -INFINITY;
      }
      key_ += kKeys;
      const bool more = __any_sync(kWholeWarp, key_ < end_);
      if (more) load_keys();
      take_softmax<V::kElement, kOwnRows>(softmax_, scores, step_.o_accum, first);
      step_.multiply_values(scores);
      if (!more) break;
      load_values();
    }
  }

  RAPT_DEVICE core::SoftmaxState<float> state(int r) const { return softmax_.state(r); }

  RAPT_DEVICE void write_o_accum(int r, float* row) const { step_.write_o_accum(r, row); }

 private:
  // A key that must not be read gives way to its nearest neighbour. Its score is then hidden.
  RAPT_DEVICE const char* row(const char* first, const DenseRows& rows, uint32_t ahead) const {
    return hint::mad_wide(first, core::clamp(key_ + ahead, first_, last_),
                          uint32_t(rows.token_stride));
  }

  RAPT_DEVICE void load_keys() {
#pragma unroll
    for (int r = 0; r < 2; ++r)
      step_.load_key(r, row(keys_, job_.k, Fragment::tile_row(0, r)), key_columns_);
  }

  RAPT_DEVICE void load_values() {
#pragma unroll
    for (int n = 0; n < 4; ++n)
      step_.load_value(n, row(values_, job_.v, scored_key(n)), value_columns_);
  }

  const PlainJob& job_;
  const char* const keys_;  // the lane's first pieces of key 0
  const char* const values_;
  uint32_t key_;  // the first of the next step
  const uint32_t end_;
  const uint32_t first_;
  const uint32_t last_;
  const int key_columns_;
  const int value_columns_;
  Softmax<true> softmax_;
  Step step_;
};

}  // namespace rapt::cuda::decode
