// How a CTA of decode's one-range kernel finds its work range. one_range.hpp has the schedule.
#pragma once

#include "cuda/collective/unowned_rows.cuh"
#include "cuda/scheduler/decode_reader.cuh"
#include "cuda/scheduler/group_share.cuh"
#include "cuda/scheduler/one_range.hpp"

namespace rapt::cuda {

struct OneRangeJob {
  Job job;
  OneRangeGrid grid;
};

// These two are rare, and are called so that the usual path need not jump over them.
//
// For a batch with bad prefix sums: the rows that core::find_sequence gives a sequence. If they are
// not the ones that it asked for, its key length becomes a bad one.
inline __device__ __noinline__ SimpleLengths repaired(const core::Problem& problem,
                                                      int32_t sequence, uint32_t keys) {
  core::TokensBefore before;
#pragma unroll 1
  for (int32_t index = 0; index < sequence; ++index)
    before = core::step_past(problem, index, before);
  const core::Span span =
      core::find_span(problem.queries, sequence, sequence + 1 == problem.batch, before.queries);
  return {static_cast<uint32_t>(span.first_row),
          static_cast<uint32_t>(span.first_row + span.length), span.valid ? keys : UINT32_MAX};
}

inline __device__ __noinline__ void fill_unowned_row(const core::Problem& problem, uint32_t row) {
  fill_row(problem, row);
}

// The whole CTA calls each function.
template <int Threads, int Keys>
class OneRangeScheduler {
 public:
  RAPT_DEVICE explicit OneRangeScheduler(const OneRangeJob& decode)
      : job_(decode.job), problem_(decode.job.problem), grid_(decode.grid) {}

  // Returns false if the CTA has no range. On the way it fills the rows of no sequence.
  RAPT_DEVICE bool find(core::WorkTile& work, uint32_t& split) const {
    const uint32_t group = grid_.kv_heads.quotient(blockIdx.x);
    const uint32_t kv_head = blockIdx.x - group * grid_.kv_heads.value;
    const bool packed = problem_.queries.storage == core::Storage::packed;
    if (packed || problem_.keys.lens) {
      ptx::pdl_wait();
      ptx::pdl_trigger();
    }

    // A dense sequence's length is on its way while the code for the other batches is jumped over.
    const uint32_t unit = grid_.groups_per_unit.quotient(group);
    const uint2 keys = load_halves<volatile uint32_t>(
        problem_.keys.lens, min(unit, problem_.batch - 1), problem_.keys.capacity);
    Place place;
    place.groups = grid_.groups_per_unit.value;
    place.split = group - unit * place.groups;
    if (grid_.proportional | packed) {
      if (!(grid_.proportional ? find_by_keys(group, place)
                               : find_by_row(unit, place, place.split + kv_head == 0)))
        return false;
    } else {
      place.owner = {unit, {0, static_cast<uint32_t>(job_.tiling.tokens), narrowed(keys)}};
    }
    split = place.split;
    work = make_range(place, kv_head);
    return split < static_cast<uint32_t>(work.splits);
  }

 private:
  struct Owner {
    uint32_t sequence;
    SimpleLengths lengths;
  };

  // A CTA's query tile, and its place among the CTA groups of that tile.
  struct Place {
    Owner owner;
    uint32_t first_query = 0;
    uint32_t split;
    uint32_t groups;
  };

  RAPT_DEVICE core::Sequence sequence_of(Owner owner) const {
    const bool valid = owner.lengths.have_valid_keys(problem_);
    if (!valid) owner.lengths.keys = 0;
    core::Sequence sequence = owner.lengths.as_served_sequence(problem_, owner.sequence);
    sequence.poison = valid ? 0 : NAN;
    return sequence;
  }

  RAPT_DEVICE core::Range key_tiles_of(const core::Sequence& sequence) const {
    return tiling_with<Keys>(job_).tiles_touching(sequence.keys);
  }

  RAPT_DEVICE uint32_t query_tiles_of(const SimpleLengths& lengths) const {
    const uint32_t rows = problem_.served.contains(lengths.rows()) ? lengths.rows() : 0;
    return grid_.tile_queries.quotient(rows + job_.tiling.tokens - 1);
  }

  // The CTAs of a packed row have the query tile that starts there, if one does.
  RAPT_DEVICE bool find_by_row(uint32_t row, Place& place, bool fills) const {
    Owner own;
    bool found = false;
#pragma unroll 1
    for (bool repairs = false;; repairs = true) {
      bool bad = found = false;
#pragma unroll 1
      for (uint32_t index = threadIdx.x; index < problem_.batch; index += Threads) {
        SimpleLengths lengths = read_simple_lengths<uint32_t>(problem_, index);
        if (repairs) [[unlikely]]
          lengths = repaired(problem_, index, lengths.keys);
        bad |= !lengths.have_valid_rows(problem_);
        if (lengths.own(row)) own = {index, lengths}, found = true;
      }
      if (!__syncthreads_or(bad)) [[likely]]
        break;
    }
    if (found) in_shared_memory<Owner>() = own;
    if (!__syncthreads_or(found)) [[unlikely]] {
      if (fills && threadIdx.x < 32) fill_unowned_row(problem_, row);
      return false;
    }
    place.owner = in_shared_memory<Owner>();
    place.first_query = row - place.owner.lengths.first_row;
    return problem_.served.contains(place.owner.lengths.rows()) &&
           grid_.tile_queries.quotient(place.first_query) * job_.tiling.tokens == place.first_query;
  }

