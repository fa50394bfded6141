// What is known about each Python type that has been passed as a tensor.
#pragma once

#include <optional>
#include <utility>
#include <vector>

#include "dlpack.hpp"
#include "errors.hpp"
#include "query.hpp"
#include "storages.hpp"

namespace rapt::python {

inline constexpr int32_t kMaxRank = 4;

// A rapt._core.frameworks.Autograd.
struct Autograd {
  std::vector<Query> probes;
  Query is_transformed;
  Query is_grad_enabled;
  Query requires_grad;
  nb::handle forward_mode;
  nb::handle dual_level;
  nb::handle bump_versions;
};

struct Kind {
  nb::handle framework;   // a rapt._core.frameworks.Framework, or None for a type that is no tensor
  nb::handle empty;       // its method of that name
  nb::handle is_negated;  // optional: whether a tensor's memory holds the negatives of its values
  std::optional<Query> num_threads;  // the framework's limit on the threads of a CPU operator
  const Autograd* autograd = nullptr;
  const Storages* storages = nullptr;
  const dlpack::ExchangeApi* exchange = nullptr;
  bool is_quantized = false;  // a rapt.Quantized, which is no tensor itself
  bool is_numpy = false;
  bool is_mutable = false;
  bool has_stream = false;
  bool is_wrapper = false;
  bool lends_to_graphs = false;

  [[nodiscard]] bool is_tensor() const { return !framework.is_none(); }
};

// Guarded by the GIL. A call's tensors are mostly of one type.
inline std::pair<const PyTypeObject*, const Kind*> latest_kind;
const Kind& look_up_kind(nb::handle object);

inline const Kind& kind_of(nb::handle object) {
  return Py_TYPE(object.ptr()) == latest_kind.first ? *latest_kind.second : look_up_kind(object);
}

// Names of the Python package, found as the module loads and never released.
struct Helpers {
  nb::handle framework_of;
  nb::handle from_list;
  nb::handle numpy_type_code;
  nb::handle float_type_code;
  nb::handle type_name;
  nb::handle scaled;  // the base class of rapt.Quantized
};
inline Helpers helpers;

void load_helpers();

}  // namespace rapt::python
