// Lengths, prefix sums and page tables: their shapes, and the checks of their values.
#pragma once

#include <vector>

#include "api/validate/layout.hpp"
#include "core/kernel.hpp"

namespace rapt::api {

// Each gives nothing for an absent tensor.
core::Integers per_sequence(const Tensor& tensor, int32_t batch);
core::Integers prefix_sums(const Tensor& tensor, int32_t batch);

int32_t batch_of_prefix_sums(const Tensor& tensor);

struct PagedCache {
  core::Tokens tokens;  // without their lengths
  core::PageTable pages;
};

// A pool's pages, with no table.
core::PageTable pages_of(const Tensor& pool, const Extents& extents);

PagedCache paged_cache(const Tensor& table, int32_t batch, const Tensor& pool,
                       const Extents& extents);

// Gives the host the values of integer tensors: in place on the CPU, and as copies from a GPU.
class HostIntegers {
 public:
  explicit HostIntegers(const core::Launch& launch) : launch_(launch) {}

  // Reading a GPU's memory waits for its stream, so that happens only under RAPT_CHECK=1.
  [[nodiscard]] bool readable() const;
  core::Integers read(const Tensor& tensor);

 private:
  const core::Launch& launch_;
  std::vector<std::vector<int64_t>> copies_;
};

// Checks one side's lengths and prefix sums, which are in host memory and were given under these
// names, and returns the longest length.
int64_t check_tokens(const core::Tokens& tokens, int32_t batch, const char* lens,
                     const char* offsets);

// Checks the table's entries for the pages that hold `keys`.
void check_pages(const core::PageTable& pages, int32_t sequence, core::Range keys);

}  // namespace rapt::api
