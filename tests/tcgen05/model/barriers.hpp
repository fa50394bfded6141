// mbarriers, named barriers and fences: all that carries order from one warp to another.
#pragma once

#include "tcgen05/model/jobs.hpp"

namespace tcgen05_model {

MODEL_CALL void join(Clock& __restrict__ into, const Clock& __restrict__ from,
                     uint32_t sources = kSources) {
  constexpr uint32_t kBatch = 32;  // loaded at once, since a GPU thread waits long for each load
  for (uint32_t first = 0; first < sources; first += kBatch) {
    uint32_t most[kBatch];
    for (uint32_t i = 0; i < kBatch; ++i)
      most[i] = into.of[first + i] > from.of[first + i] ? into.of[first + i] : from.of[first + i];
    for (uint32_t i = 0; i < kBatch; ++i) into.of[first + i] = most[i];
  }
}

MODEL_INLINE uint32_t& own_count(Model& model, Stream stream) {
  return model.self().seen.of[source_of(stream, model.warp)];
}

MODEL_CALL void release(Model& model, Clock& into) {
  join(into, model.self().seen);
  ++own_count(model, Stream::ordinary);
}

MODEL_CALL void wake(Model& model, uint32_t warps) {
  ++model.events;
  model.idle &= ~warps;
  for (uint32_t warp = 0; warps != 0; ++warp, warps >>= 1)
    if (warps % 2 != 0) ++model.warps[warp].wakes;
}

MODEL_INLINE Access access_of(const Model& model, Role role, uint32_t source, uint32_t count) {
  return {count,
          model.line,
          0xFFFF,
          0,
          static_cast<uint16_t>(source),
          role,
          static_cast<uint8_t>(model.warp)};
}

MODEL_CALL void check_shared(Model& model, uint32_t address, uint32_t bytes, Access access) {
  if (address > model.shared_bytes || bytes > model.shared_bytes - address)
    fail(model, "an access lies outside shared memory, at", address);
  else if (const uint32_t chunks = chunks_of_range(address, bytes); chunks == 1)
    check_range(model, address, bytes, 0, access);
  else
    share(model, {Job::Type::check_range, chunks, address, bytes, 0, access});
}

// An ordinary access to shared memory.
MODEL_INLINE void touch_shared(Model& model, Role role, uint32_t address, uint32_t bytes) {
  const uint32_t source = source_of(Stream::ordinary, model.warp);
  check_shared(model, address, bytes, access_of(model, role, source, model.self().seen.of[source]));
}

MODEL_CALL void fence_proxy_async(Model& model) {
  Clock& seen = model.self().seen;
  for (uint32_t warp = 0; warp < kWarps; ++warp)
    seen.of[source_of(Stream::proxied, warp)] = seen.of[source_of(Stream::ordinary, warp)];
  ++own_count(model, Stream::ordinary);
}

MODEL_CALL void fence_before_thread_sync(Model& model) {
  own_count(model, Stream::ld) = model.self().waited[static_cast<int>(Stream::ld)];
  own_count(model, Stream::st) = model.self().waited[static_cast<int>(Stream::st)];
}

MODEL_CALL void fence_after_thread_sync(Model& model) {
  join(model.self().fenced, model.self().seen, kTmemSources);
}

// mbarrier_count if there is none.
MODEL_INLINE uint32_t index_of_mbarrier(const Model& model, uint32_t address) {
  uint32_t index = 0;
  while (index < model.mbarrier_count && model.mbarrier_addresses[index] != address) ++index;
  return index;
}

MODEL_CALL void mbarrier_init(Model& model, uint32_t address, uint32_t arrivals) {
  const uint32_t index = index_of_mbarrier(model, address);
  if (index == kMbarriers || address % 8 != 0 || arrivals == 0 || arrivals >= 1 << 20) {
    fail(model, "one mbarrier too many, or a bad address or count, at", address);
    return;
  }
  touch_shared(model, Role::mbarrier, address, 8);
  if (index == model.mbarrier_count) model.mbarrier_addresses[model.mbarrier_count++] = address;
  Mbarrier& barrier = model.mbarriers[index];
  memset(barrier.waiters, 0, sizeof barrier.waiters);
  barrier.first_phase = barrier.phase;
  barrier.expected = barrier.pending = arrivals;
  barrier.bytes = 0;
  barrier.maker = model.warp;
  barrier.made_at = own_count(model, Stream::ordinary);
  barrier.valid = true;
  barrier.fenced = false;
}

MODEL_CALL void fence_mbarrier_init(Model& model) {
  for (uint32_t index = 0; index < model.mbarrier_count; ++index) {
    Mbarrier& barrier = model.mbarriers[index];
    barrier.fenced |=
        barrier.maker == model.warp && barrier.made_at == own_count(model, Stream::ordinary);
  }
}

MODEL_INLINE bool follows_init(Model& model, const Mbarrier& barrier, Stream stream) {
  return model.self().seen.of[source_of(stream, barrier.maker)] >= barrier.made_at;
}

// The functions that give an mbarrier's index give kMbarriers after a fault.
MODEL_CALL uint32_t find_mbarrier(Model& model, uint32_t address) {
  const uint32_t index = index_of_mbarrier(model, address);
  if (index < model.mbarrier_count) {
    const Mbarrier& barrier = model.mbarriers[index];
    if (barrier.valid && follows_init(model, barrier, Stream::ordinary)) return index;
  }
  fail(model, "no barrier orders an init before this use of the mbarrier at", address);
  return kMbarriers;
}

MODEL_CALL void mbarrier_inval(Model& model, uint32_t address) {
  const uint32_t index = find_mbarrier(model, address);
  if (index == kMbarriers) return;
  touch_shared(model, Role::inval, address, 8);
  model.mbarriers[index].valid = false;
}

// What any arrival starts with, also one that lands later: the ISA asks that some wait has seen
// each phase end before anything arrives in the next.
MODEL_CALL uint32_t aim_at_mbarrier(Model& model, uint32_t address) {
  const uint32_t index = find_mbarrier(model, address);
  if (index == kMbarriers) return index;
  Mbarrier& barrier = model.mbarriers[index];
  if (barrier.phase != barrier.first_phase &&
      model.self().seen.of[kFirstMbarrier + index] < barrier.phase) {
    fail(model, "no wait orders this after the last phase of the mbarrier at", address);
    return kMbarriers;
  }
  release(model, barrier.arriving);
  return index;
}

MODEL_CALL void count_on_mbarrier(Model& model, uint32_t index, uint32_t arrivals, int32_t bytes) {
  Mbarrier& barrier = model.mbarriers[index];
  const uint32_t address = model.mbarrier_addresses[index];
  barrier.bytes += bytes;
  if (arrivals > barrier.pending || barrier.bytes >= 1 << 20 || barrier.bytes <= -(1 << 20)) {
    fail(model, "too many arrivals or bytes on the mbarrier at", address);
    return;
  }
  barrier.pending -= arrivals;
  if (barrier.pending != 0 || barrier.bytes != 0) return;
  uint32_t lapped = kWarps;
  for (uint32_t warp = 0; warp < kWarps; ++warp)
    if (barrier.waiters[warp] > barrier.arriving.of[source_of(Stream::ordinary, warp)])
      lapped = warp;
  if (lapped != kWarps && model.fault.claim())
    model.fault << "warp " << lapped << " can miss a phase of the mbarrier at " << address
                << ": nothing orders its wait before the end of the next";
  memset(barrier.waiters, 0, sizeof barrier.waiters);
  barrier.arriving.of[kFirstMbarrier + index] = ++barrier.phase;
  join(barrier.released, barrier.arriving);
  barrier.pending = barrier.expected;
  wake(model, barrier.blocked);
  barrier.blocked = 0;
}

// With no arrivals it is an expect_tx.
MODEL_CALL void mbarrier_arrive(Model& model, uint32_t address, uint32_t arrivals, uint32_t bytes) {
  if (const uint32_t index = aim_at_mbarrier(model, address); index != kMbarriers)
    count_on_mbarrier(model, index, arrivals, static_cast<int32_t>(bytes));
}

MODEL_INLINE void note_wait(Model& model, Warp::Wait on, uint32_t at) {
  Warp& self = model.self();
  self.waits = on;
  self.waits_at = at;
  self.wait_line = model.line;
  model.idle |= 1U << model.warp;
}

MODEL_CALL bool mbarrier_try_wait(Model& model, uint32_t address, uint32_t parity) {
  const uint32_t index = find_mbarrier(model, address);
  if (index == kMbarriers) return false;
  if (parity > 1) return fail(model, "a parity must be 0 or 1, not", parity);
  Mbarrier& barrier = model.mbarriers[index];
  if ((barrier.phase - barrier.first_phase) % 2 == parity) {
    barrier.blocked |= 1U << model.warp;
    note_wait(model, Warp::Wait::mbarrier, address);
    return false;
  }
  if (barrier.phase != barrier.first_phase) join(model.self().seen, barrier.released);
  barrier.waiters[model.warp] = own_count(model, Stream::ordinary);
  model.self().waits = Warp::Wait::none;
  model.idle &= ~(1U << model.warp);
  return true;
}

MODEL_INLINE uint32_t count_bits(uint32_t word) {
  uint32_t count = 0;
  for (; word != 0; word &= word - 1) ++count;
  return count;
}

MODEL_CALL void open_if_complete(Model& model, NamedBarrier& barrier) {
  const bool complete = barrier.threads != 0 ? 32 * count_bits(barrier.arrived) == barrier.threads
                                             : (model.live & ~barrier.arrived) == 0;
  if (!complete || barrier.arrived == 0) return;
  for (uint32_t warp = 0; warp < kWarps; ++warp) {
    if (field(barrier.blocked, warp, 1) == 0) continue;
    join(model.warps[warp].seen, barrier.arriving);
    model.warps[warp].reduced = barrier.any;
    model.warps[warp].waits = Warp::Wait::none;
  }
  wake(model, barrier.blocked);
  barrier = {};
}

// With 0 threads it is for the whole block. After one that blocks, wait for has_passed.
MODEL_CALL void named_barrier(Model& model, uint32_t id, uint32_t threads, bool blocks, bool vote) {
  NamedBarrier& barrier = model.named_barriers[id % kNamedBarriers];
  const uint32_t bit = 1U << model.warp;
  if (id >= kNamedBarriers || threads % 32 != 0 || (barrier.arrived & bit) != 0 ||
      (barrier.arrived != 0 && barrier.threads != threads)) {
    fail(model, "a bad thread count, or a second arrival, at named barrier", id);
    return;
  }
  release(model, barrier.arriving);
  barrier.threads = threads;
  barrier.arrived |= bit;
  barrier.any |= vote;
  if (blocks) {
    barrier.blocked |= bit;
    note_wait(model, Warp::Wait::named_barrier, id);
  }
  open_if_complete(model, barrier);
}

MODEL_INLINE bool has_passed(Model& model) {
  return model.self().waits != Warp::Wait::named_barrier;
}

}  // namespace tcgen05_model
