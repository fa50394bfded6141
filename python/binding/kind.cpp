#include "kind.hpp"

#include <unordered_map>

namespace rapt::python {
namespace {

const dlpack::ExchangeApi* find_exchange_api(nb::handle type) {
  constexpr const char* kCapsuleName = "dlpack_exchange_api";
  const nb::object capsule = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
  if (PyCapsule_IsValid(capsule.ptr(), kCapsuleName) == 0) return nullptr;
  const auto* api =
      static_cast<const dlpack::ExchangeApi*>(PyCapsule_GetPointer(capsule.ptr(), kCapsuleName));
  while (api != nullptr && api->major != dlpack::kMajorVersion) api = api->previous;
  return api != nullptr && api->view != nullptr ? api : nullptr;
}

nb::handle keep(nb::object object) { return object.release(); }

const Autograd* read_autograd(nb::handle given) {
  if (given.is_none()) return nullptr;
  std::vector<Query> probes;
  for (const nb::handle probe : given.attr("probes")) probes.emplace_back(probe);
  return new Autograd{std::move(probes),
                      Query(given.attr("is_transformed")),
                      Query(given.attr("is_grad_enabled")),
                      Query(given.attr("requires_grad")),
                      keep(given.attr("forward_mode")),
                      keep(given.attr("dual_level")),
                      keep(given.attr("bump_versions"))};
}

Kind study(nb::handle type) {
  Kind kind;
  kind.framework = keep(helpers.framework_of(type));
  if (!kind.is_tensor()) {
    kind.is_quantized = PyObject_IsSubclass(type.ptr(), helpers.scaled.ptr()) == 1;
    return kind;
  }
  kind.empty = keep(kind.framework.attr("empty"));
  if (nb::hasattr(type, "is_neg")) kind.is_negated = keep(type.attr("is_neg"));
  kind.is_numpy = nb::cast<bool>(kind.framework.attr("is_numpy"));
  kind.is_mutable = nb::cast<bool>(kind.framework.attr("is_mutable"));
  kind.is_wrapper = nb::cast<bool>(kind.framework.attr("is_wrapper"));
  kind.lends_to_graphs = nb::cast<bool>(kind.framework.attr("lends_to_graphs"));
  if (!kind.framework.attr("num_threads").is_none())
    kind.num_threads.emplace(kind.framework.attr("num_threads"));
  kind.autograd = read_autograd(kind.framework.attr("autograd"));
  if (!kind.framework.attr("storages").is_none())
    kind.storages = new Storages(kind.framework.attr("storages"));
  kind.exchange = kind.is_numpy ? nullptr : find_exchange_api(type);
  kind.has_stream = kind.exchange != nullptr || nb::cast<bool>(kind.framework.attr("has_stream"));
  return kind;
}

}  // namespace

const Kind& look_up_kind(nb::handle object) {
  // Guarded by the GIL. It keeps each type alive, so that no other can take its address.
  static auto* const kinds = new std::unordered_map<PyObject*, Kind>();
  const nb::handle type = object.type();
  if (const auto known = kinds->find(type.ptr()); known != kinds->end()) {
    latest_kind = {Py_TYPE(object.ptr()), &known->second};
    return known->second;
  }
  const Kind kind = study(type);
  return kinds->try_emplace(type.inc_ref().ptr(), kind).first->second;
}

void load_helpers() {
  const nb::module_ adapters = nb::module_::import_("rapt._api.adapters");
  const nb::module_ dtypes = nb::module_::import_("rapt._core.dtypes");
  helpers = {keep(adapters.attr("framework_of")),
             keep(adapters.attr("from_list")),
             keep(dtypes.attr("numpy_type_code")),
             keep(dtypes.attr("float_type_code")),
             keep(dtypes.attr("type_name")),
             keep(nb::module_::import_("rapt._core.scaled").attr("Scaled"))};
}

}  // namespace rapt::python
