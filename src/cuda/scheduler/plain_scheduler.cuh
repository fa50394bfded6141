// The job of decode's plain kernel, and how a CTA finds its work range. one_range.hpp has the
// schedule.
#pragma once

#include "cuda/collective/quantize.cuh"
#include "cuda/scheduler/decode_reader.cuh"
#include "cuda/scheduler/group_share.cuh"
#include "cuda/scheduler/one_range.hpp"

namespace rapt::cuda {

// A dense tensor's rows, with strides in bytes.
struct DenseRows {
  char* data;
  int64_t sequence_stride;
  int64_t head_stride;
  int64_t token_stride;

  RAPT_DEVICE char* at(uint32_t sequence, uint32_t head, uint32_t token = 0) const {
    return data + sequence * sequence_stride + head * head_stride + token * token_stride;
  }
};

// Far smaller than a Job, in the order of first use: each line of 64 bytes is a cache miss.
struct PlainJob {
  core::Integers lens;
  SmallDivisor kv_heads;
  SmallDivisor groups_per_sequence;
  bool proportional;
  core::Element out_element;
  uint32_t capacity;
  uint32_t batch;
  uint32_t groups;
  uint32_t queries;  // of each sequence
  uint32_t heads;    // of q, for each KV head
  uint32_t heads_reciprocal;
  int32_t qk_dim;
  int32_t v_dim;
  int32_t left;
  int32_t right;
  float scale;
  DenseRows k, v, q, out, lse;
  Partials partials;
  Counters counters;
  core::Operand quantized_out;  // read only if out_element is e4m3

  RAPT_DEVICE bool quantizes() const { return is_e4m3({.element = out_element}); }
  RAPT_DEVICE uint32_t rows() const { return queries * heads; }
  RAPT_DEVICE uint32_t query_of(uint32_t row) const { return row * heads_reciprocal >> 16; }
};

// The keys that some query of a sequence sees. A bad length counts as 0.
struct PlainKeys {
  bool valid;
  uint32_t end;
  uint32_t begin;

  RAPT_DEVICE PlainKeys(const PlainJob& job, uint32_t sequence) {
    const uint32_t length = narrowed(load_halves<uint32_t>(job.lens, sequence, job.capacity));
    valid = length <= job.capacity;
    end = valid ? length : 0;
    begin = max(static_cast<int32_t>(end - job.queries) - job.left, 0);
  }

  // The aligned runs of so many keys that hold some of them.
  RAPT_DEVICE uint32_t runs_of(uint32_t keys) const {
    return (end + keys - 1) / keys - begin / keys;
  }
};

// A CTA's output tile, and its place among the CTAs of that tile.
struct PlainPlace {
  uint32_t sequence;
  uint32_t kv_head;
  uint32_t split;
  uint32_t groups;

  // It waits for the earlier kernels.
  RAPT_DEVICE PlainPlace(const PlainJob& job, uint32_t block_keys) {
    const uint32_t group = job.kv_heads.quotient(blockIdx.x);
    kv_head = blockIdx.x - group * job.kv_heads.value;
    sequence = job.groups_per_sequence.quotient(group);
    groups = job.groups_per_sequence.value;
    split = group - sequence * groups;
    ptx::pdl_wait();
    if (!job.proportional) [[likely]]
      return;

    // With a lane for each sequence.
    const bool exists = lane_id() < job.batch;
    const uint32_t weight =
        max(PlainKeys(job, min(lane_id(), job.batch - 1)).runs_of(block_keys), 1);
    const GroupShare share(group, exists, job.groups - job.batch, exists ? weight : 0);
    sequence = share.lane, split = share.place, groups = share.groups;
  }

  RAPT_DEVICE uint32_t head_of(const PlainJob& job, uint32_t row) const {
    return (kv_head - job.query_of(row)) * job.heads + row;
  }

  RAPT_DEVICE char* row_in(const DenseRows& rows, const PlainJob& job, uint32_t row) const {
    return rows.at(sequence, head_of(job, row), job.query_of(row));
  }
};

}  // namespace rapt::cuda
