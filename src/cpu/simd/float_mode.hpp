// The thread's floating-point controls.
#pragma once

#include <cstdint>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace rapt::cpu {

// Hosts set flush-to-zero on some of their threads, and a result must not depend on who ran it.
class DefaultFloatMode {
 public:
  DefaultFloatMode() {
    if (saved_ != kDefault) set(kDefault);
  }
  ~DefaultFloatMode() {
    if (saved_ != kDefault) set(saved_);
  }
  DefaultFloatMode(const DefaultFloatMode&) = delete;
  DefaultFloatMode& operator=(const DefaultFloatMode&) = delete;

 private:
#if defined(__x86_64__)
  static constexpr uint64_t kDefault = 0x1F80;
  static constexpr unsigned kStatusFlags = 0x3F;
  static uint64_t get() { return _mm_getcsr() & ~kStatusFlags; }
  static void set(uint64_t mode) {
    _mm_setcsr(static_cast<unsigned>(mode) | (_mm_getcsr() & kStatusFlags));
  }
#elif defined(__aarch64__)
  static constexpr uint64_t kDefault = 0;
  static uint64_t get() {
    uint64_t mode = 0;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void set(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#else
  static constexpr uint64_t kDefault = 0;
  static uint64_t get() { return kDefault; }
  static void set(uint64_t /*mode*/) {}
#endif
  uint64_t saved_ = get();
};

}  // namespace rapt::cpu
