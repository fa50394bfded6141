// What a kernel offers to the kernel table, and what it is given to run.
#pragma once

#include <cstddef>
#include <span>
#include <stdexcept>
#include <string>

#include "core/features.hpp"

namespace rapt::core {

enum class Fault : uint8_t { value, type, unsupported, out_of_memory, device };

// Thrown anywhere inside the library; the C ABI turns it into a status and a message.
class Error : public std::runtime_error {
 public:
  Error(Fault fault, const std::string& message) : std::runtime_error(message), fault_(fault) {}
  [[nodiscard]] Fault fault() const { return fault_; }

 private:
  Fault fault_;
};

enum class DeviceKind : uint8_t { cpu, cuda };

// All that dispatch knows of a device. The fields after `index` describe a GPU.
struct Device {
  DeviceKind kind = DeviceKind::cpu;
  int32_t index = 0;
  int32_t architecture = 0;  // 90 for compute capability 9.0
  int32_t multiprocessors = 0;
  int32_t shared_bytes_per_multiprocessor = 0;
  int64_t l2_bytes = 0;
};

// The host's thread pool, which the CPU kernels use in place of their own where `run` is set.
// `run` calls task(argument, i) once for each i below `count`, and returns when all have ended.
struct HostThreads {
  void (*run)(void* pool, void (*task)(void* argument, size_t index), void* argument,
              size_t count) = nullptr;
  void* pool = nullptr;
  int32_t threads = 0;
};

struct Launch {
  Device device;
  void* workspace = nullptr;  // on the device, aligned to kWorkspaceAlignment; may hold anything
  void* stream = nullptr;
  HostThreads threads;
  // Where the problem's k and v are requantised copies, the problem that has the caller's.
  const Problem* original = nullptr;
};

inline constexpr size_t kWorkspaceAlignment = 256;

// Yes, or no with a reason that users read in `explain`.
struct Support {
  const char* refusal = nullptr;

  static Support cannot(const char* reason) { return {reason}; }
  explicit operator bool() const { return refusal == nullptr; }
};

// What a kernel's own code declares. None of it may read a tensor in GPU memory.
struct Implementation {
  // Dispatch declines any other feature by name, so the functions below never meet one.
  Features features;
  std::span<const FastPath> fast_paths = {};

  // Limits that are no features, such as head sizes and alignment. Null if there are none.
  Support (*can_implement)(const Problem&, const Device&) = nullptr;
  // Whether it should take a problem that nobody has asked it to, by `kernel=` or RAPT_PREFER. This
  // is asked before `can_implement`. Null for always.
  Support (*is_default_for)(const Problem&, const Device&) = nullptr;
  // Whether it moves to the front of the table on this device. Null for never.
  bool (*leads_on)(const Device&) = nullptr;
  // Whether a library that it loads is there, for `rapt.kernels()`. Null if it needs none.
  bool (*is_installed)() = nullptr;

  // These see only problems that it can implement and that have rows to write (batch, q_heads and
  // the query capacity above 0); any other extent may be 0.
  size_t (*workspace_bytes)(const Problem&, const Device&) = nullptr;
  void (*launch)(const Problem&, const Launch&) = nullptr;

  // Whether it takes requantised copies, and so reads `Launch::original` where they will not do.
  bool takes_requantized = false;
};

// What repacking needs to know of a kernel.
enum class KernelKind : uint8_t { other, prefill, short_sequences };

// A row of the kernel table.
struct Kernel : Implementation {
  const char* name;
  DeviceKind device;
  bool (*runs_on)(const Device&);  // whether this build has its code for that chip
  const char* absence = nullptr;   // why it has none for any, if so
  KernelKind kind = KernelKind::other;

  // Whether it would run the problem on such a chip if it were asked to.
  [[nodiscard]] Support supports(const Problem& problem, const Device& chip) const {
    if (const Support declared{features.refusal_of(features_of(problem))}; !declared)
      return declared;
    return can_implement != nullptr ? can_implement(problem, chip) : Support{};
  }
};

}  // namespace rapt::core
