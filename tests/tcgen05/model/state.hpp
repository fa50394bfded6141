// All that the model knows of one thread block. It is plain data, which may lie in a GPU's memory.
#pragma once

#include <cstddef>

#include "tcgen05/model/descriptors.hpp"

namespace tcgen05_model {

inline constexpr uint32_t kWarps = 32, kMbarriers = 64, kNamedBarriers = 16;
inline constexpr uint32_t kSharedBytes = 228 * 1024;
inline constexpr uint32_t kPoison = 0xFFFFFFFF;  // NaN in every format

// When asynchronous operations complete.
enum class Mode : uint8_t { at_once, late, random };

struct Settings {
  Mode mode = Mode::at_once;
  uint32_t seed = 0;
  // Assumes what Triton does and the ISA does not promise: docs/tcgen05_model.md has the list.
  bool lenient = false;
  Facts facts;
};

// Each warp counts these apart. `proxied` is how many of its ordinary ones a proxy fence followed.
enum class Stream : uint8_t { mma, ld, st, ordinary, proxied, tma_store, count };

MODEL_INLINE uint32_t source_of(Stream stream, uint32_t warp) {
  return static_cast<uint32_t>(stream) * kWarps + warp;
}
inline constexpr uint32_t kTmemSources = 3 * kWarps;
inline constexpr uint32_t kFirstMbarrier = static_cast<uint32_t>(Stream::count) * kWarps;
inline constexpr uint32_t kSources = kFirstMbarrier + kMbarriers;

// A vector clock: how much of each warp's streams, and of each mbarrier's phases, is known to be
// done.
struct alignas(16) Clock {
  uint32_t of[kSources];
};

// Those in tensor memory come first.
enum class Role : uint8_t {
  ld,
  a_operand,
  scales,
  st,
  result,
  cp,
  dealloc,
  load,
  operand,
  tma_store,
  store,
  tma_load,
  mbarrier,
  inval
};

// One access to a cell, which is a chunk of shared memory or 32 lanes of a column.
struct alignas(16) Access {
  uint32_t count;  // it is done once a clock has this much of `source`
  uint32_t line;
  uint16_t bytes;        // a bit for each
  uint16_t accumulator;  // a result's column, N and kind
  uint16_t source;
  Role role;
  uint8_t warp;
};

inline constexpr uint32_t kSharedCells = kSharedBytes / kChunk;
inline constexpr uint32_t kCells = kSharedCells + 4 * kColumns, kAccessesInCell = 16;

struct TensorCopy {
  const void* map;
  uint32_t shared, bytes;
  int32_t at[5];
};

struct Operation {
  enum class Type : uint8_t { mma, cp, commit, st, tma_load, tma_store };
  Type type;
  uint8_t warp, mbarrier;
  uint32_t line;
  uint32_t turn;  // the mbarrier's phase that it is meant for, or a TMA store's number
  union {
    Product product;  // of a cp: `a` and `column`. Of an st: `b.rows` columns from `column`.
    TensorCopy copy;
  };
};

// Operations in flight that complete in order.
template <uint32_t Size>
struct Queue {
  uint32_t issued, completed;
  Operation slots[Size];

  [[nodiscard]] MODEL_INLINE bool empty() const { return issued == completed; }
  [[nodiscard]] MODEL_INLINE bool full() const { return issued - completed == Size; }
  MODEL_INLINE Operation& oldest() { return slots[completed % Size]; }
  MODEL_INLINE Operation& pop() { return slots[completed++ % Size]; }
  MODEL_INLINE void push(const Operation& operation) { slots[issued++ % Size] = operation; }
};

struct Warp {
  Clock seen;    // what barriers have ordered before this point
  Clock fenced;  // what of that a fence::after_thread_sync has followed
  uint32_t issued[static_cast<int>(Stream::count)];
  uint32_t waited[3];  // for the first three streams; a commit stands for the first's wait
  uint32_t mma_lane;
  uint32_t groups, grouped_stores[16];  // the TMA stores issued at each of the last commit_groups
  Queue<64> mmas;                       // with cps and commits
  Queue<16> sts, tma_stores;

