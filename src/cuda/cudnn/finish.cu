// The pass after cuDNN.
#include <bit>

#include "core/formats/scales.hpp"
#include "core/scores.hpp"
#include "cuda/cudnn/passes.hpp"
#include "cuda/ptx/grid.cuh"
#include "cuda/ptx/warp.cuh"
#include "cuda/runtime/launch.hpp"

namespace rapt::cuda::cudnn {
namespace {

constexpr int kThreads = 256;
constexpr int kLaneColumns = 8;  // so that a warp covers the widest row

struct Arguments {
  Pass pass;
  uint32_t rows;       // of a CTA
  uint32_t lane_bits;  // 2^this neighbouring lanes share a row's values
};

// What remains to do to a row's values, once one thread has settled its LSE.
struct Task {
  enum class Kind : uint8_t { none, check, rewrite, clear };

  Kind kind;
  int32_t sequence;
  int64_t from;  // in cuDNN's result
  int64_t to;    // in out
  float factor;  // of cuDNN's result
  // Each split's partial counts exp(its LSE - row_max) * split_factor times.
  float row_max;
  float split_factor;
  int32_t splits;
  int32_t split_lse;     // the index of the first
  int64_t partial;       // the offset of the first
  int32_t partial_rows;  // from one to the next
};

// A lane's columns of a row.
struct Values {
  float at[kLaneColumns] = {};

