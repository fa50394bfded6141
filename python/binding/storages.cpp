#include "storages.hpp"

#include <bit>

namespace rapt::python {

Storages::Storages(nb::handle given)
    : of_(given.attr("of")),
      address_(given.attr("address")),
      handle_offset_(as_size(given.attr("handle_offset"))),
      data_(std::bit_cast<Getter<void*>>(as_size(given.attr("get_data")))),
      offset_(std::bit_cast<Getter<int64_t>>(as_size(given.attr("get_offset")))),
      bytes_(std::bit_cast<Getter<int64_t>>(as_size(given.attr("get_bytes")))) {}

}  // namespace rapt::python
