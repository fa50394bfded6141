// Raising errors. A message is put together only once the call has failed.
#pragma once

#include <sstream>

#include "core/kernel.hpp"

namespace rapt::api {

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(core::Fault fault, Parts... parts) {
  std::ostringstream message;
  message.exceptions(std::ios::badbit);  // or a lack of memory would cut it short in silence
  message.imbue(std::locale::classic());
  (message << ... << parts);
  throw core::Error(fault, message.str());
}

template <class... Parts>
[[noreturn]] void bad_value(Parts... parts) {
  fail(core::Fault::value, parts...);
}

template <class... Parts>
[[noreturn]] void bad_type(Parts... parts) {
  fail(core::Fault::type, parts...);
}

}  // namespace rapt::api
