// What the host hands to the float32 kernels.
#pragma once

#include "cuda/job.hpp"
#include "cuda/sm80/float32/run_order.hpp"

namespace rapt::cuda::float32 {

inline constexpr int kWidestSlice = 128;
inline constexpr int kMostSlices = 5;
inline constexpr int kCountedWaves = 3;  // the most that a counted batch's splits add

// Where a CTA learns its sequence's lengths.
enum class Planning : uint8_t {
  planned,        // from the planning kernel
  equal_lengths,  // from the host
  padded_batch,   // it reads them, and the schedule is that of a full batch
  counted_batch,  // it reads those of the whole batch, and counts through the work tiles
  listed_batch,   // a small launch has listed the query tiles, and nothing is split
};

// A query tile of a packed batch.
struct PackedTile {
  int32_t sequence = -1;  // if there is none
  int32_t tile = 0;
  core::TokensBefore before;
};

struct Arguments {
  // Its scale is the call's and its softcap is 0, since the shared softcap's tanh is too coarse.
  Job job;
  float softcap = 0;
  float softcap_reciprocal = 0;
  int32_t dot_slices = 0;     // the slices that add to the dot products
  int32_t k_slices = 0;       // the first of those, which have q.k; the others have qv.v
  bool widens = false;        // some input is not float32
  bool in_vectors = false;    // all are, in aligned vectors of four
  bool out_in_pairs = false;  // the output is float32, in aligned pairs
  bool modifies_every_tile = false;
  Planning planning = Planning::planned;
  RunOrder full_waves{};  // of the host's schedule
  RunOrder last_wave{};

  // These are for a counted or listed batch.
  Divisor by_head_groups{};
  Divisor by_tokens{};
  int32_t slots = 0;  // some of which may be empty
  int32_t most_splits = 1;
  uint32_t most_seen_keys = 0;  // by a query tile
  float share_of_worker = 0;    // in one head group's work
  PackedTile* packed_tiles = nullptr;

  RAPT_SHARED int32_t tiles_of(core::Span rows) const {
    uint32_t tiles = rows.length;
    const int32_t rest = by_tokens.take_remainder(tiles);
    return static_cast<int32_t>(tiles) + (rest > 0 ? 1 : 0);
  }

  RAPT_SHARED float capped(float score) const {
    return std::tanh(score * softcap_reciprocal) * softcap;
  }

  // A CTA that reads lengths for itself leaves the rows of padding to the combine too.
  RAPT_SHARED bool is_partial(const core::WorkTile& work, int32_t query) const {
    return core::is_partial(work, query) || (planning >= Planning::padded_batch && work.splits > 1);
  }
};

}  // namespace rapt::cuda::float32
