// Hopper's mbarriers and named barriers, and the TMA loads that complete on an mbarrier.
#pragma once

#include <cuda.h>

#include "cuda/ptx/copy.cuh"

namespace rapt::cuda::ptx {

// An mbarrier. Lives in shared memory.
class Barrier {
 public:
  RAPT_DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals));
  }

  RAPT_DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  // arrive_expecting, in place of `arrivals` threads.
  RAPT_DEVICE void arrive_expecting(int bytes, int arrivals) {
    asm volatile(
        "mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%0], %1;\n"
        "mbarrier.arrive.shared::cta.b64 _, [%0], %2;" ::"r"(address()),
        "r"(bytes), "r"(arrivals)
        : "memory");
  }

  // Writes `value` to the counterpart of `word` in CTA `rank`, where this barrier expects 4 bytes.
  RAPT_DEVICE void send_to_cta(uint32_t rank, uint32_t& word, uint32_t value) {
    asm volatile(
        "{.reg .b32 to, landed; mapa.shared::cluster.u32 to, %0, %3;\n"
        "mapa.shared::cluster.u32 landed, %2, %3;\n"
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [to], %1, [landed];}" ::"r"(
            shared_address(&word)),
        "r"(value), "r"(address()), "r"(rank)
        : "memory");
  }

  RAPT_DEVICE void arrive_if(bool wanted) {
    asm volatile(
        "{.reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0];}" ::"r"(
            address()),
        "r"(int{wanted})
        : "memory");
  }

  // On this barrier's counterpart in CTA `rank` of the cluster.
  RAPT_DEVICE void arrive_in_cta(uint32_t rank, bool wanted) {
    asm volatile(
        "{.reg .pred p; .reg .b32 remote; setp.ne.b32 p, %2, 0;\n"
        "mapa.shared::cluster.u32 remote, %0, %1;\n"
        "@p mbarrier.arrive.shared::cluster.b64 _, [remote];}" ::"r"(address()),
        "r"(rank), "r"(int{wanted})
        : "memory");
  }

  // Whether wait() would return at once.
  RAPT_DEVICE bool has_completed(uint32_t parity) {
    int completed;
    asm volatile(
        "{.reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2;\n"
        "selp.b32 %0, 1, 0, p;}"
        : "=r"(completed)
        : "r"(address()), "r"(parity)
        : "memory");
    return completed != 0;
  }

  // Arrives once this thread's cp.async copies so far have landed.
  RAPT_DEVICE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address())
                 : "memory");
  }

  RAPT_DEVICE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }

  RAPT_DEVICE void wait(uint32_t parity) {
    asm volatile(
        "{.reg .pred done;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra again;}" ::"r"(address()),
        "r"(parity)
        : "memory");
  }

  RAPT_DEVICE uint32_t address() const { return shared_address(&state_); }

 private:
  uint64_t state_;
};

// Makes this thread's writes to shared memory visible to TMA and wgmma.
RAPT_DEVICE void fence_proxy_async() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Makes barriers that this thread has initialised ready for the rest of the cluster.
RAPT_DEVICE void fence_barrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

RAPT_DEVICE void named_sync(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// The same, and whether any of the threads says `own`.
RAPT_DEVICE bool named_sync_or(int id, int threads, bool own) {
  uint32_t any;
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %3, 0; bar.red.or.pred p, %1, %2, p; selp.b32 %0, 1, 0, p;}"
      : "=r"(any)
      : "r"(id), "r"(threads), "r"(int{own})
      : "memory");
  return any != 0;
}

RAPT_DEVICE void named_arrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

RAPT_DEVICE void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

RAPT_DEVICE void load_box(uint32_t to, const CUtensorMap& map, Barrier& landed, int column,
                          int head, int token, int outer) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5, %6}], [%2];" ::"r"(to),
      "l"(&map), "r"(landed.address()), "r"(column), "r"(head), "r"(token), "r"(outer)
      : "memory");
}

// An L2 policy for data that is read once, or else the usual one.
RAPT_DEVICE uint64_t l2_policy(bool evicts_first) {
  uint64_t first, usual;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(usual));
  return evicts_first ? first : usual;
}

// load_box under an L2 policy. With `for_pair` it writes to the same place in both CTAs of a
// cluster of two, and completes on both their barriers.
RAPT_DEVICE void load_box(uint32_t to, const CUtensorMap& map, Barrier& landed, int column,
                          int head, int token, int outer, uint64_t policy, bool for_pair) {
#define RAPT_LOAD_BOX(qualifier, operands)                                                    \
  asm volatile(                                                                               \
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes" qualifier \
      ".L2::cache_hint [%0], [%1, {%3, %4, %5, %6}], [%2], " operands ";" ::"r"(to),          \
      "l"(&map), "r"(landed.address()), "r"(column), "r"(head), "r"(token), "r"(outer),       \
      "l"(policy), "h"(uint16_t{3})                                                           \
      : "memory")
  if (for_pair)
    RAPT_LOAD_BOX(".multicast::cluster", "%8, %7");
  else
    RAPT_LOAD_BOX("", "%7");
#undef RAPT_LOAD_BOX
}

}  // namespace rapt::cuda::ptx
