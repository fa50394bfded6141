// Which kernel serves a problem.
#pragma once

#include <span>
#include <string>
#include <string_view>

#include "api/dispatch/preference.hpp"
#include "core/kernel.hpp"

namespace rapt::api {

// Every kernel, fastest first on each device. The last for a device takes every problem.
std::span<const core::Kernel> kernel_table();

// An unknown name is an error, whose sentence `source` begins.
const core::Kernel& kernel_named(std::string_view name, const char* source = "kernel is");

// The device's kernels as a call meets them: the preferred, those that lead on it, and the rest.
std::vector<const core::Kernel*> dispatch_order(const core::Device& device,
                                                const Preference& preference = {});

// Whether the CPU, or some GPU of this machine, can run it.
bool runs_here(const core::Kernel& kernel);

// The kernel named `forced`, or with null the first that takes the problem; or a row of
// repacked_kernels(), if that is faster. Where `declined` is not null, it gets a line "name:
// reason" for each of the device's kernels that was passed over. A kernel need not be able to
// write a quantised output: see kernel_call.hpp.
const core::Kernel& choose_kernel(const core::Problem& problem, const core::Device& device,
                                  const char* forced, std::string* declined = nullptr,
                                  const Preference& preference = {});

// Whether a GPU kernel is neither another library's nor the general one.
bool is_tuned(const core::Kernel& kernel);

// The first such kernel that takes the problem as it is, or null. No preference applies.
const core::Kernel* choose_tuned_kernel(const core::Problem& problem, const core::Device& device);

// Emptied, for the `declined` of an explanation. It lasts until this thread asks for it again.
std::string& fresh_declined();

}  // namespace rapt::api
