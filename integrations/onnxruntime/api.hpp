// ONNX Runtime's C API, and errors on their way in and out of it.
#pragma once

#include <onnxruntime_c_api.h>

#include <memory>
#include <stdexcept>
#include <string>

namespace rapt::ort {

// Whatever headers the plugin is built with, it asks for and offers the API of ONNX Runtime 1.24.
inline constexpr uint32_t kApiVersion = 24;
static_assert(ORT_API_VERSION >= kApiVersion);

inline constexpr const char* kProviderName = "RaptExecutionProvider";

// Null on success. Every entry point of the library calls it first.
OrtStatus* connect(const OrtApiBase& base);
const OrtApi& api();
const OrtEpApi& ep_api();

class Error : public std::runtime_error {
 public:
  Error(OrtErrorCode code, const std::string& message) : std::runtime_error(message), code_(code) {}
  [[nodiscard]] OrtErrorCode code() const { return code_; }

 private:
  OrtErrorCode code_;
};

// Throws a status that is not null, and releases it.
void check(OrtStatus* status);
// Whether the status is null. Releases it.
bool succeeded(OrtStatus* status);

template <class Body>
OrtStatus* status_of(const Body& body) noexcept {
  try {
    body();
    return nullptr;
  } catch (const Error& error) {
    return api().CreateStatus(error.code(), error.what());
  } catch (const std::exception& error) {
    return api().CreateStatus(ORT_FAIL, error.what());
  }
}

template <class Object>
using Owned = std::unique_ptr<Object, void (*)(Object*)>;

// Calls a function of the API whose last argument receives its result.
template <class Result, class Function, class... Arguments>
Result get(Function function, Arguments... arguments) {
  Result result{};
  check(function(arguments..., &result));
  return result;
}

}  // namespace rapt::ort
