// One input of the fuzzer: what its calls have in common, and what their outcomes must be.
#pragma once

#include <cstring>
#include <functional>

#include "memory.hpp"

namespace rapt::fuzz {

// Of B, H, S and D, in the order of `layout`. A packed one leaves B out.
Numbers laid_out(int64_t layout, int64_t outer, int64_t heads, int64_t tokens, int64_t dim);

// The first few sequences' values, which repeat in a larger batch.
Numbers each_sequence(int64_t batch, const std::function<int64_t(int64_t)>& value);
Numbers prefix_sums(const Numbers& lengths);

class Trial : public Choices {
 public:
  explicit Trial(std::span<const uint8_t> bytes) : Choices(bytes) {}

  Memory memory{*this};

  rapt_dtype float_type();
  rapt_dtype float8_type();
  double scale();
  double softcap();
  const char* kernel();
  rapt_scales head_scales(int64_t batch, int64_t heads, bool written = false);
  rapt_scales block_scales(Numbers shape, int32_t axes_after_blocks, bool written = false,
                           bool only_mxfp8 = false);
  // An output of that type, or now and then an 8-bit one that gets `scales`.
  rapt_tensor result(rapt_dtype dtype, const Numbers& shape, int64_t batch, int64_t heads,
                     rapt_scales& scales);

  // A copy that is as long as its `size` says, which may be that of another release.
  template <class Struct>
  Struct* sized(const Struct& value) {
    return static_cast<Struct*>(sized_copy(&value, sizeof value));
  }
  // `workspace_bytes` is what the call was explained to need.
  const rapt_context* context(size_t workspace_bytes = 0);

  // Each makes a call that returns a status, checks its outcome, and says whether it succeeded.
  bool ask(const std::function<rapt_status()>& call);
  bool run(const std::function<rapt_status()>& call);
  // After a run that succeeded.
  void check_attended(const rapt_tensor& out) const;

 private:
  void* sized_copy(const void* value, size_t bytes);

  bool allocated_ = false;
  bool cut_short_ = false;  // a struct was, so the library may not have seen some tensors
};

// Each makes up a call to some of the ABI's entries, and says whether it ran.
bool try_attention(Trial& trial);
bool try_onnx_attention(Trial& trial);
bool try_group_query_attention(Trial& trial);
bool try_multi_head_attention(Trial& trial);
bool try_paged_attention(Trial& trial);
bool try_merge(Trial& trial);
bool try_append(Trial& trial);
bool try_conversion(Trial& trial);
bool try_tiled_scales(Trial& trial);

}  // namespace rapt::fuzz
