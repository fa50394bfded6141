// A software model of tcgen05 for one thread block: docs/tcgen05_model.md says what it checks.
// Each function is one instruction, of the warp and line that the caller has set in the model.
#pragma once

#include <cstdlib>
#include <stdexcept>
#include <string>

#include "tcgen05/model/completion.hpp"

namespace tcgen05_model {

inline Settings settings_from_environment() {
  const char *mode = std::getenv("RAPT_MODEL_MODE"), *seed = std::getenv("RAPT_MODEL_SEED");
  Settings settings;
  const std::string name = mode != nullptr ? mode : "random";
  if (name != "at_once" && name != "late" && name != "random")
    throw std::invalid_argument("RAPT_MODEL_MODE is " + name +
                                "; it needs at_once, late or random");
  settings.mode = name == "late" ? Mode::late : name == "random" ? Mode::random : Mode::at_once;
  if (seed != nullptr) settings.seed = std::strtoul(seed, nullptr, 10);
  return settings;
}

// The model's Control must be zeros.
MODEL_CALL void start(Model& model, const Settings& settings, uint32_t block, uint32_t warps) {
  model.settings = settings;
  model.random = (uint64_t{settings.seed} << 32 | block) * 0x9E3779B97F4A7C15;
  model.eagerness = 1U << draw(model, 5);
  model.live = ~0U >> (kWarps - warps);
  for (uint32_t warp = 0; warp < warps; ++warp)
    model.warps[warp].seen.of[source_of(Stream::ordinary, warp)] = 1;
}

// A bit for each 32 columns that the range touches.
MODEL_INLINE uint32_t groups_of(uint32_t column, uint32_t count) {
  return (2U << (column + count - 1) / 32) - (1U << column / 32);
}

MODEL_CALL bool is_allocated(Model& model, uint32_t address, uint32_t count, uint32_t lane,
                             uint32_t alignment) {
  const uint32_t column = field(address, 0, 16);
  if (address >> 16 != lane) return fail(model, "this tensor-memory address must name lane", lane);
  if (column % alignment != 0) return fail(model, "this column must be a multiple of", alignment);
  if (column + count > kColumns || (groups_of(column, count) & ~model.allocated) != 0)
    return fail(model, "not all of its tensor memory is allocated, from column", column);
  return true;
}

MODEL_CALL void check_columns(Model& model, uint32_t column, uint32_t count, Access access) {
  const bool own_lanes = access.role == Role::ld || access.role == Role::st;
  share(model, {Job::Type::check_columns, own_lanes ? count : 4 * count, column, count,
                own_lanes ? model.warp % 4 : 0, access});
}

MODEL_INLINE Access next_in(Model& model, Stream stream, Role role) {
  return access_of(model, role, source_of(stream, model.warp),
                   ++model.self().issued[static_cast<int>(stream)]);
}

MODEL_INLINE Operation& begin_operation(Model& model, Operation::Type type) {
  Operation& operation = model.issuing;
  memset(&operation, 0, sizeof operation);
  operation.type = type;
  operation.warp = static_cast<uint8_t>(model.warp);
  operation.line = model.line;
  return operation;
}

// It takes the last free columns, so that a kernel cannot count on column 0.
MODEL_CALL bool alloc(Model& model, uint32_t result, uint32_t columns) {
  if (columns < 32 || columns > kColumns || count_bits(columns) != 1)
    return fail(model, "an alloc needs a power of two from 32 to 512 columns, not", columns);
  if (model.relinquished) return fail(model, "an alloc follows relinquish_alloc_permit");
  if (model.last_allocation != 0 && columns > model.last_allocation)
    return fail(model, "an alloc is larger than the one before");
  if (result % 4 != 0) return fail(model, "an alloc's result is misaligned, at", result);
  uint32_t column = kColumns - columns;
  for (; (groups_of(column, columns) & model.allocated) != 0; column -= columns)
    if (column == 0) return fail(model, "an alloc would wait for ever, for columns:", columns);
  model.allocated |= groups_of(column, columns);
  model.allocations[column / 32] = model.last_allocation = columns;
  share(model, {Job::Type::poison, columns, column});
  touch_shared(model, Role::store, result, 4);
  if (!model.failed()) memcpy(model.shared + result, &column, 4);
  return true;
}

MODEL_CALL bool dealloc(Model& model, uint32_t address, uint32_t columns) {
  if (address >= kColumns || address % 32 != 0 || columns == 0 ||
      model.allocations[address / 32] != columns)
    return fail(model, "a dealloc matches no alloc, at", address);
  check_columns(model, address, columns, access_of(model, Role::dealloc, kSources, 0));
  model.allocations[address / 32] = 0;
  model.allocated &= ~groups_of(address, columns);
  return true;
}

MODEL_INLINE void relinquish_alloc_permit(Model& model) { model.relinquished = true; }

MODEL_CALL bool check_32x32b(Model& model, Stream stream, uint32_t address, uint32_t columns) {
  if (columns > 128 || count_bits(columns) != 1)
    return fail(model, "an ld or st needs a power of two up to 128 columns, not", columns);
  if (!is_allocated(model, address, columns, 32 * (model.warp % 4), 1)) return false;
  const Role role = stream == Stream::ld ? Role::ld : Role::st;
  check_columns(model, field(address, 0, 16), columns, next_in(model, stream, role));
  return !model.failed();
}

// If this succeeds, each thread reads its words at loaded_words.
MODEL_INLINE bool ld_32x32b(Model& model, uint32_t address, uint32_t columns) {
  return check_32x32b(model, Stream::ld, address, columns);
}

MODEL_INLINE const uint32_t* loaded_words(const Model& model, uint32_t thread, uint32_t address) {
  return &model.tmem[thread % kLanes][address % kColumns];
}

// Each thread writes its words here, before st_32x32b.
MODEL_INLINE uint32_t* words_to_store(Model& model, uint32_t thread, uint32_t address) {
  return &model.staged[thread % kLanes][address % kColumns];
}

MODEL_CALL void st_32x32b(Model& model, uint32_t address, uint32_t columns) {
  if (!check_32x32b(model, Stream::st, address, columns)) return;
  Operation& operation = begin_operation(model, Operation::Type::st);
  operation.product.column = field(address, 0, 16);
  operation.product.b.rows = columns;
  launch(model, model.self().sts, operation);
}

// wait::ld or wait::st.
MODEL_CALL void wait_for(Model& model, Stream stream) {
  Warp& self = model.self();
  while (stream == Stream::st && !self.sts.empty()) complete(model, self.sts.pop());
  self.waited[static_cast<int>(stream)] = self.issued[static_cast<int>(stream)];
  if (model.settings.lenient) fence_before_thread_sync(model);
}

// The order of issue, and a commit, hold for one thread.
MODEL_CALL bool is_issuer(Model& model, uint32_t lane) {
  Warp& self = model.self();
  if (lane != self.mma_lane && own_count(model, Stream::mma) < self.issued[0])
    return fail(model, "another lane issues an mma, cp or commit, amid those of lane",
                self.mma_lane);
  self.mma_lane = lane;
  return true;
}

struct MmaOperands {
  Kind kind;
  bool a_in_tmem, accumulate;
  uint32_t d;
  uint64_t a, b;
  uint32_t instruction, a_scales, b_scales;
};

MODEL_CALL bool check_operand(Model& model, uint64_t bits, Operand& operand, uint32_t row_bytes,
                              Access access) {
  if (const char* unknown = read_shared_descriptor(model.settings.facts, bits, operand))
    return fail(model, unknown);
  access.role = Role::operand;
  share(model, {Job::Type::check_operand, operand.rows * row_bytes / kChunk, 0, row_bytes, 0,
                access, &operand});
  return true;
}

MODEL_CALL bool check_read(Model& model, uint32_t address, uint32_t columns, Role role,
                           Access access) {
  if (!is_allocated(model, address, columns, 0, 4)) return false;
  const Product& product = model.issuing.product;
  if (address < product.column + product.b.rows && product.column < address + columns)
    return fail(model, "an mma writes over its own operand, in column", address);
  access.role = role;
  check_columns(model, address, columns, access);
  return true;
}

MODEL_CALL bool mma(Model& model, uint32_t lane, const MmaOperands& given) {
  if (!is_issuer(model, lane)) return false;
  Operation& operation = begin_operation(model, Operation::Type::mma);
  Product& product = operation.product;
  Operand &a = product.a, &b = product.b;
  const Facts& facts = model.settings.facts;
  product.kind = given.kind;
  product.adds = given.accumulate == (facts.adds_if != 0);
  product.column = given.d;
  a.in_tmem = given.a_in_tmem;
  a.start = static_cast<uint32_t>(given.a);
  a.scale_column = given.a_scales;
  b.scale_column = given.b_scales;
  if (const char* unknown = read_instruction_descriptor(facts, given.instruction, product))
    return fail(model, unknown);
  Access access = next_in(model, Stream::mma, Role::result);
  const bool is_known =
      is_allocated(model, given.d, b.rows, 0, 16) &&
      (a.in_tmem ? check_read(model, a.start, kStepBytes / 4, Role::a_operand, access)
                 : check_operand(model, given.a, a, kStepBytes, access)) &&
      check_operand(model, given.b, b, kStepBytes, access) &&
      (given.kind != Kind::mxf8f6f4 ||
       (check_read(model, given.a_scales, kLanes / 32, Role::scales, access) &&
        check_read(model, given.b_scales, (b.rows + 31) / 32, Role::scales, access)));
  if (!is_known) return false;
  access.accumulator = given.d / 16 | b.rows / 16 << 5 | static_cast<uint32_t>(given.kind) << 10;
  check_columns(model, given.d, b.rows, access);
  launch(model, model.self().mmas, operation);
  return true;
}

MODEL_CALL bool cp_32x128b_warpx4(Model& model, uint32_t lane, uint32_t address, uint64_t source) {
  if (!is_issuer(model, lane) || !is_allocated(model, address, 4, 0, 4)) return false;
  if (source >> 61 != 0) return fail(model, "a cp from a swizzled tile is not modelled");
  Operation& operation = begin_operation(model, Operation::Type::cp);
  operation.product.column = address;
  operation.product.a.rows = 32;
  const Access access = next_in(model, Stream::mma, Role::cp);
  if (!check_operand(model, source, operation.product.a, kChunk, access)) return false;
  check_columns(model, address, 4, access);
  launch(model, model.self().mmas, operation);
  return true;
}

MODEL_CALL void commit(Model& model, uint32_t lane, uint32_t mbarrier) {
  if (!is_issuer(model, lane)) return;
  fence_before_thread_sync(model);
  const uint32_t index = aim_at_mbarrier(model, mbarrier);
  if (index == kMbarriers) return;
  Warp& self = model.self();
  Mbarrier& barrier = model.mbarriers[index];
  barrier.arriving.of[source_of(Stream::mma, model.warp)] = self.waited[0] = self.issued[0];
  Operation& operation = begin_operation(model, Operation::Type::commit);
  operation.mbarrier = static_cast<uint8_t>(index);
  operation.turn = barrier.phase;
  launch(model, self.mmas, operation);
}

MODEL_CALL void tma_load(Model& model, const TensorCopy& copy, uint32_t mbarrier) {
  const uint32_t index = aim_at_mbarrier(model, mbarrier);
  if (index == kMbarriers) return;
  Mbarrier& barrier = model.mbarriers[index];
  if (!barrier.fenced && !follows_init(model, barrier, Stream::proxied) && !model.settings.lenient)
    fail(model, "no fence.mbarrier_init lets TMA see the mbarrier at", mbarrier);
  Operation& operation = begin_operation(model, Operation::Type::tma_load);
  operation.mbarrier = static_cast<uint8_t>(index);
  operation.turn = barrier.phase;
  operation.copy = copy;
  barrier.loaded_phase = operation.turn + 1;
  check_shared(model, copy.shared, copy.bytes,
               access_of(model, Role::tma_load, kFirstMbarrier + index, operation.turn + 1));
  launch_tma_load(model, operation);
}

MODEL_CALL void tma_store(Model& model, const TensorCopy& copy) {
  Operation& operation = begin_operation(model, Operation::Type::tma_store);
  const Access access = next_in(model, Stream::tma_store, Role::tma_store);
  operation.turn = access.count;
  operation.copy = copy;
  check_shared(model, copy.shared, copy.bytes, access);
  launch(model, model.self().tma_stores, operation);
}

MODEL_CALL void bulk_commit_group(Model& model) {
  Warp& self = model.self();
  self.grouped_stores[self.groups++ % 16] = self.issued[static_cast<int>(Stream::tma_store)];
}

MODEL_CALL bool bulk_wait_group(Model& model, uint32_t pending) {
  Warp& self = model.self();
  if (pending >= 16) return fail(model, "so many pending groups are not modelled:", pending);
  if (self.groups <= pending) return true;
  uint32_t& done = own_count(model, Stream::tma_store);
  if (const uint32_t due = self.grouped_stores[(self.groups - 1 - pending) % 16]; due > done)
    done = due;
  while (!self.tma_stores.empty() && self.tma_stores.oldest().turn <= done)
    complete(model, self.tma_stores.pop());
  return true;
}

// Once the last warp has gone, the next block may get the shared memory.
MODEL_CALL void check_block_at_exit(Model& model) {
  if (model.allocated != 0) fail(model, "the block exits with no dealloc");
  Clock& known = model.self().seen;
  for (const Warp& warp : model.warps)
    if (&warp.seen != &known && warp.seen.of[source_of(Stream::ordinary, &warp - model.warps)] != 0)
      join(known, warp.seen);
  for (uint32_t index = 0; index < kWarps; ++index)
    if (known.of[source_of(Stream::tma_store, index)] <
        model.warps[index].issued[static_cast<int>(Stream::tma_store)])
      fail(model, "the block exits with no cp.async.bulk.wait_group for a TMA store of warp",
           index);
  for (uint32_t index = 0; index < model.mbarrier_count; ++index)
    if (known.of[kFirstMbarrier + index] < model.mbarriers[index].loaded_phase)
      fail(model, "the block exits with no wait for a TMA load, on the mbarrier at",
           model.mbarrier_addresses[index]);
}

MODEL_CALL void exit_warp(Model& model) {
  model.live &= ~(1U << model.warp);
  model.self().waits = Warp::Wait::none;
  for (NamedBarrier& barrier : model.named_barriers)
    if (barrier.arrived != 0) open_if_complete(model, barrier);
  if (model.live == 0) check_block_at_exit(model);
}

}  // namespace tcgen05_model
