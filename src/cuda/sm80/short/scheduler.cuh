// How a CTA of the short kernels finds its work tiles, with no launch before it. Its first warp
// does that, and leaves the result in shared memory.
#pragma once

#include "cuda/collective/shared_tile.cuh"
#include "cuda/sm80/short/mask.cuh"

namespace rapt::cuda::shorts {

// A work tile, and what all warps would otherwise work out from it.
struct Assignment {
  core::WorkTile work;  // of the first head group
  int32_t head_groups;
  int32_t rows;
  int32_t live_rows;    // those of queries that may see keys
  core::Corner corner;  // from query 0 and key 0
  core::Range keys;     // that some row may see
  const char* q;        // the first row of each
  const char* k;
  const char* v;
  char* out;
  bool is_banded;  // whether some row does not see all of those keys, the mask aside
  bool masks;      // whether the mask changes some score of those keys
  bool found;
  bool last;
};

namespace detail {

RAPT_DEVICE uint64_t sum_over_warp(uint32_t value) {
  return (uint64_t{__reduce_add_sync(kWholeWarp, value >> 16)} << 16) +
         __reduce_add_sync(kWholeWarp, value & 0xFFFF);
}

// Calls visit(load(address)) for every `step`th of some integers, as unsigned ones.
template <class Load, class Visit>
RAPT_DEVICE void for_each_integer(const core::Integers& integers, uint32_t first, uint32_t end,
                                  uint32_t step, Load load, Visit visit) {
  const auto walk = [&](const auto* data) {
    for_each_loaded(
        first, end, step, [&](uint32_t index) { return load(data + index * integers.stride); },
        [&](uint32_t, auto value) { visit(value); });
  };
  if (integers.wide)
    walk(static_cast<const uint64_t*>(integers.data));
  else
    walk(static_cast<const uint32_t*>(integers.data));
}

// One side of core::step_past, for a whole range of sequences at once.
RAPT_DEVICE int64_t step_past(const core::Tokens& tokens, core::Range some, int64_t before) {
  if (tokens.storage != core::Storage::packed) return 0;
  const auto capacity = static_cast<uint32_t>(tokens.capacity);
  uint32_t most = 0;
  uint32_t sum = 0;
  for_each_integer(
      tokens.offsets ? tokens.offsets : tokens.lens, some.begin + lane_id(), some.end, 32,
      [](const auto* at) { return *at; },
      [&](auto given) {
        const bool fits = given <= capacity;
        const auto value = static_cast<uint32_t>(given);
        most = fits ? max(most, value) : most;
        sum = min(fits ? sum + value : UINT32_MAX, capacity + 1);
      });
  if (tokens.offsets) return core::greater<int64_t>(before, __reduce_max_sync(kWholeWarp, most));
  return core::lesser<int64_t>(before + sum_over_warp(sum), capacity + 1);
}

RAPT_DEVICE bool is_same_side(const core::Tokens& a, const core::Tokens& b) {
  return a.offsets && a.offsets.data == b.offsets.data && a.offsets.stride == b.offsets.stride &&
         a.offsets.wide == b.offsets.wide && a.capacity == b.capacity;
}

// The queries of a packed sequence if it is valid. An invalid one may give any number that fits.
RAPT_DEVICE uint32_t claimed_queries(const core::Tokens& queries, uint32_t index) {
  const uint64_t claim = queries.lens
                             ? queries.lens[index]
                             : uint64_t(queries.offsets[index + 1]) - queries.offsets[index];
  return claim <= static_cast<uint64_t>(queries.capacity) ? static_cast<uint32_t>(claim) : 0;
}

}  // namespace detail

// A quick look at a packed batch, which most often shows that there is nothing more to do.
struct Survey {
  bool may_have_long;
  bool may_have_gaps;
};

// The whole CTA calls this.
RAPT_DEVICE Survey survey_batch(const Arguments& arguments) {
  const core::Tokens& queries = arguments.job.problem.queries;
  const uint32_t batch = arguments.job.problem.batch;
  const core::Integers& offsets = queries.offsets;
  uint64_t most = 0;
  const int64_t next = queries.lens ? 0 : offsets.stride;
  detail::for_each_integer(
      queries.lens ? queries.lens : offsets, threadIdx.x, batch, blockDim.x,
      [&](const auto* at) { return at[next] - (queries.lens ? 0 : at[0]); },
      [&](uint64_t claim) { most = max(most, claim); });
  // A prefix sum that falls gives a huge claim.
  const bool has_gaps = queries.lens || most > static_cast<uint64_t>(queries.capacity) ||
                        ((offsets[0] != 0) | (offsets[batch] != queries.capacity));
  return {__syncthreads_or(most > static_cast<uint64_t>(arguments.most_whole_queries)) != 0,
          __syncthreads_or(has_gaps) != 0};
}

// Lives in shared memory. Sequences come in rising order, so each length is read about once.
template <class C>
class Scheduler {
 public:
  static RAPT_DEVICE bool serves_long_sequences(const Arguments& arguments) {
    return blockIdx.x - arguments.first_long_cta < arguments.long_ctas;
  }

