#include "api/dispatch/preference.hpp"

#include <cstdlib>
#include <string_view>

#include "api/errors.hpp"
#include "rapt/rapt.h"

namespace rapt::api {

CudnnPreference cudnn_preference(int64_t field, const core::Device& device) {
  if (field == RAPT_CUDNN_PREFER) return CudnnPreference::prefer;
  if (field == RAPT_CUDNN_FORBID) return CudnnPreference::forbid;
  if (field != RAPT_CUDNN_DEFAULT)
    bad_value("context.cudnn is ", field,
              "; it needs RAPT_CUDNN_DEFAULT, RAPT_CUDNN_PREFER or RAPT_CUDNN_FORBID");
  if (device.kind == core::DeviceKind::cpu) return CudnnPreference::none;

  const char* variable = std::getenv("RAPT_CUDNN");
  const std::string_view setting = variable != nullptr ? variable : "";
  if (setting.empty()) return CudnnPreference::none;
  if (setting == "prefer") return CudnnPreference::prefer;
  if (setting == "forbid") return CudnnPreference::forbid;
  bad_value("RAPT_CUDNN is \"", setting, R"("; it needs "prefer" or "forbid", or to be unset)");
}

}  // namespace rapt::api
