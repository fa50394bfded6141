// The selection kernel. One CTA reads the lengths, chooses the sequences that are copied, gives
// each its place, and writes the derived lengths. The other CTAs fill the rows of no sequence.
#include "cuda/collective/unowned_rows.cuh"
#include "cuda/repack/passes.hpp"
#include "cuda/runtime/launch.hpp"

namespace rapt::cuda::repack {
namespace {

constexpr int kThreads = 256;

// Tokens of the copy: what all sequences could use, and what those that meet the threshold need.
struct Demand {
  int64_t of_all = 0;
  int64_t of_worthy = 0;

  RAPT_DEVICE Demand operator+(const Demand& other) const {
    return {of_all + other.of_all, of_worthy + other.of_worthy};
  }
};

// What a sequence asks for, before it is known whether the room lasts.
struct Request {
  core::Sequence sequence;
  int32_t queries = 0;  // its length, which the sequence's own count may fall short of
  int32_t keys = 0;     // the room that it needs in this round
  bool could_fit = false;
  bool is_worthy = false;

  RAPT_DEVICE Demand demand() const { return {keys, is_worthy ? keys : 0}; }
};

RAPT_DEVICE Request request_of(const Selection& selection, int32_t index,
                               core::TokensBefore before) {
  const core::Problem& problem = selection.problem;
  const bool last = index + 1 == problem.batch;
  const core::Sequence sequence = core::find_sequence(problem, index, before);
  const int32_t keys =
      sequence.keys.empty() ? 0 : core::find_span(problem.keys, index, last, before.keys).length;
  const bool could_fit = selection.lengths.keys == nullptr || keys <= selection.room;
  // Only the copy's lengths can say that a sequence is invalid.
  const bool is_worthy = selection.lengths.queries_in_place == nullptr || sequence.invalid() ||
                         selection.threshold.is_met_by(problem, sequence);
  const int32_t queries = core::find_span(problem.queries, index, last, before.queries).length;
  return {sequence, problem.served.contains(queries) ? queries : 0,
          could_fit && selection.round.contains(index) ? keys : 0, could_fit, is_worthy};
}

template <class T, class Value>
RAPT_DEVICE void store_if_given(T* to, int32_t index, Value value) {
  if (to != nullptr) to[index] = value;
}

// `before` is the demand of the earlier sequences, and `total` the batch's.
RAPT_DEVICE Entry grant(const Selection& selection, const Request& request, Demand before,
                        Demand total) {
  const bool takes_all =
      selection.any_gains && (total.of_all <= selection.room || total.of_worthy == 0);
  const int64_t taken = takes_all ? before.of_all : before.of_worthy;
  const DerivedLengths& lengths = selection.lengths;
  const int32_t index = request.sequence.index;
  const bool compacts = lengths.keys != nullptr;
  const bool fits = !compacts || request.keys == 0 || taken + request.keys <= selection.room;
  const bool copied = (takes_all || request.is_worthy) && request.could_fit && fits;
  const bool now = copied && selection.round.contains(index);
  Entry entry{request.sequence,
              compacts ? core::lesser(taken, selection.room) : request.sequence.first_key_row};
  store_if_given(lengths.keys, index, !now ? 0 : entry.sequence.invalid() ? -1 : request.keys);
  store_if_given(lengths.key_offsets, index, entry.first_copied_key);
  store_if_given(lengths.copied_queries, index, now ? request.queries : 0);
  store_if_given(lengths.queries_in_place, index, copied ? 0 : request.queries);
  store_if_given(lengths.query_offsets, index, entry.sequence.first_query_row);
  if (!now) entry.sequence.rows = 0, entry.sequence.keys = {};
  return entry;
}

__global__ __launch_bounds__(kThreads) void select_sequences(
    const __grid_constant__ Selection selection) {
  const core::Problem& problem = selection.problem;
  ptx::pdl_trigger_and_wait(selection);
  if (blockIdx.x > 0) [[unlikely]]
    return fill_unowned_rows<kThreads>(problem, blockIdx.x - 1, gridDim.x - 1);

  const core::Range mine = sequences_of_thread<kThreads>(problem.batch);
  const core::TokensBefore first = tokens_before<kThreads>(problem, mine);
  // Twice over the thread's sequences: to add up their requests, and to grant them.
  Demand earlier, demand;
  Tiles tiles;
#pragma unroll 1
  for (int pass = 0; pass < 2; ++pass) {
    core::TokensBefore before = first;
#pragma unroll 1
    for (int index = mine.begin; index < mine.end; ++index) {
      const Request request = request_of(selection, index, before);
      if (pass == 1) {
        Entry entry = grant(selection, request, earlier, demand);
        entry.before = tiles;
        tiles = tiles + entry.tiles();
        selection.entries[index] = entry;
      }
      earlier = earlier + request.demand();
      before = core::step_past(problem, index, before);
    }
    if (pass == 0) earlier = scan_cta<kThreads>(earlier, demand);
  }

  Tiles total;
  tiles = scan_cta<kThreads>(tiles, total);
#pragma unroll 1
  for (int index = mine.begin; index < mine.end; ++index)
    selection.entries[index].before = selection.entries[index].before + tiles;
  if (threadIdx.x != 0) return;
  selection.entries[problem.batch].before = total;
  store_if_given(selection.lengths.key_offsets, problem.batch, selection.room);
  store_if_given(selection.lengths.query_offsets, problem.batch, problem.queries.capacity);
}

}  // namespace

void launch_selection(const Selection& selection, const core::Launch& launch) {
  const core::Problem& problem = selection.problem;
  const int64_t fill_ctas =
      problem.fills_unowned_rows()
          ? core::lesser<int64_t>(problem.queries.capacity, launch.device.multiprocessors)
          : 0;
  launch_kernel<select_sequences>({1 + fill_ctas, kThreads}, selection, launch);
}

}  // namespace rapt::cuda::repack