  // A whole warp calls this.
  RAPT_DEVICE void next(const Arguments& arguments, bool is_first, Assignment& to) {
    Cursor at = is_first ? start(arguments) : cursor_;
    Place place{};
    const bool found = advance(arguments, at, place);
    __syncwarp();
    if (lane_id() == 0) {
      cursor_ = at;
      to.found = found;
      to.last = at.item == at.end && !serves_long_sequences(arguments);
    }
    if (found) assign(arguments, place, to);
  }

 private:
  struct Cursor {
    uint64_t item;  // for long sequences, counted from the first tile of those from `chunk` on
    uint32_t end;
    uint32_t chunk;
    int32_t done_rows;  // of an invalid sequence, which may have any number
    int32_t index;      // the sequence that `before` is for
    core::TokensBefore before;
  };

  struct Place {
    core::Sequence sequence;
    core::Range queries;
    uint32_t head_group;
    uint32_t head_groups;
  };

  static RAPT_DEVICE Cursor start(const Arguments& arguments) {
    if (serves_long_sequences(arguments)) return {blockIdx.x - arguments.first_long_cta};
    const uint32_t cta =
        blockIdx.x - (blockIdx.x >= arguments.first_long_cta ? arguments.long_ctas : 0);
    const uint32_t first = cta * arguments.items_in_cta;
    return {first, min(first + arguments.items_in_cta, arguments.items)};
  }

  static RAPT_DEVICE bool advance(const Arguments& arguments, Cursor& at, Place& place) {
    const Job& job = arguments.job;
    const bool takes_long = serves_long_sequences(arguments);
    const auto [run, runs] = takes_long ? arguments.long_runs : arguments.runs;
    for (;;) {
      uint32_t index = 0;
      auto item = static_cast<uint32_t>(at.item);
      if (takes_long ? !find_long_item(arguments, at, index, item) : item == at.end) return false;
      uint32_t tile = item / runs;
      place.head_group = (item - tile * runs) * run;
      place.head_groups = min(run, job.tiling.head_groups - place.head_group);
      if (!takes_long) {
        index = arguments.query_tiles == 1 ? tile : tile / arguments.query_tiles;
        tile -= index * arguments.query_tiles;
      }
      const core::Sequence& sequence = place.sequence = find_sequence(arguments, at, index);
      const bool is_long = !sequence.invalid() && sequence.rows > arguments.most_whole_queries;
      if (arguments.long_ctas == 0 || takes_long) {
        at.item += takes_long ? arguments.long_ctas : 1;
        if (takes_long && !is_long) continue;
        place.queries = job.tiling.queries_of(sequence, tile);
        return true;
      }
      const int32_t rows = is_long ? 0 : sequence.rows;
      place.queries = {at.done_rows, min(at.done_rows + arguments.most_whole_queries, rows)};
      at.done_rows = place.queries.end < rows ? place.queries.end : 0;
      at.item += at.done_rows == 0 ? 1 : 0;
      if (!place.queries.empty()) return true;
    }
  }

  // The tiles of the long sequences are numbered through the batch, and dealt out in turn. This
  // finds the cursor's sequence, and its item counted from that sequence's first.
  static RAPT_DEVICE bool find_long_item(const Arguments& arguments, Cursor& at, uint32_t& index,
                                         uint32_t& item) {
    const Job& job = arguments.job;
#pragma unroll 1
    for (; at.chunk < job.problem.batch; at.chunk += 32) {
      const uint32_t own = at.chunk + lane_id();
      const uint32_t claim =
          own < job.problem.batch ? detail::claimed_queries(job.problem.queries, own) : 0;
      if (!__any_sync(kWholeWarp, claim > arguments.most_whole_queries)) continue;
      const uint32_t tiles = claim > arguments.most_whole_queries
                                 ? core::ceil_div<uint32_t>(claim, job.tiling.tokens)
                                 : 0;
      const uint32_t items = tiles * arguments.long_runs.count;
      if (const uint64_t all = detail::sum_over_warp(items); at.item >= all) {
        at.item -= all;
        continue;
      }
      uint64_t end = items;
#pragma unroll 1
      for (int distance = 1; distance < 32; distance *= 2) {
        const uint64_t earlier = __shfl_up_sync(kWholeWarp, end, distance);
        end += lane_id() >= distance ? earlier : 0;
      }
      const int lane = __popc(__ballot_sync(kWholeWarp, end <= at.item));
      index = at.chunk + lane;
      // From the last tile, which under a causal mask is the longest.
      item = __shfl_sync(kWholeWarp, static_cast<uint32_t>(end - 1 - at.item), lane);
      return true;
    }
    return false;
  }

