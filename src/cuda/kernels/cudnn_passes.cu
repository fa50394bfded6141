#include <cfloat>

#include "cuda/cudnn/lengths.hpp"
#include "cuda/cudnn/passes.hpp"
#include "cuda/host/runtime.hpp"
#include "cuda/ptx/grid.cuh"

namespace rapt::cuda::cudnn {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / 32;
constexpr int kLaneColumns = 8;  // so that a warp covers the widest row

__global__ void __launch_bounds__(kThreads) write_lengths(const __grid_constant__ Pass pass) {
  ptx::await_earlier_kernels();
  const auto sequence = static_cast<int32_t>(blockIdx.x * kThreads + threadIdx.x);
  if (sequence >= pass.problem.batch) return;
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

// One row of the result, in the hands of a warp. Each lane has a packet of its columns.
class Row {
 public:
  RAPT_DEVICE Row(const core::Problem& problem, int32_t sequence, int32_t head, int32_t query)
      : problem_(problem),
        sequence_(sequence),
        kv_head_(head / problem.group()),
        q_offset_(problem.q.offset(sequence, head, query)),
        column_(lane_id() * kLaneColumns),
        out_(column_ < problem.v_dim
                 ? &packet_at(problem.out, problem.out.offset(sequence, head, query) + column_)
                 : nullptr) {}

  RAPT_DEVICE void zero() const {
    if (out_ != nullptr) *out_ = {};
  }

  RAPT_DEVICE bool is_finite() const {
    const Packet packet = out_ != nullptr ? *out_ : Packet{};
    bool finite = true;
#pragma unroll
    for (int i = 0; i < kLaneColumns; ++i) finite &= isfinite(packet.at(problem_.out.element, i));
    return __all_sync(kWholeWarp, finite);
  }

  // Attention over `keys`, 32 at a time, reading no others. Returns the LSE.
  RAPT_DEVICE float recompute(core::Range keys) const {
    float top = -FLT_MAX;
    float total = 0;
    float sums[kLaneColumns] = {};
    for (int32_t first = keys.begin; first < keys.end; first += 32) {
      const int count = core::lesser(32, keys.end - first);
      const float own = lane_id() < count ? score(first + lane_id()) : -INFINITY;
      float new_top = fmaxf(top, own);
      for (int distance = 1; distance < 32; distance *= 2)
        new_top = fmaxf(new_top, __shfl_xor_sync(kWholeWarp, new_top, distance));
      const float shrink = expf(top - new_top);
      const float own_weight = expf(own - new_top);
      top = new_top;
      total *= shrink;
#pragma unroll
      for (float& sum : sums) sum *= shrink;
      for (int key = 0; key < count; ++key) {
        const float weight = __shfl_sync(kWholeWarp, own_weight, key);
        total += weight;
        add_value(sums, first + key, weight);
      }
    }
    if (total == 0) total = 1, top = -INFINITY;  // every score was -inf
    store(sums, total);
    return top + logf(total);
  }

 private:
  RAPT_DEVICE float score(int32_t key) const {
    const int64_t k_offset = problem_.k.offset(sequence_, kv_head_, key);
    float dot = 0;
    for (int column = 0; column < problem_.qk_dim; column += kLaneColumns) {
      const Packet q = packet_at(problem_.q, q_offset_ + column);
      const Packet k = packet_at(problem_.k, k_offset + column);
#pragma unroll
      for (int i = 0; i < kLaneColumns; ++i)
        dot += q.at(problem_.q.element, i) * k.at(problem_.k.element, i);
    }
    return dot * static_cast<float>(problem_.scale);
  }

  RAPT_DEVICE void add_value(float (&sums)[kLaneColumns], int32_t key, float weight) const {
    if (out_ == nullptr) return;
    const Packet v = packet_at(problem_.v, problem_.v.offset(sequence_, kv_head_, key) + column_);
#pragma unroll
    for (int i = 0; i < kLaneColumns; ++i) sums[i] += weight * v.at(problem_.v.element, i);
  }

  RAPT_DEVICE void store(const float (&sums)[kLaneColumns], float total) const {
    if (out_ == nullptr) return;
#pragma unroll
    for (int i = 0; i < kLaneColumns; ++i)
      core::store_real(out_->bits, problem_.out.element, i, sums[i] / total);
  }

  const core::Problem& problem_;
  int32_t sequence_;
  int32_t kv_head_;
  int64_t q_offset_;
  int column_;
  Packet* out_;  // null in a lane past the row's end
};

__global__ void __launch_bounds__(kThreads) finish_rows(const __grid_constant__ Pass pass) {
  const core::Problem& problem = pass.problem;
  ptx::await_earlier_kernels();
  // The rules keep out under 2^31 elements.
  const auto index = static_cast<int32_t>(blockIdx.x * kWarps + threadIdx.x / 32);
  const auto queries = static_cast<int32_t>(problem.queries.capacity);
  const int32_t query = index % queries;
  const int32_t head = index / queries % problem.q_heads;
  const int32_t sequence = index / queries / problem.q_heads;
  if (sequence >= problem.batch) return;

  const Row row(problem, sequence, head, query);
  const core::Range keys = core::find_sequence(problem, sequence, {}).seen_by(query);
  float lse = -INFINITY;
  if (keys.empty()) {
    row.zero();
  } else {
    // cuDNN may give a weight of 0 to values past the length, where 0 times NaN is NaN. Such a
    // leak always shows, since a finite value times 0 changes nothing.
    const ToldLengths told = told_lengths(problem, pass.diagonal, sequence);
    const bool has_tail = told.keys < problem.keys.capacity;
    lse = pass.scratch.lse[index];
    if (!told.truthful || !isfinite(lse) || (has_tail && !row.is_finite()))
      lse = row.recompute(keys);
  }
  if (problem.lse.data != nullptr && lane_id() == 0)
    static_cast<float*>(problem.lse.data)[problem.lse.offset(sequence, head, query)] = lse;
}

}  // namespace

void launch_lengths(const Pass& pass, const core::Launch& launch) {
  launch_kernel<write_lengths>({core::ceil_div(pass.problem.batch, kThreads), kThreads}, pass,
                               launch);
}

void launch_finish(const Pass& pass, const core::Launch& launch) {
  const int64_t rows = pass.problem.query_capacity() * pass.problem.q_heads;
  launch_kernel<finish_rows>({core::ceil_div<int64_t>(rows, kWarps), kThreads}, pass, launch);
}

}  // namespace rapt::cuda::cudnn
