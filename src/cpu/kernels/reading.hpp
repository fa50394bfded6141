// How keys and values are read, which differs between cores that run the same instructions.
#pragma once

#include <cstdint>

namespace rapt::cpu {

// A core reads memory fastest as several long sequential streams. So decode cuts a block of keys
// into runs, and reads one key from each run in turn.
inline constexpr int32_t kFewStreams = 4;
inline constexpr int32_t kManyStreams = 8;

// Only builds with 64-byte vectors heed this. The others read as a Zen 3 prefers.
struct Reading {
  int32_t streams = kFewStreams;   // one of those two, or 1
  bool fills_first_level = false;  // whether prefetches ask for that cache, or for the second
};

inline constexpr Reading kReadingInOrder{.streams = 1};
inline constexpr Reading kZen3Reading{};
inline constexpr Reading kZen4Reading{.streams = kManyStreams};
inline constexpr Reading kZen5Reading{.fills_first_level = true};

}  // namespace rapt::cpu
