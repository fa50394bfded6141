// A feature that no kernel has declared must be declined by each, by name.
#pragma once

#include <gtest/gtest.h>

#include "api/dispatch/kernel_table.hpp"

namespace rapt {

inline void expect_made_up_feature_declined(const core::Problem& problem,
                                            const core::Device& device) {
  core::Problem with = problem;
  with.has_made_up_feature = true;
  const core::Features wanted = core::features_of(with);
  for (const core::Kernel* kernel : api::dispatch_order(device)) {
    SCOPED_TRACE(kernel->name);
    EXPECT_FALSE(kernel->supports(with, device));
    if (kernel->features.includes(core::features_of(problem))) {
      EXPECT_STREQ(kernel->supports(with, device).refusal, "it does not serve a made-up feature");
    }
    for (const core::FastPath& path : kernel->fast_paths) {
      EXPECT_FALSE(path.serves(with)) << path.name;
      if (!path.serves(problem)) continue;
      EXPECT_STREQ(path.features.refusal_of(wanted), "it does not serve a made-up feature")
          << path.name;
    }
  }
  std::string declined;
  EXPECT_THROW(api::choose_kernel(with, device, nullptr, &declined), core::Error);
  EXPECT_TRUE(declined.ends_with(": it does not serve a made-up feature\n")) << declined;
}

}  // namespace rapt
