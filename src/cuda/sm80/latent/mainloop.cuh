// The mma.sync latent kernel's main loop and epilogue, for one work tile.
#pragma once

#include "cuda/collective/combine.cuh"
#include "cuda/collective/scattered_scores.cuh"
#include "cuda/collective/two_level_accumulator.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/sm80/latent/config.cuh"

namespace rapt::cuda::sm80::latent {

inline constexpr int kAccumulators = 8 * kMostBoxes;

template <core::Element E>
class Mainloop {
 public:
  RAPT_DEVICE Mainloop(const Arguments& arguments, const core::WorkTile& work, const Reach& reach,
                       SharedStorage& shared)
      : arguments_(arguments),
        job_(arguments.job),
        work_(work),
        reach_(reach),
        shared_(shared),
        walk_(job_, work, reach),
        column_warp_(warp_id() % kColumnWarps),
        first_row_(warp_id() / kColumnWarps * 16) {}

  RAPT_DEVICE void run(TwoLevelAccumulator<kAccumulators>& outer) {
    // Prologue: fill all stages but one, and load Q.
    const int stages = arguments_.stages();
    int slice = slice_below(reach_.key_tiles.end * kSlices);
    ahead_ = slice;
#pragma unroll 1
    for (int stage = 0; stage < stages - 1; ++stage) load_next(stage);
    if (holds(slice)) load_queries();

    for (uint32_t step = 0; holds(slice); ++step) {
      const int next = slice_below(slice);
      stages == 4 ? ptx::cp_async_wait<2>() : ptx::cp_async_wait<0>();
      __syncthreads();
      load_next((step + stages - 1) & (stages - 1));
      const bool attends = attend(slice, step & (stages - 1));
      if (const auto due = AccumFlush::at<kSliceKeys>(steps_, false); attends && due.any())
          [[unlikely]]
        outer.exchange(due, o_accum_, softmax_), has_flushed_ = true;
      steps_ += attends;
      slice = next;
    }
    if (has_flushed_) [[unlikely]]
      outer.exchange({.adds_outer = true}, o_accum_, softmax_);
    store();
  }

 private:
  RAPT_DEVICE bool holds(int slice) const { return slice >= 0 && walk_.holds(slice / kSlices); }

  RAPT_DEVICE int slice_below(int slice) const {
    return slice % kSlices != 0 ? slice - 1
                                : (walk_.below(job_, slice / kSlices) + 1) * kSlices - 1;
  }

  RAPT_DEVICE int32_t key_in(int key_tile, int slice, int row) const {
    return reach_.key_in(job_, key_tile, slice % kSlices * kSliceKeys + row, reach_.by_any);
  }

  RAPT_DEVICE Box box(int stage, int index) const {
    return {ptx::shared_address(shared_.boxes) +
            (stage * arguments_.slice_boxes() + index) * Box::kBytes};
  }

  // Sixteen threads copy a row, two boxes at a time.
  RAPT_DEVICE void load_next(int stage) {
    if (holds(ahead_)) {
      const int row = threadIdx.x / 16;
      const int chunk = threadIdx.x % 16;
      const int32_t key = key_in(walk_.key_tile(job_, ahead_ / kSlices), ahead_, row);
      core::KeyPlace place;
      if (key != core::kNoKey) place = core::find_key(job_.problem, work_.sequence, key);
      const auto copy = [&](const Source& source, int first_box, int boxes) {
        const core::View& view = job_.problem.*source.operand;
        const char* from = row_address(view, core::key_offset(view, place, work_.kv_head));
#pragma unroll 1
        for (int index = chunk; index < 8 * boxes; index += 16) {
          const int column = source.first_column + 8 * index;
          ptx::copy_async(box(stage, first_box).chunk(row, index), from + 2 * column,
                          key != core::kNoKey && column < source.dim);
        }
      };
      const BoxLayout& layout = arguments_.layout;
      copy(layout.keys.of_key_boxes, 0, layout.key_boxes);
      copy(layout.keys.of_value_boxes, layout.key_boxes, arguments_.v_boxes);
      ahead_ = slice_below(ahead_);
    }
    ptx::cp_async_commit();
  }

  RAPT_DEVICE void load_queries() {
    const BoxLayout& layout = arguments_.layout;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const Row row = find_row(job_, work_, Fragment::tile_row(first_row_, r));
      const bool live = row.exists && row.query < work_.sequence.queries;
      const auto row_of = [&](const Source& source) {
        const core::View& view = job_.problem.*source.operand;
        return row_address(view, core::query_offset(view, work_.sequence, row.head, row.query));
      };
      const char* rows[2] = {row_of(layout.queries.of_key_boxes),
                             row_of(layout.queries.of_value_boxes)};
#pragma unroll
      for (int i = 0; i < 2 * kMostBoxes; ++i) {
        const bool second = i / 2 >= layout.key_boxes;
        const Source& source = second ? layout.queries.of_value_boxes : layout.queries.of_key_boxes;
        const int column = source.first_column +
                           kBoxSize * (i / 2 - (second ? layout.key_boxes : 0)) +
                           16 * column_warp_ + i % 2 * 8 + Fragment::first_column();
        const bool reads = live && i / 2 < arguments_.qk_boxes && column < source.dim;
        q_[2 * i + r] =
            reads ? *reinterpret_cast<const uint32_t*>((second ? rows[1] : rows[0]) + 2 * column)
                  : 0;
      }
    }
  }

