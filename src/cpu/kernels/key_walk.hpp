// Takes a work tile's keys a block at a time: in order, or as its list names them.
#pragma once

#include "cpu/kernels/mask.hpp"

namespace rapt::cpu {

// Takes up to `size` keys off the front of `keys`.
RAPT_SHARED Range take_block(Range& keys, int32_t size) {
  const int32_t begin = keys.begin;
  keys.begin += lesser(keys.size(), size);
  return {begin, keys.begin};
}

template <class S>
struct KeyWalk {
  const core::KeyLists& lists;
  int64_t list;   // the tile's list_offset
  Range allowed;  // the keys that some row may see
  Range left;     // of the keys, or of the list's positions

  // The next `size` keys, or all that are left. A list's go to `listed`, with no gaps for entries
  // that name nothing, so that padding costs no arithmetic.
  RAPT_SHARED Keys take(int32_t size, int32_t* listed) {
    if (!lists) return {take_block(left, size)};
    return {{0, take_listed(size, listed)}, listed};
  }

 private:
  [[gnu::noinline]] int32_t take_listed(int32_t size, int32_t* __restrict listed) {
    const core::KeyLists local = lists;  // Stores cannot alias a copy.
    int32_t count = 0;
    while (count < size && !left.empty()) {
      // The rest of an entry names adjacent keys.
      const int32_t rest = local.keys == 1 ? 1 : local.keys - left.begin % local.keys;
      const int32_t first =
          core::listed_key(local, list, static_cast<uint32_t>(left.begin), {0, allowed.end});
      int32_t taken = lesser(rest, left.size());
      if (first != core::kNoKey) {
        const int32_t skipped = greater(allowed.begin - first, 0);
        const int32_t named = lesser(taken, allowed.end - first) - skipped;
        if (named > size - count) taken = skipped + size - count;
        for (int32_t key = 0, end = lesser(named, size - count); key < end; ++key)
          listed[count++] = first + skipped + key;
      }
      left.begin += taken;
    }
    return count;
  }
};

}  // namespace rapt::cpu
