// The warp that issues all of the SM100 prefill's matmuls. The halves take turns, and a turn is a
// half's PV for one key tile and its QK for the next, which may be the next work tile's first.
#pragma once

#include "cuda/sm100/prefill/shared_storage.cuh"

namespace rapt::cuda::sm100 {

template <class Config>
class Matmuls {
 public:
  RAPT_DEVICE Matmuls(const Arguments& arguments, SharedStorage<Config>& shared)
      : arguments_(arguments), shared_(shared), memory_(warp_uniform(shared.tensor_memory)) {}

  RAPT_DEVICE void run() {
    Step owed;  // its QKs have been issued, and its PVs have not
    shared_.for_each_work_slot([&](const WorkSlot& slot) {
      // A slot with no keys still takes one step, since the epilogue may be waiting for a PV.
      const int halves = warp_uniform(slot.halves);
      const int steps = warp_uniform(halves == 0 ? 1 : slot.work.key_tiles.size());
#pragma unroll 1
      for (int index = 0; index < steps; ++index) {
        const Step step{halves, index == 0, index == steps - 1};
#pragma unroll 1
        for (int half = 0; half < kHalves; ++half) take_turn(half, owed, step);
        owed = step;
      }
    });
  }

 private:
  using Descriptor = tcgen05::SharedDescriptor;
  using enum ScalesOf;
  static constexpr bool kScaled = Config::kScaled;
  static constexpr int kStepKeys = tcgen05::kStepBytes / Config::kElementBytes;

  // One key tile of a work tile.
  struct Step {
    int halves = 0;
    bool first = false;
    bool last = false;
  };

  RAPT_DEVICE void take_turn(int half, Step owed, Step step) {
    if constexpr (kScaled) {
      // The other half's latest scores must have left the columns that this one's scales borrow.
      // Its matmuls have then ended too, and no longer read scales where this one's QK writes.
      // An idle half waits too, since some wait must see each phase of a barrier.
      shared_.handovers[1 - half].scores_read.wait(steps_[1 - half] ^ 1);
    }
    if (half >= max(owed.halves, step.halves)) return;
    if (half < owed.halves) {
      multiply_values(half, owed);
    } else if constexpr (kScaled) {
      tcgen05::fence_after_sync();
    }
    if (half < step.halves) {
      multiply_keys(half, step);
    } else if constexpr (kScaled) {
      // No scores follow this PV, so only this tells that it has read its scales.
      shared_.handovers[half].o_full.wait(work_tiles_[half] ^ 1);
    }
  }

  // QK may follow PV at once, although it overwrites P: an mma reads its A from tensor memory
  // before a later one writes.
  RAPT_DEVICE void multiply_keys(int half, Step step) {
    constexpr int kMostSteps = kMostQkDim * Config::kElementBytes / tcgen05::kStepBytes;
    constexpr int kBoxSteps = Config::kQkSpan / tcgen05::kStepBytes;
    if (step.first) shared_.queries.wait({static_cast<uint32_t>(half), work_tiles_[half]});
    if (half == 0) shared_.keys.wait(keys_at_);
    if constexpr (kScaled) {
#pragma unroll
      for (int tile = 0; tile < kQkScaleTiles; ++tile) {
        if (tile > 0 && tile * tcgen05::kScaleTileSteps >= arguments_.qk_steps) break;
        copy_scales(scales(half, q, tile), shared_.scales.q[half][tile]);
        copy_scales(scales(half, k, tile), shared_.scales.k[keys_at_.stage][tile]);
      }
    }
    const auto describe = [&](const Stages& stages, uint32_t stage) {
      return Descriptor::k_major(shared_.tile(stages, stage, Config::kQkBoxBytes), Config::kQkSpan);
    };
    const Descriptor queries = describe(arguments_.queries, half);
    const Descriptor keys = describe(arguments_.keys, keys_at_.stage);
#pragma unroll
    for (int i = 0; i < kMostSteps; ++i) {
      if (i > 0 && i >= arguments_.qk_steps) break;
      const int byte = i / kBoxSteps * Config::kQkBoxBytes + i % kBoxSteps * tcgen05::kStepBytes;
      multiply<q, k>(half, i, memory_ + scores_column(half), queries.at(byte), keys.at(byte),
                     arguments_.qk_instruction, i > 0);
    }
    tcgen05::commit(shared_.handovers[half].scores_full);
    steps_.flip(half);
    if (step.last) tcgen05::commit(shared_.queries.empty[half]);
    if (half == step.halves - 1) {
      tcgen05::commit(shared_.keys.empty[keys_at_.stage]);
      keys_at_.advance(arguments_.keys.count);
    }
  }

  RAPT_DEVICE void multiply_values(int half, Step step) {
    Handover& handover = shared_.handovers[half];
    const Descriptor values =
        Descriptor::mn_major(shared_.tile(arguments_.values, values_at_.stage, Config::kVBoxBytes),
                             Config::kVSpan, kScaled ? 0 : Config::kVBoxBytes);
    if (step.first) handover.o_read.wait(work_tiles_[half] ^ 1);
    if (half == 0) shared_.values.wait(values_at_);
    handover.early_p_full.wait(steps_[half] ^ 1);
    tcgen05::fence_after_sync();
    if constexpr (kScaled) {
      copy_scales(scales(half, p), shared_.scales.p[half]);
      copy_scales(scales(half, v), shared_.scales.v[values_at_.stage]);
    }
#pragma unroll
    for (int i = 0; i < kKeys / kStepKeys; ++i) {
      if (i * kStepKeys == kEarlyKeys) {
        handover.p_full.wait(steps_[half] ^ 1);
        tcgen05::fence_after_sync();
      }
      multiply<p, v>(half, i, memory_ + o_column(half),
                     memory_ + scores_column(half) + i * tcgen05::kStepColumns,
                     values.at(i * kStepKeys * Config::kVSpan), arguments_.pv_instruction,
                     i > 0 || !step.first);
    }
    if (half == step.halves - 1) {
      tcgen05::commit(shared_.values.empty[values_at_.stage]);
      values_at_.advance(arguments_.values.count);
    }
    if (step.last) {
      tcgen05::commit(handover.o_full);
      work_tiles_.flip(half);
    }
  }

  // Step i of a product.
  template <ScalesOf A, ScalesOf B, class Operand>
  RAPT_DEVICE void multiply(int half, int i, uint32_t d, Operand a, uint64_t b,
                            uint32_t instruction, bool adds) const {
    if constexpr (kScaled) {
      const int tile = i / tcgen05::kScaleTileSteps;
      tcgen05::mma(d, a, b, tcgen05::with_scale_byte(instruction, i % tcgen05::kScaleTileSteps),
                   adds, scales(half, A, tile), scales(half, B, tile));
    } else {
      tcgen05::mma(d, a, b, instruction, adds);
    }
  }

  RAPT_DEVICE uint32_t scales(int half, ScalesOf operand, int tile = 0) const {
    return memory_ + scales_column(half, operand) + tile * tcgen05::kScaleTileColumns;
  }

  static RAPT_DEVICE void copy_scales(uint32_t to, const ScaleTile& from) {
    tcgen05::copy_scales(to, Descriptor::scale_tile(ptx::shared_address(&from)).at(0));
  }

  const Arguments& arguments_;
  SharedStorage<Config>& shared_;
  const uint32_t memory_;
  Cursor keys_at_;
  Cursor values_at_;
  HalfBits steps_;       // the parity of how many QKs have been issued
  HalfBits work_tiles_;  // and of how many last PVs
};

}  // namespace rapt::cuda::sm100