  // With a lane for each sequence. Each query tile has a group, and the rest go by the keys. With
  // per-sequence splits it has a group for each of those instead.
  RAPT_DEVICE bool find_by_keys(uint32_t group, Place& place) const {
    const uint32_t index = min(lane_id(), problem_.batch - 1);
    SimpleLengths lengths = read_simple_lengths<uint32_t>(problem_, index);
    if (__any_sync(kWholeWarp, !lengths.have_valid_rows(problem_))) [[unlikely]]
      lengths = repaired(problem_, index, lengths.keys);
    if (problem_.fills_unowned_rows() && threadIdx.x < 32) {
#pragma unroll 1
      for (uint32_t row = blockIdx.x; row < problem_.queries.capacity; row += gridDim.x)
        if (!__any_sync(kWholeWarp, lengths.own(row))) [[unlikely]]
          fill_unowned_row(problem_, row);
    }

    const uint32_t own_tiles = lane_id() < problem_.batch ? query_tiles_of(lengths) : 0;
    const uint32_t blocks = max(key_tiles_of(sequence_of({index, lengths})).size(), 1);
    const uint32_t weight = own_tiles * blocks;
    uint32_t least = own_tiles;
    if (grid_.splits_by_sequence())
      least *= core::ceil_div(blocks, grid_.sequence_splits.blocks_in_split(blocks, Keys));
    const uint32_t spare =
        grid_.splits_by_sequence() ? 0 : grid_.groups - __reduce_add_sync(kWholeWarp, least);
    const GroupShare share(group, least, spare, weight);
    const uint32_t sequence = share.lane;
    const auto of_sequence = [&](uint32_t own) { return __shfl_sync(kWholeWarp, own, sequence); };
    const uint32_t tiles = of_sequence(own_tiles);
    place.owner = {
        sequence,
        {of_sequence(lengths.first_row), of_sequence(lengths.end_row), of_sequence(lengths.keys)}};
    place.split = share.place;
    place.groups = share.groups;
    uint32_t tile = 0;
    if (tiles > 1 && sequence < 32) [[unlikely]] {
      place.groups /= tiles;
      tile = place.split / place.groups;
      place.split -= tile * place.groups;
      place.first_query = tile * job_.tiling.tokens;
    }
    return sequence < 32 && tile < tiles;
  }

  // Every query tile takes all its sequence's keys, and so checks all its pages.
  RAPT_DEVICE core::WorkTile make_range(const Place& place, int32_t kv_head) const {
    core::WorkTile work;
    work.sequence = sequence_of(place.owner);
    const auto first_query = static_cast<int32_t>(place.first_query);
    work.queries = {first_query, min(first_query + job_.tiling.tokens, work.sequence.rows)};
    work.kv_head = kv_head;
    work.first_head = kv_head * job_.tiling.heads;
    // A split is some whole steps, and its CTA sees no other keys.
    core::Range& keys = work.sequence.keys;
    uint32_t first = static_cast<uint32_t>(keys.begin) / 16;
    const uint32_t steps = (static_cast<uint32_t>(keys.end) + 15) / 16 - first;
    uint32_t splits = min(place.groups, useful_splits(steps, Threads / 32));
    uint32_t begin = share_of(steps, place.split, splits);
    uint32_t end = share_of(steps, place.split + 1, splits);
    if (Threads == 128 && grid_.splits_by_sequence()) {
      const core::Range all = key_tiles_of(work.sequence);
      const uint32_t blocks = max(all.end - all.begin, 1);
      const uint32_t size = grid_.sequence_splits.blocks_in_split(blocks, Keys);
      splits = core::ceil_div(blocks, size);
      first = all.begin * (Keys / 16);
      begin = min(place.split * size, blocks) * (Keys / 16), end = begin + size * (Keys / 16);
    }
    keys = {max(keys.begin, static_cast<int32_t>(16 * (first + begin))),
            min(keys.end, static_cast<int32_t>(16 * (first + end)))};
    work.splits = static_cast<int32_t>(splits);
    work.key_tiles = key_tiles_of(work.sequence);
    return work;
  }

  const Job& job_;
  const core::Problem& problem_;
  const OneRangeGrid& grid_;
};

}  // namespace rapt::cuda
