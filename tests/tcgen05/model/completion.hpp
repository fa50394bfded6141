// When operations in flight take effect. An operation reads and writes only as it completes.
#pragma once

#include "tcgen05/model/barriers.hpp"

namespace tcgen05_model {

MODEL_CALL void signal(Model& model, const Operation& operation, uint32_t arrivals, int32_t bytes) {
  const Mbarrier& barrier = model.mbarriers[operation.mbarrier];
  if (barrier.valid && barrier.phase == operation.turn)
    count_on_mbarrier(model, operation.mbarrier, arrivals, bytes);
  else
    fail(model, "this outlasts the phase that it was issued in, of the mbarrier at",
         model.mbarrier_addresses[operation.mbarrier]);
}

MODEL_CALL void complete(Model& model, const Operation& operation) {
  if (model.failed()) return;
  const uint32_t warp = model.warp, line = model.line;
  model.warp = operation.warp;
  model.line = operation.line;
  const Product& product = operation.product;
  switch (operation.type) {
    case Operation::Type::mma: {
      const uint32_t scales = product.kind == Kind::mxf8f6f4 ? kLanes + product.b.rows : 0;
      const uint32_t chunks = product.a.chunks() + product.b.chunks();
      share(model, {.type = Job::Type::unpack, .items = chunks + scales, .product = &product});
      share(model, {.type = Job::Type::multiply,
                    .items = kLanes * product.b.rows / kRun,
                    .product = &product});
      break;
    }
    case Operation::Type::cp:
      share(model, {Job::Type::copy_scales, kLanes, product.column, kChunk, 0, {}, &product.a});
      break;
    case Operation::Type::st:
      share(model, {Job::Type::land_st, 32 * ((product.b.rows + kRun - 1) / kRun), product.column,
                    product.b.rows, operation.warp % 4U});
      break;
    case Operation::Type::commit: signal(model, operation, 1, 0); break;
    case Operation::Type::tma_load:
      copy_tensor(model, operation);
      signal(model, operation, 0, -static_cast<int32_t>(operation.copy.bytes));
      break;
    case Operation::Type::tma_store: copy_tensor(model, operation); break;
  }
  model.warp = warp;
  model.line = line;
}

template <uint32_t Size>
MODEL_INLINE void launch(Model& model, Queue<Size>& queue, const Operation& operation) {
  if (model.settings.mode == Mode::at_once) return complete(model, operation);
  if (queue.full()) complete(model, queue.pop());
  queue.push(operation);
  model.busy |= 1U << model.warp;
}

// TMA loads complete in any order.
MODEL_CALL void complete_tma_load(Model& model, uint32_t index) {
  complete(model, model.tma_loads[index]);
  model.tma_loads[index] = model.tma_loads[--model.tma_load_count];
}

MODEL_INLINE void launch_tma_load(Model& model, const Operation& operation) {
  if (model.settings.mode == Mode::at_once) return complete(model, operation);
  if (model.tma_load_count == sizeof model.tma_loads / sizeof operation)
    complete_tma_load(model, 0);
  model.tma_loads[model.tma_load_count++] = operation;
}

// In the random mode, perhaps completes one operation. Call it between instructions.
MODEL_CALL void let_time_pass(Model& model) {
  if (model.settings.mode != Mode::random || draw(model, 16) >= model.eagerness) return;
  if (model.tma_load_count > 0 && draw(model, 3) == 0)
    return complete_tma_load(model, draw(model, model.tma_load_count));
  if (model.busy == 0) return;
  uint32_t index = draw(model, kWarps);
  while (field(model.busy, index, 1) == 0) index = (index + 1) % kWarps;
  Warp& warp = model.warps[index];
  if (!warp.sts.empty())
    complete(model, warp.sts.pop());
  else if (!warp.mmas.empty())
    complete(model, warp.mmas.pop());
  else if (!warp.tma_stores.empty())
    complete(model, warp.tma_stores.pop());
  else
    model.busy &= ~(1U << index);
}

// Completes the operations of a warp up to its first commit, if that is to one of `mbarriers`, or
// a later one is.
MODEL_CALL bool complete_to_commit(Model& model, Queue<64>& queue, uint64_t mbarriers) {
  bool is_wanted = false;
  for (uint32_t at = queue.completed; at != queue.issued && !is_wanted; ++at) {
    const Operation& operation = queue.slots[at % 64];
    is_wanted =
        operation.type == Operation::Type::commit && field(mbarriers, operation.mbarrier, 1) != 0;
  }
  if (!is_wanted) return false;
  while (queue.oldest().type != Operation::Type::commit) complete(model, queue.pop());
  complete(model, queue.pop());
  return true;
}

MODEL_CALL bool signal_one_of(Model& model, uint64_t mbarriers) {
  const uint32_t choices = kWarps + model.tma_load_count, first = draw(model, choices);
  for (uint32_t step = 0; step < choices; ++step) {
    const uint32_t choice = (first + step) % choices;
    if (choice < kWarps) {
      if (field(model.busy, choice, 1) != 0 &&
          complete_to_commit(model, model.warps[choice].mmas, mbarriers))
        return true;
    } else if (field(mbarriers, model.tma_loads[choice - kWarps].mbarrier, 1) != 0) {
      complete_tma_load(model, choice - kWarps);
      return true;
    }
  }
  return false;
}

// For when no warp can go on: completes as little as ends some wait. False if nothing can.
MODEL_CALL bool end_a_wait(Model& model) {
  uint64_t awaited = 0;
  for (uint32_t index = 0; index < kWarps && model.live >> index != 0; ++index) {
    const Warp& warp = model.warps[index];
    if (warp.waits == Warp::Wait::mbarrier)
      awaited |= uint64_t{1} << index_of_mbarrier(model, warp.waits_at);
  }
  // The lanes of a warp may wait at several, of which it notes one.
  for (const uint32_t events = model.events; model.events == events && !model.failed();)
    if (!signal_one_of(model, awaited) && !signal_one_of(model, ~uint64_t{0})) return false;
  return true;
}

MODEL_CALL void report_deadlock(Model& model) {
  Fault& fault = model.fault;
  if (!fault.claim()) return;
  fault << "deadlock";
  const Warp* last = nullptr;
  for (uint32_t index = 0; index < kWarps; ++index) {
    const Warp& warp = model.warps[index];
    if (field(model.live, index, 1) == 0 || warp.waits == Warp::Wait::none) continue;
    if (last != nullptr && last->waits == warp.waits && last->waits_at == warp.waits_at) {
      fault << ", as does " << index;
      continue;
    }
    name_warp(fault << "; ", index, warp.wait_line);
    fault << (warp.waits == Warp::Wait::mbarrier ? " waits on the mbarrier at "
                                                 : " waits at named barrier ")
          << warp.waits_at;
    last = &warp;
  }
}

}  // namespace tcgen05_model
