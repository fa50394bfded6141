// Decode on mma.sync. See docs/kernels/sm80_decode.md.
#pragma once

#include "cuda/scheduler/counter.cuh"
#include "cuda/scheduler/page_check.cuh"
#include "cuda/sm80/decode/reduction.cuh"

namespace rapt::cuda::decode {

template <class Body>
inline constexpr int kSharedBytes = core::greater<int>(Body::kStageBytes,
                                                       sizeof(Meeting<Body::V::kVDim>));

RAPT_DEVICE void prefetch_queries(const Job& job, const core::WorkTile& work) {
  const core::View& q = job.problem.q;
  const int bytes = core::bytes_of(q.element) == 1 ? 1 : 2;
  const Row row = find_row(job, work, threadIdx.x / 2);
  const int column = threadIdx.x % 2 * 64;
  ptx::prefetch_to_l2(
      static_cast<const char*>(q.data) +
          bytes * (core::query_offset(q, work.sequence, row.head, row.query) + column),
      row.exists && column < job.problem.qk_dim);
}

// With no planning kernel to check the page table, the parts of a lane share out its entries, and a
// NaN in one part reaches the whole row. Every part writes the rows of padding, so there each
// checks all the entries.
RAPT_DEVICE void check_pages(const Arguments& arguments, core::WorkRange& segment) {
  const core::Problem& problem = arguments.job.problem;
  if (problem.keys.storage != core::Storage::paged || arguments.teams.count == 0) return;
  core::WorkTile& work = segment.work;
  const bool shared = work.splits > 1 && work.queries.end <= work.sequence.queries;
  const bool bad = finds_bad_page<kThreads, 4>(problem.pages, work.sequence,
                                               shared ? segment.part : 0, shared ? work.splits : 1);
  if (__syncthreads_or(bad) && threadIdx.x == kThreads - 1) work.sequence.poison = NAN;
}

// A Body, Direct or Staged, takes a warp through one segment's keys.
template <class Body>
__global__ __launch_bounds__(kThreads, Body::kResidentBlocks) void sm80_decode(
    const __grid_constant__ Arguments arguments) {
  constexpr int kVDim = Body::V::kVDim;
  extern __shared__ __align__(128) char memory[];
  const Job& job = arguments.job;
  ptx::pdl_trigger();
  ptx::fetch_argument(arguments);
  Route<Body::kKeys> route(arguments);
  const core::WorkRange& segment = route.segment();
  for (;;) {
    if (!route.advance(arguments)) {
      if (route.guessed_wrong(route.begin_check(arguments))) continue;
      return;
    }
    Body body(arguments, segment.work, memory);
    if (route.guessing()) {
      prefetch_queries(job, segment.work);
      body.prefetch();
    }
    const int32_t check = route.begin_check(arguments);
    body.start();
    if (route.guessed_wrong(check)) [[unlikely]] {
      body.abandon();
      continue;
    }

    check_pages(arguments, route.segment());
    const bool cut = arguments.teams.count > 0 && segment.work.splits > 1;
    const bool reports = cut && threadIdx.x == kThreads - 1;
    const auto finished = [&] {
      return Counter(job.counters, segment.first_block, segment.work.splits);
    };
    if (reports) {
      if (arguments.lists_cuts()) arguments.cut(segment.part == 0) = segment;
      if (arguments.cuts == nullptr) finished().join();
    }
    __syncwarp();
    body.run();
    meet_and_store(arguments, segment.work, body, *reinterpret_cast<Meeting<kVDim>*>(memory));
    if (cut && arguments.cuts == nullptr) {
      __syncthreads();
      if (__syncthreads_or(reports && finished().take_in_order() == segment.work.splits - 1U))
        gather_parts<kVDim>(arguments, segment);
    }
    if (arguments.teams.cluster_bits > 0) ptx::await_cluster();
    if (route.ends()) return;
    route.go_on();
  }
}

}  // namespace rapt::cuda::decode
