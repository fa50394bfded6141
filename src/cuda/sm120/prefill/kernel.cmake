# The family's target also serves sm_121. Both came with CUDA 12.9.
set(target 120f)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.9)
  set(target 120a)
endif()
# On Hopper its block-scaled instruction is emulated, so that the rest can be tested there.
rapt_add_kernel(sm120_prefill PRIORITY 40 KIND prefill CHIPS ${target} 90 TUNED KEEP_PTX ${target}
                SOURCES entry.cu)
