#include "onnxruntime/settings.hpp"

#include <charconv>
#include <string_view>

namespace rapt::ort {
namespace {

constexpr std::string_view kPrefix = "ep.raptexecutionprovider.";

[[noreturn]] void refuse(const std::string& name, const std::string& value, const char* needed) {
  throw Error(ORT_INVALID_ARGUMENT,
              "the provider option " + name + " is '" + value + "'; it needs " + needed);
}

void apply(Settings& settings, const std::string& name, const std::string& value) {
  if (name == "cudnn") {
    if (value != "default" && value != "prefer" && value != "forbid")
      refuse(name, value, "default, prefer or forbid");
    if (value == "prefer") settings.cudnn = RAPT_CUDNN_PREFER;
    if (value == "forbid") settings.cudnn = RAPT_CUDNN_FORBID;
  } else if (name == "kernel") {
    settings.kernel = value;
  } else if (name == "threads") {
    const char* end = value.data() + value.size();
    if (std::from_chars(value.data(), end, settings.threads).ptr != end || settings.threads < 1)
      refuse(name, value, "a whole number from 1");
  } else if (name == "log_kernels") {
    if (value != "0" && value != "1") refuse(name, value, "0 or 1");
    settings.log_kernels = value == "1";
  } else {
    throw Error(ORT_INVALID_ARGUMENT, "rapt has no provider option '" + name +
                                          "'; it has cudnn, kernel, log_kernels and threads");
  }
}

}  // namespace

Settings Settings::of(const OrtKernelInfo* info) {
  const Owned<OrtKeyValuePairs> entries(
      get<OrtKeyValuePairs*>(api().KernelInfo_GetConfigEntries, info), api().ReleaseKeyValuePairs);
  const char* const* keys = nullptr;
  const char* const* values = nullptr;
  size_t count = 0;
  api().GetKeyValuePairs(entries.get(), &keys, &values, &count);
  Settings settings;
  for (size_t i = 0; i < count; ++i) {
    if (std::string_view(keys[i]).starts_with(kPrefix))
      apply(settings, keys[i] + kPrefix.size(), values[i]);
  }
  return settings;
}

}  // namespace rapt::ort
