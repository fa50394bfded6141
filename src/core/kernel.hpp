// What a kernel offers to the kernel table, and what it is given to run.
#pragma once

#include <cstddef>
#include <stdexcept>
#include <string>

#include "core/problem.hpp"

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
};

inline constexpr size_t kWorkspaceAlignment = 256;

struct Support {
  enum class Fit : uint8_t {
    takes,
    defers,  // it can run the problem when forced to, but a later kernel suits it better
    cannot,
  };
  Fit fit = Fit::takes;
  const char* reason = "";

  static Support defers(const char* reason) { return {Fit::defers, reason}; }
  static Support cannot(const char* reason) { return {Fit::cannot, reason}; }
};

// `judge` sees every valid problem. The last two see only those that it did not refuse and that
// have rows to write (batch, q_heads and the query capacity above 0); any other extent may be 0.
struct Kernel {
  const char* name;
  DeviceKind device;
  bool (*available)(const Device&);
  Support (*can_implement)(const Problem&, const Device&);
  size_t (*workspace_bytes)(const Problem&, const Device&);
  void (*launch)(const Problem&, const Launch&);
};

// The entry of a GPU kernel that this build lacks.
template <const char* const& Reason>
constexpr Kernel absent_kernel(const char* name) {
  return {name,
          DeviceKind::cuda,
          [](const Device&) { return false; },
          [](const Problem&, const Device&) { return Support::cannot(Reason); },
          nullptr,
          nullptr};
}

}  // namespace rapt::core
