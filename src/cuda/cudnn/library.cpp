#include "cuda/cudnn/library.hpp"

#include <dlfcn.h>

#include <cstdlib>

#include "cuda/cudnn/versions.hpp"

namespace rapt::cuda::cudnn {
namespace {

constexpr const char* kSoname = "libcudnn.so.9";

std::string dotted(size_t version) {
  return std::to_string(version / 10000) + "." + std::to_string(version / 100 % 100) + "." +
         std::to_string(version % 100);
}

void* open_library() {
  // cuDNN finds its own parts by name, so two copies in one process would mix.
  if (void* loaded = dlopen(kSoname, RTLD_NOW | RTLD_NOLOAD)) return loaded;
  const char* path = std::getenv("RAPT_CUDNN_LIBRARY");
  return dlopen(path != nullptr && *path != '\0' ? path : kSoname, RTLD_NOW);
}

Library load() {
  void* handle = open_library();
  void* get_version = handle != nullptr ? dlsym(handle, "cudnnGetVersion") : nullptr;
  if (get_version == nullptr) {
    const char* cause = dlerror();
    return {nullptr, 0, std::string("cuDNN could not be loaded: ") + (cause ? cause : kSoname)};
  }
  const size_t version = reinterpret_cast<size_t (*)()>(get_version)();
  if (is_sound_version(version)) return {handle, version, ""};
  return {nullptr, version,
          "it needs cuDNN 9.3 or later, but not 9.10.0 or 9.10.1, and found " + dotted(version)};
}

}  // namespace

const Library& library() {
  // Never destroyed, since other threads may still be calling in while the process exits.
  static const auto* const loaded = new Library(load());
  return *loaded;
}

}  // namespace rapt::cuda::cudnn