  // Returns whether the slice has a key.
  RAPT_DEVICE bool attend(int slice, int stage) {
    const int key_tile = walk_.key_tile(job_, slice / kSlices);
    const int32_t key = key_in(key_tile, slice, lane_id() % kSliceKeys);
    const uint32_t named = __ballot_sync(kWholeWarp, key != core::kNoKey) >> kSliceKeys;
    if (named == 0) return false;
    const TileNeeds needs{__any_sync(kWholeWarp, reach_.is_edge(job_, key)) != 0,
                          walk_.needs(job_, {}, key_tile).mask};

    // All four warps that share the rows get the same scores, and take the same softmax.
    float scores[8];
    multiply_keys(scores, stage);
    const int first_key = key_tile * kKeys + slice % kSlices * kSliceKeys;
    if (job_.scattered)
      make_scattered_scores<true>(scores, job_, work_, first_row_, first_key, named, needs.edge);
    else
      make_scores<true>(scores, job_, work_, first_row_, first_key, needs,
                        TileFromWork<E, true>{job_, work_, first_key});
    if (softmax_.template compute_p<E, E == core::Element::f16>(scores, job_))
      softmax_.rescale(o_accum_);
    uint32_t p[4];
    pack_p<E>(p, scores);

#pragma unroll
    for (int index = 0; index < kMostBoxes; ++index) {
      if (index >= arguments_.v_boxes) break;
      uint32_t b[4];
      ptx::load_matrices_transposed(
          b, box(stage, arguments_.layout.key_boxes + index).fragment(0, column_warp_));
      ptx::mma<E>(o_accum_ + 8 * index, p, b);
      ptx::mma<E>(o_accum_ + 8 * index + 4, p, b + 2);
    }
    return true;
  }

  RAPT_DEVICE void multiply_keys(float (&scores)[8], int stage) {
    float own[8] = {};
#pragma unroll
    for (int index = 0; index < kMostBoxes; ++index) {
      if (index >= arguments_.qk_boxes) break;
      uint32_t b[4];
      ptx::load_matrices(b, box(stage, index).row_fragment(0, column_warp_));
      ptx::mma<E>(own, q_ + 4 * index, b);
      ptx::mma<E>(own + 4, q_ + 4 * index, b + 2);
    }
    auto* of_rows = shared_.dots + first_row_ / 16 * kColumnWarps;
#pragma unroll
    for (int half = 0; half < 2; ++half)
      of_rows[column_warp_][half][lane_id()] = {own[4 * half], own[4 * half + 1], own[4 * half + 2],
                                                own[4 * half + 3]};
    __syncthreads();
    clear(scores);
#pragma unroll
    for (int i = 0; i < 2 * kColumnWarps; ++i) {
      const float4 part = of_rows[i / 2][i % 2][lane_id()];
      float* sums = scores + i % 2 * 4;
      sums[0] += part.x, sums[1] += part.y, sums[2] += part.z, sums[3] += part.w;
    }
  }

  // By way of shared memory, since a warp's columns are not adjacent.
  RAPT_DEVICE void store() {
    __syncthreads();
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = Fragment::tile_row(first_row_, r);
      const core::SoftmaxState<float> state = softmax_.state(r);
      if (column_warp_ == 0 && lane_id() % 4 == 0) shared_.states[row] = state;
      float* to = shared_.o_accum[row] + 16 * column_warp_ + Fragment::first_column();
#pragma unroll
      for (int n = 0; n < kAccumulators / 2; n += 2)
        reinterpret_cast<float2&>(to[n / 4 * kBoxSize + n % 4 * 4]) = {
            o_accum_[Fragment::index(r, n)], o_accum_[Fragment::index(r, n + 1)]};
    }
    __syncthreads();
    const int vecs = vecs_in_row(job_);
#pragma unroll 1
    for (int at = threadIdx.x; at < work_.queries.size() * job_.tiling.heads * vecs;
         at += kThreads) {
      const int row = at / vecs;
      const float4 vec = reinterpret_cast<const float4*>(shared_.o_accum[row])[at % vecs];
      store_row_part<float, 1>(job_, work_, row, at % vecs,
                               {shared_.states[row], {vec.x, vec.y, vec.z, vec.w}});
    }
  }

  const Arguments& arguments_;
  const Job& job_;
  const core::WorkTile& work_;
  const Reach& reach_;
  SharedStorage& shared_;
  const ListWalk<kKeys, true> walk_;
  const int column_warp_;
  const int first_row_;
  int ahead_;           // the next slice to load
  uint32_t steps_ = 0;  // slices with a key, so that padding a list changes no bit
  bool has_flushed_ = false;
  Softmax<true> softmax_;
  uint32_t q_[4 * kMostBoxes];
  float o_accum_[kAccumulators] = {};
};

}  // namespace rapt::cuda::sm80::latent