  // find_sequence in few instructions and one trip to memory. Returns false for bad values.
  static RAPT_DEVICE bool read_plain_sums(const core::Problem& problem, Cursor& at, int32_t index,
                                          core::Sequence& sequence) {
    const auto sums = [&](uint32_t of) {
      return uint2{static_cast<const uint32_t*>(problem.queries.offsets.data)[of],
                   static_cast<const uint32_t*>(problem.keys.offsets.data)[of]};
    };
    const uint2 first = sums(index);
    const uint2 end = sums(index + 1);
    uint2 most{uint32_t(at.before.queries), uint32_t(at.before.keys)};
#pragma unroll 1
    for (uint32_t earlier = at.index + lane_id(); earlier < index; earlier += 8 * 32) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const uint2 sum = sums(min(earlier + 32 * i, index));
        most = {max(most.x, sum.x), max(most.y, sum.y)};
      }
    }
    const auto rises = [](uint32_t a, uint32_t b, uint32_t c, const core::Tokens& side) {
      return (a <= b) & (b <= c) & (c <= uint32_t(side.capacity));
    };
    if (!__all_sync(kWholeWarp, rises(most.x, first.x, end.x, problem.queries) &
                                    rises(most.y, first.y, end.y, problem.keys)))
      return false;
    at.before = {first.x, first.y};
    at.index = index;

    // The constants spare find_sequence most of its instructions.
    core::Problem alone = problem;
    alone.queries = {core::Storage::dense, (end.x - first.x) & kMostTokens, {}, {}};
    alone.keys = {core::Storage::dense, (end.y - first.y) & kMostTokens, {}, {}};
    alone.kv_starts = alone.q_offsets = {};
    alone.served = {};
    alone.mask.queries = alone.mask.keys = core::kMaxTokens;
    sequence = core::find_sequence(alone, index, {});
    sequence.first_query_row = first.x;
    sequence.first_key_row = first.y;
    return true;
  }

  static RAPT_DEVICE core::Sequence find_sequence(const Arguments& arguments, Cursor& at,
                                                  int32_t index) {
    const core::Problem& problem = arguments.job.problem;
    if (arguments.equal_lengths) {
      core::Sequence sequence = arguments.sequence;
      sequence.index = index;
      return sequence;
    }
    if (core::Sequence sequence;
        arguments.plain_sums && read_plain_sums(problem, at, index, sequence))
      return sequence;
    if (const core::Range passed{at.index, index}; !passed.empty()) {
      at.before.queries = detail::step_past(problem.queries, passed, at.before.queries);
      at.before.keys = detail::is_same_side(problem.queries, problem.keys)
                           ? at.before.queries
                           : detail::step_past(problem.keys, passed, at.before.keys);
      at.index = index;
    }
    return core::find_sequence(problem, index, at.before);
  }

  static RAPT_DEVICE void assign(const Arguments& arguments, Place place, Assignment& to) {
    const Job& job = arguments.job;
    const core::Problem& problem = job.problem;
    core::Sequence& sequence = place.sequence;
    const int32_t head = place.head_group * job.tiling.heads;
    const int32_t kv_head =
        job.tiling.head_groups == problem.kv_heads ? place.head_group : head / problem.group();
    bool masks = bool{problem.mask};
    if (C::kHasModifiers && arguments.one_mask_row)
      masks = narrow_to_mask<C::kElement>(problem.mask, head, sequence);
    if (lane_id() != 0) return;
    to.work.sequence = sequence;
    to.work.queries = place.queries;
    to.work.first_head = head;
    to.head_groups = place.head_groups;
    const core::Range live{place.queries.begin, min(place.queries.end, sequence.queries)};
    to.rows = place.queries.size() * job.tiling.heads;
    to.live_rows = live.size() * job.tiling.heads;
    const core::Corner corner =
        to.corner = {{core::clamp(sequence.band_begin, -kMostTokens, kMostTokens),
                      core::clamp(sequence.band_end, -kMostTokens, kMostTokens)},
                     sequence.keys};
    const core::Range keys = to.keys = seen_by_any(corner, live);
    const core::Range by_all = seen_by_all(corner, live);
    to.is_banded = by_all.begin != keys.begin || by_all.end != keys.end;
    to.masks = masks;
    const core::KeyPlace first_key{sequence.index, sequence.first_key_row};
    to.q =
        row_address(problem.q, core::query_offset(problem.q, sequence, head, place.queries.begin));
    to.out = static_cast<char*>(problem.out.data) +
             2 * core::query_offset(problem.out, sequence, head, place.queries.begin);
    to.k = row_address(problem.k, core::key_offset(problem.k, first_key, kv_head));
    to.v = row_address(problem.v, core::key_offset(problem.v, first_key, kv_head));
  }

  Cursor cursor_;
};

}  // namespace rapt::cuda::shorts
