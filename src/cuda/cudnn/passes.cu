#include <cfloat>

#include "core/formats/scales.hpp"
#include "cuda/cudnn/lengths.hpp"
#include "cuda/cudnn/passes.hpp"
#include "cuda/ptx/grid.cuh"
#include "cuda/runtime/launch.hpp"

namespace rapt::cuda::cudnn {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / 32;
constexpr int kLaneColumns = 8;  // so that a warp covers the widest row

RAPT_DEVICE float tensor_scale(const core::Operand& operand) {
  return core::load_real<float>(operand.scales.data, operand.scales.element, 0);
}

// An 8-bit result is in units of v's scale over this, which takes up half the bits of headroom that
// `quantize` leaves. A row that clips, under a scale with no headroom, is recomputed.
constexpr float kOutGain = 4;

RAPT_DEVICE void write_scalars(const core::Problem& problem, const Scratch& scratch) {
  constexpr float kPGain = 256;
  *scratch.scalars = {.q_scale = tensor_scale(problem.q),
                      .k_scale = tensor_scale(problem.k),
                      .v_scale = scratch.out_fp8 != nullptr ? 1 : tensor_scale(problem.v),
                      .p_gain = kPGain,
                      .p_scale = 1 / kPGain,
                      .out_gain = scratch.out_fp8 != nullptr ? kOutGain : 1};
}

// cuDNN may find a row's largest score before it applies the scales.
RAPT_DEVICE bool keeps_order_of_scores(const core::Problem& problem) {
  return problem.q.scaling != core::Scaling::per_head ||
         tensor_scale(problem.q) * tensor_scale(problem.k) > 0;
}

__global__ void __launch_bounds__(kThreads) set_up(const __grid_constant__ Pass pass) {
  ptx::pdl_trigger_and_wait();
  const auto sequence = static_cast<int32_t>(blockIdx.x * kThreads + threadIdx.x);
  if (sequence >= pass.problem.batch) return;
  if (sequence == 0 && pass.problem.q.scaling == core::Scaling::per_head)
    write_scalars(pass.problem, pass.scratch);
  const ToldLengths told = told_lengths(pass.problem, pass.diagonal, sequence);
  pass.scratch.q_lens[sequence] = told.queries;
  pass.scratch.kv_lens[sequence] = told.keys;
}

// Neighbouring 16-bit elements, which move as one.
struct alignas(16) Packet {
  uint16_t bits[kLaneColumns];

  RAPT_DEVICE float at(core::Element element, int index) const {
    return element == core::Element::bf16 ? core::widen_bf16(bits[index])
                                          : core::widen_f16(bits[index]);
  }
};

RAPT_DEVICE Packet& packet_at(const core::View& view, int64_t offset) {
  return *reinterpret_cast<Packet*>(static_cast<uint16_t*>(view.data) + offset);
}

struct Values {
  float at[kLaneColumns];
};

// Neighbouring values of a row of q, k or v.
RAPT_DEVICE Values load_values(const core::Operand& operand, int32_t sequence, int32_t head,
                               int32_t token, int column) {
  const int64_t row = operand.offset(sequence, head, token);
  Values values;
  if (core::is_quantized(operand)) {
    const int64_t scale_row = core::scale_offset(operand, sequence, sequence, head, token);
#pragma unroll
    for (int i = 0; i < kLaneColumns; ++i)
      values.at[i] = core::load_quantized(operand, row, scale_row, column + i);
  } else {
    const Packet packet = packet_at(operand, row + column);
#pragma unroll
    for (int i = 0; i < kLaneColumns; ++i) values.at[i] = packet.at(operand.element, i);
  }
  return values;
}

// One row of the result, in the hands of a warp. Each lane has a packet of its columns.
class Row {
 public:
  RAPT_DEVICE Row(const core::Problem& problem, int32_t sequence, int32_t head, int32_t query)
      : problem_(problem),
        sequence_(sequence),
        head_(head),
        kv_head_(head / problem.group()),
        query_(query),
        column_(lane_id() * kLaneColumns),
        out_(column_ < problem.v_dim
                 ? &packet_at(problem.out, problem.out.offset(sequence, head, query) + column_)
                 : nullptr) {}

  // Zeros, or NaN for an invalid sequence.
  RAPT_DEVICE void clear(float poison) const {
    const float zeros[kLaneColumns] = {};
    store(zeros, 1 + poison);
  }

  RAPT_DEVICE bool is_finite() const {
    const Packet packet = out_ != nullptr ? *out_ : Packet{};
    bool finite = true;
#pragma unroll
    for (int i = 0; i < kLaneColumns; ++i) finite &= isfinite(packet.at(problem_.out.element, i));
    return __all_sync(kWholeWarp, finite);
  }

  // Stores cuDNN's e4m3 result, unless it has clipped or is so small that subnormals coarsen it.
  RAPT_DEVICE bool dequantize(const uint8_t* fp8) const {
    constexpr float kClipped = core::Format<core::Element::e4m3>::kLargest;
    constexpr float kLeastMagnitude = 0x1p-3F;
    const uint64_t packet = out_ != nullptr ? *reinterpret_cast<const uint64_t*>(fp8 + column_) : 0;
    float values[kLaneColumns];
    bool finite = true;
    bool large = false;
#pragma unroll
    for (int i = 0; i < kLaneColumns; ++i) {
      const float value =
          core::widen_float8(static_cast<uint8_t>(packet >> 8 * i), core::Element::e4m3);
      finite &= fabsf(value) < kClipped;
      large |= fabsf(value) >= kLeastMagnitude;
      values[i] = value / kOutGain * tensor_scale(problem_.v);
    }
    if (!__all_sync(kWholeWarp, finite) || !__any_sync(kWholeWarp, large)) return false;
    store(values, 1);
    return true;
  }

