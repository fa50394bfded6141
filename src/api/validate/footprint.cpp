#include "api/validate/footprint.hpp"

#include <algorithm>

#include "api/errors.hpp"
#include "api/validate/overlap.hpp"

namespace rapt::api {
namespace {

void require_apart(const Tensor& written, Footprint::List others) {
  for (const Tensor* other : others) {
    if (overlap(written, *other))
      bad_value(written.name(), " overlaps ", other->name(), "; it needs memory of its own");
  }
}

template <class Check>
void check_each(const Footprint& footprint, const Check& check) {
  for (const Footprint::List list : {footprint.read, footprint.written}) {
    for (const Tensor* tensor : list) {
      if (*tensor) check(*tensor);
    }
  }
}

}  // namespace

void Footprint::require_one_device() const {
  check_each(*this, [&](const Tensor& tensor) { tensor.require_device_of(first); });
}

void Footprint::require_usable() const {
  check_each(*this, [&](const Tensor& tensor) {
    tensor.require_device_of(first);
    tensor.require_memory();
  });
  for (size_t index = 0; index < written.size(); ++index) {
    const Tensor& target = *written[index];
    if (target.empty()) continue;
    if (overlaps_itself(target))
      bad_value(target.name(), " overlaps itself; it needs strides that keep its elements apart");
    require_apart(target, read);
    require_apart(target, written.first(index));
  }
}

void Footprint::require_clear_of(const Tensor& workspace) const {
  require_apart(workspace, read);
  require_apart(workspace, written);
}

bool Footprint::writes_nothing() const {
  return std::all_of(written.begin(), written.end(),
                     [](const Tensor* each) { return each->empty(); });
}

}  // namespace rapt::api
