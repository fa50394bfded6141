#include "onnxruntime/api.hpp"

#include <atomic>

namespace rapt::ort {
namespace {

std::atomic<const OrtApi*> connected{nullptr};

}  // namespace

OrtStatus* connect(const OrtApiBase& base) {
  if (const OrtApi* found = base.GetApi(kApiVersion)) {
    connected = found;
    return nullptr;
  }
  const std::string message =
      std::string("rapt needs ONNX Runtime 1.24 or later; this is ") + base.GetVersionString();
  return base.GetApi(1)->CreateStatus(ORT_FAIL, message.c_str());
}

const OrtApi& api() { return *connected; }

const OrtEpApi& ep_api() { return *api().GetEpApi(); }

void check(OrtStatus* status) {
  if (status == nullptr) return;
  const Owned<OrtStatus> owned(status, api().ReleaseStatus);
  throw Error(api().GetErrorCode(status), api().GetErrorMessage(status));
}

bool succeeded(OrtStatus* status) {
  if (status == nullptr) return true;
  api().ReleaseStatus(status);
  return false;
}

}  // namespace rapt::ort
