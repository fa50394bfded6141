#include "api/validate/lengths.hpp"

#include <cstdlib>
#include <string_view>

#include "core/sequence.hpp"
#include "cuda/backend.hpp"

namespace rapt::api {
namespace {

void check_prefix_sums(const core::Tokens& tokens, int32_t batch, const char* name) {
  int64_t previous = 0;
  for (int64_t index = 0; index <= batch; ++index) {
    const int64_t offset = tokens.offsets[index];
    if (offset < previous)
      bad_value(Name{name, index}, " is ", offset, "; it needs to be at least ", previous,
                ", since prefix sums start from 0 or more and never decrease");
    if (offset > tokens.capacity)
      bad_value(Name{name, index}, " is ", offset, "; it needs to be at most ", tokens.capacity,
                ", the number of packed rows");
    previous = offset;
  }
}

}  // namespace

core::Integers per_sequence(const Tensor& tensor, int32_t batch) {
  if (!tensor) return {};
  tensor.require_integer();
  tensor.require_shape({1, {batch}}, "(B,)");
  return tensor.integers();
}

core::Integers prefix_sums(const Tensor& tensor, int32_t batch) {
  if (!tensor) return {};
  tensor.require_integer();
  tensor.require_shape({1, {int64_t{batch} + 1}}, "(B + 1,)");
  return tensor.integers();
}

int32_t batch_of_prefix_sums(const Tensor& tensor) {
  if (tensor.rank() != 1 || tensor.extent(0) == 0)
    bad_value(tensor.has_shape(), "; it needs (B + 1,)");
  return tensor.limited_extent(0, "an extent") - 1;
}

core::PageTable pages_of(const Tensor& pool, const Extents& extents) {
  if (extents.tokens == 0) bad_value(pool.has_shape(), "; it needs a page size of 1 or more");
  return {{}, 0, static_cast<int32_t>(extents.tokens), static_cast<int32_t>(extents.outer)};
}

PagedCache paged_cache(const Tensor& table, int32_t batch, const Tensor& pool,
                       const Extents& extents) {
  table.require_integer();
  table.require_rank(2, "(B, max_pages)");
  const int64_t width = table.limited_extent(1, "max_pages");
  table.require_shape({2, {batch, width}}, "(B, max_pages)");

  PagedCache cache;
  cache.tokens.storage = core::Storage::paged;
  cache.tokens.capacity =
      extents.outer > 0 ? core::lesser<int64_t>(width * extents.tokens, core::kMaxTokens) : 0;
  cache.pages = pages_of(pool, extents);
  cache.pages.entries = table.integers();
  cache.pages.sequence_stride = table.stride(0);
  return cache;
}

bool HostIntegers::readable() const {
  if (launch_.device.kind == core::DeviceKind::cpu) return true;
  const char* setting = std::getenv("RAPT_CHECK");
  return setting != nullptr && std::string_view(setting) == "1";
}

core::Integers HostIntegers::read(const Tensor& tensor) {
  core::Integers integers = tensor.integers();
  if (launch_.device.kind == core::DeviceKind::cpu || tensor.empty()) return integers;
  const size_t bytes = tensor.high() - tensor.low();
  const size_t below = reinterpret_cast<uintptr_t>(integers.data) - tensor.low();
  auto& copy = copies_.emplace_back(core::ceil_div(bytes, sizeof(int64_t)));
  cuda::copy_to_host(copy.data(), static_cast<const char*>(integers.data) - below, bytes, launch_);
  integers.data = reinterpret_cast<const char*>(copy.data()) + below;
  return integers;
}

int64_t check_tokens(const core::Tokens& tokens, int32_t batch, const char* lens,
                     const char* offsets) {
  if (!tokens.lens && !tokens.offsets) return batch > 0 ? tokens.capacity : 0;
  if (tokens.offsets) check_prefix_sums(tokens, batch, offsets);
  const char* limit = tokens.offsets          ? "the gap between its prefix sums"
                      : tokens.back_to_back() ? "the packed rows left after the earlier sequences"
                                              : "the capacity";
  int64_t longest = 0;
  int64_t before = 0;
  for (int32_t index = 0; index < batch; ++index) {
    const int64_t room = tokens.offsets ? tokens.offsets[index + 1] - tokens.offsets[index]
                                        : tokens.capacity - before;
    const int64_t length = tokens.lens ? tokens.lens[index] : room;
    if (length < 0 || length > room)
      bad_value(Name{lens, index}, " is ", length, "; it needs to be from 0 to ", room, ", ",
                limit);
    if (length > core::kMaxTokens)
      bad_value(tokens.lens ? lens : offsets, " gives sequence ", index, ' ', length,
                " tokens; it needs fewer than 2^31");
    if (tokens.back_to_back()) before += length;
    longest = core::greater(longest, length);
  }
  return longest;
}

void check_pages(const core::PageTable& pages, int32_t sequence, core::Range keys) {
  const core::Range reached = core::pages_holding(pages, keys);
  for (int32_t page = reached.begin; page < reached.end; ++page) {
    const int64_t entry = core::page_entry(pages, sequence, page);
    if (!core::is_in_pool(pages, entry))
      bad_value("page_table[", sequence, ", ", page, "] is ", entry,
                "; it needs a page of the pool, from 0 to ", pages.pool_pages - 1);
  }
}

}  // namespace rapt::api
