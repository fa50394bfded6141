// What this build has code for.
#pragma once

namespace rapt::cuda {

// Whether it was compiled for just this chip, and not only for an older one.
bool has_machine_code_for(int architecture);

}  // namespace rapt::cuda
