// The passes before cuDNN. It checks no length, offset or page number, so it gets only those that
// are written here.
#include "core/formats/scales.hpp"
#include "cuda/collective/unowned_rows.cuh"
#include "cuda/cudnn/passes.hpp"
#include "cuda/runtime/launch.hpp"

namespace rapt::cuda::cudnn {
namespace {

constexpr int kThreads = 256;

RAPT_DEVICE void write_scalars(const Pass& pass) {
  constexpr float kPGain = 256;
  const auto scale_of = [](const core::Operand& operand) {
    return core::load_real<float>(operand.scales.data, operand.scales.element, 0);
  };
  const bool narrow = pass.pieces.out.element == core::Element::e4m3;
  *pass.scalars = {.q_scale = scale_of(pass.problem.q),
                   .k_scale = scale_of(pass.problem.k),
                   .v_scale = narrow ? 1 : scale_of(pass.problem.v),
                   .p_gain = kPGain,
                   .p_scale = 1 / kPGain,
                   .out_gain = narrow ? kOutGain : 1};
}

RAPT_DEVICE void tell(const Pass& pass, const Slots& slots, int32_t slot,
                      const core::Sequence& sequence, const Piece& piece, int64_t out_offset) {
  const Told& told = slots.told;
  told.q_lens[slot] = piece.queries.size();
  told.kv_lens[slot] = piece.keys.size();
  slots.sources[slot] = {sequence.index, piece.keys.begin};
  if (!pass.batching.cuts) return;
  const int64_t key_row = sequence.first_key_row + piece.keys.begin;
  told.q_offsets[slot] = core::query_offset(pass.q, sequence, 0, piece.queries.begin);
  told.k_offsets[slot] = pass.problem.k.offset(sequence.index, 0, key_row);
  told.v_offsets[slot] = pass.problem.v.offset(sequence.index, 0, key_row);
  told.out_offsets[slot] = out_offset;
}

// Unused slots, and the offsets' last entry, start where the tensors end.
RAPT_DEVICE void tell_unused(const Pass& pass, const Slots& slots, int32_t slot, int64_t out_end) {
  core::Sequence last;
  last.index = pass.problem.batch - 1;
  const auto queries = static_cast<int32_t>(pass.problem.queries.capacity);
  const auto keys = static_cast<int32_t>(pass.problem.keys.capacity);
  tell(pass, slots, slot, last, {{queries, queries}, {keys, keys}}, out_end);
}

RAPT_DEVICE void tell_piece(const Pass& pass, int32_t slot) {
  const Portion portion = pass.portions[last_at_most(
      slot, pass.problem.batch, [&](int32_t index) { return pass.portions[index].first_slot; })];
  const Piece piece = portion.piece(pass.problem, pass.batching, slot - portion.first_slot);
  tell(pass, pass.pieces, slot, portion.sequence, piece,
       core::query_offset(pass.pieces.out, portion.sequence, 0, piece.queries.begin));
}

RAPT_DEVICE void tell_split(const Pass& pass, int32_t slot) {
  const Portion portion = pass.portions[last_at_most(slot, pass.problem.batch, [&](int32_t index) {
    return pass.portions[index].first_split_slot;
  })];
  const int32_t piece = (slot - portion.first_split_slot) / portion.splits;
  const int32_t split = slot - portion.split_slot(piece, 0);
  tell(pass, pass.splits, slot, portion.sequence,
       {portion.queries_of(pass.batching, piece), portion.keys_of_split(pass.problem, split)},
       pass.splits.out.offset(0, 0, portion.partial_row(pass.batching, piece, split)));
}

RAPT_DEVICE void record(const Pass& pass, const Portion& portion) {
  const core::Sequence& sequence = portion.sequence;
  pass.portions[sequence.index] = portion;
  pass.left_over[sequence.index] = portion.is_left_over() ? sequence.queries : 0;
  pass.first_rows[sequence.index] = static_cast<int32_t>(sequence.first_query_row);
}

// A slot that holds no piece gets one query and one key, whose result is overwritten.
RAPT_DEVICE void tell_uncut(const Pass& pass, int32_t index) {
  const core::Sequence sequence = core::find_sequence(pass.problem, index, {});
  Portion portion = portion_of(pass.problem, pass.batching, sequence);
  portion.first_slot = index;
  record(pass, portion);
  tell(pass, pass.pieces, index, sequence,
       portion.pieces > 0 ? portion.piece(pass.problem, pass.batching, 0) : Piece{{0, 1}, {0, 1}},
       0);
}

struct Sums {
  int64_t pieces = 0;
  int64_t work = 0;
  int32_t split_slots = 0;
  int32_t partial_rows = 0;