  enum class Wait : uint8_t { none, mbarrier, named_barrier };
  Wait waits;
  bool reduced;  // the result of its last bar.red.or
  uint32_t waits_at, wait_line;
  uint32_t wakes;  // counts the events that it has waited for
};

struct Mbarrier {
  Clock arriving, released;
  uint32_t waiters[kWarps];     // each warp's ordinary count when it last passed, in this phase
  uint32_t phase, first_phase;  // they count on over an inval
  uint32_t loaded_phase;        // `phase` once its last TMA load has landed
  uint32_t blocked;             // a bit for each warp that waits for this phase to end
  uint32_t expected, pending;
  int32_t bytes;
  uint32_t maker, made_at;  // the warp of its init, and that warp's ordinary count
  bool valid, fenced;       // the second by a fence.mbarrier_init
};

struct NamedBarrier {
  Clock arriving;
  uint32_t arrived, blocked;  // a bit for each warp
  uint32_t threads;           // 0 for all that have not exited
  bool any;
};

// Work that a GPU's threads can share. It has `items` independent items.
struct Job {
  enum class Type : uint8_t {
    check_range,
    check_operand,
    check_columns,
    unpack,
    multiply,
    copy_scales,
    land_st,
    poison
  };
  Type type;
  uint32_t items = 0;
  uint32_t first = 0, count = 0;  // bytes of shared memory or of an operand's row, or columns
  uint32_t quarter = 0;           // the first group of 32 lanes
  Access access = {};
  const Operand* operand = nullptr;
  const Product* product = nullptr;
};

// The part of the model that starts as zeros.
struct Control {
  Fault fault;
  uint32_t live;  // a bit for each warp that has not exited. The host reads these two together.
  Settings settings;
  uint8_t* shared;  // at shared address 0
  uint32_t shared_bytes;
  uint64_t random;
  uint32_t eagerness;

  uint32_t warp, line;  // of the instruction in hand
  Operation issuing;    // here, since jobs point to it
  uint32_t idle;        // warps that have failed a wait, and have not been woken
  uint32_t busy;        // warps that may have operations in flight
  uint32_t events;      // counts what may end a wait

  uint32_t allocations[kColumns / 32];  // the size of the one that starts here
  uint32_t allocated, last_allocation;  // a bit for each 32 columns; a size
  bool relinquished;

  uint32_t mbarrier_count, mbarrier_addresses[kMbarriers];
  uint32_t tma_load_count;
  Operation tma_loads[256];
  Warp warps[kWarps];
  Mbarrier mbarriers[kMbarriers];
  NamedBarrier named_barriers[kNamedBarriers];
  uint8_t access_counts[kCells];
};

struct Model : Control {
  alignas(16) uint32_t tmem[kLanes][kColumns];
  // What an st will write. The slack keeps a bad address harmless until it is refused.
  uint32_t staged[kLanes][kColumns + 128];
  alignas(16) float a[kLanes * kStepBytes], b[kStepBytes * kMostN];  // by row and k; by k and row
  double scales[kLanes + kMostN];
  Access accesses[kAccessesInCell][kCells];

  MODEL_INLINE Warp& self() { return warps[warp]; }
  [[nodiscard]] MODEL_INLINE bool failed() const { return fault.raised != 0; }
};

// Each device defines these two. The first runs all items of a job, unless there is a fault.
MODEL_CALL void share(Model& model, const Job& job);
#ifdef __CUDACC__
MODEL_CALL
#endif
void copy_tensor(Model& model, const Operation& operation);

MODEL_CALL Fault& name_warp(Fault& fault, uint32_t warp, uint32_t line) {
  fault << "warp " << warp;
  return line != 0 ? fault << " at line " << line : fault;
}

// Raises a fault of the instruction in hand, and returns false.
MODEL_CALL bool fail(Model& model, const char* what) {
  if (model.fault.claim()) name_warp(model.fault, model.warp, model.line) << ": " << what;
  return false;
}

MODEL_CALL bool fail(Model& model, const char* what, uint32_t number) {
  if (model.fault.claim())
    name_warp(model.fault, model.warp, model.line) << ": " << what << " " << number;
  return false;
}

MODEL_INLINE uint32_t draw(Model& model, uint32_t below) {
  model.random = model.random * 6364136223846793005U + 1442695040888963407U;
  return static_cast<uint32_t>(model.random >> 33) % below;
}

}  // namespace tcgen05_model
