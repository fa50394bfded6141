// The model under a kernel that runs on an H100, whose wrappers call these functions in place of
// the instructions. Its mbarriers and named barriers must all be the model's.
#pragma once

#include "tcgen05/device/launch.cuh"

namespace tcgen05_model {

// The card's own TMA copies; only loads have a wrapper. The kernel's mbarrier is free for that,
// since its state is in the model.
MODEL_CALL void copy_tensor(Model& model, const Operation& operation) {
  const TensorCopy& copy = operation.copy;
  const uint32_t landed = model.mbarrier_addresses[operation.mbarrier];
  asm volatile(
      "mbarrier.init.shared::cta.b64 [%2], 1;\n"
      "fence.proxy.async;\n"
      "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%2], %3;\n"
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%1], [%0, {%4, %5, %6, %7}], [%2];" ::"l"(copy.map),
      "r"(copy.shared), "r"(landed), "r"(copy.bytes), "r"(copy.at[0]), "r"(copy.at[1]),
      "r"(copy.at[2]), "r"(copy.at[3])
      : "memory");
  uint32_t done = 0;
  for (uint32_t polls = 0; done == 0 && polls < 1 << 20; ++polls)
    asm volatile(
        "{.reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], 0; selp.b32 %0, 1, 0, "
        "p;}"
        : "=r"(done)
        : "r"(landed)
        : "memory");
  if (done == 0) fail(model, "a TMA load's box does not have these bytes:", copy.bytes);
  asm volatile("mbarrier.inval.shared::cta.b64 [%0];" ::"r"(landed) : "memory");
}

// These need the whole warp.

MODEL_CALL void alloc(uint32_t result, uint32_t columns) {
  detail::run_aligned(result, [&](Model& model) { alloc(model, result, columns); });
}

MODEL_CALL void dealloc(uint32_t address, uint32_t columns) {
  detail::run_aligned(address, [&](Model& model) { dealloc(model, address, columns); });
}

MODEL_CALL void relinquish_alloc_permit() {
  detail::run({true}, [](Model& model) { relinquish_alloc_permit(model); });
}

MODEL_CALL void ld_32x32b(uint32_t address, uint32_t* __restrict__ to, int columns) {
  detail::run_aligned(address, [&](Model& model) { ld_32x32b(model, address, columns); });
  const uint32_t* __restrict__ from = loaded_words(detail::own_block().model, threadIdx.x, address);
#pragma unroll 16
  for (int i = 0; i < min(columns, 128); ++i) to[i] = from[i];
}

MODEL_CALL void st_32x32b(uint32_t address, const uint32_t* __restrict__ from, int columns) {
  uint32_t* __restrict__ to = words_to_store(detail::own_block().model, threadIdx.x, address);
#pragma unroll 16
  for (int i = 0; i < min(columns, 128); ++i) to[i] = from[i];
  detail::run_aligned(address, [&](Model& model) { st_32x32b(model, address, columns); });
}

MODEL_CALL void wait_ld() {
  detail::run({true}, [](Model& model) { wait_for(model, Stream::ld); });
}

MODEL_CALL void wait_st() {
  detail::run({true}, [](Model& model) { wait_for(model, Stream::st); });
}

MODEL_CALL void bar_sync(uint32_t id, uint32_t threads) {
  detail::run({true}, [&](Model& model) {
    named_barrier(model, id, id == 0 && threads == blockDim.x ? 0 : threads, true, false);
  });
  detail::wait_until({true}, [](Model& model) { return has_passed(model); });
}

// These take any lanes.

MODEL_CALL void mma(bool issues, Kind kind, uint32_t d, uint64_t a, bool a_in_tmem, uint64_t b,
                    uint32_t instruction, bool accumulate, uint32_t a_scales = 0,
                    uint32_t b_scales = 0) {
  detail::run_for_each(issues, [&](Model& model) {
    mma(model, detail::lane(),
        {kind, a_in_tmem, accumulate, d, a, b, instruction, a_scales, b_scales});
  });
}

MODEL_CALL void cp_32x128b_warpx4(bool issues, uint32_t address, uint64_t source) {
  detail::run_for_each(
      issues, [&](Model& model) { cp_32x128b_warpx4(model, detail::lane(), address, source); });
}

MODEL_CALL void commit(bool issues, uint32_t mbarrier) {
  detail::run_for_each(issues, [&](Model& model) { commit(model, detail::lane(), mbarrier); });
}

MODEL_CALL void fence_before_thread_sync() {
  detail::run_for_any([](Model& model) { fence_before_thread_sync(model); });
}

MODEL_CALL void fence_after_thread_sync() {
  detail::run_for_any([](Model& model) { fence_after_thread_sync(model); });
}

MODEL_CALL void fence_proxy_async() {
  detail::run_for_any([](Model& model) { fence_proxy_async(model); });
}

MODEL_CALL void fence_mbarrier_init() {
  detail::run_for_any([](Model& model) { fence_mbarrier_init(model); });
}

MODEL_CALL void mbarrier_init(uint32_t mbarrier, uint32_t arrivals) {
  detail::run_for_each(true, [&](Model& model) { mbarrier_init(model, mbarrier, arrivals); });
}

// With no arrivals it is an expect_tx.
MODEL_CALL void mbarrier_arrive(bool issues, uint32_t mbarrier, uint32_t arrivals = 1,
                                uint32_t bytes = 0) {
  const auto arrive = [&](detail::Team team) {
    if (!issues) return;
    if (team.is_warp) {
      arrivals = __reduce_add_sync(detail::kWholeWarp, arrivals);
      bytes = __reduce_add_sync(detail::kWholeWarp, bytes);
    }
    detail::run(team, [&](Model& model) { mbarrier_arrive(model, mbarrier, arrivals, bytes); });
  };
  detail::as_teams(arrive, uint64_t{mbarrier} << 1 | issues);
}

MODEL_CALL void mbarrier_wait(uint32_t mbarrier, uint32_t parity) {
  const auto passes = [&](Model& model) { return mbarrier_try_wait(model, mbarrier, parity); };
  detail::as_teams([&](detail::Team team) { detail::wait_until(team, passes); },
                   uint64_t{mbarrier} << 32 | parity);
}

MODEL_CALL void tma_load(bool issues, uint32_t to, const void* map, uint32_t mbarrier,
                         uint32_t box_bytes, int c0, int c1, int c2, int c3) {
  detail::run_for_each(issues, [&](Model& model) {
    tma_load(model, {map, to, box_bytes, {c0, c1, c2, c3}}, mbarrier);
  });
}

// Each thread's last call. A warp that is done stays to assist the others.
MODEL_CALL void finish() {
  detail::Block& block = detail::own_block();
  detail::as_teams([&](detail::Team team) {
    detail::run(team, [&](Model& model) {
      uint32_t& exited = block.exited[model.warp];
      exited |= team.is_warp ? detail::kWholeWarp : 1U << detail::lane();
      if (exited == detail::kWholeWarp) exit_warp(model);
    });
    if (team.is_warp) detail::poll(team, [&] { return detail::peek(block.model.live) == 0; });
  });
}

}  // namespace tcgen05_model