  // Attention over `keys`, 32 at a time, reading no others. Returns the LSE.
  RAPT_DEVICE float recompute(core::Range keys) const {
    float row_max = -FLT_MAX;
    float row_sum = 0;
    float o_accum[kLaneColumns] = {};
    for (int32_t first = keys.begin; first < keys.end; first += 32) {
      const int count = core::lesser(32, keys.end - first);
      const float own = lane_id() < count ? score(first + lane_id()) : -INFINITY;
      float new_max = fmaxf(row_max, own);
      for (int distance = 1; distance < 32; distance *= 2)
        new_max = fmaxf(new_max, __shfl_xor_sync(kWholeWarp, new_max, distance));
      const float rescale = expf(row_max - new_max);
      const float own_p = expf(own - new_max);
      row_max = new_max;
      row_sum *= rescale;
#pragma unroll
      for (float& value : o_accum) value *= rescale;
      for (int key = 0; key < count; ++key) {
        const float p = __shfl_sync(kWholeWarp, own_p, key);
        row_sum += p;
        add_value(o_accum, first + key, p);
      }
    }
    if (row_sum == 0) row_sum = 1, row_max = -INFINITY;  // every score was -inf
    store(o_accum, row_sum);
    return row_max + logf(row_sum);
  }

 private:
  RAPT_DEVICE float score(int32_t key) const {
    float dot = 0;
    for (int column = 0; column < problem_.qk_dim; column += kLaneColumns) {
      const Values q = load_values(problem_.q, sequence_, head_, query_, column);
      const Values k = load_values(problem_.k, sequence_, kv_head_, key, column);
#pragma unroll
      for (int i = 0; i < kLaneColumns; ++i) dot += q.at[i] * k.at[i];
    }
    return dot * static_cast<float>(problem_.scale);
  }

  RAPT_DEVICE void add_value(float (&o_accum)[kLaneColumns], int32_t key, float p) const {
    if (out_ == nullptr) return;
    const Values v = load_values(problem_.v, sequence_, kv_head_, key, column_);
#pragma unroll
    for (int i = 0; i < kLaneColumns; ++i) o_accum[i] += p * v.at[i];
  }

  RAPT_DEVICE void store(const float (&o_accum)[kLaneColumns], float row_sum) const {
    if (out_ == nullptr) return;
    Packet packet;
#pragma unroll
    for (int i = 0; i < kLaneColumns; ++i)
      packet.bits[i] = problem_.out.element == core::Element::bf16
                           ? core::round_to_bf16(o_accum[i] / row_sum)
                           : core::round_to_f16(o_accum[i] / row_sum);
    *out_ = packet;
  }

  const core::Problem& problem_;
  int32_t sequence_;
  int32_t head_;
  int32_t kv_head_;
  int32_t query_;
  int column_;
  Packet* out_;  // null in a lane past the row's end
};

__global__ void __launch_bounds__(kThreads) finish_rows(const __grid_constant__ Pass pass) {
  const core::Problem& problem = pass.problem;
  ptx::pdl_trigger_and_wait();
  // The rules keep out under 2^31 elements.
  const auto index = static_cast<int32_t>(blockIdx.x * kWarps + threadIdx.x / 32);
  const auto queries = static_cast<int32_t>(problem.queries.capacity);
  const int32_t query = index % queries;
  const int32_t head = index / queries % problem.q_heads;
  const int32_t sequence = index / queries / problem.q_heads;
  if (sequence >= problem.batch) return;

  const Row row(problem, sequence, head, query);
  const core::Sequence found = core::find_sequence(problem, sequence, {});
  const core::Range keys = found.seen_by(query);
  float lse = -INFINITY + found.poison;
  if (keys.empty()) {
    row.clear(found.poison);
  } else {
    // cuDNN may multiply values past the length by a P of 0, and 0 times NaN is NaN. Such a leak
    // always shows, since a finite value times 0 changes nothing.
    const ToldLengths told = told_lengths(problem, pass.diagonal, sequence);
    // A mean of float16's largest values may also have been rounded up to infinity.
    const bool may_be_spoilt =
        told.keys < problem.keys.capacity || problem.out.element == core::Element::f16;
    lse = pass.scratch.lse[index];
    const uint8_t* fp8 = pass.scratch.out_fp8;
    const bool sound = told.truthful && isfinite(lse) && keeps_order_of_scores(problem) &&
                       (fp8 != nullptr ? row.dequantize(fp8 + index * problem.v_dim)
                                       : !may_be_spoilt || row.is_finite());
    if (!sound) lse = row.recompute(keys);
  }
  if (problem.lse.data != nullptr && lane_id() == 0)
    static_cast<float*>(problem.lse.data)[problem.lse.offset(sequence, head, query)] = lse;
}

}  // namespace

void launch_setup(const Pass& pass, const core::Launch& launch) {
  launch_kernel<set_up>({core::ceil_div(pass.problem.batch, kThreads), kThreads}, pass, launch);
}

void launch_finish(const Pass& pass, const core::Launch& launch) {
  const int64_t rows = pass.problem.query_capacity() * pass.problem.q_heads;
  launch_kernel<finish_rows>({core::ceil_div<int64_t>(rows, kWarps), kThreads}, pass, launch);
}

}  // namespace rapt::cuda::cudnn