  RAPT_DEVICE bool all_below(float limit) const {
    bool below = true;
#pragma unroll
    for (const float value : at) below &= fabsf(value) < limit;
    return below;
  }
};

struct alignas(16) Packet {
  uint16_t bits[kLaneColumns];
};

RAPT_DEVICE Values load(const core::View& view, int64_t offset) {
  Values values;
  if (view.element == core::Element::e4m3) {
    const auto packet = *reinterpret_cast<uint64_t*>(static_cast<char*>(view.data) + offset);
#pragma unroll
    for (int i = 0; i < kLaneColumns; ++i)
      values.at[i] = core::widen_float8(static_cast<uint8_t>(packet >> 8 * i), core::Element::e4m3);
  } else {
    const Packet packet = *reinterpret_cast<Packet*>(static_cast<uint16_t*>(view.data) + offset);
#pragma unroll
    for (int i = 0; i < kLaneColumns; ++i)
      values.at[i] = view.element == core::Element::bf16 ? core::widen_bf16(packet.bits[i])
                                                         : core::widen_f16(packet.bits[i]);
  }
  return values;
}

RAPT_DEVICE void store(const core::View& view, int64_t offset, const Values& values) {
  Packet packet;
#pragma unroll
  for (int i = 0; i < kLaneColumns; ++i)
    packet.bits[i] = view.element == core::Element::bf16 ? core::round_to_bf16(values.at[i])
                                                         : core::round_to_f16(values.at[i]);
  *reinterpret_cast<Packet*>(static_cast<uint16_t*>(view.data) + offset) = packet;
}

// cuDNN may find a row's largest score before it applies the scales.
RAPT_DEVICE bool keeps_order_of_scores(const Pass& pass) {
  return pass.problem.q.scaling != core::Scaling::per_head ||
         pass.scalars->q_scale * pass.scalars->k_scale > 0;
}

RAPT_DEVICE void leave_over(const Pass& pass, int32_t sequence) {
  pass.left_over[sequence] = pass.portions[sequence].sequence.queries;
}

// The index in a plan's LSE.
RAPT_DEVICE int64_t lse_index(const Pass& pass, int64_t slot, int32_t head, int32_t row) {
  return (slot * pass.problem.q_heads + head) * pass.batching.piece_queries + row;
}

RAPT_DEVICE float lse_of_split(const Pass& pass, const Task& task, int32_t split) {
  return pass.splits.lse[task.split_lse + lse_index(pass, split, 0, 0)];
}

// For a row that sees a key. Returns its LSE.
RAPT_DEVICE float weigh_row(const Pass& pass, const Portion& portion, int32_t head, int32_t query,
                            Task& task) {
  // Beyond this, an LSE is too coarse to weigh a row against other keys or a sink.
  constexpr float kLargestWeighed = 1024;
  const core::Problem& problem = pass.problem;
  const core::View& theirs = pass.pieces.out;
  const int32_t piece = (query - portion.first_query) / pass.batching.piece_queries;
  const core::Range queries = portion.queries_of(pass.batching, piece);
  const int32_t row = query - queries.begin;
  task.from = core::query_offset(theirs, portion.sequence, head, query);
  task.splits = portion.splits;
  task.split_lse = static_cast<int32_t>(lse_index(pass, portion.split_slot(piece, 0), head, row));
  task.partial =
      pass.splits.out.offset(0, head, portion.partial_row(pass.batching, piece, 0) + row);
  task.partial_rows = queries.size();

  const core::SoftmaxState<float> own{
      pass.pieces.lse[lse_index(pass, portion.first_slot + piece, head, row)], 1};
  core::SoftmaxState<float> state = own;
  bool sound = isfinite(own.row_max) && keeps_order_of_scores(pass);
#pragma unroll 4
  for (int32_t split = 0; split < task.splits; ++split) {
    const float lse = lse_of_split(pass, task, split);
    sound &= isfinite(lse);
    state = state + core::SoftmaxState<float>{lse, 1};
  }
  const core::RowResult<float> result =
      core::finish_row(problem, portion.sequence, head, query, state);
  task.row_max = state.row_max;
  task.split_factor = result.factor;
  task.factor = result.factor * own.rescale_to(state.row_max);
  if (theirs.element == core::Element::e4m3)
    task.factor *=
        core::load_real<float>(problem.v.scales.data, problem.v.scales.element, 0) / kOutGain;

  const bool weighs = task.splits > 0 || problem.sinks;
  if (!sound || (weighs && fabsf(state.row_max) > kLargestWeighed)) leave_over(pass, task.sequence);
  // cuDNN may multiply values outside a piece's keys by a P of 0, and 0 times NaN is NaN. That
  // shows in its first or last query, which reach furthest. And in any row, a mean of float16's
  // largest values may have been rounded up to infinity.
  if (weighs || theirs.data != problem.out.data)
    task.kind = Task::Kind::rewrite;
  else if (row == 0 || query + 1 == queries.end || theirs.element == core::Element::f16)
    task.kind = Task::Kind::check;
  return result.lse;
}

// Stores a row's LSE. Rows are numbered by head, and then by token.
RAPT_DEVICE Task start_row(const Pass& pass, uint32_t number) {
  const core::Problem& problem = pass.problem;
  const auto tokens = static_cast<uint32_t>(problem.query_capacity());
  const auto capacity = static_cast<int32_t>(problem.queries.capacity);
  const auto head = static_cast<int32_t>(number / tokens);
  const auto token = static_cast<int32_t>(number % tokens);
  Task task{};
  if (head >= problem.q_heads) return task;
  task.sequence = problem.queries.storage == core::Storage::packed
                      ? last_at_most(token, problem.batch,
                                     [&](int32_t index) { return pass.first_rows[index]; })
                      : token / capacity;
  const Portion portion = pass.portions[task.sequence];
  const core::Sequence& sequence = portion.sequence;
  const int32_t query = token % capacity - static_cast<int32_t>(sequence.first_query_row);
  if (query < 0 || query >= sequence.rows || portion.is_left_over()) return task;

  task.to = core::query_offset(problem.out, sequence, head, query);
  float lse;
  if (sequence.seen_by(query).empty()) {
    task.kind = Task::Kind::clear;
    task.factor = 1 + sequence.poison;
    lse = core::finish_row<float>(problem, sequence, head, query, {}).lse + sequence.poison;
  } else {
    lse = weigh_row(pass, portion, head, query, task);
  }
  core::store_lse(problem, sequence, head, query, lse);
  return task;
}

// Whether an e4m3 row has neither clipped, nor is so small that subnormals coarsen it. All the
// row's lanes call this.
RAPT_DEVICE bool is_precise(const Values& values, uint32_t lanes) {
  constexpr float kLeastMagnitude = 0x1p-3F;
  const uint32_t own_lanes = kWholeWarp >> (32 - lanes) << (lane_id() & ~(lanes - 1));
  return !__all_sync(own_lanes, values.all_below(kLeastMagnitude)) &&
         values.all_below(core::Format<core::Element::e4m3>::kLargest);
}

RAPT_DEVICE void finish_columns(const Pass& pass, const Task& task, int32_t column,
                                uint32_t lanes) {
  const bool exists = column < pass.problem.v_dim;
  const core::View& theirs = pass.pieces.out;
  Values values;
  bool sound = true;
  if (task.kind != Task::Kind::clear) {
    if (exists) values = load(theirs, task.from + column);
    sound = theirs.element == core::Element::e4m3 ? is_precise(values, lanes)
                                                  : values.all_below(INFINITY);
  }
  if (exists && task.kind != Task::Kind::check) {
#pragma unroll
    for (float& value : values.at) value *= task.factor;
#pragma unroll 4
    for (int32_t split = 0; split < task.splits; ++split) {
      const core::View& partials = pass.splits.out;
      const Values partial =
          load(partials, task.partial + partials.offset(0, 0, split * task.partial_rows) + column);
      const float weight = expf(lse_of_split(pass, task, split) - task.row_max) * task.split_factor;
      sound &= partial.all_below(INFINITY);
#pragma unroll
      for (int i = 0; i < kLaneColumns; ++i) values.at[i] += weight * partial.at[i];
    }
    store(pass.problem.out, task.to + column, values);
  }
  if (!sound) leave_over(pass, task.sequence);
}

__global__ void __launch_bounds__(kThreads, 4)
    finish_rows(const __grid_constant__ Arguments arguments) {
  __shared__ Task tasks[kThreads];
  const auto& [pass, rows, lane_bits] = arguments;
  ptx::pdl_trigger_and_wait(arguments);
  Task::Kind kind = Task::Kind::none;
  if (threadIdx.x < rows)
    kind = (tasks[threadIdx.x] = start_row(pass, blockIdx.x * rows + threadIdx.x)).kind;
  if (!__syncthreads_or(kind != Task::Kind::none)) return;
  const uint32_t lanes = 1 << lane_bits;
#pragma unroll 1
  for (uint32_t row = threadIdx.x >> lane_bits; row < rows; row += kThreads >> lane_bits) {
    if (tasks[row].kind != Task::Kind::none)
      finish_columns(pass, tasks[row], (threadIdx.x & (lanes - 1)) * kLaneColumns, lanes);
  }
}

}  // namespace

void launch_finish(const Pass& pass, const core::Launch& launch) {
  const core::Problem& problem = pass.problem;
  const uint32_t lane_bits =
      std::bit_width<uint32_t>(core::greater(core::ceil_div(problem.v_dim, kLaneColumns) - 1, 0));
  const int64_t all_rows = problem.query_capacity() * problem.q_heads;
  // A few rows still spread over the whole GPU.
  const auto rows = static_cast<uint32_t>(
      core::clamp<int64_t>(core::round_up<int64_t>(all_rows / (4 * launch.device.multiprocessors),
                                                   kThreads >> lane_bits),
                           kThreads >> lane_bits, kThreads));
  launch_kernel<finish_rows>({core::ceil_div<int64_t>(all_rows, rows), kThreads},
                             Arguments{pass, rows, lane_bits}, launch);
}

}  // namespace rapt::cuda::cudnn
