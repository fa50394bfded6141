// A value for each host thread, in place of a thread_local with a destructor. That one is dead by
// the time an exit handler calls in, and aborts the process if there is no memory to register it.
#pragma once

#include <pthread.h>

#include <memory>
#include <new>

namespace rapt::core {

// Define it at namespace scope: a forked child could wait for ever on a function's static.
template <class T>
class PerThread {
 public:
  PerThread() noexcept
      : has_key_(pthread_key_create(&key_, [](void* value) { delete static_cast<T*>(value); }) ==
                 0) {}

  // Throws std::bad_alloc. The value lasts until its thread ends.
  [[nodiscard]] T& get() const {
    if (!has_key_) throw std::bad_alloc();
    if (void* known = pthread_getspecific(key_)) return *static_cast<T*>(known);
    auto fresh = std::make_unique<T>();
    if (pthread_setspecific(key_, fresh.get()) != 0) throw std::bad_alloc();
    return *fresh.release();
  }

 private:
  pthread_key_t key_{};
  bool has_key_;
};

}  // namespace rapt::core
