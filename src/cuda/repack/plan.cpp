#include "cuda/repack/plan.hpp"

#include <algorithm>

#include "cuda/repack/head_slice.hpp"
#include "cuda/repack/mask.hpp"
#include "cuda/runtime/tensor_cores.hpp"

namespace rapt::cuda::repack {
namespace {

using core::Storage;

// Whether a head's scales stay apart from the copy, for the kernel to apply.
bool keeps_scales(const core::Operand& operand, const Target& target) {
  return operand.scaling == core::Scaling::per_head && target.element != core::Element::f32;
}

core::Operand operand_over(const core::View& copy, core::Operand own, const Target& target) {
  if (!keeps_scales(own, target)) return {copy, {}};
  if (target.element != own.element) own.scaling = core::Scaling::none;
  static_cast<core::View&>(own) = copy;
  return own;
}

int64_t outer_count(const core::Problem& problem, const core::Tokens& tokens) {
  return tokens.storage == Storage::packed ? 1 : problem.batch;
}

// Whether the batch may hold sequences that the threshold tells apart.
bool may_mix_sequences(const core::Problem& problem) {
  return problem.queries.storage == Storage::packed ? problem.batch > 1
                                                    : bool{problem.queries.lens};
}

}  // namespace

Plan::Plan(const core::Problem& problem, const Goal& goal, void* workspace)
    : problem_(problem),
      goal_(goal),
      arena_(workspace),
      heads_(problem.kv_heads),
      sequences_(problem.batch) {
  reserve_lengths(goal.formats.copies_keys() && divide_into_rounds());
  reserve_copies();
  if (requantizes()) reserve_head_scales();
  if (needs_selection()) entries_ = arena_.take<Entry>(int64_t{problem.batch} + 1);
  if (goal.copies_mask) mask_ = arena_.take<char>(MaskShape(problem).bytes());
}

bool Plan::needs_selection() const {
  if (compacts() || lengths_.copied_queries != nullptr) return true;
  const bool copies_rows = out_.data != nullptr || std::ranges::any_of(copies_, &core::View::data);
  return copies_rows && !core::kEqualLengths.serves(problem_);
}

// Returns whether the room may be too small for a round's keys.
bool Plan::divide_into_rounds() {
  const core::Problem& problem = problem_;
  const Formats& formats = goal_.formats;
  const int64_t capacity = problem.keys.capacity;
  const int64_t all = outer_count(problem, problem.keys) * capacity;
  const bool packed = problem.keys.storage == Storage::packed;
  const bool is_cache = !packed && problem.keys.lens;
  const int64_t budget =  // in tokens of one head
      kKeyBudget / (formats.k().row_bytes() + (shares_copy(problem) ? 0 : formats.v().row_bytes()));

  // A cache is mostly empty, and a round that finds nothing to do still takes its launches.
  const bool must_fit = goal_.is_urgent && likely_queries(problem) >= goal_.threshold.queries;
  const int64_t likely = core::greater(problem.query_capacity(), must_fit ? capacity : 0);
  const int64_t wanted = is_cache && !problem.batch_invariant ? core::lesser(likely, all) : all;
  while (heads_ > 1 && (problem.kv_heads % heads_ != 0 || wanted > budget / heads_)) --heads_;

  // Under batch_invariant, only a sequence's own length may leave it out.
  if (problem.batch_invariant)
    room_ = packed ? all : budget / heads_;
  else
    room_ = core::greater(budget / heads_, problem.query_capacity());
  room_ = core::lesser(room_, all);
  if (room_ == all) return false;
  if (!problem.batch_invariant && (packed || is_cache || !goal_.is_urgent)) return true;
  sequences_ = static_cast<int32_t>(core::greater<int64_t>(room_ / capacity, 1));
  return room_ < capacity;
}

void Plan::reserve_lengths(bool may_overflow) {
  const core::Problem& problem = problem_;
  const int64_t batch = problem.batch;
  const bool copies_keys = goal_.formats.copies_keys();
  const bool chooses = copies_keys && !goal_.any_gains && may_mix_sequences(problem);
  const bool leaves_some = may_overflow || chooses || goal_.formats.may_round();
  const bool shares_batch = leaves_some || sequences_ < batch || problem.served.least > 0;
  if (copies_keys && (shares_batch || problem.keys.storage == Storage::paged)) {
    lengths_.keys = arena_.take<int32_t>(batch);
    lengths_.key_offsets = arena_.take<int64_t>(batch + 1);
  }
  if (!shares_batch) return;
  lengths_.copied_queries = arena_.take<int32_t>(batch);
  if (leaves_some) lengths_.queries_in_place = arena_.take<int32_t>(batch);
  if (problem.queries.storage == Storage::packed)
    lengths_.query_offsets = arena_.take<int64_t>(batch + 1);
}

void Plan::reserve_copies() {
  const core::Problem& problem = problem_;
  const auto like_queries = [&](const Target& target) {
    return reserve(target, heads_ * problem.group(), outer_count(problem, problem.queries),
                   problem.queries.capacity);
  };
  for (size_t i = 0; i < kInputs.size(); ++i) {
    const Target& target = goal_.formats[i];
    if (!kInputs[i].of_keys) {
      if (target.is_needed) copies_[i] = like_queries(target);
    } else if (kInputs[i].operand == &core::Problem::v && shares_copy(problem) &&
               copies_[0].data != nullptr) {
      copies_[i] = copies_[0];
    } else if (compacts()) {
      copies_[i] = reserve(target, heads_, 1, room_);
    } else if (target.is_needed) {
      copies_[i] =
          reserve(target, heads_, outer_count(problem, problem.keys), problem.keys.capacity);
    }
  }

  // A launch writes all rows of dense results, also for a sequence that it was given no query of.
  const bool overwrites =
      lengths_.copied_queries != nullptr && problem.queries.storage == Storage::dense;
  const int32_t v_dim = goal_.formats.v().dim;
  if (overwrites || v_dim != problem.v_dim || !has_aligned_rows(problem.out, kPieceBytes))
    out_ = like_queries({problem.out.element, v_dim});
  if (overwrites && problem.lse.data != nullptr) lse_ = like_queries({problem.lse.element, 1});
}

// The survey's warps, one for each run of each head of k and v, about fill a GPU.
void Plan::reserve_head_scales() {
  constexpr int64_t kWarps = 4096;
  constexpr int64_t kMostRuns = 512;  // each tile of the copy reads its sequence's maxima
  const int64_t heads = 2 * int64_t{heads_};
  const int64_t tiles = room_ / kTileTokens + problem_.batch;
  const int64_t runs = core::clamp<int64_t>(kWarps / heads, 1, core::lesser(tiles, kMostRuns));
  head_scales_ = {arena_.take<float>(heads * problem_.batch),
                  arena_.take<uint8_t>(heads * (problem_.batch + runs)),
                  static_cast<uint32_t>(runs)};
}

core::View Plan::reserve(const Target& target, int32_t heads, int64_t outer, int64_t tokens) {
  const int64_t row = target.row_bytes() / core::bytes_of(target.element);
  return {arena_.take<char>(outer * heads * tokens * target.row_bytes()),
          outer > 1 ? heads * tokens * row : 0,
          tokens * row,
          row,
          1,
          target.element};
}

core::Tokens Plan::queries_with(const int32_t* lens) const {
  return {problem_.queries.storage,
          problem_.queries.capacity,
          {lens, 1, false},
          {lengths_.query_offsets, 1, true}};
}

core::Problem Plan::in_place(int32_t first_head) const {
  core::Problem problem = head_slice(problem_, first_head, heads_);
  if (entries_ != nullptr) problem.fills_out = problem.fills_lse = false;  // the selection does
  problem.served = {};  // the derived lengths say it
  if (leaves_some()) problem.queries = queries_with(lengths_.queries_in_place);
  return problem;
}

core::Problem Plan::copied_sequences(int32_t first_head) const {
  core::Problem problem = in_place(first_head);
  if (lengths_.copied_queries != nullptr) problem.queries = queries_with(lengths_.copied_queries);
  if (out_.data != nullptr) problem.out = {out_, {}};
  if (lse_.data != nullptr) problem.lse = lse_;
  return problem;
}

core::Problem Plan::on_originals(int32_t first_head) const {
  core::Problem problem = copied_sequences(first_head);
  problem.num_splits = 1;  // it is most often idle, and so would a combine be
  return problem;
}

core::Problem Plan::on_copies(int32_t first_head) const {
  core::Problem problem = copied_sequences(first_head);
  if (compacts()) {
    problem.keys = {
        Storage::packed, room_, {lengths_.keys, 1, false}, {lengths_.key_offsets, 1, true}};
    problem.pages = {};
  }
  for (size_t i = 0; i < kInputs.size(); ++i) {
    core::Operand& operand = problem.*kInputs[i].operand;
    if (copies_[i].data != nullptr) operand = operand_over(copies_[i], operand, goal_.formats[i]);
    if (!requantizes() || !kInputs[i].of_keys) continue;
    operand.scaling = core::Scaling::per_head;
    operand.scales = {head_scales_.of(problem, static_cast<int>(i)), heads_, 1};
  }
  problem.qk_dim = goal_.formats.k().dim;
  problem.v_dim = goal_.formats.v().dim;
  if (mask_ != nullptr) {
    core::Problem whole = problem_;
    whole.mask = mask_copy_at(mask_, problem_);
    problem.mask = head_slice(whole, first_head, heads_).mask;
  }
  return problem;
}

void Plan::copy_mask(const core::Launch& launch) const {
  if (mask_ != nullptr) launch_mask_copy(problem_, mask_, launch);
}

void Plan::select(int32_t first_sequence, const core::Launch& launch) const {
  if (entries_ == nullptr) return;
  const int32_t count = core::lesser(sequences_, problem_.batch - first_sequence);
  launch_selection({problem_,
                    entries_,
                    lengths_,
                    {first_sequence, first_sequence + count},
                    room_,
                    goal_.threshold,
                    goal_.any_gains},
                   launch);
}

Copy Plan::empty_copy(int32_t first_head) const {
  Copy copy{head_slice(problem_, first_head, heads_), entries_, {}, room_, lengths_, {}};
  if (core::kEqualLengths.serves(problem_))
    copy.common.sequence = core::find_sequence(problem_, 0, {});
  return copy;
}

void Plan::pack(int32_t first_head, const core::Launch& launch) const {
  Copy copy = empty_copy(first_head);
  const core::Problem& problem = copy.problem;
  for (size_t i = 0; i < kInputs.size(); ++i) {
    const auto& [operand, dim, of_keys] = kInputs[i];
    const bool is_shared =
        operand == &core::Problem::v && shares_copy(problem_) && copies_[0].data != nullptr;
    if (copies_[i].data == nullptr || is_shared) continue;
    Move& move = copy.moves[copy.move_count++];
    move = {problem.*operand, copies_[i], of_keys ? problem.kv_heads : problem.q_heads,
            problem.*dim,     of_keys,    goal_.formats[i].may_round};
    if (keeps_scales(move.own, goal_.formats[i])) move.own.scaling = core::Scaling::none;
  }
  if (copy.move_count == 0) return;
  if (requantizes()) return launch_requantization(copy, head_scales_, launch);
  const bool is_plain = std::all_of(copy.moves, copy.moves + copy.move_count, [](const Move& move) {
    return move.own.element == move.copy.element && move.own.dim_stride == 1;
  });
  (is_plain ? launch_pack : launch_conversion)(copy, launch);
}

void Plan::unpack(int32_t first_head, const core::Launch& launch) const {
  Copy copy = empty_copy(first_head);
  const core::Problem& problem = copy.problem;
  if (out_.data != nullptr)
    copy.moves[copy.move_count++] = {problem.out, out_, problem.q_heads, problem.v_dim};
  if (lse_.data != nullptr)
    copy.moves[copy.move_count++] = {{problem.lse, {}}, lse_, problem.q_heads, 1};
  if (copy.move_count > 0) launch_unpack(copy, launch);
}

}  // namespace rapt::cuda::repack
