#include "api/dispatch/preference.hpp"

#include <cstdlib>
#include <string_view>

#include "api/dispatch/kernel_table.hpp"
#include "api/errors.hpp"
#include "rapt/rapt.h"

namespace rapt::api {
namespace {

std::string_view variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

int64_t cudnn_setting(int64_t field, const core::Device& device) {
  if (field != RAPT_CUDNN_DEFAULT && field != RAPT_CUDNN_PREFER && field != RAPT_CUDNN_FORBID)
    bad_value("context.cudnn is ", field,
              "; it needs RAPT_CUDNN_DEFAULT, RAPT_CUDNN_PREFER or RAPT_CUDNN_FORBID");
  if (field != RAPT_CUDNN_DEFAULT || device.kind == core::DeviceKind::cpu) return field;
  const std::string_view setting = variable("RAPT_CUDNN");
  if (setting.empty()) return RAPT_CUDNN_DEFAULT;
  if (setting == "prefer") return RAPT_CUDNN_PREFER;
  if (setting == "forbid") return RAPT_CUDNN_FORBID;
  bad_value("RAPT_CUDNN is \"", setting, R"("; it needs "prefer" or "forbid", or to be unset)");
}

}  // namespace

Preference read_preference(int64_t cudnn_field, const core::Device& device) {
  constexpr std::string_view kSeparators = ", \t\r\n";
  Preference preference;
  const std::string_view names = variable("RAPT_PREFER");
  for (size_t end = 0, begin = 0;
       (begin = names.find_first_not_of(kSeparators, end)) != std::string_view::npos;) {
    end = names.find_first_of(kSeparators, begin);
    preference.first.push_back(
        &kernel_named(names.substr(begin, end - begin), "RAPT_PREFER holds"));
  }
  if (const int64_t cudnn = cudnn_setting(cudnn_field, device); cudnn != RAPT_CUDNN_DEFAULT) {
    const core::Kernel& kernel = kernel_named("cudnn");
    if (cudnn == RAPT_CUDNN_PREFER) preference.first.push_back(&kernel);
    if (cudnn == RAPT_CUDNN_FORBID) preference.forbidden = &kernel;
  }
  return preference;
}

}  // namespace rapt::api
