// A repacked call with its workspace laid out: the rounds, the copies and the derived problems.
#pragma once

#include "cuda/repack/formats.hpp"
#include "cuda/repack/passes.hpp"
#include "cuda/runtime/prepared_job.hpp"

namespace rapt::cuda::repack {

// The most that the copies of k and v take at a time. docs/kernels/repack.md has the exceptions.
inline constexpr int64_t kKeyBudget = int64_t{256} << 20;

// What a call is to copy.
struct Goal {
  Formats formats;
  Threshold threshold;
  bool is_urgent = false;  // reading in place is so slow that a prefill is worth any rounds
  bool any_gains = false;  // even a decode does, so the threshold only ranks the sequences
  bool copies_mask = false;
};

class Plan {
 public:
  Plan(const core::Problem& problem, const Goal& goal, void* workspace);

  // A round serves some KV heads of some sequences.
  [[nodiscard]] int32_t heads_in_round() const { return heads_; }
  [[nodiscard]] int32_t sequences_in_round() const { return sequences_; }
  // Whether a second launch reads some sequences in place.
  [[nodiscard]] bool leaves_some() const { return lengths_.queries_in_place != nullptr; }

  // The problems of the round that starts at this KV head.
  [[nodiscard]] core::Problem on_copies(int32_t first_head = 0) const;
  [[nodiscard]] core::Problem in_place(int32_t first_head = 0) const;
  // The copied sequences over the caller's k and v, for the heads that requantising cannot serve.
  [[nodiscard]] core::Problem on_originals(int32_t first_head = 0) const;
  [[nodiscard]] bool requantizes() const { return goal_.formats.requantizes; }

  void copy_mask(const core::Launch& launch) const;
  void select(int32_t first_sequence, const core::Launch& launch) const;
  void pack(int32_t first_head, const core::Launch& launch) const;
  void unpack(int32_t first_head, const core::Launch& launch) const;

  // What the kernels' own workspace comes after.
  [[nodiscard]] size_t bytes() const { return arena_.used(); }

 private:
  bool divide_into_rounds();
  void reserve_lengths(bool may_overflow);
  void reserve_copies();
  void reserve_head_scales();
  core::View reserve(const Target& target, int32_t heads, int64_t outer, int64_t tokens);
  [[nodiscard]] bool needs_selection() const;
  [[nodiscard]] core::Problem copied_sequences(int32_t first_head) const;
  [[nodiscard]] Copy empty_copy(int32_t first_head) const;
  [[nodiscard]] bool compacts() const { return lengths_.keys != nullptr; }
  [[nodiscard]] core::Tokens queries_with(const int32_t* lens) const;

  const core::Problem& problem_;
  Goal goal_;
  Arena arena_;
  int32_t heads_;
  int32_t sequences_;
  int64_t room_ = 0;  // in tokens
  Entry* entries_ = nullptr;
  DerivedLengths lengths_;
  // Null data for a tensor that stays where it is.
  std::array<core::View, kInputs.size()> copies_;
  core::View out_, lse_;
  HeadScales head_scales_;
  void* mask_ = nullptr;
};

}  // namespace rapt::cuda::repack
