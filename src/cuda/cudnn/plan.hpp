// Attention of one shape, compiled by cuDNN.
#pragma once

#include <memory>
#include <string>

#include "cuda/cudnn/plan_key.hpp"

namespace rapt::cuda::cudnn {

// The single values that go with 8-bit inputs. cuDNN wants each on 16 bytes.
struct Scalars {
  alignas(16) float q_scale;
  alignas(16) float k_scale;
  alignas(16) float v_scale;
  alignas(16) float p_gain;  // applied before P is rounded to 8 bits
  alignas(16) float p_scale;
  alignas(16) float out_gain;
  alignas(16) float largest_p;  // it writes these two, and nothing reads them
  alignas(16) float largest_out;
};

// The batch that cuDNN is told of, in our workspace. Offsets count elements, and have one more
// entry than the batch.
struct Told {
  int32_t* q_lens = nullptr;
  int32_t* kv_lens = nullptr;
  int64_t* q_offsets = nullptr;
  int64_t* k_offsets = nullptr;
  int64_t* v_offsets = nullptr;
  int64_t* out_offsets = nullptr;
  int32_t* page_table = nullptr;
};

// What a plan reads and writes. It ignores what its key does not call for.
struct Buffers {
  void* q = nullptr;
  void* k = nullptr;
  void* v = nullptr;
  void* out = nullptr;
  float* lse = nullptr;  // compact, along the first three axes of the key's q
  Told told;
  Scalars* scalars = nullptr;
  std::array<uint8_t*, 3> tiled_scales{};  // of an MXFP8 q, k and v
  void* workspace = nullptr;
};

class Plan {
 public:
  // Needs a usable library(), and the key's context current. What may pass, such as a lack of
  // memory or a failure to start cuDNN, is thrown; whatever else goes wrong becomes the plan's
  // refusal.
  explicit Plan(const PlanKey& key);

  // Why there is nothing to run, on one line and in cuDNN's words. Empty if there is.
  [[nodiscard]] const std::string& refusal() const { return refusal_; }
  [[nodiscard]] size_t workspace_bytes() const { return workspace_bytes_; }

  // The key's context must be current.
  void run(const Buffers& buffers, void* stream) const;

 private:
  struct Compiled;

  std::shared_ptr<Compiled> compiled_;
  std::string refusal_;
  size_t workspace_bytes_ = 0;
};

}  // namespace rapt::cuda::cudnn