  RAPT_DEVICE Sums operator+(const Sums& other) const {
    return {pieces + other.pieces, work + other.work, split_slots + other.split_slots,
            partial_rows + other.partial_rows};
  }
};

RAPT_DEVICE Sums sums_of(const Pass& pass, const Portion& portion) {
  return {portion.pieces, splittable_work(pass.problem, pass.batching, portion),
          portion.pieces * portion.splits, portion.queries() * portion.splits};
}

// One CTA. Each step needs a sum over the batch from the step before.
RAPT_DEVICE void cut_batch(const Pass& pass) {
  const core::Problem& problem = pass.problem;
  const Batching& batching = pass.batching;
  const core::Range mine = sequences_of_thread<kThreads>(problem.batch);
  core::TokensBefore tokens = tokens_before<kThreads>(problem, mine);
  Sums before, all;
  const auto step = [&](auto change) {
    Sums own;
#pragma unroll 1
    for (int32_t index = mine.begin; index < mine.end; ++index) {
      Portion& portion = pass.portions[index];
      change(portion, index);
      own = own + sums_of(pass, portion);
    }
    before = scan_cta<kThreads>(own, all);
    __syncthreads();
  };
  step([&](Portion& portion, int32_t index) {
    portion = portion_of(problem, batching, core::find_sequence(problem, index, tokens));
    tokens = core::step_past(problem, index, tokens);
  });
  if (all.pieces > batching.slots) step([&](Portion& portion, int32_t) { make_room(portion); });
  if (all.work > 0)
    step([&](Portion& portion, int32_t) { choose_splits(problem, batching, all.work, portion); });

#pragma unroll 1
  for (int32_t index = mine.begin; index < mine.end; ++index) {
    Portion portion = pass.portions[index];
    portion.first_slot = static_cast<int32_t>(before.pieces);
    portion.first_split_slot = before.split_slots;
    portion.first_partial_row = before.partial_rows;
    record(pass, portion);
    before = before + sums_of(pass, portion);
  }
  if (threadIdx.x == 0)
    pass.first_rows[problem.batch] = static_cast<int32_t>(problem.queries.capacity);
  __syncthreads();
  for (int32_t slot = threadIdx.x; slot <= batching.slots; slot += kThreads) {
    if (slot < all.pieces)
      tell_piece(pass, slot);
    else
      tell_unused(pass, pass.pieces, slot,
                  pass.pieces.out.offset(problem.batch - 1, 0, problem.queries.capacity));
  }
  // The last warps take these, and so work beside the first.
  const int32_t slot = kThreads - 1 - threadIdx.x;
  static_assert(kMostSplitTiles < kThreads);
  if (slot < all.split_slots)
    tell_split(pass, slot);
  else if (slot <= batching.split_slots && batching.split_slots > 0)
    tell_unused(pass, pass.splits, slot, pass.splits.out.offset(0, 0, all.partial_rows));
}

// A warp takes a row, 16 bytes to a lane.
RAPT_DEVICE void copy_q(const Pass& pass, uint32_t cta, uint32_t ctas) {
  const core::Problem& problem = pass.problem;
  const int64_t bytes = core::bytes_of(problem.q.element);
  const auto queries = static_cast<uint32_t>(problem.queries.capacity);
  const auto rows = static_cast<uint32_t>(problem.query_capacity() * problem.q_heads);
  if (lane_id() * 16 >= problem.qk_dim * bytes) return;
  for (uint32_t row = (cta * kThreads + threadIdx.x) / 32; row < rows;
       row += ctas * kThreads / 32) {
    const uint32_t token = row / problem.q_heads;
    const auto packets = [&](const core::View& view) {
      return reinterpret_cast<uint4*>(
          static_cast<char*>(view.data) +
          bytes * view.offset(token / queries, row % problem.q_heads, token % queries));
    };
    packets(pass.q)[lane_id()] = packets(problem.q)[lane_id()];
  }
}

__global__ void __launch_bounds__(kThreads) set_up(const __grid_constant__ Pass pass) {
  const core::Problem& problem = pass.problem;
  ptx::pdl_trigger_and_wait(pass);
  const auto thread = static_cast<int32_t>(blockIdx.x * kThreads + threadIdx.x);
  if (thread == 0 && problem.q.scaling == core::Scaling::per_head) write_scalars(pass);
  if (!pass.batching.cuts) {
    if (thread < problem.batch) tell_uncut(pass, thread);
  } else if (blockIdx.x == 0) {
    cut_batch(pass);
  } else {
    if (problem.fills_unowned_rows())
      fill_unowned_rows<kThreads>(problem, blockIdx.x - 1, gridDim.x - 1);
    if (pass.q.data != problem.q.data) copy_q(pass, blockIdx.x - 1, gridDim.x - 1);
  }
}

// A CTA writes one slot's row of the page table. cuDNN may read entries past the length, so the
// last page is repeated. A sequence with a bad page number is left over, and poisoned there.
__global__ void __launch_bounds__(kThreads) copy_pages(const __grid_constant__ Pass pass) {
  const core::PageTable& table = pass.problem.pages;
  ptx::pdl_trigger_and_wait(pass);
  const bool is_split = blockIdx.x >= pass.batching.slots;
  const Slots& slots = is_split ? pass.splits : pass.pieces;
  const int64_t slot = blockIdx.x - (is_split ? pass.batching.slots : 0);
  const auto [sequence, first_key] = slots.sources[slot];
  const core::Range pages =
      core::pages_holding(table, {first_key, first_key + slots.told.kv_lens[slot]});
  const Portion& portion = pass.portions[sequence];
  const bool is_used = portion.pieces > 0 && !pages.empty();
  int32_t* row = slots.told.page_table + slot * pass.batching.table_pages;
  bool bad = false;
#pragma unroll 8
  for (int32_t index = threadIdx.x; index < pass.batching.table_pages; index += kThreads) {
    const int64_t entry =
        is_used
            ? core::page_entry(table, sequence, core::lesser(pages.begin + index, pages.end - 1))
            : 0;
    bad |= !core::is_in_pool(table, entry);
    row[index] = core::is_in_pool(table, entry) ? static_cast<int32_t>(entry) : 0;
  }
  if (bad) pass.left_over[sequence] = portion.sequence.queries;
}

}  // namespace

void launch_setup(const Pass& pass, const core::Launch& launch) {
  const core::Problem& problem = pass.problem;
  int64_t ctas = core::ceil_div(problem.batch, kThreads);
  if (pass.batching.cuts) {
    const int64_t multiprocessors = launch.device.multiprocessors;
    const int64_t most_helpers = pass.q.data != problem.q.data  ? 8 * multiprocessors
                                 : problem.fills_unowned_rows() ? multiprocessors
                                                                : 0;
    ctas = 1 + core::lesser(most_helpers,
                            core::ceil_div<int64_t>(problem.query_capacity() * problem.q_heads,
                                                    kThreads / 32));
  }
  launch_kernel<set_up>({ctas, kThreads}, pass, launch);
  if (pass.batching.table_pages > 0)
    launch_kernel<copy_pages>({pass.batching.slots + pass.batching.split_slots, kThreads}, pass,
                              launch);
}

}  // namespace rapt::cuda::cudnn
