#include "api/dispatch/repacked_kernels.hpp"

#include <array>
#include <deque>
#include <utility>

#include "api/dispatch/kernel_table.hpp"
#include "cuda/backend.hpp"
#include "cuda/repack/repack.hpp"

namespace rapt::api {
namespace {

namespace repack = cuda::repack;
using core::Device;
using core::Problem;

constexpr size_t kMostGpuKernels = 24;

// A row's functions have no state, so each place of the kernel table has its own.
template <size_t Place>
struct Functions {
  static repack::Route route(const Problem& problem, const Device& device) {
    return {problem, device, kernel_table()[Place], choose_tuned_kernel};
  }
  static core::Support can_implement(const Problem& problem, const Device& device) {
    return repack::can_implement(route(problem, device));
  }
  static size_t workspace_bytes(const Problem& problem, const Device& device) {
    return repack::workspace_bytes(route(problem, device));
  }
  static void launch(const Problem& problem, const core::Launch& launch) {
    repack::launch(route(problem, launch.device), launch);
  }
};

template <size_t... Places>
constexpr std::array<core::Implementation, sizeof...(Places)> implementations(
    std::index_sequence<Places...> /*places*/) {
  return {{{.features = {},
            .can_implement = Functions<Places>::can_implement,
            .workspace_bytes = Functions<Places>::workspace_bytes,
            .launch = Functions<Places>::launch}...}};
}

struct Rows {
  std::deque<std::string> names;
  std::vector<core::Kernel> kernels;  // by place
};

Rows* make_rows() {
  constexpr auto kImplementations = implementations(std::make_index_sequence<kMostGpuKernels>{});
  auto* rows = new Rows;
  rows->kernels = cuda::kernels();
  const core::Features any = rows->kernels.back().features;
  for (size_t place = 0; place < rows->kernels.size(); ++place) {
    core::Kernel& row = rows->kernels[place];
    if (!is_tuned(row)) row.absence = "only a tuned kernel runs on repacked operands";
    static_cast<core::Implementation&>(row) = kImplementations.at(place);
    row.features = any | core::Features{core::Feature::quantized_out};
    row.name = rows->names.emplace_back(std::string("repack+") + row.name).c_str();
  }
  return rows;
}

// Made on loading and never destroyed, as the kernel table is.
const Rows* const rows = make_rows();

}  // namespace

std::span<const core::Kernel> repacked_kernels() { return rows->kernels; }

const core::Kernel* faster_repacked_kernel(const Problem& problem, const Device& device,
                                           const core::Kernel& in_place) {
  if (device.kind != core::DeviceKind::cuda || in_place.is_installed != nullptr) return nullptr;
  // A short kernel weighs repacking itself, since it judges a packed batch by its mean length.
  if (in_place.kind == core::KernelKind::short_sequences) return nullptr;
  const core::Kernel* kernel =
      repack::faster_kernel(problem, device, in_place, choose_tuned_kernel);
  return kernel != nullptr ? &rows->kernels[kernel - kernel_table().data()] : nullptr;
}

}  // namespace rapt::api
