// What each version of cuDNN lacks, or gets wrong, on each chip. The faults are those that PyTorch,
// Transformer Engine and cuDNN's own frontend guard against.
#pragma once

#include "cuda/cudnn/batching.hpp"

namespace rapt::cuda::cudnn {

// A version is 10000 * major + 100 * minor + patch. 9.10.0 and 9.10.1 have faulty attention.
inline bool is_sound_version(size_t version) {
  return version >= 90300 && version != 91000 && version != 91001;
}

inline core::Support version_serves_one_query(const core::Problem& problem,
                                              const core::Device& device, size_t version) {
  using core::Support;
  if (device.architecture < 100 || device.architecture >= 120) return {};
  if (version >= 91900 && version <= 92500 && version != 92401)
    return Support::cannot("on this GPU, cuDNN 9.19 to 9.25.0 gives wrong results for one query");
  if (is_mxfp8(problem) && version < 92900)
    return Support::cannot("on this GPU, cuDNN before 9.29 crashes on one MXFP8 query");
  if (problem.keys.storage == core::Storage::paged && problem.group() > 16)
    return Support::cannot(
        "on this GPU, cuDNN's paged decode is wrong with over 16 heads for each KV head");
  return {};
}

inline core::Support version_serves_8_bits(const core::Problem& problem, const Batching& batching,
                                           const core::Device& device, size_t version) {
  using core::Support;
  if (!is_sm100(device)) {
    if (is_mxfp8(problem)) return Support::cannot("it runs MXFP8 only on SM100, from cuDNN 9.21");
    return device.architecture == 90 && version >= 91300
               ? Support{}
               : Support::cannot("it runs FP8 only on Hopper and SM100, from cuDNN 9.13");
  }
  if (version < (is_mxfp8(problem) ? 92100 : 91300))
    return Support::cannot("it runs FP8 from cuDNN 9.13, and MXFP8 from 9.21");
  if (is_mxfp8(problem) && (version == 92300 || version == 92301))
    return Support::cannot("cuDNN 9.23.0 and 9.23.1 can give NaN for MXFP8");
  // cuDNN may take wider heads there, and then gives wrong results.
  if (problem.qk_dim > 192 || problem.v_dim > 128)
    return Support::cannot("on this GPU, it needs 8-bit head sizes up to 192 for k and 128 for v");
  // It may split the keys of such a call, and then loses the scales or writes the wrong type.
  constexpr int64_t kFewestSplitKeys = 4096;
  if (version >= 92400 && version < 92600 && problem.queries.capacity > 1 &&
      problem.keys.capacity >= kFewestSplitKeys && batching.band == Band{})
    return Support::cannot(
        "on this GPU, cuDNN 9.24 and 9.25 give wrong results over many 8-bit keys");
  return {};
}

inline core::Support version_serves(const core::Problem& problem, const Batching& batching,
                                    const core::Device& device, size_t version) {
  using core::Support;
  if ((batching.cuts || batching.table_pages > 0) && version < 91002)
    return Support::cannot("packed and paged batches need cuDNN 9.10.2");
  if (batching.cuts && device.architecture / 10 == 12 && version < 92600)
    return Support::cannot("on this GPU, cuDNN before 9.26 crashes on a packed batch");
  if (is_sm100(device) && problem.qk_dim <= 128 && problem.v_dim > 128 && version >= 92301 &&
      version < 92900)
    return Support::cannot("on this GPU, cuDNN 9.23.1 to 9.28 is wrong where only v is over 128");
  if (batching.piece_queries == 1) {
    if (const Support support = version_serves_one_query(problem, device, version); !support)
      return support;
  }
  return core::has_quantized_input(problem)
             ? version_serves_8_bits(problem, batching, device, version)
             : Support{};
}

}  // namespace rapt::cuda::cudnn
