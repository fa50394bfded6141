// Finds accesses that overlap with nothing to order them, and says what is missing. It looks at
// each as it is issued, so what it finds does not depend on when operations complete.
#pragma once

#include "tcgen05/model/state.hpp"

namespace tcgen05_model {

MODEL_INLINE bool is_in_tmem(Role role) { return role <= Role::dealloc; }
MODEL_INLINE bool writes(Role role) {
  return role >= Role::store || (role >= Role::st && role <= Role::dealloc);
}

MODEL_CALL const char* name_of(Role role) {
  switch (role) {
    case Role::ld: return "a tcgen05.ld";
    case Role::a_operand: return "an mma's read of A";
    case Role::scales: return "an mma's read of scales";
    case Role::st: return "a tcgen05.st";
    case Role::result: return "an mma's result";
    case Role::cp: return "a tcgen05.cp";
    case Role::dealloc: return "a dealloc";
    case Role::load: return "a load";
    case Role::operand: return "an mma's or cp's read";
    case Role::tma_store: return "a TMA store";
    case Role::store: return "a store";
    case Role::tma_load: return "a TMA load";
    case Role::mbarrier: return "an mbarrier's init";
    case Role::inval: return "an mbarrier's inval";
  }
  return "";
}

// For two operations of one thread.
MODEL_INLINE bool is_ordered_by_issue(const Model& model, const Access& old, const Access& now) {
  if (model.settings.lenient) return true;
  if (old.role == Role::cp) return now.role != Role::cp;
  if (now.role != Role::result) return false;
  return old.role == Role::a_operand ||
         (old.role == Role::result && old.accumulator == now.accumulator);
}

MODEL_CALL const char* missing_in_tmem(const Model& model, const Access& old, const Access& now) {
  const Warp &self = model.warps[now.warp], &other = model.warps[old.warp];
  const auto stream = static_cast<Stream>(old.source / kWarps);
  if (stream == Stream::mma && old.source == now.source && is_ordered_by_issue(model, old, now))
    return nullptr;
  if (other.waited[old.source / kWarps] < old.count)
    return stream == Stream::mma  ? "a tcgen05.commit"
           : stream == Stream::ld ? "a tcgen05.wait::ld"
                                  : "a tcgen05.wait::st";
  if (stream != Stream::mma && old.warp == now.warp) return nullptr;
  if (self.seen.of[old.source] < old.count)
    return stream == Stream::mma ? "a wait for its commit"
                                 : "a tcgen05.fence::before_thread_sync, or the barrier after it";
  return model.settings.lenient || self.fenced.of[old.source] >= old.count
             ? nullptr
             : "a tcgen05.fence::after_thread_sync";
}

MODEL_INLINE const char* missing_in_shared(const Model& model, const Access& old,
                                           const Access& now) {
  const Clock& seen = model.warps[now.warp].seen;
  if (model.settings.lenient && now.role == Role::store && old.line == now.line) return nullptr;
  if (seen.of[old.source] < old.count)
    return old.role == Role::tma_load    ? "a wait on its mbarrier"
           : old.role == Role::tma_store ? "a cp.async.bulk.wait_group"
           : old.role == Role::operand   ? "a tcgen05.commit, or the wait for it"
                                         : "a barrier";
  if (old.role == Role::mbarrier && now.role != Role::inval && now.role != Role::mbarrier)
    return "an mbarrier.inval";
  const bool crosses_proxies = now.role == Role::operand || now.role == Role::tma_store ||
                               (now.role == Role::tma_load && !model.settings.lenient);
  return old.role == Role::store && crosses_proxies &&
                 seen.of[source_of(Stream::proxied, old.warp)] < old.count
             ? "a fence.proxy.async"
             : nullptr;
}

MODEL_CALL void report(Model& model, uint32_t cell, Access old, Access now, const char* missing) {
  Fault& fault = model.fault;
  if (!fault.claim()) return;
  name_warp(fault, now.warp, now.line) << ": " << name_of(now.role) << " meets ";
  name_warp(fault << name_of(old.role) << " of ", old.warp, old.line);
  if (cell < kSharedCells)
    fault << ", at shared address " << cell * kChunk;
  else
    fault << ", in column " << (cell - kSharedCells) % kColumns;
  fault << ". Missing: " << missing;
}

// Holds an access against the cell's earlier ones, and keeps those that it does not stand for.
MODEL_CALL void check_cell(Model& model, uint32_t cell, Access now) {
  if (cell >= kSharedCells ? !is_in_tmem(now.role) : cell * kChunk >= model.shared_bytes) {
    fail(model, "an access lies outside shared memory, at", cell * kChunk);
    return;
  }
  const uint32_t count = model.access_counts[cell];
  uint32_t kept = 0, a_read = 0;
  for (uint32_t slot = 0; slot < count; ++slot) {
    Access old = model.accesses[slot][cell];
    if ((old.bytes & now.bytes) != 0 && (writes(old.role) || writes(now.role))) {
      const char* missing = is_in_tmem(now.role) ? missing_in_tmem(model, old, now)
                                                 : missing_in_shared(model, old, now);
      if (missing != nullptr) return report(model, cell, old, now, missing);
    }
    const bool is_alike = old.source == now.source && old.role == now.role;
    if (is_alike && old.count == now.count) now.bytes |= old.bytes;
    if (writes(now.role) || is_alike) old.bytes &= ~now.bytes;
    if (old.bytes == 0) continue;
    if (!writes(old.role)) a_read = kept;
    model.accesses[kept++][cell] = old;
  }
  model.accesses[kept < kAccessesInCell ? kept++ : a_read][cell] = now;
  model.access_counts[cell] = static_cast<uint8_t>(kept);
}

// One chunk of the `bytes` from `first`.
MODEL_INLINE void check_range(Model& model, uint32_t first, uint32_t bytes, uint32_t chunk,
                              Access access) {
  const uint32_t cell = first / kChunk + chunk, base = cell * kChunk;
  const uint32_t from = first > base ? first - base : 0, to = first + bytes - base;
  access.bytes = static_cast<uint16_t>((to < kChunk ? 1U << to : 0) - (1U << from));
  check_cell(model, cell, access);
}

MODEL_INLINE uint32_t chunks_of_range(uint32_t first, uint32_t bytes) {
  return (first % kChunk + bytes + kChunk - 1) / kChunk;
}

}  // namespace tcgen05_model
